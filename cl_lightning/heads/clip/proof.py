"""PROOF (arXiv 2305.19270), which adds linear maps in each task, fuses them by attention and keeps exemplars."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jsonargparse.typing import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from cl_lightning.heads.clip.class_means import ClassMeans
from cl_lightning.heads.clip.fusion import Fusion, Shared, fused_scores, new_fusion, share
from cl_lightning.heads.clip.trained import LOG_SCALE, TrainedHead, affine, ensemble, new_map, pair_loss, trainable
from cl_lightning.heads.head import Task
from cl_lightning.heads.herding import herd
from cl_lightning.tasks.samples import Layers

CONTEXT = 3  # vectors a task
DROPOUT = 0.1


class Network(NamedTuple):
    image_map: Tensor
    text_map: Tensor
    context: Tensor
    log_scale: Tensor
    fusion: Fusion


def proof_loss(
    network: Network, z: Tensor, labels: Tensor, texts: Tensor, prototypes: Tensor, drop: Callable[[Tensor], Tensor]
) -> Tensor:
    """The cross-entropies of the fused texts and of the fused prototypes, plus CLIP's loss before the fusion."""
    images, prototypes = F.normalize(affine(torch.cat([z, prototypes]), network.image_map)).tensor_split([len(z)])
    texts = F.normalize(affine(texts, network.text_map))
    shared = share(network.fusion, torch.stack([texts, prototypes], dim=1), network.context)
    fused = sum(F.cross_entropy(each, labels) for each in fused_scores(network.fusion, shared, images, drop).unbind(2))
    return fused + pair_loss(network.log_scale.exp() * images @ texts.index_select(0, labels).T)


class Proof(TrainedHead):
    """All tasks' maps are summed. Earlier image maps and context vectors are frozen, but the text maps go on training.

    Args:
        exemplars: Images whose features it keeps, shared equally among the classes and chosen by herding.
        epochs: In each task.
        batch_size: Images in a step.
        lr: The learning rate at the start of each task.
        weight_decay: Of all that trains.
    """

    title = "PROOF"
    saved = ("tasks", "text_map", "context", "log_scale", "kept")
    image_map: Tensor

    def __init__(
        self,
        exemplars: NonNegativeInt = 2000,
        epochs: PositiveInt = 5,
        batch_size: PositiveInt = 64,
        lr: PositiveFloat = 0.001,
        weight_decay: NonNegativeFloat = 0.05,
    ) -> None:
        super().__init__(epochs, batch_size, lr, weight_decay)
        self.exemplars, self.log_scale = int(exemplars), torch.tensor(LOG_SCALE)
        self.kept: list[Tensor] = []  # each class's exemplars, the best first

    def outputs(self, layers: Sequence[Layers]) -> list[str]:
        return ["features"]

    def build(self, classes: int, width: int) -> None:
        self.prototypes = ClassMeans(classes, width)
        self.text_map, self.context = torch.zeros(width + 1, width), torch.zeros(0, CONTEXT, width)
        fusion = Fusion(*torch.zeros(4, width, width), *torch.zeros(3, width))
        tokens, context = torch.zeros(classes, 2, width), torch.zeros(classes, CONTEXT, width)
        shared = Shared(tokens, tokens, tokens, tokens, tokens, torch.zeros(classes, 2), context, context)
        for name, tensor in {"image_map": self.text_map, **fusion._asdict(), **shared._asdict()}.items():
            self.register_buffer(name, tensor.clone())

    @property
    def fusion(self) -> Fusion:
        return Fusion(*map(self.get_buffer, Fusion._fields))

    def _store(self, parts: Fusion | Shared) -> None:
        for name, tensor in parts._asdict().items():
            self.get_buffer(name)[: len(tensor)] = tensor.detach().cpu()

    def fit(self, task: Task) -> None:
        texts, generator = self.start(task)
        if self.tasks == 1:
            self._store(new_fusion(texts.shape[2], generator))
        self.prototypes.add(F.normalize(task.features), task.labels)
        prototypes, sizes = self.prototypes()[: len(texts)], torch.tensor([*map(len, self.kept)], dtype=torch.long)
        z = torch.cat([task.features, *self.kept])
        labels = torch.cat([task.labels, torch.arange(len(sizes)).repeat_interleave(sizes)])
        self._train(generator, *(x.to(task.device) for x in (z, labels, texts[:, 0], prototypes)))
        tokens = [ensemble(affine(texts, self.text_map)), F.normalize(affine(prototypes, self.image_map))]
        self._store(share(self.fusion, torch.stack(tokens, dim=1), self.context))

        room, new = self.exemplars // len(texts), task.labels.unique().tolist()
        own = (z[labels == label] for label in range(len(texts)))
        self.kept = [x[herd(F.normalize(x), room) if n in new else slice(room)].clone() for n, x in enumerate(own)]

    def _train(self, generator: torch.Generator, z: Tensor, labels: Tensor, texts: Tensor, prototypes: Tensor) -> None:
        device, width = z.device, z.shape[1]
        is_new = len(texts) > len(self.kept)
        starts = [new_map(width, generator, is_new), self.text_map + new_map(width, generator, is_new), self.log_scale]
        starts += [torch.randn(int(is_new), CONTEXT, width, generator=generator), *self.fusion]
        image_map, text_map, log_scale, context, *fusion = parameters = [trainable(x, device) for x in starts]
        text_map.register_hook(lambda gradient: self.tasks * gradient)  # it is the sum of that many, which all train
        old_map, old_context = self.image_map.to(device), self.context.to(device)

        def drop(x: Tensor) -> Tensor:
            return x * (torch.rand(x.shape, generator=generator) >= DROPOUT).to(x) / (1 - DROPOUT)

        def loss(rows: Tensor) -> Tensor:
            whole = Network(
                old_map + image_map, text_map, torch.cat([old_context, context]), log_scale, Fusion(*fusion)
            )
            return proof_loss(whole, z[rows], labels[rows], texts, prototypes, drop)

        self.descend(parameters, loss, len(z), generator)
        self._store(Fusion(*fusion))
        self.image_map += image_map.detach().cpu()
        self.text_map, self.log_scale = text_map.detach().cpu(), log_scale.detach().cpu()
        self.context = torch.cat([self.context, context.detach().cpu()])

    def forward(self, features: Tensor) -> Tensor:
        images, shared = affine(features, self.image_map), Shared(*map(self.get_buffer, Shared._fields))
        return images @ shared.tokens[:, 0].T + fused_scores(self.fusion, shared, images).sum(2)
