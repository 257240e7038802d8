"""One worker's part in one `fit()` or `train()`: which model it joins, where it resumes, and when it ends."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import msgspec
from torch import nn
from torch.optim import Optimizer

from hogwild._frameworks import bookmarks, fits
from hogwild._frameworks.barriers import barriers
from hogwild._frameworks.bookmarks import Bookmark, Holders
from hogwild._frameworks.local import LocalStepsAdapter
from hogwild._frameworks.notes import Notes
from hogwild._frameworks.options import Options
from hogwild.protocol.errors import InUseError, MismatchError
from hogwild.worker import job
from hogwild.worker.discovery import environment, hosting
from hogwild.worker.optim import lifetime
from hogwild.worker.optim.adapter import OptimizerAdapter, rule_of
from hogwild.worker.replica.tensor import fingerprint
from hogwild.worker.share import randomness
from hogwild.worker.tables.placeholder import Placeholder
from hogwild.worker.warn import warn

log = logging.getLogger("hogwild")


@dataclasses.dataclass(frozen=True)
class Part:
    """How a worker's own part of the data is ordered, if the steps are not shared."""

    seed: int | None = None  # if samplers divide data that all have, and so must draw alike in every worker
    generators: Sequence[Any] = ()  # none if that seed alone decides
    stream: int = 0  # as in a bookmark


