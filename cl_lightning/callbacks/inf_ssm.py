"""Inf-SSM (Lee et al., arXiv 2505.18604)."""

from collections.abc import Sequence

from jsonargparse.typing import NonNegativeFloat, NonNegativeInt
from torch import Tensor

from cl_lightning.callbacks.snapshot import Snapshot
from cl_lightning.errors import InputError
from cl_lightning.tasks import Mechanism, Step
from cl_lightning.vim import VimModule
from cl_lightning.vim.observability import DEFAULT_KIND, Kind, distance
from cl_lightning.vim.systems import System, input_drift, observe


def subspace_drift(old: Sequence[System], new: Sequence[System], kind: Kind) -> Tensor:
    """Return each image's distance between the two models' systems, as a mean over blocks, directions and tokens."""
    return distance(*observe(old), *observe(new), kind).mean((0, 2))


class InfSsm(Mechanism[VimModule]):
    """Keeps the observability subspace of each token's state-space system near the old model's.

    Args:
        weight: λ. Each kind of distance has its own scale.
        kind: The distance. `chordal` is the paper's, and `trace` is what its code runs.
        blocks: The blocks to hold, counted from 0. With null, all.
        b_weight: Inf-SSM+: the weight of the mean squared change of B.
    """

    def __init__(
        self,
        weight: NonNegativeFloat = 1e5,
        kind: Kind = DEFAULT_KIND,
        blocks: list[NonNegativeInt] | None = None,
        b_weight: NonNegativeFloat = 0.0,
    ) -> None:
        self.weight, self.kind, self.blocks, self.b_weight = float(weight), kind, blocks, float(b_weight)

    def on_build(self, module: VimModule) -> None:
        self._snapshot, every = Snapshot.needed_by(self, module), range(len(module.network.layers))
        blocks = every if self.blocks is None else sorted(set(self.blocks))
        if not blocks or blocks[-1] not in every:
            raise InputError(f"Inf-SSM's blocks must be some of 0 to {every[-1]}, but are {self.blocks}.")
        self._systems = [2 * block + direction for block in blocks for direction in (0, 1)]

    def loss(self, module: VimModule, step: Step) -> dict[str, Tensor]:
        if not module.task:
            return {}
        outputs = self._snapshot.output(module, step), step.output
        old, new = ([output.systems[index] for index in self._systems] for output in outputs)
        terms = {"inf_ssm": self.weight * step.whole.mean(subspace_drift(old, new, self.kind))}
        if self.b_weight:
            terms["inf_ssm_b"] = self.b_weight * step.whole.mean(input_drift(old, new))
        return terms
