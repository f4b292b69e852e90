"""The scalars that TensorBoard shows."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.loggers import Logger

from cl_lightning.callbacks.task_metrics import TaskMetrics
from cl_lightning.tasks.loop import LeanCallback


class Scalars(LeanCallback):
    """Logs losses and learning rates every `log_every_n_steps` and at a task's first step, and scores after it.

    It writes to the loggers directly, since `self.log` would add a sixth to the time of an FMM step.
    """

    def __init__(self, metrics: TaskMetrics, own_logger: Callable[[], Logger] | None) -> None:
        self.metrics, self.own_logger = metrics, own_logger

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.own_logger:
            trainer.logger = self.own_logger()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = self._first_step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, index: int) -> None:
        step, every = trainer.global_step, trainer.log_every_n_steps  # type: ignore[attr-defined]
        has_stepped, self._step = step > self._step, step  # not while gradients accumulate
        if has_stepped and ((step == self._first_step + 1 and pl_module.epoch == 0) or (every and step % every == 0)):
            parts = pl_module.ranks.gathered({name: value.item() for name, value in pl_module.losses.items()})
            losses = {f"loss/{name}": fmean(part.get(name, 0) for part in parts) for name in parts[0]}
            rates = {f"lr/group_{n}": group["lr"] for n, group in enumerate(trainer.optimizers[0].param_groups)}
            self._log(trainer, losses | rates | {"task": pl_module.task + 1})

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        summary = self.metrics.summary()
        scores = {"accuracy/seen": summary.pop("last")} | {f"accuracy/{key}": value for key, value in summary.items()}
        scores |= {f"task_accuracy/{task:03}": value for task, value in enumerate(self.metrics.matrix[-1], start=1)}
        self._log(trainer, {name: value for name, value in scores.items() if value is not None})

    def _log(self, trainer: Trainer, values: dict[str, float]) -> None:
        for logger in trainer.loggers:
            logger.log_metrics(values, trainer.global_step)
