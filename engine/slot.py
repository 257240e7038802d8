"""A worker's slot in a model, and the one path by which every transport's push is applied."""

from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from hogwild.engine import layout as at
from hogwild.engine import lookups
from hogwild.engine.calls import faults, loader, push, reading
from hogwild.engine.calls.splits import ALONE, Split
from hogwild.engine.memory import Allocator, Mapping
from hogwild.engine.model import SharedModel
from hogwild.protocol import limits
from hogwild.protocol.entries import NO_CLIPPING, NO_TARGET, TENSOR, Clipping
from hogwild.protocol.errors import ExpiredError, LimitError, RejectedError
from hogwild.protocol.lookups import Lookup
from hogwild.protocol.rules import Options


def _refusal(model: SharedModel, entries: np.ndarray, fault: int) -> RejectedError:
    entry, reason = divmod(fault, 4)
    return faults.refusal(model.spec.tensors[entries[entry, TENSOR]].name, reason)


def pull(model: SharedModel, entries: np.ndarray, source: int, target: int, split: Split = ALONE) -> int:
    """Returns a version that the weights are at least as new as."""
    version = model.version
    if (fault := reading.pull(model.addresses, entries, source, target, split)) >= 0:
        raise _refusal(model, entries, fault)
    return version


class OpenPush(msgspec.Struct):
    """How far a push had got when a kill cut it short, after the repair."""

    positions: list[int]  # one for each lane
    claims: list[int]
    rate_factor: float
    counted: bool  # in the version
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
        self.worker: int = self.record[at.ID]
        self.journal: Mapping | None = None
        self.journal_path = model.folder / f"journal-{index}"
        self.push_copy: Mapping | None = None
        self.push_copy_path = model.folder / f"kept-{index}"
        self._own_claims = np.zeros(0, np.int64)
        self._own_claims_at = 0
        self._scattered, self._scattered_at = (
            np.empty(0, np.uint8),
            0,
        )  # the rows of its last push's lookups, unless kept
        self._groups: tuple[Options, ...] = ()
        self._scalars = push.scalars(model.spec.rule_record, ())
        self._kernel: Callable[..., tuple[int, int]] = lambda *_: (push.WRONG_UNIT, 0)  # until it is needed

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
    def pushes(self) -> int:
        return self.model.words[at.PUSHES + self.index] - self.record[at.PUSHES_BEFORE]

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
        """None too if no retry could finish it, as with a `direct` worker's."""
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
            self._groups, self._scalars = groups, push.scalars(self.model.spec.rule_record, groups)
        return self._scalars

    def refuse(self, entries: np.ndarray, fault: int) -> RejectedError:
        self.count_rejection()
        return _refusal(self.model, entries, fault)

    def scatter_into(
        self, entries: np.ndarray, source: int, gradients: Sequence[Lookup], start: int, room: int, split: Split
    ) -> int:
        """Gives the entries their lookups' rows, and returns the bytes that those take, which may be over `room`."""
        fault, end = lookups.scatter(self.model.addresses, entries, source, gradients, start, start + room, split)
        if fault >= 0:
            raise self.refuse(entries, fault)
        if end - start > limits.LOOKUP_BYTES:
            raise LimitError(f"a push may update {limits.LOOKUP_BYTES:,} bytes of tables, not {end - start:,}")
        return end - start

    def scatter(self, entries: np.ndarray, source: int, gradients: Sequence[Lookup], split: Split) -> np.ndarray:
        """As `scatter_into`, but for a copy of the entries, and in this process's own memory."""
        copies = entries.copy()
        while True:
            room = len(self._scattered)
            if (size := self.scatter_into(copies, source, gradients, self._scattered_at, room, split)) <= room:
                return copies
            self._scattered = np.empty(size + size // 4 + 64, np.uint8)
            self._scattered_at = self._scattered.ctypes.data

    def free_scattered_rows(self) -> None:
        self._scattered, self._scattered_at = np.empty(0, np.uint8), 0

    def push(
        self, seq: int, based_on: int, entries: np.ndarray, scalars: np.ndarray, source: int, target: int,
        split: Split = ALONE, streamed: bool = False, clipping: Clipping | None = None, own: bool = False,
        look_ahead: int = NO_TARGET,
    ) -> tuple[int, bool]:  # fmt: skip
        """Applies a push, finishes it, or only answers it again. Returns the version, and if it was dropped.

        The entries' state arrays must exist. A push is `own` if its worker applies it, or began to.
        A caller that gives `clipping` has checked the gradients. Look-ahead offsets are written relative to
        `look_ahead`, but only for the elements that this call updates.
        """
        model = self.model
        addresses = model.addresses
        if self.journal:
            journal = self.journal.address
            claims_at = journal + at.CLAIMS_AT
        else:
            if len(self._own_claims) < len(addresses):
                self._own_claims = np.zeros(len(addresses), np.int64)
                self._own_claims_at = self._own_claims.ctypes.data
            journal, claims_at = 0, self._own_claims_at
        while True:
            outcome, number = self._kernel(
                addresses, entries, scalars, model.rule_index, model.control.address, self.index, self.worker, seq,
                based_on, claims_at, journal, model.claim_lock_at, model.pacing_at, source, target, look_ahead, own,
                streamed, clipping is not None, clipping or NO_CLIPPING, split,
            )  # fmt: skip
            if outcome <= push.DROPPED:
                return number, outcome == push.DROPPED
            if outcome == push.REFUSED:
                raise self.refuse(entries, number)
            if outcome != push.WRONG_UNIT:
                raise ExpiredError("the server has left or holds this shared memory, or has given away this slot")
            self._kernel = loader.load(model.unit)["push"]
