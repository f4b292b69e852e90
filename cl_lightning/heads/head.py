"""The base class of heads."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from cl_lightning.encoders import Encoder
from cl_lightning.tasks.samples import Layers


class Task(NamedTuple):
    """All that a head is given of a task. Its tensors are on the CPU, and large `features` are mapped from a file."""

    features: Tensor  # a row for each training image, with the head's `outputs` side by side
    labels: Tensor  # which index `classes`. In `learn`, they may include known classes.
    classes: Sequence[str]  # the names of all classes seen so far
    scenes: Tensor  # a number for each row, which near-identical images share
    text: Tensor | None  # the zero-shot weights of `classes`, where the head `uses_text` and the encoder has text
    seed: int  # of the run
    device: torch.device = torch.device("cpu")  # the module's, on which `fit` may do its heavy work
    names: Sequence[str] = ()  # `classes`, as a prompt spells them
    encoder: Encoder | None = None  # for a head that `needs_encoder`


class Head(nn.Module, ABC):
    """Turns a frozen encoder's outputs into logits. The same object is scored, predicts and is exported.

    Its `state_dict` is all that `forward` may use, and is what an export holds. The attributes named in `saved` are
    for `fit` alone: they go into the checkpoint, and stay on the CPU.
    """

    title: str | None = None  # in reports. By default its class path.
    saved: ClassVar[tuple[str, ...]] = ()
    uses_text: ClassVar[bool] = False
    needs_text: ClassVar[bool] = False  # whether an encoder without text is refused
    needs_encoder: ClassVar[bool] = False  # whether `fit` uses its weights, which must then be those of the features
    most_classes: ClassVar[int | None] = None
    exemplars = 0  # old images whose features it keeps, which a run's results state
    widths: dict[str, int]  # of its `outputs`, which are set before `build`

    def outputs(self, layers: Sequence[Layers]) -> list[str]:
        """Name the outputs that it reads, given the inner layers of each encoder. By default, their final features."""
        return [f"{each.prefix}features" for each in layers]

    def check(self, encoder: Encoder, classes: Sequence[str]) -> None:
        """Refuse an encoder or classes that it could not be fitted to, before any image is encoded."""

    @abstractmethod
    def build(self, classes: int, width: int) -> None:
        """Register its buffers, for all of the run's classes. They keep their shapes, and `learn` enlarges them."""

    @abstractmethod
    def fit(self, task: Task) -> None:
        """Learn a task, without gradients. It runs on the first rank alone, with the head on the CPU."""

    @abstractmethod
    def forward(self, features: Tensor) -> Tensor:
        """Return logits for all classes. Those of classes that are still to come are ignored."""

    def describe(self) -> dict[str, Any]:
        """Return entries for the provenance in `results.json`, where the data has decided how it runs."""
        return {}
