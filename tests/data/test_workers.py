"""A script needs no `__main__` guard beside an accelerator, however Python starts processes."""

import multiprocessing
import os
import re
from pathlib import Path
from types import SimpleNamespace

import lifecycle
import pytest
import torch
import toys
from PIL import Image

import cl_lightning
from cl_lightning.data.images import PillowImage
from cl_lightning.data.pipeline import DecodedBatches, in_turn

PRELUDE = """
import multiprocessing, os, sys
print("started", flush=True)
multiprocessing.set_start_method("spawn")
import simulated_device, torch
torch.set_num_threads(2)
simulated_device.install()
"""
EPILOGUE = """
assert model.device.type == "simulated"
torch.save(model.probabilities("unsorted/"), "probabilities.pt")
"""


def documented_example():
    return re.search(r"```python\n(.*?)```", (toys.ROOT / "docs/own-images.md").read_text(), re.DOTALL)[1]


@pytest.mark.parametrize("backbone", ["clip", "vim"])
def test_the_documented_example_runs_once_where_processes_are_spawned(backbone, toy_clip):
    """Vim's run has a worker, which `learn` takes over. The CPU then learns the same without one."""
    photos = toys.write_images(Path("photos"), ["cat", "dog"], 6)
    toys.write_images(Path("unsorted"), ["."], 300, seed=1)
    toys.write_images(Path("more_photos"), ["eel", "fox"], 130, seed=2)
    if backbone == "clip":
        toys.fit_folder(photos, "pets", toy_clip, "--model.encoder.precision=float32")
    else:
        flags = [f"--data.root={photos}", "--data.benchmark=null", "--data.increment=2", "--data.batch_size=128"]
        flags += ["--data.workers=1", "--model.epochs=1", "--model.lr=0.05", "--model.augmentation.least_crop=0.3"]
        toys.fit_vim(Path("pets"), *flags, "--model.augmentation.erasing=0.5")
    Path("script.py").write_text(PRELUDE + documented_example() + EPILOGUE)
    places = [str(toys.ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = toys.python("script.py", PYTHONPATH=os.pathsep.join(places), CL_LIGHTNING_CACHE="own_cache")
    assert (done.returncode, done.stdout.count("started"), "Traceback" in done.stderr) == (0, 1, False), done.stderr
    (learnt,) = Path("runs").iterdir()
    expected = cl_lightning.load(learnt, "cpu").probabilities("unsorted")
    torch.testing.assert_close(torch.load("probabilities.pt"), expected, atol=1e-3, rtol=0)
    cl_lightning.load("pets", "cpu").learn("more_photos", "on_cpu", ["--data.workers=0"])
    lifecycle.assert_same_learning(learnt, Path("on_cpu"))


def stamped(picture):
    """Put the id of the process that decodes into the pixels."""
    return Image.frombytes("RGB", (2, 1), os.getpid().to_bytes(6))


@pytest.mark.parametrize(
    ("platform", "method", "is_forked"),
    [
        ("linux", None, True),
        ("linux", "forkserver", True),  # Python 3.14's default
        ("linux", "spawn", False),
        ("darwin", None, False),
        ("win32", None, False),
    ],
)
def test_processes_decode_on_linux_and_threads_elsewhere(platform, method, is_forked, monkeypatch):
    if is_forked and "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs fork")
    monkeypatch.setattr("cl_lightning.data.workers.sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: method)
    batches, state = DecodedBatches([PillowImage(Image.new("L", (1, 1)))] * 19, 2, stamped), torch.get_rng_state()
    found = list(in_turn(lambda pixels: {"id": pixels.permute(0, 2, 3, 1)}, batches, torch.device("meta")))
    assert [row for batch in found for row in batch.rows] == [*range(19)]
    decoders = {int.from_bytes(bytes(row.tolist())) for batch in found for row in batch.outputs["id"]}
    assert (os.getpid() not in decoders) == is_forked
    assert torch.get_rng_state().equal(state)
