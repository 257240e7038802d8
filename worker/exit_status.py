"""Fails the process for an error that cannot reach the script. Python ignores those from `atexit` and `__del__`."""

import contextlib
import ctypes
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Iterator

from hogwild.protocol.errors import HogwildError

_AFTER_OTHER_FINALIZERS = -1000


@contextlib.contextmanager
def failing_on_error() -> Iterator[None]:
    """Prints any `HogwildError`, and has the process exit with 1 whenever it does end."""
    try:
        yield
    except HogwildError as error:
        _fail_at_exit()
        print(f"hogwild: error: {error}", file=sys.stderr, flush=True)


def _fail_at_exit() -> None:
    # The C library's handlers run after Python's, so the script's own clean-up is done and its files are written.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
    if multiprocessing.parent_process():  # a forked one skips those
        multiprocessing.util.Finalize(None, _exit_now, exitpriority=_AFTER_OTHER_FINALIZERS)


def _exit_now() -> None:
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(1)
