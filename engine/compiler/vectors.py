"""A cache line of floats as one value in a kernel, with arithmetic that reads like a scalar's.

Left to itself, LLVM vectorises a loop only behind checks that its arrays do not overlap, which cost as
much as a journal block's work, and it never streams stores. A scalar operand is rounded to the line's
type, so float32 arithmetic never widens.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from hogwild.engine.compiler.intrinsics import emit_call

LINE_BYTES = 64


class Line(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Line({element})")


@register_model(Line)
class _LineModel(models.PrimitiveModel):
    def __init__(self, manager: Any, line: Line) -> None:
        element = manager.lookup(line.element).get_value_type()
        super().__init__(manager, line, ir.VectorType(element, 8 * LINE_BYTES // line.element.bitwidth))


def repeat(builder: Any, value: Any, count: int) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, count)(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(single, single, ir.VectorType(ir.IntType(32), count)(None))


def _operands(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    line = signature.return_type
    count = context.get_value_type(line).count
    return [
        value if isinstance(kind, Line) else repeat(builder, context.cast(builder, value, kind, line.element), count)
        for kind, value in zip(signature.args, args, strict=True)
    ]


def _define(operation: Any, instruction: str) -> None:
    def line_among(a: Any, b: Any) -> Line | None:
        return a if isinstance(a, Line) else b if isinstance(b, Line) else None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*_operands(context, builder, signature, args))

    type_callable(operation)(lambda _: line_among)
    for kinds in ((Line, Line), (Line, types.Float), (types.Float, Line)):
        lower_builtin(operation, *kinds)(emit)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


def _call(builder: Any, name: str, vector: Any, result: Any, args: list[Any]) -> Any:
    name = name.format(f"v{vector.count}{vector.element.intrinsic_name}")
    return emit_call(builder, name, result, *args)


@intrinsic
def sqrt(_: Any, line: Any) -> Any:
    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "llvm.sqrt.{}", args[0].type, args[0].type, list(args))

    return line(line), emit


@intrinsic
def mul_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, fused where the CPU can. Nothing else is fused, so every copy of a loop rounds alike."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(
            builder, "llvm.fmuladd.{}", args[2].type, args[2].type, _operands(context, builder, signature, args)
        )

    return c(a, b, c), emit


@intrinsic
def if_above(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then if a > b else otherwise`, element by element."""

    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", args[0], args[1]), args[2], args[3])

    return a(a, b, then, otherwise), emit


@intrinsic
def clamp(_: Any, line: Any, low: Any, high: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values, low, high = _operands(context, builder, signature, args)
        values = builder.select(builder.fcmp_ordered(">", low, values), low, values)
        return builder.select(builder.fcmp_ordered("<", high, values), high, values)

    return line(line, low, high), emit


@intrinsic
def add_up(_: Any, line: Any) -> Any:
    """The sum of its elements, as a float64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = args[0]
        while (half := values.type.count // 2) > 0:
            picks = (ir.VectorType(ir.IntType(32), half)(list(range(start, start + half))) for start in (0, half))
            values = builder.fadd(*(builder.shuffle_vector(values, values, pick) for pick in picks))
        return context.cast(builder, builder.extract_element(values, ir.IntType(32)(0)), line.element, types.float64)

    return types.float64(line), emit


@intrinsic
def any_nan(_: Any, line: Any) -> Any:
    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        flags = builder.fcmp_unordered("uno", args[0], args[0])
        return cgutils.is_not_null(builder, builder.bitcast(flags, ir.IntType(args[0].type.count)))

    return types.boolean(line), emit


def _mask(builder: Any, vector: Any, size: Any) -> Any:
    """Which elements lie in the first `size` bytes. With a constant whole line, the masking compiles away."""
    word = ir.IntType(32)
    starts = ir.VectorType(word, vector.count)(list(range(0, LINE_BYTES, LINE_BYTES // vector.count)))
    return builder.icmp_signed("<", starts, repeat(builder, builder.trunc(size, word), vector.count))


def emit_load(builder: Any, vector: Any, address: Any, size: Any) -> Any:
    where = [builder.inttoptr(address, vector.as_pointer()), ir.IntType(32)(1), _mask(builder, vector, size)]
    return _call(builder, "llvm.masked.load.{}.p0", vector, vector, [*where, vector(None)])


def emit_store(builder: Any, values: Any, address: Any, size: Any) -> None:
    where = [builder.inttoptr(address, values.type.as_pointer()), ir.IntType(32)(1), _mask(builder, values.type, size)]
    _call(builder, "llvm.masked.store.{}.p0", values.type, ir.VoidType(), [values, *where])


@intrinsic
def only_first(_: Any, line: Any, size: Any) -> Any:
    """The line, with zeros after its first `size` bytes."""

    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(_mask(builder, args[0].type, args[1]), args[0], args[0].type(None))

    return line(line, types.int64), emit


@intrinsic
def load(_: Any, like: Any, address: Any, size: Any) -> Any:
    """`size` bytes, at most a line, as floats of the type of `like`. The rest are zero."""
    line = Line(like)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return emit_load(builder, context.get_value_type(line), args[1], args[2])

    return line(like, types.int64, types.int64), emit


@intrinsic
def store(_: Any, address: Any, line: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        emit_store(builder, args[1], args[0], args[2])
        return context.get_dummy_value()

    return types.void(types.int64, line, types.int64), emit


@intrinsic
def stream(_: Any, address: Any, line: Any) -> Any:
    """Stores a whole, aligned line, bypassing the cache, so it need not be read first. `stream_fence` must follow."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        instruction = builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()), align=LINE_BYTES)
        instruction.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
        return context.get_dummy_value()

    return types.void(types.int64, line), emit
