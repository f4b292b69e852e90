"""The CLIP+FMM LightningModule."""

from collections.abc import Sequence
from typing import Any

import torch
from jsonargparse.typing import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor

from cl_lightning.clip.fmm import FeatureModulation
from cl_lightning.encoders import Concatenation, Encoder
from cl_lightning.frozen.base import PROMPT, EncoderModule
from cl_lightning.heads.text_cosine import cosines
from cl_lightning.tasks.titles import method_title
from cl_lightning.utils.errors import InputError

ClipEncoder = Encoder  # the name by which programs import it from here


class ClipModule(EncoderModule):
    """Classifies by the cosine between an image's modulated CLIP feature and each class's prompt. Only the FMM learns.

    Args:
        encoder: The frozen CLIP model.
        prompt: A class's text. Its name goes in without numbering, and with spaces between its words.
        alphas: The weights of the residual, the general map and the hierarchical map.
        random_start: Start the general map as PyTorch starts a linear layer. Otherwise it starts at zero, so that
            learning starts from zero-shot CLIP.
        logit_scale: What the cosines are multiplied by.
        lr: Adam's learning rate for the general map.
        hierarchical_lr: Adam's learning rate for the hierarchical map.
        milestones: The epochs of a task at which both rates fall to a tenth.
        epochs: Epochs of the first task.
        extra_epochs: How many more epochs each task gets than the one before.
    """

    backbone = "clip"

    def __init__(
        self,
        encoder: Encoder | None = None,
        prompt: str = PROMPT,
        alphas: tuple[float, float, float] = (1.0, 0.5, 0.5),
        random_start: bool = False,
        logit_scale: PositiveFloat = 100.0,
        lr: NonNegativeFloat = 1e-3,
        hierarchical_lr: NonNegativeFloat = 1e-2,
        milestones: Sequence[int] = (4, 10),
        epochs: PositiveInt = 15,
        extra_epochs: NonNegativeInt = 0,
    ) -> None:
        super().__init__(encoder, prompt, logit_scale, int(epochs), int(extra_epochs))
        if not alphas[0] and not random_start:
            raise InputError("Without a residual (--model.alphas), the FMM needs --model.random_start true.")
        self.alphas, self.random_start = alphas, random_start
        self.lr, self.hierarchical_lr, self.milestones = float(lr), float(hierarchical_lr), list(milestones)

    def titles(self) -> list[str]:
        return super().titles() or ([] if any(self.alphas[1:]) else ["Zero-shot"])

    def build(self) -> None:
        if isinstance(self.encoder, Concatenation):
            raise InputError(
                "The FMM reads one encoder. For several, add deep_head.yaml, simplecil.yaml or ranpac.yaml."
            )
        self.demand_text(method_title(self.titles()))
        self.open_encoder(with_text=True)
        self.fmm = FeatureModulation(self.text.shape[1], self.alphas, self.random_start)
        self.widths = {"features": self.fmm.width}

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        features = self.fmm(inputs)
        return features, self.logit_scale * self.cosines(features)

    def cosines(self, features: Tensor) -> Tensor:
        """Compare modulated features with the prompts of the classes seen so far."""
        return cosines(features, self.text[: self.new_labels.stop])

    def configure_optimizers(self) -> OptimizerLRScheduler:
        groups: list[dict[str, Any]] = [{"params": [self.fmm.general], "lr": self.lr}]
        if self.fmm.current is not None:
            groups.append({"params": list(self.fmm.current.parameters()), "lr": self.hierarchical_lr})
        grouped = {weight for group in groups for weight in group["params"]}
        if added := [weight for weight in self.parameters() if weight not in grouped]:  # by a mechanism
            groups.append({"params": added, "lr": self.lr})
        # Lightning cannot clip a fused optimizer's gradients under mixed precision.
        optimizer = torch.optim.Adam(groups, fused=not self.trainer.gradient_clip_val)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, self.milestones, gamma=0.1)]
