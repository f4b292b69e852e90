"""Samples the scores that fresh images of each class would get, from the classes' moments alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from cl_lightning.heads.lda import PRIOR_DIMENSIONS, PRIOR_IMAGES, Discriminants, fresh_means, reliability
from cl_lightning.heads.moments import Moments

POOLED_IMAGES = 40  # that the classes' common covariance counts as, in each class's own
DRIFT = 0.28  # an image's spread along the way to a similar class, as a share of that way, until its class can tell
SIMILAR_CLASSES = 2
MOST_AXES = 512  # along which samples vary. With one for every class, time would grow with the square of the classes.


def _root(covariance: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(covariance.double())
    return (vectors * values.clamp(min=0).sqrt() @ vectors.T).float()


def _main_axes(gram: Tensor) -> Tensor:
    """Return orthonormal columns that span the scores' space, or the part of it in which they vary most."""
    return torch.eye(len(gram)) if len(gram) <= MOST_AXES else torch.linalg.eigh(gram).eigenvectors[:, -MOST_AXES:]


class SimulatedScores(NamedTuple):
    """Scores of the shape (classes, samples, classes), and what they were drawn from."""

    visual: Tensor
    text: Tensor
    means: Tensor  # of the visual scores, a row a class
    covariance: Tensor  # of the visual scores about those, over all classes
    reliable: Tensor  # see `reliability`


def simulate(
    moments: Moments, found: Discriminants, text: Tensor, samples: int, generator: torch.Generator
) -> SimulatedScores:
    """Draw from a Gaussian a class, for the discriminants and for the columns of `text` together.

    Learnt images score better than fresh ones, since they shaped the discriminants. So each class's own score is
    lowered by its mean's noise, and residuals are widened by their leverage, as in generalised cross-validation.
    """
    counts, means = torch.tensor(moments.counts).float(), torch.stack(moments.means)
    classes, spare = len(counts), (counts - 1).sum()
    scores = (means - found.centre) @ found.weight
    reliable = reliability(scores, counts, found.noise)
    centres = torch.cat([fresh_means(scores, reliable), (means - found.centre) @ text], dim=1)

    def normal(width: int) -> Tensor:
        return torch.randn(classes, samples, width, generator=generator)

    visual_axes, text_axes = _main_axes(scores), _main_axes(text.T @ text)
    width = visual_axes.shape[1]
    # A class's covariance is its own leading part, what those parts leave of the common one, and some of all of that.
    both = torch.cat([found.weight / (1 - found.leverage) @ visual_axes, text @ text_axes], dim=1)
    common, leading = both.T @ moments.times(both), [factor.float() @ both for factor in moments.factors]
    all_leading = torch.cat(leading)
    left = common - all_leading.T @ all_leading
    pooled = (POOLED_IMAGES / (counts - 1 + POOLED_IMAGES))[:, None, None]
    noise = torch.stack([torch.randn(samples, len(part), generator=generator) @ part for part in leading])
    del leading, all_leading
    noise *= (pooled / POOLED_IMAGES).sqrt()
    for share, scatter in ((1 - pooled, left), (pooled, common)):
        noise += share.sqrt() * normal(2 * width) @ _root(scatter / spare.clamp(min=1))
    visual, textual = noise.split(width, dim=2)
    prior = scores * ((1 - reliable) * scores.diagonal() * counts).sum() / (classes - 1) / PRIOR_DIMENSIONS
    prior = visual_axes.T @ prior @ visual_axes
    visual += normal(width) @ _root(prior * PRIOR_IMAGES / (spare + PRIOR_IMAGES))
    visual *= (1 + 1 / counts).sqrt()[:, None, None]  # the mean is uncertain too
    noise = torch.cat([visual @ visual_axes.T, textual @ text_axes.T], dim=2)
    visual, textual = noise.split(classes, dim=2)

    lengths = scores.diagonal().clamp(min=1e-12).sqrt()
    similar = (scores / lengths).fill_diagonal_(-torch.inf).topk(min(SIMILAR_CLASSES, classes - 1)).indices
    similar = similar[:, torch.arange(samples) % similar.shape[1]]
    # A covariance that is borrowed from larger classes lacks the ways in which this class differs from them.
    towards_larger = (pooled - pooled[similar, 0]).clamp(min=0) / counts.sqrt()[:, None, None]
    noise += (centres[:, None] - centres[similar]).mul_(DRIFT * (pooled.sqrt() + towards_larger) * normal(1))
    borrowed = (pooled - pooled.flatten() @ counts / counts.sum()).clamp(min=0)
    noise.addcmul_((centres - centres.mean(0))[:, None], DRIFT * borrowed.sqrt() * normal(1))
    textual *= (1 - 1 / counts).sqrt()[:, None, None]  # nothing was fitted, and the mean holds the rest of the noise
    noise += centres[:, None]
    covariance = visual_axes @ ((common[:width, :width] + classes * prior) / (spare + classes)) @ visual_axes.T
    return SimulatedScores(visual, textual + found.centre @ text, centres[:, :classes], covariance, reliable)
