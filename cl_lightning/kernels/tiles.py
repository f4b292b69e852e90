"""The innermost loop of an integer matrix product: a tile of sums that stays in the vector registers."""

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cl_lightning.kernels.simd import FLOATS, INTEGERS, broadcast, multiply_pairs

IS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def add_pairs(builder: Any, sums: Any, x: Any, y: Any) -> Any:
    """Write LLVM code that adds to each lane the dot product of its two 16-bit integers."""
    return builder.add(sums, multiply_pairs(builder, x, y))


def add_quads(builder: Any, sums: Any, x: Any, y: Any) -> Any:
    """The same for four bytes, which are unsigned in x and signed in y. It takes AVX-512 VNNI."""
    kind = ir.FunctionType(INTEGERS, [INTEGERS] * 3)
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512.vpdpbusd.512"), [sums, x, y]
    )


def tile(rows: int, vectors: int, add: Callable[..., Any]) -> Any:
    """Return `multiply(a, first, panels, panel, out)`, for matrices whose 32-bit entries are what `add` takes.

    It multiplies `rows` rows of `a`, from the `first` on, by one of the `panels` (count, n, `vectors` × `LANES`). The
    sums go into the same rows of `out` and that panel's columns, as floats.
    """

    def generate(context: Any, ll: Any, signature: Any, values: Any) -> None:
        kinds, first, panel = signature.args, values[1], values[3]
        arrays = {k: context.make_array(kinds[k])(context, ll, values[k]) for k in (0, 2, 4)}
        number = first.type

        def address(k: int, *index: Any) -> Any:
            return cgutils.get_item_pointer(context, ll, kinds[k], arrays[k], index)

        def vector(pointer: Any, kind: Any, place: Any) -> Any:
            return ll.gep(ll.bitcast(pointer, kind.as_pointer()), [place])

        sums = [[cgutils.alloca_once_value(ll, INTEGERS(None)) for _ in range(vectors)] for _ in range(rows)]
        with cgutils.for_range(ll, ll.extract_value(arrays[2].shape, 1)) as loop:
            start = address(2, panel, loop.index, number(0))
            factors = [ll.load(vector(start, INTEGERS, number(k)), align=4) for k in range(vectors)]
            for row, its_sums in enumerate(sums):
                x = broadcast(ll, ll.load(address(0, ll.add(first, number(row)), loop.index)))
                for each, factor in zip(its_sums, factors, strict=True):
                    ll.store(add(ll, ll.load(each), x, factor), each)
        for row, its_sums in enumerate(sums):
            start = address(4, ll.add(first, number(row)), number(0))
            for k, each in enumerate(its_sums):
                place = ll.add(ll.mul(panel, number(vectors)), number(k))
                ll.store(ll.sitofp(ll.load(each), FLOATS), vector(start, FLOATS, place), align=4)

    def typed(typing: Any, a: Any, first: Any, panels: Any, panel: Any, out: Any) -> Any:
        return types.void(a, types.intp, panels, types.intp, out), generate

    return intrinsic(typed)
