"""Encrypts and decrypts for several connections at once.

In each turn of the event loop, every connection with a large payload has one part of it moved, each in a thread. The
loop takes a share and waits for the rest, so no payload can be freed or reused under a thread, and a lone connection
costs no switch of threads.
"""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol


class Busy(Protocol):
    def before_work(self) -> None: ...

    def work(self) -> None:
        """May run in any thread, and raises nothing."""

    def after_work(self) -> None: ...


class CipherThreads:
    def __init__(self) -> None:
        self._loop, self._due = asyncio.get_running_loop(), dict[Busy, None]()
        self._helpers = max(len(os.sched_getaffinity(0)) - 1, 1)
        self._pool = ThreadPoolExecutor(self._helpers, "cipher")

    def add(self, connection: Busy) -> None:
        if not self._due:
            self._loop.call_soon(self._run)
        self._due[connection] = None

    def _run(self) -> None:
        due, self._due = list(self._due), {}
        for each in due:
            each.before_work()
        left = iter(due)

        def work() -> None:
            for each in left:
                each.work()

        helpers = []
        try:
            for _ in range(min(len(due) - 1, self._helpers)):
                helpers.append(self._pool.submit(work))
        except RuntimeError:  # no more threads can be had, so the loop does their share
            pass
        work()
        for helper in helpers:
            helper.result()
        for each in due:
            each.after_work()

    def close(self) -> None:
        self._pool.shutdown()
