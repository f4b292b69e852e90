"""The kernels of the CPU. Channels are a multiple of `LANES`, and `rates` is A / ln 2 as (tiles, N, LANES).

A thread takes one image and a group of channels, whose states stay in its cache. Sums over images or groups get a part
from each, so that no two threads write to one place, and no result depends on the number of threads.
"""

import math
from typing import Any

import numpy as np
from numba import prange

from cl_lightning.kernels.simd import LANES, exp2, fill, inline, kernel, load, sigmoid, softplus, store, total

GROUP = 4 * LANES
LN_2 = math.log(2)
Array = np.ndarray


@inline
def _step(delta: Any, is_raw: bool) -> Any:
    return softplus(delta) if is_raw else delta


@inline
def _through_step(grad: Any, delta: Any, is_raw: bool) -> Any:
    return grad * sigmoid(delta) if is_raw else grad


@kernel
def scan_forward(
    u: Array, delta: Array, rates: Array, B: Array, C: Array, D: Array, bias: Array, reverse: bool, is_raw: bool,
    y: Array,
) -> None:  # fmt: skip
    (batch, length, channels), states, groups = u.shape, B.shape[2], -(-len(D) // GROUP)
    for job in prange(batch * groups):
        image, low = job // groups, job % groups * GROUP
        h = np.zeros((states, GROUP), np.float32)
        for step in range(length):
            t = length - 1 - step if reverse else step
            for e in range(low, min(low + GROUP, channels), LANES):
                u_t, delta_t = load(u, (image, t, e)), _step(load(delta, (image, t, e)) + load(bias, (e,)), is_raw)
                x, y_t, tile = delta_t * u_t, load(D, (e,)) * u_t, e // LANES
                for n in range(states):
                    state = exp2(delta_t, load(rates, (tile, n, 0))) * load(h, (n, e - low)) + x * B[image, t, n]
                    store(h, (n, e - low), state)
                    y_t += state * C[image, t, n]
                store(y, (image, t, e), y_t)


@kernel
def scan_backward(
    dy: Array, u: Array, delta: Array, rates: Array, B: Array, C: Array, D: Array, bias: Array,
    reverse: bool, is_raw: bool, du: Array, ddelta: Array, dA: Array, dB: Array, dC: Array, dD: Array, dbias: Array,
) -> None:  # fmt: skip
    """One tile of channels at a time: run it forward again, keeping its history, then run its gradient g back."""
    (batch, length, channels), states, groups = u.shape, B.shape[2], len(dB)
    for job in prange(batch * groups):
        image, group = job // groups, job % groups
        before, decays = (
            np.empty((length + 1, states, LANES), np.float32),
            np.empty((length, states, LANES), np.float32),
        )
        steps, g = np.empty((length, LANES), np.float32), np.empty((states, LANES), np.float32)
        for e in range(group * GROUP, min(group * GROUP + GROUP, channels), LANES):
            before[0], g[:], tile, d_skip, d_bias = 0, 0, e // LANES, fill(0), fill(0)
            for t in range(length):
                store(steps, (t, 0), _step(load(delta, (image, t, e)) + load(bias, (e,)), is_raw))
            for step in range(length):
                t = length - 1 - step if reverse else step
                delta_t, dy_t = load(steps, (t, 0)), load(dy, (image, t, e))
                x = delta_t * load(u, (image, t, e))
                for n in range(states):
                    decay = exp2(delta_t, load(rates, (tile, n, 0)))
                    state = decay * load(before, (step, n, 0)) + x * B[image, t, n]
                    store(decays, (step, n, 0), decay)
                    store(before, (step + 1, n, 0), state)
                    dC[group, image, t, n] += total(state * dy_t)
            for step in range(length - 1, -1, -1):
                t = length - 1 - step if reverse else step
                delta_t, dy_t, u_t = load(steps, (t, 0)), load(dy, (image, t, e)), load(u, (image, t, e))
                x, d_x, d_delta = delta_t * u_t, fill(0), fill(0)
                for n in range(states):
                    d_state = load(g, (n, 0)) + dy_t * C[image, t, n]
                    dB[group, image, t, n] += total(d_state * x)
                    d_x += d_state * B[image, t, n]
                    d_before = d_state * load(decays, (step, n, 0))
                    store(g, (n, 0), d_before)
                    d_exponent = d_before * load(before, (step, n, 0))
                    d_delta += d_exponent * load(rates, (tile, n, 0))
                    store(dA, (image, tile, n, 0), load(dA, (image, tile, n, 0)) + d_exponent * delta_t)
                store(du, (image, t, e), d_x * delta_t + load(D, (e,)) * dy_t)
                biased = load(delta, (image, t, e)) + load(bias, (e,))
                d_delta = _through_step(d_x * u_t + d_delta * LN_2, biased, is_raw)
                store(ddelta, (image, t, e), d_delta)
                d_skip, d_bias = d_skip + dy_t * u_t, d_bias + d_delta
            store(dbias, (image, e), d_bias)
            store(dD, (image, e), d_skip)


@inline
def _token_steps(delta: Array, image: int, t: int, is_raw: bool, steps: Array) -> None:
    for e in range(0, len(steps), LANES):
        store(steps, (e,), _step(load(delta, (image, t, e)), is_raw))


@kernel
def decay_forward(delta: Array, rates: Array, is_raw: bool, sums: Array) -> None:
    (batch, length, channels), (tiles, states, _) = delta.shape, rates.shape
    for image in prange(batch):
        steps = np.empty(channels, np.float32)
        for t in range(length):
            _token_steps(delta, image, t, is_raw, steps)
            for n in range(states):
                decays = fill(0)
                for tile in range(tiles):
                    decays += exp2(load(steps, (tile * LANES,)), load(rates, (tile, n, 0)))
                sums[image, t, n] = total(decays)


@kernel
def decay_backward(grad: Array, delta: Array, rates: Array, is_raw: bool, ddelta: Array, dA: Array) -> None:
    (batch, length, channels), (tiles, states, _) = delta.shape, rates.shape
    for image in prange(batch):
        steps = np.empty(channels, np.float32)
        for t in range(length):
            _token_steps(delta, image, t, is_raw, steps)
            for tile in range(tiles):
                step, d_step, index = load(steps, (tile * LANES,)), fill(0), (image, t, tile * LANES)
                for n in range(states):
                    rate = load(rates, (tile, n, 0))
                    d_exponent = exp2(step, rate) * grad[image, t, n]
                    d_step += d_exponent * rate
                    store(dA, (image, tile, n, 0), load(dA, (image, tile, n, 0)) + d_exponent * step)
                store(ddelta, index, _through_step(d_step * LN_2, load(delta, index), is_raw))


@inline
def _convolve(x: Array, taps: Array, bias: Array, image: int, t: int, e: int, stride: int) -> Any:
    """`taps[lag]` weighs the token that is `lag` strides before t."""
    mixed = load(bias, (e,))
    for lag in range(len(taps)):
        if 0 <= t - lag * stride < x.shape[1]:
            mixed += load(taps, (lag, e)) * load(x, (image, t - lag * stride, e))
    return mixed


@kernel
def conv_forward(x: Array, taps: Array, bias: Array, stride: int, u: Array) -> None:
    batch, length, channels = x.shape
    for image in prange(batch):
        for t in range(length):
            for e in range(0, channels, LANES):
                mixed = _convolve(x, taps, bias, image, t, e, stride)
                store(u, (image, t, e), mixed * sigmoid(mixed))


@kernel
def conv_backward(
    du: Array, x: Array, taps: Array, bias: Array, stride: int, dx: Array, dtaps: Array, dbias: Array
) -> None:
    batch, length, channels = x.shape
    for image in prange(batch):
        dx[image] = 0
        for t in range(length):
            for e in range(0, channels, LANES):
                mixed = _convolve(x, taps, bias, image, t, e, stride)
                gate = sigmoid(mixed)
                grad = load(du, (image, t, e)) * gate * (1 + mixed * (1 - gate))
                store(dbias, (image, e), load(dbias, (image, e)) + grad)
                for lag in range(len(taps)):
                    if 0 <= t - lag * stride < length:
                        source = (image, t - lag * stride, e)
                        store(dx, source, load(dx, source) + grad * load(taps, (lag, e)))
                        store(dtaps, (image, lag, e), load(dtaps, (image, lag, e)) + grad * load(x, source))
