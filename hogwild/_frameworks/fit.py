"""One worker's part in one `fit()` or `train()`: which model it joins, where it resumes, and when it ends."""

import collections
import dataclasses
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
from torch import nn
from torch.optim import Optimizer

from hogwild._frameworks import bookmarks, fits
from hogwild._frameworks.bookmarks import Bookmark, Holders
from hogwild._frameworks.local import LocalStepsAdapter
from hogwild._frameworks.totals import Totals
from hogwild.protocol.errors import HogwildError, InUseError, MismatchError
from hogwild.worker import job, worker_status
from hogwild.worker.client import queries
from hogwild.worker.discovery import environment, hosting
from hogwild.worker.local.settings import Settings, checked_options
from hogwild.worker.optim import lifetime
from hogwild.worker.optim.adapter import OptimizerAdapter, rule_of
from hogwild.worker.optim.keywords import Keywords, SharingOptions
from hogwild.worker.optim.progress import Progress
from hogwild.worker.replica.tensor import fingerprint
from hogwild.worker.tables.placeholder import Placeholder
from hogwild.worker.warn import warn

log = logging.getLogger("hogwild")

_TRAINING_PER_BOOKMARK = 20  # times as long as writing one takes
_LACK_WORTH_TELLING = 0.05
_POLL_SECONDS, _LOOK_SECONDS = 0.1, 5.0
_RESTART_SECONDS = 600.0  # that worker 0 may take to come back
_WITH_LOCAL_STEPS = "overlap", "outer_lr", "outer_momentum"
OPTION_NAMES = {"wait", "local_steps", *_WITH_LOCAL_STEPS, *SharingOptions.__annotations__}


