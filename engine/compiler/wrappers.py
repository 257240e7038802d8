"""The function that Python calls a kernel through. It checks the arguments, and releases the GIL.

numba's own wrapper would need numba in the calling process. The checks are machine code because in Python they would
take longer than a small push does.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from hogwild.engine.calls.arguments import Array
from hogwild.engine.compiler.decorators import Kernel, array_of, fields_of, is_record, numba_type
from hogwild.engine.compiler.intrinsics import emit_call

_BYTE, _INT, _WORD, _OBJECT = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
# Byte offsets in an object, a tuple, an array and a dtype. The binary interfaces of Python and numpy 2 fix them.
_HEAD = object.__basicsize__
_CLASS, _LENGTH, _ITEMS = _HEAD - 8, _HEAD, tuple.__basicsize__
_DATA, _DIMENSIONS, _SHAPE, _STRIDES, _DTYPE, _FLAGS = (_HEAD + 8 * word for word in (0, 1, 2, 3, 5, 6))
_KIND, _BYTE_ORDER, _ITEMSIZE = _HEAD + 8, _HEAD + 10, _HEAD + 24
_C_CONTIGUOUS = 1


class _Wrapper:
    """Emits a function with the convention `METH_FASTCALL | METH_KEYWORDS`, whose `self` is a tuple of `classes`."""

    def __init__(self, module: ir.Module, symbol: str, kernel: Kernel, context: Any, classes: list[type]) -> None:
        self._kernel, self._context, self._classes = kernel, context, classes
        function = ir.Function(module, ir.FunctionType(_OBJECT, [_OBJECT, _OBJECT, _WORD, _OBJECT]), symbol)
        self._self, self._given, self._positional_count, self._keywords = function.args
        self.builder = ir.IRBuilder(function.append_basic_block())

    def _call(self, name: str, result: Any, *args: Any) -> Any:
        return emit_call(self.builder, name, result, *args)

    def _read(self, kind: Any, address: Any, offset: Any) -> Any:
        place = self.builder.gep(address, [_WORD(offset) if isinstance(offset, int) else offset])
        return self.builder.load(self.builder.bitcast(place, kind.as_pointer()))

    def _item(self, items: Any, position: int) -> Any:
        return self._read(_OBJECT, items, _ITEMS + 8 * position)

    def _equal(self, value: Any, expected: Any) -> Any:
        return self.builder.icmp_unsigned("==", value, value.type(expected) if isinstance(expected, int) else expected)

    def _text(self, text: str) -> Any:
        return self._context.insert_const_string(self.builder.module, text)

    def _class(self, cls: type) -> Any:
        if cls not in self._classes:
            self._classes.append(cls)
        return self._item(self._self, self._classes.index(cls))

    def _is_exactly(self, thing: Any, cls: type) -> Any:
        return self._equal(self._read(_OBJECT, thing, _CLASS), self._class(cls))

    def _is_instance(self, thing: Any, cls: type) -> Any:
        found = self._call("PyType_IsSubtype", _INT, self._read(_OBJECT, thing, _CLASS), self._class(cls))
        return cgutils.is_not_null(self.builder, found)

    def _raise(self, problem: str) -> None:
        message = self._text(f"{self._kernel.function.__name__}(): {problem}")
        self._call("PyErr_SetString", ir.VoidType(), self._class(TypeError), message)
        self.builder.ret(_OBJECT(None))

    @contextlib.contextmanager
    def _checks(self, problem: str) -> Iterator[Any]:
        """Yields `require(condition)`, which raises TypeError unless the condition holds."""
        builder, failed = self.builder, self.builder.append_basic_block()

        def require(condition: Any) -> None:
            builder.cbranch(condition, passed := builder.append_basic_block(), failed).set_weights([99, 1])
            builder.position_at_end(passed)

        yield require
        with builder.goto_block(failed):
            self._raise(problem)

    def arguments(self) -> list[Any]:
        builder, parameters = self.builder, list(self._kernel.parameters.values())
        keywords = cgutils.alloca_once_value(builder, _WORD(0))
        with builder.if_then(cgutils.is_not_null(builder, self._keywords)):
            builder.store(self._read(_WORD, self._keywords, _LENGTH), keywords)
        keywords = builder.load(keywords)
        most = sum(each.kind != inspect.Parameter.KEYWORD_ONLY for each in parameters)
        with self._checks(f"takes at most {most} positional arguments") as require:
            require(builder.icmp_signed("<=", self._positional_count, _WORD(most)))
        with self._checks(f"takes only these arguments, once each: {', '.join(self._kernel.parameters)}") as require:
            require(builder.icmp_signed("<=", builder.add(self._positional_count, keywords), _WORD(len(parameters))))
        # With no more arguments than parameters, an unknown or repeated name leaves some parameter missing.
        things = [self._find(each.name, position, keywords) for position, each in enumerate(parameters)]
        return [self._unbox(thing, each.annotation, each.name) for thing, each in zip(things, parameters, strict=True)]

    def _find(self, name: str, position: int, keywords: Any) -> Any:
        """Returns a parameter's object. The search starts where it would be if the keywords came in order."""
        builder, given, found = self.builder, self._positional_count, self.builder.append_basic_block()
        place = cgutils.alloca_once_value(builder, _WORD(position))
        with builder.if_then(builder.icmp_signed("<", _WORD(position), given)):
            builder.branch(found)
        with cgutils.for_range(builder, keywords) as loop:
            number = builder.urem(builder.add(builder.sub(_WORD(position), given), loop.index), keywords)
            keyword = self._call("PyTuple_GetItem", _OBJECT, self._keywords, number)
            order = self._call("PyUnicode_CompareWithASCIIString", _INT, keyword, self._text(name))
            with builder.if_then(self._equal(order, 0)):
                builder.store(builder.add(given, number), place)
                builder.branch(found)
        self._raise(f"{name} is missing")
        builder.position_at_end(found)
        return self._read(_OBJECT, self._given, builder.mul(builder.load(place), _WORD(8)))

    def _unbox(self, thing: Any, annotation: Any, name: str) -> Any:
        if array := array_of(annotation):
            return self._unbox_array(thing, array, numba_type(annotation), name)
        if fields := fields_of(annotation):
            return self._unbox_tuple(thing, annotation, fields, name)
        return self._unbox_bool(thing, name) if annotation is bool else self._unbox_number(thing, annotation, name)

    def _unbox_number(self, thing: Any, cls: type, name: str) -> Any:
        builder = self.builder
        if cls is int:
            value = self._call("PyLong_AsLongLong", _WORD, thing)
            may_have_failed = self._equal(value, -1)
        else:
            value = self._call("PyFloat_AsDouble", ir.DoubleType(), thing)
            may_have_failed = builder.fcmp_ordered("==", value, value.type(-1.0))
        problem = f"{name} must be {'a 64-bit integer' if cls is int else 'a float'}"
        with builder.if_then(may_have_failed, likely=False), self._checks(problem) as require:
            require(cgutils.is_null(builder, self._call("PyErr_Occurred", _OBJECT)))
        return value

    def _unbox_bool(self, thing: Any, name: str) -> Any:
        with self._checks(f"{name} must be a bool") as require:
            require(self.builder.or_(self._is_exactly(thing, bool), self._is_exactly(thing, np.bool_)))
        return cgutils.is_not_null(self.builder, self._call("PyObject_IsTrue", _INT, thing))

    def _unbox_tuple(self, thing: Any, annotation: Any, fields: dict[str, Any], name: str) -> Any:
        cls = annotation if is_record(annotation) else tuple
        with self._checks(f"{name} must be a {cls.__name__} of {len(fields)} items") as require:
            require(self._is_exactly(thing, cls))
            require(self._equal(self._read(_WORD, thing, _LENGTH), len(fields)))
        items = [
            self._unbox(self._item(thing, position), kind, f"{name}.{field}")
            for position, (field, kind) in enumerate(fields.items())
        ]
        return self._context.make_tuple(self.builder, numba_type(annotation), items)

    def _unbox_array(self, thing: Any, array: Array, kind: Any, name: str) -> Any:
        builder, dtype, axes = self.builder, np.dtype(array.dtype), range(len(array.shape))
        with self._checks(f"{name} must be {array}") as require:
            require(self._is_instance(thing, np.ndarray))
            require(self._equal(self._read(_INT, thing, _DIMENSIONS), len(axes)))
            require(self._equal(builder.and_(self._read(_INT, thing, _FLAGS), _INT(_C_CONTIGUOUS)), _C_CONTIGUOUS))
            own_dtype = self._read(_OBJECT, thing, _DTYPE)
            require(self._equal(self._read(_BYTE, own_dtype, _KIND), ord(dtype.kind)))
            require(self._equal(self._read(_WORD, own_dtype, _ITEMSIZE), dtype.itemsize))
            require(builder.not_(self._equal(self._read(_BYTE, own_dtype, _BYTE_ORDER), ord(">"))))
            shape, strides = (
                [self._read(_WORD, self._read(_OBJECT, thing, field), 8 * axis) for axis in axes]
                for field in (_SHAPE, _STRIDES)
            )
            for length, expected in zip(shape, array.shape, strict=True):
                if expected is not None:
                    require(self._equal(length, expected))
        result = self._context.make_array(kind)(self._context, builder)
        data = self._read(result.data.type, thing, _DATA)
        self._context.populate_array(
            result, data=data, shape=shape, strides=strides, itemsize=dtype.itemsize, meminfo=None
        )
        return result._getvalue()  # noqa: SLF001 (numba's documented way)


