"""The CLIP+FMM LightningModule."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jsonargparse.typing import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor

from cl_lightning.clip.fmm import FeatureModulation, cosines
from cl_lightning.encoders.encoder import ClipEncoder
from cl_lightning.encoders.prompts import as_written, prompt_names
from cl_lightning.encoders.table import columns
from cl_lightning.encoders.tower import FEATURES
from cl_lightning.heads.linear import Head
from cl_lightning.tasks import TaskModule
from cl_lightning.tasks.samples import FeatureOrigin, Samples
from cl_lightning.utils.errors import InputError, some

ROWS_AT_ONCE = 256


class ClipModule(TaskModule):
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

    text: Tensor
    head: Head | None = None  # which scores in place of the FMM, once a mechanism has set it
    outputs: Sequence[str] = (FEATURES,)  # of the encoder. A mechanism may add to them in `on_build`.

    def __init__(
        self,
        encoder: ClipEncoder | None = None,
        prompt: str = "a good photo of a {name}.",
        alphas: tuple[float, float, float] = (1.0, 0.5, 0.5),
        random_start: bool = False,
        logit_scale: PositiveFloat = 100.0,
        lr: NonNegativeFloat = 1e-3,
        hierarchical_lr: NonNegativeFloat = 1e-2,
        milestones: Sequence[int] = (4, 10),
        epochs: PositiveInt = 15,
        extra_epochs: NonNegativeInt = 0,
    ) -> None:
        super().__init__(int(epochs), int(extra_epochs))
        if "{name}" not in prompt:
            raise InputError(f"--model.prompt must hold {{name}}, where a class's name goes, but is {prompt!r}.")
        if not alphas[0] and not random_start:
            raise InputError("Without a residual (--model.alphas), the FMM needs --model.random_start true.")
        self.encoder = encoder or ClipEncoder()
        self.prompt, self.alphas, self.random_start, self.logit_scale = prompt, alphas, random_start, float(logit_scale)
        self.lr, self.hierarchical_lr, self.milestones = float(lr), float(hierarchical_lr), list(milestones)

    def prompts(self, classes: Sequence[str], task_sizes: Sequence[int] = ()) -> list[str]:
        """Return each class's prompt. Without `task_sizes`, they are one task."""
        return self._filled(prompt_names(classes, task_sizes or [len(classes)]))

    def _filled(self, names: Iterable[str]) -> list[str]:
        return [self.prompt.replace("{name}", name) for name in names]

    def build(self) -> None:
        old = self.parent.weights["text"] if self.parent else torch.empty(0)
        prompts = self.prompts(self.scenario.classes, self.scenario.task_sizes)[len(old) :]
        if stored := self.data.origin:  # whose own prompts need no weights
            plain = self._filled(map(as_written, self.scenario.classes[len(old) :]))
            prompts = next((each for each in (prompts, plain) if stored.texts.keys() >= {*each}), prompts)
        self.encoder.framing = self.data.framing
        self.origin = self.encoder.origin(prompts, self.data.origin)
        self.register_buffer("text", torch.stack([*old, *(F.normalize(self.origin.texts[x], dim=0) for x in prompts)]))
        _check_distinct(self.scenario.classes, self.text)
        self.fmm = FeatureModulation(self.text.shape[1], self.alphas, self.random_start)

    def prepare(self, samples: Samples) -> Tensor:
        """Return the encoder's `outputs` side by side, and note their widths."""
        if origin := self.data.origin:
            inputs, self.widths = self._stored(samples, origin)
        else:
            inputs, self.widths = self.encoder.table(
                samples.items, samples.keys, self.outputs, self.ranks, self.datamodule.screens_images
            )
        if (width := self.widths[FEATURES]) != self.fmm.width:
            raise InputError(f"The features are {width} wide, but their encoder's are {self.fmm.width} wide.")
        return inputs

    def _stored(self, samples: Samples, origin: FeatureOrigin) -> tuple[Tensor, dict[str, int]]:
        if absent := [name for name in self.outputs if name not in origin.widths]:
            raise InputError(f"The model reads CLIP's {some(absent)}, which {origin.folder} lacks. Pass images.")
        widths = {name: origin.widths[name] for name in self.outputs}
        inputs = torch.empty(len(samples), sum(widths.values()))
        for start in range(0, len(samples), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            found = columns(samples[rows].features(), origin.widths)
            torch.cat([found[name] for name in widths], dim=1, out=inputs[rows])
        return inputs, widths

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.encoder.release()

    def describe(self) -> dict[str, str]:
        return self.origin.encoder

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        features = self.fmm(inputs[:, : self.fmm.width])
        if self.head and not self.training:
            with torch.autocast(self.device.type, enabled=False):
                return features, self.head.to(self.device).logits(inputs)
        return features, self.logit_scale * self.cosines(features)

    def cosines(self, features: Tensor) -> Tensor:
        """Compare modulated features with the prompts of the classes seen so far."""
        return cosines(features, self.text[: self.new_labels.stop])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.head:
            checkpoint["head"] = {"outputs": self.head.outputs, "tensors": self.head.tensors()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if head := checkpoint.get("head"):
            if list(head["outputs"]) != list(self.outputs):
                raise InputError(f"The run began on CLIP's {some(head['outputs'])}, and the data now has others.")
            self.head = Head(head["outputs"], **head["tensors"])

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


def _check_distinct(classes: Sequence[str], text: Tensor) -> None:
    """Refuse classes whose prompts CLIP reads alike, since one of them could never be predicted."""
    if alike := ((text @ text.T).triu_(1) > 1 - 1e-6).nonzero().tolist():
        first, second = alike[0]
        raise InputError(
            f"CLIP reads the class names {classes[first]!r} and {classes[second]!r} as the same text. Rename one."
        )
