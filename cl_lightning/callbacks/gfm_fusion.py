"""HDSD's parameter selection and fusion (Eqs. 3 to 5)."""

from jsonargparse.typing import ClosedUnitInterval
from torch import Tensor

from cl_lightning.callbacks.fusion import Fusion, relative_change


def quantile_fusion(old: Tensor, new: Tensor, offset: float, quantile: float) -> Tensor:
    """Move each weight by min(1, Γ) of its change, but leave it as it was where Γ is above its `quantile`."""
    gamma = relative_change(new - old, offset)
    return old.lerp(new, gamma.clamp(max=1) * (gamma <= gamma.quantile(quantile)))


class GfmFusion(Fusion):
    """Keeps the part of a task's change to the general map that looks general.

    Args:
        offset: c, the least share of its change that a kept weight keeps.
        quantile: q. The weights that changed more than this share of all weights go back to their old values.
    """

    def __init__(self, offset: ClosedUnitInterval = 0.6, quantile: ClosedUnitInterval = 1.0) -> None:
        self.offset, self.quantile = float(offset), float(quantile)

    def fuse(self, old: Tensor, new: Tensor) -> Tensor:
        return quantile_fusion(old, new, self.offset, self.quantile)
