"""Time and peak memory of whole `fit` commands on synthetic features, up to ten times the size of CIFAR-100.

python benchmarks/scale.py [--classes 1000] [--images 500] [--inner true] [--methods '[deep_head]']
"""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from common import hardware
from jsonargparse import auto_cli
from safetensors.torch import save_file
from tabulate import tabulate

from cl_lightning.clip import ClipModule
from cl_lightning.heads.deep import TOKENS
from cl_lightning.runs import folder
from cl_lightning.tasks import Mechanism

METHODS = {"hdsd": ["--model.epochs=2", "--model.extra_epochs=0"], "deep_head": ["--config=deep_head"]}


class Stopwatch(Mechanism):
    """Notes when each task begins, and how long each save takes, in the file $TIMES."""

    def on_build(self, module) -> None:
        self.tasks, self.saves, write = [], [], folder.write_checkpoint

        def timed(*arguments) -> None:
            started = time.monotonic()
            write(*arguments)
            self.saves.append(time.monotonic() - started)

        folder.write_checkpoint = timed

    def on_task_start(self, module) -> None:
        self._started = time.monotonic()

    def on_validation_end(self, trainer, module) -> None:
        self.tasks.append(time.monotonic() - self._started)

    def on_fit_end(self, trainer, module) -> None:
        Path(os.environ["TIMES"]).write_text(json.dumps([self.tasks, self.saves]))


def write_blobs(root: Path, classes: int, images: int, inner: bool) -> None:
    """Gaussian classes that overlap, in directions of falling size, with a fifth as many test images."""
    torch.manual_seed(0)
    names, widths = [f"class {n}" for n in range(classes)], {"features": 512} | dict.fromkeys(TOKENS * inner, 768)
    centres = {key: torch.randn(classes, n) * torch.arange(10, n + 10).rsqrt() for key, n in widths.items()}
    text = F.normalize(centres["features"] + 0.1 * torch.randn(classes, 512))
    metadata = {"classes": names, "prompts": ClipModule().prompts(names), "inner": [*widths][1:], "blocks": 12 * inner}
    metadata = {key: json.dumps(value) for key, value in metadata.items()}
    metadata |= {"model": "ViT-B-16-quickgelu", "pretrained": "openai"}
    for split, count in (("train", images), ("test", images // 5)):
        labels, noise = torch.arange(classes).repeat(count), 0.9 if inner else 0.4
        rows = (torch.randn(len(labels), x.shape[1]).mul_(noise).add_(x[labels]).half() for x in centres.values())
        tensors = dict(zip(widths, rows, strict=True))
        save_file(tensors | {"labels": labels, "text": text}, root / f"{split}.safetensors", metadata)


def own_memory(pid: int) -> int:
    """Return a process's KiB on Linux, without mapped files, which the system can drop whenever it needs the room."""
    found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) if found else 0


def measure(method: str, root: Path, increment: int) -> list:
    command = [sys.executable, "-m", "cl_lightning", "fit", "--config=cifar100_b0inc10", *METHODS[method]]
    command += [f"--data.root={root}", "--data.benchmark=null", f"--data.increment={increment}"]
    command += [f"--run_dir={root / method}", "--mechanisms.stopwatch=scale.Stopwatch", "--trainer.accelerator=cpu"]
    paths = os.pathsep.join([str(Path(__file__).parent.absolute()), *sys.path])
    started = time.monotonic()
    process = subprocess.Popen(
        command, env=os.environ | {"TIMES": str(root / "times"), "PYTHONPATH": paths}, stdout=subprocess.DEVNULL
    )
    peak = 0
    while process.poll() is None:
        peak = max(peak, own_memory(process.pid))
        time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{method} failed")
    seconds, (tasks, saves) = time.monotonic() - started, json.loads((root / "times").read_text())
    megabytes = (root / method / "last.ckpt").stat().st_size / 1e6
    last = json.loads((root / method / "results.json").read_text())["last"]
    each = " ".join(f"{task:.1f}" for task in tasks)
    return [method, seconds, peak / 2**20, megabytes, 100 * sum(saves) / seconds, last, each]


def main(classes: int = 1000, images: int = 500, tasks: int = 10, inner: bool = False, methods: list[str] = [*METHODS]):  # noqa: B006
    """With `inner`, the features come with the deep head's tokens: 6,656 numbers an image in place of 512."""
    with TemporaryDirectory() as scratch:
        # In a process of its own, which gives the memory back.
        writer = multiprocessing.get_context("spawn").Process(
            target=write_blobs, args=(Path(scratch), classes, images, inner)
        )
        writer.start()
        writer.join()
        rows = [measure(method, Path(scratch), classes // tasks) for method in methods]
    print(f"{classes:,} classes of {images} images, on {hardware(torch.device('cpu'))}")
    headers = ["", "Seconds", "Peak GiB", "Checkpoint MB", "Saving %", "Last", "Seconds by task"]
    print(tabulate(rows, headers, tablefmt="github", floatfmt=".2f"))


if __name__ == "__main__":
    auto_cli(main)
