import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import processes
import pytest
import torch
import toys
from toy_encoders import write_timm

from cl_lightning.data.images import FileImage
from cl_lightning.data.pipeline import DecodedBatches, in_turn
from cl_lightning.encoders import Concatenation, Encoder
from cl_lightning.encoders.weights import Weights
from cl_lightning.tasks.samples import KINDS, Layers
from cl_lightning.utils.errors import InputError

CPU = torch.device("cpu")
OUTPUTS = ["2.centre_4", "features", "3.class_2", "2.features", "mean_1"]


@pytest.fixture
def images(tmp_path):
    return [FileImage(str(path)) for path in sorted(toys.write_images(tmp_path, ["a"], 7).glob("a/*"))]


@pytest.fixture
def parts(toy_clip, tmp_path):
    """Return a function that makes three encoders anew."""
    sizes = {toy_clip: None, write_timm(tmp_path / "cnn", "cnn"): 48, write_timm(tmp_path / "vit"): None}
    return lambda: [Encoder(model, image_size=size, precision="float32") for model, size in sizes.items()]


@pytest.mark.parametrize("framing", ["crop", "whole"])
def test_each_part_is_served_by_the_cache_that_it_filled_alone(parts, images, framing, monkeypatch):
    alone, expected = parts(), {}
    for name in OUTPUTS:
        number, _, own = name.rpartition(".")
        part = alone[int(number or 1) - 1]
        part.framing = framing
        expected[name] = part.encode_images(images, outputs=[own])[own]
    monkeypatch.delattr(Weights, "loading")
    together = Concatenation(parts())
    together.framing = framing
    found = together.encode_images(images, outputs=OUTPUTS)
    assert list(found) == OUTPUTS
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_the_towers_decode_an_image_once_and_agree_with_the_cache(parts, images, monkeypatch):
    encoder, opened, open_image = Concatenation(parts()), [], FileImage.open
    expected, tower = encoder.encode_images(images, outputs=OUTPUTS), encoder.tower(CPU)
    network = partial(tower, outputs=OUTPUTS)
    in_workers = list(in_turn(network, DecodedBatches(images, 2, tower.resize), torch.device("meta")))
    monkeypatch.setattr(FileImage, "open", lambda image, draft: opened.append(image.path) or open_image(image, draft))
    for batches in (in_workers, list(tower.run_over(images, network))):
        found = {name: torch.cat([batch.outputs[name] for batch in batches]) for name in OUTPUTS}
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert sorted(opened) == [image.path for image in images]


def test_a_part_of_which_nothing_is_asked_is_not_run(parts):
    pixels = None, None, torch.zeros(1, 3, 32, 32, dtype=torch.uint8)
    assert list(Concatenation(parts()).tower(CPU).run(pixels, ["3.features"])) == ["3.features"]


def test_it_is_named_after_its_parts_and_has_the_first_ones_text(parts, toy_clip):
    clip, cnn, vit = parts()
    encoder = Concatenation([clip, Concatenation([cnn, vit])])
    origin = encoder.origin(["a cat"])
    assert origin.encoder == {
        "model": f"local-dir:{Path(toy_clip).name} + local-dir:cnn + local-dir:vit",
        "pretrained": " +  + ",
        "image_size": "null + 48 + null",
        "sha256": hashlib.sha256((clip.sha256 + cnn.sha256 + vit.sha256).encode()).hexdigest(),
    }
    assert origin.texts["a cat"].equal(clip.encode_texts(["a cat"])[0])
    assert (encoder.has_text, Concatenation([vit, clip]).has_text) == (True, False)
    assert encoder.layers(CPU) == [Layers("", 3, KINDS), Layers("2.", 5, ("mean", "centre")), Layers("3.", 3, KINDS)]
    with pytest.raises(InputError, match=r"another encoder.*the config that they were encoded with"):
        clip.origin([], replace(origin, folder=Path("features")))


def test_no_part_or_an_output_of_none_is_refused(parts, images):
    with pytest.raises(InputError, match="at least one"):
        Concatenation([])
    for name in ("1.features", "4.features", "2.class_1"):
        with pytest.raises(InputError, match="no output"):
            Concatenation(parts()).encode_images(images, outputs=[name])


ON_A_SECOND_DEVICE = """
import torch, simulated_device
from cl_lightning.encoders import Concatenation, Encoder

device = simulated_device.install()
encoder = Concatenation([Encoder(model, precision="float32") for model in models])
pixels = (torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8),) * len(models)
outputs = ["features", "centre_2", "2.features", "2.mean_3", "3.features", "3.class_1"]
expected, found = (encoder.tower(each)(pixels, outputs) for each in (torch.device("cpu"), device))
torch.testing.assert_close({name: x.cpu() for name, x in found.items()}, expected, atol=1e-4, rtol=1e-4)
print(all(x.device.type == device.type for x in found.values()))
"""


def test_timms_towers_run_on_a_second_device(tmp_path):
    models = [write_timm(tmp_path / kind, kind) for kind in ("registers", "cnn", "qk norm")]
    (ended,) = processes.succeed(partial(exec, ON_A_SECOND_DEVICE, {"models": models}))
    assert ended.out.split() == ["True"]
