"""The scan in plain PyTorch, for devices without a kernel. In float64 it is the tests' oracle."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK = 16  # steps whose states autograd holds at a time


def _steps(h: Tensor, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    for u_t, delta_t, B_t, C_t in zip(*(x.unbind(1) for x in (u, delta, B, C)), strict=True):
        h = (delta_t[..., None] * A).exp() * h + (delta_t * u_t)[..., None] * B_t[:, None]
        outputs.append((h * C_t[:, None]).sum(-1))
    return h, torch.stack(outputs, dim=1)


def scan(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, reverse: bool) -> Tensor:
    if reverse:
        return scan(u.flip(1), delta.flip(1), A, B.flip(1), C.flip(1), D, False).flip(1)
    h, outputs = u.new_zeros(len(u), *A.shape), []
    for u_c, delta_c, B_c, C_c in zip(*(x.split(CHUNK, dim=1) for x in (u, delta, B, C)), strict=True):
        h, y = checkpoint(_steps, h, u_c, delta_c, A, B_c, C_c, use_reentrant=False, preserve_rng_state=False)
        outputs.append(y)
    return torch.cat(outputs, dim=1) + D * u


def decay(delta: Tensor, A: Tensor) -> Tensor:
    def one_state(delta: Tensor, rates: Tensor) -> Tensor:
        return (delta * rates).exp().mean(-1)

    means = [checkpoint(one_state, delta, rates, use_reentrant=False, preserve_rng_state=False) for rates in A.T]
    return torch.stack(means, dim=-1)
