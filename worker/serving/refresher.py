"""The thread that refreshes a reader, in this process and in its forks."""

import concurrent.futures
import contextlib
import logging
import math
import os
import queue
import threading
import time
import weakref
from typing import Any

from hogwild.protocol.errors import HogwildError
from hogwild.worker.serving.follower import Follower

log = logging.getLogger("hogwild")

SAME_PIN = object()
_PATIENCE_SECONDS = 5.0  # of a refresh that nobody has asked for, so that one which is asked for need not wait long
_MARGIN = 0.9  # of `every`
_Request = tuple[Any, concurrent.futures.Future[None]]


class Refresher:
    """Every refresh runs in its thread. So Ctrl-C cannot cut one short, and the caller's thread can still fork."""

    def __init__(self, follower: Follower, every: float, timeout: float) -> None:
        self.follower, self._every, self._timeout = follower, every, timeout
        self._start()
        _refreshers.add(self)

    def _start(self) -> None:
        self._requests, self._asking = queue.SimpleQueue[_Request | None](), threading.Lock()
        self._thread = threading.Thread(target=self._run, name="hogwild-reader", daemon=True)
        self._thread.start()

    def after_fork(self) -> None:
        """The parent's connections stay the parent's."""
        self._inherited = vars(self.follower).copy()
        self.follower.gate.after_fork()
        if not self.follower.closed.is_set():
            self.follower.connect()
            self._start()

    def ask(self, pin: object) -> None:
        if self.follower.gate.is_in_a_call:
            raise HogwildError("a reader cannot be refreshed inside a call of it, or inside `with reader.model()`")
        with self._asking:
            self.check_open()
            self._requests.put((pin, done := concurrent.futures.Future[None]()))
        done.result()

    def check_open(self) -> None:
        if self.follower.closed.is_set():
            raise HogwildError("this reader is closed")

    def close(self) -> None:
        with self._asking:
            self.follower.cancel()
            self._requests.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        follower, problem = self.follower, ""
        due = follower.held.as_of + self._every * _MARGIN if follower.held.sources else math.inf
        with contextlib.closing(follower):
            while True:
                try:
                    request = self._requests.get(timeout=min(max(due - time.monotonic(), 0), threading.TIMEOUT_MAX))
                    if request is None:
                        return
                except queue.Empty:
                    request = None
                began, error = time.monotonic(), self._refresh(request)
                if request is None and not follower.closed.is_set():
                    problem = self._tell_of(error, problem)
                # The next should end before these weights are `every` old, but must leave this process time to serve.
                took = time.monotonic() - began
                pause = min(self._every, 1) if error else max(self._every * _MARGIN - 2 * took, min(took, self._every))
                due = began + took + pause if follower.held.sources else math.inf

    def _refresh(self, request: _Request | None) -> Exception | None:
        pin: Any
        pin, done = request or (SAME_PIN, concurrent.futures.Future())
        try:
            self.check_open()
            timeout = self._timeout if request else min(self._timeout, _PATIENCE_SECONDS)
            self.follower.refresh(self.follower.held.checkpoint if pin is SAME_PIN else pin, timeout)
        except Exception as error:
            done.set_exception(HogwildError("this reader is closed") if self.follower.closed.is_set() else error)
        else:
            done.set_result(None)
        return done.exception()  # type: ignore[return-value]

    def _tell_of(self, error: Exception | None, last: str) -> str:
        problem, version = str(error or ""), self.follower.held.version
        if error and type(error).__name__ != last:
            log.warning("hogwild: a reader goes on with version %d, since it cannot refresh: %s", version, problem)
        elif last and not error:
            log.warning("hogwild: the reader has refreshed again, to version %d", version)
        return type(error).__name__ if error else ""


_refreshers: "weakref.WeakSet[Refresher]" = weakref.WeakSet()
_forking, _held_for_fork = threading.Lock(), list[Refresher]()


def _before_fork() -> None:
    """A child must not get a module that is half changed."""
    _forking.acquire()
    _held_for_fork[:] = _refreshers
    for each in _held_for_fork:
        each.follower.changing.acquire()


def _after_fork(is_child: bool) -> None:
    while _held_for_fork:
        (each := _held_for_fork.pop()).follower.changing.release()
        if is_child:
            each.after_fork()
    _forking.release()


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
)
