"""Work that no request waits for. Its failures are logged and shown in status, and its caller tries again."""

import concurrent.futures
import contextlib
import logging
import threading
from collections.abc import Iterator

from hogwild.protocol.errors import HogwildError

log = logging.getLogger("hogwild")


class Failures:
    def __init__(self) -> None:
        self.by_task: dict[str, str] = {}  # until it next succeeds

    @contextlib.contextmanager
    def noted(self, task: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            foreseen = isinstance(error, HogwildError | OSError)
            text = str(error) if isinstance(error, HogwildError) else f"{task} failed, and will be retried: {error!r}"
            if self.by_task.get(task) != text:
                log.error("%s", text, exc_info=not foreseen)
            self.by_task[task] = text
        else:
            self.by_task.pop(task, None)


def started_pool(threads: int, name: str) -> concurrent.futures.ThreadPoolExecutor:
    """A pool that later failed to start a thread would raise, and yet run that job at some unknown time."""
    pool, all_up = concurrent.futures.ThreadPoolExecutor(threads, name), threading.Barrier(threads)
    try:
        for _ in range(threads):
            pool.submit(all_up.wait)
    except RuntimeError as error:
        all_up.abort()
        raise HogwildError(f"cannot start {threads} threads: {error}") from None
    return pool
