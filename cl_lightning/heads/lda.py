"""Linear discriminants from moments, and how images that are not among those moments would score on them."""

from collections.abc import Sequence
from itertools import chain, islice
from typing import NamedTuple

import torch
from torch import Tensor

from cl_lightning.heads.moments import Moments
from cl_lightning.heads.settings import Settings

EXACT_ROWS, PROBES = 512, 128


class Discriminants(NamedTuple):
    """Class c's score of x is (x − centre) · weight[:, c]."""

    centre: Tensor
    weight: Tensor
    leverage: float  # the share of a learnt image's residual that the weights have fitted away
    noise: float  # a fresh image's squared Mahalanobis distance from its class's mean


def solve(root: Tensor, x: Tensor) -> Tensor:
    """As `cholesky_solve`, which takes longer to copy the root than to solve."""
    return torch.linalg.solve_triangular(root.T, torch.linalg.solve_triangular(root, x, upper=False), upper=True)


def discriminants(moments: Moments, widths: Sequence[int], shrinkage: float) -> Discriminants:
    """Solve (Σ + λ diag v) w = mean − centre, with λ = `shrinkage` × width / images.

    Σ is the scatter over the number of images. v is each column's variance, levelled within its output.
    """
    means, images = torch.stack(moments.means), sum(moments.counts)
    offsets, matrix = means - means.mean(0), moments.scatter()
    variance = (matrix.diagonal() + offsets.square().sum(0)) / (images - 1)
    level = torch.cat([part.mean().expand(len(part)) for part in variance.split(list(widths))])
    ridge = shrinkage * len(matrix) / images * (variance + (0.1 + 10 / (images - 1)) * level + 1e-12)
    matrix.div_(images).diagonal().add_(ridge)
    root = torch.linalg.cholesky(matrix)
    # The trace of (Σ + ridge)⁻¹ Σ. With few images the leverage is near 1, and an estimate of all of it too rough.
    exact = torch.stack([*islice(chain.from_iterable(moments.factors), EXACT_ROWS)]).float()
    signs = torch.randint(2, (len(root), PROBES), generator=torch.Generator().manual_seed(0)).to(root) * 2 - 1
    probes, solved = signs / ridge.sqrt()[:, None], solve(root, signs * ridge.sqrt()[:, None])
    rest = (solved * (moments.times(probes) - exact.T @ (exact @ probes))).sum() / PROBES  # Hutchinson's estimate
    trace = max(0.0, (torch.linalg.solve_triangular(root, exact.T, upper=False).square().sum() + rest).item() / images)
    leverage = min(trace / max(images - len(means), 1), 0.99)
    return Discriminants(means.mean(0), solve(root, offsets.T), leverage, images * leverage / (1 - leverage))


def reliability(scores: Tensor, counts: Tensor, noise: float, settings: Settings) -> Tensor:
    """Return the share of each class's score of its own mean that is signal. The rest is its images' own noise."""
    prior = settings.noise_ratio
    classes, weights = len(counts), (counts / (counts + prior)) ** 2
    own, spare = scores.diagonal() * classes / (classes - 1), counts.sum() - classes
    own_noise = noise * ((classes - 2) / counts + (1 / counts).mean()) / (classes - 1)  # the centre has some of all
    signal = ((own - own_noise) @ weights / weights.sum()).clamp(min=noise / 100 + 1e-12)
    ratio = (spare * noise / signal + prior) / (spare + 1)
    # Classes of one image have no say in that ratio. The more of them there are, the less it says about them.
    doubt = (counts == 1).float().mean() / counts
    return counts / (counts + ratio + doubt * (prior - ratio))


def noise_dimensions(scores: Tensor, settings: Settings) -> Tensor:
    """Estimate over how many dimensions images vary, from the angles between the classes' means.

    Random directions in d dimensions have a mean squared cosine of 1 / d. Centring explains all angles of three means.
    """
    classes, lengths = len(scores), scores.diagonal().clamp(min=1e-12).sqrt()
    cosines = (scores / lengths / lengths[:, None] + 1 / (classes - 1)).fill_diagonal_(0)
    pairs = max(classes * (classes - 3) / 2, 0)
    squares = cosines.square().sum() / 2 * (pairs > 0)
    return (pairs + settings.prior_pairs) / (squares + settings.prior_pairs / settings.noise_dimensions)


def fresh_means(scores: Tensor, reliable: Tensor) -> Tensor:
    """Turn the scores of the classes' means, a row each, into the mean scores of their fresh images.

    A mean's noise is in its class's discriminant and in the centre, so it flatters that class's own row alone.
    """
    count = len(scores)
    centring, own = torch.eye(count).to(scores) - 1 / count, scores.diagonal() * count / (count - 1)
    return scores - ((1 - reliable) * own).diag() @ centring
