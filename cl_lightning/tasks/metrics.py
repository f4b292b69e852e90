"""Accuracy per task, and the summaries of an accuracy matrix."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

Row = Sequence[float | None]  # None stands for a task with no image to score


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


def seen_accuracy(row: Row, counts: Sequence[int]) -> float | None:
    """Return the accuracy over all images of the tasks in `row`."""
    scored = [(accuracy, n) for accuracy, n in zip(row, counts, strict=False) if accuracy is not None]
    return fmean(*zip(*scored, strict=True)) if scored else None


def _mean(values: Row) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def summarise(matrix: Sequence[Row], counts: Sequence[int]) -> dict[str, float | None]:
    """Return `last`, `avg`, `aa`, `aia` and `fm` (docs/runs.md), where `matrix[k][j]` is task j after task k."""
    seen = [seen_accuracy(row, counts) for row in matrix]
    histories = [[a for row in matrix[task:] if (a := row[task]) is not None] for task in range(len(matrix) - 1)]
    return {
        "last": _mean(seen[-1:]),
        "avg": _mean(seen),
        "aa": _mean(matrix[-1]) if matrix else None,
        "aia": _mean([_mean(row) for row in matrix]),
        "fm": _mean([max(history) - history[-1] for history in histories if history]) or 0.0,
    }
