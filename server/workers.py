"""Who works on a model.

A worker's *seat* is its record in shared memory. It outlives crashes and silence, so that a retry is
recognised, and is given away only when the table is full. Its *session* holds what is costly, such as
buffers, and ends with its connection or lease; its next request starts a new one.
"""

import collections
import secrets
from collections.abc import Callable
from typing import Any

from hogwild.engine import layout as at
from hogwild.engine.memory import Mapping
from hogwild.engine.model import SharedModel
from hogwild.engine.slot import Seat
from hogwild.protocol import limits
from hogwild.protocol.errors import ExpiredError, HogwildError, LimitError
from hogwild.server.net.endpoint import Peer, Request


class Session:
    def __init__(self, seat: Seat, now: float) -> None:
        self.seat = seat
        self.peer: Peer | None = None
        self.heard_at = self.pushed_at = now
        self.seq = seat.seq
        self.buffer: Mapping | None = None
        self.buffer_id = 0
        self.refusal: tuple[int, HogwildError] | None = None  # a repeat must get the same answer
        self.busy = False  # a thread is working on its request
        self.queued: Request | None = None
        self.held: tuple[Request, Callable[[], None]] | None = None  # a reply that waits for slower workers
        self.samples = collections.deque([(now, seat.pushes)], maxlen=7)

    @property
    def clock(self) -> int:
        return self.seat.pushes + self.seat.record[at.CLOCK_BASE]

    @property
    def rate(self) -> float:
        (start, before), (end, after) = self.samples[0], self.samples[-1]
        return (after - before) / (end - start) if end > start else 0.0

    def drop_buffer(self) -> None:
        if self.buffer:
            self.buffer.path.unlink(missing_ok=True)
        self.buffer, self.buffer_id = None, 0


