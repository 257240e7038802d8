"""The gradients that a script has made since its last step."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from hogwild.worker.replica.tensor import LocalTensor
from hogwild.worker.torch_internals import version_of

Mark = tuple[object, ...]


def mark_of_first(trained: Iterable[LocalTensor]) -> Mark:
    """Tells the first gradient that there is from any later one. Empty if there is none."""
    for local in trained:
        if local.remote and (lookups := local.placeholder.unshown):
            return lookups[-1], 0
        if isinstance(gradient := local.tensor.grad, Tensor):
            return weakref.ref(gradient), version_of(gradient)
    return ()


def is_same(some: Mark, others: Mark) -> bool:
    return bool(others) and some[0] is others[0] and some[1] == others[1]  # a tensor has one plain weak reference


@contextlib.contextmanager
def muted(trained: Iterable[LocalTensor]) -> Iterator[None]:
    """Inside it, backward passes add nothing to the gradients."""
    with contextlib.ExitStack() as undo:
        for local in trained:
            if local.remote:
                undo.callback(setattr, local.placeholder, "is_muted", False)
                local.placeholder.is_muted = True
            elif local.tensor.requires_grad:
                undo.enter_context(local.tensor.register_hook(torch.zeros_like))
        yield


def clear(trained: Iterable[LocalTensor]) -> None:
    """It leaves zeros, since a GradScaler needs some gradients to look at."""
    for local in trained:
        if local.remote or (local.tensor.grad is not None and local.tensor.grad.is_sparse):
            local.tensor.grad = None
        elif local.tensor.grad is not None:
            local.tensor.grad.detach().zero_()
