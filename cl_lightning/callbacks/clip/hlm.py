"""HDSD's Hierarchical Learning Module (Eqs. 6 to 10, 13 and 14)."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from jsonargparse.typing import PositiveInt
from torch import Tensor

from cl_lightning.clip import ClipModule
from cl_lightning.clip.fmm import LowRank
from cl_lightning.tasks import Mechanism
from cl_lightning.utils.errors import InputError
from cl_lightning.utils.plots import whole_ticks

Component = tuple[Tensor, Tensor]  # up (width × rank) and down (rank × width), whose product is W_σᵢ


def decompose(weight: Tensor, ranks: Sequence[int]) -> list[Component]:
    """Deal the singular directions of `weight` out to the tasks, largest first (Eqs. 6 and 7).

    Where the tasks want more than there are, the deal starts again from the first.
    """
    u, sigma, vt = torch.linalg.svd(weight)
    directions = (torch.arange(sum(ranks)) % len(sigma)).split(list(ranks))
    return [(u[:, own] * sigma[own], vt[own]) for own in directions]


def scale_of(task: int, base: float) -> float:
    """Return sᵢ = base⁻ⁱ (Eq. 8), for a task counted from 0."""
    return base ** -(task + 1)


def reconstruct(components: Sequence[Component], base: float) -> Tensor:
    """Return Σ sᵢ W_σᵢ over the components of the first tasks (Eqs. 13 and 14), in float64."""
    ups = [up.cpu().double() * scale_of(task, base) for task, (up, _) in enumerate(components)]
    return torch.cat(ups, dim=1) @ torch.cat([down.cpu().double() for _, down in components])


def spectrum(components: Sequence[Component], base: float) -> Tensor:
    """Return the singular values of Σ sᵢ W_σᵢ that its rank allows, largest first."""
    return torch.linalg.svdvals(reconstruct(components, base))[: sum(len(down) for _, down in components)]


def _draw_spectrum(components: Sequence[Component], base: float, axes: Any) -> None:
    values = spectrum(components, base).clamp(min=1e-30)
    axes.semilogy(range(1, len(values) + 1), values, "o-", markersize=4)
    axes.set(title=f"HLM's singular values after task {len(components)}", xlabel="Direction")
    whole_ticks(axes.xaxis)


class Hlm(Mechanism[ClipModule]):
    """Gives each task a low-rank component of its own, which is trained once and weighs less than the one before.

    At a task's start its component is swapped into the FMM's temporary layer, and at the end it is stored and merged.
    The layer keeps sᵢ apart from the factors, so rescaling divides by nothing: no component overflows, or loses a
    digit, however small sᵢ gets. For the same reason the components are never summed and decomposed again.

    Args:
        base: Task i is scaled by base⁻ⁱ.
        classes_per_rank: A task's rank is its number of classes over this, rounded up. With null it is 1, as in the
            paper, which leaves a large base task no more room than the others.
    """

    title = "HLM"
    saved = ("components",)

    def __init__(self, base: float = 1.2, classes_per_rank: PositiveInt | None = 10) -> None:
        if not base >= 1:
            raise InputError(f"The HLM's base must be at least 1, or later tasks would outweigh all: {base}.")
        self.base, self.classes_per_rank = float(base), classes_per_rank
        self.components: list[Component] = []

    def on_build(self, module: ClipModule) -> None:
        width, per_rank = module.fmm.width, self.classes_per_rank
        ranks = [min(math.ceil(size / per_rank) or 1, width) if per_rank else 1 for size in module.scenario.task_sizes]
        inner = min(sum(ranks), width)  # two linear layers with this bottleneck, as PyTorch starts them
        up, down = torch.rand(2, width, inner, generator=module.generator("hlm")) * 2 - 1
        self.components = decompose(up @ down.T / math.sqrt(inner * width), ranks)
        self._layer = module.fmm.current = LowRank(width, max(ranks))

    def inherit(self, module: ClipModule, state: dict[str, Any]) -> None:
        self.components[:-1] = state["components"]

    @torch.no_grad()
    def on_task_start(self, module: ClipModule) -> None:
        up, down = self.components[module.task]
        self._layer.up[:, : len(down)], self._layer.down[: len(down)] = up, down
        scale = scale_of(module.task, self.base)
        # Below this, no float32 sum would notice the layer, and denormal gradients would slow a CPU down.
        self._layer.scale.fill_(scale if scale > 1e-12 else 0)

    def on_task_end(self, module: ClipModule) -> None:
        rank = len(self.components[module.task][1])
        self.components[module.task] = (self._layer.up[:, :rank].clone(), self._layer.down[:rank].clone())
        module.fmm.set_finished(reconstruct(self.components[: module.task + 1], self.base))
        module.show("hlm/spectrum", partial(_draw_spectrum, self.components[: module.task + 1], self.base))
        for factor in self._layer.parameters():
            factor.zero_()
