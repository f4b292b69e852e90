"""BOFA (arXiv 2511.11421), which trains CLIP's last projection."""

import torch
import torch.nn.functional as F
from jsonargparse.typing import ClosedUnitInterval, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from cl_lightning.heads.clip.class_means import ClassMeans
from cl_lightning.heads.clip.gda import GdaHead
from cl_lightning.heads.clip.trained import LOG_SCALE, ensemble, trainable
from cl_lightning.heads.head import Task
from cl_lightning.heads.linalg import eigen


def class_vectors(images: Tensor, texts: Tensor, image_share: float) -> Tensor:
    """Blend each class's mean image and its text. The blend is not normalised again."""
    return image_share * F.normalize(images) + (1 - image_share) * F.normalize(texts)


def best_text_share(z: Tensor, labels: Tensor, images: Tensor, texts: Tensor) -> float:
    """Return the least of 0, 0.05, …, 1 whose blend classifies these rows best."""
    shares = [step / 20 for step in range(21)]
    return max(shares, key=lambda x: int(((z @ class_vectors(images, texts, 1 - x).T).argmax(1) == labels).sum()))


def bofa_loss(projection: Tensor, h: Tensor, labels: Tensor, vectors: Tensor) -> Tensor:
    """Its authors' code scales the cosines by the logarithm of CLIP's scale."""
    return F.cross_entropy(LOG_SCALE * F.normalize(h @ projection.T) @ vectors.T, labels)


def safe_part(update: Tensor, second_moment: Tensor, rank: int) -> Tensor:
    """Keep what `update` does along the `rank` directions that earlier tasks' images use least."""
    least = eigen(second_moment)[1][:, :rank]
    return update @ least @ least.T


class Bofa(GdaHead):
    """Predicts by the mean of each task's projection, of whose update a later task keeps only a safe low-rank part.

    Args:
        epochs: In each task.
        batch_size: Images in a step.
        lr: The learning rate at the start of each task.
        weight_decay: Of the projection, towards zero.
        rank: Of a later task's update.
        gda_share: The weight of the Gaussian classifier in the score.
    """

    title = "BOFA"
    saved = ("tasks", "original", "trained", "second_moment", "image_share")
    projection: Tensor
    vectors: Tensor

    def __init__(
        self,
        epochs: PositiveInt = 15,
        batch_size: PositiveInt = 128,
        lr: PositiveFloat = 0.05,
        weight_decay: NonNegativeFloat = 0.05,
        rank: PositiveInt = 64,
        gda_share: ClosedUnitInterval = 0.1,
    ) -> None:
        super().__init__(epochs, batch_size, lr, weight_decay)
        self.rank, self.gda_share = int(rank), float(gda_share)
        self.image_share = 0.0  # λ

    def build(self, classes: int, width: int) -> None:
        super().build(classes, width)
        outer, inner = self.widths.values()
        self.means = ClassMeans(classes, inner)
        self.register_buffer("projection", torch.zeros(outer, inner))
        self.register_buffer("vectors", torch.zeros(classes, outer))
        self.original = self.trained = torch.zeros(outer, inner)  # CLIP's projection, and the one that goes on training
        self.second_moment = torch.zeros(inner, inner)  # summed over the tasks

    def fit(self, task: Task) -> None:
        texts, generator = self.start(task)
        if is_first := self.tasks == 1:
            self.original = self.trained = self.take_norm(task)
        z, h = self.split(task.features)
        self.gda.add(h, task.labels)
        self.means.add(h, task.labels)
        images = self.means()[: len(texts)] @ self.original.T
        if is_first:  # As in its authors' code, the share that is best for the text then goes to the images.
            self.image_share = best_text_share(z, task.labels, images, texts[:, 0])
        self._train(h, task, class_vectors(images, texts[:, 0], self.image_share), generator)

        update = self.trained - self.original
        update = update if is_first else safe_part(update, self.second_moment, self.rank)
        self.projection += (self.original + update - self.projection) / self.tasks
        self.second_moment = self.second_moment + h.T @ h / max(len(h) - 1, 1)
        self.vectors[: len(texts)] = class_vectors(images, ensemble(texts), self.image_share)

    def _train(self, h: Tensor, task: Task, vectors: Tensor, generator: torch.Generator) -> None:
        projection = trainable(self.trained, task.device)
        h, labels, vectors = (x.to(task.device) for x in (h, task.labels, vectors))
        self.descend(
            [projection], lambda rows: bofa_loss(projection, h[rows], labels[rows], vectors), len(h), generator
        )
        self.trained = projection.detach().cpu()

    def forward(self, features: Tensor) -> Tensor:
        _, h = self.split(features)
        cosines = F.normalize(F.linear(h, self.projection)) @ self.vectors.T
        return torch.lerp(cosines, self.gda(h), self.gda_share)
