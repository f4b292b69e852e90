"""HDSD's sparsity penalty (Eq. 2)."""

from jsonargparse.typing import NonNegativeFloat
from torch import Tensor

from cl_lightning.clip import ClipModule
from cl_lightning.tasks import Mechanism, Step


def sparse_loss(weight: Tensor, beta: float) -> Tensor:
    """Return β Σ|θ|."""
    return beta * weight.abs().sum()


class SparseLoss(Mechanism[ClipModule]):
    """An L1 penalty on the general map.

    Args:
        weight: λ₁, the term's weight in the objective (Eq. 12).
        beta: β, its own factor.
    """

    title = "sparse loss"

    def __init__(self, weight: NonNegativeFloat = 0.01, beta: NonNegativeFloat = 5e-4) -> None:
        self.weight, self.beta = float(weight), float(beta)

    def loss(self, module: ClipModule, step: Step) -> dict[str, Tensor]:
        return {"sparse": sparse_loss(module.fmm.general, self.weight * self.beta)}
