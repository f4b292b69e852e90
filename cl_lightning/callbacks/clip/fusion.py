"""What the two ways to fuse the general map share."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from cl_lightning.clip import ClipModule
from cl_lightning.tasks import Mechanism


def relative_change(change: Tensor, offset: float) -> Tensor:
    """Return Γ = |Δ| / max|Δ| + c (HDSD, Eq. 3). Where nothing changed, Γ = c."""
    size = change.abs()
    return size / size.max().clamp(min=torch.finfo(size.dtype).tiny) + offset


class Fusion(Mechanism[ClipModule], ABC):
    """After every task but the first, replaces the general map by a mix of it and what it was before the task."""

    saved = ("old",)
    old: Tensor | None = None

    @abstractmethod
    def fuse(self, module: ClipModule, old: Tensor, new: Tensor) -> Tensor: ...

    def on_task_start(self, module: ClipModule) -> None:
        self.old = module.fmm.general.detach().clone() if module.task else None

    def on_task_end(self, module: ClipModule) -> None:
        if self.old is not None:
            module.fmm.general.copy_(self.fuse(module, self.old, module.fmm.general))
        self.old = None
