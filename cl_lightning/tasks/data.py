"""What mechanisms see of the data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from cl_lightning.tasks.samples import FeatureOrigin, Framing, Subset


class TaskImages(Protocol):
    def __call__(self, held_out: bool = False) -> Subset:
        """Return the current task's training images, or those that `selection_share` holds out of them."""


@dataclass(frozen=True)
class TaskData:
    """The data's settings, and the current task's training images. It hands out no other images."""

    origin: FeatureOrigin | None
    framing: Framing
    batch_size: int
    selection_share: float | None
    task_labels: Callable[[int], list[int]]  # those that have training images in a task, in order
    task_images: TaskImages

    def class_counts(self) -> Tensor:
        """Count the training images of each class of the current task."""
        return self.task_images().labels.unique(return_counts=True)[1]

    def class_inputs(self) -> Iterator[Tensor]:
        """Yield all training inputs of each class of the current task in turn, the same on every rank."""
        inputs, rows, labels = self.task_images()
        return (inputs[rows[labels == label]] for label in labels.unique())
