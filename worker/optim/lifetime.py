"""The optimizers open in this process: their default names, and closing them when it ends."""

import atexit
import contextlib
import gc
import itertools
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
import warnings
import weakref
from typing import Any

from torch import Tensor

from hogwild.protocol.errors import HogwildError
from hogwild.worker.client.model import ModelClient
from hogwild.worker.replica.edits import listed
from hogwild.worker.replica.replica import Replica
from hogwild.worker.replica.tensors import LocalTensor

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


def warn_of_going_on(replica: Replica, carried_over: list[LocalTensor], named: bool) -> None:
    """If an earlier optimizer of this process trained this model. Another module that is `named` so may mean to."""
    client = replica.client
    if not (carried_over and client.version and (reference := _trained_before.get((client.server, client.name)))):
        return
    text = (
        f"{listed(carried_over)} go on from the shared weights and state that an earlier optimizer left as"
        f" {client.name!r}, where torch.optim would start afresh. For a new phase or trial, give another name="
    )
    if named and not any(local.tensor is reference() for local in replica.tensors):
        logging.getLogger("hogwild").warning("%s", text)
    else:
        warnings.warn(text, stacklevel=4)


def opened(optimizer: Any, endpoints: list[str], client: ModelClient) -> None:
    _open[optimizer] = os.getpid(), endpoints, client.name
    _clients.add(client)
    # Registered anew so that it runs first, while any server that this process started is still up.
    atexit.unregister(close_all)
    atexit.register(close_all)
    if multiprocessing.parent_process() and os.getpid() not in _watched_children:  # those skip atexit
        _watched_children.add(os.getpid())
        multiprocessing.util.Finalize(None, close_all, exitpriority=10)


def closed(optimizer: Any, replica: Replica) -> None:
    _open.pop(optimizer, None)
    _clients.discard(replica.client)
    if replica.pushes and replica.trained:
        _trained_before[replica.client.server, replica.client.name] = weakref.ref(replica.trained[0].tensor)


def close_all() -> None:
    for optimizer in list(_open):
        with contextlib.suppress(HogwildError):
            optimizer._close(asked=False, failed=hasattr(sys, "last_value"))  # noqa: SLF001 (ours, but hidden)
