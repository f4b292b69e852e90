"""The accuracy matrix, and the classes that are confused."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from lightning import LightningModule, Trainer
from tabulate import tabulate
from torch import Tensor
from torchmetrics import Metric

from cl_lightning.tasks import Batch, TaskCallback, TaskModule
from cl_lightning.tasks.loop import LeanCallback
from cl_lightning.tasks.scores import summarise
from cl_lightning.utils.escaping import for_markdown


class TaskMetrics(TaskCallback[TaskModule]):
    """Fills the accuracy matrix, one row after each task. A test scores the last row again."""

    saved = ("matrix", "counts")

    def __init__(self) -> None:
        self.matrix: list[list[float | None]] = []
        self.counts: list[int] = []

    def summary(self) -> dict[str, float | None]:
        """A run that adds a task to a model has scored no earlier one, so it cannot say how things went over time."""
        unknown = dict.fromkeys(("avg", "aia", "fm") if self._module.parent else ())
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


class TaskAccuracy(Metric):
    """Counts images and right answers by the task that the true class belongs to, summed over ranks."""

    full_state_update = False
    correct: Tensor
    count: Tensor
    task_of_class: Tensor

    def __init__(self, task_sizes: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.register_buffer("task_of_class", torch.repeat_interleave(torch.tensor(task_sizes)))
        self.add_state("correct", torch.zeros(len(task_sizes), dtype=torch.long), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros(len(task_sizes), dtype=torch.long), dist_reduce_fx="sum")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        tasks = self.task_of_class[labels]
        self.correct += tasks[logits.argmax(1) == labels].bincount(minlength=len(self.count))
        self.count += tasks.bincount(minlength=len(self.count))

    def compute(self) -> tuple[list[float | None], list[int]]:
        """Return each task's accuracy in percent, and its number of images."""
        counts = self.count.tolist()
        return [100 * right / n if n else None for right, n in zip(self.correct.tolist(), counts, strict=True)], counts


PAIRS = 10


class Confusions(LeanCallback):
    """Shows the commonest mistakes after each task. It counts the pairs that occur, not all that could."""

    def on_validation_epoch_start(self, trainer: Trainer, module: Any) -> None:
        self._counts = Counter[tuple[int, int]]()

    def on_validation_batch_end(self, trainer: Trainer, module: Any, logits: Any, batch: Batch, *_: Any) -> None:
        self._counts.update(zip(batch.labels.tolist(), logits.argmax(1).tolist(), strict=True))

    def on_validation_epoch_end(self, trainer: Trainer, module: TaskModule) -> None:  # type: ignore[override]
        images, mistakes = Counter[int](), []
        for (label, guess), count in sum(module.ranks.all_gather_object(self._counts), Counter()).items():
            images[label] += count
            mistakes += [(-count, label, guess)] * (label != guess)
        names = module.scenario.classes
        rows = [
            [for_markdown(names[label]), for_markdown(names[guess]), f"{-count} of {images[label]}"]
            for count, label, guess in sorted(mistakes)[:PAIRS]
        ]
        table = tabulate(rows, ["Class", "Taken for", "Images"], "github", disable_numparse=True) if rows else "None."
        module.show("confused_classes", f"After task {module.task + 1}:\n\n{table}")
