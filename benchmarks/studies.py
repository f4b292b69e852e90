"""What the accuracy studies share. Each run has its own folder, so an interrupted study resumes where it stopped."""

import contextlib
import io
import re
from pathlib import Path

import torch

from cl_lightning.runs import config, verbs


def folder_of(words: str, seed: int, out: Path) -> Path:
    return out / re.sub(r"[^\w.]+", "-", f"{words} seed{seed}")


def run(words: str, seed: int, root: Path | None, out: Path, *more_flags: str) -> dict:
    """Fit on one thread, which makes the result the same however many run side by side."""
    torch.set_num_threads(1)
    configs = [word for word in words.split() if not word.startswith("--")]
    flags = [word for word in words.split() if word.startswith("--")]
    flags += [
        f"--seed_everything={seed}",
        f"--data.root={root or 'null'}",
        f"--run_dir={folder_of(words, seed, out)}",
        "--trainer.accelerator=cpu",
        *more_flags,
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        return verbs.fit(config.load(configs), "", [*flags, "--trainer.enable_progress_bar=false"]).results
