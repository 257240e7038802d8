"""The result of a lookup that has yet to be sent, so that a model's lookups can travel together."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from hogwild.worker.torch_internals import (
    call_uncompiled,
    compiler_callback,
    leaves,
    swap_tensors,
    without_dispatch,
    without_subclasses,
)

_ATTRIBUTES = "shape", "ndim", "dtype", "device", "requires_grad", "grad_fn", "is_cuda"
_ABOUT_ITS_FORM = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.__hash__, Tensor.is_floating_point}
_ABOUT_ITS_FORM |= {getattr(Tensor, name).__get__ for name in _ATTRIBUTES}


class Awaited(Tensor):
    """The first use of its values sends for them. It holds NaN until they come, and is then a plain tensor."""

    send: Callable[[], None]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        if function in _ABOUT_ITS_FORM:
            with without_subclasses():
                return function(*args, **keywords or {})
        _send_for(args, keywords)
        if not any(type(each) is Awaited for each in leaves((args, keywords))):
            return function(*args, **keywords or {})  # so that any other subclass has its say
        with without_subclasses():
            return function(*args, **keywords or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        """For what gets past the other, as TorchScript and `vmap` do. They may hold it still, after it has come."""
        _send_for(args, keywords)
        with without_dispatch(), without_subclasses():
            return function(*args, **keywords or {})


def _send_for(*arguments: Any) -> None:
    for each in leaves(arguments):
        if type(each) is Awaited and "send" in vars(each):
            call_uncompiled(each.send) if is_compiling() or compiler_callback() else each.send()


def awaiting(result: Tensor, send: Callable[[], None]) -> Awaited:
    """What to hand out in place of a result that has no values yet."""
    result.data.fill_(torch.nan)
    awaited = result.as_subclass(Awaited)
    awaited.send = send
    return awaited


def has_come(awaited: Awaited, result: Tensor) -> None:
    """Makes the object that was handed out the result itself."""
    del awaited.send
    swap_tensors(awaited, result)
