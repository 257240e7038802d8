"""The thread that talks to the servers. As in `client/crew.py`, Ctrl-C may cut any wait for it short."""

import contextlib
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

from hogwild.worker import stage

_POLL_SECONDS = 0.5


class Errand:
    def __init__(self, work: Callable[[], Any]) -> None:
        self._work: Callable[[], Any] | None = work
        self._claim = threading.Lock()  # never released: whichever thread gets it does the work
        self._finished = queue.SimpleQueue[None]()
        self.result: Any = None
        self.error: BaseException | None = None

    @property
    def done(self) -> bool:
        return self._work is None

    def run(self) -> None:
        if self._work and self._claim.acquire(blocking=False):
            try:
                self.result = self._work()
            except BaseException as error:
                self.error = error
            self._work = None
            self._finished.put(None)

    def wait_for(self, seconds: float) -> None:
        if not self.done:
            with contextlib.suppress(queue.Empty):
                self._finished.get(timeout=seconds)


def _serve(inbox: "queue.SimpleQueue[Errand | None]") -> None:
    while errand := inbox.get():
        errand.run()
        del errand  # or it would keep its result alive


class Courier:
    def __init__(self) -> None:
        self._inbox = queue.SimpleQueue[Errand | None]()
        self._thread = threading.Thread(target=_serve, args=(self._inbox,), name=stage.OWN_THREAD, daemon=True)
        self._thread.start()
        self.close = weakref.finalize(self, self._inbox.put, None)
        self.close.atexit = False  # the last steps have yet to be sent

    @property
    def is_calling(self) -> bool:
        return threading.current_thread() is self._thread

    def send(self, errand: Errand) -> None:
        self._inbox.put(errand)

    def finish(self, errand: Errand) -> None:
        if self.close.alive:
            self.send(errand)  # in case an interruption came just before it was sent
        else:  # the collector has been to it first, so its thread is ending
            errand.run()
        while not errand.done:
            errand.wait_for(_POLL_SECONDS)
