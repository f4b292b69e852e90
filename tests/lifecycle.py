"""Takes a model through every verb on one device, and keeps the outcomes for a comparison with another device's."""

import os
import shutil
from pathlib import Path

import simulated_device
import torch

import cl_lightning
from cl_lightning.cli import main
from cl_lightning.runs import dashboard, verbs
from cl_lightning.tasks import TaskModule

RESUMED = ("between_tasks", "within_a_task")
RUNS = ("fit", *RESUMED, "learn")


def _watch_epochs(device):
    """Check where each epoch runs, and keep the run folder as a kill in the last task's two epochs would leave it."""
    start_epoch = TaskModule.on_train_epoch_start

    def on_train_epoch_start(module):
        start_epoch(module)
        assert {weight.device.type for weight in module.parameters()} == {device}
        if module.task + 1 == len(module.scenario) and not Path("fit/results.json").exists():
            assert Path("fit/last.ckpt").exists() or module.task == module.epoch == 0
            shutil.copytree("fit", RESUMED[module.epoch])

    TaskModule.on_train_epoch_start = on_train_epoch_start


def run_on(device, command):
    if device == simulated_device.NAME:
        simulated_device.install()
    os.environ["CL_LIGHTNING_CACHE"] = f"cache_of_{device}"
    main([*command, f"--trainer.accelerator={device}"])


def go_through(device, folder, settings, more_images):
    """Work in `folder`, with a cache of its own. `settings` are the arguments of `fit`."""
    if device == simulated_device.NAME:
        simulated_device.install()
    folder.mkdir()
    os.chdir(folder)
    os.environ["CL_LIGHTNING_CACHE"] = str(folder / "cache")
    torch.backends.cudnn.allow_tf32 = False
    _watch_epochs(device)
    if device == "cpu":  # the reference needs no pictures, which take most of its time
        dashboard.records.add = lambda *_: None
    on_device = f"--trainer.accelerator={device}"
    for run in ("fit", *RESUMED):
        if run == "fit" or (device != "cpu" and Path(run).exists()):
            main(["fit", *settings, on_device, f"--run_dir={run}"])
    scores = verbs.test(Path("fit"), [on_device]).matrix
    model = cl_lightning.load("fit", device)
    probabilities = {"fit": model.probabilities(more_images)}
    probabilities["learn"] = model.learn(more_images, "learn").probabilities(more_images)
    model.export("export")
    probabilities["export"] = cl_lightning.load("export", device).probabilities(more_images)
    main(["predict", "export", str(more_images), f"--device={device}"])
    if "encoder" in torch.load("fit/last.ckpt")["settings"]["model"]["init_args"]:
        main(["encode", *settings, on_device, "--out=features"])
    torch.save({"scores": scores, "probabilities": probabilities}, "outcomes.pt")
