"""Reports and check-ins, which a worker need not wait for."""

import collections
import functools
import time
from collections.abc import Callable
from typing import Any

from hogwild.protocol import limits
from hogwild.protocol.errors import UnreachableError
from hogwild.worker.client.tasks import Task, TaskThread
from hogwild.worker.optim.progress import Progress
from hogwild.worker.optim.session import Session

_Fields = dict[str, dict[str, Any]]  # as `report_progress` takes them
_Waiting = collections.deque[tuple[_Fields, Callable[[Progress], object] | None]]
_MOST_VALUES = limits.ARRAYS // 64  # in one report, so that its header fits


def _deliver(session: Session, check_in: Callable[[], object], waiting: _Waiting) -> None:
    """All that have gathered, in few requests, since on a distant link each takes longer than a step."""
    if not waiting:
        check_in()
    left = len(waiting)  # any that come meanwhile must not hold up an exchange
    while left:
        metrics, notes, callbacks, values = collections.defaultdict[str, list[float]](list), {}, [], 0
        while left and values < _MOST_VALUES:
            (fields, then), left = waiting.popleft(), left - 1
            for name, numbers in fields["metrics"].items():
                metrics[name] += numbers
                values += len(numbers)
            notes.update(fields["notes"])
            callbacks += [then] if then else []
        progress = session.report_progress({}, metrics, notes)
        for callback in callbacks:
            callback(progress)


class Reports:
    def __init__(self, session: Session, thread: TaskThread, check_in: Callable[[], object]) -> None:
        self._session, self._thread, self._waiting = session, thread, _Waiting()
        self._deliver = functools.partial(_deliver, session, check_in, self._waiting)
        self._task: Task | None = None

    def post(self, fields: _Fields, then: Callable[[Progress], object] | None = None) -> None:
        self._waiting.append((fields, then))
        self.keep_in_touch()

    def keep_in_touch(self, silence: float = 2.0, patience: float = 0.0) -> None:
        """A round may outlast the server's lease. A dead server is left for the next exchange to find."""
        if self._task and not self._task.done:
            return
        task, self._task = self._task, None
        if task and task.error and not isinstance(task.error, UnreachableError):
            raise task.error
        if self._waiting or time.monotonic() - self._session.heard_at > silence:
            self._task = task = Task(self._deliver)
            self._thread.send(task)
            if patience:
                task.wait_for(patience)

    def flush(self) -> None:
        if task := self._task:
            self._thread.finish(task)
            self._task = None
            if task.error and not isinstance(task.error, UnreachableError):
                raise task.error
        if self._waiting:
            self._deliver()
