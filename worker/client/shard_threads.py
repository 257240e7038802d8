"""A thread for each shard, so that Ctrl-C cannot leave a push on some shards only."""

import contextlib
import logging
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from hogwild.worker.client.tasks import Inbox, Task, serve

log = logging.getLogger("hogwild")

_SILENT_SECONDS = 1.0


def _stop(inboxes: list[Inbox]) -> None:
    for inbox in inboxes:
        inbox.put(None)


class ShardThreads:
    def __init__(self, size: int, cancel: Callable[[bool], None]) -> None:
        """`cancel(True)` makes all work end soon, until `cancel(False)`."""
        self._cancel = cancel
        self._inboxes = [Inbox() for _ in range(size)]
        self._threads = [
            threading.Thread(target=serve, args=(inbox,), name="hogwild-shard", daemon=True) for inbox in self._inboxes
        ]
        for thread in self._threads:
            thread.start()
        self.close = weakref.finalize(self, _stop, self._inboxes)
        self.close.atexit = False  # optimizers still send their `Leave` at exit

    def run(self, works: Sequence[Callable[[], Any]], finishes: bool) -> list[Any]:
        """Returns only once all the works have ended, since they point into the caller's tensors.

        If it `finishes`, the first interruption is raised once the work is done, and only a second one cancels it.
        """
        if threading.current_thread() in self._threads or not self.close.alive:  # garbage collection may call this
            return [work() for work in works]
        finished = queue.SimpleQueue[None]()
        tasks = [Task(work, finished) for work in works]
        interruption, cancelled = None, False
        self._cancel(False)
        while True:
            try:
                for inbox, task in zip(self._inboxes, tasks, strict=True):
                    inbox.put(task)
                if cancelled:
                    self._cancel(True)
                _wait(tasks, finished, explain=interruption is not None and not cancelled)
                break
            except BaseException as error:
                interruption, cancelled = interruption or error, interruption is not None or not finishes
        self._cancel(False)
        errors = [task.error for task in tasks if task.error]
        if interruption and finishes and errors:
            log.warning("hogwild: interrupted, so only some shards may have taken the last request")
        if finishes and 0 < len(errors) < len(tasks):
            errors[0].add_note("The other shards took this request, so the model has only a part of it.")
        if errors or interruption:
            raise interruption or errors[0]
        return [task.result for task in tasks]


def _wait(tasks: list[Task], finished: "queue.SimpleQueue[None]", explain: bool) -> None:
    began = time.monotonic()
    while not all(task.done for task in tasks):
        with contextlib.suppress(queue.Empty):
            finished.get(timeout=_SILENT_SECONDS)
        if explain and time.monotonic() - began >= _SILENT_SECONDS:
            explain = False
            log.warning("hogwild: waiting for every shard to take this request; interrupt again to abandon it")
