"""Work that another thread does, and that the caller may wait for through any number of interruptions.

Python raises KeyboardInterrupt between any two calls of the main thread, which can leave the locks of
`concurrent.futures` held for good. So the caller uses nothing but `SimpleQueue`, and may repeat any step.
"""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any


class Task:
    def __init__(self, work: Callable[[], Any], finished: "queue.SimpleQueue[None] | None" = None) -> None:
        """Tasks that are waited for together share `finished`."""
        self._work: Callable[[], Any] | None = work  # None once it is done
        self._claim = threading.Lock()  # never released: whichever thread gets it does the work
        self._finished = finished or queue.SimpleQueue()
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


Inbox = queue.SimpleQueue[Task | None]


def serve(inbox: Inbox) -> None:
    while task := inbox.get():
        task.run()
        del task  # or it would keep its result alive


def despite_interrupts(action: Callable[[], None]) -> None:
    """For one that may be repeated, and must not be left half done by Ctrl-C."""
    try:
        action()
    except BaseException:
        action()
        raise
