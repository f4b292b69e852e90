"""Fits the deep head: a logistic regression on simulated scores, folded into one linear layer."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_lightning.heads.lda import PRIOR_NOISE_RATIO, Discriminants
from cl_lightning.heads.moments import Moments
from cl_lightning.heads.simulation import MOST_AXES, SimulatedScores, simulate
from cl_lightning.kernels.matmul import linear

SAMPLES = 40_000
MOST_CLASSES = 2_000  # which leaves each class 20 samples
STEPS, GAIN_STEPS = 30, 10
GAINS_IMAGES = 30  # a class, at which the gains count half
RESIDUAL_CLASSES = 100  # beyond which the residual has too few samples for its weights, and the gains count for more
DECAY, FEW_DECAY = 3e-3, 0.6  # of the residual's weights: always, and over the images a class
SHARPENING = 1.15  # the decay that is best for accuracy leaves those weights too modest by this much
MARGIN = 20  # the logit of a class's mean by the plain discriminant, before its gain
GAIN_DECAY = 0.03
TEXT_IMAGES = 4  # that the trust in the prompts counts as
TRUSTED_LEAD = 3  # in logits, of a class's own prompt over the others
LONE_NOISE = PRIOR_NOISE_RATIO / (1 + PRIOR_NOISE_RATIO)  # the noise's share where each class has one image
LONE_DISCOUNT = 0.8


def _minimise(loss: Callable[[], Tensor], parameters: list[Tensor], steps: int) -> None:
    optimizer = torch.optim.LBFGS(
        [each.requires_grad_() for each in parameters], max_iter=steps, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        (value := loss()).backward()
        return value

    optimizer.step(closure)
    for each in parameters:
        each.requires_grad_(False)


def _gains(samples: SimulatedScores, labels: Tensor, leads: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return each class's factors on its plain discriminant and on its zero-shot logit. Two gains are all it learns.

    `leads` say how far each class's own prompt is ahead of the others, on its mean image.
    """
    own, unreliable = samples.means.diagonal(), (1 - samples.reliable) / LONE_NOISE
    typical = own.maximum(samples.covariance.diagonal().sqrt())  # where classes are alike, the noise sets the scale
    plain_scale = samples.reliable * MARGIN / (samples.reliable * typical).mean().clamp(min=1e-12)
    text_scale = unreliable.sqrt()  # a class leans on its name by how noisy its mean is
    plain, named = plain_scale * (samples.visual.flatten(0, 1) - own / 2), text_scale * samples.text.flatten(0, 1)
    trust = ((leads.mean() - leads.std() / len(leads) ** 0.5) / TRUSTED_LEAD).clamp(0, 1)
    gains = torch.tensor([0.3, 0.5])

    def loss() -> Tensor:
        priors = GAIN_DECAY * gains[0] ** 2 + TEXT_IMAGES / images * (gains[1] - trust) ** 2 / 2
        return F.cross_entropy(gains[0] * plain + gains[1] * named, labels) + priors

    _minimise(loss, [gains], GAIN_STEPS)
    # With one image a class, nothing shows that the discriminants and the prompts err on the same images.
    discount = LONE_DISCOUNT * trust * unreliable.mean().clamp(max=1) ** 3
    return gains[0] * (1 - discount) * plain_scale, gains[1] * text_scale


def _residual(samples: SimulatedScores, labels: Tensor, offsets: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of a logistic regression on the whitened discriminants, on top of `offsets`."""
    values, vectors = torch.linalg.eigh(samples.covariance.double())
    spanned = values > 1e-6 * values[-1].clamp(min=1e-12)
    spanned[:-MOST_AXES] = False  # which rounding alone spans
    whitening = (vectors[:, spanned] / values[spanned].sqrt()).float()
    white = samples.visual.flatten(0, 1) @ whitening
    weight, bias = torch.zeros(len(values), white.shape[1]), torch.zeros(len(values))
    step = (1 + 10 * decay[:, None]).rsqrt()  # in units of which all rows are about as well conditioned

    def loss() -> Tensor:
        penalty = ((step * weight).square().sum(1) @ decay + 0.1 * decay.min() * bias @ bias) / 2
        return F.cross_entropy(linear(white, step * weight) + bias + offsets, labels) + penalty

    _minimise(loss, [weight, bias], STEPS)
    return SHARPENING * whitening @ (step * weight).T, SHARPENING * bias


def fit_layer(moments: Moments, found: Discriminants, text: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """Return the head's weight and bias. `text` has the zero-shot weights, a row a class, for the first columns.

    It is two gains, which suit few images and fade with more, plus a residual regression, which does the reverse.
    """
    counts, means = torch.tensor(moments.counts).float(), torch.stack(moments.means)
    classes = len(counts)
    prompts = F.pad(text - text.mean(0), (0, means.shape[1] - text.shape[1])).T
    each = min(SAMPLES // classes, 1000)
    samples = simulate(moments, found, prompts, each, torch.Generator().manual_seed(seed))
    labels, own = torch.arange(classes).repeat_interleave(each), samples.means.diagonal()
    leads = ((means - found.centre) * prompts.T).sum(1) * classes / (classes - 1)
    plain, named = _gains(samples, labels, leads, counts.sum())
    gains_images = GAINS_IMAGES * max(1, classes / RESIDUAL_CLASSES) ** 2
    # One share for all, which the smallest class decides: its logits must be on the scale of the others'.
    share = gains_images / (gains_images + counts.min() - 1)
    plain, named = share * plain, share * named
    offsets = (plain * (samples.visual - own / 2) + named * samples.text).flatten(0, 1)
    residual, bias = _residual(samples, labels, offsets, DECAY + FEW_DECAY * share / (counts - 0.99))
    weight = found.weight @ (residual + plain.diag())
    return (weight + named * prompts).T.contiguous(), bias - found.centre @ weight - plain * own / 2
