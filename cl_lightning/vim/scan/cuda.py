"""The back end of CUDA: it launches the Triton kernels. The softplus and the convolution are PyTorch's.

The backward pass takes the softplus again, since keeping its results would add 11 GB to Vim-small at batch 128.
"""

import torch
import triton
from torch import Tensor

from cl_lightning.vim.scan import triton_kernels as kernels
from cl_lightning.vim.scan.fused import Fused
from cl_lightning.vim.scan.plain import conv, step

__all__ = ["conv", "decay", "scan"]
TILE = 32  # one warp, and one channel a thread
CHUNK = 8  # steps whose states the backward pass holds at a time
ROWS = 64  # that a program of `decay_backward` takes


def _launch(kernel: triton.JITFunction, grid: tuple[int, ...], A: Tensor, *arguments: object, **constants: int) -> None:
    (channels, states), device = A.shape, A.device.index if A.is_cuda else -1  # the interpreter's tensors are not
    with torch.cuda.device(device):
        kernel[grid](*arguments, channels, states, STATES=triton.next_power_of_2(states), num_warps=1, **constants)


def _empty(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _through_step(grad: Tensor, delta: Tensor, softplus: bool) -> Tensor:
    return grad * delta.sigmoid() if softplus else grad


def _scan_forward(
    u: Tensor, raw: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, bias: Tensor, reverse: bool, softplus: bool
) -> Tensor:
    delta = step(raw + bias, softplus)
    y, grid = torch.empty_like(u), (len(u), triton.cdiv(len(D), TILE))
    _launch(
        kernels.scan_forward, grid, A, u, delta, A.T.contiguous(), B, C, D, y, u.shape[1], REVERSE=reverse, TILE=TILE
    )
    return y


def _scan_backward(
    dy: Tensor, u: Tensor, raw: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, bias: Tensor,
    reverse: bool, softplus: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """dA and dD get a part from each image, and dB and dC one from each tile, so that no sum needs an atomic."""
    delta = step(biased := raw + bias, softplus)
    (batch, length, states), tiles = B.shape, triton.cdiv(len(D), TILE)
    du, ddelta = torch.empty_like(u), torch.empty_like(delta)
    dA, dD = _empty(u, batch, states, len(D)), _empty(u, batch, len(D))
    dB, dC = _empty(u, batch, length, tiles, states), _empty(u, batch, length, tiles, states)
    scratch = _empty(u, batch, tiles, triton.cdiv(length, CHUNK) + CHUNK, triton.next_power_of_2(states), TILE)
    tensors = (dy, u, delta, A.T.contiguous(), B, C, D, du, ddelta, dA, dB, dC, dD, scratch)
    _launch(kernels.scan_backward, (batch, tiles), A, *tensors, length, REVERSE=reverse, TILE=TILE, CHUNK=CHUNK)
    ddelta = _through_step(ddelta, biased, softplus)
    return du, ddelta, dA.sum(0).T, dB.sum(2), dC.sum(2), dD.sum(0), ddelta.sum((0, 1))


def _decay_forward(raw: Tensor, A: Tensor, softplus: bool) -> Tensor:
    delta = step(raw, softplus)
    means, rows = _empty(delta, *delta.shape[:2], A.shape[1]), delta[..., 0].numel()
    _launch(kernels.decay_forward, (triton.cdiv(rows, 8),), A, delta, A, means, rows, ROWS=8)
    return means


def _decay_backward(grad: Tensor, raw: Tensor, A: Tensor, softplus: bool) -> tuple[Tensor, ...]:
    delta = step(raw, softplus)
    rows = delta[..., 0].numel()
    grid = (triton.cdiv(rows, ROWS), triton.cdiv(len(A), TILE))
    ddelta, dA = torch.empty_like(delta), _empty(delta, grid[0], *A.T.shape)
    _launch(kernels.decay_backward, grid, A, grad, delta, A.T.contiguous(), ddelta, dA, rows, ROWS=ROWS, TILE=TILE)
    return _through_step(ddelta, raw, softplus), dA.sum(0).T


def scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, bias: Tensor, reverse: bool, softplus: bool
) -> Tensor:
    return Fused.apply(_scan_forward, _scan_backward, (reverse, softplus), u, delta, A, B, C, D, bias)


def decay(delta: Tensor, A: Tensor, softplus: bool) -> Tensor:
    return Fused.apply(_decay_forward, _decay_backward, (softplus,), delta, A)
