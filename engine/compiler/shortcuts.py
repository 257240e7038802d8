"""Spares numba work that it would repeat, or that no kernel needs. None of this changes the machine code.

It patches numba, so only the compiler's own process may call `take`.
"""

import functools
import importlib
from collections.abc import Callable, Hashable
from typing import Any

from numba import types
from numba.core import base, cpu, event, interpreter, postproc, rewrites, transforms
from numba.core.typing import context

# Of the modules that numba would load to implement Python and numpy. A kernel that needs another fails to compile.
_IMPLEMENTATIONS = (
    "cpython.builtins", "cpython.iterators", "cpython.numbers", "cpython.rangeobj", "cpython.slicing",
    "cpython.tupleobj", "np.arrayobj", "np.npyimpl", "cpython.mathimpl",
)  # fmt: skip
_USED_REWRITES = {"DetectStaticBinops", "RewriteConstGetitems", "RewriteConstSetitems", "RewriteConstRaises"}


def _remember(owner: Any, name: str, key: Callable[..., Hashable]) -> None:
    """Makes a function reuse its answers. `key` takes its arguments, and returns None for a call that must be made."""
    function, answers = getattr(owner, name), dict[Hashable, Any]()

    def call(*args: Any) -> Any:
        if (own := key(*args)) is None:
            return function(*args)
        if (answer := answers.get(own)) is None:
            answer = answers[own] = function(*args)
        return answer

    setattr(owner, name, call)


def _call_key(_: Any, function: Any, args: Any, keywords: Any) -> Hashable:
    """An index may come as a value instead of a type, and then 1 would equal True."""
    return (function, *args) if not keywords and all(isinstance(each, types.Type) for each in args) else None


@functools.cache
def _registries() -> list[Any]:
    modules = {name: importlib.import_module(f"numba.{name}") for name in _IMPLEMENTATIONS}
    return [base.builtin_registry, modules["cpython.mathimpl"].registry, modules["np.npyimpl"].registry]


def _load_implementations(target: Any) -> None:
    cpu.rtsys.initialize(target)
    for registry in _registries():
        target.install_registry(registry)


def _tidy_loops(processor: Any, *_: Any, **__: Any) -> None:
    """numba would also work out each variable's lifetime, after most passes. Only generators and reference counts need
    that, and a kernel has neither.
    """
    processor.func_ir.blocks = transforms.canonicalize_cfg(processor.func_ir.blocks)
    processor.func_ir.generator_info = None


def take() -> None:
    _remember(context.BaseContext, "resolve_function_type", _call_key)
    _remember(base.BaseContext, "get_abi_sizeof", lambda _, kind: str(kind))
    _remember(base, "_has_loc", lambda function: function)
    cpu.CPUContext.load_additional_registries = _load_implementations
    postproc.PostProcessor.run = _tidy_loops
    interpreter.peep_hole_delete_with_exit = lambda function: function  # no kernel has a `with`
    event.broadcast = lambda _: None
    early = rewrites.rewrite_registry.rewrites["before-inference"]
    early[:] = [each for each in early if each.__name__ in _USED_REWRITES]
