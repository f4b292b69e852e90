"""RAPF's decomposed parameter fusion (arXiv 2407.14143)."""

import torch
from jsonargparse.typing import ClosedUnitInterval
from torch import Tensor

from cl_lightning.callbacks.clip.fusion import Fusion, relative_change
from cl_lightning.clip import ClipModule


def singular_basis_fusion(old: Tensor, new: Tensor, offset: float) -> Tensor:
    """Write the change in the left singular basis of `old`, and keep min(1, Γ) of each entry."""
    basis = torch.linalg.svd(old.cpu()).U.to(old)
    change = basis.T @ (new - old)
    return old + basis @ (change * relative_change(change, offset).clamp(max=1))


class RapfFusion(Fusion):
    """Keeps the large entries of a task's change to the general map, and damps the small ones.

    Args:
        offset: The least share of an entry's change that is kept.
    """

    title = "fusion"

    def __init__(self, offset: ClosedUnitInterval = 0.6) -> None:
        self.offset = float(offset)

    def fuse(self, module: ClipModule, old: Tensor, new: Tensor) -> Tensor:
        return singular_basis_fusion(old, new, self.offset)
