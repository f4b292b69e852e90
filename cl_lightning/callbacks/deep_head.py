"""A classifier on tokens from inside CLIP. docs/deep-head.md gives the method, which is in neither paper."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import torch
from jsonargparse.typing import PositiveFloat, PositiveInt
from lightning import LightningModule, Trainer
from torch import Tensor

from cl_lightning.clip import ClipModule
from cl_lightning.encoders.tower import FEATURES
from cl_lightning.heads.deep_fit import MOST_CLASSES, fit_layer
from cl_lightning.heads.lda import discriminants
from cl_lightning.heads.linear import Head, unit_parts
from cl_lightning.heads.moments import Moments
from cl_lightning.tasks import Mechanism
from cl_lightning.tasks.samples import places_in_class
from cl_lightning.utils.errors import InputError, some

TOKENS = ("class_10", "class_11", "class_12", "centre_7", "centre_9", "centre_11", "mean_8", "mean_10")
BLOCKS = 12
MOST_FRAMES = 10  # that count as one image. A longer scene, such as a video, shows more than one image does.
log = logging.getLogger(__name__)


def by_scene(rows: Tensor, scenes: Tensor) -> Tensor:
    """Average near-identical images, `MOST_FRAMES` at a time. As separate rows they would make the head too sure."""
    _, numbers = scenes.unique(return_inverse=True)
    if numbers.max() + 1 == len(rows):
        return rows
    parts = numbers * len(rows) + places_in_class(numbers, torch.arange(len(rows))) // MOST_FRAMES
    _, parts, sizes = parts.unique(return_inverse=True, return_counts=True)
    return rows.new_zeros(len(sizes), rows.shape[1]).index_add_(0, parts, rows) / sizes[:, None]


class DeepHead(Mechanism[ClipModule]):
    """Adds each task's images to the classes' moments, and fits the head anew from those alone.

    So the head depends on which images were learnt, and not on when. It scores in place of the FMM.

    Args:
        tokens: What it reads beside the final features: the class token, or the mean of all patch tokens or of the
            central ones, after a block. The numbers are for twelve blocks, and are stretched to a tower's depth.
        rank: Directions kept of each class's own covariance.
        shrinkage: The common covariance gets this × width / images of its diagonal added.
        learn_held_out: Where images were held out for want of a test split, learn from them once they are scored.
    """

    saved = ("outputs", "counts", "means", "factors", "panels")

    def __init__(
        self,
        tokens: Sequence[str] = TOKENS,
        rank: PositiveInt = 64,
        shrinkage: PositiveFloat = 0.3,
        learn_held_out: bool = False,
    ) -> None:
        if odd := [name for name in tokens if not re.fullmatch(r"(class|mean|centre)_([1-9]|1[0-2])", name)]:
            raise InputError(f"The deep head reads class_n, mean_n or centre_n for n from 1 to 12, not {some(odd)}.")
        self.tokens, self.rank, self.shrinkage = list(tokens), int(rank), float(shrinkage)
        self.learns_spare_images = learn_held_out
        self.outputs: list[str] = []
        self.moments = Moments()

    def outputs_of(self, depth: int) -> list[str]:
        """Return the encoder's outputs that it reads of a tower with `depth` blocks. One with none has no tokens."""
        parts = (name.split("_") for name in self.tokens if depth)
        return [FEATURES, *dict.fromkeys(f"{kind}_{max(1, round(int(n) * depth / BLOCKS))}" for kind, n in parts)]

    def on_build(self, module: ClipModule) -> None:
        self._module = module
        if module.trainer.state.fn == "fit" and (count := len(module.scenario.classes)) > MOST_CLASSES:
            raise InputError(f"There are {count:,} classes, and the deep head takes {MOST_CLASSES:,}. HDSD takes more.")
        if module.parent or module.trainer.state.fn != "fit":
            return
        tower = module.data.origin or module.encoder.tower(module.trainer.strategy.root_device)
        module.outputs = self.outputs = self.outputs_of(tower.depth)
        if self.tokens and not tower.depth:
            log.info("There are no inner tokens to read here, so the deep head runs on the final features alone.")

    def inherit(self, module: ClipModule, state: dict[str, Any]) -> None:
        self.load_state_dict(state)
        module.outputs = self.outputs

    def on_task_end(self, module: ClipModule) -> None:
        self._learn(*module.datamodule.current("train"))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (
            self.learns_spare_images
            and self._module.task + 1 == len(self._module.scenario)
            and self._module.datamodule.scored_on == "held-out"
        ):
            self._learn(*self._module.datamodule.current("scored"))

    def _learn(self, inputs: Tensor, labels: Tensor, scenes: Tensor) -> None:
        module, rows = self._module, torch.arange(len(labels))
        if not len(rows):
            return
        classes = labels.unique().tolist()
        parts = ((c, rows[labels == c]) for c in classes)
        self.moments.add(((c, by_scene(unit_parts(inputs[x], module.widths), scenes[x])) for c, x in parts), self.rank)
        count, width = len(self.moments.counts), sum(module.widths.values())
        weight, bias = torch.zeros(count, width), torch.zeros(count)
        if count > 1:
            order = sorted(range(count), key=module.scenario.classes.__getitem__)  # so that no draw depends on tasks
            moments, text = self.moments.in_order(order), module.logit_scale * module.text.cpu()[order]
            found = discriminants(moments, list(module.widths.values()), self.shrinkage)
            weight[order], bias[order] = fit_layer(moments, found, text, module.seed)
        module.ranks.broadcast(0, [weight, bias])
        if not (weight.isfinite().all() and bias.isfinite().all()):
            raise InputError("The deep head's weights are not finite. Try a higher --mechanisms.deep_head.shrinkage.")
        module.head = Head(module.widths, weight, bias)

    def describe(self, module: ClipModule) -> dict[str, Any]:
        return {"inner_tokens": list(module.outputs[1:])}

    def state_dict(self) -> dict[str, Any]:
        return {"outputs": self.outputs} | vars(self.moments)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.outputs, self.moments = state_dict["outputs"], Moments(**{key: state_dict[key] for key in self.saved[1:]})

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The moments stay on the CPU."""
