"""Real servers that a test can hold at a chosen point, or that wait less. They import this, so it has no torch."""

import concurrent.futures
import contextlib
import functools
import inspect
import itertools
import sys
import time
from unittest import mock

import forked

from hogwild.server import main, recovery

_changes = []


def _main(changes, *arguments):
    for change in changes:
        change()
    forked._main(*arguments)


@contextlib.contextmanager
def in_servers(change):
    """Each server that is forked inside first calls `change`."""
    _changes.append(change)
    try:
        with mock.patch.object(forked, "_main", functools.partial(_main, list(_changes))):
            yield
    finally:
        _changes.remove(change)


def shorten_timers():
    mock.patch.multiple(main, _TICK_SECONDS=0.05, _QUIET_SECONDS=0.3).start()
    mock.patch.multiple(recovery, _GATHERING_SECONDS=0.05).start()


def _wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline, f"the gate was never {path.name}"
        time.sleep(0.002)


class Gate:
    """Once armed, it lets `passes` calls of `owner.name` through, and stops the next."""

    def __init__(self, folder, owner, name, passes=0):
        self._owner = owner.__name__ if inspect.ismodule(owner) else owner  # a module cannot be pickled
        self._name, self._passes = name, passes
        self._armed, self._reached, self._opened = (folder / state for state in ("armed", "reached", "opened"))

    def is_armed(self):
        return self._armed.exists()

    def install(self):
        owner = sys.modules[self._owner] if isinstance(self._owner, str) else self._owner
        function, calls = getattr(owner, self._name), itertools.count()

        def gated(*args, **keywords):
            if self.is_armed() and next(calls) == self._passes:
                self._reached.touch()
                _wait_for(self._opened)
            return function(*args, **keywords)

        setattr(owner, self._name, gated)

    @contextlib.contextmanager
    def stuck_in(self, action):
        self._armed.touch()
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            result = thread.submit(action)
            try:
                _wait_for(self._reached)
                yield
            finally:
                self._opened.touch()
            result.result(60)
