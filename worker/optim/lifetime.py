"""The optimizers open in this process: their default names, and closing them when it ends."""

import atexit
import contextlib
import gc
import itertools
import multiprocessing
import multiprocessing.util
import os
import sys
import weakref
from typing import Any

from torch import Tensor

from hogwild.protocol.errors import HogwildError
from hogwild.worker.client.model import ModelClient

_open: "weakref.WeakKeyDictionary[Any, tuple[int, list[str], str]]" = weakref.WeakKeyDictionary()
_watched_children: set[int] = set()
# Kept alive from here, or the collector could close an optimizer's sockets before the optimizer has used them to leave.
_clients: set[ModelClient] = set()
_trained_before: dict[tuple[str, str], "weakref.ref[Tensor]"] = {}  # by server and name: a closed one's first parameter


def default_name(endpoints: list[str]) -> str:
    def taken() -> set[str]:
        return {name for pid, at, name in list(_open.values()) if (pid, at) == (os.getpid(), endpoints)}

    if "default" in taken():
        gc.collect()  # or the name would depend on when the collector last ran
    names = itertools.chain(["default"], (f"default-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken())


def has_trained(client: ModelClient, parameters: list[Tensor]) -> bool:
    """Whether an earlier optimizer of this process trained these very tensors, as this same model."""
    reference = _trained_before.get((client.server, client.name))
    return reference is not None and any(parameter is reference() for parameter in parameters)


def opened(optimizer: Any, endpoints: list[str], client: ModelClient) -> None:
    _open[optimizer] = os.getpid(), endpoints, client.name
    _clients.add(client)
    # Registered anew so that it runs first, while any server that this process started is still up.
    atexit.unregister(close_all)
    atexit.register(close_all)
    if multiprocessing.parent_process() and os.getpid() not in _watched_children:  # those skip atexit
        _watched_children.add(os.getpid())
        multiprocessing.util.Finalize(None, close_all, exitpriority=10)


def closed(optimizer: Any, client: ModelClient, trained: Tensor | None) -> None:
    _open.pop(optimizer, None)
    _clients.discard(client)
    if trained is not None:
        _trained_before[client.server, client.name] = weakref.ref(trained)


def close_all() -> None:
    for optimizer in list(_open):
        with contextlib.suppress(HogwildError):
            optimizer._close(asked=False, failed=hasattr(sys, "last_value"))  # noqa: SLF001 (ours, but hidden)
