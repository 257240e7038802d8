"""A model as a server keeps it: its memory, its workers and its reports, to and from checkpoints."""

import functools
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.memory import Allocator, replace_file
from hogwild.engine.model import SharedModel
from hogwild.engine.presence import Presence
from hogwild.engine.repair import repair
from hogwild.engine.slot import WorkerSlot
from hogwild.protocol import limits
from hogwild.protocol.epochs import lineage_of
from hogwild.protocol.errors import LimitError
from hogwild.protocol.messages import Description, Done, Rank0, Report
from hogwild.protocol.model import ArrayKey
from hogwild.protocol.outline import Outline
from hogwild.protocol.rules import WEIGHTS
from hogwild.protocol.staleness import Policy, lead
from hogwild.server import redo
from hogwild.server.batches import Batches
from hogwild.server.census import LocalStepCounts
from hogwild.server.changes import ChangeRecord
from hogwild.server.final_edit import HeldEdit
from hogwild.server.journaled import JournaledWorkers
from hogwild.server.load_log import LoadLog
from hogwild.server.net.endpoint import Peer, Request
from hogwild.server.recovery import Recovery
from hogwild.server.reports import Reports, WorkerMetrics
from hogwild.server.settings import Settings
from hogwild.server.sharing import Sharing
from hogwild.server.storage import checkpoint, saving
from hogwild.server.storage.layers import Layers
from hogwild.server.storage.manifest import SavedModel, SavedWorker
from hogwild.server.tables.tables import Tables
from hogwild.server.workers import Workers

log = logging.getLogger("hogwild")

_REPLY_BYTES = 256  # what a header needs beside the outline in it
_TOTALS = {"rejected": at.ALL_REJECTED, "dropped": at.ALL_DROPPED, "partial": at.ALL_PARTIAL}


