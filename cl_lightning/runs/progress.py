"""The progress bar."""

import sys
from typing import Any, cast

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from cl_lightning.callbacks.task_metrics import TaskMetrics
from cl_lightning.errors import some
from cl_lightning.tasks import Mechanism, TaskModule
from cl_lightning.tasks.loop import epoch_index


class TaskProgress(Mechanism[TaskModule], ProgressBar):
    """One bar over all epochs of the run, with the time left, and a line for each finished task."""

    def __init__(self, metrics: TaskMetrics) -> None:
        super().__init__()
        self.metrics, self._is_enabled = metrics, True
        self._bar = tqdm(disable=True)

    def disable(self) -> None:
        self._is_enabled = False

    def enable(self) -> None:
        self._is_enabled = True

    def on_build(self, module: TaskModule) -> None:
        """Say what was found, after the checks and before the long work."""
        if self._is_enabled:
            data = cast(Any, module.data)
            classes = [data.scenario.classes[label] for label in data.train.labels.unique().tolist()]
            images = f"{len(data.train):,} training and {len(data.scored):,} scored"
            print(f"{images} images of {len(classes)} classes: {some(classes)}", file=sys.stderr)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._module = cast(TaskModule, pl_module)
        self._bar = tqdm(
            total=self._module.schedule.total,
            initial=epoch_index(trainer),
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}",
            mininterval=0.5,
            leave=False,
            disable=not self._is_enabled,
        )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = self._module
        epochs = module.schedule.epochs(module.task)
        task = f"Task {module.task + 1}/{len(module.scenario)}"
        self._bar.set_description_str(f"{task}, epoch {module.epoch}/{len(epochs)}", refresh=False)
        self._bar.set_postfix_str(f"loss {module.losses['total'].item():.3f}", refresh=False)
        self._bar.update()
        if self._is_enabled and module.epoch == len(epochs):
            accuracy, data = self.metrics.summary()["last"], module.data
            coverage = data.coverage(module.new_labels.stop)
            score = "not scored" if accuracy is None else coverage.describe(accuracy, data.scored_on)
            tqdm.write(f"{task}: {score}", file=sys.stderr)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._bar.close()
