"""One worker's part in one `fit()` or `train()`: which model it joins, where it resumes, and when it ends."""

import collections
import logging
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
from torch import nn
from torch.optim import Optimizer

from hogwild._frameworks import bookmarks
from hogwild._frameworks.bookmarks import Bookmark, Holders
from hogwild.protocol.errors import InUseError, MismatchError
from hogwild.worker import job
from hogwild.worker.client import queries
from hogwild.worker.discovery import environment, hosting
from hogwild.worker.optim import afresh, lifetime
from hogwild.worker.optim.keywords import Keywords
from hogwild.worker.optim.twin import Twin, rule_of

log = logging.getLogger("hogwild")

_TRAINING_PER_BOOKMARK = 20  # times as long as writing it took
_LACK_WORTH_TELLING = 0.05
_POLL_SECONDS = 0.1

_fits: collections.Counter[tuple[str, int]] = collections.Counter()  # with no name, by address and rank
_last_names: dict[str, list[str]] = {}  # of the last of those, by address


class Options:
    """Checked when they are given, since training may start much later."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.sharing = {"staleness": "auto", **given}
        self.wait = self.sharing.pop("wait", False)
        if not isinstance(self.wait, bool):
            raise ValueError(f"wait must be True or False, got {self.wait!r}")
        if "groups" in given:
            raise ValueError("groups= is not an option here: the torch optimizer's own groups are used")
        self.keywords = Keywords.from_keywords(self.sharing)


class Part:
    def __init__(self, options: Options, optimizers: int, origin: str) -> None:
        """`origin` is the framework's checkpoint, if the user has had it load one."""
        self._options, self._here, self._origin = options, job.current(), origin[-512:]
        self._timeout = options.keywords.timeout
        self._endpoints = environment.endpoints(options.keywords.address, self._timeout, start=True)
        self._address, self._job = ",".join(self._endpoints), hosting.job_id(self._here)
        self._names = self._choose_names(optimizers)
        self._started_by = dict.fromkeys(self._names, "")
        self._twins: list[Twin] = []
        self._waits = options.wait and self._here.rank == 0
        self._packer, self._due_at = bookmarks.Packer(), 0.0
        model = self._look()
        if options.keywords.fresh or (origin and not self._has_begun()):
            self._start_again()
            model = self._look()
        self._at_start = self._all
        self._check_company(model)
        own = self._all.get(self._here.rank)
        self.bookmark = own if own and own.position else None  # where this worker resumes
        self._tell_of_resuming(model)

    def _choose_names(self, count: int) -> list[str]:
        """Each fit has its own model, as it has its own optimizers. Workers agree on it by counting their fits."""
        first, key = self._options.keywords.name, (self._address, self._here.rank)
        replaces = self._options.keywords.fresh and self._here.workers == 1
        _fits[key] += not (first or (replaces and _fits[key]))
        while not first:
            first = "default" if _fits[key] == 1 else f"default-{_fits[key]}"
            if first in lifetime.open_names(self._endpoints):
                first, _fits[key] = None, _fits[key] + 1
        names = [first, *(f"{first}.{number}" for number in range(2, count + 1))]
        if environment.is_private(self._endpoints) and not self._options.keywords.name:
            for name in _last_names.get(self._address, []):  # nothing could ask for it again
                if name not in lifetime.open_names(self._endpoints):
                    queries.delete(self._address, name, self._timeout)
            _last_names[self._address] = names
        return names

    def _look(self) -> dict[str, Any]:
        model: dict[str, Any] = queries.status(self._address, self._timeout)["models"].get(self._names[0], {})
        self._all = bookmarks.read(model.get("notes", {}))
        return model

    def _has_begun(self) -> bool:
        """Whether this job has already started from its checkpoint, or from none."""
        if self._here.workers == 1:
            return self._here.restarted and bool(self._all)
        if self._job:
            return any(each.job == self._job for each in self._all.values())
        return any(each.origin == self._origin for each in self._all.values())

    def _start_again(self) -> None:
        try:
            for name in self._names:
                self._started_by[name] = afresh.start_again(self._endpoints, name, self._timeout)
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
            warnings.warn(
                f"{self._names[0]!r} has more workers than the {workers} that this one knows of, so some will train on"
                " the same batches, and several will save. Start all with one launcher, or set HOGWILD_RANK and"
                " HOGWILD_WORKERS in each",
                stacklevel=2,
            )

    def _tell_of_resuming(self, model: dict[str, Any]) -> None:
        from_elsewhere = any(each.origin != self._origin for each in self._all.values())
        passed_over = self._origin and model.get("version") and (self.bookmark or from_elsewhere or not self._all)
        if self.bookmark or passed_over or any(each.job != self._job for each in self._all.values()):
            log.warning(
                "hogwild: worker %d resumes %r from version %d%s%s%s",
                self._here.rank,
                self._names[0],
                model["version"],
                f", after its step {self.bookmark.steps}" if self.bookmark else "",
                f", and not from {self._origin}" if passed_over else "",
                "" if self._here.restarted else ". To start again, use a new folder, or fresh=True",
            )

    def restore(self, holders: Holders, unkept: Sequence[str] = ()) -> None:
        """`unkept` names those with a state that no bookmark holds."""
        assert self.bookmark
        if lost := [*self.bookmark.restore(holders), *unkept]:
            warnings.warn(
                f"the state of {', '.join(lost)} is not kept on the server, so it starts again in this worker."
                " To have it back, resume from one of the framework's checkpoints",
                stacklevel=2,
            )

    def join(self, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:  # all, before any is changed
            rule_of(optimizer)
        for name, optimizer in zip(self._names, optimizers, strict=True):
            sharing = self._options.sharing | {"name": name, "fresh": False, "address": self._address}
            self._twins.append(Twin(optimizer, module, sharing, self._started_by[name], quiet=bool(self._all)))
        self._write(self.bookmark or Bookmark(), done=False, stopped=self.stopped)

    def check_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        if list(map(id, optimizers)) != [id(twin.original) for twin in self._twins]:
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
        if (began := time.monotonic()) >= self._due_at:
            self._write(Bookmark(steps=steps, position=position(), states=self._packer.pack(holders())))
            self._due_at = began + (time.monotonic() - began) * (1 + _TRAINING_PER_BOOKMARK)

    def note_next_step(self) -> None:
        """After something that should not be repeated, such as a save."""
        self._due_at = 0.0

    def _write(self, bookmark: Bookmark, **fields: bool) -> None:
        own = msgspec.structs.replace(
            bookmark, job=self._job, workers=self._here.workers, origin=self._origin, **fields
        )
        self._all = bookmarks.read(self._twins[0].report_progress(notes=own.as_note(self._here.rank)).notes)

    def take_true_weights(self, last: bool) -> None:
        """Before they are evaluated or saved. `last` if this worker has no steps left."""
        if waits := last and self._waits:
            self._waits = False
            self._wait_for_others()
        for twin in self._twins:
            twin.take_true_weights(alone=self._here.workers == 1, again=waits)
        self.note_next_step()

    def _wait_for_others(self) -> None:
        version, moved_at = -1, time.monotonic()
        while not self.stopped:
            self._all = bookmarks.read(self._twins[0].report_progress().notes)
            done = {rank for rank, each in self._of_this_job().items() if each.done}
            if done >= set(range(1, self._here.workers)) or time.monotonic() - moved_at > self._timeout:
                break
            if version != self._twins[0].version:
                version, moved_at = self._twins[0].version, time.monotonic()
            time.sleep(_POLL_SECONDS)

    def finish(self, steps: int, position: dict[str, int], holders: Holders, stopped: bool) -> None:
        self.take_true_weights(last=not stopped)
        self._write(
            Bookmark(steps=steps, position=position, states=self._packer.pack(holders)), done=True, stopped=stopped
        )
        if self._here.rank == 0 and not self.stopped:
            self._tell_of_stragglers(steps)
        while self._twins:
            self._twins.pop().hand_back(failed=False)

    def _tell_of_stragglers(self, steps: int) -> None:
        others = (self._all.get(rank, Bookmark()) for rank in range(1, self._here.workers))
        lacking = sum(max(steps - each.steps, 0) for each in others if not each.done)
        if lacking > max(self._here.workers, _LACK_WORTH_TELLING * steps * self._here.workers):
            log.warning(
                "hogwild: worker 0 has finished, and what it saves lacks the other workers' last %d steps, of %d in"
                " all. `hogwild export` gives the weights with those; with wait=True, worker 0 waits for them",
                lacking, steps * self._here.workers,
            )  # fmt: skip

    def abandon(self) -> None:
        """After a failure. After `finish` it does nothing."""
        while self._twins:
            self._twins.pop().hand_back(failed=True)
