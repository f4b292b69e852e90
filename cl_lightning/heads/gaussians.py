"""A Gaussian for each class, which stands in for its images once they are gone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cl_lightning.heads.moments import merged_mean
from cl_lightning.kernels.matmul import linear

JITTER = 1e-4
ROWS_AT_ONCE = 256  # copies of whole classes would leave holes in the heap that add up to the size of the data


def shrunk(covariance: Tensor) -> Tensor:
    """Add the mean variance to the diagonal, and the mean covariance to every other entry."""
    width, trace = len(covariance), covariance.trace()
    off_diagonal = (covariance.sum() - trace) / max(width * (width - 1), 1)
    return covariance + off_diagonal + (trace / width - off_diagonal) * torch.eye(width, dtype=covariance.dtype)


def fit_gaussian(features: Tensor, shrink: bool = False) -> tuple[Tensor, Tensor]:
    """Return the mean of the rows, and the Cholesky factor of their covariance plus 1e-4·I. One row is enough."""
    parts = features.cpu().split(ROWS_AT_ONCE)
    mean = torch.stack([part.double().sum(0) for part in parts]).sum(0) / len(features)
    covariance = mean.new_zeros(len(mean), len(mean))  # float32 loses the jitter with fewer images than dimensions
    for centred in (part - mean for part in parts):
        covariance.addmm_(centred.T, centred)
    covariance.div_(max(len(features) - 1, 1)).diagonal().add_(JITTER)
    factor = torch.linalg.cholesky(shrunk(covariance) if shrink else covariance)
    return mean.to(features), factor.to(features)


def merge_gaussians(counts: Sequence[int], means: Sequence[Tensor], factors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return what `fit_gaussian` makes of two groups of rows together, from what it made of each."""
    centres, roots = ([x.cpu().double() for x in each] for each in (means, factors))
    mean, between = merged_mean(counts[0], centres[0], counts[1], centres[1])
    scatter = between.T @ between + sum((count - 1) * root @ root.T for count, root in zip(counts, roots, strict=True))
    scatter.diagonal().add_(JITTER)
    return mean.to(means[0]), torch.linalg.cholesky(scatter / (sum(counts) - 1)).to(means[0])


def draw(means: Sequence[Tensor], factors: Sequence[Tensor], labels: Tensor, generator: torch.Generator) -> Tensor:
    """Draw one sample for each of `labels` from its class's Gaussian."""
    noise = torch.randn(len(labels), len(means[0]), generator=generator).to(means[0])
    ranked, order = labels.sort(stable=True)
    present, counts = ranked.unique_consecutive(return_counts=True)
    parts = zip(present.tolist(), noise.split(counts.tolist()), strict=True)
    samples = torch.cat([linear(part, factors[label]).add_(means[label]) for label, part in parts])
    return samples.index_select(0, order.argsort().to(samples.device))
