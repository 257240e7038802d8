"""A fit whose workers each train on their own part of the data, in the framework's own loop.

Each writes a bookmark before every step, so a restart repeats only the step that was under way. As under DDP, they wait
for one another where the model is evaluated or saved, and at the end of each epoch.
"""

import contextlib
import logging
import time
from collections.abc import Callable

import msgspec

from hogwild._frameworks.barriers import Point, barriers
from hogwild._frameworks.bookmarks import Bookmark, Holders
from hogwild._frameworks.fit import Fit
from hogwild._frameworks.notes import RESTART_SECONDS, pause
from hogwild._frameworks.own_order import OwnOrder
from hogwild._frameworks.patching import nothing, replaced
from hogwild.protocol.errors import HogwildError
from hogwild.worker import worker_status

log = logging.getLogger("hogwild")

_BEFORE_STEP, _IN_STEP, _AFTER_STEP = 1, 2, 3  # the last part of a point
_LAST = 1 << 40
_END: Point = _LAST, 0, 0
_LACK_WORTH_TELLING = 0.05


class OwnParts:
    def __init__(self, fit: Fit, holders: Callable[[], Holders], waits: bool) -> None:
        self._fit, self._notes, self._holders, self.waits = fit, fit.notes, holders, waits and fit.workers > 1
        self._bookmark, self.order = fit.bookmark or Bookmark(), OwnOrder(fit)
        self._point = Bookmark().reached
        self._steps = self._bookmark.steps
        self._has_met = False  # since its last step began
        self._repeating = contextlib.ExitStack()

    def before_step(self, steps: int, position: dict[str, int]) -> None:
        """With no gradients in hand."""
        fit, point = self._fit, (position["epoch"], position["batch"], _BEFORE_STEP)
        self._move_to(point, steps)
        if steps < self._bookmark.steps_sent:  # it has been restarted, and goes through those only to evaluate
            self._repeating.enter_context(fit.feed.repeating())
            self._repeating.enter_context(replaced(self._notes.totals, add=nothing))
        elif not self._notes.adapter.has_unsent_steps:
            self._bookmark = Bookmark(steps=steps, position=position, states=fit.pack(self._holders()))
            self._post(fit.stopped, self.order.take_notes())
            if self._has_met:  # so that no step gets into what the others are still evaluating or saving
                self._has_met = False
                self._wait_for_others()

    def meet(self, steps: int, ends_epoch: int | None = None, is_last: bool = False, stops: bool = False) -> None:
        """Brings the weights that have every worker's steps up to there. `is_last` if this one has none left."""
        fit, (epoch, batch, _) = self._fit, self._point
        point = epoch, batch, _AFTER_STEP if steps > self._steps else _IN_STEP
        if is_last or (stops := stops or fit.stopped):
            point = _END
        elif ends_epoch is not None:
            point = ends_epoch, _LAST, 0
        fit.take_latest_weights(again=False)  # which sends any local steps
        if point <= self._point:
            return
        self._move_to(point, steps)
        self.note_sent(steps, stops)
        if self.waits:
            self._wait_for_others()
            if point != _END and fit.stopped:
                self.meet(steps)
            self._has_met = True
            fit.take_latest_weights(again=True)

    def note_sent(self, steps: int, stops: bool = False) -> None:
        if not self._notes.adapter.has_unsent_steps:
            self._bookmark = msgspec.structs.replace(self._bookmark, steps_sent=max(steps, self._bookmark.steps_sent))
        self._post(stops, {})

    def _move_to(self, point: Point, steps: int) -> None:
        self._repeating.close()
        self._point, self._steps = point, steps
        barriers.move_to(point)

    def _post(self, stopped: bool, more: dict[str, str]) -> None:
        bookmark = msgspec.structs.replace(self._bookmark, reached=self._point)
        own = self._fit.as_notes(bookmark, stopped=stopped, done=False)
        self._notes.post(own | self._notes.totals.as_note() | more)

    def _absent(self) -> set[int]:
        """One that finished an earlier job with fewer steps has yet to start in this one."""
        notes, others = self._notes, set(range(self._fit.workers)) - {self._fit.rank}

        def has_come(rank: int, its: Bookmark) -> bool:
            return rank in notes.of_this_job() or its.steps >= self._steps if its.done else its.reached >= self._point

        return {rank for rank in others if not has_come(rank, notes.bookmarks.get(rank, Bookmark()))}

    def _wait_for_others(self) -> None:
        """A connected worker may take any time, so the wait is limited only while one is not."""
        barriers.tell_others()
        self._notes.hear()
        began = looked_at = time.monotonic()
        patience, away, gone = max(self._fit.timeout, RESTART_SECONDS), set[int](), set[int]()
        while (absent := self._absent()) and (self._point == _END or not self._fit.stopped):
            if gone & absent:
                raise HogwildError(
                    f"worker {min(gone & absent)} has left before its end, and only it can train on its part of the"
                    " data. Start the job again to resume it. To go on without a worker, pass wait=False"
                )
            gone = set(filter(worker_status.end_of, absent))
            if time.monotonic() - looked_at > patience:
                earlier, away, looked_at = away, absent - self._notes.connected_ranks(), time.monotonic()
                gone |= earlier & away
            pause(began)
            self._notes.hear()

    def finish(self, steps: int, stops: bool) -> None:
        fit = self._fit
        self.meet(steps, is_last=True, stops=stops)
        self._repeating.close()
        others = (self._notes.bookmarks.get(rank, Bookmark()) for rank in range(1, fit.workers))
        lacking, whole = sum(max(steps - each.steps, 0) for each in others if not each.done), steps * fit.workers
        if lacking > max(fit.workers, _LACK_WORTH_TELLING * whole) and not (self.waits or fit.stopped or fit.rank):
            log.warning(
                "hogwild: worker 0 has finished, and what it saves or trains next lacks the other workers' last %d"
                " steps, of %d in all. `hogwild export` has those; without wait=False, worker 0 waits for them",
                lacking, whole,
            )  # fmt: skip
