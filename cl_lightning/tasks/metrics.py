"""Accuracy per task."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric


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
