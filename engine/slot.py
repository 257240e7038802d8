"""A worker's slot in a model, and the one path by which every transport's push is applied."""

import math
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from hogwild.engine import layout as at
from hogwild.engine import lookups
from hogwild.engine.calls import faults, loader, reading
from hogwild.engine.calls.push import DROPPED, REFUSED, WRONG_UNIT, PushArgs, SlotArgs, scalars
from hogwild.engine.calls.splits import ALONE, Split
from hogwild.engine.memory import Allocator, Mapping
from hogwild.engine.model import SharedModel
from hogwild.protocol import limits
from hogwild.protocol.entries import NO_CLIPPING, TENSOR, Clipping
from hogwild.protocol.errors import ExpiredError, LimitError, RejectedError
from hogwild.protocol.lookups import Lookup
from hogwild.protocol.rules import Options


def _refusal(model: SharedModel, entries: np.ndarray, fault: int) -> RejectedError:
    entry, reason = divmod(fault, 4)
    return faults.refusal(model.spec.tensors[entries[entry, TENSOR]].name, reason)


def pull(model: SharedModel, entries: np.ndarray, split: Split = ALONE, *, source: int, target: int) -> int:
    """Copies weights to `target`. Returns a version that they are at least as new as."""
    version = model.version
    if (fault := reading.pull(model.addresses, entries, split, source=source, target=target)) >= 0:
        raise _refusal(model, entries, fault)
    return version


class OpenPush(msgspec.Struct):
    """How far a push had got when a kill cut it short, once it has been repaired. Checkpoints store this."""

    positions: list[int]  # one for each lane
    claims: list[int]
    rate_factor: float
    counted: bool  # whether the version includes it
    pace: list[float]

    def __post_init__(self) -> None:
        if not 0 < len(self.positions) <= at.MAX_LANES or len(self.pace) not in (0, at.PACE_WORDS):
            raise ValueError("an open push has too many lanes, or the wrong pace")


