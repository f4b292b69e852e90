"""The LightningModule in which nothing trains."""

from collections.abc import Sequence
from typing import Any

import torch
from jsonargparse.typing import PositiveFloat
from torch import Tensor

from cl_lightning.encoders import Encoder
from cl_lightning.frozen.base import PROMPT, EncoderModule
from cl_lightning.heads import Head, Task, TextCosine
from cl_lightning.tasks import Batch, Mechanism, loop
from cl_lightning.tasks.guards import demand_storable
from cl_lightning.tasks.previous_run import PreviousRun, grown
from cl_lightning.tasks.samples import Layers
from cl_lightning.utils.classes import title_of
from cl_lightning.utils.errors import InputError, some

STEP_HOOKS = ("extra_samples", "adjust_logits", "loss")


class FrozenModule(EncoderModule):
    """Fits a head to each task's cached features in one step, with no loss and no optimizer.

    Args:
        encoder: The frozen encoder.
        head: The classifier on its outputs. With null, zero-shot CLIP.
        prompt: A class's text, for a head that uses text.
        logit_scale: What the cosines to that text are multiplied by.
        learn_held_out: Where images were held out for want of a test split, learn from them once they are scored.
    """

    backbone = "frozen"

    def __init__(
        self,
        encoder: Encoder | None = None,
        head: Head | None = None,
        prompt: str = PROMPT,
        logit_scale: PositiveFloat = 100.0,
        learn_held_out: bool = False,
    ) -> None:
        super().__init__(encoder, prompt, logit_scale, epochs=1, extra_epochs=0)
        self.head, self.learn_held_out = head or TextCosine(), learn_held_out
        self.automatic_optimization = False

    def outputs(self, layers: Sequence[Layers]) -> list[str]:
        return self.head.outputs(layers)

    def titles(self) -> list[str]:
        return [title_of(self.head), *super().titles()]

    def findings(self) -> dict[str, Any]:
        return self.head.describe() | super().findings()

    def build(self) -> None:
        head, classes = self.head, len(self.scenario.classes)
        for mechanism in self.mechanisms:
            if any(getattr(type(mechanism), name) is not getattr(Mechanism, name) for name in STEP_HOOKS):
                raise InputError(f"{type(mechanism).__name__} changes training steps, and a FrozenModule has none.")
        if head.most_classes and classes > head.most_classes and self.trainer.state.fn == "fit":
            raise InputError(
                f"There are {classes:,} classes, and {title_of(head)} takes {head.most_classes:,} at most."
            )
        if head.needs_text:
            self.demand_text(title_of(head))
        self.open_encoder(with_text=head.uses_text and self.encoder.has_text)
        if not self.widths:
            layers = self.data.origin.layers if self.data.origin else self.encoder.layers(self.ranks.device)
            self.widths = self.widths_of(self.outputs(layers))
        head.widths = self.widths
        head.build(classes, sum(self.widths.values()))

    def inherit(self, parent: PreviousRun) -> None:
        if parent.checkpoint.get("head", {}).keys() != {*self.head.saved}:
            raise InputError(f"The model was learnt without {title_of(self.head)}, which cannot start halfway.")
        super().inherit(parent)
        self.head.load_statistics(parent.checkpoint["head"])

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(self.device.type, enabled=False):
            return inputs, self.head(inputs)[:, : self.new_labels.stop]

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return []

    def training_step(self, batch: Batch, batch_index: int) -> None:  # type: ignore[override]
        """A task's only step. Its batch is empty, since the head takes all of the task's images at once."""
        self._fit("train")
        loop.count_step(self.trainer)

    @property
    def learns_scored(self) -> bool:
        return self.learn_held_out and self.datamodule.scored_on == "held-out"

    def on_validation_epoch_end(self) -> None:
        if self.learns_scored and self.task + 1 == len(self.scenario) and len(self.datamodule.scored):
            self._fit("scored")
            self._broadcast_weights()

    def _fit(self, part: str) -> None:
        features, labels, scenes = self.datamodule.current(part)
        seen, shapes = self.new_labels.stop, {name: x.shape for name, x in self.head.state_dict().items()}
        text = self.logit_scale * self.text[:seen].cpu() if hasattr(self, "text") else None
        with self.ranks.together(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            self.head.cpu().fit(Task(features, labels, self.scenario.classes[:seen], scenes, text, self.seed))
            _check_state(self.head, shapes)
        self.head.to(self.device)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["head"] = self.head.statistics()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        fresh = self.state_dict()  # an unfinished run of format 3 has rows for the classes seen alone
        checkpoint["state_dict"] = fresh | {key: grown(x, fresh[key]) for key, x in checkpoint["state_dict"].items()}
        self.head.load_statistics(checkpoint["head"])


def _check_state(head: Head, shapes: dict[str, torch.Size]) -> None:
    """Refuse, after the first task already, a head that could not be resumed or tested as it is now."""
    name, state = type(head).__name__, head.state_dict()
    demand_storable(head.statistics(), name)
    if loose := [key for key, value in vars(head).items() if isinstance(value, Tensor) and key not in head.saved]:
        raise InputError(f"{name} would lose {some(loose)}. Register it as a buffer in `build`, or name it in `saved`.")
    if changed := [key for key, value in state.items() if value.shape != shapes.get(key)]:
        raise InputError(f"{name}.fit adds or reshapes {some(changed)}. Register it in `build`, for all classes.")
