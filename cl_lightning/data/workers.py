"""Worker processes that never run the user's script again, so that it needs no `if __name__ == "__main__"` guard."""

import multiprocessing
import sys
from typing import Any

import torch
from torch.utils.data import DataLoader

MOST_WORKERS = 16


def can_fork() -> bool:
    """Whether workers can start at once, as copies of this process.

    That is safe on Linux alone, where we fork even though Python defaults to a fork server. A program that has
    chosen `spawn` has its reasons, and a daemon, such as a worker of a pool, may have no children.
    """
    has_chosen_spawn = multiprocessing.get_start_method(allow_none=True) == "spawn"
    return sys.platform == "linux" and not has_chosen_spawn and not multiprocessing.current_process().daemon


def _context() -> Any:
    if can_fork():
        return multiprocessing.get_context("fork")
    from joblib.externals.loky.backend import get_context

    return get_context("loky")  # which is `spawn` without the import of the main module


def in_workers(batches: Any, workers: int, device: torch.device) -> DataLoader:
    """Return a loader of `batches[0]`, `batches[1]` and so on. It leaves the global random generator alone."""
    return DataLoader(
        batches,
        batch_size=None,
        num_workers=workers,
        multiprocessing_context=_context() if workers else None,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),
    )