class Options:
    """Checked when they are given, since training may start much later."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        sharing, self.chose_reseed = dict(given), "reseed" in given
        every = sharing.pop("local_steps", None)
        outer = {name: sharing.pop(name) for name in _WITH_LOCAL_STEPS if name in given}
        if outer and every is None:
            raise ValueError(f"{next(iter(outer))}= goes with local_steps=, as in local_steps=25")
        self.local = None if every is None else Settings(every, **outer)
        self.wait = sharing.pop("wait", True)
        if not isinstance(self.wait, bool):
            raise ValueError(f"wait must be True or False, got {self.wait!r}")
        if "groups" in given:
            raise ValueError("groups= is not an option here: the torch optimizer's own groups are used")
        self.keywords = checked_options(sharing) if self.local else Keywords.from_keywords(sharing)


class Fit:
    def __init__(self, options: Options, optimizers: int, origin: str, steps: int = 0, can_share: bool = False) -> None:
        """`origin` is the framework's checkpoint, if the user has had it load one, and `steps` is its count."""
        self._options, self._here, self._origin = options, job.current(), origin[-512:]
        self.rank, self.workers = self._here.rank, self._here.workers
        self._timeout = options.keywords.timeout
        self._endpoints = environment.endpoints(options.keywords.address, self._timeout, start=True)
        self._address, self._job = ",".join(self._endpoints), hosting.job_id(self._here)
        self._names = fits.choose_names(self._endpoints, options.keywords, 1 if options.local else optimizers)
        self._started_by = dict.fromkeys(self._names, "")
        self._adapters: list[OptimizerAdapter | LocalStepsAdapter] = []
        self._as_shared: dict[str, object] = {}
        self._has_stopped, self._worker_0_seen_at = False, time.monotonic()
        self._packer, self._due_at = bookmarks.Packer(), 0.0
        self._write_seconds = collections.deque([0.0], maxlen=3)
        model = self._look()
        if options.keywords.fresh or (origin and not self._has_begun()):
            self._start_again()
            model = self._look()
        self._at_start = self._all
        self.notes: dict[str, str] = model.get("notes", {})  # as last heard
        self.totals = Totals(self.notes, self.rank)
        self.is_shared = self._choose_sharing(can_share)
        self._waits = options.wait and self.rank == 0 and not self.is_shared
        self._check_company(model)
        own, start = self._all.get(0 if self.is_shared else self.rank), bookmarks.read_start(model.get("notes", {}))
        start = start if start and start.job == self._job else None
        if self.is_shared and self.rank and start and not self._here.restarted:
            own = start  # it is only late, so it runs its hooks for each epoch that it has missed
        self.bookmark = own if own and own.position else None  # where this worker resumes
        self._tell_of_resuming(model)
        if self.is_shared:
            self._starts_job = self.workers > 1 and not (start and self._here.restarted)
        else:
            self._starts_job = self.workers > 1 and not (self.bookmark or start)
            # "The last checkpoint" may have become one that worker 0 saved in this very job.
            if self.workers > 1 and not self.bookmark and start and start.steps != steps:
                self.bookmark = start

    def _choose_sharing(self, can_share: bool) -> bool:
        """A run goes on in the way that it began."""
        if not (kinds := {each.is_shared for each in self._all.values() if each.position}):
            return can_share
        if True in kinds and not can_share:
            raise MismatchError(
                f"{self._names[0]!r} has been trained on batches that its workers shared, and this training data cannot"
                " be shared. Resume from one of the framework's checkpoints, or start again with fresh=True"
            )
        return True in kinds

    def _look(self) -> dict[str, Any]:
        model: dict[str, Any] = queries.status(self._address, self._timeout)["models"].get(self._names[0], {})
        self._all = bookmarks.read(model.get("notes", {}))
        return model

    def _has_begun(self) -> bool:
        """Whether this job has already started from its checkpoint, or from none."""
        if self._all and job.requeues():  # a requeued job may have another id
            return True
        if self._here.workers == 1:
            return self._here.restarted and any(each.job == self._job for each in self._all.values())
        if self._job:
            return any(each.job == self._job for each in self._all.values())
        return any(each.origin == self._origin for each in self._all.values())

    def _start_again(self) -> None:
        try:
            for name in self._names:
                self._started_by[name] = lifetime.start_again(self._endpoints, name, self._timeout)
        except InUseError:
            if self._options.keywords.fresh:
                raise

    def _check_company(self, model: dict[str, Any]) -> None:
        workers = self._here.workers
        for each in self._all.values():
            if each.workers != workers and not self.is_shared:
                raise MismatchError(
                    f"{self._names[0]!r} has been trained by {each.workers} worker(s), each on its part of the data,"
                    f" and now there are {workers}. Use {each.workers}, or resume from one of the framework's"
                    " checkpoints, or start again with fresh=True"
                )
        if not self._here.restarted and sum(worker["heard"] for worker in model.get("workers", ())) >= workers:
            warn(
                f"{self._names[0]!r} has more workers than the {workers} that this one knows of, so some may train on"
                " the same batches, and several will save. Start all with one launcher, or set HOGWILD_RANK and"
                " HOGWILD_WORKERS in each"
            )

    def _tell_of_resuming(self, model: dict[str, Any]) -> None:
        from_elsewhere = any(each.origin != self._origin for each in self._all.values())
        passed_over = self._origin and model.get("version") and (self.bookmark or from_elsewhere or not self._all)
        merely_late = self._job and self._all and all(each.job == self._job for each in self._all.values())
        if self.bookmark or (not merely_late and (passed_over or any(e.job != self._job for e in self._all.values()))):
            log.warning(
                "hogwild: worker %d resumes %r from version %d%s%s%s",
                self._here.rank,
                self._names[0],
                model["version"],
                f", after its step {self.bookmark.steps} and at the rates it had then" if self.bookmark else "",
                f", and not from {self._origin}" if passed_over else "",
                "" if self._here.restarted else ". To start again, use a new folder, or fresh=True",
            )

    def restore(self, holders: Holders, unkept: Sequence[str] = ()) -> None:
        """`unkept` names those with a state that no bookmark holds."""
        assert self.bookmark
        own = ["the optimizers"] if self._options.local and not self.bookmark.done else []
        if lost := [*own, *self.bookmark.restore(holders), *unkept]:
            _warn_of_lost(lost)

    def join(self, module: nn.Module, optimizers: Sequence[Optimizer], seed: int | None = None) -> None:
        """`seed` is that of the samplers that split the data, if they draw from nothing else."""
        stored = self._all.get(0, Bookmark()).seed
        self.seed = seed if seed is None or stored is None else stored
        self._module, self._optimizers, local = module, list(optimizers), self._options.local
        for optimizer in () if local else optimizers:  # all, before any is changed
            rule_of(optimizer)
        # Any other way of splitting the data may need the workers to draw alike.
        may_reseed = self.is_shared or seed is not None or self._options.chose_reseed
        for name, optimizer in zip(self._names, optimizers, strict=False):
            keywords = dataclasses.replace(
                self._options.keywords, name=name, fresh=False, address=self._address,
                started_by=self._started_by[name], quiet=bool(self._all),
                reseed=self._options.keywords.reseed and may_reseed,
            )  # fmt: skip
            adapter = (
                LocalStepsAdapter(optimizers, module, local, keywords)
                if local
                else OptimizerAdapter(optimizer, module, keywords)
            )
            self._adapters.append(adapter)
        self.feed = self._adapters[0].feed
        if local and self._here.restarted and self.is_shared and not self.bookmark:
            _warn_of_lost(["the optimizers"])
        if seed is not None and self.rank:
            self._wait_for_worker_0(lambda: 0 in self._all)
            self.seed = seed if (first := self._all[0].seed) is None else first
        if not self.is_shared:
            self._write(self.bookmark or Bookmark(), done=False, stopped=self.stopped)
        elif self.rank == 0:
            notes = self._as_notes(self.bookmark or Bookmark(), self._starts_job, done=False, stopped=self.stopped)
            self._hear(self._adapters[0].report_progress(notes=notes))

    def check_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        if list(map(id, optimizers)) != list(map(id, self._optimizers)):
            raise MismatchError(
                "the optimizers were replaced during training, and the new ones would train this worker alone."
                " Change the first ones' param_groups instead, or train in two calls"
            )

    def _of_this_job(self) -> dict[int, Bookmark]:
        if self._job:
            return {rank: each for rank, each in self._all.items() if each.job == self._job}
        return {rank: each for rank, each in self._all.items() if each != self._at_start.get(rank)}

    @property
    def stopped(self) -> bool:
        """Whether any worker has stopped early, as of the last reply."""
        if self._has_stopped or (self.is_shared and self._adapters and self.feed.client.stopped):
            return True
        return any(each.stopped for each in self._of_this_job().values())

    def note(self, steps: int, position: Callable[[], dict[str, int]], holders: Callable[[], Holders]) -> None:
        """Between two steps. Where steps are quick it skips most calls, and a restart repeats those steps."""
        if (began := time.monotonic()) >= self._due_at and not self._adapters[0].has_unsent_steps:
            bookmark = Bookmark(steps=steps, position=position(), states=self._packer.pack(holders()))
            self._adapters[0].post_notes(self._as_notes(bookmark, self._starts_job), self._hear)
            self._starts_job = False
            ended = time.monotonic()
            self._write_seconds.append(ended - began)
            # The quickest of the last few, since one write may have waited out a server's restart.
            self._due_at = ended + min(self._write_seconds) * _TRAINING_PER_BOOKMARK

    def note_next_step(self) -> None:
        """After something that should not be repeated, such as a save."""
        self._due_at = 0.0

    def _as_notes(self, bookmark: Bookmark, starts_job: bool = False, **fields: bool) -> dict[str, str]:
        workers = bookmark.workers if bookmark is self.bookmark else self.workers  # its steps count that many's
        own = msgspec.structs.replace(
            bookmark, format=bookmarks.FORMAT, job=self._job, workers=workers, origin=self._origin,
            is_shared=self.is_shared, seed=self.seed, **fields,
        )  # fmt: skip
        return own.as_note(self._here.rank, starts_job)

    def _hear(self, progress: Progress) -> None:
        self._all = bookmarks.read(progress.notes)
        self.totals.hear(progress.notes)
        self.notes = progress.notes

    def _write(self, bookmark: Bookmark, **fields: bool) -> None:
        self._hear(self._adapters[0].report_progress(notes=self._as_notes(bookmark, **fields)))

    # With shared steps.

    def stop(self) -> None:
        if not self._has_stopped and self.workers > 1:
            self._adapters[0].stop()
        self._has_stopped = True

    def hear(self) -> None:
        self._hear(self._adapters[0].report_progress(notes=self.totals.as_note()))

    def post(self, notes: dict[str, str]) -> None:
        self._adapters[0].post_notes(notes, self._hear)

    def post_totals(self) -> None:
        if note := self.totals.as_note():
            self._hear(self._adapters[0].report_progress(notes=note))

    def before_step(self) -> None:
        """The totals go ahead of a push, so that they are there once all the steps are. The reply has the notes."""
        if self._adapters[0].pushes_next_step and ((note := self.totals.as_note()) or self.workers > 1):
            self.post(note)

    def catch_up(self) -> None:
        self.feed.catch_up()

    @property
    def job_steps(self) -> int:
        return self._all.get(0, Bookmark()).steps

    @property
    def job_place(self) -> tuple[int, int]:
        """The epoch, and the steps in it, at the last boundary that worker 0 has passed."""
        position = self._all.get(0, Bookmark()).position
        return position.get("epoch", -1), position.get("step", 0)

    def write(self, steps: int, position: dict[str, int], holders: Holders) -> None:
        self._write(Bookmark(steps=steps, position=position, states=self._packer.pack(holders)), stopped=self.stopped)

    def follow(self, place: tuple[int, int], holders: Holders) -> None:
        """Waits until worker 0 has passed that boundary. It takes that one's states there, unless it has gone on."""
        self._wait_for_worker_0(lambda: self.job_place >= place or self.stopped)
        if self.job_place == place:
            self._all[0].restore(holders)

    def _wait_for_worker_0(self, is_over: Callable[[], bool]) -> None:
        began = time.monotonic()
        while not is_over():
            has_ended = bool(worker_status.end_of_rank_0())
            self.hear()
            if not is_over():
                self._check_worker_0(has_ended)
                time.sleep(min((time.monotonic() - began) / 10 + 0.002, _POLL_SECONDS))

    def while_idle(self) -> None:
        self.post_totals()
        if self.rank:
            self._check_worker_0()

    def _check_worker_0(self, has_ended: bool = False) -> None:
        """It may evaluate for any time, so the wait is limited only while it is not connected."""
        if not has_ended and (absent := time.monotonic() - self._worker_0_seen_at) > _LOOK_SECONDS:
            if any(each["label"].endswith(" rank 0") for each in self._look().get("workers", ())):
                self._worker_0_seen_at = time.monotonic()
            else:
                has_ended = absent > max(self._timeout, _RESTART_SECONDS)
                time.sleep(_POLL_SECONDS)
        if has_ended:
            raise HogwildError(
                f"worker 0 has left {self._names[0]!r} before its end, and the others cannot go on without it, since it"
                " evaluates and saves. Make the same fit in every worker, and start the job again to resume it"
            )

    # The end.

    def take_latest_weights(self, last: bool) -> None:
        """Before they are evaluated or saved. `last` if this worker has no steps left."""
        if waits := last and self._waits:
            self._waits = False
            self._wait_for_others()
        for adapter in self._adapters:
            adapter.take_latest_weights(again=waits)
        self.note_next_step()

    def _wait_for_others(self) -> None:
        version, moved_at = -1, time.monotonic()
        while not self.stopped:
            self._hear(self._adapters[0].report_progress())
            done = {rank for rank, each in self._of_this_job().items() if each.done}
            if done >= set(range(1, self._here.workers)) or time.monotonic() - moved_at > self._timeout:
                break
            if version != self._adapters[0].version:
                version, moved_at = self._adapters[0].version, time.monotonic()
            time.sleep(_POLL_SECONDS)

    def finish(self, steps: int, position: dict[str, int], holders: Holders, stopped: bool, last: Holders) -> None:
        """The other workers take `last` from worker 0, once that has finished too."""
        self.take_latest_weights(last=not stopped)
        if self.rank == 0 or not self.is_shared:
            bookmark = Bookmark(steps=steps, position=position, states=self._packer.pack(holders))
            self._write(bookmark, done=True, stopped=stopped)
        if self.rank and (self.is_shared or self._options.wait):
            self._wait_for_worker_0(lambda: self._has_worker_0_finished(steps))
            for adapter in self._adapters:
                adapter.take_latest_weights(again=True)
            self._all[0].restore(last)
        elif self.rank == 0 and not (self.stopped or self.is_shared):
            self._tell_of_stragglers(steps)
        if self.bookmark and self.bookmark.done and self.bookmark.steps == steps and not self._here.restarted:
            log.warning(
                "hogwild: worker %d had finished %r before, and has made no step", self._here.rank, self._names[0]
            )
        while self._adapters:
            self._adapters.pop().hand_back(failed=False)
        if self._here.rank == 0 and not environment.is_private(self._endpoints):
            self._as_shared = self._fingerprints()

    def _has_worker_0_finished(self, steps: int) -> bool:
        """With no id for the job, only its steps can tell a bookmark from an earlier job's."""
        first = self._all.get(0, Bookmark())
        return first.done and (0 in self._of_this_job() or (not self._job and (first.stopped or first.steps >= steps)))

    def _fingerprints(self) -> dict[str, object]:
        """A table has no home once other rows have been loaded into it."""
        return {
            name: each.source.home if isinstance(each, Placeholder) else fingerprint(each.data)
            for name, each in self._module.named_parameters()
        }

    def tell_of_last_changes(self) -> None:
        """Once the framework has done all that it does after training, such as swapping in averaged weights."""
        if self._as_shared and (
            changed := [n for n, now in self._fingerprints().items() if self._as_shared.get(n) != now]
        ):
            log.warning(
                "hogwild: %s changed after the last step, as averaging or loading the best model does. `hogwild export`"
                " gives the weights from before that; for the final model, use the framework's own save",
                ", ".join(map(repr, changed[:3])) + " and more" * (len(changed) > 3),
            )

    def _tell_of_stragglers(self, steps: int) -> None:
        others = (self._all.get(rank, Bookmark()) for rank in range(1, self._here.workers))
        lacking = sum(max(steps - each.steps, 0) for each in others if not each.done)
        if lacking > max(self._here.workers, _LACK_WORTH_TELLING * steps * self._here.workers):
            log.warning(
                "hogwild: worker 0 has finished, and what it saves or trains next lacks the other workers' last %d"
                " steps, of %d in all. `hogwild export` has those; without wait=False, worker 0 waits for them",
                lacking, steps * self._here.workers,
            )  # fmt: skip

    def abandon(self) -> None:
        """After a failure. After `finish` it does nothing."""
        while self._adapters:
            self._adapters.pop().hand_back(failed=True)


def _warn_of_lost(names: Sequence[str]) -> None:
    warn(
        f"the state of {', '.join(names)} is not kept on the server, so it starts again in this worker."
        " To have it back, resume from one of the framework's checkpoints"
    )
