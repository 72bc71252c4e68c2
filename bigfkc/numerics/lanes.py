"""A vector of float32 values for compiled code: one row of data to a lane, or one point that it is met with.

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

# Two registers, so that a group of six sums and its operands fit in the register file.
WIDTH = 32 if "+avx512f" in os.environ.get("NUMBA_CPU_FEATURES", get_host_cpu_features()) else 16
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), WIDTH), ir.VectorType(ir.IntType(32), WIDTH)
# Read on import, since an upgrade may replace the file before anything is compiled.
_SOURCE = pkgutil.get_data(__name__, "lanes.py") or b""

Lanes = Any  # exists only inside compiled code
_njit: Any = numba.njit  # its stubs lack the options that skip unused wrappers, and so shorten compiling
_INLINED: Any = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def compiled(function: Callable[..., Any], *, allocates: bool = True) -> Any:
    """Compile on first use, without the GIL, and keep the code on disk if any cache folder is writable."""
    dispatcher = _njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=allocates)(function)
    with suppress(RuntimeError):
        dispatcher._cache = CodeCache(function, WIDTH, _SOURCE)
    return dispatcher


def in_place(function: Callable[..., Any]) -> Any:
    """`compiled`, for a function that is given all its arrays. It compiles in about half the time."""
    return compiled(function, allocates=False)


intrinsic: Any = numba.extending.intrinsic  # untyped: it drops the first parameter, which mypy cannot see
inlined = _njit(error_model="numpy", **_INLINED)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


_LANES = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, front: Any) -> None:
        super().__init__(manager, front, _FLOATS)


def _spread(builder: Any, scalar: Any, kind: Any) -> Any:
    first = builder.insert_element(kind(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _ints(value: int) -> Any:
    return _INTS([value] * WIDTH)


def _lanewise(emit: Callable[..., Any], result: Any = _LANES) -> Any:
    """An intrinsic of one to three operands, each of them lanes or a scalar to repeat in every lane."""

    def typed(*kinds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
            def widened(value: Any, kind: Any) -> Any:
                if kind == _LANES:
                    return value
                return _spread(builder, context.cast(builder, value, kind, types.float32), _FLOATS)

            return emit(builder, *map(widened, operands, signature.args))

        return result(*kinds), generate

    by_operands = {
        1: lambda context, a: typed(a),
        2: lambda context, a, b: typed(a, b),
        3: lambda context, a, b, c: typed(a, b, c),
    }
    return intrinsic(by_operands[emit.__code__.co_argcount - 1])


def _call(builder: Any, name: str, *operands: Any) -> Any:
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * len(operands))
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f32")
    return builder.call(function, operands)


def _any_below(builder: Any, a: Any, b: Any) -> Any:
    mask = builder.bitcast(builder.fcmp_ordered("<", a, b), ir.IntType(WIDTH))
    return builder.icmp_unsigned("!=", mask, mask.type(0))


def _exponent(builder: Any, a: Any) -> Any:
    """round(log2(a)), near enough: adding to the bits carries into the exponent at a mantissa of √2."""
    return builder.ashr(builder.sub(builder.bitcast(a, _INTS), _ints(0x3F3504F3)), _ints(23))


def _times_power_of_two(builder: Any, a: Any, whole: Any) -> Any:
    shifted = builder.shl(builder.fptosi(whole, _INTS), _ints(23))
    return builder.bitcast(builder.add(builder.bitcast(a, _INTS), shifted), _FLOATS)


def _reduced(builder: Any, name: str, result: Any, *operands: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.{name}")
    return builder.call(function, operands, **flags)


def _least(builder: Any, a: Any) -> Any:
    """Positive floats are ordered as their bits are."""
    bits = _reduced(builder, f"smin.v{WIDTH}i32", ir.IntType(32), builder.bitcast(a, _INTS))
    return builder.bitcast(bits, ir.FloatType())


def _total(builder: Any, a: Any) -> Any:
    return _reduced(builder, f"fadd.v{WIDTH}f32", ir.FloatType(), ir.FloatType()(0), a, fastmath=("reassoc",))


def _add_integers(builder: Any, a: Any, b: Any) -> Any:
    return builder.bitcast(builder.add(builder.bitcast(a, _INTS), builder.bitcast(b, _INTS)), _FLOATS)


def _add_pair_products(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    """Each lane of a and b holds two int16. LLVM makes this `vpdpwssd`, `vpmaddwd` or NEON's `smull`."""
    narrow, wide = (ir.VectorType(ir.IntType(bits), 2 * WIDTH) for bits in (16, 32))
    products = builder.mul(*(builder.sext(builder.bitcast(each, narrow), wide) for each in (a, b)))
    evens, odds = (_INTS(list(range(first, 2 * WIDTH, 2))) for first in (0, 1))
    pairs = builder.add(*(builder.shuffle_vector(products, products, picks) for picks in (evens, odds)))
    return _add_integers(builder, sums, pairs)


