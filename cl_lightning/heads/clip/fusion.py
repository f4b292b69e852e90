"""PROOF's fusion: one self-attention layer over an image, each class's text and prototype, and some context vectors.

All tokens but the image are the same for every image, so their attention to each other is computed once. An image is
then one more key for each of them, and its effect on their outputs reduces to a few dot products.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_lightning.kernels.matmul import linear

EPSILON = 1e-5  # of the layer norm


class Fusion(NamedTuple):
    """One head of attention, then an affine `output` map, the residual and a layer norm."""

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor
    bias: Tensor
    gain: Tensor
    shift: Tensor

    def project(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tokens' keys, and their values after the output map."""
        return linear(tokens, self.key), linear(linear(tokens, self.value), self.output)

    def ask(self, tokens: Tensor) -> Tensor:
        return linear(tokens, self.query) * len(self.query) ** -0.5


def new_fusion(width: int, generator: torch.Generator) -> Fusion:
    query, key, value, output = torch.randn(4, width, width, generator=generator) * width**-0.5
    bias = torch.empty(width).uniform_(-(width**-0.5), width**-0.5, generator=generator)
    return Fusion(query, key, value, output, bias, torch.ones(width), torch.zeros(width))


class Shared(NamedTuple):
    """The layer without an image. Each has the shape (classes, 2, width) or, for the context, (tasks, vectors, width).

    Further classes and tasks whose entries are all zero change nothing.
    """

    tokens: Tensor
    queries: Tensor
    keys: Tensor
    values: Tensor
    attended: Tensor  # each token's weighted mean of the values
    log_sums: Tensor  # (classes, 2): the logarithm of its softmax's denominator
    context_keys: Tensor
    context_values: Tensor


def _rows(*parts: Tensor) -> Tensor:
    return torch.cat([part.flatten(0, 1) for part in parts])


def share(fusion: Fusion, tokens: Tensor, context: Tensor) -> Shared:
    """`tokens` holds each class's text and prototype."""
    (keys, values), (context_keys, context_values) = fusion.project(tokens), fusion.project(context)
    queries = fusion.ask(tokens)
    logits = queries @ _rows(keys, context_keys).T
    attended = logits.softmax(2) @ _rows(values, context_values)
    return Shared(tokens, queries, keys, values, attended, logits.logsumexp(2), context_keys, context_values)


def _centred(x: Tensor) -> Tensor:
    return x - x.mean(1, keepdim=True)


def fused_scores(
    fusion: Fusion, shared: Shared, images: Tensor, drop: Callable[[Tensor], Tensor] = Tensor.clone
) -> Tensor:
    """Return (images, classes, 2): the dot products of an image's output with those of each text and prototype.

    `drop` is the dropout of the image's own attention weights and output.
    """
    (key, value), query, width = fusion.project(images), fusion.ask(images), images.shape[1]
    keys, values = _rows(shared.keys, shared.context_keys), _rows(shared.values, shared.context_values)
    logits = (query @ keys.T).masked_fill(keys.abs().sum(1) == 0, -torch.inf)
    weights = drop(torch.cat([(query * key).sum(1, keepdim=True), logits], dim=1).softmax(1))
    attended = weights[:, :1] * value + weights[:, 1:] @ values
    fused = F.layer_norm(images + drop(attended + fusion.bias), [width], fusion.gain, fusion.shift, EPSILON)

    # Before the norm, a token's output is `alone` + `heed` × (the image's `value` − the `others`' mean value).
    heed = (key @ _rows(shared.queries).T - shared.log_sums.flatten()).sigmoid()
    others, value = _centred(_rows(shared.attended)), _centred(value)
    alone, reader = _centred(_rows(shared.tokens) + fusion.bias) + others, fused * fusion.gain
    product = reader @ alone.T + heed * ((reader * value).sum(1, keepdim=True) - reader @ others.T)
    across = value @ alone.T - (alone * others).sum(1)
    apart = value.square().sum(1, keepdim=True) - 2 * value @ others.T + others.square().sum(1)
    variance = (alone.square().sum(1) + heed * (2 * across + heed * apart)).clamp(min=0) / width
    scores = product * (variance + EPSILON).rsqrt() + (fused * fusion.shift).sum(1, keepdim=True)
    return scores.unflatten(1, (-1, 2))
