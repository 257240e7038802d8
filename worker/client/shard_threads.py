"""A thread for each shard, so that Ctrl-C cannot leave a push on some shards only."""

import contextlib
import logging
import queue
import time
from collections.abc import Callable, Sequence
from typing import Any

from hogwild.worker.client.tasks import Task, TaskThread

log = logging.getLogger("hogwild")

_SILENT_SECONDS = 1.0


class ShardThreads:
    def __init__(self, size: int, cancel: Callable[[bool], None]) -> None:
        """`cancel(True)` makes all work end soon, until `cancel(False)`."""
        self._cancel, self._threads = cancel, [TaskThread("hogwild-shard") for _ in range(size)]

    def close(self) -> None:
        for thread in self._threads:
            thread.close()

    def run(self, works: Sequence[Callable[[], Any]], finishes: bool) -> list[Any]:
        """Returns only once all the works have ended, since they point into the caller's tensors.

        If it `finishes`, the first interruption is raised once the work is done, and only a second one cancels it.
        """
        if any(each.is_calling or not each.close.alive for each in self._threads):  # garbage collection may call this
            return [work() for work in works]
        finished = queue.SimpleQueue[None]()
        tasks = [Task(work, finished) for work in works]
        interruption, cancelled = None, False
        self._cancel(False)
        while True:
            try:
                for thread, task in zip(self._threads, tasks, strict=True):
                    thread.send(task)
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
