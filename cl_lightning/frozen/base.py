"""What the modules on a frozen encoder share."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_lightning.encoders import Encoder
from cl_lightning.encoders.prompts import as_written, prompt_names
from cl_lightning.encoders.table import columns
from cl_lightning.tasks import TaskModule
from cl_lightning.tasks.previous_run import PreviousRun
from cl_lightning.tasks.samples import Layers, Samples
from cl_lightning.utils.errors import InputError, some
from cl_lightning.utils.tables import empty_table

PROMPT = "a good photo of a {name}."
ROWS_AT_ONCE = 256


class EncoderModule(TaskModule):
    """Its inputs are an encoder's cached outputs, side by side, from images or from a features folder."""

    text: Tensor  # the unit features of the classes' prompts, where it uses text

    def __init__(
        self, encoder: Encoder | None, prompt: str, logit_scale: float, epochs: int, extra_epochs: int
    ) -> None:
        super().__init__(epochs, extra_epochs)
        if "{name}" not in prompt:
            raise InputError(f"--model.prompt must hold {{name}}, where a class's name goes, but is {prompt!r}.")
        self.encoder, self.prompt, self.logit_scale = encoder or Encoder(), prompt, float(logit_scale)
        self.widths: dict[str, int] = {}  # of the outputs that it reads

    def outputs(self, layers: Sequence[Layers]) -> list[str]:
        """Name the outputs that it reads, given the inner layers of each encoder."""
        return [f"{each.prefix}features" for each in layers]

    def follow(self, previous: PreviousRun) -> None:
        super().follow(previous)
        self.widths = previous.checkpoint.get("outputs", {})
        self.encoder.version = previous.provenance["encoding_version"]

    def prompts(self, classes: Sequence[str], task_sizes: Sequence[int] = ()) -> list[str]:
        """Return each class's prompt. Without `task_sizes`, they are one task."""
        return self._filled(prompt_names(classes, task_sizes or [len(classes)]))

    def _filled(self, names: Iterable[str]) -> list[str]:
        return [self.prompt.replace("{name}", name) for name in names]

    def demand_text(self, method: str) -> None:
        if not self.encoder.has_text:
            raise InputError(
                f"{method} compares images with text, and the encoder {self.encoder} has no text. Choose a CLIP model, "
                "or add deep_head.yaml, simplecil.yaml or ranpac.yaml."
            )

    def open_encoder(self, with_text: bool) -> None:
        """Check the encoder against stored features, and encode the prompts of the classes that are new to the run."""
        old = self.parent.weights.get("text", ()) if self.parent else ()
        prompts = self.prompts(self.scenario.classes, self.scenario.task_sizes)[len(old) :] if with_text else []
        if with_text and (stored := self.data.origin):  # whose own prompts need no weights
            plain = self._filled(map(as_written, self.scenario.classes[len(old) :]))
            prompts = next((each for each in (prompts, plain) if stored.texts.keys() >= {*each}), prompts)
        self.encoder.framing = self.data.framing
        self.origin = self.encoder.origin(prompts, self.data.origin)
        if with_text:
            new = (F.normalize(self.origin.texts[prompt], dim=0) for prompt in prompts)
            self.register_buffer("text", torch.stack([*old, *new]))
            _check_distinct(self.scenario.classes, self.text)

    def widths_of(self, outputs: Sequence[str]) -> dict[str, int]:
        if not (origin := self.data.origin):
            return self.encoder.table([], [], outputs, self.ranks, are_checked=True)[1]
        if absent := [name for name in outputs if name not in origin.widths]:
            raise InputError(f"The model reads the encoder's {some(absent)}, which {origin.folder} lacks. Pass images.")
        return {name: origin.widths[name] for name in outputs}

    def prepare(self, samples: Samples) -> Tensor:
        outputs = list(self.widths)
        for name, width in self.widths_of(outputs).items():
            if width != self.widths[name]:
                raise InputError(f"The {name} are {width} wide, but their encoder's are {self.widths[name]} wide.")
        if not (origin := self.data.origin):
            inputs = self.encoder.table(
                samples.items, samples.keys, outputs, self.ranks, self.datamodule.screens_images
            )
            return inputs[0]
        table = empty_table(len(samples), sum(self.widths.values()))
        for start in range(0, len(samples), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            found = columns(samples[rows].features(), origin.widths)
            torch.cat([found[name] for name in outputs], dim=1, out=table[rows])
        return table

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.encoder.release()

    def describe(self) -> dict[str, str]:
        return self.origin.encoder

    def findings(self) -> dict[str, Any]:
        return super().findings() | {"encoding_version": self.encoder.version}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["outputs"] = self.widths


def _check_distinct(classes: Sequence[str], text: Tensor) -> None:
    """Refuse classes whose prompts CLIP reads alike, since one of them could never be predicted."""
    if alike := ((text @ text.T).triu_(1) > 1 - 1e-6).nonzero().tolist():
        first, second = alike[0]
        raise InputError(
            f"CLIP reads the class names {classes[first]!r} and {classes[second]!r} as the same text. Rename one."
        )