class ServedModel:
    def __init__(self, shared: SharedModel, settings: Settings, presence: Presence, allocator: Allocator) -> None:
        self.shared, self._settings, self._presence = shared, settings, presence
        self._allocator, self.name = allocator, shared.name
        self.workers = Workers(shared, settings.lease, settings.patience)
        self.changes = ChangeRecord(shared, self.workers.partial_pushes)
        self.tables = Tables(allocator, shared, self.changes)
        self.journaled = JournaledWorkers(shared, self.workers, presence)
        self._reports_path = shared.folder / "board"
        self.reports, self._worker_metrics = Reports(), WorkerMetrics()
        self.local_steps = LocalStepCounts()
        self._outline_path = shared.folder / "outline"
        self.outline, self.arrangements = Outline(), 0  # which counts its changes
        self.inherited = False  # whether an earlier server had it
        self.recovery = Recovery(shared)
        self._layers = Layers(self.changes)
        self._last_save: tuple[tuple[int, ...], SavedModel] | None = None  # with `_changes` as it began
        self.offered: dict[int, set[int]] = {}  # the tensors of each worker's initial stores
        self.load_log, self.final_edit = LoadLog(shared.folder), HeldEdit(allocator, shared, self.tables)
        self.batches = Batches(allocator, shared, self.workers.slots)
        self.sharing = Sharing(self.batches, shared, self.workers, settings.patience)
        self.deferred: list[Request] | None = None  # during an initial store, or a copy for a reader

    def recover(self) -> None:
        """Repairs the model after a crash of the server."""
        shared, slots, self.inherited = self.shared, self.workers.slots, True
        self.tables.repair()
        served = [slot for slot in slots.values() if not slot.is_journaled]  # `journaled` workers may still be pushing
        pushes, blocks = repair(shared, served)
        self.journaled.map_files()
        redo.finish(self._allocator, shared, self.tables, slots)
        self.final_edit.finish()
        self.batches.recover()
        for leftover in shared.folder.glob("buffer-*"):
            leftover.unlink()
        if self._reports_path.exists():
            self.reports = msgspec.msgpack.decode(self._reports_path.read_bytes(), type=Reports)
        if self._outline_path.exists():
            self.outline = msgspec.msgpack.decode(self._outline_path.read_bytes(), type=Outline)
        if (reporter := slots.get(self.reports.worker)) and reporter.seq < self.reports.seq:
            reporter.record_outcome(self.reports.seq)
        shared.words[at.CLOSED] = shared.words[at.HELD] = 0
        shared.add(at.REVISION)  # the kill may have come after a change, but before the revision rose
        log.info(
            "reattached model %r at version %d; open pushes: %d, repaired blocks: %d",
            self.name, shared.version, pushes, blocks,
        )  # fmt: skip

    def with_every_push_finished(self) -> "ServedModel":
        """Returns a model for the last checkpoint.

        A paused worker may wake at any time, so its push is finished in a private copy that it cannot see.
        """
        while paused := self.journaled.pushing():
            journals = [slot.journal for slot in paused if slot.journal]
            before = [journal.bytes.tobytes() for journal in journals]
            copy = ServedModel(self.shared.private(), self._settings, self._presence, self._allocator)
            copy.reports, copy.outline, copy.load_log = self.reports, self.outline, self.load_log
            copy.batches = self.batches  # which counts an open push as done
            for slot in paused:
                if (same := copy.workers.slots[slot.worker]).phase == at.PHASE_OPEN:
                    same.journal, same.push_copy = slot.journal and slot.journal.private(), slot.push_copy
                    copy.journaled.finish(same)
            if before == [journal.bytes.tobytes() for journal in journals]:
                return copy
        return self

    def restore(self, saved: SavedModel, exact: bool, final_edit: checkpoint.FinalEdit | None) -> None:
        """Takes everything but the arrays from a checkpoint."""
        words, self.inherited = self.shared.words, True
        words[at.ORIGIN], words[at.EXACT], words[at.JOINS] = saved.version, exact, saved.joins
        words[at.RESTORED_AT], words[at.TABLES_BEHIND] = saved.version, saved.tables_behind
        self.set_policy(Policy.parse(saved.staleness))
        for name, word in _TOTALS.items():
            words[word] = saved.totals.get(name, 0)
        for index, (step, bound) in enumerate(zip(saved.steps, saved.moment_bounds, strict=True)):
            self.shared.set_step(index, step, bound)
        for worker in (*saved.workers, *saved.unfinished):
            slot = self.workers.slot(worker.id, worker.number, worker.label, state=worker.state)
            if worker.push:
                slot.reopen(worker.push, self._allocator)
        self.workers.await_return({worker.id for worker in (*saved.workers, *saved.unfinished) if worker.connected})
        self.load_log.replace(saved.loads)
        self.batches.restore(saved.position)
        if final_edit:
            self.final_edit.hold(final_edit)
        words[at.WRITES], words[at.ROLLBACK] = saved.writes, saved.rollback
        self.shared.reached[: len(saved.reached)] = saved.reached
        self._keep(saved.reports)
        self.arrange(saved.outline, initial=False)
        self._last_save = self._changes(), saved

    def snapshot(self, exact: bool) -> saving.Part:
        shared, workers = self.shared, self.workers
        self.journaled.finish_dead_pushes(may_compile=True)
        changes = self._changes()
        # Pushes that are under way, and lookups that count uses, change the arrays without a trace in `changes`.
        is_still = not (workers.pushing() or (workers.sessions and shared.keyed))
        earlier = self._last_save[1] if self._last_save and self._last_save[0] == changes and is_still else None
        spec, live, arrays = shared.spec, shared.live, shared.arrays
        count = len(spec.tensors)  # a thread may be appending more
        self.sharing.lost.remember()
        # These come first, so that the arrays have all that they count.
        position, version, writes = self.batches.snapshot(exact), shared.version, shared.words[at.WRITES]
        with self.tables.with_the_same_ids():
            as_of, (keyed, keyed_arrays) = self.changes.collect(), self.tables.snapshot(count)
        arrays = arrays | keyed_arrays
        bounds = (float(words.view(np.float64)[at.MOMENT_BOUND]) for words in shared.tensor_words[:count])
        saved_workers = [
            SavedWorker(
                slot.worker, slot.record[at.STATE], slot.record[at.NUMBER], workers.label(slot), push,
                connected=slot.record[at.PRESENT] != at.ABSENT,
            )
            for slot in workers.slots.values()
            if exact and ((push := slot.open_push()) or slot.phase != at.PHASE_OPEN)
        ]  # fmt: skip
        partial = shared.words[at.ALL_PARTIAL] + len(workers.slots) - len(saved_workers)
        saved = SavedModel(
            name=self.name,
            spec=spec,
            shard=shared.shard,
            version=version,
            arrays=tuple(key for key in arrays if key[0] < count),
            live=sorted(index for index in live if index < count),
            rewritten=tuple(sorted(index for index in shared.rewritten if index < count)),
            steps=shared.steps()[:count],
            moment_bounds=[bound if math.isfinite(bound) else -1.0 for bound in bounds],
            staleness=str(self.policy),
            joins=shared.words[at.JOINS],
            totals=self._totals() | ({"partial": partial} if exact else {}),
            reports=self.reports,
            outline=self.outline,
            workers=[worker for worker in saved_workers if not worker.push],
            unfinished=tuple(worker for worker in saved_workers if worker.push),
            lineage=lineage_of(shared.words[at.EPOCH]),
            keyed=keyed,
            writes=writes,
            in_use=not exact and workers.has_connections,
            loads=self.load_log.loads,
            reached=tuple(shared.reached.tolist()),
            rollback=shared.words[at.ROLLBACK],
            position=position,
            tables_behind=shared.words[at.TABLES_BEHIND],
        )
        self._last_save = (changes, saved) if is_still else None

        def whole(key: ArrayKey) -> Iterator[np.ndarray]:
            return self.tables.table_init.chunks(key, arrays[key])

        if is_being_drawn := self.tables.table_init.is_under_way:
            self._layers = Layers(self.changes)
        self._layers.seconds, instead = 0.0, whole if is_being_drawn else None
        served = saving.Served(arrays, self._layers, as_of, self.tables.with_the_same_ids, instead)
        # A run's last checkpoint has no layers, so that other tools can read it.
        return saving.Part(
            saved, whole if exact else served, self.final_edit.due, None if workers.sessions else earlier
        )

    def seconds_to_save(self) -> float:
        if self.tables.table_init.is_under_way:  # a save would have to draw the rest
            return math.inf
        if not self._layers.seconds_for(1):
            return 0.0
        with self.tables.with_the_same_ids():
            self.changes.collect()
        shared, size, changed = self.shared, 0, 0
        for index, length in enumerate(shared.shard_spec.row_lengths):
            elements, rows = (
                len(shared.whole((index, WEIGHTS))),
                self.changes.rows_since(index, self._layers.saved_until),
            )
            size, changed = size + elements, changed + (elements if rows is None else len(rows) * length)
        return self._layers.seconds_for(changed / max(size, 1)) if changed else 0.0

    def resume(self, handle: Callable[[Request], None]) -> None:
        """Handles the requests that have been deferred."""
        deferred, self.deferred = self.deferred or [], None
        for request in deferred:
            request.guard(functools.partial(handle, request))

    def _changes(self) -> tuple[int, ...]:
        words = self.shared.words
        joins = words[at.JOINS] if self.shared.keyed else 0
        return (
            self.shared.version,
            words[at.REVISION],
            words[at.WRITES],
            words[at.ALL_PARTIAL],
            self.tables.changes,
            joins,
        )

    def last_change(self) -> tuple[object, ...]:
        """Returns a value that stays the same only while there is nothing new to save."""
        return *self._changes(), self.reports, self.outline, self.batches.snapshot(exact=False)

    @property
    def policy(self) -> Policy:
        return Policy(self.shared.words[at.POLICY], self.shared.words[at.POLICY_LIMIT])

    def set_policy(self, policy: Policy) -> None:
        """No worker may be present."""
        if policy.paced:
            self.shared.start_pacing(self._allocator)
        self.shared.words[at.POLICY], self.shared.words[at.POLICY_LIMIT] = policy

    @property
    def has_one_worker(self) -> bool:
        return len(self.workers.sessions) == 1

    @property
    def stopped(self) -> bool:
        return bool(self.shared.words[at.STOPPED])

    @property
    def lead(self) -> int | None:
        """How far a worker may get ahead. Only the first shard holds replies, or two could deadlock."""
        words = self.shared.words
        return None if self.shared.shard or words[at.STOPPED] else lead(words[at.POLICY], words[at.POLICY_LIMIT])

    def record(self, report: Report, slot: WorkerSlot) -> None:
        self._keep(self.reports.after(report))
        self._worker_metrics.note(report, self.workers.slots)
        slot.record_outcome(report.seq)

    def note_rank_0(self, rank_0: Rank0) -> None:
        if not self.reports.rank_0 or (rank_0.role in ("trains", "differs") and rank_0 != self.reports.rank_0):
            self._keep(msgspec.structs.replace(self.reports, rank_0=rank_0))

    def _keep(self, reports: Reports) -> None:
        replace_file(self._reports_path, msgspec.msgpack.encode(reports))
        self.reports = reports

    def arrange(self, sent: Outline, initial: bool) -> None:
        for index in sent.places:
            self.shared.shard_spec.check_index(index, "places")
        if (outline := sent.after(self.outline) if initial else self.outline.after(sent)) == self.outline:
            return
        if len(content := msgspec.msgpack.encode(outline)) > limits.HEADER_BYTES - _REPLY_BYTES:
            raise LimitError(f"the outline of model {self.name!r} would not fit in a header")
        replace_file(self._outline_path, content)
        self.outline, self.arrangements = outline, self.arrangements + 1

    def tick(self, seconds: float, connected: Callable[[Peer], bool]) -> None:
        self.shared.words[at.TICKS] += 1
        self.journaled.finish_dead_pushes()
        for slot in self.workers.tick(seconds, connected):
            is_partial = slot.phase == at.PHASE_OPEN and not slot.is_journaled
            partial = "; its last push is only partly applied" if is_partial else ""
            log.warning("lost contact with worker %r of model %r%s", self.workers.label(slot), self.name, partial)
        if not self.final_edit.due:
            self.final_edit.discard()
        self.journaled.free_dead_workers_files()
        self.sharing.tick()
        self.journaled.preload_kernels()
        self.workers.release(self.lead)
        self.recovery.tick()
        self.tables.tick()

    def done(self, version: int | None = None, dropped: bool = False, size: int = 0) -> Done:
        words = self.shared.words
        return Done(
            version=self.shared.version if version is None else version,
            revision=words[at.REVISION],
            stopped=words[at.STOPPED] != 0,
            dropped=dropped,
            look_ahead=self.shared.looks_ahead,
            unlike=words[at.UNLIKE] != 0,
            writes=words[at.WRITES] if self.shared.spec.shards else 0,
            size=size,
        )

    def description(self, server: str, connected: Callable[[Peer], bool]) -> Description:
        shared, words = self.shared, self.shared.words
        return Description(
            server=server,
            revision=words[at.REVISION],
            spec=shared.spec,
            live=tuple(sorted(shared.live)),
            states=tuple(key for key in shared.arrays if key[1] != WEIGHTS),
            epoch=words[at.EPOCH],
            origin=words[at.ORIGIN],
            restored_at=words[at.RESTORED_AT],
            exact=bool(words[at.EXACT]),
            version=shared.version,
            writes=words[at.WRITES],
            reached=tuple(shared.reached.tolist()),
            rollback=words[at.ROLLBACK],
            rewritten=tuple(sorted(shared.rewritten)),
            offered=tuple((worker, tuple(sorted(tensors))) for worker, tensors in self.offered.items()),
            in_use=self.workers.are_connected(connected),
            joins=words[at.JOINS],
            lacks_first_weights=bool(self.reports.rank_0 and self.reports.rank_0.role == "differs"),
        )

    def _totals(self) -> dict[str, int]:
        totals = {name: self.shared.words[word] for name, word in _TOTALS.items()}
        return totals | {"partial": self.workers.partial_pushes()}

    def status(self) -> dict[str, Any]:
        shared, shard_spec = self.shared, self.shared.shard_spec
        self.journaled.finish_dead_pushes()
        tables = self.tables.status()
        keyed = [table for table in tables.values() if table["keyed"]]
        fixed = sum(n for n, tensor in zip(shard_spec.elements, shard_spec.tensors, strict=True) if not tensor.buffer)
        return {
            "version": shared.version,
            **self._totals(),
            "tables_behind": shared.words[at.TABLES_BEHIND],
            "stopped": self.stopped,
            "joins": shared.words[at.JOINS],
            "started_by": shared.spec.started_by,
            "rank_0": msgspec.to_builtins(self.reports.rank_0),
            "inherited": self.inherited,
            "rule": shared.spec.rule,
            "parameters": fixed + sum(table["rows"] * table["columns"] for table in keyed),
            "bytes": sum(array.nbytes for array in shared.arrays.values()) + sum(table["bytes"] for table in keyed),
            "tables": tables,
            "shard": shared.shard,
            "shards": list(shared.spec.shards),
            "staleness": {
                "policy": str(self.policy),
                **(dict(zip(("workers", "rate"), shared.pace(), strict=True)) if self.policy.paced else {}),
                "level": self.workers.level.is_on,
                "sum": shared.words[at.ALL_STALENESS],
                "histogram": shared.words[at.HISTOGRAM : at.HISTOGRAM + at.BUCKETS].tolist(),
            },
            "progress": self.sharing.progress(),
            "counters": self.reports.counters,
            "metrics": msgspec.to_builtins(self.reports.summary()),
            "notes": self.reports.notes,
            "workers": [
                self.workers.describe(session) | {"metrics": self._worker_metrics.of(worker)}
                for worker, session in self.workers.sessions.items()
            ],
        }
