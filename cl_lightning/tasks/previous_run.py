"""What a finished model hands on to a run that adds a task to it."""

from typing import Any, NamedTuple

from torch import Tensor


class Inheritance(NamedTuple):
    weights: dict[str, Tensor]
    states: dict[str, dict[str, Any]]  # of the mechanisms, by Lightning's `state_key`
    sha256: str  # of the checkpoint


def grown(old: Tensor, fresh: Tensor) -> Tensor:
    """Return a copy of `fresh` that starts with `old` along every axis.

    >>> import torch
    >>> grown(torch.ones(1, 2), torch.zeros(2, 3)).tolist()
    [[1.0, 1.0, 0.0], [0.0, 0.0, 0.0]]
    """
    result = fresh.detach().clone()
    result[tuple(map(slice, old.shape))] = old
    return result
