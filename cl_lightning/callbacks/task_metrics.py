"""Metric aggregation."""

from typing import Any

from lightning import LightningModule, Trainer

from cl_lightning.tasks import Batch, Mechanism, TaskModule
from cl_lightning.tasks.metrics import TaskAccuracy
from cl_lightning.tasks.scores import summarise


class TaskMetrics(Mechanism[TaskModule]):
    """Fills the accuracy matrix, one row after each task. A test scores the last row again."""

    saved = ("matrix", "counts")

    def __init__(self) -> None:
        self.matrix: list[list[float | None]] = []
        self.counts: list[int] = []

    def summary(self) -> dict[str, float | None]:
        """A run that adds a task to a model has scored no earlier one, so it cannot say how things went over time."""
        unknown = dict.fromkeys(("avg", "aia", "fm") if self._module.inheritance else ())
        return summarise(self.matrix, self.counts) | unknown

    def on_build(self, module: TaskModule) -> None:
        self._module = module
        self._accuracy = TaskAccuracy(module.scenario.task_sizes).to(module.trainer.strategy.root_device)

    def inherit(self, module: TaskModule, state: dict[str, Any]) -> None:
        self.matrix, self.counts = [[None] * (task + 1) for task in range(module.first_task)], [0] * module.first_task

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, *args: Any, **kwargs: Any
    ) -> None:
        self._accuracy.update(outputs, batch.labels)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        task = self._module.task
        accuracies, counts = self._accuracy.compute()
        self._accuracy.reset()
        self.matrix[task:], self.counts = [accuracies[: task + 1]], counts[: task + 1]

    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
