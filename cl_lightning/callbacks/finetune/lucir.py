"""LUCIR (Hou et al., Learning a Unified Classifier Incrementally via Rebalancing, 2019)."""

import math

import torch
import torch.nn.functional as F
from jsonargparse.typing import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from cl_lightning.callbacks.finetune.rehearsal import Rehearsal
from cl_lightning.callbacks.finetune.snapshot import Snapshot
from cl_lightning.finetune import FineTuneModule
from cl_lightning.finetune.cosine_head import CosineHead
from cl_lightning.heads.herding import herd
from cl_lightning.tasks import Batch, Step
from cl_lightning.utils.errors import InputError


def margin_ranking(cosines: Tensor, labels: Tensor, new_labels: range, rivals: int, margin: float) -> Tensor:
    """Eq. 8: how far each exemplar's own cosine falls short of beating its nearest new classes' by `margin`."""
    nearest = cosines[:, new_labels.start : new_labels.stop].topk(min(rivals, len(new_labels))).values
    return (margin - cosines.gather(1, labels[:, None]) + nearest).relu().sum(1)


class Lucir(Rehearsal):
    """A cosine head, features that keep their direction, and a margin between exemplars and the new classes.

    An epoch shows each exemplar once, as far as that at most doubles a batch. Herding picks them, and a new class's
    embedding starts at its mean feature.

    Args:
        size: Exemplars kept, with equal room for each class.
        weight: λ_base of the less-forget term (Eq. 6), which is multiplied by √(old classes / new classes).
        margin: m, in cosine.
        rivals: K, the new classes that each exemplar is ranked against.
        scale: Where the head's scale starts. From the paper's 1, AdamW's small steps would not take it far enough.
    """

    title = "LUCIR"
    adds_old_classes = True

    def __init__(
        self,
        size: PositiveInt = 2000,
        weight: NonNegativeFloat = 5.0,
        margin: NonNegativeFloat = 0.5,
        rivals: PositiveInt = 2,
        scale: PositiveFloat = 16.0,
    ) -> None:
        super().__init__(size)
        self.weight, self.margin, self.rivals, self.scale = float(weight), float(margin), int(rivals), float(scale)

    def on_build(self, module: FineTuneModule) -> None:
        if not isinstance(head := getattr(module.network, "head", None), nn.Linear):
            raise InputError("LUCIR needs a network whose `head` is the linear layer from its features to its logits.")
        self._snapshot = module.needed(Snapshot, by=self)
        self._head = module.network.head = CosineHead(head.get_parameter("weight"), self.scale)

    def _classes(self, module: FineTuneModule) -> list[tuple[Tensor, Tensor]]:
        """Return the places of each class's images in the task, and their unit features."""
        inputs, rows, labels = module.data.task_images()
        features = F.normalize(module.apply_to(inputs, rows)[0].cpu())
        return [((labels == label).nonzero()[:, 0], features[labels == label]) for label in module.task_labels]

    @torch.no_grad()
    def on_task_start(self, module: FineTuneModule) -> None:
        if (old := module.new_labels.start) and (new := len(module.new_labels)):
            means = F.normalize(torch.stack([features.mean(0) for _, features in self._classes(module)[-new:]]))
            length = self._head.weight[:old].norm(dim=1).mean()
            self._head.weight[old : module.new_labels.stop] = length * means.to(module.device)

    def on_epoch_begin(self, module: FineTuneModule) -> None:
        self._head.fixed = module.new_labels.start
        steps = int(module.trainer.num_training_batches)
        self._places = self.draw(module, steps * module.data.batch_size).tensor_split(steps)

    def extra_samples(self, module: FineTuneModule, batch_index: int) -> Batch | None:
        return self.batch(module, self._places[batch_index], batch_index)

    def loss(self, module: FineTuneModule, step: Step) -> dict[str, Tensor]:
        if not module.task:
            return {}
        new, features, count = module.new_labels, step.output[0], len(step.batch.labels)
        turn = 1 - F.cosine_similarity(self._snapshot.output(module, step)[0], features)
        cosines, labels = self._head.cosines(features[count:]), step.whole.labels[count:]
        ranking = margin_ranking(cosines, labels, new, self.rivals, self.margin)
        return {
            "less_forget": self.weight * math.sqrt(new.start / len(module.task_labels)) * step.whole.mean(turn),
            "margin_ranking": ranking.sum() / (step.whole.share - step.batch.share or 1),
        }

    def on_task_end(self, module: FineTuneModule) -> None:
        room = math.ceil(self.size / module.new_labels.stop)
        self.keep_balanced(module, torch.cat([rows[herd(features, room)] for rows, features in self._classes(module)]))
