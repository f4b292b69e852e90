"""Linear layers in 16-bit integers, for CPUs whose widest instructions are AVX2.

Such a CPU has no bfloat16, but multiplies twice as many 16-bit integers a cycle as floats. Each row of the input and of
the weight is scaled to a length of 2¹⁵ and rounded, so by Cauchy and Schwarz no sum overflows 32 bits. The error is
about a fifth of bfloat16's, and a row's result does not depend on the other rows.
"""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from cl_lightning.kernels.simd import (
    FLOATS,
    INTEGERS,
    LANES,
    VECTOR,
    broadcast,
    kernel,
    load,
    multiply_pairs,
    sigmoid,
    store,
)
from cl_lightning.utils.cores import by_rows

LENGTH = 32766
ROWS = 6  # of a tile of the output. With `LANES` columns, its sums fill twelve of AVX2's sixteen registers.
CACHED_INPUTS = 160_000  # as many as stay in a core's own cache while all the weights pass


@intrinsic
def _tile(typing: Any, inputs: Any, weights: Any) -> Any:
    """Multiply `inputs` (pairs, `ROWS`) by `weights` (pairs, `LANES`). Each 32-bit entry is a pair of 16-bit ones."""

    def generate(context: Any, ll: Any, signature: Any, values: Any) -> Any:
        x, w = (context.make_array(kind)(context, ll, each) for kind, each in zip(signature.args, values, strict=True))
        pairs = ll.extract_value(w.shape, 0)
        sums = [cgutils.alloca_once_value(ll, INTEGERS(None)) for _ in range(ROWS)]
        with cgutils.for_range(ll, pairs) as loop:
            column = ll.load(ll.gep(ll.bitcast(w.data, INTEGERS.as_pointer()), [loop.index]), align=4)
            for row, total in enumerate(sums):
                pair = ll.load(ll.gep(x.data, [ll.add(ll.mul(loop.index, pairs.type(ROWS)), pairs.type(row))]))
                ll.store(ll.add(ll.load(total), multiply_pairs(ll, broadcast(ll, pair), column)), total)
        return context.make_tuple(ll, signature.return_type, [ll.sitofp(ll.load(total), FLOATS) for total in sums])

    return types.UniTuple(VECTOR, ROWS)(inputs, weights), generate


@partial(kernel, nogil=True, fastmath={"reassoc", "contract"})
def _round_rows(x: np.ndarray, groups: np.ndarray, units: np.ndarray) -> None:
    _, pairs, size = groups.shape
    rounded = np.zeros(2 * pairs, np.int16)
    paired = rounded.view(np.int32)
    for row in range(len(x)):
        square = np.float32(1e-30)
        for k in range(x.shape[1]):
            square += x[row, k] * x[row, k]
        scale = np.float32(LENGTH) / np.sqrt(square)
        units[row] = 1 / scale
        for k in range(x.shape[1]):
            rounded[k] = np.int32(np.rint(x[row, k] * scale))
        for k in range(pairs):
            groups[row // size, k, row % size] = paired[k]


@partial(kernel, nogil=True)
def _multiply(x: Any, x_units: Any, weight: Any, weight_units: Any, bias: Any, swish: bool, y: Any) -> None:
    tiles = max(1, CACHED_INPUTS // (2 * x[0].size))
    for start in range(0, len(x), tiles):
        for panel in range(len(weight)):
            at = (panel * LANES,)
            for tile in range(start, min(start + tiles, len(x))):
                sums: Any = _tile(x[tile], weight[panel])  # type: ignore[call-arg]
                for k in range(ROWS):
                    row = tile * ROWS + k
                    value = sums[k] * x_units[row] * load(weight_units, at) + load(bias, at)
                    store(y, (row, at[0]), value * sigmoid(value) if swish else value)


def _rounded(x: Tensor, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a matrix as (groups of rows, pairs of columns, `size` rows), and each row's unit. Added rows have none."""
    groups = np.empty((math.ceil(len(x) / size), math.ceil(x.shape[1] / 2), size), np.int32)
    units = np.zeros(len(groups) * size, np.float32)
    _round_rows(x.detach().float().contiguous().numpy(), groups, units)
    return groups, units


class Int16Linear:
    """x ↦ x Wᵀ + b, then swish if asked, from float32 to float32."""

    def __init__(self, weight: Tensor, bias: Tensor, swish: bool = False) -> None:
        self.panels, self.units = _rounded(weight, LANES)
        self.bias = F.pad(bias.detach().float(), (0, len(self.units) - len(bias))).numpy()
        self.width, self.swish = len(bias), swish

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        y = torch.empty(len(rows) + -len(rows) % ROWS, len(self.units))
        out = y.numpy()

        def multiply(some: slice) -> None:
            _multiply(*_rounded(rows[some], ROWS), self.panels, self.units, self.bias, self.swish, out[some.start :])

        by_rows(multiply, len(rows))
        return y[: len(rows), : self.width].unflatten(0, x.shape[:-1])
