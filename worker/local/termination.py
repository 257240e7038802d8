"""Has SIGTERM wait until the local steps are sent. Launchers stop their workers with it."""

import faulthandler
import os
import signal
import threading
from collections.abc import Callable

from hogwild.worker import worker_status

_is_watching = False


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
    if signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        return
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handle)
    else:
        _watch(lambda: send(terminate))


def _watch(then: Callable[[], None]) -> None:
    """Only the main thread may set a handler. Any thread may have faulthandler write to a pipe on a signal."""
    global _is_watching
    if _is_watching:
        return
    _is_watching, (reading, writing) = True, os.pipe()

    def wait() -> None:
        os.read(reading, 1)
        faulthandler.unregister(signal.SIGTERM)
        worker_status.note(worker_status.SENDING)
        then()

    faulthandler.register(signal.SIGTERM, writing, all_threads=False)
    os.register_at_fork(after_in_child=lambda: faulthandler.unregister(signal.SIGTERM))
    threading.Thread(target=wait, name="hogwild-sigterm", daemon=True).start()
