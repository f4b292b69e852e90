"""The deep head, as it predicts."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


def unit_parts(inputs: Tensor, widths: dict[str, int]) -> Tensor:
    """Scale each of the encoder's outputs, which lie side by side, to unit length."""
    parts = inputs.split(list(widths.values()), dim=1)
    return torch.cat([F.normalize(part) for part in parts], dim=1)


@dataclass(frozen=True)
class Head:
    """One linear layer on the encoder's `outputs`, which are given with their widths."""

    outputs: dict[str, int]
    weight: Tensor
    bias: Tensor

    def tensors(self) -> dict[str, Tensor]:
        return {"weight": self.weight, "bias": self.bias}

    def to(self, device: torch.device) -> "Head":
        return Head(self.outputs, self.weight.to(device), self.bias.to(device))

    def logits(self, inputs: Tensor) -> Tensor:
        return F.linear(unit_parts(inputs, self.outputs), self.weight, self.bias)
