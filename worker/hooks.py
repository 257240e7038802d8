"""Hooks on a user's module that leave no trace in its copies and pickles."""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from hogwild.worker import torch_internals
from hogwild.worker.torch_internals import call_uncompiled, compiler_callback


class Hook:
    """Calls a method without keeping its object alive. Users' pickled modules name this class, so it must stay here."""

    def __init__(self, method: Callable[..., Any] | None = None, *bound: Any) -> None:
        self._method = weakref.WeakMethod(method) if method else None  # type: ignore[arg-type]
        self._bound = bound

    def __call__(self, *args: Any) -> Any:
        return call_uncompiled(self._call, *args) if is_compiling() or compiler_callback() else self._call(*args)

    @property
    def alive(self) -> bool:
        return bool(self._method and self._method())

    def _call(self, *args: Any) -> Any:
        method = self._method() if self._method else None
        return method(*self._bound, *args) if method else None


class HiddenHook(Hook):
    """An entry in one of a module's dicts of hooks. That dict is copied and pickled without it."""

    def __init__(self, hooks: Any, method: Callable[..., Any] | None, *bound: Any, key: int = 0) -> None:
        super().__init__(method, *bound)
        self._hooks, self.key = weakref.ref(hooks), key or -id(self)  # torch's keys are never negative
        hooks[self.key] = self
        hooks.__reduce_ex__ = functools.partial(_reduce_hooks, self._hooks)

    def remove(self) -> None:
        if (hooks := self._hooks()) is not None:
            hooks.pop(self.key, None)
            if not any(isinstance(each, HiddenHook) for each in hooks.values()):
                vars(hooks).pop("__reduce_ex__", None)


class KeepingHook(HiddenHook):
    """Does nothing but keep an object alive for as long as a module."""

    def __init__(self, module: nn.Module, kept: object) -> None:
        super().__init__(torch_internals.save_hooks(module), None)
        self._kept = kept


class CopyHook(HiddenHook):
    """Is also called when its module is copied or pickled."""


def _reduce_hooks(reference: Callable[[], Any], _: int) -> tuple[Any, ...]:
    for hook in [each for each in reference().values() if isinstance(each, CopyHook)]:
        hook()
    users = ((key, hook) for key, hook in reference().items() if not isinstance(hook, HiddenHook))
    return collections.OrderedDict, (), None, None, iter(list(users))


class CallWrapper:
    """Turns `module(*args, **keywords)` into `method(module, forward, args, keywords)`, until it is removed.

    A forward hook would not do: TorchScript compiles those, and torch.compile traces them.
    """

    def __init__(self, module: nn.Module, method: Callable[..., Any]) -> None:
        self._module = weakref.ref(module)
        self._method = weakref.WeakMethod(method)
        self._inner: Any = torch_internals.call_wrapper(module)  # another optimizer's, or `module.compile()`'s
        torch_internals.wrap_calls(module, self)

    @torch_internals.runs_eagerly
    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        module: Any = self._module()
        if is_compiling():
            return torch_internals.unwrapped_call(module)(*args, **keywords)
        if (called := torch_internals.called_module()) is not module:  # DataParallel's replica of it
            return torch_internals.unwrapped_call(called)(*args, **keywords)
        return self.call(module, *args, **keywords)

    @torch_internals.runs_eagerly
    def call(self, module: nn.Module, /, *args: Any, **keywords: Any) -> Any:
        forward = self._inner or torch_internals.unwrapped_call(module)
        if type(forward) is CallWrapper:
            forward = functools.partial(forward.call, module)
        method = self._method()
        return method(module, forward, args, keywords) if method else forward(*args, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # for a module that copies its own attributes

    def remove(self) -> None:
        if (module := self._module()) is None:
            return
        if (outer := torch_internals.call_wrapper(module)) is self:
            torch_internals.wrap_calls(module, self._inner)
        while isinstance(outer, CallWrapper):
            if outer._inner is self:  # noqa: SLF001 (its own class)
                outer._inner = self._inner  # noqa: SLF001
            outer = outer._inner  # noqa: SLF001
