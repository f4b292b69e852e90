"""RanPAC (McDonnell et al., arXiv 2307.02251), without its adaptation of the encoder on the first task."""

from typing import Any

import torch
import torch.nn.functional as F
from jsonargparse.typing import PositiveFloat, PositiveInt
from torch import Tensor

from cl_lightning.heads.head import Head, Task
from cl_lightning.heads.lda import solve
from cl_lightning.heads.moments import add_gram, whole_gram
from cl_lightning.kernels.matmul import linear
from cl_lightning.utils.errors import InputError

RIDGES = 10 ** torch.arange(-8, 9, dtype=torch.float64)
FIT_SHARE = 0.8  # of the images that choose λ. The others are held out.
MOST_IMAGES = 5000  # that choose λ, since its time grows with their cube
LEAST_HELD_OUT = 20  # images, below which a task does not choose λ
DEFAULT_RIDGE = 0.1  # times the mean of ‖φ‖², until a task has chosen λ
ROWS_AT_ONCE = 1024


def held_out_errors(phi: Tensor, targets: Tensor, fitted: int, ridges: Tensor) -> Tensor:
    """Fit ridge regression on the first `fitted` rows with each λ, and return its squared error on the others.

    One eigendecomposition of those rows' kernel matrix serves every λ.
    """
    phi, targets = phi.double(), targets.double()
    kernel = phi @ phi[:fitted].T
    values, vectors = torch.linalg.eigh(kernel[:fitted])
    across, rotated = kernel[fitted:] @ vectors, vectors.T @ targets[:fitted]
    errors = (across @ (rotated / (values.clamp(min=0)[:, None] + ridge)) - targets[fitted:] for ridge in ridges)
    return torch.stack([error.square().sum() for error in errors])


def factorised(gram: Tensor, ridge: float) -> tuple[Tensor, float]:
    """Return the Cholesky factor of G + λI, and λ. That is raised where G's rounding errors would drown it."""
    diagonal = gram.diagonal().clone()
    least = max(ridge, 2 * torch.finfo().eps * diagonal.sum().item())
    for ridge in (least * 4**step for step in range(8)):
        gram.diagonal().copy_(diagonal + ridge)
        root, failure = torch.linalg.cholesky_ex(gram)
        if not failure:
            return root, ridge
    raise InputError("RanPAC's Gram matrix is not finite. Are the features far too large?")


class RanPac(Head):
    """Ridge regression on random features φ = ReLU(R f): (G + λI) W = Q, with G = Σ φφᵀ and Q = Σ φyᵀ over all tasks.

    Args:
        random_features: The length of φ. G takes twice its square in bytes.
        ridge: λ. With null, each task chooses it from 10⁻⁸ to 10⁸ on a held-out fifth of its own training images.
        scale: What the scores are multiplied by. It changes the probabilities, and no prediction.
    """

    title = "RanPAC"
    saved = ("gram", "sums", "images", "chosen", "ridges")
    projection: Tensor
    weight: Tensor

    def __init__(
        self, random_features: PositiveInt = 10_000, ridge: PositiveFloat | None = None, scale: PositiveFloat = 10.0
    ) -> None:
        super().__init__()
        self.random_features, self.ridge, self.scale = int(random_features), ridge, float(scale)
        self.gram: list[Tensor] = []  # G's lower half
        self.sums = torch.zeros(0, self.random_features)  # Qᵀ
        self.images = 0
        self.chosen: float | None = None  # the λ of the last task that could choose one
        self.ridges: list[float] = []  # the λ that was used after each task

    def build(self, classes: int, width: int) -> None:
        self.register_buffer("projection", torch.zeros(self.random_features, width))
        self.register_buffer("weight", torch.zeros(classes, self.random_features))

    def _phi(self, features: Tensor) -> Tensor:
        return linear(features, self.projection).relu()

    def _chosen_ridge(self, task: Task, generator: torch.Generator) -> float | None:
        """λ governs all classes, so a few images, or those of one class, do not choose it. Scenes stay whole."""
        rows = torch.randperm(len(task.labels), generator=generator)[:MOST_IMAGES]
        scenes = task.scenes[rows].unique(return_inverse=True)[1]
        rows = rows[torch.randperm(len(rows), generator=generator)[scenes].argsort(stable=True)]
        fitted, held_out = rows.tensor_split([int(FIT_SHARE * len(rows))])
        held_out = held_out[torch.isin(task.labels[held_out], task.labels[fitted])]
        if len(held_out) < LEAST_HELD_OUT or len(task.labels[held_out].unique()) < 2:
            return None
        rows = torch.cat([fitted, held_out])
        targets = F.one_hot(task.labels[rows].unique(return_inverse=True)[1])
        return RIDGES[held_out_errors(self._phi(task.features[rows]), targets, len(fitted), RIDGES).argmin()].item()

    def fit(self, task: Task) -> None:
        generator = torch.Generator().manual_seed(task.seed + len(self.ridges))
        if not self.ridges:
            self.projection.normal_(generator=generator)
        self.sums = F.pad(self.sums, (0, 0, 0, len(task.classes) - len(self.sums)))
        for features, labels in zip(task.features.split(ROWS_AT_ONCE), task.labels.split(ROWS_AT_ONCE), strict=True):
            add_gram(self.gram, phi := self._phi(features))
            self.sums.index_add_(0, labels, phi)
        self.images += len(task.labels)
        self.chosen = float(self.ridge) if self.ridge else self._chosen_ridge(task, generator) or self.chosen
        gram = whole_gram(self.gram)
        root, ridge = factorised(gram, self.chosen or DEFAULT_RIDGE * gram.trace().item() / self.images or 1.0)
        self.weight[: len(self.sums)] = solve(root, self.sums.T).T
        self.ridges.append(ridge)

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * linear(self._phi(features), self.weight)

    def describe(self) -> dict[str, Any]:
        return {"ridges": list(self.ridges)}
