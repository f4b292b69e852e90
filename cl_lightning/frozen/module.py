"""The LightningModule in which nothing trains."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from jsonargparse.typing import PositiveFloat
from torch import Tensor, nn

from cl_lightning import heads
from cl_lightning.encoders import Encoder
from cl_lightning.encoders.prompts import prompt_names
from cl_lightning.frozen.base import PROMPT, EncoderModule
from cl_lightning.heads import Head, Task, TextCosine
from cl_lightning.tasks import Batch, Mechanism, loop
from cl_lightning.tasks.guards import demand_storable
from cl_lightning.tasks.previous_run import PreviousRun, grown
from cl_lightning.tasks.samples import Layers
from cl_lightning.utils.classes import find_class, title_of
from cl_lightning.utils.errors import InputError, some

STEP_HOOKS = ("extra_samples", "adjust_logits", "loss")
BUNDLED_HEADS = [getattr(heads, name) for name in dir(heads)]  # imported, so that a config may give a bare name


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
        self.strict_loading = False  # `_check_stored` compares the heads
        self._previous: PreviousRun | None = None

    def follow(self, previous: PreviousRun) -> None:
        super().follow(previous)
        if previous.purpose != "resume":  # whose settings are compared as a whole
            self._previous = previous

    def outputs(self, layers: Sequence[Layers]) -> list[str]:
        return self.head.outputs(layers)

    def titles(self) -> list[str]:
        return [title_of(self.head), *super().titles()]

    def exemplars(self) -> int:
        return self.head.exemplars + super().exemplars()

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
        outputs = list(self.widths) or self.outputs(
            self.data.origin.layers if self.data.origin else self.encoder.layers(self.ranks.device)
        )
        if self.trainer.state.fn == "fit":
            if head.needs_encoder and self.data.origin:
                self.encoder.check_weights(self.data.origin)
            head.check(self.encoder, self.scenario.classes)
        self.widths = self.widths or self.widths_of(outputs)
        head.widths = self.widths
        head.build(classes, sum(self.widths.values()))
        if self._previous:
            self._check_stored(self._previous)

    def _check_stored(self, previous: PreviousRun) -> None:
        """Refuse another head, and settings that change its shapes otherwise than more classes do."""
        stored = previous.checkpoint["settings"]["model"]["init_args"].get("head")
        kind = find_class(stored["class_path"], object) if stored else TextCosine
        sizes, fresh = (len(previous.scenario.classes), len(self.scenario.classes)), self.state_dict()
        shapes = (zip(x.shape, fresh[key].shape, strict=False) for key, x in previous.weights.items() if key in fresh)
        if kind is not type(self.head) or any(old != new and (old, new) != sizes for old, new in chain(*shapes)):
            raise InputError(f"{previous.path.parent} was learnt with another head, or another size of it.")

    def inherit(self, parent: PreviousRun) -> None:
        super().inherit(parent)
        for name, old in parent.checkpoint["head"].items():
            fresh = getattr(self.head, name, None)  # which `build` may have sized by the classes
            if isinstance(fresh, Tensor) and isinstance(old, Tensor) and fresh.numel() > old.numel():
                old = grown(old, fresh)
            setattr(self.head, name, old)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(self.device.type, enabled=False):
            logits = self.head(inputs)
        if logits.ndim != 2 or logits.shape[1] < self.new_labels.stop:
            raise InputError(
                f"{title_of(self.head)} must return a logit for each class, not the shape {[*logits.shape]}."
            )
        return inputs, logits[:, : self.new_labels.stop]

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
        """The first rank alone fits, and keeps the head's `saved` state. The others get its weights afterwards."""
        with self.ranks.together():
            if self.ranks.rank == 0:
                self._fit_head(*self.datamodule.current(part))

    def _fit_head(self, features: Tensor, labels: Tensor, scenes: Tensor) -> None:
        seen, before = self.new_labels.stop, _fixed_parts(self.head)
        text = self.logit_scale * self.text[:seen].cpu() if hasattr(self, "text") else None
        classes, names = self.scenario.classes, prompt_names(self.scenario.classes, self.scenario.task_sizes)
        task = Task(features, labels, classes[:seen], scenes, text, self.seed, self.device, names[:seen], self.encoder)
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast(self.device.type, enabled=False):
            self.head.cpu().fit(task)
        _check_state(self.head, before)
        self.head.to(self.device)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["head"] = {name: getattr(self.head, name, None) for name in self.head.saved}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        for name, value in checkpoint["head"].items():
            setattr(self.head, name, value)


def _fixed_parts(head: Head) -> dict[str, object]:
    """Return what `fit` must not change: its tensors' shapes, and all attributes that no checkpoint holds."""
    loose = vars(head).keys() - {*head.saved, *vars(nn.Module())}
    return {name: repr(getattr(head, name)) for name in loose} | {key: x.shape for key, x in head.state_dict().items()}


def _check_state(head: Head, before: dict[str, object]) -> None:
    """Refuse, after the first task already, a head that would lose state when it is resumed, tested or learns more."""
    demand_storable({name: getattr(head, name, None) for name in head.saved}, type(head).__name__)
    if changed := sorted(name for name, value in _fixed_parts(head).items() if value != before.get(name)):
        raise InputError(
            f"{type(head).__name__}.fit changes {some(changed)}, which a checkpoint could not restore. Register a "
            "buffer of its final shape in `build`, or name it in `saved`."
        )
