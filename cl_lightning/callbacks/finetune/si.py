"""Synaptic Intelligence (Zenke et al., 2017)."""

from typing import Any

import torch
from jsonargparse.typing import NonNegativeFloat, PositiveFloat
from lightning import Trainer
from torch import Tensor

from cl_lightning.callbacks.finetune.quadratic_penalty import QuadraticPenalty, flat, flat_weights, trained
from cl_lightning.finetune import FineTuneModule


def path_importance(work: Tensor, displacement: Tensor, damping: float) -> Tensor:
    """Return a task's term of Eq. 5. A parameter that raised the loss gets none, or its penalty would be negative."""
    return work.clamp(min=0) / (displacement.square() + damping)


class Si(QuadraticPenalty):
    """Eqs. 3 to 5: a parameter matters by how much its own steps lowered a task's loss, over how far it moved.

    Args:
        weight: c.
        damping: ξ.
    """

    title = "SI"
    saved = (*QuadraticPenalty.saved, "work")

    def __init__(self, weight: NonNegativeFloat = 0.1, damping: PositiveFloat = 1e-3) -> None:
        super().__init__(weight)
        self.damping, self.work = float(damping), torch.zeros(())
        self._before: tuple[Tensor, Tensor] | None = None

    @torch.no_grad()
    def on_task_start(self, module: FineTuneModule) -> None:
        self.anchor = flat_weights(module)
        self.work = torch.zeros_like(self.anchor)

    @torch.no_grad()
    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        place = flat_weights(module)
        whole = flat(torch.zeros_like(each) if each.grad is None else each.grad for each in trained(module).values())
        own = 2 * self.weight * self.importance * (place - self.anchor)  # the penalty's part is not the task's
        self._before = place, (whole - own).nan_to_num(0, 0, 0)  # float16 skips a step whose gradient overflows

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, module: Any, *args: Any) -> None:
        if self._before:
            (place, gradient), self._before = self._before, None
            self.work -= gradient * (flat_weights(module) - place)

    def on_task_end(self, module: FineTuneModule) -> None:
        displacement = flat_weights(module) - self.anchor
        self.importance = self.importance + path_importance(self.work, displacement, self.damping)
