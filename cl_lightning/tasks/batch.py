"""What mechanisms see: a batch, a training step, and the current task's images."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from cl_lightning.tasks.samples import FeatureOrigin, Framing, Subset


class Batch(NamedTuple):
    """One rank's rows of a batch.

    Every rank draws the same whole batch and keeps its part. `share` is the whole batch's size over the
    number of ranks, so that DDP's average of `mean` over the ranks is the whole batch's mean, even where a rank
    has no rows. `targets` are the classes' shares in each row, where images were mixed.
    """

    inputs: Tensor
    labels: Tensor
    share: float
    targets: Tensor | None = None

    def mean(self, per_row: Tensor) -> Tensor:
        return per_row.sum() / self.share

    def join(self, other: Batch) -> Batch:
        return Batch(
            torch.cat([self.inputs, other.inputs]), torch.cat([self.labels, other.labels]), self.share + other.share
        )


class Step(NamedTuple):
    """The current task's images in one training step, and what the model made of them.

    `whole` also has the mechanisms' extra samples, after those images. `output` is what `forward` returned for it.
    """

    batch: Batch
    features: Tensor
    logits: Tensor
    whole: Batch
    output: Any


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
