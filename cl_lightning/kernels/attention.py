"""Self-attention over one image's tokens, on one core.

Both products are in 16-bit integers, which VNNI multiplies twice as fast as floats, and the softmax is in float32.
"""

import math
from typing import Any

import numpy as np

from cl_lightning.kernels.int8 import Product, read
from cl_lightning.kernels.simd import (
    LANES,
    LOG2_E,
    aligned,
    at_least,
    fill,
    inline,
    largest,
    load,
    magnitude,
    rough_exp2,
    serial,
    store,
    store_pairs,
    store_shorts,
    total,
    whole,
)
from cl_lightning.kernels.tiles import IS_AVX512, add_pairs, tile

# A tile of a product is as large as the registers hold: AVX-512 has 32 of `LANES` sums, and AVX2 has room for eight.
ROWS, VECTORS = (12, 2) if IS_AVX512 else (6, 1)
COLUMNS = VECTORS * LANES
LIMIT = 32_000  # queries and keys are scaled to this length, so that no score overflows
WEIGHT_BITS = 13  # a row's largest weight is 2 to this power
VALUES_SUM = 0.9 * 2 ** (31 - WEIGHT_BITS)  # of a channel's magnitudes over all tokens, so that no sum overflows
MASKED = -1e9  # the score of a key that only pads the last vector
_multiply_tile = tile(ROWS, VECTORS, add_pairs)


@inline
def _round_vectors(qkv: Any, first: int, count: int, start: int, size: int, out: Any, steps: Any) -> None:
    """Scale queries or keys to the length `LIMIT`, and round each into a row of pairs."""
    for row in range(count):
        squares = fill(1e-30)
        for at in range(0, size, LANES):
            x = read(qkv, first + row, start + at)
            squares += x * x
        steps[row] = np.sqrt(total(squares)) / np.float32(LIMIT)
    for row in range(count):
        scale = np.float32(1) / steps[row]
        for at in range(0, size, LANES):
            store_shorts(out, (row, at >> 1), read(qkv, first + row, start + at) * scale)


@inline
def _round_values(qkv: Any, tokens: int, start: int, size: int, panels: Any, steps: Any) -> None:
    """Give each channel a scale of its own, and pair each token with the next."""
    for at in range(0, size, LANES):
        peak, sums = fill(1e-20), fill(0)
        for token in range(tokens):
            x = magnitude(read(qkv, token, start + at))
            peak, sums = at_least(peak, x), sums + x
        step = at_least(peak / LIMIT, sums / VALUES_SUM)
        store(steps, (at,), step)
        scale, panel, column = 1 / step, at // COLUMNS, at % COLUMNS
        for token in range(0, tokens, 2):
            second = read(qkv, token + 1, start + at) if token + 1 < tokens else fill(0)
            store_pairs(panels, (panel, token >> 1, column), read(qkv, token, start + at) * scale, second * scale)


@inline
def _softmax(scores: Any, rows: int, steps: Any, key_steps: Any, offsets: Any, weights: Any, totals: Any) -> None:
    """Write each row's weights as whole numbers, and their sum into `totals`. Scores are logarithms to the base 2."""
    for row in range(rows):
        peak, step = fill(MASKED), steps[row]
        for at in range(0, len(offsets), LANES):
            score = load(scores, (row, at)) * step * load(key_steps, (at,)) + load(offsets, (at,))
            store(scores, (row, at), score)
            peak = at_least(score, peak)
        totals[row] = largest(peak) - np.float32(WEIGHT_BITS)
    for row in range(rows):
        top, sums = totals[row], fill(0)
        for at in range(0, len(offsets), LANES):
            weight = rough_exp2(at_least(load(scores, (row, at)) - top, -2))
            store_shorts(weights, (row, at >> 1), weight)
            sums += whole(weight)
        totals[row] = total(sums)


@serial
def _attend(qkv: Any, heads: int, begin: int, offsets: Any, pairs: Any, floats: Any, out: Any) -> None:
    """The scratch arrays hold one head at a time, padded with zeros to whole tiles."""
    (q, k, v, weights), (scores, mixed, steps), (queries, width) = pairs, floats, out.shape
    size, tokens = width // heads, len(qkv.steps)
    query_steps, key_steps, value_steps, totals = steps[0], steps[1], steps[2], steps[3]
    for start in range(0, width, size):
        for first in range(0, tokens, COLUMNS):
            count, panel = min(COLUMNS, tokens - first), first // COLUMNS
            _round_vectors(qkv, first, count, width + start, size, q, query_steps)
            for row in range(count):
                key_steps[first + row] = query_steps[row] * (LOG2_E / math.sqrt(size))
                for pair in range(size // 2):
                    k[panel, pair, row] = q[row, pair]
        _round_values(qkv, tokens, 2 * width + start, size, v, value_steps)
        for first in range(0, queries, ROWS):
            rows = min(ROWS, queries - first)
            _round_vectors(qkv, begin + first, rows, start, size, q, query_steps)
            for panel in range(len(k)):
                _multiply_tile(q, 0, k, panel, scores)
            _softmax(scores, rows, query_steps, key_steps, offsets, weights, totals)
            for panel in range(len(v)):
                _multiply_tile(weights, 0, v, panel, mixed)
            for row in range(rows):
                scale = np.float32(1) / totals[row]
                for at in range(0, size, LANES):
                    store(out, (first + row, start + at), load(mixed, (row, at)) * load(value_steps, (at,)) * scale)


def attention(qkv: Product, heads: int, queries: range, bias: np.ndarray | float = 0) -> np.ndarray:
    """Return softmax(q kᵀ / √size + `bias`) v of all heads, for some of one image's tokens as `queries`."""
    tokens, width = len(qkv.steps), qkv.columns.shape[1] // 3
    size, offsets = width // heads, aligned(tokens + -tokens % LANES)
    offsets[:tokens], offsets[tokens:] = bias * LOG2_E, MASKED
    keys, values = math.ceil(tokens / COLUMNS), math.ceil(size / COLUMNS)  # panels
    shapes = (
        (COLUMNS, size // 2),
        (keys, size // 2, COLUMNS),
        (values, math.ceil(tokens / 2), COLUMNS),
        (ROWS, len(offsets) // 2),
    )
    pairs = tuple(aligned(*shape, is_zero=True).view(np.int32) for shape in shapes)
    steps = aligned(4, max(keys, values) * COLUMNS, is_zero=True)
    floats = aligned(ROWS, keys * COLUMNS), aligned(ROWS, values * COLUMNS), steps
    _attend(qkv, heads, queries.start, offsets, pairs, floats, out := aligned(len(queries), width))
    return out
