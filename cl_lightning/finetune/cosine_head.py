"""A head that scores by cosine."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class CosineHead(nn.Module):
    """LUCIR's Eq. 4: a learnt scale times the cosine to each class's embedding. The first `fixed` do not turn."""

    def __init__(self, weight: nn.Parameter, scale: float) -> None:
        super().__init__()
        self.weight, self.scale, self.fixed = weight, nn.Parameter(torch.tensor([float(scale)])), 0

    def cosines(self, features: Tensor) -> Tensor:
        weight = torch.cat([self.weight[: self.fixed].detach(), self.weight[self.fixed :]])
        return F.linear(F.normalize(features), F.normalize(weight))

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * self.cosines(features)
