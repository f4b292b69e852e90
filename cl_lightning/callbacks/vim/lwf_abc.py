"""LwF-ABC: Learning without Forgetting (Li and Hoiem, 2016) on a state-space model's A, B and C."""

from collections.abc import Sequence

from jsonargparse.typing import NonNegativeFloat
from torch import Tensor

from cl_lightning.callbacks.finetune.snapshot import Snapshot
from cl_lightning.tasks import Mechanism, Step
from cl_lightning.vim import VimModule
from cl_lightning.vim.systems import System, input_drift, observe


def state_drift(old: Sequence[System], new: Sequence[System]) -> Tensor:
    """Return each image's mean squared change of a, of c and of B, added up."""
    (a1, c1), (a2, c2) = observe(old), observe(new)
    return ((a1 - a2).square() + (c1 - c2).square()).mean((0, 2, 3)) + input_drift(old, new)


class LwfAbc(Mechanism[VimModule]):
    """Distils what Inf-SSM+ does, on the current task's images, but entry by entry. It is that paper's baseline.

    Args:
        weight: Of the squared changes.
    """

    title = "LwF-ABC"

    def __init__(self, weight: NonNegativeFloat = 1e3) -> None:
        self.weight = float(weight)

    def on_build(self, module: VimModule) -> None:
        self._snapshot = module.needed(Snapshot, by=self)

    def loss(self, module: VimModule, step: Step) -> dict[str, Tensor]:
        if not module.task:
            return {}
        drift = state_drift(self._snapshot.output(module, step).systems, step.output.systems)
        return {"lwf_abc": self.weight * step.whole.mean(drift)}
