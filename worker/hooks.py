"""The wrappers around every function that we hang on a user's module."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_compiling, is_exporting

from hogwild.worker import torch_internals
from hogwild.worker.torch_internals import call_uncompiled, compiler_callback


class Hook:
    """Calls a method without keeping its object alive. In a copy or pickle of the module it does nothing.

    Modules that the first release pickled name this class, so it must stay importable from here.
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
        # The standard library's nearest thing to a function that does nothing. Loading it needs no hogwild.
        return functools.partial, (sys.audit, "hogwild.hook")


class KeepingHook(Hook):
    """One that does keep its object alive."""

    def __init__(self, method: Callable[..., Any]) -> None:
        super().__init__(method)
        self._kept = method


class SaveHook(Hook):
    """For `state_dict()`. It also runs when its module is pickled or copied, and is then given deepcopy's memo."""

    def __call__(self, *_: Any) -> None:
        if not is_exporting():
            super().__call__({})

    def __reduce__(self) -> tuple[Any, ...]:
        self._call({})  # `torch.save` writes tensors' values last
        return super().__reduce__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self._call(memo)
        make, arguments = super().__reduce__()
        return make(*arguments)


class CallWrapper:
    """Turns `module(*args, **keywords)` into `method(module, forward, args, keywords)`, until it is removed."""

    def __init__(self, module: nn.Module, method: Callable[..., Any]) -> None:
        self._module = weakref.ref(module)
        self._method: weakref.WeakMethod[Any] | None = weakref.WeakMethod(method)
        self._inner = torch_internals.call_wrapper(module)
        torch_internals.wrap_calls(module, self)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if not (is_compiling() or compiler_callback()):
            return self._call(args, keywords)
        return self._forward(*args, **keywords) if is_exporting() else call_uncompiled(self._call, args, keywords)

    def _call(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if self._method and (method := self._method()):
            return method(self._module(), self._forward, args, keywords)
        return self._forward(*args, **keywords)

    def _forward(self, *args: Any, **keywords: Any) -> Any:
        if self._inner is not None:
            return self._inner(*args, **keywords)
        module: Any = self._module()
        return torch_internals.call_unwrapped(module, *args, **keywords)

    def remove(self) -> None:
        self._method = None  # another wrapper may have been put around this one
        if (module := self._module()) is not None and torch_internals.call_wrapper(module) is self:
            torch_internals.wrap_calls(module, self._inner)
