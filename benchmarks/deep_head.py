"""The accuracy tables of docs/deep-head.md. An interrupted study resumes where it stopped.

python benchmarks/deep_head.py tasks CIFAR100_IMAGES [--overlays dinov2_b]
python benchmarks/deep_head.py many CIFAR100_IMAGES
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from jsonargparse import auto_cli
from lightning import LightningModule, Trainer
from studies import folder_of, run
from tabulate import tabulate
from torchmetrics.functional.classification import multiclass_calibration_error

from cl_lightning.heads import DeepHead
from cl_lightning.report.groups import spread
from cl_lightning.runs.checkpoint import read_finished
from cl_lightning.tasks import Mechanism


class Calibration(Mechanism):
    """Keeps the expected calibration error of the latest scoring, over 15 bins, in percent."""

    title = ""
    saved = ("error",)
    error = 0.0

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._batches = []

    def on_validation_batch_end(self, trainer, pl_module, logits, batch, *rest) -> None:
        self._batches.append((logits.softmax(1), batch.labels))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        probabilities, labels = map(torch.cat, zip(*self._batches, strict=True))
        self.error = 100 * multiclass_calibration_error(probabilities, labels, probabilities.shape[1]).item()


def scored(words: str, seed: int, root: Path, out: Path) -> dict:
    results = run(words, seed, root, out, "--mechanisms.calibration=deep_head.Calibration")
    path, checkpoint = read_finished(folder_of(words, seed, out))
    return results | {"ece": checkpoint["callbacks"]["Calibration"]["error"], "megabytes": path.stat().st_size / 1e6}


def tasks(
    root: Path, overlays: str = "", seeds: int = 3, out: Path = Path("runs/deep_head"), jobs: int = os.cpu_count()
):
    """Print the mean ± standard deviation over seeds in CIFAR-100's B0 Inc10. `overlays` may hold flags too."""
    words = f"cifar100_b0inc10 deep_head {overlays}"
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        runs = [*pool.map(partial(scored, words, root=root, out=out / root.name), range(seeds))]
    row = [str(spread(each[key] for each in runs)) for key in ("avg", "last", "ece", "megabytes")]
    print(tabulate([row], ["Avg", "Last", "ECE", "MB"], tablefmt="github"))


def many(root: Path, out: Path = Path("runs/many")):
    """Imitate the fit for 1,000 classes with 100, on held-out training images."""
    words, table = "cifar100_b0inc10 deep_head --data.increment=null --data.validation_share=0.2", []
    usual = DeepHead.settings
    tenth = {name: getattr(usual, name) // 10 for name in ("samples", "most_axes", "principal_axes")}
    for name, settings in (("100", usual), ("1,000", replace(usual, **tenth))):
        DeepHead.settings = settings
        results = scored(words, 0, root, out / name)
        table.append([name, results["last"], results["ece"]])
    print(tabulate(table, ["As for classes", "Last", "ECE"], tablefmt="github", floatfmt=".1f"))


if __name__ == "__main__":
    auto_cli([tasks, many])