class WorkerSlot:
    def __init__(self, model: SharedModel, index: int) -> None:
        self.model = model
        self.index = index
        start = at.RECORDS + index * at.RECORD_WORDS
        self.record = model.words[start : start + at.RECORD_WORDS]
        self.figures = model.words[at.WORKER_FIGURES + index * at.FIGURE_WORDS :][: at.FIGURE_WORDS]
        self.worker: int = self.record[at.ID]
        self.journal: Mapping | None = None
        self.journal_path = model.folder / f"journal-{index}"
        self.push_copy: Mapping | None = None
        self.push_copy_path = model.folder / f"push-{index}"
        self._args_key: tuple[int, int, int] | None = None
        self._scattered, self._scattered_at = np.empty(0, np.uint8), 0  # scratch space for `scatter`
        self.last_reads: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # by keyed table: some ids, and their slots
        self._groups: tuple[Options, ...] = ()
        self._scalars = scalars(model.spec.rule_record, ())
        self._kernel: Callable[..., tuple[int, int]] = lambda *_, **__: (WRONG_UNIT, 0)  # loaded at the first push

    @property
    def seq(self) -> int:
        return self.record[at.STATE] >> 2

    @property
    def phase(self) -> int:
        return self.record[at.STATE] & 3

    @property
    def is_journaled(self) -> bool:
        return self.record[at.TRANSPORT] == at.JOURNALED

    @property
    def is_mapped(self) -> bool:
        """Whether its worker applies its own pushes."""
        return self.record[at.TRANSPORT] in (at.DIRECT, at.JOURNALED)

    @property
    def pushes(self) -> int:
        return self.model.words[at.PUSHES + self.index] - self.record[at.PUSHES_BEFORE]

    @property
    def gradient_norm(self) -> float | None:
        """An estimate for its recent pushes, or None if it has made none."""
        squares = float(np.asarray(self.figures).view(np.float64)[at.MEAN_SQUARES])
        return math.sqrt(max(squares, 0.0)) if self.figures[at.MEASURED] else None

    def record_outcome(self, seq: int, phase: int = at.PHASE_DONE) -> None:
        """Records the outcome of a request other than a push."""
        self.abandon()
        self.record[at.STATE] = 4 * seq + phase

    def abandon(self) -> bool:
        """Gives up on an open push, which stays partly applied. Returns whether there was one."""
        if self.phase != at.PHASE_OPEN:
            return False
        self.record[at.STATE] = 4 * self.seq + at.PHASE_DONE
        self.model.add(at.ALL_PARTIAL)
        return True

    def count_rejection(self) -> None:
        self.record[at.REJECTED] += 1
        self.model.add(at.ALL_REJECTED)

    def open_journal(self, allocator: Allocator) -> None:
        size = at.CLAIMS_AT + 8 * len(self.model.addresses)
        if self.journal is None or len(self.journal.bytes) < size:
            self.journal = allocator.allocate(self.journal_path, size, "a worker's journal")

    def open_push(self) -> OpenPush | None:
        """None if no push is open, or if it has no journal, so that no retry could finish it."""
        if self.phase != at.PHASE_OPEN or not self.journal_path.exists():
            return None
        journal = np.fromfile(self.journal_path, np.int64)
        return OpenPush(
            positions=journal[at.POSITION :: at.LANE_BYTES // 8][: self.record[at.LANES]].tolist(),
            claims=journal[at.CLAIMS_AT // 8 :].tolist(),
            rate_factor=float(np.asarray(self.record).view(np.float64)[at.RATE_FACTOR]),
            counted=self.model.words[at.PUSHES + self.index] == self.record[at.PUSHES_AFTER],
            pace=self.model.pace_of(self.index).tolist(),
        )

    def reopen(self, saved: OpenPush, allocator: Allocator) -> None:
        self.open_journal(allocator)
        assert self.journal
        journal = self.journal.bytes.view(np.int64)
        journal[at.POSITION :: at.LANE_BYTES // 8][: len(saved.positions)] = saved.positions
        journal[at.CLAIMS_AT // 8 :][: len(saved.claims)] = saved.claims
        self.record[at.LANES] = len(saved.positions)
        np.asarray(self.record).view(np.float64)[at.RATE_FACTOR] = saved.rate_factor
        self.record[at.PUSHES_AFTER] = self.model.words[at.PUSHES + self.index] + (not saved.counted)
        if len(pace := self.model.pace_of(self.index)) == len(saved.pace):
            pace[:] = saved.pace

    def scalars(self, groups: tuple[Options, ...]) -> np.ndarray:
        if groups is not self._groups and groups != self._groups:
            self._groups, self._scalars = groups, scalars(self.model.spec.rule_record, groups)
        return self._scalars

    def refuse(self, entries: np.ndarray, fault: int) -> RejectedError:
        self.count_rejection()
        return _refusal(self.model, entries, fault)

    def scatter_into(self, push: PushArgs, gradients: Sequence[Lookup], split: Split, *, start: int, room: int) -> int:
        """Writes the gradients' rows from the address `start`, and points the push's entries at them.

        Returns the bytes that they need. If that is more than `room`, it must be called again with enough.
        """
        fault, end = lookups.scatter(
            self.model.addresses, push, gradients, split, start=start, end=start + room, last_reads=self.last_reads
        )
        if fault >= 0:
            raise self.refuse(push.entries, fault)
        if end - start > limits.LOOKUP_BYTES:
            raise LimitError(f"a push may update {limits.LOOKUP_BYTES:,} bytes of tables, not {end - start:,}")
        return end - start

    def scatter(self, push: PushArgs, gradients: Sequence[Lookup], split: Split) -> PushArgs:
        """As `scatter_into`, but in this process's own memory. Returns a push with new entries."""
        push = push._replace(entries=push.entries.copy())
        while True:
            room = len(self._scattered)
            if (size := self.scatter_into(push, gradients, split, start=self._scattered_at, room=room)) <= room:
                return push
            self._scattered = np.empty(size + size // 4 + 64, np.uint8)
            self._scattered_at = self._scattered.ctypes.data

    def free_scattered_rows(self) -> None:
        self._scattered, self._scattered_at = np.empty(0, np.uint8), 0

    def args(self, tensors: int) -> SlotArgs:
        """This slot as kernels take it, for a model of so many tensors. It is made again only when it has changed."""
        model, journal_at = self.model, self.journal.address if self.journal else 0
        if (key := (journal_at, model.pacing_at, tensors)) != self._args_key:
            self._private_claims = np.zeros(0 if journal_at else tensors, np.int64)
            self._args = SlotArgs(
                number=self.index,
                worker=self.worker,
                rule=model.rule_index,
                control_at=model.control.address,
                journal_at=journal_at,
                claims_at=journal_at + at.CLAIMS_AT if journal_at else self._private_claims.ctypes.data,
                claim_lock_at=model.claim_lock_at,
                pacing_at=key[1],
            )
            self._args_key = key
        return self._args

    def push(self, push: PushArgs, clipping: Clipping = NO_CLIPPING, *, seq: int, based_on: int) -> tuple[int, bool]:
        """Applies a push, finishes it, or only repeats its reply. Returns the version, and whether it was dropped.

        The entries' state arrays must exist.
        """
        addresses = self.model.addresses
        while True:
            slot = self.args(len(addresses))
            outcome, number = self._kernel(addresses, slot, push, clipping, seq=seq, based_on=based_on)
            if outcome <= DROPPED:
                return number, outcome == DROPPED
            if outcome == REFUSED:
                raise self.refuse(push.entries, number)
            if outcome != WRONG_UNIT:
                raise ExpiredError("the server has left or holds this shared memory, or has given away this slot")
            self._kernel = loader.load(self.model.unit)["push"]
