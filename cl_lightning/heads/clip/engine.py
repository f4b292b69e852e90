"""ENGINE (arXiv 2503.08510), which adds a linear map for images and one for texts in each task."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from jsonargparse.typing import ClosedUnitInterval, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from cl_lightning.encoders import Encoder
from cl_lightning.heads.clip.class_means import ClassMeans
from cl_lightning.heads.clip.descriptions import read_descriptions
from cl_lightning.heads.clip.gda import GdaHead
from cl_lightning.heads.clip.trained import LOG_SCALE, affine, diagonal_loss, ensemble, new_map, pair_loss, trainable
from cl_lightning.heads.head import Task
from cl_lightning.utils.errors import InputError

NOISE = 0.25  # of a pseudo-feature about its class's mean
TEXT_WEIGHT, IMAGE_WEIGHT = 2, 0.5  # of the losses that tie the mapped texts and images to CLIP's own
CANDIDATES = 5
MOST_DESCRIBED = 300  # classes. One sentence for each of their pairs takes 180 MB, which fitting holds several times.


class Described(NamedTuple):
    """The unit features of all descriptions, class by class."""

    rows: Tensor
    counts: Tensor

    def draw(self, labels: Tensor, generator: torch.Generator) -> Tensor:
        places = (torch.rand(len(labels), generator=generator) * self.counts[labels]).long()
        return self.rows[(self.counts.cumsum(0) - self.counts)[labels] + places]


def engine_loss(images: Tensor, texts: Tensor, views: Tensor, descriptions: Tensor | None) -> Tensor:
    """All rows have unit length. `views` are CLIP's own features of the first images, which are the real ones."""
    loss = pair_loss(LOG_SCALE * images @ texts.T) + IMAGE_WEIGHT * diagonal_loss(images[: len(views)] @ views.T)
    return loss if descriptions is None else loss + TEXT_WEIGHT * diagonal_loss(texts @ descriptions.T)


def reranked(z: Tensor, cosines: Tensor, differences: Tensor, is_seen: Tensor) -> Tensor:
    """Score each of the best candidates by its descriptions against the others. All other classes score zero.

    `differences[a, b]` is the mean feature of the descriptions of a against b.
    """
    best = cosines.masked_fill(~is_seen, -2).topk(min(CANDIDATES, len(differences))).indices
    texts = F.normalize(differences[best[:, :, None], best[:, None]].sum(2), dim=2)
    return torch.zeros_like(cosines).scatter(1, best, (texts * F.normalize(z)[:, None]).sum(2))


class Engine(GdaHead):
    """The maps of all tasks are summed. Each batch also has a pseudo-feature of every old class.

    Args:
        descriptions: A JSON file that maps each class to the others, and those to sentences on how it differs.
        epochs: In each task.
        batch_size: Images in a step.
        lr: The learning rate at the start of each task.
        weight_decay: Of the task's own maps.
        gda_share: The weight of the Gaussian classifier in the score.
        rerank_share: The weight of the descriptions in the rest of the score.
        scale: What the scores are multiplied by. It changes the probabilities, and no prediction.
    """

    saved = ("tasks", "text_map")
    image_map: Tensor
    vectors: Tensor
    differences: Tensor

    def __init__(
        self,
        descriptions: Path | None = None,
        epochs: PositiveInt = 10,
        batch_size: PositiveInt = 64,
        lr: PositiveFloat = 0.05,
        weight_decay: NonNegativeFloat = 0.05,
        gda_share: ClosedUnitInterval = 0.8,
        rerank_share: ClosedUnitInterval = 0.5,
        scale: PositiveFloat = 100.0,
    ) -> None:
        super().__init__(epochs, batch_size, lr, weight_decay)
        self.descriptions = Path(descriptions) if descriptions else None
        self.gda_share, self.rerank_share, self.scale = float(gda_share), float(rerank_share), float(scale)
        self.title = "ENGINE" if descriptions else "ENGINE without descriptions"

    def check(self, encoder: Encoder, classes: Sequence[str]) -> None:
        super().check(encoder, classes)
        if self.descriptions:
            if len(classes) > MOST_DESCRIBED:
                raise InputError(
                    f"ENGINE takes descriptions of {MOST_DESCRIBED} classes at most, not {len(classes):,}."
                )
            read_descriptions(self.descriptions, classes)

    def build(self, classes: int, width: int) -> None:
        super().build(classes, width)
        outer, _ = self.widths.values()
        self.means, self.text_map = ClassMeans(classes, outer), torch.zeros(outer + 1, outer)
        self.register_buffer("image_map", torch.zeros(outer + 1, outer))
        self.register_buffer("vectors", torch.zeros(classes, outer))
        if self.descriptions:
            self.register_buffer("differences", torch.zeros(classes, classes, outer))

    def _describe(self, task: Task) -> Described | None:
        """Encode the descriptions among the classes seen so far. Those against later classes would name them."""
        if not self.descriptions or not (pairs := read_descriptions(self.descriptions, task.classes)):
            return None
        texts = [f"{task.names[own]} with {each.lower()}" for (own, _), some in pairs.items() for each in some]
        rows, sizes = cast(Encoder, task.encoder).encode_texts(texts), [len(some) for some in pairs.values()]
        for pair, some in zip(pairs, rows.split(sizes), strict=True):
            self.differences[pair] = some.mean(0)
        return Described(F.normalize(rows), torch.tensor(sizes).view(len(task.classes), -1).sum(1))

    def fit(self, task: Task) -> None:
        texts, generator = self.start(task)
        if self.tasks == 1:
            self.take_norm(task)
        z, h = self.split(task.features)
        self.gda.add(h, task.labels)
        self._train(z, task, texts[:, 0], generator)
        self.means.add(z, task.labels)
        self.vectors[: len(texts)] = ensemble(affine(texts, self.text_map))

    def _train(self, z: Tensor, task: Task, texts: Tensor, generator: torch.Generator) -> None:
        device, described, old = task.device, self._describe(task), self.means.counts.nonzero()[:, 0]
        image_map, text_map = (
            trainable(new_map(z.shape[1], generator, len(texts) > len(old)), device) for _ in range(2)
        )
        old_image_map, old_texts = self.image_map.to(device), affine(texts, self.text_map).to(device)
        means, z, texts = (x.to(device) for x in (self.means()[old], z, texts))

        def loss(rows: Tensor) -> Tensor:
            pseudo = means + NOISE * torch.randn(means.shape, generator=generator).to(device)
            images = F.normalize(affine(torch.cat([z[rows], pseudo]), old_image_map + image_map))
            labels = torch.cat([task.labels[rows], old])
            own_texts = F.normalize(old_texts + affine(texts, text_map)).index_select(0, labels.to(device))
            descriptions = described.draw(labels, generator).to(device) if described else None
            return engine_loss(images, own_texts, F.normalize(z[rows]), descriptions)

        self.descend([image_map, text_map], loss, len(z), generator)
        self.image_map += image_map.detach().cpu()
        self.text_map = self.text_map + text_map.detach().cpu()

    def forward(self, features: Tensor) -> Tensor:
        z, h = self.split(features)
        scores = F.normalize(affine(z, self.image_map)) @ self.vectors.T
        if self.descriptions:
            scores = torch.lerp(scores, reranked(z, scores, self.differences, self.means.counts > 0), self.rerank_share)
        return self.scale * torch.lerp(scores, F.normalize(self.gda(h)), self.gda_share)