class Roster:
    def __init__(self, model: SharedModel, lease: float, patience: float) -> None:
        self._model, self._lease, self._patience = model, lease, patience
        self.now = 0.0  # counts ticks, so that a paused server does not wake to find every lease over
        seats = (Seat(model, slot) for slot in range(model.words[at.SLOTS_USED]))
        self.seats = {seat.worker: seat for seat in seats if seat.worker}  # the longest gone come first
        self.sessions = {id_: Session(seat, 0.0) for id_, seat in self.seats.items() if seat.record[at.PRESENT]}

    def join(self, token: int, label: str) -> Session:
        for seat in self.seats.values():
            if seat.record[at.TOKEN] == token:
                return self.session(seat.worker)
        number = self._model.words[at.JOINS]
        self._model.words[at.JOINS] = number + 1
        return self.session(self.seat(secrets.randbits(52) + 1, number, label, token).worker)

    def seat(self, worker: int, number: int, label: str, token: int = 0, state: int = 0) -> Seat:
        slot = self._free_slot()
        seat = Seat(self._model, slot)
        for word in range(at.RECORD_WORDS):
            seat.record[word] = 0
        seat.record[at.PUSHES_BEFORE] = self._model.words[at.PUSHES + slot]
        seat.record[at.NUMBER], seat.record[at.TOKEN], seat.record[at.STATE] = number, token, state
        self._label_bytes(slot)[:] = label.encode()[: 8 * at.LABEL_WORDS].ljust(8 * at.LABEL_WORDS, b"\0")
        seat.record[at.ID] = seat.worker = worker
        self.seats[worker] = seat
        return seat

    def _free_slot(self) -> int:
        words = self._model.words
        if len(self.seats) == limits.WORKERS:
            gone = next((seat for seat in self.seats.values() if seat.worker not in self.sessions), None)
            if gone is None:
                raise LimitError(f"model {self._model.name!r} already has its limit of {limits.WORKERS} workers")
            self.leave(gone)
        if len(self.seats) == words[at.SLOTS_USED]:
            words[at.SLOTS_USED] += 1
        return next(slot for slot in range(limits.WORKERS) if not words[at.RECORDS + slot * at.RECORD_WORDS + at.ID])

    def _label_bytes(self, slot: int) -> memoryview:
        return self._model.words[at.LABELS + slot * at.LABEL_WORDS :][: at.LABEL_WORDS].cast("B")

    def label(self, seat: Seat) -> str:
        return bytes(self._label_bytes(seat.slot)).rstrip(b"\0").decode(errors="ignore")

    def session(self, worker: int) -> Session:
        if (session := self.sessions.get(worker)) is None:
            if worker not in self.seats:
                raise ExpiredError(f"worker {worker} has not joined, or its id has expired; nothing was applied")
            session = Session(self.seats[worker], self.now)
            self._level(session)
            session.seat.record[at.PRESENT] = 1
            self.sessions[worker] = session
        session.heard_at = self.now
        return session

    def end_session(self, seat: Seat) -> None:
        if session := self.sessions.pop(seat.worker, None):
            session.drop_buffer()
            if session.held:
                session.held[0].forget()
        seat.record[at.PRESENT] = 0
        seat.journal = None
        if seat.phase != at.PHASE_OPEN:
            seat.journal_path.unlink(missing_ok=True)
        self.seats[seat.worker] = self.seats.pop(seat.worker)

    def leave(self, seat: Seat) -> None:
        seat.abandon()
        self.end_session(seat)
        seat.record[at.ID] = 0
        del self.seats[seat.worker]

    def tick(self, seconds: float, connected: Callable[[Peer], bool]) -> list[Seat]:
        """Ends the sessions of workers that are dead or silent, and returns their seats."""
        previous, self.now = self.now, self.now + seconds
        lost = []
        for session in self.sessions.values():
            pushes = session.seat.pushes
            if session.busy or session.held or pushes != session.samples[-1][1]:
                session.heard_at = session.pushed_at = previous
            session.samples.append((self.now, pushes))
            if session.busy:  # a thread is using its journal and buffer
                continue
            silent = session.heard_at < previous or session.held
            if self.now - session.heard_at > self._lease or (silent and session.peer and not connected(session.peer)):
                lost.append(session.seat)
        for seat in lost:
            self.end_session(seat)
        return lost

    def pushing(self) -> bool:
        in_a_thread = any(session.busy for session in self.sessions.values())
        return in_a_thread or any(seat.phase == at.PHASE_OPEN for seat in self.seats.values())

    def partial_pushes(self) -> int:
        """Pushes that were begun, and whose workers are not here to finish them."""
        orphans = (seat for seat in self.seats.values() if seat.worker not in self.sessions)
        return self._model.words[at.ALL_PARTIAL] + sum(seat.phase == at.PHASE_OPEN for seat in orphans)

    # Bounded lead (stale synchronous parallel).

    def _keeping_pace(self, session: Session) -> bool:
        return session.held is not None or self.now - session.pushed_at <= self._patience

    def _slowest(self) -> int | None:
        return min((session.clock for session in self.sessions.values() if self._keeping_pace(session)), default=None)

    def _level(self, session: Session) -> None:
        """A joiner, or a worker back from a long silence, must not make the rest wait while it catches up."""
        if (slowest := self._slowest()) is not None:
            session.seat.record[at.CLOCK_BASE] += max(slowest - session.clock, 0)

    def note_push(self, session: Session) -> None:
        if not self._keeping_pace(session):
            self._level(session)
        session.pushed_at = self.now

    def release(self, lead: int | None) -> None:
        """Answers the held workers that are within `lead` pushes of the slowest; with None, all."""
        slowest = self._slowest() or 0
        for session in list(self.sessions.values()):
            if session.held and (lead is None or session.clock - slowest <= lead):
                (_, answer), session.held = session.held, None
                session.pushed_at = session.heard_at = self.now
                answer()

    def describe(self, session: Session) -> dict[str, Any]:
        seat, record = session.seat, session.seat.record
        attempts = max(seat.pushes + record[at.DROPPED], 1)
        return {
            "id": seat.worker,
            "number": record[at.NUMBER],
            "label": self.label(seat),
            "transport": at.TRANSPORTS[record[at.TRANSPORT]],
            "pushes": seat.pushes,
            "rate": session.rate,
            "staleness": {
                "last": record[at.STALENESS],
                "mean": record[at.STALENESS_SUM] / attempts,
                "max": record[at.STALENESS_MAX],
            },
            "rejected": record[at.REJECTED],
            "dropped": record[at.DROPPED],
            "waiting": session.held is not None,
            "last_contact": self.now - session.heard_at,
        }
