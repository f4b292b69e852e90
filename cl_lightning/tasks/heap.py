"""Keeps a run's memory to what it holds."""

import ctypes
import platform

from lightning import LightningModule, Trainer

from cl_lightning.tasks.loop import LeanCallback


class HeapTrim(LeanCallback):
    """Gives free memory back after each task. With glibc, the holes that a task leaves add up to a copy of the data."""

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
