"""What TensorBoard shows, and when."""

import time
from collections.abc import Callable
from statistics import fmean
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from torch import Tensor

from cl_lightning.monitoring import events
from cl_lightning.monitoring.metrics import TaskMetrics, commonest_mistakes
from cl_lightning.tasks import Batch, TaskCallback, TaskModule
from cl_lightning.utils.plots import Drawing, accuracy_map
from cl_lightning.utils.time_budget import TimeBudget

LAYOUT = {  # of the tab "Custom Scalars": each chart's tags, as a regular expression
    "Accuracy": {
        "On all classes seen": "accuracy/(seen|avg)$",
        "On each task": "task_accuracy/",
        "Forgetting": "accuracy/fm$",
    },
    "Training": {"Loss terms": "loss/", "Learning rates": "lr/", "Images a second": "speed/"},
}
WORK_PER_DRAWING = 100
DRAWING_SECONDS = 1.0  # a guess, until the pictures have been drawn once


def _is_number(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, float)


class Dashboard(TaskCallback[TaskModule]):
    """Logs every `log_every_n_steps` and at a task's first step, and after each epoch whatever has been shown since.

    Numbers go through `self.log`, so that callbacks can monitor them. It hands them to the loggers itself, at the steps
    that a resumed run repeats. Plots are drawn after the last task, and otherwise take at most 1 % of a run's time.
    """

    def __init__(self, metrics: TaskMetrics, settings: dict[str, Any], own_logger: Callable[[], Logger] | None) -> None:
        self.metrics, self.settings, self.own_logger = metrics, settings, own_logger
        self._drawings: dict[str, Drawing] = {}
        self._budget = TimeBudget(time.monotonic(), WORK_PER_DRAWING, DRAWING_SECONDS)

    def on_build(self, module: TaskModule) -> None:
        self._module = module

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.own_logger:
            trainer.logger = self.own_logger()
        boards = [each for each in trainer.loggers if isinstance(each, TensorBoardLogger) and trainer.is_global_zero]
        self._writers = [board.experiment for board in boards]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        own = {title: tags for each in self._module.task_callbacks for title, tags in each.charts.items()}
        for writer in self._writers:
            events.introduce(writer, LAYOUT | {"Mechanisms": own} if own else LAYOUT, self.settings)
        for logger in (each for each in trainer.loggers if not isinstance(each, TensorBoardLogger)):
            logger.log_hyperparams(self.settings)
        self._count_images_anew()

    def on_epoch_begin(self, module: TaskModule) -> None:
        self._step = self._first_step = module.global_step

    def on_task_start(self, module: TaskModule) -> None:
        self._count_images_anew()

    def _count_images_anew(self) -> None:
        self._images, self._counted_since = 0.0, time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Batch, index: int) -> None:
        step, every = trainer.global_step, trainer.log_every_n_steps  # type: ignore[attr-defined]
        has_stepped, self._step = step > self._step, step  # not while gradients accumulate
        self._images += batch.share * module.ranks.count
        if (
            module.losses
            and has_stepped
            and ((step == self._first_step + 1 and module.epoch == 0) or (every and step % every == 0))
        ):
            for name, value in module.losses.items():
                module.show(f"loss/{name}", value)
            for number, group in enumerate(trainer.optimizers[0].param_groups):
                module.show(f"lr/group_{number}", group["lr"])
            module.show("task", module.task + 1)
            module.show("speed/images_per_second", self._images / (time.perf_counter() - self._counted_since))
            self._log()
            self._count_images_anew()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        summary, matrix = self.metrics.summary(), self.metrics.matrix
        scores = {"accuracy/seen": summary.pop("last")} | {f"accuracy/{key}": value for key, value in summary.items()}
        scores |= {f"task_accuracy/{task:03}": value for task, value in enumerate(matrix[-1], start=1)}
        for tag, value in scores.items():
            if value is not None:
                self._module.show(tag, value)
        self._module.show("accuracy/matrix", accuracy_map(matrix))
        mistakes = commonest_mistakes(self.metrics.pairs, self._module.scenario.classes)
        self._module.show("confused_classes", f"After task {len(matrix)}:\n\n{mistakes}")
        self._module.show("task", len(matrix))
        self._log()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """This comes before the checkpoint, so a resumed run has missed no number."""
        self._log()
        module, tasks_done = self._module, len(self.metrics.matrix)
        is_due = tasks_done == len(module.scenario) or self._budget.is_due(1, is_task_end=tasks_done > module.task)
        if self._drawings and is_due:
            with self._budget.timing(1):
                self._write(self._drawings)
            self._drawings.clear()

    def _log(self) -> None:
        """Numbers are averaged over the ranks that showed them. All else is rank 0's."""
        module, trainer = self._module, self._module.trainer
        shown, module.shown = module.shown, {}
        parts = module.ranks.all_gather_object({tag: float(value) for tag, value in shown.items() if _is_number(value)})
        numbers = {tag: fmean(part[tag] for part in parts if tag in part) for tag in set().union(*parts)}
        module.log_dict(numbers, logger=False, batch_size=1)
        for logger in trainer.loggers if numbers else ():
            logger.log_metrics(dict(sorted(numbers.items())), trainer.global_step)
        self._drawings |= {tag: value for tag, value in shown.items() if callable(value)}
        self._write({tag: value for tag, value in shown.items() if tag not in numbers and not callable(value)})

    def _write(self, shown: dict[str, Any]) -> None:
        for writer in self._writers:
            for tag, value in shown.items():
                events.add(writer, tag, value, self._module.trainer.global_step)
