"""A Gaussian for each class, which stands in for its images once they are gone."""

from collections.abc import Sequence

import torch
from torch import Tensor

JITTER = 1e-4


def shrunk(covariance: Tensor) -> Tensor:
    """Add the mean variance to the diagonal, and the mean covariance to every other entry."""
    width, trace = len(covariance), covariance.trace()
    off_diagonal = (covariance.sum() - trace) / max(width * (width - 1), 1)
    return covariance + off_diagonal + (trace / width - off_diagonal) * torch.eye(width, dtype=covariance.dtype)


def fit_gaussian(features: Tensor, shrink: bool = False) -> tuple[Tensor, Tensor]:
    """Return the mean of the rows, and the Cholesky factor of their covariance plus 1e-4·I. One row is enough."""
    rows = features.cpu().double()  # float32 loses the jitter where there are fewer images than dimensions
    centred = rows - rows.mean(0)
    covariance = centred.T @ centred / max(len(rows) - 1, 1)
    covariance.diagonal().add_(JITTER)
    factor = torch.linalg.cholesky(shrunk(covariance) if shrink else covariance)
    return rows.mean(0).to(features), factor.to(features)


def merge_gaussians(counts: Sequence[int], means: Sequence[Tensor], factors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return what `fit_gaussian` makes of several groups of rows together, from what it made of each."""
    sizes, centres = torch.tensor(counts).double()[:, None], torch.stack([*means]).cpu().double()
    mean, roots = (sizes * centres).sum(0) / sizes.sum(), torch.stack([*factors]).cpu().double()
    scatter = ((sizes[..., None] - 1) * roots @ roots.mT).sum(0) + (sizes * (centres - mean)).T @ (centres - mean)
    scatter.diagonal().add_(JITTER * (len(counts) - 1))
    return mean.to(means[0]), torch.linalg.cholesky(scatter / (sizes.sum() - 1)).to(means[0])


def draw(means: Sequence[Tensor], factors: Sequence[Tensor], labels: Tensor, generator: torch.Generator) -> Tensor:
    """Draw one sample for each of `labels` from its class's Gaussian."""
    noise = torch.randn(len(labels), len(means[0]), generator=generator).to(means[0])
    ranked, order = labels.sort(stable=True)
    present, counts = ranked.unique_consecutive(return_counts=True)
    parts = zip(present.tolist(), noise.split(counts.tolist()), strict=True)
    return torch.cat([torch.addmm(means[label], part, factors[label].T) for label, part in parts])[order.argsort()]
