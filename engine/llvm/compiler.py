"""How functions are compiled, and cached between runs."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

from hogwild.protocol import entries, limits, rules, staleness


class _UncompiledLibrary(JITCodeLibrary):
    """Holds a function for kernels to link, and makes no machine code of its own.

    Left alone, numba would optimise and compile each helper once more for every caller above it.
    """

    def _optimize_final_module(self) -> None:
        self._finalized = True  # or taking the copy that callers link would start this again
        self._shared_module = self._get_module_for_linking().clone()
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"


class _InnerCompiler(Compiler):
    def __init__(self, typing_context: Any, target_context: Any, _: Any, *rest: Any) -> None:
        super().__init__(typing_context, target_context, _UncompiledLibrary(target_context.codegen(), "inner"), *rest)


_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_INNER = _OPTIONS | {"no_cpython_wrapper": True, "pipeline_class": _InnerCompiler}
_dispatchers: list[Any] = []  # they own the machine code


@functools.cache
def _source_digest() -> str:
    """Of every file whose code or constants can end up in a kernel."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    sources += [Path(str(module.__file__)) for module in (entries, limits, rules, staleness)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def kernel(signature: str, *, nogil: bool = True) -> Callable[[Callable[..., Any]], Any]:
    """Compiles an entry point now, or loads it from numba's cache. No fastmath: it deletes NaN checks.

    Callers must keep to the signature. It is not checked, since for a small push that takes as long as the kernel.
    """

    def compile_now(function: Callable[..., Any]) -> Any:
        # numba notices edits only in the defining file. It files its cache under this name, so the digest goes there.
        function.__qualname__ += f"_{_source_digest()}"
        options = _OPTIONS | {"nogil": nogil}
        try:
            dispatcher = numba.njit(signature, cache=True, **options)(function)
        except (RuntimeError, OSError):  # no folder to cache in
            dispatcher = numba.njit(signature, **options)(function)
        _dispatchers.append(dispatcher)
        return dispatcher.get_overload(signature)

    return compile_now


def helper(function: Callable[..., Any]) -> Any:
    """A function for kernels to call. It is cached as part of them."""
    return numba.njit(forceinline=True, **_INNER)(function)


def stage(function: Callable[..., Any]) -> Any:
    """As `helper`, but too large to be worth copying into each caller."""
    return numba.njit(**_INNER)(function)
