"""The scan on the CPU.

A thread takes one image and a tile of channels, whose states stay in its cache. Every inner loop runs over the tile's
channels, with no call in it, so that it becomes vector instructions. numba compiles each kernel once, and caches it.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba import float32, prange
from torch import Tensor

TILE = 64
# The backward pass keeps its vectors at fixed places in two arrays, so that the compiler can see that none overlap.
DELTA, X, DY, DECAY, BEFORE, D_X, D_DELTA = range(0, 7 * TILE, TILE)  # of each step, with x = Δu
RATE, H, G, D_RATE = range(0, 4 * TILE, TILE)  # of the state in hand
LN_2 = np.float32(math.log(2))
# 2ˣ on [−½, ½], to 2e-7: the interpolant at Chebyshev's points of (2ˣ − 1) / x, so that 2⁰ is exactly 1.
_FIT = np.polynomial.Chebyshev.interpolate(lambda x: np.expm1(x * math.log(2)) / x, 5, domain=[-0.5, 0.5])
P1, P2, P3, P4, P5, P6 = _FIT.convert(kind=np.polynomial.Polynomial).coef.astype(np.float32)
FAST: Any = {"contract", "reassoc", "nsz"}  # all but the promise that there is no NaN, which must get through
kernel = numba.njit(parallel=True, cache=True, fastmath=FAST, error_model="numpy")
Array = np.ndarray


@numba.njit(inline="always", fastmath=FAST)
def _exp2(x: Any) -> Any:
    """A polynomial for the fraction, and the whole part put into the exponent's bits. It never gets denormal."""
    x = float32(-60) if x < float32(-60) else x
    x = float32(128) if x > float32(128) else x
    whole = np.rint(x)
    f = x - whole
    power = np.int32((np.int32(whole) + np.int32(127)) << np.int32(23)).view(np.float32)
    return power * (float32(1) + f * (P1 + f * (P2 + f * (P3 + f * (P4 + f * (P5 + f * P6))))))


@kernel
def _scan_forward(u: Array, delta: Array, rates: Array, B: Array, C: Array, D: Array, reverse: bool, y: Array) -> None:
    (batch, length, channels), states = u.shape, len(rates)
    tiles = (channels + TILE - 1) // TILE
    for job in prange(batch * tiles):
        image, low = job // tiles, job % tiles * TILE
        high = min(low + TILE, channels)
        h, skip = np.zeros((states, TILE), np.float32), D[low:high]
        for step in range(length):
            t = length - 1 - step if reverse else step
            u_t, delta_t, y_t = u[image, t, low:high], delta[image, t, low:high], y[image, t, low:high]
            for e in range(len(u_t)):
                y_t[e] = skip[e] * u_t[e]
            for n in range(states):
                h_n, rate, b, c = h[n], rates[n, low:high], B[image, t, n], C[image, t, n]
                for e in range(len(u_t)):
                    h_n[e] = _exp2(delta_t[e] * rate[e]) * h_n[e] + delta_t[e] * u_t[e] * b
                    y_t[e] += c * h_n[e]


