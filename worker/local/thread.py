"""The thread that talks to the servers. Ctrl-C may cut any wait for it short."""

import threading
import weakref

from hogwild.worker import worker_status
from hogwild.worker.client.tasks import Inbox, Task, serve

_POLL_SECONDS = 0.5


class ExchangeThread:
    def __init__(self) -> None:
        self._inbox = Inbox()
        self._thread = threading.Thread(target=serve, args=(self._inbox,), name=worker_status.OWN_THREAD, daemon=True)
        self._thread.start()
        self.close = weakref.finalize(self, self._inbox.put, None)
        self.close.atexit = False  # the last steps have yet to be sent

    @property
    def is_calling(self) -> bool:
        return threading.current_thread() is self._thread

    def send(self, task: Task) -> None:
        self._inbox.put(task)

    def finish(self, task: Task) -> None:
        if self.close.alive:
            self.send(task)  # in case an interruption came just before it was sent
        else:  # it has been collected, so its thread is ending
            task.run()
        while not task.done:
            task.wait_for(_POLL_SECONDS)
