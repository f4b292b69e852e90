"""Chooses exemplars by herding, as iCaRL does (Rebuffi et al., 2017)."""

import math

import torch
from torch import Tensor


def herd(features: Tensor, count: int) -> Tensor:
    """Return up to `count` rows, each of which brings the mean of those so far nearest to the mean of all."""
    chosen: list[int] = []
    mean, wanted = features.mean(0), torch.zeros_like(features[0])
    for _ in range(min(count, len(features))):
        wanted += mean
        misses = (features - wanted).square().sum(1)
        misses[chosen] = math.inf
        chosen.append(int(misses.argmin()))
        wanted -= features[chosen[-1]]
    return torch.tensor(chosen, dtype=torch.long)
