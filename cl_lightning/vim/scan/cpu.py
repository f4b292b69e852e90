"""The back end of the CPU: it lays tensors out for the numba kernels, which compile once and are cached."""

import math
from collections.abc import Callable

import numba
import torch
import torch.nn.functional as F
from torch import Tensor

from cl_lightning.kernels.simd import LANES, LOG2_E
from cl_lightning.vim.scan import numba_kernels as kernels
from cl_lightning.vim.scan.fused import Fused


def _launch(kernel: Callable[..., None], *arguments: Tensor | int) -> None:
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    if torch.get_num_threads() != threads:  # numba's start resets the OpenMP pool that the two share
        torch.set_num_threads(threads)
    kernel(*(x.detach().float().numpy() if isinstance(x, Tensor) else x for x in arguments))


def _padded(x: Tensor, value: float = 0) -> Tensor:
    return F.pad(x, (0, spare), value=value) if (spare := -x.shape[-1] % LANES) else x


def _tiled(A: Tensor) -> Tensor:
    """Spare channels decay at once, so that they add nothing to a sum of decays."""
    return _padded(A.T, -1000).unflatten(1, (-1, LANES)).transpose(0, 1)


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


def _scan_forward(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, bias: Tensor, *options: bool
) -> Tensor:
    _launch(kernels.scan_forward, u, delta, A.float() * LOG2_E, B, C, D, bias, *options, y := _empty(*u.shape))
    return y.to(u.dtype)


def _scan_backward(
    dy: Tensor, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, bias: Tensor, *options: bool
) -> tuple[Tensor, ...]:
    du, ddelta = _empty(*u.shape), _empty(*u.shape)
    dA, (dD, dbias) = _empty(len(u), *A.shape).zero_(), _empty(2, len(u), len(D))
    dB, dC = _empty(2, math.ceil(len(D) / kernels.GROUP), *B.shape).zero_()
    _launch(
        kernels.scan_backward,
        dy,
        u,
        delta,
        A.float() * LOG2_E,
        B,
        C,
        D,
        bias,
        *options,
        du,
        ddelta,
        dA,
        dB,
        dC,
        dD,
        dbias,
    )
    return du, ddelta, dA.sum(0), dB.sum(0), dC.sum(0), dD.sum(0), dbias.sum(0)


def scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, bias: Tensor, reverse: bool, softplus: bool
) -> Tensor:
    inputs = (_padded(u), _padded(delta), _tiled(A), B, C, _padded(D), _padded(bias))
    return Fused.apply(_scan_forward, _scan_backward, (reverse, softplus), *inputs)[..., : len(D)]


def _decay_forward(delta: Tensor, A: Tensor, softplus: bool) -> Tensor:
    _launch(kernels.decay_forward, delta, A.float() * LOG2_E, softplus, sums := _empty(*delta.shape[:2], A.shape[1]))
    return sums


def _decay_backward(grad: Tensor, delta: Tensor, A: Tensor, softplus: bool) -> tuple[Tensor, ...]:
    ddelta, dA = _empty(*delta.shape), _empty(len(delta), *A.shape).zero_()
    _launch(kernels.decay_backward, grad, delta, A.float() * LOG2_E, softplus, ddelta, dA)
    return ddelta, dA.sum(0)


def decay(delta: Tensor, A: Tensor, softplus: bool) -> Tensor:
    return Fused.apply(_decay_forward, _decay_backward, (softplus,), _padded(delta, 1), _tiled(A)) / len(A)


def _conv_forward(x: Tensor, taps: Tensor, bias: Tensor, stride: int) -> Tensor:
    _launch(kernels.conv_forward, x, taps, bias, stride, u := _empty(*x.shape))
    return u.to(x.dtype)


def _conv_backward(du: Tensor, x: Tensor, taps: Tensor, bias: Tensor, stride: int) -> tuple[Tensor, ...]:
    dx, dtaps, dbias = _empty(*x.shape), _empty(len(x), *taps.shape).zero_(), _empty(len(x), len(bias)).zero_()
    _launch(kernels.conv_backward, du, x, taps, bias, stride, dx, dtaps, dbias)
    return dx, dtaps.sum(0), dbias.sum(0)


def conv(x: Tensor, weight: Tensor, bias: Tensor, reverse: bool) -> Tensor:
    inputs = (_padded(x), _padded(weight.T.flip(0)), _padded(bias))
    return Fused.apply(_conv_forward, _conv_backward, (-1 if reverse else 1,), *inputs)[..., : len(bias)]
