"""A batch, and what a training step shows to mechanisms."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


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

    def join(self, other: "Batch") -> "Batch":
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
