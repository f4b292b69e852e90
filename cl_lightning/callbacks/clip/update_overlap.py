"""How far the tasks' updates of the FMM lie in the same subspace (HDSD, Figure 1)."""

from statistics import fmean
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor

from cl_lightning.clip import ClipModule
from cl_lightning.tasks import TaskCallback
from cl_lightning.utils.plots import task_map

RANK = 10


def update_subspace(change: Tensor, rank: int) -> Tensor:
    """Return the inputs on which a change of a linear map acts most, as orthonormal columns."""
    return torch.linalg.eigh(change.T @ change).eigenvectors[:, -rank:].clone()


def overlap(first: Tensor, second: Tensor) -> float:
    """Return the mean squared cosine of the principal angles: 1 for one subspace, and 0 for orthogonal ones."""
    return (first.T @ second).square().sum().item() / first.shape[1]


class UpdateOverlap(TaskCallback[ClipModule]):
    """Only watches, so every run on CLIP has it. It skips a task that changed nothing, or that it did not see."""

    charts = {"Overlap with earlier tasks' updates": "subspaces/"}

    def __init__(self) -> None:
        self.before: Tensor | None = None
        self.subspaces: dict[int, Tensor] = {}  # by task

    def on_epoch_begin(self, module: ClipModule) -> None:
        if module.epoch == 0:
            self.before = module.fmm.matrix()

    def on_validation_start(self, trainer: Trainer, module: Any) -> None:
        """By now a task's hooks have run, and all ranks hold the same weights."""
        before, self.before = self.before, None
        if before is None or not (change := (module.fmm.matrix() - before).cpu()).any() or not change.isfinite().all():
            return
        self.subspaces[module.task] = update_subspace(change / change.abs().max(), min(RANK, len(change) // 4 + 1))
        if earlier := [value for value in self._row(module.task) if value is not None]:
            module.show("subspaces/mean_overlap", fmean(earlier))
            module.show("subspaces/overlap", self._draw)

    def _row(self, task: int) -> list[float | None]:
        """Return a task's overlap with each earlier one, in percent."""
        known = {key: each.cpu() for key, each in self.subspaces.items()}
        return [100 * overlap(known[task], known[j]) if {task, j} <= known.keys() else None for j in range(task)]

    def _draw(self, axes: Any) -> None:
        rows = [self._row(task) for task in range(max(self.subspaces) + 1)]
        top = max(value or 1 for row in rows for value in row)
        task_map(rows, top, title="Overlap of updates in percent", xlabel="Earlier task", ylabel="Task")(axes)

    def state_dict(self) -> dict[str, Any]:
        """Not by `saved`, since a model that lacks this state can still learn more."""
        return {"before": self.before, "subspaces": self.subspaces}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.before, self.subspaces = state_dict["before"], state_dict["subspaces"]
