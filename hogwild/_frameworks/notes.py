"""What a fit's workers tell one another in the notes of their model, and the waits for worker 0's bookmark."""

import time
from collections.abc import Callable
from typing import Any

from hogwild._frameworks import bookmarks
from hogwild._frameworks.bookmarks import Bookmark
from hogwild._frameworks.data_generators import STREAMS_DIFFER
from hogwild._frameworks.local import LocalStepsAdapter
from hogwild._frameworks.polling import LONGEST_PAUSE_SECONDS, RESTART_SECONDS, pause
from hogwild._frameworks.totals import Totals
from hogwild.protocol.errors import HogwildError
from hogwild.worker import job, worker_status
from hogwild.worker.client import queries
from hogwild.worker.optim.adapter import OptimizerAdapter
from hogwild.worker.optim.progress import Progress
from hogwild.worker.warn import failing_the_job

_LOOK_SECONDS, _HOOK_SECONDS = 5.0, 10.0


class Notes:
    adapter: OptimizerAdapter | LocalStepsAdapter  # once this worker has joined
    is_shared: bool
    stream = 0

    def __init__(self, address: str, name: str, timeout: float, job_id: str) -> None:
        self._address, self._name, self._timeout, self._job, self._rank = address, name, timeout, job_id, job.rank()
        self._has_company = job.workers() > 1
        self.model = self.look()  # its status, as it was at first
        self._at_start, self._worker_0_seen_at = self.bookmarks, time.monotonic()
        self.totals, self._given_up = Totals(self.texts, self._rank), set[str]()

    def look(self) -> dict[str, Any]:
        model: dict[str, Any] = queries.status(self._address, self._timeout)["models"].get(self._name, {})
        self.texts = model.get("notes", {})
        self.bookmarks = bookmarks.read(self.texts)
        return model

    def connected_ranks(self) -> set[int]:
        ranks = (each["label"].rpartition(" rank ")[2] for each in self.look().get("workers", ()))
        return set(map(int, filter(str.isdecimal, ranks)))

    def of_this_job(self) -> dict[int, Bookmark]:
        if self._job:
            return {rank: each for rank, each in self.bookmarks.items() if each.job == self._job}
        return {rank: each for rank, each in self.bookmarks.items() if each != self._at_start.get(rank)}

    def take(self, progress: Progress) -> None:
        self.bookmarks = bookmarks.read(progress.notes)
        self.totals.hear(progress.notes)
        self.texts = progress.notes
        if (first := self.of_this_job().get(0)) and first.is_shared != self.is_shared:
            raise failing_the_job(
                f"of workers 0 and {self._rank}, only one can share the batches, so some would be trained on twice."
                " Give every worker the same kind of training data and the same callbacks"
            )
        if first and first.stream != self.stream:
            raise failing_the_job(STREAMS_DIFFER)

    def hear(self) -> None:
        self.take(self.adapter.report_progress(notes=self.totals.as_note()))

    def post(self, notes: dict[str, str]) -> None:
        self.adapter.post_notes(notes, self.take)

    def post_totals(self) -> None:
        if self._has_company:
            self.totals.note_in_step(False)
        if note := self.totals.as_note():
            self.take(self.adapter.report_progress(notes=note))

    def before_step(self) -> None:
        """The totals go ahead of a push, so that they are there once all the steps are. The reply has the notes."""
        if self._has_company:
            self.totals.note_in_step(True)
        if self.adapter.pushes_next_step and ((note := self.totals.as_note()) or self._has_company):
            self.post(note)

    def after_step(self) -> None:
        """Whatever the hooks after a push have counted, since no restart will repeat that batch."""
        if not self.adapter.unsent_steps and (note := self.totals.as_note()):
            self.post(note)

    def wait_for_steps_hooks(self) -> None:
        """Those after a push may clamp the weights, or log. A worker that has died in one is waited for only once."""
        began = time.monotonic()
        while waited_for := self.totals.others_in_step() - self._given_up:
            if time.monotonic() - began > _HOOK_SECONDS:
                self._given_up |= waited_for
            pause(began)
            self.hear()

    @property
    def job_steps(self) -> int:
        return self.bookmarks.get(0, Bookmark()).steps

    @property
    def job_place(self) -> tuple[int, int]:
        """The epoch, and the steps in it, at the last boundary that worker 0 has passed."""
        position = self.bookmarks.get(0, Bookmark()).position
        return position.get("epoch", -1), position.get("step", 0)

    def wait_for_worker_0(self, is_over: Callable[[], bool]) -> None:
        began = time.monotonic()
        while not is_over():
            has_ended = bool(worker_status.end_of(0))
            self.hear()
            if not is_over():
                self._check_worker_0(has_ended)
                pause(began)

    def while_idle(self) -> None:
        self.post_totals()
        if self._rank:
            self._check_worker_0()

    def _check_worker_0(self, has_ended: bool = False) -> None:
        """It may evaluate for any time, so the wait is limited only while it is not connected."""
        if not has_ended and (absent := time.monotonic() - self._worker_0_seen_at) > _LOOK_SECONDS:
            if 0 in self.connected_ranks():
                self._worker_0_seen_at = time.monotonic()
            else:
                has_ended = absent > max(self._timeout, RESTART_SECONDS)
                time.sleep(LONGEST_PAUSE_SECONDS)
        if has_ended:
            raise HogwildError(
                f"worker 0 has left {self._name!r} before its end, and the others cannot go on without it, since it"
                " evaluates and saves. Make the same fit in every worker, and start the job again to resume it"
            )

    def has_worker_0_finished(self, steps: int) -> bool:
        """With no id for the job, only its steps can tell a bookmark from an earlier job's."""
        first = self.bookmarks.get(0, Bookmark())
        return first.done and (0 in self.of_this_job() or (not self._job and (first.stopped or first.steps >= steps)))
