"""Self-attention over a few hundred tokens, in float32 on one core. It takes a third of the time of PyTorch's."""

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
    LANES,
    LOG2_E,
    at_least,
    broadcast,
    exp2,
    fill,
    largest,
    load,
    store,
    total,
)

# A tile of a product is as large as the registers hold: AVX-512 has 32 of `LANES` floats, and AVX2 has room for eight.
ROWS, VECTORS = (12, 2) if torch.backends.cpu.get_cpu_capability() == "AVX512" else (6, 1)
COLUMNS = VECTORS * LANES
MASKED = -1e4  # the score of a key that only pads the last tile


@intrinsic
def _tile(typing: Any, a: Any, b: Any, out: Any, column: Any) -> Any:
    """Write `a` (`ROWS`, ≥ n) times `b` (n, `COLUMNS`) into `out`, from `column` on."""

    def generate(context: Any, ll: Any, signature: Any, values: Any) -> None:
        kinds = signature.args
        left, right, result = (context.make_array(kinds[k])(context, ll, values[k]) for k in range(3))

        def address(k: int, array: Any, *index: Any) -> Any:
            places = [context.get_constant(types.intp, x) if isinstance(x, int) else x for x in index]
            return cgutils.get_item_pointer(context, ll, kinds[k], array, places)

        def vector(pointer: Any, number: int) -> Any:
            return ll.gep(ll.bitcast(pointer, FLOATS.as_pointer()), [context.get_constant(types.intp, number)])

        sums = [[cgutils.alloca_once_value(ll, FLOATS(None)) for _ in range(VECTORS)] for _ in range(ROWS)]
        with cgutils.for_range(ll, ll.extract_value(right.shape, 0)) as loop:
            factors = [ll.load(vector(address(1, right, loop.index, 0), k), align=4) for k in range(VECTORS)]
            for row, its_sums in enumerate(sums):
                x = broadcast(ll, ll.load(address(0, left, row, loop.index)))
                for each, factor in zip(its_sums, factors, strict=True):
                    ll.store(ll.fadd(ll.load(each), ll.fmul(x, factor, flags=["contract"]), flags=["contract"]), each)
        for row, its_sums in enumerate(sums):
            for k, each in enumerate(its_sums):
                ll.store(ll.load(each), vector(address(2, result, row, values[3]), k), align=4)

    return types.void(a, b, out, column), generate


@serial
def _attend(qkv: Any, heads: int, prior: Any, q: Any, k: Any, v: Any, scores: Any, mixed: Any, out: Any) -> None:
    """`q`, and the panels `k` and `v`, hold one head at a time, padded with zeros to whole tiles."""
    tokens, (queries, width) = len(qkv.sums), out.shape
    size, key, sums = width // heads, np.empty(LANES, np.float32), np.empty(ROWS, np.float32)
    for start in range(0, width, size):
        for token in range(tokens):
            for at in range(0, size, LANES):
                if token < queries:
                    store(q, (token, at), read(qkv, token, start + at) * size**-0.5)
                store(key, (0,), read(qkv, token, width + start + at))
                for lane in range(LANES):
                    k[token // COLUMNS, at + lane, token % COLUMNS] = key[lane]
                store(v, (at // COLUMNS, token, at % COLUMNS), read(qkv, token, 2 * width + start + at))
        for first in range(0, queries, ROWS):
            rows = min(ROWS, queries - first)
            for panel in range(len(k)):
                _tile(q[first:], k[panel], scores, panel * COLUMNS)  # type: ignore[call-arg]
            for row in range(rows):
                peak, weights = fill(MASKED), fill(0)
                for at in range(0, tokens, LANES):
                    peak = at_least(load(scores, (row, at)) + load(prior, (at,)), peak)
                top = largest(peak)
                for at in range(0, tokens, LANES):
                    weight = exp2(at_least(load(scores, (row, at)) + load(prior, (at,)) - top, -40), fill(LOG2_E))
                    store(scores, (row, at), weight)
                    weights += weight
                sums[row] = total(weights)
            for panel in range(len(v)):
                _tile(scores, v[panel], mixed, panel * COLUMNS)  # type: ignore[call-arg]
            for row in range(rows):
                for at in range(0, size, LANES):
                    store(out, (first + row, start + at), load(mixed, (row, at)) / sums[row])


def _zeros(*shape: int) -> np.ndarray:
    return torch.zeros(shape).numpy()  # which, unlike NumPy's, start at a cache line


def attention(qkv: Product, heads: int, queries: int) -> np.ndarray:
    """Return softmax(q kᵀ / √size) v of all heads, for the first `queries` of one image's tokens."""
    tokens, width = len(qkv.sums), len(qkv.bias) // 3
    size, prior = width // heads, np.zeros(tokens + LANES, np.float32)
    prior[tokens:] = MASKED
    k, v = _zeros(math.ceil(tokens / COLUMNS), size, COLUMNS), _zeros(math.ceil(size / COLUMNS), tokens, COLUMNS)
    scratch = _zeros(queries + ROWS, size), k, v, _zeros(ROWS, len(k) * COLUMNS), _zeros(ROWS, len(v) * COLUMNS)
    _attend(qkv, heads, prior, *scratch, out := torch.empty(queries, width).numpy())
    return out
