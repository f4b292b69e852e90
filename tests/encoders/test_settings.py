import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from jsonargparse import ArgumentParser
from toy_encoders import write_timm

from cl_lightning.encoders import Concatenation, Encoder
from cl_lightning.encoders.settings import in_float32, located, restore
from cl_lightning.runs import config
from cl_lightning.utils.errors import InputError

DINO = "vit_small_patch14_dinov2.lvd142m"


def resolved(encoder):
    """Return the settings as a run stores them."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--encoder", type=Encoder)
    return yaml.safe_load(parser.dump(parser.parse_object({"encoder": encoder}), skip_unset=False))["encoder"]


def side_by_side(*encoders):
    return resolved({"class_path": "cl_lightning.encoders.Concatenation", "init_args": {"encoders": list(encoders)}})


@pytest.mark.parametrize(
    ("overlay", "names"),
    [
        ("in21k", ["vit_base_patch16_224.augreg_in21k", "augreg_in21k"]),
        ("dinov2_s", [DINO, "lvd142m", "224"]),
        ("dinov2_b", ["vit_base_patch14_dinov2.lvd142m", "lvd142m", "224"]),
        ("dinov2_l", ["vit_large_patch14_dinov2.lvd142m", "lvd142m", "224"]),
        ("best", ["vit_large_patch14_dinov2.lvd142m", "lvd142m", "224"]),
        ("fast", [DINO, "lvd142m", "182"]),
        ("clip", ["ViT-B-16-quickgelu", "openai"]),
        ("clip_dinov2_s", [f"ViT-B-16-quickgelu + {DINO}", "openai + lvd142m", "null + 224"]),
    ],
)
@pytest.mark.parametrize("before", ["own.yaml", "dinov2_b", "clip_dinov2_s"])
def test_an_overlay_replaces_all_of_an_earlier_encoder(before, overlay, names):
    Path("own.yaml").write_text("extends: in21k.yaml\nmodel: {encoder: {pretrained: own.pt, image_size: 64}}")
    merged = config.load(["digits", before, overlay])["model"]["init_args"]["encoder"]
    assert list(restore(resolved(merged)).names.values()) == names


def test_paths_become_absolute_and_the_given_settings_stay():
    Path("own.pt").touch()
    settings = side_by_side({"model": write_timm(Path("toy"))}, {"pretrained": "own.pt"}, {"model": DINO})
    given = repr(settings)
    encoder = restore(in_float32(located(settings)))
    assert repr(settings) == given
    assert type(encoder) is Concatenation
    assert [(part.weights.model, part.weights.pretrained, part.precision) for part in encoder.parts] == [
        (f"local-dir:{Path('toy').absolute()}", None, "float32"),
        ("ViT-B-16-quickgelu", str(Path("own.pt").absolute()), "float32"),
        (DINO, None, "float32"),
    ]


def test_each_encoder_takes_its_own_copy():
    settings, copies = side_by_side({"model": "ViT-B-16"}, {"model": "local-dir:gone"}), [Path("a.pt"), Path("b")]
    copies[0].touch()
    write_timm(copies[1])
    clip, toy = restore(located(settings, copies)).parts
    assert (clip.weights.files, clip.names["model"]) == ([copies[0].absolute()], "ViT-B-16-quickgelu")
    assert toy.sha256 == Encoder("local-dir:b").sha256
    with pytest.raises(InputError, match="one path for each encoder"):
        located(settings, copies[:1])
    with pytest.raises(InputError, match="must be a folder"):
        located(settings, copies[:1] * 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"class_path": "cl_lightning.InputError"}, "InputError is not a"),
        ({"class_path": "cl_lightning.encoders.Encoder", "init_args": {"colour": 1}}, "colour"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        restore(settings)


def test_settings_import_no_torch_and_restoring_imports_no_lightning():
    script = """if True:
        import sys
        from cl_lightning.encoders.settings import located, restore
        settings = located({"class_path": "cl_lightning.encoders.Encoder"})
        assert "torch" not in sys.modules
        assert restore(settings).has_text and "lightning" not in sys.modules
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
