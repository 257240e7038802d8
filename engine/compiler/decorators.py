"""The decorators of compiled functions. numba turns each function into LLVM IR, and `build` links them."""

import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

from hogwild.engine.calls.arguments import Array


class Unlinked(JITCodeLibrary):
    """Holds a function's IR without optimising it. numba's own library would optimise it again in every caller."""

    def __init__(self, codegen: Any) -> None:
        super().__init__(codegen, "unlinked")
        self.modules: list[ir.Module] = []
        self.callees: list[Any] = []

    def add_ir_module(self, module: ir.Module) -> None:
        self.modules.append(module)

    def add_linking_library(self, library: Any) -> None:
        self.callees.append(library)

    def finalize(self) -> None:
        self._finalized = True

    # With these three, numba's attempt to make the function callable does nothing.

    @property
    def codegen(self) -> Any:
        return self

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    def set_env(self, *_: Any) -> None:
        pass


# These passes support features of Python that no kernel uses, so they only take time.
_IDLE_PASSES = {
    "AnnotateTypes", "InlineClosureLikes", "InlineInlinables", "InlineOverloads", "LiteralPropagationSubPipelinePass",
    "LiteralUnroll", "FindLiterallyCalls", "WithLifting", "MakeFunctionToJitFunction", "RewriteDynamicRaises",
    "NopythonRewrites", "IRLegalization",
}  # fmt: skip


class _Compiler(Compiler):
    def __init__(self, typing_context: Any, target_context: Any, _: Any, *rest: Any) -> None:
        super().__init__(typing_context, target_context, Unlinked(target_context.codegen()), *rest)

    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        pipeline.passes[:] = [each for each in pipeline.passes if each[0].__name__ not in _IDLE_PASSES]
        pipeline.finalize()
        return [pipeline]


# No fastmath: it deletes NaN checks.
_OPTIONS = {
    "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True, "no_cpython_wrapper": True,
    "pipeline_class": _Compiler,
}  # fmt: skip


_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean, None: types.void}


def array_of(annotation: Any) -> Array | None:
    return annotation.__metadata__[0] if typing.get_origin(annotation) is typing.Annotated else None


def is_record(annotation: Any) -> bool:
    return hasattr(annotation, "_fields")


def fields_of(annotation: Any) -> dict[str, Any]:
    """Returns the annotations of a record's fields or a tuple's items. Any other type has none."""
    if is_record(annotation):
        return typing.get_type_hints(annotation, include_extras=True)
    items = typing.get_args(annotation) if typing.get_origin(annotation) is tuple else ()
    return {str(position): item for position, item in enumerate(items)}


def numba_type(annotation: Any) -> Any:
    if array := array_of(annotation):
        return types.Array(numba.from_dtype(np.dtype(array.dtype)), len(array.shape), "C")
    if fields := fields_of(annotation):
        items = [numba_type(field) for field in fields.values()]
        return types.BaseTuple.from_types(items, annotation if is_record(annotation) else None)
    if annotation not in _SCALARS:
        raise TypeError(f"a kernel cannot take or return {annotation}; `engine.calls.arguments` says what it can")
    return _SCALARS[annotation]


class Kernel(NamedTuple):
    function: Any
    parameters: Mapping[str, inspect.Parameter]
    signature: Any  # numba's


class Apart(NamedTuple):
    """How one object file of a unit calls a function in another."""

    symbol: str
    signature: Any  # numba's


def kernel(function: Callable[..., Any]) -> Kernel:
    """An entry point, which Python calls through `engine.calls`. Its annotations are its signature."""
    declared = inspect.signature(function)
    arguments = [numba_type(parameter.annotation) for parameter in declared.parameters.values()]
    return Kernel(helper(function), declared.parameters, numba_type(declared.return_annotation)(*arguments))


def apart(function: Any, *annotations: Any) -> Any:
    """Has another process compile a large `noinline` function, while this one compiles the kernels that use it.

    It is for `run_lanes`, and `annotations` are those of its arguments before `lane` and `lanes`. The result must be a
    global of the unit's module.
    """
    own = helper(function.py_func)  # as a kernel is, since numba passes a caller's options on to its callees
    own.apart = Apart(
        symbol=f"{function.__module__}.{function.__name__}",
        signature=types.int64(*map(numba_type, annotations), types.int64, types.int64),
    )
    return own


def helper(function: Callable[..., Any]) -> Any:
    """A function for kernels to call, which is inlined into each caller."""
    return numba.njit(forceinline=True, **_OPTIONS)(function)


def noinline(function: Callable[..., Any]) -> Any:
    """As `helper`, for a function that is too large to be worth inlining."""
    return numba.njit(**_OPTIONS)(function)
