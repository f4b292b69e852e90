"""HDSD's hierarchical loss (Eq. 11)."""

import torch
from jsonargparse.typing import NonNegativeFloat
from torch import Tensor

from cl_lightning.clip import ClipModule
from cl_lightning.tasks import Mechanism, Step


def centre_loss(features: Tensor, labels: Tensor, centres: Tensor, counts: Tensor, xi: float) -> Tensor:
    """Return ξ/2 · ‖f(x) − c_y‖² / C_y for each row. Eq. 11 is their mean."""
    return (features - centres[labels]).square().sum(1) * (xi / 2 / counts[labels])


class CentreLoss(Mechanism[ClipModule]):
    """Pulls the current task's modulated features towards their class's centroid.

    C_y is the class's number of training images. The FMM is linear, so the centroid is the FMM of the class's mean
    feature, which is taken anew before each epoch.

    Args:
        weight: λ₂, the term's weight in the objective (Eq. 12).
        xi: ξ, its own factor.
    """

    title = "centre loss"
    saved = ("means",)
    means = torch.empty(0)

    def __init__(self, weight: NonNegativeFloat = 0.1, xi: NonNegativeFloat = 0.2) -> None:
        self.weight, self.xi = float(weight), float(xi)

    def on_task_start(self, module: ClipModule) -> None:
        self.means = torch.stack([features.mean(0) for features in module.data.class_inputs()]).to(module.device)

    @torch.no_grad()
    def on_epoch_begin(self, module: ClipModule) -> None:
        self._centres, self._counts = module.fmm(self.means), module.data.class_counts().to(module.device)
        self._labels = torch.tensor(module.task_labels, device=module.device)

    def loss(self, module: ClipModule, step: Step) -> dict[str, Tensor]:
        labels = torch.searchsorted(self._labels, step.batch.labels.contiguous())
        per_row = centre_loss(step.features, labels, self._centres, self._counts, self.weight * self.xi)
        return {"centre": step.batch.mean(per_row)}
