"""Guards of every run: against divergence, early stops, state that cannot be saved, and a growing heap."""

import ctypes
import platform
from collections import OrderedDict
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor

from cl_lightning.tasks.loop import LeanCallback, epoch_index
from cl_lightning.utils.errors import InputError

CHECK_EVERY_STEPS = 50  # each check waits for the accelerator, and for the other ranks


class FiniteGuard(LeanCallback):
    """Watches every step's loss, the weights after each epoch, and the logits that are scored."""

    def __init__(self) -> None:
        self._seen: list[torch.Tensor] = []

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if not module.losses:  # nothing trains
            return
        self._seen.append(module.losses["total"].detach().float())
        is_last = index + 1 == trainer.num_training_batches
        if is_last or len(self._seen) == CHECK_EVERY_STEPS:
            self._check(module, "The loss")
        if is_last:  # the last step's gradient shows in no loss
            self._seen = [weight.detach().sum() for weight in module.parameters()]
            self._check(module, "A weight")

    def on_validation_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *args: Any, **_: Any) -> None:
        self._seen += [outputs.amax().float()] if len(outputs) else []

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check(pl_module, "A logit")

    def _check(self, module: Any, what: str) -> None:
        value, self._seen = torch.stack(self._seen).sum() if self._seen else torch.zeros(()), []
        if not (value := module.ranks.all_reduce(value)).isfinite():
            with module.ranks.together():
                raise InputError(
                    f"{what} is {value.item()} in epoch {module.epoch + 1} of task {module.task + 1}, so nothing more "
                    f"is saved.{' Try a lower learning rate, in another --run_dir.' if module.losses else ''}"
                )


class StopGuard(LeanCallback):
    """Refuses to stop early. The Trainer would end the whole run, and leave a task neither fused nor scored."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.early_stopping_callbacks:
            raise InputError(
                "EarlyStopping cannot be used: it would end the whole run, and a task is scored only after its last "
                "epoch. Lower --model.epochs, or let BestEpoch choose a fine-tuned network's epoch."
            )

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if trainer.should_stop:
            raise InputError("A callback has stopped the Trainer before the run's end. The same command resumes.")

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if epoch_index(trainer) < module.schedule.total:
            self.on_train_batch_end(trainer)


class HeapTrim(LeanCallback):
    """Gives free memory back after each task. With glibc, the holes that a task leaves add up to a copy of the data."""

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)


PLAIN = (type(None), bool, int, float, str, bytes)


def demand_storable(value: object, name: str) -> None:
    """Refuse all but tensors and builtins. Their subclasses, such as NumPy's floats, would not load either."""
    if isinstance(value, dict) and type(value) in (dict, OrderedDict):
        for key, each in value.items():
            demand_storable((key, each), f"{name}.{key}")
    elif isinstance(value, list | tuple | set) and type(value) in (list, tuple, set):
        for each in value:
            demand_storable(each, name)
    elif not isinstance(value, Tensor) and type(value) not in PLAIN:
        raise InputError(
            f"{name} holds a {type(value).__name__}, but a checkpoint takes tensors and builtins only. "
            "Of a network, keep its state_dict()."
        )
