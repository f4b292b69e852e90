"""Every bundled method through every verb on a second device, with the results that it has on the CPU."""

from functools import partial
from pathlib import Path

import lifecycle
import processes
import pytest
import simulated_device
import torch
import toys
from safetensors.torch import load_file

import cl_lightning
from cl_lightning.data.classes import Benchmark
from cl_lightning.runs import config, verbs

NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]
TOY_VIM = {"pretrained": "null", "width": 8, "depth": 1, "patch_size": 4, "image_size": 8, "states": 4}
TOY_VIM |= {"lr": 0.01, "lr_scale": 1, "warmup_epochs": 0}


def bundled_methods():
    """Return each overlay after a base, and one experiment for each combination of a module and mechanisms."""
    experiments = {}
    for name in (name for name in config.bundled() if name not in toys.OVERLAYS):
        settings = toys.settings_of(name)
        experiments.setdefault(frozenset(x for key, x in settings.items() if key.endswith("class_path")), name)
    return {name: [toys.OVERLAYS[name], name] for name in toys.distinct_overlays()} | {
        name: [name] for name in experiments.values()
    }


METHODS = bundled_methods()


@pytest.fixture(params=[simulated_device.NAME, "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return request.param


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Six classes, and for `learn` a new one and more images of a known one."""
    root = tmp_path_factory.mktemp("photos")
    return toys.write_images(root / "first", NAMES, 6), toys.write_images(root / "more", ["cat", "gnu"], 6, seed=1)


def toy_settings(configs, root, clip):
    """Return the arguments of `fit`, for three tasks of at most two epochs. A config's one task stays one."""
    is_encoder = configs[-1] in toys.ENCODER_OVERLAYS
    configs = [configs[0], *toys.on_toy_encoders(configs[-1], Path("toys").absolute())] if is_encoder else configs
    given = toys.settings_of(*configs)
    flags = {"data.root": root, "data.benchmark": "null", "data.batch_size": 6}
    flags |= {"data.increment": 2, "data.base_classes": 0} if given.get("data.increment", 2) else {}
    if "model.head.class_path" not in given:
        flags["model.epochs"] = min(2, given.get("model.epochs", 2))
    if given["model.class_path"].endswith("VimModule"):
        flags |= {f"model.{key}": value for key, value in TOY_VIM.items()}
        flags |= {"data.selection_share": 0.2} if given.get("data.selection_share") else {}
    elif not is_encoder:
        flags |= {"model.encoder.model": clip, "model.encoder.precision": "float32"} | toys.smaller(given)
        flags |= {"model.extra_epochs": 0} if "model.extra_epochs" in given else {}
        flags |= {"mechanisms.replay.samples": 40} if "mechanisms.replay.class_path" in given else {}
        flags |= {"mechanisms.hard_pairs.distance": 2} if "mechanisms.hard_pairs.class_path" in given else {}
    return [*(f"--config={name}" for name in configs), *(f"--{key}={value}" for key, value in flags.items())]


def succeed(*works):
    ended = processes.run_each(works, [{}] * len(works))
    for each in ended:
        assert each.status == 0, each.err
        assert "Traceback" not in each.err, each.err  # a picture that fails is only logged
    return ended


@pytest.mark.parametrize("method", METHODS)
def test_every_verb_gives_what_it_gives_on_the_cpu(method, device, photos, toy_clip):
    settings, more = toy_settings(METHODS[method], photos[0], toy_clip), photos[1]
    ended = succeed(*(partial(lifecycle.go_through, each, settings, more) for each in (device, "cpu")))
    there, here = Path(device), Path("cpu")
    for run in ("fit", "learn"):
        lifecycle.assert_same_learning(there / run, here / run)
    for run in lifecycle.RESUMED[: 1 + ("--model.epochs=2" in settings)]:
        lifecycle.assert_same_learning(there / run, here / "fit")
    outcomes = torch.load(there / "outcomes.pt")
    assert outcomes["scores"] == verbs.test(there / "fit", ["--trainer.accelerator=cpu"]).matrix
    expected = {model: cl_lightning.load(there / model, "cpu").probabilities(more) for model in lifecycle.MODELS}
    torch.testing.assert_close(outcomes["probabilities"], expected, atol=1e-3, rtol=0)
    assert ended[0].out.count(f"{more}/") == 12  # the rows of `predict`
    for path in here.glob("features/*.safetensors"):
        torch.testing.assert_close(load_file(there / "features" / path.name), load_file(path), atol=1e-4, rtol=0)


def test_imagenet_100_runs_by_its_own_config(device, toy_clip):
    ids = Benchmark.load("imagenet100").ids
    toys.write_images(Path("imagenet/train"), ids, 3)
    toys.write_images(Path("imagenet/val"), ids, 1, seed=1)
    flags = ["--data.root=imagenet", f"--model.encoder.model={toy_clip}", "--model.encoder.precision=float32"]
    command = ["fit", "--config=imnet100_b0inc10.yaml", *flags, "--model.epochs=2"]
    succeed(*(partial(lifecycle.run_on, x, [*command, f"--run_dir={x}"]) for x in (device, "cpu")))
    assert toys.results_of(Path(device))["task_sizes"] == [10] * 10
    lifecycle.assert_same_learning(Path(device), Path("cpu"))
