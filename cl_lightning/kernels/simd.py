"""Sixteen floats that numba treats as one number, and that LLVM maps onto the CPU's vector registers.

Loops that are left to the auto-vectoriser are a third slower, since they keep in memory what could stay in registers.
"""

import ctypes
import inspect
import math
import operator
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from platformdirs import user_cache_dir

LANES = 16
FLOATS, INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
LOG2_E = 1 / math.log(2)
WHOLE = 1.5 * 2**23  # a sum with it is rounded to a whole number, which its lowest bits then hold
ROUNDER = WHOLE + 127  # a sum with it is a whole number, whose lowest bits are a float's exponent
SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
inline = njit(forceinline=True)


def kernel(function: Callable[..., None], **options: Any) -> Any:
    """Compile and cache a kernel. numba watches its own file only, so its other inputs go into its name."""
    function.__qualname__ += f"_{SOURCES:x}_{torch.backends.cpu.get_cpu_capability()}"
    jit = partial(njit, error_model="numpy", **(options or {"parallel": True}))
    # Beside the source, the cache would outlive `pip uninstall`, and its folder would hide the next install.
    config: Any = numba.config
    chosen, config.CACHE_DIR = config.CACHE_DIR, config.CACHE_DIR or f"{user_cache_dir('cl-lightning')}/numba"
    try:
        return jit(cache=True)(function)
    except RuntimeError:  # no folder can be written, as in a read-only container
        return jit()(function)
    finally:
        config.CACHE_DIR = chosen


# On one core, and without counting references, which takes an atomic instruction each time that an array is passed on.
serial = partial(kernel, nogil=True, _nrt=False)


def aligned(*shape: int, is_zero: bool = False) -> np.ndarray:
    """Return floats that start at a cache line, as NumPy's need not. A vector across two lines takes twice as long.

    PyTorch's would do, but it lets go of the interpreter's lock for each, and then has to queue for it.
    """
    memory = (np.zeros if is_zero else np.empty)(math.prod(shape) + LANES, np.float32)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))
    return np.ndarray(shape, np.float32, memory, -address % (4 * LANES))


class Lanes(types.Type):
    """numba's type of such a vector. It has `+`, `-`, `*` and `/`, also with a number, which fills all lanes."""


VECTOR = Lanes("lanes")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


def broadcast(builder: Any, number: Any) -> Any:
    """Write LLVM code that fills a vector with a number of 32 bits."""
    first = builder.insert_element(ir.VectorType(number.type, LANES)(None), number, INTEGERS.element(0))
    return builder.shuffle_vector(first, first, INTEGERS(None))


def multiply_pairs(builder: Any, x: Any, y: Any) -> Any:
    """Write LLVM code for the dot product of the two 16-bit integers in each lane. It becomes one instruction."""
    pairs, wide = (ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (16, 32))
    product = builder.mul(*(builder.sext(builder.bitcast(each, pairs), wide) for each in (x, y)))
    return builder.add(*(builder.shuffle_vector(product, product, INTEGERS([*range(k, 2 * LANES, 2)])) for k in (0, 1)))


def _instruction(emit: Callable[..., Any], result: Any = VECTOR) -> Any:
    """Turn `emit(builder, *vectors)`, which writes LLVM code, into a function of vectors or numbers."""

    def vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
        return value if kind == VECTOR else broadcast(builder, context.cast(builder, value, kind, types.float32))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *(vector(context, builder, *each) for each in zip(values, signature.args, strict=True)))

    def typed(typing: Any, *kinds: Any) -> Any:
        return result(*kinds), generate

    typed.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
    return intrinsic(typed)


def _call(builder: Any, name: str, result: Any, *values: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, values, **options)


def _define(name: str, *symbols: Any) -> None:
    """A product and a sum may fuse, but nothing is reordered, and a NaN gets through."""
    function = _instruction(lambda ll, x, y: getattr(ll, name)(x, y, flags=["contract"]))
    for symbol in symbols:
        overload(symbol)(lambda x, y: (lambda x, y: function(x, y)) if VECTOR in (x, y) else None)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub)
