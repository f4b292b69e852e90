"""Inf-SSM (Lee et al., arXiv 2505.18604)."""

from collections.abc import Sequence

from jsonargparse.typing import NonNegativeFloat, NonNegativeInt
from torch import Tensor

from cl_lightning.callbacks.finetune.snapshot import Snapshot
from cl_lightning.tasks import Mechanism, Step
from cl_lightning.utils.errors import InputError
from cl_lightning.vim import VimModule
from cl_lightning.vim.observability import DEFAULT_KIND, Kind, distance
from cl_lightning.vim.systems import System, input_drift, observe


def subspace_drift(old: Sequence[System], new: Sequence[System], kind: Kind) -> Tensor:
    """Return the distances between the two models' systems, as (systems, images, tokens)."""
    return distance(*observe(old), *observe(new), kind)


class InfSsm(Mechanism[VimModule]):
    """Keeps the observability subspace of each token's state-space system near the old model's.

    Args:
        weight: λ. Each kind of distance has its own scale.
        kind: The distance. `chordal` is the paper's, and `trace` is what its code runs.
        blocks: The blocks to hold, counted from 0. With null, all.
        b_weight: Inf-SSM+: the weight of the mean squared change of B.
    """

    title = "Inf-SSM"
    charts = {"Inf-SSM: drift of each block": "drift/"}

    def __init__(
        self,
        weight: NonNegativeFloat = 1e5,
        kind: Kind = DEFAULT_KIND,
        blocks: list[NonNegativeInt] | None = None,
        b_weight: NonNegativeFloat = 0.0,
    ) -> None:
        self.weight, self.kind, self.blocks, self.b_weight = float(weight), kind, blocks, float(b_weight)
        if b_weight:
            self.title = "Inf-SSM+"

    def on_build(self, module: VimModule) -> None:
        self._snapshot, every = module.needed(Snapshot, by=self), range(len(module.network.layers))
        blocks = every if self.blocks is None else sorted(set(self.blocks))
        if not blocks or blocks[-1] not in every:
            raise InputError(f"Inf-SSM's blocks must be some of 0 to {every[-1]}, but are {self.blocks}.")
        self._blocks = blocks

    def loss(self, module: VimModule, step: Step) -> dict[str, Tensor]:
        if not module.task:
            return {}
        outputs = self._snapshot.output(module, step), step.output
        old, new = ([each.systems[2 * block + way] for block in self._blocks for way in (0, 1)] for each in outputs)
        drift = subspace_drift(old, new, self.kind)
        by_block = drift.detach().mean(2).unflatten(0, (-1, 2)).mean(1).sum(1) / step.whole.share
        for block, value in zip(self._blocks, by_block, strict=True):
            module.show(f"drift/block_{block:02}", value)
        terms = {"inf_ssm": self.weight * step.whole.mean(drift.mean((0, 2)))}
        if self.b_weight:
            terms["inf_ssm_b"] = self.b_weight * step.whole.mean(input_drift(old, new))
        return terms
