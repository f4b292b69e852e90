"""The scan of stock mamba-ssm, in our layout."""

from collections.abc import Callable

from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
from torch import Tensor

MOST_STATES = 256  # that its kernel takes


def scan(
    fallback: Callable[..., Tensor], u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor,
    bias: Tensor, reverse: bool, softplus: bool,
) -> Tensor:  # fmt: skip
    """`fallback` is another back end's scan, for more states than the kernel takes."""
    if A.shape[1] > MOST_STATES:
        return fallback(u, delta, A, B, C, D, bias, reverse, softplus)
    u, delta, B, C = ((x.flip(1) if reverse else x).mT.to(u.dtype) for x in (u, delta, B, C))
    bias = bias.float().contiguous()  # mamba-ssm does this for all other arguments
    y = selective_scan_fn(u, delta, A.float(), B, C, D.float(), delta_bias=bias, delta_softplus=softplus).mT
    return y.flip(1) if reverse else y
