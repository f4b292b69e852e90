"""Replay of old classes from their Gaussians (HDSD, Section 3.1)."""

import math

import torch
from jsonargparse.typing import PositiveInt
from torch import Tensor

from cl_lightning.clip import ClipModule
from cl_lightning.heads.gaussians import draw, fit_gaussian, merge_gaussians
from cl_lightning.tasks import Batch, Mechanism


def replay_labels(classes: int, samples: int, run_length: int, generator: torch.Generator) -> Tensor:
    """Go round the classes in a random order, `run_length` samples of each at a time, until there are `samples`."""
    rounds = math.ceil(samples / (classes * run_length))
    return torch.randperm(classes, generator=generator).repeat(rounds).repeat_interleave(run_length)[:samples]


class GaussianReplay(Mechanism[ClipModule]):
    """Keeps each class's mean and covariance, and mixes fresh samples of them into every later batch.

    Args:
        samples: Pseudo-features in an epoch, spread evenly over the old classes and over the batches.
        run_length: How many samples of one class come in a row. With 1, every batch holds as many classes as it can.
        shrink: Add the mean variance to each covariance's diagonal and the mean covariance elsewhere, as RAPF does
            for ImageNet-R, whose classes have fewer images than the features have dimensions.
    """

    title = "replay"
    saved = ("means", "factors", "counts")

    def __init__(self, samples: PositiveInt = 8000, run_length: PositiveInt = 1, shrink: bool = False) -> None:
        self.samples, self.run_length, self.shrink = int(samples), int(run_length), shrink
        self.means: list[Tensor] = []
        self.factors: list[Tensor] = []
        self.counts: list[int] = []  # of each class's images
        self._batches: list[Batch] = []

    def draw(self, labels: Tensor, generator: torch.Generator) -> Tensor:
        return draw(self.means, self.factors, labels, generator)

    def on_epoch_begin(self, module: ClipModule) -> None:
        if not self.means:
            return
        generator, steps = module.generator("replay"), int(module.trainer.num_training_batches)
        labels = replay_labels(len(self.means), self.samples, self.run_length, generator)
        features = self.draw(labels, generator)
        self._batches = list(
            map(module.shard, features.tensor_split(steps), labels.to(module.device).tensor_split(steps), strict=True)
        )

    def extra_samples(self, module: ClipModule, batch_index: int) -> Batch | None:
        return self._batches[batch_index] if self._batches else None

    def on_task_end(self, module: ClipModule) -> None:
        for label, features in zip(module.task_labels, module.data.class_inputs(), strict=True):
            count, (mean, factor) = len(features), fit_gaussian(features.to(module.device), self.shrink)
            if label < len(self.means):
                old_and_new = (self.counts[label], count), (self.means[label], mean), (self.factors[label], factor)
                count, (mean, factor) = sum(old_and_new[0]), merge_gaussians(*old_and_new)
            place = slice(label, label + 1)
            self.counts[place], self.means[place], self.factors[place] = [count], [mean], [factor]
