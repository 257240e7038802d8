"""Work that another thread does, and that the caller may wait for through any number of interruptions.

Python raises KeyboardInterrupt between any two calls of the main thread, which can leave the locks of
`concurrent.futures` held for good. So the caller uses nothing but `SimpleQueue`, and may repeat any step.
"""

import contextlib
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

_POLL_SECONDS = 0.5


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


class TaskThread:
    def __init__(self, name: str) -> None:
        inbox = queue.SimpleQueue[Task | None]()
        self._thread = threading.Thread(target=_serve, args=(inbox,), name=name, daemon=True)
        self._thread.start()
        self.send, self.close = inbox.put, weakref.finalize(self, inbox.put, None)
        self.close.atexit = False  # optimizers still make requests at exit

    @property
    def is_calling(self) -> bool:
        return threading.current_thread() is self._thread

    def finish(self, task: Task) -> None:
        if self.close.alive:
            self.send(task)  # in case an interruption came just before it was sent
        else:  # it has been collected, so its thread is ending
            task.run()
        while not task.done:
            task.wait_for(_POLL_SECONDS)


def _serve(inbox: "queue.SimpleQueue[Task | None]") -> None:
    while task := inbox.get():
        task.run()
        del task  # or it would keep its result alive


def despite_interrupts(action: Callable[[], None]) -> None:
    """Runs it again if Ctrl-C cuts it short, so it must be safe to repeat."""
    try:
        action()
    except BaseException:
        action()
        raise
