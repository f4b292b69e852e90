"""The state-space systems that a forward pass ran, and what the mechanisms that distil read from them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cl_lightning.vim.scan import mean_decay


class System(NamedTuple):
    """What one direction of one block scanned with. `delta` is (batch, L, E), before its bias and its softplus."""

    delta: Tensor
    A: Tensor
    B: Tensor
    C: Tensor


def observe(systems: Sequence[System]) -> tuple[Tensor, Tensor]:
    """Return Inf-SSM's poles a and output weights c for each token, as (systems, batch, L, N).

    Its authors leave the bias out of this Δ, and their λ assumes so. tanh(x / 2) is their soft normalisation.
    """
    decays = torch.stack([mean_decay(each.delta, each.A, softplus=True) for each in systems])
    return (decays / 2).tanh(), (torch.stack([each.C for each in systems]).float() / 2).tanh()


def input_drift(old: Sequence[System], new: Sequence[System]) -> Tensor:
    """Return each image's mean squared change of B."""
    changes = torch.stack([first.B.float() - second.B for first, second in zip(old, new, strict=True)])
    return changes.square().mean((0, 2, 3))