splat = _lanewise(lambda ir, a: a)
fma = _lanewise(lambda ir, a, b, c: _call(ir, "fmuladd", a, b, c))
sqrt = _lanewise(lambda ir, a: _call(ir, "sqrt", a))
lesser = _lanewise(lambda ir, a, b: ir.select(ir.fcmp_ordered("<", a, b), a, b))
greater = _lanewise(lambda ir, a, b: ir.select(ir.fcmp_ordered(">", a, b), a, b))
any_below = _lanewise(_any_below, types.boolean)
least = _lanewise(_least, types.float32)
total = _lanewise(_total, types.float32)
above = _lanewise(lambda ir, a, b, otherwise: ir.select(ir.fcmp_ordered(">", a, b), a, otherwise))
# These take lanes whose bits are integers.
add_integers, add_pair_products = _lanewise(_add_integers), _lanewise(_add_pair_products)
integers_as_floats = _lanewise(lambda ir, a: ir.sitofp(ir.bitcast(a, _INTS), _FLOATS))
_zero_below = _lanewise(lambda ir, a, b, value: ir.select(ir.fcmp_ordered("<", a, b), _FLOATS(None), value))
_rounded = _lanewise(lambda ir, a: _call(ir, "rint", a))
_scaled = _lanewise(_times_power_of_two)
_power_of_two = _lanewise(lambda ir, a: ir.sitofp(_exponent(ir, a), _FLOATS))


def _define(symbol: Callable[..., Any], emit: Callable[..., Any]) -> None:
    operation = _lanewise(emit)
    overload(symbol, jit_options=_INLINED)(
        lambda a, b: (lambda a, b: operation(a, b)) if _LANES in (a, b) else None
    )


_define(operator.add, lambda ir, a, b: ir.fadd(a, b))
_define(operator.sub, lambda ir, a, b: ir.fsub(a, b))
_define(operator.mul, lambda ir, a, b: ir.fmul(a, b))
_define(operator.truediv, lambda ir, a, b: ir.fdiv(a, b))


def _row_address(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, operands[0]).data
    return builder.gep(builder.bitcast(data, _FLOATS.as_pointer()), [operands[1]])


@intrinsic
def load(context: Any, tile: Any, row: Any) -> Any:
    """Row `row` of a C-ordered float32 array of shape (n, WIDTH)."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return builder.load(_row_address(context, builder, signature, operands), align=4)

    return _LANES(tile, types.intp), generate


@intrinsic
def store(context: Any, tile: Any, row: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        builder.store(operands[2], _row_address(context, builder, signature, operands), align=4)

    return types.void(tile, types.intp, _LANES), generate


def _interleaved(builder: Any, a: Any, b: Any, picks: tuple[int, ...]) -> Any:
    """The same shuffle within every four lanes, which is one instruction. Picks from 4 to 7 are b's."""
    lanes = [four + pick % 4 + WIDTH * (pick // 4) for four in range(0, WIDTH, 4) for pick in picks]
    return builder.shuffle_vector(a, b, _INTS(lanes))


@intrinsic
def four_columns(context: Any, rows: Any, numbers: Any, first: Any, column: Any) -> Any:
    """Four adjacent columns of the float32 rows numbers[first : first + WIDTH], each column as lanes."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        def element(position: int, *index: Any) -> Any:
            array = context.make_array(signature.args[position])(context, builder, operands[position])
            return cgutils.get_item_pointer(context, builder, signature.args[position], array, index)

        def piece(lane: int) -> Any:
            row = builder.load(element(1, builder.add(operands[2], operands[2].type(lane))))
            address = element(0, builder.zext(row, operands[3].type), operands[3])
            return builder.load(
                builder.bitcast(address, ir.VectorType(ir.FloatType(), 4).as_pointer()), align=4
            )

        def joined(lanes: range) -> Any:
            if len(lanes) == 1:
                return piece(lanes[0])
            half, both = len(lanes) // 2, ir.VectorType(ir.IntType(32), 4 * len(lanes))
            return builder.shuffle_vector(
                joined(lanes[:half]), joined(lanes[half:]), both(list(range(both.count)))
            )

        a, b, c, d = (joined(range(lane, WIDTH, 4)) for lane in range(4))
        columns = [
            _interleaved(builder, _interleaved(builder, a, b, half), _interleaved(builder, c, d, half), pair)
            for half in ((0, 4, 1, 5), (2, 6, 3, 7))
            for pair in ((0, 1, 4, 5), (2, 3, 6, 7))
        ]
        return context.make_tuple(builder, signature.return_type, columns)

    return types.UniTuple(_LANES, 4)(rows, numbers, types.intp, types.intp), generate


@intrinsic
def prefetch(context: Any, rows: Any, row: Any) -> Any:
    """Start to bring the beginning of a row into the cache."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        array, flag = context.make_array(rows)(context, builder, operands[0]), ir.IntType(32)
        start = cgutils.get_item_pointer(context, builder, rows, array, [operands[1], operands[1].type(0)])
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(start, cgutils.voidptr_t), flag(0), flag(2), flag(1)])

    return types.void(rows, types.intp), generate


