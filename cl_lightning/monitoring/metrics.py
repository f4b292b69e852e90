"""The accuracy matrix, and the classes that are confused."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from lightning import LightningModule, Trainer
from tabulate import tabulate
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from cl_lightning.tasks import Batch, TaskCallback, TaskModule
from cl_lightning.tasks.scores import summarise
from cl_lightning.utils.escaping import for_markdown

Pairs = Counter[tuple[int, int]]  # the number of images with each true and predicted label
SHOWN_PAIRS = 10


class Confusion(Metric):
    """A sparse confusion matrix, over all ranks. It counts the pairs that occur, not all that could."""

    full_state_update = False
    pairs: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("pairs", [], dist_reduce_fx="cat")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        self.pairs.append(torch.stack([labels, logits.argmax(1)], dim=1).flatten())

    def compute(self) -> Pairs:
        labels = dim_zero_cat(self.pairs).tolist()
        return Counter(zip(labels[::2], labels[1::2], strict=True))


def task_accuracies(pairs: Pairs, task_sizes: Sequence[int]) -> tuple[list[float | None], list[int]]:
    """Return the accuracy in percent on each task's classes, and its number of images."""
    task_of = [task for task, size in enumerate(task_sizes) for _ in range(size)]
    correct, counts = [0] * len(task_sizes), [0] * len(task_sizes)
    for (label, guess), count in pairs.items():
        counts[task_of[label]] += count
        correct[task_of[label]] += count if label == guess else 0
    return [100 * right / count if count else None for right, count in zip(correct, counts, strict=True)], counts


def commonest_mistakes(pairs: Pairs, classes: Sequence[str]) -> str:
    """Return a table in Markdown."""
    images = Counter[int]()
    for (label, _), count in pairs.items():
        images[label] += count
    mistakes = sorted((-count, label, guess) for (label, guess), count in pairs.items() if label != guess)
    rows = [
        [for_markdown(classes[label]), for_markdown(classes[guess]), f"{-count} of {images[label]}"]
        for count, label, guess in mistakes[:SHOWN_PAIRS]
    ]
    return tabulate(rows, ["Class", "Taken for", "Images"], "github", disable_numparse=True) if rows else "None."


class TaskMetrics(TaskCallback[TaskModule]):
    """Fills the accuracy matrix, one row after each task. A test scores the last row again."""

    saved = ("matrix", "counts")

    def __init__(self) -> None:
        self.matrix: list[list[float | None]] = []
        self.counts: list[int] = []
        self.pairs = Pairs()  # of the latest scoring

    def summary(self) -> dict[str, float | None]:
        """A run that adds a task to a model has scored no earlier one, so it cannot say how things went over time."""
        unknown = dict.fromkeys(("avg", "aia", "fm") if self._module.parent else ())
        return summarise(self.matrix, self.counts) | unknown

    def on_build(self, module: TaskModule) -> None:
        self._module, self._confusion = module, Confusion().to(module.ranks.device)

    def inherit(self, module: TaskModule, state: dict[str, Any]) -> None:
        self.matrix, self.counts = [[None] * (task + 1) for task in range(module.first_task)], [0] * module.first_task

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, *args: Any, **kwargs: Any
    ) -> None:
        self._confusion.update(outputs, batch.labels)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        task, self.pairs = self._module.task, self._confusion.compute()
        self._confusion.reset()
        row, self.counts = task_accuracies(self.pairs, self._module.scenario.task_sizes[: task + 1])
        self.matrix[task:] = [row]

    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
