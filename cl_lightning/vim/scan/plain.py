"""The back end in plain PyTorch, for devices without a kernel. In float64 it is the tests' oracle."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK = 16  # steps whose states autograd holds at a time


def _precise(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def step(delta: Tensor, softplus: bool) -> Tensor:
    return F.softplus(_precise(delta)) if softplus else delta


def _steps(h: Tensor, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    for u_t, delta_t, B_t, C_t in zip(*(x.unbind(1) for x in (u, delta, B, C)), strict=True):
        h = (delta_t[..., None] * A).exp() * h + (delta_t * u_t)[..., None] * B_t[:, None]
        outputs.append((h * C_t[:, None]).sum(-1))
    return h, torch.stack(outputs, dim=1)


def scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, bias: Tensor, reverse: bool, softplus: bool
) -> Tensor:
    if reverse:
        return scan(u.flip(1), delta.flip(1), A, B.flip(1), C.flip(1), D, bias, False, softplus).flip(1)
    dtype, u, delta = u.dtype, _precise(u), step(_precise(delta) + bias, softplus)
    h, outputs = u.new_zeros(len(u), *A.shape), []
    for u_c, delta_c, B_c, C_c in zip(*(x.split(CHUNK, dim=1) for x in (u, delta, B, C)), strict=True):
        h, y = checkpoint(_steps, h, u_c, delta_c, A, B_c, C_c, use_reentrant=False, preserve_rng_state=False)
        outputs.append(y)
    return (torch.cat(outputs, dim=1) + D * u).to(dtype)


def decay(delta: Tensor, A: Tensor, softplus: bool) -> Tensor:
    def one_state(delta: Tensor, rates: Tensor) -> Tensor:
        return (delta * rates).exp().mean(-1)

    delta = _precise(step(delta, softplus))
    means = [checkpoint(one_state, delta, rates, use_reentrant=False, preserve_rng_state=False) for rates in A.T]
    return torch.stack(means, dim=-1)


def conv(x: Tensor, weight: Tensor, bias: Tensor, reverse: bool) -> Tensor:
    """As an image one pixel high, whose channels are last in memory, so that nothing is transposed."""
    length, lags = x.shape[1], weight.shape[1] - 1
    taps = (weight.flip(1) if reverse else weight)[:, None, None].to(x.dtype)
    mixed = F.conv2d(x[:, None].movedim(3, 1), taps, bias.to(x.dtype), padding=(0, lags), groups=len(bias))
    return F.silu(mixed[:, :, 0].mT.narrow(1, lags if reverse else 0, length))
