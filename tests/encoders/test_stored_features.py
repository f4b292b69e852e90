from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from cl_lightning.data.sources.features import feature_files, read_features, write_features
from cl_lightning.encoders import Concatenation, Encoder
from cl_lightning.encoders.weights import Weights
from cl_lightning.tasks.samples import KINDS, FeatureOrigin, Layers, Samples
from cl_lightning.utils.errors import InputError

LAYERS = (Layers("", 12, KINDS), Layers("2.", 5, ("mean", "centre")))
WIDTHS = {"features": 3, "2.features": 2, "2.mean_4": 1}
TABLE = torch.arange(24.0).view(4, 6)


def encoder():
    return Concatenation([Encoder("hf-hub:owner/name"), Encoder("resnet18")])


@pytest.fixture
def folder(tmp_path):
    samples = Samples(torch.arange(2), torch.arange(2), [None] * 2, [bytes(32)] * 2)
    origin = replace(FeatureOrigin(encoder().names, {}), widths=WIDTHS, layers=LAYERS)
    write_features(tmp_path, ["a", "b"], [samples] * 2, TABLE, origin)
    return tmp_path


def with_metadata(folder, **changes):
    for path in feature_files(folder):
        with safe_open(path, "pt") as file:
            metadata = {key: value for key, value in file.metadata().items() if key != "layers"}
        save_file({name: x.clone() for name, x in load_file(path).items()}, path, metadata | changes)
    return read_features(folder).origin


def test_a_folder_without_text_is_read_without_weights_or_a_network(folder, monkeypatch):
    monkeypatch.delattr(Weights, "files")
    monkeypatch.delattr(Weights, "repository_file")
    source = read_features(folder)
    origin = encoder().origin([], source.origin)
    assert (origin.layers, origin.widths, origin.texts) == (LAYERS, WIDTHS, {})
    assert (source.train + source.test).features().equal(TABLE)


def test_a_folder_without_layers_is_of_one_vit(folder):
    assert with_metadata(folder).layers == (Layers("", 0, ()),)
    assert with_metadata(folder, blocks="12").layers == LAYERS[:1]


@pytest.mark.parametrize("layers", ["[]", "3", "[[1, 2]]", "{"])
def test_bad_layers_are_refused(folder, layers):
    with pytest.raises(InputError, match="`layers` must be"):
        with_metadata(folder, layers=layers)
