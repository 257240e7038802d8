"""The decorators of compiled functions. numba turns each into LLVM's code, and `build` does the rest."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class Unlinked(JITCodeLibrary):
    """Only holds a function's code. Left alone, numba would optimise it once more for every caller above it."""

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


# They serve features of Python that no kernel uses, and only take time.
_IDLE_PASSES = {
    "AnnotateTypes", "InlineClosureLikes", "InlineInlinables", "InlineOverloads", "LiteralPropagationSubPipelinePass",
    "LiteralUnroll", "FindLiterallyCalls", "WithLifting", "MakeFunctionToJitFunction", "RewriteDynamicRaises",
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


class Kernel(NamedTuple):
    function: Any
    signature: str


def kernel(signature: str) -> Callable[[Callable[..., Any]], Kernel]:
    """An entry point, which runs without the GIL. Callers reach it through `engine.calls`.

    They must keep to its arrays' types. Those are not checked, since for a small push that takes as long as the kernel.
    """
    return lambda function: Kernel(helper(function), signature)


def helper(function: Callable[..., Any]) -> Any:
    """A function for kernels to call."""
    return numba.njit(forceinline=True, **_OPTIONS)(function)


def noinline(function: Callable[..., Any]) -> Any:
    """As `helper`, but too large to be worth copying into each caller."""
    return numba.njit(**_OPTIONS)(function)
