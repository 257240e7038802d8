"""A block of bfloat16 values as their largest magnitude, and four bits for each. docs/protocol.md has the format."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from hogwild.engine.compiler.halves import from_bfloat16
from hogwild.engine.compiler.intrinsics import emit_call
from hogwild.protocol.offsets import BLOCK

_HALF, _STEPS, _ZERO = BLOCK // 2, 7.0, 8
_BYTE, _SHORT, _INT, _FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()
_PART = 16  # values in one vector


def _vector(element: Any, value: Any) -> Any:
    return ir.VectorType(element, _PART)([value] * _PART)


def _spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, _PART)(None), value, _INT(0))
    return builder.shuffle_vector(first, first, _vector(_INT, 0))


def _at(builder: Any, address: Any, offset: int, kind: Any) -> Any:
    return builder.inttoptr(builder.add(address, address.type(offset)), kind.as_pointer())


@intrinsic
def pack_block(_: Any, target: Any, source: Any) -> Any:
    """It reads the whole block before it writes, so the two may overlap."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        (target, source), shorts = args, ir.VectorType(_SHORT, _PART)
        parts = [builder.load(_at(builder, source, 2 * at, shorts), align=1) for at in range(0, BLOCK, _PART)]
        most = _vector(_SHORT, 0x0200)  # 2⁻¹²³, so that the factor is finite
        for part in parts:  # as integers, magnitudes keep their order
            magnitudes = builder.and_(part, _vector(_SHORT, 0x7FFF))
            most = builder.select(builder.icmp_unsigned(">", magnitudes, most), magnitudes, most)
        largest = emit_call(builder, f"llvm.vector.reduce.umax.v{_PART}i16", _SHORT, most)
        factor, codes = builder.fdiv(_vector(_FLOAT, _STEPS), from_bfloat16(builder, _spread(builder, largest))), []
        for part in parts:  # adding 2²³ leaves the nearest whole number in the low bits
            rounded = builder.fadd(builder.fmul(from_bfloat16(builder, part), factor), _vector(_FLOAT, 2.0**23 + _ZERO))
            codes.append(builder.and_(builder.bitcast(rounded, ir.VectorType(_INT, _PART)), _vector(_INT, 15)))
        builder.store(largest, _at(builder, target, 0, _SHORT), align=1)
        for number, (low, high) in enumerate(zip(codes, codes[len(codes) // 2 :], strict=False)):
            both = builder.trunc(builder.or_(low, builder.shl(high, _vector(_INT, 4))), ir.VectorType(_BYTE, _PART))
            builder.store(both, _at(builder, target, 2 + number * _PART, both.type), align=1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), emit


@intrinsic
def unpack_block(_: Any, target: Any, source: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        (target, source), ints = args, ir.VectorType(_INT, _PART)
        largest = from_bfloat16(builder, _spread(builder, builder.load(_at(builder, source, 0, _SHORT), align=1)))
        step = builder.fdiv(largest, _vector(_FLOAT, _STEPS))
        for at in range(0, _HALF, _PART):
            both = builder.zext(builder.load(_at(builder, source, 2 + at, ir.VectorType(_BYTE, _PART)), align=1), ints)
            halves = builder.and_(both, _vector(_INT, 15)), builder.lshr(both, _vector(_INT, 4))
            for place, codes in zip((at, _HALF + at), halves, strict=True):
                values = builder.fmul(builder.sitofp(builder.sub(codes, _vector(_INT, _ZERO)), step.type), step)
                bits = builder.lshr(builder.bitcast(values, ints), _vector(_INT, 16))
                shorts = builder.trunc(bits, ir.VectorType(_SHORT, _PART))
                builder.store(shorts, _at(builder, target, 2 * place, shorts.type), align=1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), emit
