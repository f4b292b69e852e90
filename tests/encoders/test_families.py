"""A new family of encoders is one file."""

import re
import sys
from pathlib import Path

import pytest
import torch
import toys

import cl_lightning.encoders
from cl_lightning.data.images import FileImage
from cl_lightning.encoders import Concatenation, Encoder
from cl_lightning.encoders.settings import in_float32, located, restore

EXAMPLE = re.search(r"```python\n(# own_encoder.py.*?)```", (toys.ROOT / "docs/encoder.md").read_text(), re.S)[1]


@pytest.fixture
def check(tmp_path):
    """Return a function that holds an encoder to the network of the example in the docs."""
    layer, picture = torch.nn.Conv2d(3, 64, 8, stride=8), toys.photograph(0, size=(32, 32))
    torch.save(torch.nn.Sequential(layer).state_dict(), "patches.pt")
    picture.save("picture.png")
    pixels = torch.frombuffer(bytearray(picture.tobytes()), dtype=torch.uint8).view(32, 32, 3).permute(2, 0, 1)
    expected = layer(pixels / 127.5 - 1).relu().mean((1, 2)).detach()

    def check(encoder, output="features"):
        found = encoder.encode_images([FileImage("picture.png")], outputs=[output])[output][0]
        torch.testing.assert_close(found, expected, atol=0.02, rtol=0)

    yield check
    vars(cl_lightning.encoders).pop("own_encoder", None)
    for name in ("own_encoder", "cl_lightning.encoders.own_encoder"):
        if module := sys.modules.pop(name, None):
            module.PatchWeights.models = classmethod(lambda cls: [])


def test_a_file_in_the_package_is_found_by_its_models_name(check, tmp_path, monkeypatch):
    Path("own_encoder.py").write_text(EXAMPLE)
    monkeypatch.setattr(cl_lightning.encoders, "__path__", [*cl_lightning.encoders.__path__, str(tmp_path)])
    encoder = Encoder("patches", "patches.pt")
    assert (encoder.has_text, encoder.names) == (False, {"model": "patches", "pretrained": "patches.pt"})
    check(encoder)


def test_a_users_subclass_is_restored_moved_and_concatenated(check, tmp_path, toy_clip, monkeypatch):
    Path("own_encoder.py").write_text(EXAMPLE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    settings = {"class_path": "own_encoder.PatchEncoder", "init_args": {"pretrained": "gone.pt"}}
    encoder = restore(in_float32(located(settings, [Path("patches.pt")])))
    assert encoder.tower(torch.device("cpu")).backend == "float32"
    check(Concatenation([Encoder(toy_clip), encoder]), "2.features")
