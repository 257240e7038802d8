"""Loads and stores of a float32 line whose values may lie in memory as bfloat16 or float16.

Sizes are always those of the line, so half precision takes half as many bytes. A float64 line is never converted.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hogwild.engine.calls.cpu import converts_float16
from hogwild.engine.compiler import LEVEL
from hogwild.engine.compiler.vectors import LINE_BYTES, Line, emit_load, emit_store
from hogwild.protocol.entries import BFLOAT16, FLOAT16

_COUNT = LINE_BYTES // 4
_SHORTS, _INTS, _HALVES, _FLOATS = (
    ir.VectorType(element, _COUNT) for element in (ir.IntType(16), ir.IntType(32), ir.HalfType(), ir.FloatType())
)
_HALF_PICKS = [ir.VectorType(ir.IntType(32), _COUNT // 2)(list(range(n, n + _COUNT // 2))) for n in (0, _COUNT // 2)]


def _each(value: int) -> Any:
    return _INTS([value] * _COUNT)


def from_bfloat16(builder: Any, shorts: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(shorts, _INTS), _each(16)), _FLOATS)


def _to_bfloat16(builder: Any, floats: Any) -> Any:
    """Rounds to the nearest, with ties to even."""
    bits = cgutils.alloca_once_value(builder, builder.bitcast(floats, _INTS))
    # Rounding could turn a NaN into zero. Comparing the two halves finds any NaN, and is quicker than replacing them.
    halves = (builder.shuffle_vector(floats, floats, pick) for pick in _HALF_PICKS)
    flags = builder.bitcast(builder.fcmp_unordered("uno", *halves), ir.IntType(_COUNT // 2))
    with builder.if_then(cgutils.is_not_null(builder, flags), likely=False):
        is_nan = builder.fcmp_unordered("uno", floats, floats)
        builder.store(builder.select(is_nan, _each(0x7FC00000), builder.load(bits)), bits)
    safe = builder.load(bits)
    odd = builder.and_(builder.lshr(safe, _each(16)), _each(1))
    return builder.trunc(builder.lshr(builder.add(builder.add(safe, _each(0x7FFF)), odd), _each(16)), _SHORTS)


def _from_float16(builder: Any, shorts: Any) -> Any:
    return builder.fpext(builder.bitcast(shorts, _HALVES), _FLOATS)


def _to_float16(builder: Any, floats: Any) -> Any:
    return builder.bitcast(builder.fptrunc(floats, _HALVES), _SHORTS)


CONVERSIONS = {BFLOAT16: (from_bfloat16, _to_bfloat16)}
# Without the CPU's instructions for float16, LLVM would call a function that the process may not have.
if converts_float16(LEVEL):
    CONVERSIONS[FLOAT16] = _from_float16, _to_float16


def _for_each_type(builder: Any, line: Line, value_type: Any) -> Any:
    """Yields each conversion, and last None for no conversion, with the builder in the branch that needs it."""
    end = builder.append_basic_block()
    for code, conversion in CONVERSIONS.items() if line.element == types.float32 else ():
        with builder.if_then(builder.icmp_signed("==", value_type, value_type.type(code))):
            yield conversion
            builder.branch(end)
    yield None
    builder.branch(end)
    builder.position_at_end(end)


@intrinsic
def load_as(_: Any, like: Any, address: Any, size: Any, value_type: Any) -> Any:
    line = Line(like)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector = context.get_value_type(line)
        result = cgutils.alloca_once(builder, vector)
        for conversion in _for_each_type(builder, line, args[3]):
            values = emit_load(builder, _SHORTS if conversion else vector, args[1], args[2])
            builder.store(conversion[0](builder, values) if conversion else values, result)
        return builder.load(result)

    return line(like, types.int64, types.int64, types.int64), emit


@intrinsic
def store_as(_: Any, address: Any, line: Any, size: Any, value_type: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        for conversion in _for_each_type(builder, line, args[3]):
            emit_store(builder, conversion[1](builder, args[1]) if conversion else args[1], args[0], args[2])
        return context.get_dummy_value()

    return types.void(types.int64, line, types.int64, types.int64), emit
