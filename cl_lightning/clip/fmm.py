"""HDSD's Feature Modulation Module."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cl_lightning.kernels.matmul import linear


class LowRank(nn.Module):
    """The temporary layer of the HLM: x ↦ scale · up · down · x. Ranks that a task does not use stay zero."""

    scale: Tensor

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.zeros(width, rank))
        self.down = nn.Parameter(torch.zeros(rank, width))
        self.register_buffer("scale", torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(F.linear(x, self.down) * self.scale, self.up)


class FeatureModulation(nn.Module):
    """α₁·x + α₂·x_G + α₃·x_H (HDSD, Eq. 1).

    x_G comes from one linear map, `general`. x_H comes from the finished tasks' components, which `set_finished`
    folds into one matrix with the residual, and from the `current` task's, if a mechanism has added that layer.

    >>> FeatureModulation(2, alphas=(1.0, 0.5, 0.5))(torch.tensor([[3.0, 4.0]])).tolist()
    [[3.0, 4.0]]
    """

    fixed: Tensor

    def __init__(self, width: int, alphas: tuple[float, float, float], random_start: bool = False) -> None:
        super().__init__()
        self.width, self.alphas = width, alphas
        self.general = nn.Linear(width, width, bias=False).weight
        if not random_start:
            nn.init.zeros_(self.general)
        self.current: LowRank | None = None
        self.register_buffer("fixed", alphas[0] * torch.eye(width))

    def set_finished(self, weight: Tensor) -> None:
        """Set the matrix that the finished tasks contribute to x_H."""
        self.fixed.copy_(self.alphas[0] * torch.eye(self.width).to(weight) + self.alphas[2] * weight)

    @torch.no_grad()
    def matrix(self) -> Tensor:
        """Return the whole module as one matrix M, which maps x to M·x."""
        whole = self.fixed.add(self.general, alpha=self.alphas[1])
        if layer := self.current:
            whole.addmm_(layer.up * layer.scale, layer.down, alpha=self.alphas[2])
        return whole

    def forward(self, x: Tensor) -> Tensor:
        y = linear(x, self.fixed.add(self.general, alpha=self.alphas[1]))
        return y if self.current is None else y.add(self.current(x), alpha=self.alphas[2])
