"""Keeps work that grows with a model's size off the event loop, where it would delay every other request."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

from hogwild.server.background import started_pool
from hogwild.server.net.endpoint import Request
from hogwild.server.workers import Session

_INLINE_BYTES = 256 << 10  # work on this much takes less time than waking a thread
_INLINE_ALONE_BYTES = 8 << 20  # a few milliseconds


def is_small(size: int, alone: bool = False) -> bool:
    """Whether work on `size` bytes may stay on the loop. More may if its worker is `alone` on its model."""
    return size <= (_INLINE_ALONE_BYTES if alone else _INLINE_BYTES)


class Pool:
    def __init__(self, threads: int, handle: Callable[[Request], None]) -> None:
        self._loop, self._handle = asyncio.get_running_loop(), handle
        self._threads = started_pool(threads, "hogwild-work")
        self.jobs = 0

    def run(
        self,
        request: Request,
        session: Session | None,
        work: Callable[[], Any],
        then: Callable[[Any], None],
        *,
        writes: bool,
    ) -> None:
        """Runs `work` in a thread and `then` back on the loop. The worker's other requests wait until it is done."""

        def in_thread() -> None:
            try:
                self._loop.call_soon_threadsafe(finish, functools.partial(then, work()))
            except Exception as error:
                self._loop.call_soon_threadsafe(finish, functools.partial(request.fail, error))

        def finish(answer: Callable[[], None]) -> None:
            self.jobs -= 1
            queued = None
            if session:
                session.busy = session.writing = False
                queued, session.queued = session.queued, None
            request.guard(answer)
            if queued:
                queued.guard(functools.partial(self._handle, queued))

        if session:
            session.busy, session.writing = True, writes
        self.jobs += 1
        self._threads.submit(in_thread)

    def shutdown(self) -> None:
        self._threads.shutdown()
