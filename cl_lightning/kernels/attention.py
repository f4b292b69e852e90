"""Self-attention over one image's tokens, on one core.

Both products are in 16-bit integers, which VNNI multiplies twice as fast as floats, and the softmax is in float32.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cl_lightning.kernels.int8 import Product, read, serial
from cl_lightning.kernels.simd import (
    FLOATS,
    INTEGERS,
    LANES,
    LOG2_E,
    WHOLE,
    at_least,
    broadcast,
    exp2,
    fill,
    inline,
    largest,
    load,
    multiply_pairs,
    store,
    store_pairs,
    store_shorts,
    total,
)

# A tile of a product is as large as the registers hold: AVX-512 has 32 of `LANES` sums, and AVX2 has room for eight.
ROWS, VECTORS = (12, 2) if torch.backends.cpu.get_cpu_capability() == "AVX512" else (6, 1)
COLUMNS = VECTORS * LANES
# Queries and keys are scaled to this length, weights to this sum and values to this size, so no sum overflows.
LIMIT = 32_000
MASKED = -1e9  # the score of a key that only pads the last tile


@intrinsic
def _tile(typing: Any, a: Any, b: Any, out: Any, column: Any) -> Any:
    """Write `a` (`ROWS`, ≥ n) times `b` (n, `COLUMNS`) into `out`, from `column` on. Their entries are pairs."""

    def generate(context: Any, ll: Any, signature: Any, values: Any) -> None:
        kinds = signature.args
        left, right, result = (context.make_array(kinds[k])(context, ll, values[k]) for k in range(3))

        def address(k: int, array: Any, *index: Any) -> Any:
            places = [context.get_constant(types.intp, x) if isinstance(x, int) else x for x in index]
            return cgutils.get_item_pointer(context, ll, kinds[k], array, places)

        def vector(pointer: Any, kind: Any, number: int) -> Any:
            return ll.gep(ll.bitcast(pointer, kind.as_pointer()), [context.get_constant(types.intp, number)])

        sums = [[cgutils.alloca_once_value(ll, INTEGERS(None)) for _ in range(VECTORS)] for _ in range(ROWS)]
        with cgutils.for_range(ll, ll.extract_value(right.shape, 0)) as loop:
            factors = [ll.load(vector(address(1, right, loop.index, 0), INTEGERS, k), align=4) for k in range(VECTORS)]
            for row, its_sums in enumerate(sums):
                x = broadcast(ll, ll.load(address(0, left, row, loop.index)))
                for each, factor in zip(its_sums, factors, strict=True):
                    ll.store(ll.add(ll.load(each), multiply_pairs(ll, x, factor)), each)
        for row, its_sums in enumerate(sums):
            for k, each in enumerate(its_sums):
                ll.store(
                    ll.sitofp(ll.load(each), FLOATS), vector(address(2, result, row, values[3]), FLOATS, k), align=4
                )

    return types.void(a, b, out, column), generate


@inline
def _round_vector(qkv: Any, token: int, start: int, size: int, out: Any, row: int) -> Any:
    """Scale a query or a key to the length `LIMIT`, round it into a row of pairs, and return the value of one step."""
    squares = fill(1e-30)
    for at in range(0, size, LANES):
        x = read(qkv, token, start + at)
        squares += x * x
    step = np.sqrt(total(squares)) / np.float32(LIMIT)
    scale = np.float32(1) / step
    for at in range(0, size, LANES):
        store_shorts(out, (row, at // 2), read(qkv, token, start + at) * scale)
    return step


@inline
def _round_values(qkv: Any, start: int, size: int, panels: Any, steps: Any) -> None:
    """Give each channel a scale of its own, and pair each token with the next."""
    tokens = len(qkv.sums)
    for at in range(0, size, LANES):
        peak = fill(1e-20)
        for token in range(tokens):
            x = read(qkv, token, start + at)
            peak = at_least(peak, at_least(x, 0 - x))
        store(steps, (at,), peak / LIMIT)
        scale = LIMIT / peak
        for token in range(0, tokens, 2):
            second = read(qkv, token + 1, start + at) if token + 1 < tokens else fill(0)
            store_pairs(
                panels, (at // COLUMNS, token // 2, at % COLUMNS), read(qkv, token, start + at) * scale, second * scale
            )


@inline
def _softmax(scores: Any, row: int, step: Any, key_steps: Any, mask: Any, weights: Any) -> Any:
    """Write a row's weights as whole numbers that add up to about `LIMIT`, and return their sum."""
    peak, sums = fill(MASKED), fill(0)
    for at in range(0, len(mask), LANES):
        score = load(scores, (row, at)) * step * load(key_steps, (at,)) + load(mask, (at,))
        store(scores, (row, at), score)
        peak = at_least(score, peak)
    top = largest(peak)
    for at in range(0, len(mask), LANES):
        weight = exp2(at_least(load(scores, (row, at)) - top, -40), fill(LOG2_E))
        store(scores, (row, at), weight)
        sums += weight
    scale, sums = np.float32(LIMIT) / total(sums), fill(0)
    for at in range(0, len(mask), LANES):
        whole = (load(scores, (row, at)) * scale + WHOLE) - WHOLE
        store_shorts(weights, (row, at // 2), whole)
        sums += whole
    return total(sums)


@serial
def _attend(qkv: Any, heads: int, mask: Any, pairs: Any, floats: Any, out: Any) -> None:
    """The scratch arrays hold one head at a time, padded with zeros to whole tiles."""
    (q, k, v, weights), (scores, mixed), (queries, width) = pairs, floats, out.shape
    size = width // heads
    query_steps, key_steps, value_steps, totals = np.zeros((4, max(len(mask), size)), np.float32)
    for start in range(0, width, size):
        for token in range(len(qkv.sums)):
            key_steps[token] = _round_vector(qkv, token, width + start, size, q, 0) * size**-0.5
            for pair in range(size // 2):
                k[token // COLUMNS, pair, token % COLUMNS] = q[0, pair]
        _round_values(qkv, 2 * width + start, size, v, value_steps)
        for first in range(0, queries, ROWS):
            rows = min(ROWS, queries - first)
            for row in range(rows):
                query_steps[row] = _round_vector(qkv, first + row, start, size, q, row)
            for panel in range(len(k)):
                _tile(q, k[panel], scores, panel * COLUMNS)  # type: ignore[call-arg]
            for row in range(rows):
                totals[row] = _softmax(scores, row, query_steps[row], key_steps, mask, weights)
            for panel in range(len(v)):
                _tile(weights, v[panel], mixed, panel * COLUMNS)  # type: ignore[call-arg]
            for row in range(rows):
                for at in range(0, size, LANES):
                    store(
                        out, (first + row, start + at), load(mixed, (row, at)) * load(value_steps, (at,)) / totals[row]
                    )


def attention(qkv: Product, heads: int, queries: int) -> np.ndarray:
    """Return softmax(q kᵀ / √size) v of all heads, for the first `queries` of one image's tokens."""
    tokens, width = len(qkv.sums), len(qkv.bias) // 3
    size, mask = width // heads, np.zeros(tokens + -tokens % LANES, np.float32)
    mask[tokens:] = MASKED
    keys, values = math.ceil(tokens / COLUMNS), math.ceil(size / COLUMNS)  # panels
    shapes = (
        (ROWS, size // 2),
        (keys, size // 2, COLUMNS),
        (values, math.ceil(tokens / 2), COLUMNS),
        (ROWS, len(mask) // 2),
    )
    pairs = tuple(torch.zeros(shape, dtype=torch.int32).numpy() for shape in shapes)  # which start at a cache line
    floats = tuple(torch.empty(ROWS, panels * COLUMNS).numpy() for panels in (keys, values))
    _attend(qkv, heads, mask, pairs, floats, out := torch.empty(queries, width).numpy())
    return out
