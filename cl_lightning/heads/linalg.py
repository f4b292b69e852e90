"""Linear algebra for symmetric matrices, on any device."""

from collections.abc import Callable

import torch
from torch import Tensor


def eigen(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """Return ascending eigenvalues and their vectors. They are found in float64, which not every device has."""
    values, vectors = torch.linalg.eigh(symmetric.cpu().double())
    return values.to(symmetric), vectors.to(symmetric)


def whitening(covariance: Tensor, most: int | None = None) -> Tensor:
    """Return the symmetric inverse root, along the `most` main axes and none that rounding alone spans."""
    values, vectors = eigen(covariance)
    factors = torch.where(values > 1e-6 * values[-1].clamp(min=1e-12), values.rsqrt(), 0)
    factors[: -(most or len(values))] = 0
    return vectors * factors @ vectors.T


def main_range(times: Callable[[Tensor], Tensor], like: Tensor, width: int, passes: int) -> Tensor:
    """Return orthonormal columns near the leading eigenvectors of a matrix, by subspace iteration.

    `times` multiplies by the matrix, whose size is the length of `like`.
    """
    columns = torch.randn(len(like), width, generator=torch.Generator().manual_seed(0)).to(like)
    for _ in range(passes):
        columns = torch.linalg.qr(times(columns).cpu()).Q.to(like)  # which not every device can
    return columns
