"""Random lines that depend on nothing but a key and their position, so that any process makes the same ones."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from hogwild.engine.compiler.vectors import Line, repeat

_INT = ir.IntType(32)
_INTS, _FLOATS = ir.VectorType(_INT, 16), ir.VectorType(ir.FloatType(), 16)


def _each(value: int) -> Any:
    return _INTS([value] * 16)


def _xorshift_multiply(builder: Any, bits: Any, odd: int) -> Any:
    return builder.mul(builder.xor(bits, builder.lshr(bits, _each(16))), _each(odd))


@intrinsic
def uniform(_: Any, key: Any, first: Any) -> Any:
    """Returns a line of the key's sequence from `first` on, strictly between -1 and 1. The key must be well mixed."""

    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        halves = args[0], builder.lshr(args[0], args[0].type(32)), args[1]
        low, high, start = (repeat(builder, builder.trunc(each, _INT), 16) for each in halves)
        bits = builder.add(low, builder.mul(builder.add(start, _INTS(list(range(16)))), _each(0x61C88647)))
        bits = _xorshift_multiply(
            builder,
            _xorshift_multiply(builder, builder.xor(_xorshift_multiply(builder, bits, 0x2C1B3C6D), high), 0x297A2D39),
            0x7FEB352D,
        )
        odd = builder.or_(builder.ashr(bits, _each(7)), _each(1))
        return builder.fmul(builder.sitofp(odd, _FLOATS), _FLOATS([2.0**-24] * 16))

    return Line(types.float32)(types.int64, types.int64), emit


@intrinsic
def exponent(_: Any, line: Any) -> Any:
    """Returns the base-2 exponents of positive float32 values."""

    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sitofp(
            builder.sub(builder.lshr(builder.bitcast(args[0], _INTS), _each(23)), _each(127)), _FLOATS
        )

    return line(line), emit


@intrinsic
def mantissa(_: Any, line: Any) -> Any:
    """Returns the mantissas of positive float32 values, which are from 1 to 2."""

    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        fraction = builder.and_(builder.bitcast(args[0], _INTS), _each((1 << 23) - 1))
        return builder.bitcast(builder.or_(fraction, _each(127 << 23)), _FLOATS)

    return line(line), emit
