"""A fit whose workers each train on their own part of the data, in the framework's own loop.

Each writes a bookmark before every batch, so a restart repeats only the step that was under way. As under DDP, they
wait for one another where the model is evaluated or saved, and at the end of each epoch.
"""

import logging
import time
from collections.abc import Callable

import msgspec

from hogwild._frameworks.barriers import Point, barriers
from hogwild._frameworks.bookmarks import Bookmark, Holders
from hogwild._frameworks.fit import Fit
from hogwild._frameworks.own_order import OwnOrder
from hogwild._frameworks.polling import RESTART_SECONDS, pause
from hogwild.protocol.errors import HogwildError
from hogwild.worker import worker_status
from hogwild.worker.share.gradients import is_same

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
        self._steps, self._sent = self._bookmark.steps, self._bookmark.sent_since
        self._epoch = -1  # of its last batch
        self._has_met = False  # since its last batch began

    def begin(self) -> None:
        """Once it has joined. A restarted worker goes through any steps since its bookmark again, and drops them."""
        feeds = self._fit.feeds
        self._steps_at_bookmark = [each.steps for each in feeds]
        self._stepped_on = [(each.steps, each.gradient()) for each in feeds]
        for feed, steps in zip(feeds, self._bookmark.sent_since, strict=False):
            feed.steps_to_drop = steps

    def before_batch(self, steps: int, position: dict[str, int]) -> None:
        fit, totals = self._fit, self._notes.totals
        begins_epoch = position["epoch"] != self._epoch and (self.waits or fit.rank == 0)
        self._epoch = position["epoch"]
        if begins_epoch and fit.rank == 0:
            fit.settle_edits(in_epoch=self._epoch)
        self._move_to((position["epoch"], position["batch"], _BEFORE_STEP), steps)
        totals.is_muted = any(each.steps_to_drop for each in fit.feeds)
        is_in_a_step = self._is_accumulating() and position["batch"] > 0
        if not (is_in_a_step or totals.is_muted or self._notes.adapter.unsent_steps):
            self._bookmark = Bookmark(steps=steps, position=position, states=fit.pack(self._holders()))
            self._steps_at_bookmark = [each.steps for each in fit.feeds]
        self.post(fit.stopped)
        if self._has_met:  # so that no step gets into what the others are still evaluating or saving
            self._has_met = False
            self._wait_for_others()
        if begins_epoch and fit.rank:
            fit.settle_edits()

    def _is_accumulating(self) -> bool:
        """Whether an optimizer has a gradient from the batches since its last step. A restart would lose that."""
        now = [(each.steps, each.gradient()) for each in self._fit.feeds]
        self._stepped_on = [old if old[0] == new[0] else new for old, new in zip(self._stepped_on, now, strict=True)]
        return any(new and not is_same(new, old) for (_, old), (_, new) in zip(self._stepped_on, now, strict=True))

    def meet(self, steps: int, ends_epoch: int | None = None, is_last: bool = False, stops: bool = False) -> None:
        """Brings the weights that have every worker's steps up to there. `is_last` if this one has none left."""
        fit, (epoch, batch, _) = self._fit, self._point
        point = epoch, batch, _AFTER_STEP if steps > self._steps else _IN_STEP
        if is_last or (stops := stops or fit.stopped):
            point = _END
        elif ends_epoch is not None:
            point = ends_epoch, _LAST, 0
        if steps > self._steps:
            fit.share_edits()
        fit.take_latest_weights(again=False)  # which sends any local steps
        if point <= self._point:
            return
        self._move_to(point, steps)
        self.post(stops)
        if self.waits:
            self._wait_for_others()
            if point != _END and fit.stopped:
                self.meet(steps)
            self._has_met = True
            fit.take_latest_weights(again=True)

    def _move_to(self, point: Point, steps: int) -> None:
        self._point, self._steps = point, steps
        barriers.move_to(point)

    def post(self, stopped: bool) -> None:
        """Its bookmark, with how far it has come since."""
        unsent, counts = self._notes.adapter.unsent_steps, zip(self._fit.feeds, self._steps_at_bookmark, strict=True)
        sent = [feed.steps + feed.steps_to_drop - unsent - before for feed, before in counts]
        if unsent and sent == self._sent:  # local steps use the network only to exchange
            return
        self._sent, bookmark = sent, msgspec.structs.replace(self._bookmark, reached=self._point, sent_since=sent)
        own = self._fit.as_notes(bookmark, stopped=stopped, done=False)
        self._notes.post(own | self._notes.totals.as_note() | self.order.take_notes())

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
        others = (self._notes.bookmarks.get(rank, Bookmark()) for rank in range(1, fit.workers))
        lacking, whole = sum(max(steps - each.steps, 0) for each in others if not each.done), steps * fit.workers
        if lacking > max(fit.workers, _LACK_WORTH_TELLING * whole) and not (self.waits or fit.stopped or fit.rank):
            log.warning(
                "hogwild: worker 0 has finished, and what it saves or trains next lacks the other workers' last %d"
                " steps, of %d in all. `hogwild export` has those; without wait=False, worker 0 waits for them",
                lacking, whole,
            )  # fmt: skip
