"""The function that Python calls a kernel through. numba's own would need numba in the calling process."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from hogwild.engine.compiler.intrinsics import emit_call

_WORD, _OBJECT = ir.IntType(64), ir.IntType(8).as_pointer()
# Words of a numpy array's object, which is part of numpy's binary interface.
_DATA, _SHAPE, _STRIDES = (object.__basicsize__ // 8 + field for field in (0, 2, 3))


def _word(builder: Any, address: Any, number: int) -> Any:
    return builder.load(builder.gep(builder.inttoptr(address, _WORD.as_pointer()), [_WORD(number)]))


def _unbox(context: Any, builder: Any, kind: Any, thing: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        items = (emit_call(builder, "PyTuple_GetItem", _OBJECT, thing, _WORD(n)) for n in range(len(kind)))
        return context.make_tuple(
            builder, kind, [_unbox(context, builder, *pair) for pair in zip(kind, items, strict=True)]
        )
    if isinstance(kind, types.Array):
        array, address = context.make_array(kind)(context, builder), builder.ptrtoint(thing, _WORD)
        data, shape, strides = (_word(builder, address, field) for field in (_DATA, _SHAPE, _STRIDES))
        context.populate_array(
            array, data=builder.inttoptr(data, array.data.type), itemsize=kind.dtype.bitwidth // 8, meminfo=None,
            shape=[_word(builder, shape, axis) for axis in range(kind.ndim)],
            strides=[_word(builder, strides, axis) for axis in range(kind.ndim)],
        )  # fmt: skip
        return array._getvalue()  # noqa: SLF001 (numba's documented way)
    if kind == types.float64:
        return emit_call(builder, "PyFloat_AsDouble", ir.DoubleType(), thing)
    if kind == types.boolean:
        return cgutils.is_not_null(builder, emit_call(builder, "PyObject_IsTrue", ir.IntType(32), thing))
    return emit_call(builder, "PyLong_AsLongLong", _WORD, thing)


def _box(builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        result = emit_call(builder, "PyTuple_New", _OBJECT, _WORD(len(kind)))
        with builder.if_then(cgutils.is_not_null(builder, result), likely=True):
            for n, item in enumerate(kind):
                boxed = _box(builder, item, builder.extract_value(value, n))
                emit_call(builder, "PyTuple_SetItem", ir.IntType(32), result, _WORD(n), boxed)
        return result
    if kind == types.float64:
        return emit_call(builder, "PyFloat_FromDouble", _OBJECT, value)
    if kind == types.int64:
        return emit_call(builder, "PyLong_FromLongLong", _OBJECT, value)
    return emit_call(
        builder, "PyBool_FromLong", _OBJECT, _WORD(0) if kind == types.void else builder.zext(value, _WORD)
    )


def emit_wrapper(module: ir.Module, name: str, compiled: Any) -> None:
    """Python's `METH_FASTCALL`. A kernel that returns nothing gives False."""
    context, signature = compiled.target_context, compiled.signature
    function = ir.Function(module, ir.FunctionType(_OBJECT, [_OBJECT, _OBJECT.as_pointer(), _WORD]), name)
    builder, (_, things, count) = ir.IRBuilder(function.append_basic_block()), function.args
    with builder.if_then(builder.icmp_signed("!=", count, _WORD(len(signature.args))), likely=False):
        emit_call(builder, "PyErr_BadArgument", ir.IntType(32))
        builder.ret(_OBJECT(None))
    values = [
        _unbox(context, builder, kind, builder.load(builder.gep(things, [_WORD(n)])))
        for n, kind in enumerate(signature.args)
    ]
    with builder.if_then(cgutils.is_not_null(builder, emit_call(builder, "PyErr_Occurred", _OBJECT)), likely=False):
        builder.ret(_OBJECT(None))
    thread = emit_call(builder, "PyEval_SaveThread", _OBJECT)
    _, result = context.call_internal_no_propagate(builder, compiled.fndesc, signature, values)
    emit_call(builder, "PyEval_RestoreThread", ir.VoidType(), thread)
    builder.ret(_box(builder, signature.return_type, result))
