"""A SIMD vector type for numba, and the decorators that compile this project's loops.

A `Lanes` value is WIDTH float32 numbers, each in a *lane*. Usually each lane holds a different row, or a
different point that one row is compared with. A *tile* is an array of shape (n, WIDTH), whose rows `load` and
`store` move to and from lanes. Operands of the operations below are lanes, or scalars to repeat in each lane.

numba vectorises neither `exp` nor register-blocked products by itself. These intrinsics emit portable LLVM
vector operations, which become AVX-512, AVX2 or NEON code on the machine that compiles them. No row
affects another, so its result does not depend on its neighbours in the tile.
"""

import math
import operator
import os
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import models, overload, register_model

from bigfkc.numerics.code_cache import CodeCache
from bigfkc.values import Array

# A vector fills two registers, so that a group of six sums and its operands fit in the register file.
WIDTH = 32 if "+avx512f" in os.environ.get("NUMBA_CPU_FEATURES", get_host_cpu_features()) else 16
FLOATS_PER_CACHE_LINE = 16
MIN_EXPONENT = -80.0  # `exp2` returns zero below this, to keep later products clear of subnormal numbers.

_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_INTS = ir.VectorType(ir.IntType(32), WIDTH)
_MANTISSA_BITS = 23
_SQRT_HALF_BITS = 0x3F3504F3  # √½ as a float32

# This is the Chebyshev interpolant of (2^f - 1) / f on [-1/2, 1/2], a form in which 2^0 is exactly 1.
_NODES = np.cos(np.pi * (np.arange(6) + 0.5) / 6) / 2
_EXP2 = tuple(np.polyfit(_NODES, np.expm1(_NODES * math.log(2)) / _NODES, 4).tolist())
_LOG2 = tuple(2 / (math.log(2) * odd) for odd in (7, 5, 3, 1))  # the series of atanh

# The source is read on import, since an upgrade may replace the file before anything is compiled.
_SOURCE = pkgutil.get_data(__name__, "lanes.py") or b""
_INLINED: Any = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

Lanes = Any  # The real type exists only inside compiled code.
_njit: Any = numba.njit  # Its stubs lack the options that shorten compiling by skipping unused wrappers.
_intrinsic: Any = numba.extending.intrinsic  # It drops the first parameter, which mypy cannot see.


def compiled(function: Callable[..., Any], *, allocates: bool = True) -> Any:
    """Compile on first use, without the GIL, and keep the code on disk if any cache folder is writable."""
    dispatcher = _njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=allocates)(function)
    with suppress(RuntimeError):
        dispatcher._cache = CodeCache(function, WIDTH, _SOURCE)
    return dispatcher


def in_place(function: Callable[..., Any]) -> Any:
    """Like `compiled`, for a function that allocates no arrays. It compiles in about half the time."""
    return compiled(function, allocates=False)


inlined = _njit(error_model="numpy", **_INLINED)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


_LANES = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, front: Any) -> None:
        super().__init__(manager, front, _FLOATS)


