"""Fits the deep head: a logistic regression on simulated scores, folded into one linear layer."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_lightning.clip.discriminants import PRIOR_NOISE_RATIO, Discriminants
from cl_lightning.clip.moments import Moments
from cl_lightning.clip.simulation import simulate

DRAWS, LEAST_DRAWS = 40_000, 30  # in all, and of a class
STEPS = 30
DECAY = 1.2  # of the free weights, over the images a class
MARGIN = 20  # the logit of a class's mean by the plain discriminant, before its gain
GAIN_DECAY = 0.03
TEXT_IMAGES = 10  # that the trust in the prompts counts as
TRUSTED_LEAD = 3  # in logits, of a class's own prompt over the others
LONE_NOISE = PRIOR_NOISE_RATIO / (1 + PRIOR_NOISE_RATIO)  # the noise's share where each class has one image
LONE_DISCOUNT = 0.8


def _minimise(loss: Callable[[], Tensor], parameters: list[Tensor]) -> None:
    optimizer = torch.optim.LBFGS(parameters, max_iter=STEPS, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        (value := loss()).backward()
        return value

    optimizer.step(closure)


def fit_layer(moments: Moments, found: Discriminants, text: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """Return the head's weight and bias. `text` has the zero-shot weights, a row a class, for the first columns.

    A logit is the sum of the plain discriminant and the zero-shot logit, each with a learnt gain, and a free linear
    map of all discriminants. With few images the weight decay leaves only the first two.
    """
    counts, means = torch.tensor(moments.counts).float(), torch.stack(moments.means)
    classes = len(counts)
    prompts = F.pad(text - text.mean(0), (0, means.shape[1] - text.shape[1])).T
    generator = torch.Generator().manual_seed(seed)
    draws = simulate(moments, found, prompts, max(LEAST_DRAWS, min(DRAWS // classes, 1000)), generator)
    visual, labels = draws.visual.flatten(0, 1), torch.arange(classes).repeat_interleave(draws.visual.shape[1])

    values, vectors = torch.linalg.eigh(draws.covariance.double())
    spanned = values > 1e-6 * values[-1].clamp(min=1e-12)
    whitening = (vectors[:, spanned] / values[spanned].sqrt()).float()
    own = draws.means.diagonal()
    typical = own.maximum(draws.covariance.diagonal().sqrt())  # where classes are alike, the noise sets the scale
    plain_scale = draws.reliable * MARGIN / (draws.reliable * typical).mean().clamp(min=1e-12)
    text_scale = ((1 - draws.reliable) / LONE_NOISE).sqrt()  # a class leans on its name by how noisy its mean is
    white, plain, named = visual @ whitening, plain_scale * (visual - own / 2), text_scale * draws.text.flatten(0, 1)
    leads = ((means - found.centre) * prompts.T).sum(1) * classes / (classes - 1)
    trust = ((leads.mean() - leads.std() / classes**0.5) / TRUSTED_LEAD).clamp(0, 1)

    decay = DECAY / (counts.mean() - 0.99)
    step = (1 + 10 * decay).rsqrt()  # in units of which the free weights are as well conditioned as the gains
    parameters = [torch.zeros(classes, white.shape[1]), torch.zeros(classes), torch.tensor([0.3, 0.5])]
    free, bias, gains = (each.requires_grad_() for each in parameters)

    def loss() -> Tensor:
        logits = F.linear(white, step * free, step * bias) + gains[0] * plain + gains[1] * named
        priors = GAIN_DECAY * gains[0] ** 2 + TEXT_IMAGES / counts.sum() * (gains[1] - trust) ** 2 / 2
        return (
            F.cross_entropy(logits, labels) + decay * step**2 * (free.square().sum() + 0.1 * bias @ bias) / 2 + priors
        )

    _minimise(loss, parameters)
    free, bias, gains = (each.detach() for each in parameters)
    # With one image a class, nothing shows that the discriminants and the prompts err on the same images.
    plain_scale *= gains[0] * (1 - LONE_DISCOUNT * trust * ((1 - draws.reliable).mean() / LONE_NOISE).clamp(max=1) ** 3)
    weight = found.weight @ (step * whitening @ free.T + plain_scale.diag())
    bias = step * bias - found.centre @ weight - plain_scale * own / 2
    return (weight + gains[1] * text_scale * prompts).T.contiguous(), bias
