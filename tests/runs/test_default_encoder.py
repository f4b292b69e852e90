from pathlib import Path

import pytest
import toys

from cl_lightning.runs import config
from cl_lightning.runs.experiment import Experiment

DINO, CLIP = "vit_base_patch14_dinov2.lvd142m", "ViT-B-16-quickgelu"


def encoder(*overlays, flags=""):
    settings = config.flatten(Experiment("fit", config.load(["folder", *overlays]), flags.split()).resolved)
    return tuple(settings[f"model.encoder.{key}"] for key in ("model", "pretrained", "image_size"))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--data.root photos --model.encoder.precision float32", (DINO, None, 224)),
        ("--model.encoder.image_size 182", (DINO, None, 182)),
        ("--model.encoder.model ViT-L-14-336", ("ViT-L-14-336", None, None)),
        ("--model.init_args.encoder.init_args.pretrained=laion2b_s34b_b88k", (CLIP, "laion2b_s34b_b88k", None)),
        ('--model.encoder {"precision":"float32"} --model.encoder.pretrained=null', (DINO, None, 224)),
        ("--model.encoder.pretrained lvd142m", (DINO, "lvd142m", 224)),
        (f"--model.encoder.model {DINO}", (DINO, None, 224)),
        ('--model {"encoder":{"model":"ViT-L-14-336"}}', ("ViT-L-14-336", None, None)),
        ("--model.head=null", (CLIP, None, None)),
        ("--model.head TextCosine", (CLIP, None, None)),
        ("--mechanisms.deep_head null", (CLIP, None, None)),
        ("--model.prompt=a_{name} --model.encoder.image_size=64", (CLIP, None, 64)),
    ],
)
def test_flags_for_another_encoder_get_nothing_of_the_default_one(flags, expected):
    assert encoder(flags=flags) == expected


def test_a_config_does_what_the_flags_do():
    Path("own.yaml").write_text("model: {encoder: {pretrained: laion2b_s34b_b88k, image_size: 160}}")
    assert encoder("own.yaml") == (CLIP, "laion2b_s34b_b88k", 160)
    assert encoder("proof") == encoder("clip") == (CLIP, None, None)
    assert encoder("dinov2_b", flags="--model.prompt=a_{name}") == (DINO, None, 224)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mechanisms: {deep_head: null}", CLIP),
        ("model: {encoder: {class_path: cl_lightning.encoders.Encoder, init_args: {precision: float32}}}", DINO),
    ],
)
def test_only_what_a_config_means_counts(text, expected):
    Path("own.yaml").write_text(text)
    assert encoder("own.yaml")[0] == expected


def test_a_prompt_in_an_earlier_config_is_not_ignored():
    Path("own.yaml").write_text("extends: base/hdsd.yaml\nmodel: {prompt: 'a leaf with {name}'}")
    assert Experiment("fit", config.load(["own.yaml", "folder"])).model.encoder.has_text


def test_clips_features_are_learnt_with_clips_text(features):
    assert encoder(flags=f"--data.root {features}") == (CLIP, None, None)
    toys.main(["fit", "-c", "folder", "-c", "validation", f"--data.root={features}", "--trainer.accelerator=cpu"])
    assert "text" in toys.weights_of(Path(f"runs/folder+validation_{features.name}_seed0"))