_define("fmul", operator.mul, operator.imul)
_define("fdiv", operator.truediv)
fill = _instruction(lambda ll, x: x)
total = _instruction(
    lambda ll, x: _call(ll, "vector.reduce.fadd", FLOATS.element, FLOATS.element(-0.0), x, fastmath=["reassoc"]),
    types.float32,
)
largest = _instruction(
    lambda ll, x: _call(ll, "vector.reduce.fmax", FLOATS.element, x, fastmath=["nnan"]), types.float32
)
_fma = _instruction(lambda ll, x, y, z: _call(ll, "fmuladd", FLOATS, x, y, z))
magnitude = _instruction(lambda ll, x: _call(ll, "fabs", FLOATS, x))
whole = _instruction(lambda ll, x: ll.fsub(ll.fadd(x, FLOATS([WHOLE] * LANES)), FLOATS([WHOLE] * LANES)))
at_least = _instruction(lambda ll, x, low: ll.select(ll.fcmp_ordered(">", low, x), low, x))
at_most = _instruction(lambda ll, x, high: ll.select(ll.fcmp_ordered("<", high, x), high, x))
_as_exponent = _instruction(lambda ll, x: ll.bitcast(ll.shl(ll.bitcast(x, INTEGERS), INTEGERS([23] * LANES)), FLOATS))


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind, index_kinds = signature.args[:2]
    indices = zip(cgutils.unpack_tuple(builder, values[1]), index_kinds, strict=True)
    places = [context.cast(builder, index, its_kind, types.intp) for index, its_kind in indices]
    first = cgutils.get_item_pointer(
        context, builder, kind, context.make_array(kind)(context, builder, values[0]), places
    )
    return builder.bitcast(first, FLOATS.as_pointer())


@intrinsic
def _load(typing: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=4)

    return VECTOR(array, index), generate


@intrinsic
def _store(typing: Any, array: Any, index: Any, x: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values), align=4)

    return types.void(array, index, x), generate


def _rounded(builder: Any, x: Any, bits: int) -> Any:
    whole = builder.bitcast(builder.fadd(x, FLOATS([WHOLE] * LANES)), INTEGERS)
    return builder.trunc(whole, ir.VectorType(ir.IntType(bits), LANES))


def _rounding_store(bits: int) -> Any:
    """Return a function like `store`, which rounds the floats to integers of this size."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        x = _rounded(builder, values[2], bits)
        builder.store(x, builder.bitcast(_address(context, builder, signature, values), x.type.as_pointer()), align=1)

    return intrinsic(lambda typing, array, index, x: (types.void(array, index, x), generate))


@intrinsic
def _store_pairs(typing: Any, array: Any, index: Any, first: Any, second: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        low, high = (builder.zext(_rounded(builder, x, 16), INTEGERS) for x in values[2:])
        pairs = builder.or_(low, builder.shl(high, INTEGERS([16] * LANES)))
        builder.store(builder.bitcast(pairs, FLOATS), _address(context, builder, signature, values), align=4)

    return types.void(array, index, first, second), generate


store_bytes, store_shorts = _rounding_store(8), _rounding_store(16)
store_pairs: Any = _store_pairs  # rounds two vectors to 16 bits, and stores each lane's two side by side
load: Any = _load  # load(array, index): the floats from a tuple `index` on, along a contiguous last axis
store: Any = _store  # store(array, index, vector)

# 2ˣ on [−½, ½], to 7e-6: the interpolant at Chebyshev's points of (2ˣ − 1) / x, so that 2⁰ is exactly 1.
_FIT = np.polynomial.Chebyshev.interpolate(lambda x: np.expm1(x * math.log(2)) / x, 3, domain=[-0.5, 0.5])
P1, P2, P3, P4 = _FIT.convert(kind=np.polynomial.Polynomial).coef
_ROUGH_FIT = np.polynomial.Chebyshev.interpolate(np.exp2, 3, domain=[-0.5, 0.5])  # to 1e-4
R0, R1, R2, R3 = _ROUGH_FIT.convert(kind=np.polynomial.Polynomial).coef


@inline
def exp2(x: Any, y: Any) -> Any:
    """Return 2ˣʸ: a polynomial for the fraction, and the whole part put into the exponent. It never gets denormal."""
    rounded = _fma(x, y, ROUNDER)
    f = _fma(x, y, ROUNDER - rounded)
    power = _as_exponent(at_most(at_least(rounded, ROUNDER - 60), ROUNDER + 128))
    return power * (1 + f * (P1 + f * (P2 + f * (P3 + f * P4))))


@inline
def rough_exp2(x: Any) -> Any:
    """Return 2ˣ for a result that is rounded to integers. The caller keeps x between −126 and 127."""
    rounded = x + ROUNDER
    f = x - (rounded - ROUNDER)
    return _as_exponent(rounded) * (R0 + f * (R1 + f * (R2 + f * R3)))


@inline
def sigmoid(x: Any) -> Any:
    return 1 / (1 + exp2(x, fill(-LOG2_E)))


@inline
def softplus(x: Any) -> Any:
    """max(x, 0) + log(1 + z) with z = exp(−|x|), where the log is the series of 2 artanh(z / (2 + z))."""
    z = exp2(at_least(x, 0 - x), fill(-LOG2_E))
    s = z / (2 + z)
    q = s * s
    return at_least(x, 0) + s * (2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9)))))
