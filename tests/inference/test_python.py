"""`cl_lightning.fit`, and images in memory."""

import sys
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from PIL import Image

import cl_lightning


@pytest.fixture
def model(toy_clip):
    photos = toys.write_images(Path("photos"), ["cat", "dog"], 5, ".png")
    flags = ["--data.root", photos, f"--model.encoder.model={toy_clip}", "--trainer.accelerator=cpu"]
    return cl_lightning.fit("folder.yaml", flags=flags)


def test_fit_returns_the_model_with_its_results_and_resumes(features, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    monkeypatch.setattr(sys, "ps1", "In: ", raising=False)
    flags = f"--data.root '{features}' --data.increment 2"
    model = cl_lightning.fit("base/hdsd", Path("simplecil.yaml"), flags=flags)
    assert model.path == Path("runs/hdsd+simplecil_seed0").absolute()
    assert model.results == toys.results_of(model.path)
    assert cl_lightning.fit("simplecil", run_dir="7", flags=flags).results["last"] == toys.results_of(Path("7"))["last"]
    assert cl_lightning.fit("base/hdsd", "simplecil", flags=flags).results == model.results
    assert (model.results["method"], len(model.classes)) == ("SimpleCIL", 6)
    model.export("out")
    assert cl_lightning.load("out").results is None
    for more, message in (
        (" --data.incremnt 3", "Did you mean"),
        (" --trainer.devices 2 --trainer.accelerator cpu", "In a notebook"),
    ):
        with pytest.raises(cl_lightning.InputError, match=message):
            cl_lightning.fit("simplecil", flags=flags + more)


def test_fit_leaves_the_callers_random_numbers_alone(features):
    def draws(between):
        np.random.seed(5), torch.manual_seed(5)
        between()
        return np.random.rand(), torch.rand(1).item()

    assert draws(lambda: cl_lightning.fit("simplecil", flags=["--data.root", features])) == draws(lambda: None)


def test_every_form_of_an_image_gets_its_files_prediction(model):
    path = Path("photos/cat/0.png")
    pixels = np.array(Image.open(path))
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    forms = [path.read_bytes(), BytesIO(path.read_bytes()), pixels, pixels[None] / 255, tensor, tensor[None] / 255]
    for form in forms:
        assert model.probabilities(form).equal(model.probabilities(path))
    assert [each.path for each in model.predict(forms)] == [""] * 6
    with pytest.raises(cl_lightning.InputError, match=r"images\[1\]: not an image"):
        model.predict([pixels, b"text"])


def test_learn_takes_each_classs_images_from_memory(model):
    first, folder = model.path, toys.write_images(Path("more"), ["dog", "eel"], 6, ".png", seed=1)
    eels = np.stack([Image.open(path) for path in sorted(folder.glob("eel/*"))])
    model.learn({"dog": [path.read_bytes() for path in folder.glob("dog/*")], "eel": eels})
    assert model.classes == ["cat", "dog", "eel"]
    from_files = cl_lightning.load(first, "cpu").learn(folder)
    torch.testing.assert_close(*(torch.load(each.path / "last.ckpt")["head"]["means"] for each in (model, from_files)))
    with pytest.raises(cl_lightning.InputError, match="learnt all training images in the given data"):
        model.learn({"eel": eels})
    with pytest.raises(cl_lightning.InputError, match="by its name"):
        model.learn(eels)
