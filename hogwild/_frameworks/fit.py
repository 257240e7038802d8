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
from hogwild.protocol.errors import InUseError, MismatchError
from hogwild.worker import job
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
_POLL_SECONDS = 0.1
_WITH_LOCAL_STEPS = "overlap", "outer_lr", "outer_momentum"
OPTION_NAMES = {"wait", "local_steps", *_WITH_LOCAL_STEPS, *SharingOptions.__annotations__}


class Options:
    """Checked when they are given, since training may start much later."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        sharing = {"reseed": False, **given}  # their samplers need the workers to draw alike
        every = sharing.pop("local_steps", None)
        outer = {name: sharing.pop(name) for name in _WITH_LOCAL_STEPS if name in given}
        if outer and every is None:
            raise ValueError(f"{next(iter(outer))}= goes with local_steps=, as in local_steps=25")
        self.local = None if every is None else Settings(every, **outer)
        self.wait = sharing.pop("wait", False)
        if not isinstance(self.wait, bool):
            raise ValueError(f"wait must be True or False, got {self.wait!r}")
        if "groups" in given:
            raise ValueError("groups= is not an option here: the torch optimizer's own groups are used")
        self.keywords = checked_options(sharing) if self.local else Keywords.from_keywords(sharing)


class Fit:
    def __init__(self, options: Options, optimizers: int, origin: str, steps: int = 0) -> None:
        """`origin` is the framework's checkpoint, if the user has had it load one, and `steps` is its count."""
        self._options, self._here, self._origin = options, job.current(), origin[-512:]
        self._timeout = options.keywords.timeout
        self._endpoints = environment.endpoints(options.keywords.address, self._timeout, start=True)
        self._address, self._job = ",".join(self._endpoints), hosting.job_id(self._here)
        self._names = fits.choose_names(self._endpoints, options.keywords, 1 if options.local else optimizers)
        self._started_by = dict.fromkeys(self._names, "")
        self._adapters: list[OptimizerAdapter | LocalStepsAdapter] = []
        self._as_shared: dict[str, object] = {}
        self._waits = options.wait and self._here.rank == 0
        self._packer, self._due_at = bookmarks.Packer(), 0.0
        self._write_seconds = collections.deque([0.0], maxlen=3)
        model = self._look()
        if options.keywords.fresh or (origin and not self._has_begun()):
            self._start_again()
            model = self._look()
        self._at_start = self._all
        self._check_company(model)
        own = self._all.get(self._here.rank)
        self.bookmark = own if own and own.position else None  # where this worker resumes
        self._tell_of_resuming(model)
        self._starts_job = self._here.workers > 1 and not self.bookmark
        start = bookmarks.read_start(model.get("notes", {}))
        if self._starts_job and start and start.job == self._job:
            self._starts_job = False
            if start.steps != steps:  # "the last checkpoint" has become one that worker 0 saved in this very job
                self.bookmark = start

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
            if each.workers != workers:
                raise MismatchError(
                    f"{self._names[0]!r} has been trained by {each.workers} worker(s), each on its part of the data,"
                    f" and now there are {workers}. Use {each.workers}, or resume from one of the framework's"
                    " checkpoints, or start again with fresh=True"
                )
        if not self._here.restarted and sum(worker["heard"] for worker in model.get("workers", ())) >= workers:
            warn(
                f"{self._names[0]!r} has more workers than the {workers} that this one knows of, so some will train on"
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
            warn(
                f"the state of {', '.join(lost)} is not kept on the server, so it starts again in this worker."
                " To have it back, resume from one of the framework's checkpoints"
            )

    def join(self, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._module, self._optimizers, local = module, list(optimizers), self._options.local
        for optimizer in () if local else optimizers:  # all, before any is changed
            rule_of(optimizer)
        for name, optimizer in zip(self._names, optimizers, strict=False):
            keywords = dataclasses.replace(
                self._options.keywords, name=name, fresh=False, address=self._address,
                started_by=self._started_by[name], quiet=bool(self._all),
            )  # fmt: skip
            adapter = (
                LocalStepsAdapter(optimizers, module, local, keywords)
                if local
                else OptimizerAdapter(optimizer, module, keywords)
            )
            self._adapters.append(adapter)
        self._write(self.bookmark or Bookmark(), done=False, stopped=self.stopped)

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
        """Whether any worker has stopped early, as of the last bookmark."""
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
        own = msgspec.structs.replace(
            bookmark, job=self._job, workers=self._here.workers, origin=self._origin, **fields
        )
        return own.as_note(self._here.rank, starts_job)

    def _hear(self, progress: Progress) -> None:
        self._all = bookmarks.read(progress.notes)

    def _write(self, bookmark: Bookmark, **fields: bool) -> None:
        self._hear(self._adapters[0].report_progress(notes=self._as_notes(bookmark, **fields)))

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

    def finish(self, steps: int, position: dict[str, int], holders: Holders, stopped: bool) -> None:
        self.take_latest_weights(last=not stopped)
        self._write(
            Bookmark(steps=steps, position=position, states=self._packer.pack(holders)), done=True, stopped=stopped
        )
        if self._here.rank == 0 and not self.stopped:
            self._tell_of_stragglers(steps)
        if self.bookmark and self.bookmark.done and self.bookmark.steps == steps and not self._here.restarted:
            log.warning(
                "hogwild: worker %d had finished %r before, and has made no step", self._here.rank, self._names[0]
            )
        while self._adapters:
            self._adapters.pop().hand_back(failed=False)
        if self._here.rank == 0 and not environment.is_private(self._endpoints):
            self._as_shared = self._fingerprints()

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
                " steps, of %d in all. `hogwild export` has those; with wait=True, worker 0 waits for them",
                lacking, steps * self._here.workers,
            )  # fmt: skip

    def abandon(self) -> None:
        """After a failure. After `finish` it does nothing."""
        while self._adapters:
            self._adapters.pop().hand_back(failed=True)
