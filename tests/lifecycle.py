"""Takes a model through every verb on one device, and keeps the outcomes for a comparison with another device's."""

import os
import shutil
from pathlib import Path

import simulated_device
import torch
import toys

import cl_lightning
from cl_lightning.cli import main
from cl_lightning.monitoring import dashboard
from cl_lightning.runs import verbs
from cl_lightning.tasks import TaskModule

RESUMED = ("between_tasks", "within_a_task")
MODELS = ("fit", "learn", "export")


def _watch_epochs(device):
    """Check where each epoch runs, and keep the run folder as a kill in the last task's two epochs would leave it."""
    start_epoch = TaskModule.on_train_epoch_start

    def on_train_epoch_start(module):
        start_epoch(module)
        assert {weight.device.type for weight in module.state_dict().values()} == {device}
        if module.task + 1 == len(module.scenario) and not Path("fit/results.json").exists():
            assert Path("fit/last.ckpt").exists() or module.task == module.epoch == 0
            shutil.copytree("fit", RESUMED[module.epoch])

    TaskModule.on_train_epoch_start = on_train_epoch_start


def _begin(device):
    if device == simulated_device.NAME:
        simulated_device.install()
    os.environ["CL_LIGHTNING_CACHE"] = str(Path(f"cache_of_{device}").absolute())  # or one would encode for both
    torch.backends.cudnn.allow_tf32 = False


def run_on(device, command):
    _begin(device)
    main([*command, f"--trainer.accelerator={device}"])


def go_through(device, settings, more_images):
    """Work in a folder named after the device. `settings` are the arguments of `fit`.

    The CPU is the reference, and only needs to fit, learn and encode.
    """
    _begin(device)
    Path(device).mkdir()
    os.chdir(device)
    _watch_epochs(device)
    if device == "cpu":
        dashboard.events.add = lambda *_: None  # its pictures take much of a toy run's time
    on_device = f"--trainer.accelerator={device}"
    main(["fit", *settings, on_device, "--run_dir=fit"])
    main(["learn", "fit", str(more_images), on_device, "--run_dir=learn"])
    if "encoder" in torch.load("fit/last.ckpt")["settings"]["model"]["init_args"]:
        main(["encode", *settings, on_device, "--out=features"])
    if device == "cpu":
        return
    for run in filter(os.path.exists, RESUMED):
        main(["fit", *settings, on_device, f"--run_dir={run}"])
    cl_lightning.load("learn", device).export("export")
    main(["predict", "export", str(more_images), f"--device={device}"])
    probabilities = {model: cl_lightning.load(model, device).probabilities(more_images) for model in MODELS}
    torch.save({"scores": verbs.test(Path("fit"), [on_device]).matrix, "probabilities": probabilities}, "outcomes.pt")


def assert_same_learning(found, expected):
    """Compare a run on a second device with the CPU's."""
    results, checkpoints = toys.results_of(found), [torch.load(run / "last.ckpt", "cpu") for run in (found, expected)]
    assert results["provenance"]["hardware"]["device"] != "cpu"
    # The deep head is fitted to random samples along eigenvectors, and rounding can flip the signs of those.
    is_deep = results["method"].startswith("Deep head")
    for name, weight in checkpoints[1]["state_dict"].items():  # Adam magnifies the rounding of a gradient near zero
        assert is_deep or (checkpoints[0]["state_dict"][name] - weight).abs().quantile(0.9) < 1e-4 * max(
            1, weight.abs().max()
        ), name
    class_means = (
        [x.get("means") for x in (*each["callbacks"].values(), each.get("head", {}))] for each in checkpoints
    )
    torch.testing.assert_close(*class_means, atol=1e-4, rtol=0)
    if not is_deep:
        assert results["accuracy_matrix"] == toys.results_of(expected)["accuracy_matrix"]
