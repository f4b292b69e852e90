"""`learn` and `predict` against the encoder alone.

python benchmarks/own_images.py RUN FOLDER_OF_NEW_CLASSES FOLDER_OF_PHOTOGRAPHS
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from common import hardware, race, seconds
from jsonargparse import auto_cli
from tabulate import tabulate

import cl_lightning
from cl_lightning.clip import ClipEncoder
from cl_lightning.runs.model import list_images


def command(*arguments: object) -> float:
    line = [sys.executable, "-m", "cl_lightning", *map(str, arguments)]
    return seconds(lambda: subprocess.run(line, check=True, capture_output=True))


def main(run: Path, new_classes: Path, photographs: Path, images: int = 32, rounds: int = 2):
    """Time whole commands, and streams in one process. Encode the new classes first, so that `learn` finds them."""
    model = cl_lightning.load(run)
    tower, rows = ClipEncoder().tower(model.device), []
    for folder in (photographs, new_classes):
        some = list_images(folder)[:images]
        paths = list(map(str, some))
        model.predict(paths[:1])
        contenders = {"encoder": lambda: list(tower.run_over(some, tower)), "predict": lambda: model.predict(paths)}  # noqa: B023
        times = race(contenders, rounds)
        rows += [[f"{name}, {folder.name}, images a second", len(some) / time] for name, time in times.items()]
    count = len(list_images(new_classes))
    rows.append([f"Encoding all {count:,} new images at that speed, seconds", times["encoder"] * count / len(some)])
    with TemporaryDirectory() as out:
        rows.append(["cl-lightning learn, seconds", command("learn", run, new_classes, f"--run_dir={out}/run")])
        rows.append(["cl-lightning predict of one image, seconds", command("predict", run, paths[0])])
        rows.append(["cl-lightning export, seconds", command("export", run, f"--out={out}/export")])
        rows.append(["The export, MB", sum(path.stat().st_size for path in Path(out, "export").iterdir()) / 1e6])
    print(hardware(torch.device(model.device)), tabulate(rows, floatfmt=".2f"), sep="\n")


if __name__ == "__main__":
    auto_cli(main)