def _box(builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        result = emit_call(builder, "PyTuple_New", _OBJECT, _WORD(len(kind)))
        with builder.if_then(cgutils.is_not_null(builder, result), likely=True):
            for n, item in enumerate(kind):
                boxed = _box(builder, item, builder.extract_value(value, n))
                emit_call(builder, "PyTuple_SetItem", _INT, result, _WORD(n), boxed)
        return result
    if kind == types.float64:
        return emit_call(builder, "PyFloat_FromDouble", _OBJECT, value)
    if kind == types.int64:
        return emit_call(builder, "PyLong_FromLongLong", _OBJECT, value)
    return emit_call(
        builder, "PyBool_FromLong", _OBJECT, _WORD(0) if kind == types.void else builder.zext(value, _WORD)
    )


def emit_wrapper(module: ir.Module, symbol: str, kernel: Kernel, compiled: Any, classes: list[type]) -> None:
    """Appends to `classes` any that the checks need. A kernel that returns nothing gives False."""
    context, signature = compiled.target_context, compiled.signature
    wrapper = _Wrapper(module, symbol, kernel, context, classes)
    builder, values = wrapper.builder, wrapper.arguments()
    thread = emit_call(builder, "PyEval_SaveThread", _OBJECT)
    _, result = context.call_internal_no_propagate(builder, compiled.fndesc, signature, values)
    emit_call(builder, "PyEval_RestoreThread", ir.VoidType(), thread)
    builder.ret(_box(builder, signature.return_type, result))
