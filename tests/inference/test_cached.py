"""`predict` takes the features of images that a run has encoded from the cache."""

import hashlib
import os
import pickle
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
import toys
from toy_encoders import write_timm

import cl_lightning
from cl_lightning.encoders.tower import Tower
from cl_lightning.utils.files import cache_folder


@pytest.fixture
def passes(monkeypatch):
    """Return a function that counts the passes through a tower since it was last called."""
    calls, run = [], Tower.run
    monkeypatch.setattr(Tower, "run", lambda *given: calls.append(1) or run(*given))
    return lambda: sum(calls.pop() for _ in range(len(calls)))


def fitted(*kinds):
    parts = [
        {"model": write_timm(Path(kind).absolute(), kind, **{} if kind == "cnn" else {"embed_dim": 128})}
        for kind in kinds
    ]
    several = {"class_path": "cl_lightning.encoders.Concatenation", "init_args": {"encoders": parts}}
    Path("encoder.yaml").write_text(repr({"model": {"encoder": several if len(parts) > 1 else parts[0]}}))
    photos = toys.write_images(Path("photos"), "ab", 5)
    cl_lightning.fit("folder", "encoder.yaml", run_dir="run", flags=["--data.root=photos", "--trainer.accelerator=cpu"])
    return sorted(photos.glob("*/*"))


@pytest.mark.parametrize("kinds", [["vit"], ["qk norm"], ["vit", "registers"]])
def test_learnt_images_are_not_encoded_again_and_give_the_same_bits(kinds, passes):
    photos, new = fitted(*kinds), [*toys.write_images(Path("new"), "c", 2, seed=1).glob("*/*")]
    model, mixed = cl_lightning.load("run", "cpu"), [new[0], *photos, new[1]]
    model.predict(new)
    files = {path: path.read_bytes() for path in cache_folder().glob("features-*/*.sqlite")}
    assert passes()
    known = model.probabilities([photos[0].read_bytes(), *photos[1:]])
    assert not passes()
    found = model.probabilities(mixed)
    assert files == {path: path.read_bytes() for path in files}
    shutil.rmtree(cache_folder())
    assert model.probabilities(mixed).equal(found)
    assert found[1:-1].equal(known)


def test_an_entry_from_another_device_holds_in_any_company():
    photo, new = fitted("qk norm")[0], toys.write_images(Path("new"), "c", 2, seed=1)
    model, key = cl_lightning.load("run", "cpu"), hashlib.sha256(photo.read_bytes()).digest()
    here, cache = model.probabilities(photo), model._classifier.caches["features"]
    with cache:
        cache.put([key], dict(cache.read([key]))[key][None] + 0.01)
    assert not model.probabilities(photo).equal(here)
    assert model.probabilities([new, photo])[2:].equal(model.probabilities(photo))


def test_a_changed_file_and_a_cache_that_cannot_be_read_are_encoded():
    first, *_, last = fitted("vit")
    model = cl_lightning.load("run", "cpu")
    expected = model.probabilities(last)
    assert not model.probabilities(first).equal(expected)
    shutil.copy(last, first)
    assert model.probabilities(first).equal(expected)
    with closing(sqlite3.connect(model._classifier.caches["features"].path)) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        assert model.probabilities(last).equal(expected)
    for path in cache_folder().glob("features-*/*.sqlite"):
        path.unlink()
        path.mkdir()
    assert model.probabilities(last).equal(expected)


def test_a_model_that_has_predicted_can_be_sent_to_another_process():
    photos, model = fitted("cnn"), cl_lightning.load("run", "cpu")
    expected = model.probabilities(photos)
    assert pickle.loads(pickle.dumps(model)).probabilities(photos).equal(expected)


@pytest.mark.skipif(not Path("/dev/fd").exists(), reason="needs paths of pipes")
def test_a_pipe_is_read_once():
    fitted("vit")
    model, (path,) = cl_lightning.load("run", "cpu"), toys.write_images(Path("new"), "c", 1, seed=1).glob("*/*")
    reading, writing = os.pipe()
    os.write(writing, path.read_bytes())
    os.close(writing)
    torch.testing.assert_close(model.probabilities(f"/dev/fd/{reading}"), model.probabilities(path))
    os.close(reading)