def _broadcast(builder: Any, scalar: Any, kind: Any) -> Any:
    first = builder.insert_element(kind(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _constant_ints(value: int) -> Any:
    return _INTS([value] * WIDTH)


def _define_intrinsic(emit: Callable[..., Any], result: Any = _LANES) -> Any:
    """Return an intrinsic of one to three operands, whose code comes from `emit(builder, *operands)`."""

    def specialise(*kinds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
            def as_lanes(value: Any, kind: Any) -> Any:
                if kind == _LANES:
                    return value
                return _broadcast(builder, context.cast(builder, value, kind, types.float32), _FLOATS)

            return emit(builder, *map(as_lanes, operands, signature.args))

        return result(*kinds), generate

    # numba needs a function with exactly as many parameters as the intrinsic has.
    by_arity = {
        1: lambda context, a: specialise(a),
        2: lambda context, a, b: specialise(a, b),
        3: lambda context, a, b, c: specialise(a, b, c),
    }
    return _intrinsic(by_arity[emit.__code__.co_argcount - 1])


def _call_llvm(builder: Any, name: str, *operands: Any) -> Any:
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * len(operands))
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f32")
    return builder.call(function, operands)


def _emit_any_below(builder: Any, a: Any, b: Any) -> Any:
    mask = builder.bitcast(builder.fcmp_ordered("<", a, b), ir.IntType(WIDTH))
    return builder.icmp_unsigned("!=", mask, mask.type(0))


def _emit_exponent(builder: Any, a: Any) -> Any:
    """Approximate round(log2(a)). Offsetting the bits carries into the exponent at a mantissa of √2."""
    bits = builder.sub(builder.bitcast(a, _INTS), _constant_ints(_SQRT_HALF_BITS))
    return builder.ashr(bits, _constant_ints(_MANTISSA_BITS))


def _emit_ldexp(builder: Any, a: Any, whole: Any) -> Any:
    """Compute a * 2^whole by adding to the bits of the exponent."""
    shifted = builder.shl(builder.fptosi(whole, _INTS), _constant_ints(_MANTISSA_BITS))
    return builder.bitcast(builder.add(builder.bitcast(a, _INTS), shifted), _FLOATS)


def _call_reduction(builder: Any, name: str, result: Any, *operands: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.{name}")
    return builder.call(function, operands, **flags)


def _emit_reduce_min(builder: Any, a: Any) -> Any:
    """Compare the lanes as integers, since positive floats are ordered as their bits are."""
    bits = _call_reduction(builder, f"smin.v{WIDTH}i32", ir.IntType(32), builder.bitcast(a, _INTS))
    return builder.bitcast(bits, ir.FloatType())


def _emit_reduce_sum(builder: Any, a: Any) -> Any:
    zero = ir.FloatType()(0)
    return _call_reduction(builder, f"fadd.v{WIDTH}f32", ir.FloatType(), zero, a, fastmath=("reassoc",))


def _emit_add_integers(builder: Any, a: Any, b: Any) -> Any:
    return builder.bitcast(builder.add(builder.bitcast(a, _INTS), builder.bitcast(b, _INTS)), _FLOATS)


def _emit_add_pair_products(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    """Each lane of a and b holds two int16. LLVM makes this `vpdpwssd`, `vpmaddwd` or NEON's `smull`."""
    narrow, wide = (ir.VectorType(ir.IntType(bits), 2 * WIDTH) for bits in (16, 32))
    products = builder.mul(*(builder.sext(builder.bitcast(each, narrow), wide) for each in (a, b)))
    evens, odds = (_INTS(list(range(first, 2 * WIDTH, 2))) for first in (0, 1))
    pairs = builder.add(*(builder.shuffle_vector(products, products, picks) for picks in (evens, odds)))
    return _emit_add_integers(builder, sums, pairs)


def _emit_select(builder: Any, comparison: str, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    return builder.select(builder.fcmp_ordered(comparison, a, b), if_true, if_false)


# These work on each lane separately.
splat = _define_intrinsic(lambda builder, a: a)  # Repeats a scalar in every lane.
fma = _define_intrinsic(lambda builder, a, b, c: _call_llvm(builder, "fmuladd", a, b, c))  # a * b + c
sqrt = _define_intrinsic(lambda builder, a: _call_llvm(builder, "sqrt", a))
lanewise_min = _define_intrinsic(lambda builder, a, b: _emit_select(builder, "<", a, b, a, b))
lanewise_max = _define_intrinsic(lambda builder, a, b: _emit_select(builder, ">", a, b, a, b))
keep_if_above = _define_intrinsic(lambda builder, a, b, other: _emit_select(builder, ">", a, b, a, other))
_zero_below = _define_intrinsic(lambda builder, a, b, c: _emit_select(builder, "<", a, b, _FLOATS(None), c))
_rint = _define_intrinsic(lambda builder, a: _call_llvm(builder, "rint", a))
_ldexp = _define_intrinsic(_emit_ldexp)
_exponent = _define_intrinsic(lambda builder, a: builder.sitofp(_emit_exponent(builder, a), _FLOATS))

# These reduce all the lanes to one scalar.
any_below = _define_intrinsic(_emit_any_below, types.boolean)
reduce_min = _define_intrinsic(_emit_reduce_min, types.float32)
reduce_sum = _define_intrinsic(_emit_reduce_sum, types.float32)

# These take lanes whose bits are integers.
add_integers = _define_intrinsic(_emit_add_integers)
add_pair_products = _define_intrinsic(_emit_add_pair_products)
integers_to_floats = _define_intrinsic(lambda builder, a: builder.sitofp(builder.bitcast(a, _INTS), _FLOATS))


def _define_operator(symbol: Callable[..., Any], emit: Callable[..., Any]) -> None:
    operation = _define_intrinsic(emit)

    def apply(a: Any, b: Any) -> Any:
        return operation(a, b)

    def choose_implementation(a: Any, b: Any) -> Any:
        return apply if _LANES in (a, b) else None

    overload(symbol, jit_options=_INLINED)(choose_implementation)


_define_operator(operator.add, lambda builder, a, b: builder.fadd(a, b))
_define_operator(operator.sub, lambda builder, a, b: builder.fsub(a, b))
_define_operator(operator.mul, lambda builder, a, b: builder.fmul(a, b))
_define_operator(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))


def _emit_row_address(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, operands[0]).data
    return builder.gep(builder.bitcast(data, _FLOATS.as_pointer()), [operands[1]])


@_intrinsic
def load(context: Any, tile: Any, row: Any) -> Any:
    """Return one row of a C-ordered float32 array of shape (n, WIDTH)."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return builder.load(_emit_row_address(context, builder, signature, operands), align=4)

    return _LANES(tile, types.intp), generate


@_intrinsic
def store(context: Any, tile: Any, row: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        builder.store(operands[2], _emit_row_address(context, builder, signature, operands), align=4)

    return types.void(tile, types.intp, _LANES), generate


def _interleave(builder: Any, a: Any, b: Any, picks: tuple[int, ...]) -> Any:
    """Shuffle every four lanes alike, which is one instruction. Picks 0 to 3 are a's, and 4 to 7 are b's."""
    lanes = [start + pick % 4 + WIDTH * (pick // 4) for start in range(0, WIDTH, 4) for pick in picks]
    return builder.shuffle_vector(a, b, _INTS(lanes))


@_intrinsic
def load_four_columns(context: Any, rows: Any, numbers: Any, first: Any, column: Any) -> Any:
    """Load four adjacent columns of the float32 rows numbers[first : first + WIDTH], each one as lanes."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        def address_in(operand: int, *index: Any) -> Any:
            array = context.make_array(signature.args[operand])(context, builder, operands[operand])
            return cgutils.get_item_pointer(context, builder, signature.args[operand], array, index)

        def load_four(lane: int) -> Any:
            first, column = operands[2:]
            row = builder.load(address_in(1, builder.add(first, first.type(lane))))
            address = address_in(0, builder.zext(row, column.type), column)
            four_floats = ir.VectorType(ir.FloatType(), 4)
            return builder.load(builder.bitcast(address, four_floats.as_pointer()), align=4)

        def concatenate(lanes: range) -> Any:
            if len(lanes) == 1:
                return load_four(lanes[0])
            half = len(lanes) // 2
            length = 4 * len(lanes)
            picks = ir.VectorType(ir.IntType(32), length)(list(range(length)))
            return builder.shuffle_vector(concatenate(lanes[:half]), concatenate(lanes[half:]), picks)

        # Two rounds of shuffles transpose every square of four rows and four columns.
        a, b, c, d = (concatenate(range(lane, WIDTH, 4)) for lane in range(4))
        columns = [
            _interleave(builder, _interleave(builder, a, b, half), _interleave(builder, c, d, half), pair)
            for half in ((0, 4, 1, 5), (2, 6, 3, 7))
            for pair in ((0, 1, 4, 5), (2, 3, 6, 7))
        ]
        return context.make_tuple(builder, signature.return_type, columns)

    return types.UniTuple(_LANES, 4)(rows, numbers, types.intp, types.intp), generate


@_intrinsic
def prefetch(context: Any, rows: Any, row: Any) -> Any:
    """Start to bring the beginning of a row into the cache."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        array = context.make_array(rows)(context, builder, operands[0])
        flag = ir.IntType(32)
        start = cgutils.get_item_pointer(context, builder, rows, array, [operands[1], operands[1].type(0)])
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # The flags ask for a read, with moderate locality, into the data cache.
        builder.call(function, [builder.bitcast(start, cgutils.voidptr_t), flag(0), flag(2), flag(1)])

    return types.void(rows, types.intp), generate


def _define_tagging(offsets: list[int]) -> Any:
    """Return an intrinsic `(value, tag, mask)` that writes `tag + offsets[lane]` into the bits under `mask`.

    These are the low bits of a positive value, so sorting such values carries their tags along.
    """

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        value, tag, mask = operands
        kept = builder.and_(builder.bitcast(value, _INTS), _broadcast(builder, builder.not_(mask), _INTS))
        tags = builder.add(_broadcast(builder, tag, _INTS), _INTS(offsets))
        return builder.bitcast(builder.or_(kept, tags), _FLOATS)

    return _intrinsic(lambda context, value, tag, mask: (_LANES(_LANES, types.int32, types.int32), generate))


set_tag = _define_tagging([0] * WIDTH)
set_consecutive_tags = _define_tagging(list(range(WIDTH)))


@inlined
def exp2(x: Lanes) -> Lanes:
    """Return 2^x for x < 127, to a relative error of 3e-7."""
    whole = _rint(x)
    f = x - whole
    series = fma(fma(fma(fma(fma(f, _EXP2[0], _EXP2[1]), f, _EXP2[2]), f, _EXP2[3]), f, _EXP2[4]), f, 1.0)
    return _zero_below(x, MIN_EXPONENT, _ldexp(series, whole))


@inlined
def log2(x: Lanes) -> Lanes:
    """Return the base-2 logarithm of a positive normal number."""
    whole = _exponent(x)
    mantissa = _ldexp(x, 0.0 - whole)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    s2 = s * s
    return fma(s, fma(fma(fma(s2, _LOG2[0], _LOG2[1]), s2, _LOG2[2]), s2, _LOG2[3]), whole)


@inlined
def new_tile(rows: int) -> Array:
    """Return zeros of shape (rows, WIDTH) that start on a cache-line boundary."""
    buffer = np.zeros(rows * WIDTH + FLOATS_PER_CACHE_LINE, np.float32)
    misalignment = np.int64(buffer.ctypes.data % 64) // 4  # in floats
    skip = (FLOATS_PER_CACHE_LINE - misalignment) % FLOATS_PER_CACHE_LINE
    return buffer[skip : skip + rows * WIDTH].reshape((rows, WIDTH))


aligned_tile = new_tile.py_func  # Call this from Python, where `new_tile` would be compiled in every run.


def pack_lanes(points: Array) -> Array:
    """Return a tile (n_groups * n_coordinates, WIDTH) of groups of WIDTH points, each point in a lane."""
    n_coordinates = points.shape[1]
    padded = np.pad(points, ((0, -len(points) % WIDTH), (0, 0))).reshape(-1, WIDTH, n_coordinates)
    table = aligned_tile(len(padded) * n_coordinates)
    table.reshape(len(padded), -1, WIDTH)[:] = padded.transpose(0, 2, 1)
    return table


@inlined
def copy_into_lanes(rows: Array, first: int, tile: Array) -> None:
    """Transpose up to WIDTH rows into the tile. Lanes past the last row keep their old values."""
    for lane in range(min(WIDTH, len(rows) - first)):
        for column in range(rows.shape[1]):
            tile[column, lane] = rows[np.uintp(first + lane), column]


@inlined
def copy_from_lanes(tile: Array, rows: Array, first: int) -> None:
    """Transpose the tile into up to WIDTH rows, starting at row `first`."""
    for lane in range(min(WIDTH, len(rows) - first)):
        for column in range(rows.shape[1]):
            rows[np.uintp(first + lane), column] = tile[column, lane]
