"""Linear layers in 8-bit integers, for CPUs with VNNI or AMX, and the passes that round their inputs.

Each token has a scale of its own, so nothing is calibrated and no image depends on its batch. A few large channels
would waste most of a token's 255 levels, so inputs and weights are both turned by a Hadamard matrix first, which
spreads each channel over eight and leaves the product as it is.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cl_lightning.kernels.bytes import ROWS, fastest_product
from cl_lightning.kernels.simd import (
    LANES,
    LOG2_E,
    aligned,
    at_least,
    at_most,
    fill,
    inline,
    largest,
    load,
    magnitude,
    rough_exp2,
    serial,
    store,
    store_bytes,
    total,
)

GROUP = 8 * LANES  # channels that are turned together: each with the seven that lie whole vectors away
ZERO = 128  # the byte that stands for 0, since the instructions take their inputs without a sign
# x · sigmoid(x (a + b x²)), as (a, b). The second is within 5e-4 of the exact GELU, far less than a rounding step.
ACTIVATIONS = {"quick_gelu": (1.702, 0.0), "gelu": (1.5957691, 0.0713548)}


class Rounded(NamedTuple):
    """Rows of bytes, and the value of one step in each. Rows beyond the last step fill up a tile, and mean nothing."""

    levels: np.ndarray
    steps: np.ndarray

    @classmethod
    def empty(cls, rows: int, width: int) -> Rounded:
        return cls(aligned(rows + -rows % ROWS, (width + -width % GROUP) // 4).view(np.uint8), aligned(rows))


class Product(NamedTuple):
    """A layer's output, which is (`sums` × scale + offset) × `steps` + bias. The next pass works that out."""

    sums: np.ndarray
    steps: np.ndarray  # of each row
    columns: np.ndarray  # each one's scale, offset and bias


@inline
def read(product: Any, row: int, column: int) -> Any:
    scale, offset = load(product.columns, (0, column)), load(product.columns, (1, column))
    in_steps = load(product.sums, (row, column)) * scale + offset
    return in_steps * product.steps[row] + load(product.columns, (2, column))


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
            peak = at_least(peak, at_least(magnitude(first), magnitude(second)))
    out.steps[row] = step = largest(peak) / np.float32(127)
    scale = np.float32(1) / step
    for at in range(0, len(values), LANES):
        store_bytes(out.levels, (row, at), load(turned, (at,)) * scale + ZERO)


@serial
def _round(x: Any, values: Any, turned: Any, out: Any) -> None:
    for row in range(len(x)):
        for at in range(0, x.shape[1], LANES):
            store(values, (at,), load(x, (row, at)))
        round_row(values, turned, out, row)


@serial
def _norm_and_round(x: Any, gain: Any, shift: Any, epsilon: float, values: Any, turned: Any, out: Any) -> None:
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
def _activate_and_round(product: Any, linear: float, cubic: float, values: Any, turned: Any, out: Any) -> None:
    linear, cubic = -LOG2_E * linear, -LOG2_E * cubic
    for row in range(len(product.steps)):
        for at in range(0, product.columns.shape[1], LANES):
            x = read(product, row, at)
            power = at_most(at_least(x * (linear + cubic * (x * x)), -40), 40)
            store(values, (at,), x / (1 + rough_exp2(power)))
        round_row(values, turned, out, row)


@serial
def add_to(x: Any, product: Any) -> None:
    """Add a layer's output to the residual stream."""
    for row in range(len(x)):
        for at in range(0, x.shape[1], LANES):
            store(x, (row, at), load(x, (row, at)) + read(product, row, at))


def _pass(kernel: Any, rows: int, width: int, *arguments: Any) -> Rounded:
    out = Rounded.empty(rows, width)
    values, turned = aligned(2, out.levels.shape[1], is_zero=True)
    kernel(*arguments, values, turned, out)
    return out


def rounded(x: np.ndarray) -> Rounded:
    return _pass(_round, *x.shape, x)


def normed(x: np.ndarray, gain: np.ndarray, shift: np.ndarray, epsilon: float) -> Rounded:
    return _pass(_norm_and_round, *x.shape, x, gain, shift, epsilon)


def activated(product: Product, activation: str) -> Rounded:
    return _pass(_activate_and_round, len(product.steps), product.columns.shape[1], product, *ACTIVATIONS[activation])


def joined(parts: list[Product]) -> Product:
    """Put one layer's outputs for consecutive rows together."""
    if len(parts) == 1:
        return parts[0]
    sums = np.concatenate([part.sums[: len(part.steps)] for part in parts])
    return Product(sums, np.concatenate([part.steps for part in parts]), parts[0].columns)


def quantised(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return a layer's turned weights as signed bytes, and each output's scale."""
    levels, steps = rounded(weight.contiguous().numpy())
    # Turning both sides of a product multiplies it by the number of channels that each one is spread over.
    return torch.from_numpy((levels[: len(weight)] ^ ZERO).view(np.int8)), torch.from_numpy(steps) / (GROUP // LANES)


class Int8Linear:
    """x ↦ x Wᵀ + b, from what `quantised` made of W. Both of its sides must be multiples of `LANES`."""

    def __init__(self, weight: Tensor, scales: Tensor, bias: Tensor) -> None:
        offsets = -ZERO * torch.from_numpy(weight.numpy().sum(1, dtype=np.int32)) * scales
        self.product, self.columns = fastest_product()(weight), torch.stack([scales, offsets, bias]).numpy()

    def __call__(self, x: Rounded) -> Product:
        return Product(self.product(x.levels), x.steps, self.columns)
