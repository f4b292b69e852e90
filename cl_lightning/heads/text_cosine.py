"""CLIP's own classifier."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_lightning.heads.head import Head, Task
from cl_lightning.kernels.matmul import linear


def cosines(features: Tensor, text: Tensor) -> Tensor:
    """Compare each row of `features` with each unit row of `text`."""
    return linear(features, text) / features.norm(dim=1, keepdim=True).clamp(1e-12)


class TextCosine(Head):
    """The scaled cosine between an image's features, after a linear `map`, and each class's prompt.

    On its own it is zero-shot CLIP. A finished `ClipModule` predicts by it, with the FMM as the map.
    """

    title = "Zero-shot"
    uses_text = needs_text = True
    map: Tensor
    text: Tensor

    def outputs(self, layers: object) -> list[str]:
        return ["features"]

    def build(self, classes: int, width: int) -> None:
        self.register_buffer("map", torch.eye(width))
        self.register_buffer("text", torch.zeros(classes, width))

    def fit(self, task: Task) -> None:
        self.text[: len(task.classes)] = cast(Tensor, task.text)

    def forward(self, features: Tensor) -> Tensor:
        return cosines(F.linear(features, self.map), self.text)
