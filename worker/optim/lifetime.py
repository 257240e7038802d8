"""The optimizers open in this process: their default names, and closing them when it ends."""

import atexit
import contextlib
import gc
import itertools
import multiprocessing
import multiprocessing.util
import os
import weakref
from typing import Any

from hogwild.protocol.errors import HogwildError

_open: "weakref.WeakKeyDictionary[Any, tuple[int, list[str], str]]" = weakref.WeakKeyDictionary()
_watched_children: set[int] = set()


def default_name(endpoints: list[str]) -> str:
    def taken() -> set[str]:
        return {name for pid, at, name in list(_open.values()) if (pid, at) == (os.getpid(), endpoints)}

    if "default" in taken():
        gc.collect()  # or the name would depend on when the collector last ran
    names = itertools.chain(["default"], (f"default-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken())


def opened(optimizer: Any, endpoints: list[str], name: str) -> None:
    _open[optimizer] = os.getpid(), endpoints, name
    # Registered anew so that it runs first, while any server that this process started is still up.
    atexit.unregister(close_all)
    atexit.register(close_all)
    if multiprocessing.parent_process() and os.getpid() not in _watched_children:  # those skip atexit
        _watched_children.add(os.getpid())
        multiprocessing.util.Finalize(None, close_all, exitpriority=10)


def closed(optimizer: Any) -> None:
    _open.pop(optimizer, None)


def close_all() -> None:
    for optimizer in list(_open):
        with contextlib.suppress(HogwildError):
            optimizer._close(hurry=True)  # noqa: SLF001 (ours, but hidden from users)
