"""A stream that accelerate prepares for a hogwild optimizer. Each worker reads all of it, and keeps its own batches."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from accelerate import data_loader
from torch.utils.data import DataLoader

from hogwild._frameworks.data_generators import STREAMS_DIFFER, DataGenerators, digest_of_stream, generators_for
from hogwild._frameworks.patching import replaced
from hogwild.protocol.epochs import lineage_of
from hogwild.protocol.errors import MismatchError
from hogwild.worker import job
from hogwild.worker.optim.session import Session
from hogwild.worker.share import saves
from hogwild.worker.share.feed import Feed
from hogwild.worker.warn import failing_the_job

_PREFIX, _FORMAT = "stream/", 1


def own_part(loader: DataLoader[Any], accelerator: Any, moves: bool | None, **keywords: Any) -> Any:
    """A `datasets` stream is divided by its files only if the script asks, since those parts may be far from equal."""
    here, by_files = job.current(), accelerator.dispatch_batches is False
    with contextlib.nullcontext() if by_files else replaced(data_loader, is_datasets_available=bool):
        return data_loader.prepare_data_loader(
            loader, accelerator.device, here.workers, here.rank, dispatch_batches=False,
            put_on_device=accelerator.device_placement if moves is None else moves, **keywords,
        )  # fmt: skip


class Stream:
    """A note counts the steps that this worker has sent. After a restart it goes through those again, and drops them.

    Skipping them would be quicker, but would leave the script's own counters and schedulers behind.
    """

    def __init__(self, loader: DataLoader[Any], schedulers: list[Any]) -> None:
        self._loader, self._schedulers = loader, schedulers
        self._name, self._sent = f"{_PREFIX}{job.rank()}", dict[str, int]()
        self._digest = digest_of_stream(loader.dataset)

    def batches(self, given: Iterator[Any], epoch: int, session: Session) -> Iterator[Any]:
        feed, generators = session.feed, DataGenerators()
        feed.before_loop()
        seed = lineage_of(feed.client.epoch) + epoch  # the same in every worker, at every start
        generators.seed(generators_for([self._loader]), itertools.count(seed, 1 << 16))
        if feed.client.name not in self._sent:
            self._sent[feed.client.name] = self._read_sent(session)
            feed.edits.before_first_loop(feed.loops)
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as repeating:
            for each in self._schedulers:
                undo.enter_context(replaced(each, step=_for_every_worker(each)))
            if feed.steps < (sent := self._sent[feed.client.name]):
                repeating.enter_context(feed.repeating())
            for batch in generators.batches(given):
                pushes = feed.pushes
                try:
                    yield batch
                except GeneratorExit:  # the script has left its loop
                    self._note(session, pushes)
                    raise
                self._note(session, pushes)
                if feed.steps >= sent:
                    repeating.close()
        pushes = feed.pushes
        feed.flush()
        self._note(session, pushes)
        feed.share_last_edits()
        feed.loops += 1
        is_behind = self.has_sent_later_steps(feed)
        feed.reach_point(is_behind, was_overtaken=is_behind)
        saves.after_any_loop()

    def has_sent_later_steps(self, feed: Feed) -> bool:
        return feed.steps < self._sent[feed.client.name]

    def _read_sent(self, session: Session) -> int:
        return int(self._check(session.report_progress({}, {}, {}).notes).get(self._name, {}).get("steps", 0))

    def _check(self, notes: dict[str, str]) -> dict[str, Any]:
        """Returns the workers' notes."""
        stored = {name: json.loads(text) for name, text in notes.items() if name.startswith(_PREFIX)}
        if others := {each["workers"] for each in stored.values()} - {job.workers()}:
            raise MismatchError(
                f"this run has been trained by {min(others)} workers, each on its part of a stream, and now there are"
                f" {job.workers()}. Use {min(others)}, or load its weights and start again in a new folder"
            )
        if any(each["stream"] != self._digest for each in stored.values()):
            raise failing_the_job(STREAMS_DIFFER)
        return stored

    def _note(self, session: Session, pushes_before: int) -> None:
        if (feed := session.feed).pushes != pushes_before and feed.client.usable:
            note = {"format": _FORMAT, "workers": job.workers(), "steps": feed.steps, "stream": self._digest}
            self._check(session.report_progress({}, {}, {self._name: json.dumps(note)}).notes)


def _for_every_worker(prepared: Any) -> Any:
    """As under DDP, a scheduler that moves with the optimizer counts all the workers' steps."""
    step = prepared.step

    def step_for_each(*args: Any, **keywords: Any) -> None:
        counts_all = prepared.step_with_optimizer and prepared.gradient_state.sync_gradients
        for _ in range(job.workers() if counts_all else 1):
            step(*args, **keywords)

    return step_for_each
