"""Keeps a module's weights from changing during any call of it, by any number of threads."""

import contextlib
import threading
import time
from collections.abc import Iterator

_LEAST_PATIENCE, _POLL_SECONDS = 0.02, 0.005


class Gate:
    """A readers-writer lock, in which one long call does not make all later calls wait for the writer.

    New calls wait only while every call under way is young, and so likely to end soon. The longer the writer has
    waited, the older a call may be. So calls that always overlap cannot keep it out for ever.
    """

    def __init__(self) -> None:
        self._changed, self._is_closed, self._writing = threading.Condition(), False, threading.RLock()
        self._calls: dict[int, list[float]] = {}  # by thread: when each of those under way began
        self._writer = 0

    def after_fork(self) -> None:
        own = {thread: calls for thread, calls in self._calls.items() if thread == threading.get_ident()}
        Gate.__init__(self)
        self._calls = own

    @property
    def is_in_a_call(self) -> bool:
        return threading.get_ident() in self._calls

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            while self._is_closed and thread not in self._calls and thread != self._writer:
                self._changed.wait()
            (calls := self._calls.setdefault(thread, [])).append(began := time.monotonic())
        try:
            yield
        finally:
            with self._changed:
                calls.remove(began)
                if not calls:
                    del self._calls[thread]
                    self._changed.notify_all()

    @contextlib.contextmanager
    def writing(self, given_up: threading.Event | None = None) -> Iterator[None]:
        """Raises `InterruptedError` if it is `given_up` while it waits."""
        began = time.monotonic()
        with self._writing:
            try:
                with self._changed:
                    self._writer = threading.get_ident()
                    while others := [each[0] for thread, each in self._calls.items() if thread != self._writer]:
                        if given_up and given_up.is_set():
                            raise InterruptedError
                        now = time.monotonic()
                        self._close(now - min(others) < _LEAST_PATIENCE + (now - began) / 2)
                        self._changed.wait(_POLL_SECONDS)
                    self._close(True)
                yield
            finally:
                with self._changed:
                    self._writer = 0
                    self._close(False)

    def _close(self, is_closed: bool) -> None:
        if self._is_closed and not is_closed:
            self._changed.notify_all()
        self._is_closed = is_closed
