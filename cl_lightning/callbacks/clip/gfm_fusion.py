"""HDSD's parameter selection and fusion (Eqs. 3 to 5)."""

from functools import partial
from typing import Any

from jsonargparse.typing import ClosedUnitInterval
from torch import Tensor

from cl_lightning.callbacks.clip.fusion import Fusion, relative_change
from cl_lightning.clip import ClipModule


def quantile_fusion(old: Tensor, new: Tensor, offset: float, quantile: float) -> tuple[Tensor, Tensor, Tensor]:
    """Move each weight by min(1, Γ) of its change, unless Γ is above its `quantile` τ. Return the weights, Γ and τ."""
    gamma = relative_change(new - old, offset)
    tau = gamma.quantile(quantile)
    return old.lerp(new, gamma.clamp(max=1) * (gamma <= tau)), gamma, tau


def _draw_histogram(gamma: Tensor, tau: float, task: int, axes: Any) -> None:
    axes.hist(gamma.flatten().cpu().double().numpy(), 60, log=True, histtype="stepfilled")
    axes.axvline(tau, color="crimson", label=f"τ = {tau:.3f}")
    axes.set(title=f"Relative change in task {task + 1}", xlabel="Γ", ylabel="Weights")
    axes.legend(loc="upper center")


class GfmFusion(Fusion):
    """Keeps the part of a task's change to the general map that looks general.

    Args:
        offset: c, the least share of its change that a kept weight keeps.
        quantile: q. The weights that changed more than this share of all weights go back to their old values.
    """

    title = "GFM"
    charts = {"GFM: threshold τ": "gfm/tau", "GFM: shares kept": "gfm/.*_kept"}

    def __init__(self, offset: ClosedUnitInterval = 0.6, quantile: ClosedUnitInterval = 1.0) -> None:
        self.offset, self.quantile = float(offset), float(quantile)

    def fuse(self, module: ClipModule, old: Tensor, new: Tensor) -> Tensor:
        fused, gamma, tau = quantile_fusion(old, new, self.offset, self.quantile)
        if (change := (new - old).abs().sum()) > 0:
            module.show("gfm/gamma", gamma)
            module.show("gfm/gamma_and_tau", partial(_draw_histogram, gamma, tau.item(), module.task))
            module.show("gfm/tau", tau)
            module.show("gfm/weights_kept", (gamma <= tau).float().mean())
            module.show("gfm/change_kept", (fused - old).abs().sum() / change)
        return fused