def _tagging(offsets: list[int]) -> Any:
    """Positive values with the low bits under `mask` replaced by `tag`, so that sorting carries the tag."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        value, tag, mask = operands
        kept = builder.and_(builder.bitcast(value, _INTS), _spread(builder, builder.not_(mask), _INTS))
        tags = builder.add(_spread(builder, tag, _INTS), _INTS(offsets))
        return builder.bitcast(builder.or_(kept, tags), _FLOATS)

    return intrinsic(lambda context, value, tag, mask: (_LANES(_LANES, types.int32, types.int32), generate))


tagged, tagged_onwards = _tagging([0] * WIDTH), _tagging(list(range(WIDTH)))


# The Chebyshev interpolant of (2^f - 1) / f on [-1/2, 1/2], so that 2^0 is exactly 1.
_nodes = np.cos(np.pi * (np.arange(6) + 0.5) / 6) / 2
_EXP2 = tuple(np.polyfit(_nodes, np.expm1(_nodes * math.log(2)) / _nodes, 4).tolist())
_LOG2 = tuple(2 / (math.log(2) * odd) for odd in (7, 5, 3, 1))  # the series of atanh
LEAST_EXPONENT = -80.0  # smaller powers are zero, which keeps later products clear of subnormal numbers


@inlined
def exp2(x: Lanes) -> Lanes:
    """2^x for x < 127, to a relative error of 3e-7."""
    whole = _rounded(x)
    f = x - whole
    series = fma(fma(fma(fma(fma(f, _EXP2[0], _EXP2[1]), f, _EXP2[2]), f, _EXP2[3]), f, _EXP2[4]), f, 1.0)
    return _zero_below(x, LEAST_EXPONENT, _scaled(series, whole))


@inlined
def log2(x: Lanes) -> Lanes:
    """The logarithm of a positive normal number."""
    whole = _power_of_two(x)
    mantissa = _scaled(x, 0.0 - whole)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    s2 = s * s
    return fma(s, fma(fma(fma(s2, _LOG2[0], _LOG2[1]), s2, _LOG2[2]), s2, _LOG2[3]), whole)


@inlined
def new_tile(rows: int) -> Array:
    """Zeros of shape (rows, WIDTH), on a cache-line boundary."""
    room = np.zeros(rows * WIDTH + 16, np.float32)
    skip = (16 - np.int64(room.ctypes.data % 64) // 4) % 16
    return room[skip : skip + rows * WIDTH].reshape((rows, WIDTH))


aligned_tile = new_tile.py_func  # for Python: `new_tile` would be compiled again in every run


def in_lanes(points: Array) -> Array:
    """Shape (n_blocks · n_coordinates, WIDTH): blocks of WIDTH points, each point in a lane."""
    padded = np.pad(points, ((0, -len(points) % WIDTH), (0, 0))).reshape(-1, WIDTH, points.shape[1])
    table = aligned_tile(len(padded) * points.shape[1])
    table.reshape(len(padded), -1, WIDTH)[:] = padded.transpose(0, 2, 1)
    return table


@inlined
def into_lanes(rows: Array, first: int, tile: Array) -> None:
    """Transpose up to WIDTH rows into the tile. Lanes past the last row keep their old values."""
    for lane in range(min(WIDTH, len(rows) - first)):
        for column in range(rows.shape[1]):
            tile[column, lane] = rows[np.uintp(first + lane), column]


@inlined
def out_of_lanes(tile: Array, rows: Array, first: int) -> None:
    for lane in range(min(WIDTH, len(rows) - first)):
        for column in range(rows.shape[1]):
            rows[np.uintp(first + lane), column] = tile[column, lane]
