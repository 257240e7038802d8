"""Keeps a module's weights from changing during any call of it, by any number of threads."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

_LEAST_PATIENCE, _POLL_SECONDS, _LONG_WAIT_SECONDS = 0.02, 0.005, 10.0

log = logging.getLogger("hogwild")


class Gate:
    """A readers-writer lock, in which one long call does not make all later calls wait for the writer.

    New calls wait only while every call under way is young, and so likely to end soon. The longer the writer has
    waited, the older a call may be. So calls that always overlap cannot keep it out for ever.
    """

    def __init__(self) -> None:
        self._changed, self._writing = threading.Condition(), threading.RLock()
        self.is_closed = False
        self._calls: dict[int, list[float]] = {}  # by thread: when each of those under way began
        self._writer, self._writer_came_at = 0, 0.0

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
            while self.is_closed and thread not in self._calls and thread != self._writer:
                self._changed.wait()
            (calls := self._calls.setdefault(thread, [])).append(began := time.monotonic())
        try:
            yield
        finally:
            with self._changed:
                calls.remove(began)
                if not calls:
                    del self._calls[thread]
                if self._writer:  # at once, or this thread's next call would get in first
                    self._close_if_calls_are_young()

    def _close_if_calls_are_young(self) -> bool:
        """Returns whether the writer has any to wait for."""
        now, others = time.monotonic(), [each[0] for thread, each in self._calls.items() if thread != self._writer]
        was_closed, patience = self.is_closed, _LEAST_PATIENCE + (now - self._writer_came_at) / 2
        self.is_closed = now - min(others, default=now) < patience
        if not others or (was_closed and not self.is_closed):
            self._changed.notify_all()
        return bool(others)

    @contextlib.contextmanager
    def writing(self, given_up: threading.Event | None = None) -> Iterator[None]:
        """Raises `InterruptedError` if it is `given_up` while it waits."""
        with self._writing:
            try:
                with self._changed:
                    self._writer, self._writer_came_at, has_warned = threading.get_ident(), time.monotonic(), False
                    while self._close_if_calls_are_young():
                        if given_up and given_up.is_set():
                            raise InterruptedError
                        if not has_warned and time.monotonic() - self._writer_came_at > _LONG_WAIT_SECONDS:
                            has_warned = True
                            log.warning(
                                "hogwild: new weights have waited %g s for calls of the model to end. In a coroutine,"
                                " use `async with reader.model()`", _LONG_WAIT_SECONDS,
                            )  # fmt: skip
                        self._changed.wait(_POLL_SECONDS)
                yield
            finally:
                with self._changed:
                    self._writer, self.is_closed = 0, False
                    self._changed.notify_all()
