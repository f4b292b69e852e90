"""Linear layers in 8-bit integers, for CPUs with VNNI or AMX, and the passes that round their inputs.

PyTorch multiplies. Each token has a scale of its own, so nothing is calibrated and no image depends on its batch. A
few large channels would waste most of a token's 255 levels, so inputs and weights are both turned by a Hadamard matrix
first, which spreads each channel over eight and leaves the product as it is.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cl_lightning.kernels.matmul import byte_product, pack_bytes
from cl_lightning.kernels.simd import (
    LANES,
    at_least,
    fill,
    inline,
    kernel,
    largest,
    load,
    sigmoid,
    store,
    store_bytes,
    total,
)

GROUP = 8 * LANES  # channels that are turned together: each with the seven that lie whole vectors away
ZERO = 128  # the byte that stands for 0, since the instructions take their inputs without a sign
# x · sigmoid(x (a + b x²)), as (a, b). The second is within 5e-4 of the exact GELU, far less than a rounding step.
ACTIVATIONS = {"quick_gelu": (1.702, 0.0), "gelu": (1.5957691, 0.0713548)}
serial = partial(kernel, nogil=True)


class Rounded(NamedTuple):
    """Rows of bytes, and the value of one step in each."""

    levels: np.ndarray
    steps: np.ndarray

    @classmethod
    def empty(cls, rows: int, width: int) -> "Rounded":
        return cls(np.empty((rows, width + -width % GROUP), np.uint8), np.empty(rows, np.float32))


class Product(NamedTuple):
    """A layer's output, which is `sums` × `steps` + `bias`. The next pass works that out as it reads it."""

    sums: np.ndarray
    steps: np.ndarray  # of each row
    bias: np.ndarray


@inline
def read(product: Any, row: int, column: int) -> Any:
    return load(product.sums, (row, column)) * product.steps[row] + load(product.bias, (column,))


@inline
def _butterflies(a: Any, b: Any, c: Any, d: Any) -> Any:
    return (a + b) + (c + d), (a - b) + (c - d), (a + b) - (c + d), (a - b) - (c - d)


@inline
def round_row(values: Any, turned: Any, out: Any, row: int) -> None:
    """Turn `values`, which are padded with zeros to whole groups, and round them into a row of `out`."""
    peak = fill(1e-20)
    for at in range(0, len(values), GROUP):
        a, b, c, d = at, at + LANES, at + 2 * LANES, at + 3 * LANES
        half = GROUP // 2
        low = _butterflies(load(values, (a,)), load(values, (b,)), load(values, (c,)), load(values, (d,)))
        high = _butterflies(
            load(values, (a + half,)), load(values, (b + half,)), load(values, (c + half,)), load(values, (d + half,))
        )
        for k in range(4):
            first, second = low[k] + high[k], low[k] - high[k]
            store(turned, (at + k * LANES,), first)
            store(turned, (at + k * LANES + half,), second)
            peak = at_least(peak, at_least(at_least(first, 0 - first), at_least(second, 0 - second)))
    out.steps[row] = step = largest(peak) / np.float32(127)
    scale = np.float32(1) / step
    for at in range(0, len(values), LANES):
        store_bytes(out.levels, (row, at), load(turned, (at,)) * scale + ZERO)


@serial
def _round(x: Any, out: Any) -> None:
    values, turned = np.zeros((2, out.levels.shape[1]), np.float32)
    for row in range(len(x)):
        for at in range(0, x.shape[1], LANES):
            store(values, (at,), load(x, (row, at)))
        round_row(values, turned, out, row)


@serial
def _norm_and_round(x: Any, gain: Any, shift: Any, epsilon: float, out: Any) -> None:
    values, turned = np.zeros((2, out.levels.shape[1]), np.float32)
    width = x.shape[1]
    for row in range(len(x)):
        sums, squares = fill(0), fill(0)
        for at in range(0, width, LANES):
            sums += load(x, (row, at))
        mean = total(sums) / np.float32(width)
        for at in range(0, width, LANES):
            centred = load(x, (row, at)) - mean
            squares += centred * centred
        scale = np.float32(1 / np.sqrt(total(squares) / width + epsilon))
        for at in range(0, width, LANES):
            store(values, (at,), (load(x, (row, at)) - mean) * scale * load(gain, (at,)) + load(shift, (at,)))
        round_row(values, turned, out, row)


@serial
def _activate_and_round(product: Any, linear: float, cubic: float, out: Any) -> None:
    values, turned = np.zeros((2, out.levels.shape[1]), np.float32)
    for row in range(len(product.sums)):
        for at in range(0, len(product.bias), LANES):
            x = read(product, row, at)
            store(values, (at,), x * sigmoid(x * (linear + cubic * (x * x))))
        round_row(values, turned, out, row)


@serial
def add_to(x: Any, product: Any) -> None:
    """Add a layer's output to the residual stream."""
    for row in range(len(x)):
        for at in range(0, x.shape[1], LANES):
            store(x, (row, at), load(x, (row, at)) + read(product, row, at))


def rounded(x: np.ndarray) -> Rounded:
    _round(x, out := Rounded.empty(*x.shape))
    return out


def normed(x: np.ndarray, gain: np.ndarray, shift: np.ndarray, epsilon: float) -> Rounded:
    _norm_and_round(x, gain, shift, epsilon, out := Rounded.empty(*x.shape))
    return out


def activated(product: Product, activation: str) -> Rounded:
    _activate_and_round(product, *ACTIVATIONS[activation], out := Rounded.empty(*product.sums.shape))
    return out


def quantised(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return a layer's turned weights as signed bytes, and each output's scale."""
    levels, steps = rounded(weight.contiguous().numpy())
    # Turning both sides of a product multiplies it by the number of channels that each one is spread over.
    return torch.from_numpy((levels ^ ZERO).view(np.int8)), torch.from_numpy(steps) / (GROUP // LANES)


class Int8Linear:
    """x ↦ x Wᵀ + b, from what `quantised` made of W. Both of its sides must be multiples of `LANES`."""

    def __init__(self, weight: Tensor, scales: Tensor, bias: Tensor) -> None:
        self.packed, self.scales, self.bias = pack_bytes(weight), scales, bias.contiguous().numpy()
        self.offsets = -ZERO * torch.from_numpy(weight.numpy().sum(1, dtype=np.int32)) * scales

    def __call__(self, x: Rounded) -> Product:
        sums = byte_product(torch.from_numpy(x.levels), self.packed, self.scales, self.offsets)
        return Product(sums.numpy(), x.steps, self.bias)
