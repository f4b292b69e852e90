"""The Gaussian discriminant analysis (GDA) that ENGINE and BOFA blend into their scores."""

import math
from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cl_lightning.encoders import Encoder
from cl_lightning.heads.clip.class_means import ClassMeans
from cl_lightning.heads.clip.trained import TrainedHead
from cl_lightning.heads.head import Task
from cl_lightning.tasks.samples import Layers
from cl_lightning.utils.errors import InputError


def task_precision(residuals: Tensor) -> Tensor:
    """Λ = d ((N − 1) Σ + tr(Σ) I)⁺, for N images' deviations from their classes' means."""
    scatter, (images, width) = residuals.T.double() @ residuals.double(), residuals.shape
    shrunk = scatter + scatter.trace() / max(images - 1, 1) * torch.eye(width)
    return width * torch.linalg.pinv(shrunk, hermitian=True).float()


def merged_precision(old: Tensor, new: Tensor, old_means: Tensor, new_means: Tensor) -> Tensor:
    """Average two precisions by their classes, as if they were covariances."""
    a, b, shift = len(old_means), len(new_means), old_means.mean(0) - new_means.mean(0)
    return (a * old + b * new) / (a + b) + a * b / (a + b) ** 3 * shift.outer(shift)


class Gda(nn.Module):
    """g_c = uᵀΛm_c − ½ m_cᵀΛm_c − ln C, for a unit row u. A class that is still to come scores zero."""

    precision: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.means = ClassMeans(classes, width)
        self.register_buffer("precision", torch.zeros(width, width))
        self.register_buffer("weight", torch.zeros(classes, width))
        self.register_buffer("bias", torch.zeros(classes))

    def add(self, rows: Tensor, labels: Tensor) -> None:
        old_means, units = self.means()[self.means.counts > 0], F.normalize(rows)
        self.means.add(units, labels)
        means, is_seen = self.means(), self.means.counts > 0
        new = task_precision(units - means[labels])
        self.precision = (
            merged_precision(self.precision, new, old_means, means[labels.unique()]) if len(old_means) else new
        )
        self.weight = means @ self.precision
        self.bias = torch.where(is_seen, -(self.weight * means).sum(1) / 2 - math.log(is_seen.sum()), 0)

    def forward(self, rows: Tensor) -> Tensor:
        return F.linear(F.normalize(rows), self.weight, self.bias)


class GdaHead(TrainedHead):
    """It reads CLIP's features z, and h: the last class token after its norm, of which z is the projection."""

    gain: Tensor
    shift: Tensor
    epsilon: Tensor

    def outputs(self, layers: Sequence[Layers]) -> list[str]:
        if "class" not in layers[0].kinds:
            raise InputError(f"{self.title} reads CLIP's last class token, which these features lack. Pass images.")
        return ["features", f"class_{layers[0].depth}"]

    def check(self, encoder: Encoder, classes: Sequence[str]) -> None:
        encoder.final_layers()

    def build(self, classes: int, width: int) -> None:
        _, inner = self.widths.values()
        self.gda = Gda(classes, inner)
        self.register_buffer("gain", torch.ones(inner))
        self.register_buffer("shift", torch.zeros(inner))
        self.register_buffer("epsilon", torch.ones(1))

    def take_norm(self, task: Task) -> Tensor:
        """Copy CLIP's last norm, so that predicting needs the head alone. Return the projection that follows it."""
        norm, projection = cast(Encoder, task.encoder).final_layers()
        self.gain[:], self.shift[:], self.epsilon[:] = norm.weight, norm.bias, norm.eps
        return projection.detach().contiguous()

    def split(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return z and h."""
        z, token = features.split(list(self.widths.values()), dim=1)
        centred = token - token.mean(1, keepdim=True)
        return z, centred * (centred.square().mean(1, keepdim=True) + self.epsilon).rsqrt() * self.gain + self.shift
