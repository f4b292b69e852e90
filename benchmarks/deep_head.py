"""The accuracy tables of docs/deep-head.md. An interrupted study resumes where it stopped.

python benchmarks/deep_head.py cifar CIFAR100_IMAGES
python benchmarks/deep_head.py few FOLDER_WITH_TRAIN_AND_VAL
python benchmarks/deep_head.py many CIFAR100_IMAGES
"""

import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from jsonargparse import auto_cli
from lightning import LightningModule, Trainer
from studies import folder_of, run
from tabulate import tabulate
from torchmetrics.functional.classification import multiclass_calibration_error

from cl_lightning.heads import deep_fit, simulation
from cl_lightning.report.groups import spread
from cl_lightning.runs.checkpoint import read_finished
from cl_lightning.tasks import Mechanism

CIFAR = {  # the words of a run, and its seeds
    "10 tasks": ("cifar100_b0inc10 deep_head", 3),
    "20 tasks": ("cifar100_b0inc5 deep_head", 1),
    "5 tasks": ("cifar100_b0inc20 deep_head", 1),
    "10 tasks, shuffled": ("cifar100_b0inc10 deep_head --data.class_order=1", 1),
    "10 tasks, by the alphabet": ("cifar100_b0inc10 deep_head --data.class_order=natural", 1),
}
OTHER_DATA = "--data.benchmark=null --data.class_order=0"
METHODS = {
    "Deep head": f"cifar100_b0inc10 deep_head {OTHER_DATA}",
    "HDSD": f"cifar100_b0inc10 {OTHER_DATA}",
    "Zero-shot": f"cifar100_b0inc10 zero_shot {OTHER_DATA}",
}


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


def cifar(root: Path, out: Path = Path("runs/deep_head"), jobs: int = os.cpu_count()):
    """Print each setting's mean ± standard deviation over its seeds."""
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        rows = {
            name: [pool.submit(scored, words, seed, root, out) for seed in range(seeds)]
            for name, (words, seeds) in CIFAR.items()
        }
        keys = ("avg", "last", "ece", "megabytes")
        table = [[name, *(str(spread(x.result()[key] for x in runs)) for key in keys)] for name, runs in rows.items()]
    print(tabulate(table, ["", "Avg", "Last", "ECE", "MB"], tablefmt="github"))


def many(root: Path, out: Path = Path("runs/many")):
    """Imitate the fit for 1,000 classes with 100, on held-out training images."""
    words, table = "cifar100_b0inc10 deep_head --data.increment=null --data.validation_share=0.2", []
    tenfold = {
        "SAMPLES": deep_fit.SAMPLES // 10,
        "DECAY": deep_fit.DECAY * 10,
        "RESIDUAL_CLASSES": deep_fit.RESIDUAL_CLASSES // 10,
    }
    for name, constants in (("100", {}), ("1,000", tenfold | {"MOST_AXES": simulation.MOST_AXES // 10})):
        vars(deep_fit).update(constants)
        simulation.MOST_AXES = deep_fit.MOST_AXES
        results = scored(words, 0, root, out / name)
        table.append([name, results["last"], results["ece"]])
    print(tabulate(table, ["As for classes", "Last", "ECE"], tablefmt="github", floatfmt=".1f"))


def linked(root: Path, folder: Path, train: slice, val: slice) -> Path:
    """Make a data set of links to some of each class's images, in the order of their names."""
    for split, some in (("train", train), ("val", val)):
        for source in (root / split).iterdir():
            (folder / split / source.name).mkdir(parents=True, exist_ok=True)
            for image in sorted(source.rglob("*.JPEG"))[some]:
                if not (link := folder / split / source.name / image.name).exists():
                    link.symlink_to(image.resolve())
    return folder


def few(root: Path, out: Path = Path("runs/few"), most: int = 40, scored_images: int = 25, draws: int = 2):
    """Print Last and the calibration error by images a class, for draws that share no image."""
    table = []
    for shots in (1, 5, 20, most):
        found = {name: [] for name in METHODS}
        for draw in range(min(draws, most // shots)):
            place = out / f"{shots}-{draw}"
            data = linked(root, place / "data", slice(draw * shots, (draw + 1) * shots), slice(scored_images))
            for name, words in METHODS.items():
                found[name].append(scored(words, draw, data, place))
        lasts = [", ".join(f"{x['last']:.1f}" for x in runs) for runs in found.values()]
        table.append([shots, *lasts, statistics.mean(x["ece"] for x in found["Deep head"])])
    print(tabulate(table, ["Images a class", *METHODS, "Deep head's ECE"], tablefmt="github", floatfmt=".1f"))


if __name__ == "__main__":
    auto_cli([cifar, few, many])
