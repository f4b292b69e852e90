"""Training from features, against a bare PyTorch loop that takes the same steps.

python benchmarks/training.py FEATURES_FOLDER [--name cifar100_b0inc10.yaml]
"""

import contextlib
import io
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import bare_loop
import torch
import torch.nn.functional as F
from common import hardware, race
from jsonargparse import auto_cli
from tabulate import tabulate

from cl_lightning.runs import verbs
from cl_lightning.runs.config import flatten, load
from cl_lightning.runs.experiment import Experiment


def main(features: Path, name: str = "cifar100_b0inc10.yaml", rounds: int = 3):
    """Time all of `fit` (config, data, logs, checkpoints), and measure its peak memory in a process of its own."""
    flags = [f"--data.root={features}", "--trainer.accelerator=cpu"]
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-m", "cl_lightning", "fit", f"--config={name}", f"--run_dir={run}", *flags]
        subprocess.run(command, check=True, capture_output=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20

    experiment = Experiment("fit", load([name]), flags)
    (data := experiment.datamodule).setup("fit")
    prompts = experiment.model.prompts(data.scenario.classes)
    texts = experiment.model.encoder.origin(prompts, data.origin).texts
    text = F.normalize(torch.stack([texts[prompt] for prompt in prompts]))
    tensors = data.train.features(), data.train.labels, data.scored.features(), data.scored.labels, text
    scores = {}

    def bare():
        accuracies = bare_loop.learn(*tensors, data.scenario.task_sizes, flatten(experiment.resolved))
        scores["bare loop"] = statistics.mean(accuracies), accuracies[-1]

    def fit():
        with (
            tempfile.TemporaryDirectory() as run,
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            results = verbs.fit(load([name]), "", [f"--run_dir={run}", *flags]).results
        scores["cl-lightning"] = results["avg"], results["last"]

    times = race({"bare loop": bare, "cl-lightning": fit}, rounds)
    rows = [[who, time, time / times["bare loop"], *scores[who]] for who, time in times.items()]
    print(f"{hardware(torch.device('cpu'))}, {name}")
    print(tabulate(rows, ["", "Seconds", "× bare", "Avg", "Last"], floatfmt=".2f"))
    print(f"Peak memory of `cl-lightning fit`: {peak:.2f} GiB")


if __name__ == "__main__":
    auto_cli(main)
