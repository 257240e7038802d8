"""Has a forked server fail its n-th allocation, mapping or file operation, as SQLite's tests do."""

import contextlib
import errno
import os
import sys
import threading

import numpy as np

_ERRORS = {"open": errno.EMFILE, "os.listdir": errno.EMFILE, "os.scandir": errno.EMFILE} | dict.fromkeys(
    ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate", "os.link"), errno.ENOSPC
)


class Failure:
    """Only operations on paths under `roots` count, so that imports go on working."""

    def __init__(self, folder, *roots):
        self._file, self._roots = folder / "countdown", tuple(map(str, roots))
        np.zeros(1, np.int64).tofile(self._file)

    def _countdown(self):
        return np.memmap(self._file, np.int64)

    def install(self):
        left, lock = self._countdown(), threading.Lock()

        def operation(error):
            with lock:
                is_due, left[0] = left[0] == 1, max(left[0] - 1, 0)
            if is_due:
                raise MemoryError if error is MemoryError else OSError(error, os.strerror(error))

        def audit(event, arguments):
            if event == "mmap.__new__":
                operation(errno.ENOMEM)
            elif event in _ERRORS and str(arguments[0]).startswith(self._roots):
                operation(_ERRORS[event])

        def wrap(owner, name, error):
            function = getattr(owner, name)

            def wrapped(*args, **keywords):
                if sys._getframe(1).f_globals["__name__"].startswith("hogwild."):
                    operation(error)
                return function(*args, **keywords)

            setattr(owner, name, wrapped)

        sys.addaudithook(audit)
        for name in ("fsync", "posix_fallocate"):
            wrap(os, name, errno.ENOSPC)
        for name in ("empty", "zeros", "full", "concatenate"):
            wrap(np, name, MemoryError)

    @contextlib.contextmanager
    def at(self, number):
        """Afterwards, the list that it yields says whether the server got that far."""
        left, happened = self._countdown(), []
        left[0] = number
        try:
            yield happened
        finally:
            happened += [True] * int(left[0] == 0)
            left[0] = 0
