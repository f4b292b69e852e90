import json
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file

import cl_lightning
from cl_lightning.cli import main
from cl_lightning.data.framing import MOST_STRETCH, PADDING, whole
from cl_lightning.finetune.augmentation import Augmentation, Transform
from cl_lightning.runs import verbs

sides = st.integers(1, 900)


@given(sides, sides, st.sampled_from([(64, 64), (96, 48)]))
def test_all_of_a_picture_is_kept_and_little_is_stretched(width, height, size):
    framed = np.asarray(whole(Image.new("RGB", (width, height), "red"), size))
    rows, columns = (int((framed != PADDING).any((axis, 2)).sum()) for axis in (1, 0))
    assert framed.shape[1::-1] == size
    assert columns == size[0] or rows == size[1]
    assert (columns + 1) / max(rows - 1, 1e-9) >= width / height / MOST_STRETCH
    assert (columns - 1) / (rows + 1) <= width / height * MOST_STRETCH


def wide(seed):
    """Only the left edge differs between the seeds."""
    picture = Image.new("RGB", (192, 64), "grey")
    picture.paste(toys.photograph(seed, (30, 64)))
    return picture


def fit(backbone, run, toy_clip, *flags):
    photos = toys.write_images(Path("photos"), ["cat", "dog"], 5)
    if backbone == "clip":
        return toys.fit_folder(photos, run, toy_clip, *flags)
    return toys.fit_vim(Path(run), f"--data.root={photos}", "--data.benchmark=null", *flags)


def sees_the_edge(model):
    return not torch.equal(*cl_lightning.load(model).probabilities([wide(0), wide(1)]))


@pytest.mark.parametrize("backbone", ["clip", "vim"])
def test_on_own_images_the_edge_counts_in_every_later_model(backbone, toy_clip):
    fit(backbone, "run", toy_clip)
    cl_lightning.load("run").learn(toys.write_images(Path("more"), ["eel", "fox"], 2, seed=1), "next").export("out")
    assert all(map(sees_the_edge, ("run", "next", "out")))


def test_vim_trains_on_the_edge_too():
    for framing, differ in (("whole", True), ("crop", False)):
        transform = Transform(16, Augmentation(least_crop=0.9), framing)
        assert torch.equal(*transform.augmented([wide(0), wide(1)], [0, 0])) != differ


@pytest.mark.parametrize("backbone", ["clip", "vim"])
def test_a_model_that_records_no_framing_keeps_its_crop_and_its_split(backbone, toy_clip):
    toys.write_images(Path("photos"), ["cat/copies"], 5)
    reported = fit(backbone, "run", toy_clip, "--data.framing=crop", "--data.duplicates=keep")
    checkpoint = torch.load("run/last.ckpt")
    for key in ("framing", "duplicates", "skip_unreadable"):
        del checkpoint["settings"]["data"][key]
    del checkpoint["results"]["provenance"]["duplicates"], checkpoint["results"]["coverage"]
    torch.save(checkpoint, "run/last.ckpt")
    assert fit(backbone, "run", toy_clip)["accuracy_matrix"] == reported["accuracy_matrix"]
    assert verbs.test(Path("run"), []).counts == reported["test_counts"]
    cl_lightning.load("run").learn(toys.write_images(Path("more"), ["eel", "fox"], 2, seed=1), "next").export("out")
    description = json.loads(Path("out/model.json").read_text())
    assert description.pop("framing") == "crop"
    Path("out/model.json").write_text(json.dumps(description))
    assert not any(map(sees_the_edge, ("run", "next", "out")))


def test_features_bring_their_framing_and_the_cache_keeps_the_two_apart(toy_clip):
    fit("clip", "whole", toy_clip)
    encode = ["encode", "-c", "folder", "--data.root=photos", f"--model.encoder.model={toy_clip}"]
    for framing in ("whole", "crop"):
        main([*encode, f"--data.framing={framing}", f"--out={framing}_features"])
        toys.fit_folder(f"{framing}_features", f"{framing}_run", toy_clip)
        assert sees_the_edge(f"{framing}_run") == (framing == "whole")
    assert not torch.equal(*(load_file(f"{x}_features/train.safetensors")["features"] for x in ("whole", "crop")))
    with pytest.raises(SystemExit, match=r"Encode them again with --data\.framing whole"):
        main(["test", "whole", "--data.root=crop_features"])
