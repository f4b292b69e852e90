"""X-DER (Boschini et al., Class-Incremental Continual Learning into the eXtended DER-verse, arXiv 2201.00766)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from jsonargparse.typing import ClosedUnitInterval, NonNegativeFloat, PositiveFloat, PositiveInt
from lightning import Trainer
from torch import Tensor

from cl_lightning.callbacks.finetune.rehearsal import Rehearsal
from cl_lightning.finetune import FineTuneModule
from cl_lightning.finetune.augmentation import Augmentation
from cl_lightning.tasks import Step
from cl_lightning.tasks.samples import Inputs
from cl_lightning.utils.errors import InputError


def implant(stored: Tensor, fresh: Tensor, labels: Tensor, classes: slice, attenuation: float) -> Tensor:
    """Put fresh logits of some classes into stored ones, scaled to stay below `attenuation` × the true class's."""
    ceiling, part = attenuation * stored.gather(1, labels[:, None]), fresh[:, classes]
    if not part.shape[1]:
        return stored
    top, updated = part.amax(1, keepdim=True), stored.clone()
    updated[:, classes] = part * torch.where(top > ceiling.clamp(min=0), ceiling.clamp(min=0) / top, 1)
    return updated


def supervised_contrast(vectors: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Return the mean over rows of −log of the share that each other row of its class gets, by cosine."""
    units, itself = F.normalize(vectors), torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    log_shares = (units @ units.T / temperature).masked_fill(itself, -math.inf).log_softmax(1)
    is_kin = (labels[:, None] == labels) & ~itself
    return -(log_shares.where(is_kin, 0).sum(1) / is_kin.sum(1)).mean()


def excess(logits: Tensor, labels: Tensor, new_labels: range, margin: float) -> Tensor:
    """Return how far the top past logit, and the top future one, rise above the true class's less a margin."""
    own, rivals = logits.gather(1, labels[:, None])[:, 0], logits.scatter(1, labels[:, None], -math.inf)
    groups = (rivals[:, : new_labels.start], rivals[:, new_labels.stop :])
    return sum(((group.amax(1) - own + margin).relu() for group in groups if group.shape[1]), torch.zeros_like(own))


def _logits(module: FineTuneModule, parts: Sequence[tuple[Inputs, Tensor]], track_statistics: bool = True) -> Tensor:
    """Return the logits of each part's rows of its inputs, one part after another. The ranks share the work."""
    sizes = [len(rows) for _, rows in parts]
    is_mine = (torch.arange(sum(sizes)) % module.ranks.count == module.ranks.rank).split(sizes)
    images = torch.cat([inputs[rows[mine]] for (inputs, rows), mine in zip(parts, is_mine, strict=True)])
    copies = {} if track_statistics else {name: buffer.clone() for name, buffer in module.network.named_buffers()}
    logits = torch.func.functional_call(module.network, copies, images.to(module.device))[1]
    return module.ranks.all_gather(logits.float(), sum(sizes))


class XDer(Rehearsal):
    """Replays exemplars' logits and labels, keeps those logits up to date, and prepares the heads of later tasks.

    It uses the number of later classes, and nothing else of them.

    Args:
        size: Exemplars kept, with equal room for each class.
        batch_size: Exemplars in a step for the logits, and as many again for the labels.
        alpha: The weight of the squared error to the stored logits.
        beta: The weight of the exemplars' cross-entropy, over the old classes.
        attenuation: γ. Updated logits stay below this share of the true class's.
        preparation: λ, the weight of the contrastive loss on each later task's head.
        contrasted: New images in a step, and as many exemplars, that this loss takes two strongly augmented views of.
        temperature: Of that loss.
        constraint: η, the weight of the hinge that keeps past and future logits below the true one.
        margin: Of that hinge.
    """

    title = "X-DER"
    saved = (*Rehearsal.saved, "logits")

    def __init__(
        self,
        size: PositiveInt = 2000,
        batch_size: PositiveInt = 32,
        alpha: NonNegativeFloat = 0.3,
        beta: NonNegativeFloat = 0.8,
        attenuation: ClosedUnitInterval = 0.85,
        preparation: NonNegativeFloat = 0.05,
        contrasted: PositiveInt = 16,
        temperature: PositiveFloat = 5.0,
        constraint: NonNegativeFloat = 0.001,
        margin: NonNegativeFloat = 0.3,
    ) -> None:
        super().__init__(size)
        self.batch_size, self.alpha, self.beta, self.attenuation = int(batch_size), alpha, beta, attenuation
        self.preparation, self.contrasted, self.temperature = preparation, int(contrasted), temperature
        self.constraint, self.margin = constraint, margin
        self.logits = torch.empty(0)

    def on_build(self, module: FineTuneModule) -> None:
        if not hasattr(module.network, "head"):
            raise InputError("X-DER needs a network whose `head` turns its features into its logits.")
        strong = replace(module.transform.settings, least_crop=0.2, policy=Augmentation.policy)
        self._strong = replace(module.transform, settings=strong)

    def inherit(self, module: FineTuneModule, state: dict[str, Any]) -> None:
        """The new classes' stored logits start at 0, about where their head does."""
        self.load_state_dict(state | {"logits": F.pad(state["logits"], (0, len(module.new_labels)))})

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_index: int) -> None:
        self._index = batch_index

    def _update(self, module: FineTuneModule, places: Tensor, fresh: Tensor) -> None:
        """The classes from this task on were still to come when these logits were stored."""
        classes, fresh = slice(module.new_labels.start, None), fresh.detach().float().cpu()
        self.logits[places] = implant(self.logits[places], fresh, self.labels[places], classes, self.attenuation)

    def _prepare(self, module: FineTuneModule) -> Tensor:
        inputs, rows, labels = module.data.task_images()
        new = torch.randperm(len(rows), generator=module.generator("contrast", self._index))[: self.contrasted]
        old = self.draw(module, self.contrasted, "contrast", self._index)
        sources = [("new", inputs, rows[new]), ("old", self.dataset(module), old)]
        views = [
            (replace(module.augmented(dataset, name, self._index, view), transform=self._strong), places)
            for view in (0, 1)
            for name, dataset, places in sources
        ]
        logits = _logits(module, views, track_statistics=False)  # strong views are unlike what is scored
        heads = logits.split(list(module.scenario.task_sizes), dim=1)[module.task + 1 :]
        labels = torch.cat([labels[new], self.labels[old]]).repeat(2).to(module.device)
        return torch.stack([supervised_contrast(head, labels, self.temperature) for head in heads]).mean()

    def loss(self, module: FineTuneModule, step: Step) -> dict[str, Tensor]:
        new, head = module.new_labels, module.network.get_submodule("head")
        hinge = step.batch.mean(excess(head(step.features), step.batch.labels, new, self.margin))
        terms = {}
        if self.images:
            first, second = (self.draw(module, self.batch_size, use, self._index) for use in ("logits", "labels"))
            places = torch.cat([first, second])
            logits = _logits(module, [(module.augmented(self.dataset(module), "replay", self._index), places)])
            labels, count = self.labels[places].to(module.device), len(first)
            terms["logit_replay"] = self.alpha * F.mse_loss(logits[:count], self.logits[first].to(module.device))
            terms["label_replay"] = self.beta * F.cross_entropy(logits[count:, : new.start], labels[count:])
            hinge = hinge + excess(logits, labels, new, self.margin).mean()
            self._update(module, first, logits[:count])
        if self.preparation and module.task + 1 < len(module.scenario):
            terms["preparation"] = self.preparation * self._prepare(module)
        return terms | {"constraint": self.constraint * hinge}

    def on_task_end(self, module: FineTuneModule) -> None:
        inputs, rows, labels = module.data.task_images()
        old, new = self.keep_balanced(module, torch.randperm(len(rows), generator=module.generator("exemplars")))
        fresh = module.apply_to(inputs, rows[new])[1].float().cpu()
        if module.task:  # a new image's logits of the past classes are held below its own in the same way
            fresh = implant(fresh, fresh, labels[new], slice(module.new_labels.start), self.attenuation)
        self.logits, places = torch.cat([self.logits[old], fresh]), torch.arange(len(old))
        self._update(module, places, module.apply_to(self.dataset(module), places)[1])
