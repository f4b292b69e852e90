"""Fits the deep head: a logistic regression on simulated scores, folded into one linear layer."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_lightning.heads.linalg import whitening
from cl_lightning.heads.projection import Projection
from cl_lightning.heads.settings import Settings
from cl_lightning.heads.simulation import Scores, Simulation
from cl_lightning.kernels.matmul import linear

MOST_CLASSES = 2_000  # which leaves each class 20 samples a round
GAIN_STEPS = 10
MARGIN = 20  # in logits. It is only the unit of the first gain, which keeps both gains near 1.


class Regression(NamedTuple):
    """logits = (the discriminants, then the principal axes) @ `weight` + `named` × the zero-shot logits + `bias`."""

    weight: Tensor
    named: Tensor
    bias: Tensor


def _cross_entropy(logits: Tensor) -> Tensor:
    """Of logits in the shape (samples, the true class, the scored class)."""
    return -logits.log_softmax(2).diagonal(dim1=1, dim2=2).mean()


def _gains(simulation: Simulation, samples: Scores, settings: Settings) -> tuple[Tensor, Tensor]:
    """Return each class's factors on its plain discriminant and on its zero-shot logit. Two gains are all it learns."""
    own, reliable, logits = simulation.means.diagonal(), simulation.reliable, simulation.seen.logits
    classes, images = len(own), simulation.seen.counts.sum()
    unreliable = (1 - reliable) * (1 + 1 / settings.noise_ratio)  # which is 1 where each class has one image
    typical = own.maximum(simulation.covariance.diagonal()[:classes].sqrt())  # for alike classes, that is their noise
    plain_scale = reliable * MARGIN / (reliable * typical).mean().clamp(min=1e-12)
    text_scale = unreliable.sqrt()  # a class leans on its name by how noisy its mean is
    plain, named = plain_scale * (samples.visual[..., :classes] - own / 2), text_scale * samples.text
    leads = (logits.diagonal() - logits.mean(0)) * classes / (classes - 1)  # of each class's own prompt, on its mean
    trust = ((leads.mean() - leads.std() / classes**0.5) / settings.trusted_lead).clamp(0, 1)
    gains = torch.tensor([0.3, 0.5]).to(own).requires_grad_()
    optimizer = torch.optim.LBFGS([gains], max_iter=GAIN_STEPS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        prior = settings.text_images / images * (gains[1] - trust) ** 2 / 2
        (value := _cross_entropy(gains[0] * plain + gains[1] * named) + prior).backward()
        return value

    optimizer.step(loss)
    # With one image a class, nothing shows that the discriminants and the prompts err on the same images.
    discount = settings.lone_discount * trust * unreliable.mean().clamp(max=1) ** 3
    return gains[0].detach() * (1 - discount) * plain_scale, gains[1].detach() * text_scale


def _residual(simulation: Simulation, start: Regression, decay: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """Return the weight and bias that a logistic regression adds to `start`, by Adam on ever new samples."""
    classes, total = len(decay), settings.rounds * settings.steps
    covariance = simulation.covariance
    white = torch.block_diag(
        whitening(covariance[:classes, :classes], settings.most_axes),
        *([whitening(covariance[classes:, classes:])] if len(covariance) > classes else []),
    )
    weight, bias = torch.zeros_like(start.weight), torch.zeros_like(start.bias)
    step = (1 + 10 * decay).rsqrt()  # in units of which all classes' weights are about as well conditioned
    optimizer = torch.optim.Adam([weight, bias], settings.rate, betas=(0.8, 0.95))
    targets = torch.eye(classes).to(weight)
    for index in range(total):
        if not index % settings.steps:
            parts = [each.tensor_split(settings.steps) for each in simulation.draw()]
        visual, text = (each[index % settings.steps] for each in parts)
        logits = linear(visual, (start.weight + white @ (step * weight)).T).addcmul_(text, start.named)
        errors = logits.add_(start.bias + bias).softmax(2).sub_(targets).flatten(0, 1)
        weight.grad = step * (white @ linear(visual.flatten(0, 1).T, errors.T) / len(errors) + decay * step * weight)
        bias.grad = errors.mean(0) + 0.1 * decay.min() * bias
        optimizer.param_groups[0]["lr"] = settings.rate * (1 - index / total)
        optimizer.step()
    return white @ (step * weight), bias


def _inverse_temperature(fitted: Regression, samples: Scores) -> Tensor:
    """Return the factor on the logits that calibrates them on the samples, by Newton's method."""
    logits = linear(samples.visual, fitted.weight.T).addcmul_(samples.text, fitted.named).add_(fitted.bias)
    own, factor = logits.diagonal(dim1=1, dim2=2).mean(), logits.new_ones(())
    for _ in range(3):
        chances = (factor * logits).softmax(2)
        mean = (chances * logits).sum(2)
        curvature = (chances * (logits - mean[..., None]).square()).sum(2).mean()
        factor = (factor + (own - mean.mean()) / (curvature + 1e-3)).clamp(0.5, 2)
    return factor


def _regress(seen: Projection, settings: Settings, seed: int) -> Regression:
    """It is two gains, which suit few images and fade with more, plus a residual regression, which does the reverse."""
    simulation, counts = Simulation(seen, settings, seed), seen.counts
    plain, named = _gains(simulation, simulation.draw(), settings)
    # One share for all, which the smallest class decides: its logits must be on the scale of the others'.
    fading = settings.gains_images / (settings.gains_images + counts.min() - 1)
    share = fading.clamp(min=1 - (settings.most_axes / len(counts)) ** 2)  # beyond those, the residual cannot take over
    weight = F.pad((share * plain).diag(), (0, 0, 0, len(simulation.covariance) - len(counts)))
    start = Regression(weight, share * named, -share * plain * simulation.means.diagonal() / 2)
    weight, bias = _residual(simulation, start, settings.decay + settings.few_decay * share / (counts - 0.99), settings)
    fitted = Regression(start.weight + weight, start.named, start.bias + bias)
    # The decay that is best for accuracy leaves the residual too modest, though less so on real images than on samples.
    sharper = _inverse_temperature(fitted, simulation.draw()) ** (settings.sharpening * (1 - share))
    sharper *= 1 - settings.softening * (share - fading)
    return Regression(*(sharper * each for each in fitted))


def fit_layer(seen: Projection, settings: Settings, seed: int) -> tuple[Tensor, Tensor]:
    """Return the head's weight and bias."""
    fitted = _regress(seen, settings, seed)
    weight = seen.weight @ fitted.weight
    return (weight + fitted.named * seen.prompts).T.contiguous(), fitted.bias - seen.centre @ weight
