"""Samples the scores that fresh images of each class would get, from the classes' moments alone."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_lightning.heads.lda import fresh_means, noise_dimensions, reliability
from cl_lightning.heads.linalg import eigen
from cl_lightning.heads.projection import Projection
from cl_lightning.heads.settings import Settings
from cl_lightning.kernels.matmul import linear

MOST_SAMPLES = 400  # of a class, in one draw


def _root(covariance: Tensor) -> Tensor:
    values, vectors = eigen(covariance)
    return vectors * values.clamp(min=0).sqrt() @ vectors.T


def _drifts(seen: Projection, centres: Tensor, pooled: Tensor, settings: Settings) -> Tensor:
    """Return (classes, drifts, scores): the ways to its similar classes and to the centre, along which a class varies.

    A covariance that is borrowed from larger classes lacks the ways in which this class differs from them.
    """
    counts, scores = seen.counts, seen.scores
    cosines = (scores / scores.diagonal().clamp(min=1e-12).sqrt()).fill_diagonal_(-torch.inf)
    similar = cosines.topk(min(settings.similar_classes, len(counts) - 1)).indices
    shares = pooled.sqrt()[:, None] + (pooled[:, None] - pooled[similar]).clamp(min=0) / counts.sqrt()[:, None]
    borrowed = (pooled - pooled @ counts / counts.sum()).clamp(min=0).sqrt()
    to_similar = shares[..., None] * (centres[:, None] - centres[similar])
    to_centre = borrowed[:, None] * (centres - centres.mean(0))
    return settings.drift * torch.cat([to_similar, to_centre[:, None]], dim=1)


class Scores(NamedTuple):
    """Each has the shape (samples, classes, scores)."""

    visual: Tensor  # the discriminants, then the principal axes
    text: Tensor


class Simulation:
    """A Gaussian for each class, of the discriminants, the principal axes and the zero-shot logits together.

    A class's covariance is its own leading part, what those parts leave of the common one, and some of all of that.

    Attributes:
        reliable: See `reliability`.
        means: Those of the discriminants, a row a class.
        covariance: That of the discriminants and the principal axes about their means, over all classes.
    """

    def __init__(self, seen: Projection, settings: Settings, seed: int) -> None:
        self.seen, self._generator = seen, torch.Generator().manual_seed(seed)
        counts, scores, axes = seen.counts, seen.scores, seen.visual_axes
        classes, spare = len(counts), (counts - 1).sum()
        self._samples = min(settings.samples // classes, MOST_SAMPLES)
        self.reliable = reliability(scores, counts, seen.noise, settings)
        self.means = fresh_means(scores, self.reliable)

        noise = ((1 - self.reliable) * scores.diagonal() * counts).sum() / (classes - 1)
        prior = axes.T @ scores @ axes * noise / noise_dimensions(scores, settings)
        prior = F.pad(prior, (0, len(seen.common) - len(prior)) * 2)
        lift = torch.block_diag(axes, torch.eye(seen.widths[1]).to(axes))
        covariance = (seen.common + classes * prior) / (spare + classes)
        self.covariance = lift @ covariance[: lift.shape[1], : lift.shape[1]] @ lift.T

        pooled = settings.pooled_images / (counts - 1 + settings.pooled_images)
        self._leading = seen.leading * (pooled / settings.pooled_images).sqrt()[:, None, None]
        left = seen.common - (rows := seen.leading.flatten(0, 1)).T @ rows
        prior = prior / (spare + 1)
        self._shared = []  # noise that any class may take, and each class's factor on it
        for share, scatter in ((1 - pooled, left), (pooled, seen.common)):
            root = _root(scatter / spare.clamp(min=1) + prior)
            self._shared.append((linear(self._normal(self._samples * classes, len(root)), root), share.sqrt()[:, None]))
        self._drifts = _drifts(seen, torch.cat([self.means, seen.logits], dim=1), pooled, settings)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.means)

    def _deviations(self) -> Tensor:
        """Each draw deals the shared noise out to other classes, which is as good as new and far cheaper."""
        classes, rank, _ = self._leading.shape
        noise = (self._normal(classes, self._samples, rank) @ self._leading).transpose(0, 1).contiguous()
        for shared, factors in self._shared:
            noise.addcmul_(shared[torch.randperm(len(shared), generator=self._generator)].view_as(noise), factors)
        return noise

    def _drift(self) -> Tensor:
        """A sample drifts towards the centre, and towards one of the similar classes."""
        classes, ways, _ = self._drifts.shape
        amounts = self._normal(classes, self._samples, ways)
        amounts[..., :-1] *= F.one_hot(torch.arange(self._samples) % (ways - 1)).to(amounts)
        return (amounts @ self._drifts).transpose(0, 1)

    def draw(self) -> Scores:
        seen = self.seen
        visual, principal, text = self._deviations().split(seen.widths, dim=2)
        visual_drift, text_drift = self._drift().chunk(2, dim=2)
        # A mean is uncertain too. But nothing was fitted to the logits, whose mean holds the rest of their noise.
        wider, narrower = ((1 + sign / seen.counts[:, None]).sqrt() for sign in (1, -1))
        visual = linear(wider * visual, seen.visual_axes) + visual_drift + self.means
        text = narrower * (text @ seen.text_axes.T + text_drift) + seen.logits
        return Scores(torch.cat([visual, wider * principal], dim=2), text)