@kernel
def _scan_backward(
    dy: Array, u: Array, delta: Array, rates: Array, B: Array, C: Array, D: Array, reverse: bool,
    du: Array, ddelta: Array, dA: Array, dB: Array, dC: Array, dD: Array,
) -> None:  # fmt: skip
    """One state at a time: run it forward again, keeping its history, then run its gradient g back.

    dA and dD get a part from each image, and dB and dC one from each tile, so that no two threads write to one place.
    """
    (batch, length, channels), states = u.shape, len(rates)
    tiles = (channels + TILE - 1) // TILE
    for job in prange(batch * tiles):
        image, tile = job // tiles, job % tiles
        low, high = tile * TILE, min(tile * TILE + TILE, channels)
        steps, skip, d_skip = np.zeros((length, 7 * TILE), np.float32), D[low:high], dD[image, low:high]
        for step in range(length):
            t = length - 1 - step if reverse else step
            row, u_t, delta_t, dy_t = (
                steps[step],
                u[image, t, low:high],
                delta[image, t, low:high],
                dy[image, t, low:high],
            )
            for e in range(len(u_t)):
                row[DELTA + e], row[X + e], row[DY + e] = delta_t[e], delta_t[e] * u_t[e], dy_t[e]
        for n in range(states):
            own = np.zeros(4 * TILE, np.float32)
            own[RATE : RATE + high - low] = rates[n, low:high]
            for step in range(length):
                t = length - 1 - step if reverse else step
                row, b, d_c = steps[step], B[image, t, n], float32(0)
                for e in range(TILE):
                    row[DECAY + e], row[BEFORE + e] = _exp2(row[DELTA + e] * own[RATE + e]), own[H + e]
                    own[H + e] = row[DECAY + e] * own[H + e] + row[X + e] * b
                    d_c += row[DY + e] * own[H + e]
                dC[tile, image, t, n] = d_c
            for step in range(length - 1, -1, -1):
                t = length - 1 - step if reverse else step
                row, b, c, d_b = steps[step], B[image, t, n], C[image, t, n], float32(0)
                for e in range(TILE):
                    d_state = own[G + e] + row[DY + e] * c
                    d_b += d_state * row[X + e]
                    row[D_X + e] += d_state * b
                    own[G + e] = d_state * row[DECAY + e]
                    d_exponent = own[G + e] * row[BEFORE + e]
                    row[D_DELTA + e] += d_exponent * own[RATE + e]
                    own[D_RATE + e] += d_exponent * row[DELTA + e]
                dB[tile, image, t, n] = d_b
            dA[image, n, low:high] = own[D_RATE : D_RATE + high - low]
        for step in range(length):
            t = length - 1 - step if reverse else step
            row, u_t, du_t, ddelta_t = (
                steps[step],
                u[image, t, low:high],
                du[image, t, low:high],
                ddelta[image, t, low:high],
            )
            for e in range(len(u_t)):
                du_t[e] = row[D_X + e] * row[DELTA + e] + skip[e] * row[DY + e]
                ddelta_t[e] = row[D_X + e] * u_t[e] + row[D_DELTA + e] * LN_2
                d_skip[e] += row[DY + e] * u_t[e]


@kernel
def _decay_forward(delta: Array, rates: Array, means: Array) -> None:
    for row in prange(len(delta)):
        for n in range(len(rates)):
            total = float32(0)
            for e in range(delta.shape[1]):
                total += _exp2(delta[row, e] * rates[n, e])
            means[row, n] = total / delta.shape[1]


@kernel
def _decay_backward(grad: Array, delta: Array, rates: Array, ddelta: Array, dA: Array) -> None:
    (rows, channels), parts = delta.shape, len(dA)
    for part in prange(parts):
        for row in range(part * rows // parts, (part + 1) * rows // parts):
            for n in range(len(rates)):
                share, rate, d_rate = float32(grad[row, n] / channels), rates[n], dA[part, n]
                step, d_step = delta[row], ddelta[row]
                for e in range(channels):
                    step_e, rate_e = step[e], rate[e]
                    d_exponent = share * _exp2(step_e * rate_e)
                    d_step[e] += d_exponent * rate_e * LN_2
                    d_rate[e] += d_exponent * step_e


def _launch(function: Callable[..., None], *arguments: Tensor | bool) -> None:
    numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    function(*(x.detach().float().numpy() if isinstance(x, Tensor) else x for x in arguments))


def _rates(A: Tensor) -> Tensor:
    return A.float().T.contiguous() / math.log(2)


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


def scan_forward(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, reverse: bool) -> Tensor:
    _launch(_scan_forward, u, delta, _rates(A), B, C, D, reverse, y := _empty(*u.shape))
    return y.to(u.dtype)


def scan_backward(
    dy: Tensor, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, reverse: bool
) -> tuple[Tensor, ...]:
    du, ddelta = _empty(*u.shape), _empty(*u.shape)
    dA, dD = _empty(len(u), *A.T.shape), _empty(len(u), len(D)).zero_()
    dB, dC = _empty(2, math.ceil(len(D) / TILE), *B.shape)
    _launch(_scan_backward, dy, u, delta, _rates(A), B, C, D, reverse, du, ddelta, dA, dB, dC, dD)
    return du, ddelta, dA.sum(0).T, dB.sum(0), dC.sum(0), dD.sum(0)


def decay_forward(delta: Tensor, A: Tensor) -> Tensor:
    means = _empty(*delta.shape[:2], A.shape[1])
    _launch(_decay_forward, delta.flatten(0, 1), _rates(A), means.flatten(0, 1))
    return means


def decay_backward(grad: Tensor, delta: Tensor, A: Tensor) -> tuple[Tensor, ...]:
    # The number of parts does not follow the threads, so neither does the order of the sum.
    ddelta, dA = _empty(*delta.shape).zero_(), _empty(math.ceil(grad[..., 0].numel() / 64), *A.T.shape).zero_()
    _launch(_decay_backward, grad.flatten(0, 1), delta.flatten(0, 1), _rates(A), ddelta.flatten(0, 1), dA)
    return ddelta, dA.sum(0).T
