"""The thread that talks to the servers. Ctrl-C may cut any wait for it short."""

import threading
import weakref

from hogwild.worker import stage
from hogwild.worker.client.errands import Errand, Inbox, serve

_POLL_SECONDS = 0.5


class ExchangeThread:
    def __init__(self) -> None:
        self._inbox = Inbox()
        self._thread = threading.Thread(target=serve, args=(self._inbox,), name=stage.OWN_THREAD, daemon=True)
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
        else:  # it has been collected, so its thread is ending
            errand.run()
        while not errand.done:
            errand.wait_for(_POLL_SECONDS)
