"""Reduces the classes' moments to those of the few scores on which the deep head's regression runs."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cl_lightning.heads.lda import Discriminants
from cl_lightning.heads.linalg import eigen, main_range, whitening
from cl_lightning.heads.moments import Moments
from cl_lightning.heads.settings import Settings
from cl_lightning.kernels.matmul import linear

IMAGES_PER_AXIS = 20


class Projection(NamedTuple):
    """The moments of three kinds of scores: the discriminants, the principal axes and the zero-shot logits.

    Deviations from a class's mean are given along `visual_axes`, then the principal axes, then along `text_axes`.
    """

    weight: Tensor  # (width, scores): the discriminants, then the principal axes
    prompts: Tensor  # (width, classes): the weights of the zero-shot logits
    centre: Tensor  # from which `weight` reads an image
    counts: Tensor
    scores: Tensor  # the discriminants of the classes' means, a row each
    logits: Tensor  # their zero-shot logits
    visual_axes: Tensor
    text_axes: Tensor
    common: Tensor  # the scatter of all classes
    leading: Tensor  # (classes, rank, axes): the rows whose scatter is the leading part of each class's own
    noise: float  # see `Discriminants`

    @property
    def widths(self) -> list[int]:
        """Of the three kinds of axes."""
        visual, text = self.visual_axes.shape[1], self.text_axes.shape[1]
        return [visual, len(self.common) - visual - text, text]


def _main_axes(gram: Tensor, most: int) -> Tensor:
    """Return orthonormal columns that span the scores' space, or the part of it in which they vary most."""
    return torch.eye(len(gram)).to(gram) if len(gram) <= most else eigen(gram)[1][:, -most:]


def _principal_axes(moments: Moments, found: Discriminants, offsets: Tensor, scores: Tensor, most: int) -> Tensor:
    """Return directions in which images vary most, less the discriminants that give all classes one mean along them.

    They tell no class apart. They help where a class's errors on the discriminants go along with them in its own way.
    """
    spare = sum(moments.counts) - len(offsets)
    if (count := min(most, spare // IMAGES_PER_AXIS, len(found.centre) - len(offsets))) <= 0:
        return found.weight[:, :0]
    axes, root = main_range(moments.times, found.centre, count, passes=2), whitening(scores)
    return axes - found.weight @ (root @ (root @ (offsets @ axes)))


def project(moments: Moments, found: Discriminants, text: Tensor, settings: Settings) -> Projection:
    """`text` has the zero-shot weights, a row a class, for the first columns.

    Learnt images score better than fresh ones, since they shaped the discriminants. So their deviations are widened by
    their leverage, as in generalised cross-validation.
    """
    means = torch.stack(moments.means)
    prompts, offsets = F.pad(text - text.mean(0), (0, means.shape[1] - text.shape[1])).T, means - found.centre
    scores = offsets @ found.weight
    principal = _principal_axes(moments, found, offsets, scores, settings.principal_axes)
    visual_axes = _main_axes(scores, settings.most_axes)
    text_axes = _main_axes(prompts.T @ prompts, settings.most_axes) if prompts.any() else scores[:, :0]
    visual = found.weight @ visual_axes / (1 - found.leverage)
    # What the principal axes share with the discriminants over all classes is what the shrinkage has chosen to ignore.
    spread = moments.times(visual)
    root = whitening(visual.T @ spread)
    others = torch.cat([principal - visual @ (root @ (root @ (spread.T @ principal))), prompts @ text_axes], dim=1)
    basis = torch.cat([visual, others], dim=1)
    leading = pad_sequence([linear(factor.float(), basis.T) for factor in moments.factors], batch_first=True)
    leading *= leading.sum(2, keepdim=True).sign()  # or the samples would depend on the eigenvectors' arbitrary signs
    return Projection(
        weight=torch.cat([found.weight, principal], dim=1),
        prompts=prompts,
        centre=found.centre,
        counts=torch.tensor(moments.counts).to(means),
        scores=scores,
        logits=means @ prompts,
        visual_axes=visual_axes,
        text_axes=text_axes,
        common=basis.T @ torch.cat([spread, moments.times(others)], dim=1),
        leading=leading,
        noise=found.noise,
    )
