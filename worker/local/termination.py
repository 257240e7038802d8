"""Has SIGTERM wait until the local steps are sent. Launchers stop their workers with it."""

import os
import signal
import threading
from collections.abc import Callable

from hogwild.worker import worker_status


def before_termination(send: Callable[[Callable[[], None]], None]) -> None:
    """`send` is given what ends the process. A script with a handler of its own ends in its own way."""

    def terminate() -> None:
        os.kill(os.getpid(), signal.SIGTERM)

    def handle(*_: object) -> None:
        if signal.getsignal(signal.SIGTERM) is not handle:  # a later handler is passing the signal on
            return
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.getpid() != owner:
            return terminate()
        worker_status.note(worker_status.SENDING)
        return send(terminate)

    owner = os.getpid()
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, handle)
