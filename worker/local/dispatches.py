"""Reports and check-ins, which a worker need not wait for."""

import collections
import functools
import time
from collections.abc import Callable
from typing import Any

from hogwild.protocol import limits
from hogwild.protocol.errors import UnreachableError
from hogwild.worker.client.errands import Errand
from hogwild.worker.local.courier import Courier
from hogwild.worker.local.outer import Outer
from hogwild.worker.optim.progress import Progress

_Fields = dict[str, dict[str, Any]]  # as `report_progress` takes them
_Waiting = collections.deque[tuple[_Fields, Callable[[Progress], object] | None]]
_MOST_VALUES = limits.ARRAYS // 64  # in one report, so that its header fits


def _deliver(outer: Outer, waiting: _Waiting) -> None:
    """All that have gathered, in few requests, since on a distant link each takes longer than a step."""
    if not waiting:
        outer.check_in()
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
        progress = outer.report_progress(metrics=metrics, notes=notes)
        for callback in callbacks:
            callback(progress)


class Dispatches:
    def __init__(self, outer: Outer, courier: Courier) -> None:
        self._outer, self._courier = outer, courier
        self._waiting = _Waiting()
        self._errand: Errand | None = None

    def post(self, fields: _Fields, then: Callable[[Progress], object] | None = None) -> None:
        self._waiting.append((fields, then))
        self.keep_in_touch()

    def keep_in_touch(self, silence: float = 2.0, patience: float = 0.0) -> None:
        """A round may outlast the server's lease. A dead server is left for the next exchange to find."""
        if self._errand and not self._errand.done:
            return
        errand, self._errand = self._errand, None
        if errand and errand.error and not isinstance(errand.error, UnreachableError):
            raise errand.error
        if self._waiting or time.monotonic() - self._outer.heard_at > silence:
            self._errand = errand = Errand(functools.partial(_deliver, self._outer, self._waiting))
            self._courier.send(errand)
            if patience:
                errand.wait_for(patience)

    def flush(self) -> None:
        if errand := self._errand:
            self._courier.finish(errand)
            self._errand = None
            if errand.error and not isinstance(errand.error, UnreachableError):
                raise errand.error
        if self._waiting:
            _deliver(self._outer, self._waiting)
