"""The wrapper around every function that we hang on a user's module."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling

from hogwild.worker.torch_internals import call_uncompiled, compiler_callback


class Hook:
    """Calls a method without keeping its object alive. In a copy or pickle of the module it does nothing.

    Users' pickled modules name this class, so it must stay importable from here.
    """

    def __init__(self, method: Callable[..., Any] | None = None) -> None:
        self._method = weakref.WeakMethod(method) if method else None  # type: ignore[arg-type]

    def __call__(self, *args: Any) -> Any:
        return call_uncompiled(self._call, *args) if is_compiling() or compiler_callback() else self._call(*args)

    @property
    def alive(self) -> bool:
        return bool(self._method and self._method())

    def _call(self, *args: Any) -> Any:
        method = self._method() if self._method else None
        return method(*args) if method else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()