class Fit:
    seed: int | None

    def __init__(
        self, options: Options, optimizers: int, origin: str, steps: int, can_share: bool, condition: str
    ) -> None:
        """`origin` is the framework's checkpoint, if the user has had it load one, and `steps` is its count.

        `condition` is where the script needs each worker to see every step, if it does.
        """
        self._options, self._here, self._origin = options, job.current(), origin[-512:]
        self.rank, self.workers = self._here.rank, self._here.workers
        self.timeout = options.keywords.timeout
        self._endpoints = environment.endpoints(options.keywords.address, self.timeout, start=True)
        self._address, self._job = ",".join(self._endpoints), hosting.job_id(self._here)
        self._names = fits.choose_names(self._endpoints, options.keywords, 1 if options.local else optimizers)
        self._started_by = dict.fromkeys(self._names, "")
        self._adapters: list[OptimizerAdapter | LocalStepsAdapter] = []
        self._as_shared: dict[str, object] = {}
        self._has_stopped = False
        self.pack, self.seed, self.data_seeds = bookmarks.Packer().pack, None, list[int]()
        barriers.use_server(self._endpoints[0])
        barriers.next_stage()
        barriers.tell_others()
        self._is_in_stage = True
        self.notes = Notes(self._address, self._names[0], self.timeout, self._job)
        if options.keywords.fresh or (origin and not self._has_begun()):
            self._start_again()
            self.notes = Notes(self._address, self._names[0], self.timeout, self._job)
        model = self.notes.model
        self.is_shared = self.notes.is_shared = self._choose_sharing(can_share, condition)
        self._check_company(model)
        own, start = (
            self.notes.bookmarks.get(0 if self.is_shared else self.rank),
            bookmarks.read_start(self.notes.texts),
        )
        start = start if start and start.job == self._job else None
        if self.is_shared and self.rank and start and not self._here.restarted:
            own = start  # it is only late, so it runs its hooks for each epoch that it has missed
        self.bookmark = own if own and own.position else None  # where this worker resumes
        self._tell_of_resuming(model)
        position = self.bookmark.position if self.bookmark and not self.bookmark.done else {}
        own_epoch = position["epoch"] if position.get("batch", -1) >= 0 else -1
        self._begun_epoch = (model.get("progress") or {}).get("epoch", -1) if self.is_shared else own_epoch
        if self.is_shared:
            self._starts_job = self.workers > 1 and not (start and self._here.restarted)
        else:
            self._starts_job = self.workers > 1 and not (self.bookmark or start)
            # "The last checkpoint" may have become one that worker 0 saved in this very job.
            if self.workers > 1 and not self.bookmark and start and start.steps != steps:
                self.bookmark = start

    def _choose_sharing(self, can_share: bool, condition: str) -> bool:
        """A run goes on in the way that it began."""
        if not (kinds := {each.is_shared for each in self.notes.bookmarks.values() if each.position}):
            if not (can_share and condition):
                return can_share
            if self.rank == 0:
                log.warning(
                    "hogwild: %s counts steps, or changes an attribute at certain steps, so each worker makes every"
                    " step on its own part of the data. With `global_step >= n` there, the batches could be shared",
                    condition,
                )  # fmt: skip
            return False
        if True in kinds and not can_share:
            raise MismatchError(
                f"{self._names[0]!r} has been trained on batches that its workers shared, and this training data cannot"
                " be shared. Resume from one of the framework's checkpoints, or start again with fresh=True"
            )
        return True in kinds

    def _has_begun(self) -> bool:
        """Whether this job has already started from its checkpoint, or from none."""
        if self.notes.bookmarks and job.requeues():  # a requeued job may have another id
            return True
        if self._here.workers == 1:
            return self._here.restarted and any(each.job == self._job for each in self.notes.bookmarks.values())
        if self._job:
            return any(each.job == self._job for each in self.notes.bookmarks.values())
        return any(each.origin == self._origin for each in self.notes.bookmarks.values())

    def _start_again(self) -> None:
        try:
            for name in self._names:
                self._started_by[name] = lifetime.start_again(self._endpoints, name, self.timeout)
        except InUseError:
            if self._options.keywords.fresh:
                raise

    def _check_company(self, model: dict[str, Any]) -> None:
        workers = self._here.workers
        for each in self.notes.bookmarks.values():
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
        from_elsewhere = any(each.origin != self._origin for each in self.notes.bookmarks.values())
        passed_over = (
            self._origin and model.get("version") and (self.bookmark or from_elsewhere or not self.notes.bookmarks)
        )
        merely_late = (
            self._job and self.notes.bookmarks and all(each.job == self._job for each in self.notes.bookmarks.values())
        )
        if self.bookmark or (
            not merely_late and (passed_over or any(e.job != self._job for e in self.notes.bookmarks.values()))
        ):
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

    def join(self, module: nn.Module, optimizers: Sequence[Optimizer], part: Part | None = None) -> None:
        self._module, self._optimizers, local = module, list(optimizers), self._options.local
        for optimizer in () if local else optimizers:  # all, before any is changed
            rule_of(optimizer)
        if part:
            self.notes.stream = part.stream
            self.seed, self.data_seeds = part.seed, list(map(randomness.seed_from, part.generators))
        # A lone worker's own part may be drawn from the global generators, which it then restores.
        may_reseed = self.is_shared or self.workers > 1 or self._options.chose_reseed
        for name, optimizer in zip(self._names, optimizers, strict=False):
            keywords = dataclasses.replace(
                self._options.keywords, name=name, fresh=False, address=self._address,
                started_by=self._started_by[name], quiet=bool(self.notes.bookmarks),
                reseed=self._options.keywords.reseed and may_reseed,
            )  # fmt: skip
            adapter = (
                LocalStepsAdapter(optimizers, module, local, keywords)
                if local
                else OptimizerAdapter(optimizer, module, keywords)
            )
            self._adapters.append(adapter)
        self.feeds = [each.feed for each in self._adapters]
        self.notes.adapter, self.feed = self._adapters[0], self.feeds[0]
        if local and self._here.restarted and self.is_shared and not self.bookmark:
            _warn_of_lost(["the optimizers"])
        if part:
            self._take_seeds(of_rank=self.rank if part.seed is None else 0)
        if part or self.rank == 0:
            self._write(self.bookmark or Bookmark(), done=False, stopped=self.stopped)

    def _take_seeds(self, of_rank: int) -> None:
        if of_rank != self.rank:
            self.notes.wait_for_worker_0(lambda: 0 in self.notes.bookmarks)
        stored = self.notes.bookmarks.get(of_rank, Bookmark())
        self.seed = self.seed if None in (self.seed, stored.seed) else stored.seed
        self.data_seeds = stored.data_seeds or self.data_seeds

    def check_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        if list(map(id, optimizers)) != list(map(id, self._optimizers)):
            raise MismatchError(
                "the optimizers were replaced during training, and the new ones would train this worker alone."
                " Change the first ones' param_groups instead, or train in two calls"
            )

    @property
    def stopped(self) -> bool:
        """Whether any worker has stopped early, as of the last reply."""
        if self._has_stopped or (self.is_shared and self._adapters and self.feed.client.stopped):
            return True
        return any(each.stopped for each in self.notes.of_this_job().values())

    def as_notes(self, bookmark: Bookmark, **fields: bool) -> dict[str, str]:
        """The first with a place is also left for the workers that come late."""
        workers = bookmark.workers if bookmark is self.bookmark else self.workers  # its steps count that many's
        own = msgspec.structs.replace(
            bookmark, format=bookmarks.FORMAT, job=self._job, workers=workers, origin=self._origin,
            is_shared=self.is_shared, seed=self.seed, data_seeds=self.data_seeds, stream=self.notes.stream, **fields,
        )  # fmt: skip
        starts_job = self._starts_job and (self.is_shared or bool(own.position)) and not own.done
        self._starts_job &= not starts_job
        return own.as_note(self._here.rank, starts_job)

    def _write(self, bookmark: Bookmark, **fields: bool) -> None:
        self.notes.take(self._adapters[0].report_progress(notes=self.as_notes(bookmark, **fields)))

    def share_edits(self) -> None:
        """Those that the script has made after a step, which otherwise go only with its next."""
        for adapter in self._adapters if self.workers > 1 else ():
            adapter.share_edits()

    def settle_edits(self, in_epoch: int | None = None) -> None:
        """Every worker runs the hooks between two epochs, but their changes to the weights count once, from worker 0.

        Those at the start of an epoch do not count if it had been begun before this process started.
        """
        is_repeated = in_epoch is not None and in_epoch <= self._begun_epoch
        for adapter in self._adapters:
            adapter.settle_edits(are_the_jobs=self.rank == 0 and not is_repeated)

    def take_latest_weights(self, again: bool) -> None:
        for adapter in self._adapters:
            adapter.take_latest_weights(again)

    # With shared steps.

    def stop(self) -> None:
        if not self._has_stopped and self.workers > 1:
            self._adapters[0].stop()
        self._has_stopped = True

    def catch_up(self) -> None:
        self.feed.catch_up()

    def write(self, steps: int, position: dict[str, int], holders: Holders) -> None:
        self._write(Bookmark(steps=steps, position=position, states=self.pack(holders)), stopped=self.stopped)

    def follow(self, place: tuple[int, int], holders: Holders) -> None:
        """Waits until worker 0 has passed that boundary. It takes that one's states there, unless it has gone on."""
        barriers.tell_others()
        self.notes.wait_for_worker_0(lambda: self.notes.job_place >= place or self.stopped)
        if self.notes.job_place == place:
            self.notes.bookmarks[0].restore(holders)

    # The end.

    def finish(self, steps: int, position: dict[str, int], holders: Holders, stopped: bool, last: Holders) -> None:
        """The other workers take `last` from worker 0, once that has finished too."""
        self.take_latest_weights(again=False)
        if self.is_shared and any(each.losses for each in self.feed.client.shards):
            self.feed.held.place = {"number": 0, "length": 0, "until": 0}
            self.feed.ask()  # which raises if a shard lacks batches, though this worker has had no epoch to run
        self._end_stage()
        barriers.tell_others()
        if self.rank == 0 or not self.is_shared:
            bookmark = Bookmark(steps=steps, position=position, states=self.pack(holders))
            self._write(bookmark, done=True, stopped=stopped)
        if self.rank and (self.is_shared or self._options.wait):
            self.notes.wait_for_worker_0(lambda: self.notes.has_worker_0_finished(steps))
            self.take_latest_weights(again=True)
            self.notes.bookmarks[0].restore(last)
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

    def _end_stage(self) -> None:
        if self._is_in_stage:
            self._is_in_stage = False
            barriers.next_stage()

    def abandon(self) -> None:
        """After a failure. After `finish` it does nothing."""
        self._end_stage()
        while self._adapters:
            self._adapters.pop().hand_back(failed=True)


def _warn_of_lost(names: Sequence[str]) -> None:
    warn(
        f"the state of {', '.join(names)} is not kept on the server, so it starts again in this worker."
        " To have it back, resume from one of the framework's checkpoints"
    )
