"""Who works on a model.

A worker's *slot* is its record in shared memory. It survives crashes and silence, so that a retry is recognised.
It is given to another worker only when all slots are taken.

Its *session* holds what is costly, such as its buffer. That ends with its connection or its lease, and its next
request starts a new one.
"""

import collections
import secrets
from collections.abc import Callable
from typing import Any

from hogwild.engine import layout as at
from hogwild.engine.memory import Mapping
from hogwild.engine.model import SharedModel
from hogwild.engine.slot import WorkerSlot
from hogwild.protocol import limits
from hogwild.protocol.errors import BusyError, ExpiredError, HogwildError, LimitError
from hogwild.protocol.limits import PART_BYTES
from hogwild.protocol.messages import Done, Level
from hogwild.server.background import free_in_thread
from hogwild.server.level import LevelKeeper
from hogwild.server.net.endpoint import Peer, Request

_RETURN_SECONDS = 5.0


class Session:
    def __init__(self, slot: WorkerSlot, now: float) -> None:
        self.slot = slot
        self.peer: Peer | None = None
        self.heard_at = self.pushed_at = now
        self.seq = slot.seq
        self.buffer: Mapping | None = None
        self.buffer_id = 0
        self.view = 0  # under int8, the id of the view in its buffer
        self.viewed: tuple[int, ...] | None = None  # the tensors that the view has room for
        self.refusal: tuple[int, HogwildError] | None = None  # a repeat must get the same answer
        self.busy = False  # a thread is working on its request
        self.writing = False  # that thread may be changing the weights
        self.queued: Request | None = None  # a request that came meanwhile
        self.held: tuple[Request, Callable[[], None]] | None = None  # a reply that waits for slower workers
        self.samples = collections.deque([(now, slot.pushes)], maxlen=7)

    @property
    def clock(self) -> int:
        return self.slot.pushes + self.slot.record[at.CLOCK_BASE]

    @property
    def rate(self) -> float:
        (start, before), (end, after) = self.samples[0], self.samples[-1]
        return (after - before) / (end - start) if end > start else 0.0

    def take_buffer(self) -> list[Mapping]:
        """Removes its buffer's file. Returns any mapping in a list, so that the caller chooses where it is freed."""
        taken, self.buffer, self.buffer_id = [self.buffer] if self.buffer else [], None, 0
        self.view, self.viewed = 0, None
        for buffer in taken:
            buffer.path.unlink(missing_ok=True)
        return taken


class Workers:
    def __init__(self, model: SharedModel, lease: float, patience: float) -> None:
        self._model, self._lease, self._patience = model, lease, patience
        self.now = 0.0  # advances by ticks, so that leases do not expire while the server is paused
        slots = (WorkerSlot(model, index) for index in range(model.words[at.SLOTS_USED]))
        self.slots = {slot.worker: slot for slot in slots if slot.worker}  # ordered by when their sessions ended
        self._idle: dict[int, Peer] = {}  # by worker: the connection that was still open when its lease ended
        present = {id_: slot.record[at.PRESENT] for id_, slot in self.slots.items()}
        self.sessions = {id_: Session(self.slots[id_], 0.0) for id_ in present if present[id_] == at.IN_SESSION}
        model.words[at.WORKERS_PRESENT] = len(self.sessions)
        self.level = LevelKeeper(model, patience)
        for session in self.sessions.values():
            self.level.add(session.slot)
        self._inherited = set(self.slots)  # from an earlier server

    def await_return(self, workers: set[int]) -> None:
        """For those that were connected when the last server stopped."""
        self._inherited = set(self.slots)
        for worker in workers:
            self.slots[worker].record[at.PRESENT] = at.MAY_RETURN

    def _awaited(self) -> list[WorkerSlot]:
        """Those of an earlier server that it has not heard from. Silence says nothing, since they may be evaluating.

        Once a new worker has pushed, they are taken to have been replaced.
        """
        unheard = (self.slots[id_] for id_ in self._inherited & self.slots.keys() if id_ not in self._idle)
        awaited = [slot for slot in unheard if slot.record[at.PRESENT] == at.MAY_RETURN]
        if not (awaited and any(self.slots[id_].pushes for id_ in self.slots.keys() - self._inherited)):
            return awaited
        for slot in awaited:
            slot.record[at.PRESENT] = at.ABSENT
        return []

    def join(self, token: int, label: str) -> Session:
        for slot in self.slots.values():
            if slot.record[at.TOKEN] == token:
                return self.session(slot.worker)
        number = self._model.words[at.JOINS]
        self._model.words[at.JOINS] = number + 1
        return self.session(self.slot(secrets.randbits(52) + 1, number, label, token).worker)

    def slot(self, worker: int, number: int, label: str, token: int = 0, state: int = 0) -> WorkerSlot:
        index = self._free_slot()
        slot = WorkerSlot(self._model, index)
        for word in range(at.RECORD_WORDS):
            slot.record[word] = 0
        for word in range(at.FIGURE_WORDS):
            slot.figures[word] = 0
        slot.record[at.PUSHES_BEFORE] = self._model.words[at.PUSHES + index]
        slot.record[at.NUMBER], slot.record[at.TOKEN], slot.record[at.STATE] = number, token, state
        self._label_bytes(index)[:] = label.encode()[: 8 * at.LABEL_WORDS].ljust(8 * at.LABEL_WORDS, b"\0")
        slot.record[at.ID] = slot.worker = worker
        self.slots[worker] = slot
        return slot

    def _free_slot(self) -> int:
        words = self._model.words
        if len(self.slots) == limits.WORKERS:
            away = (slot for slot in self.slots.values() if slot.worker not in self.sessions)
            gone = next((slot for slot in away if not (slot.is_journaled and slot.phase == at.PHASE_OPEN)), None)
            if gone is None:
                raise LimitError(f"model {self._model.name!r} already has its limit of {limits.WORKERS} workers")
            self.leave(gone)
        if len(self.slots) == words[at.SLOTS_USED]:
            words[at.SLOTS_USED] += 1
        return next(index for index in range(limits.WORKERS) if not words[at.RECORDS + index * at.RECORD_WORDS + at.ID])

    def _label_bytes(self, index: int) -> memoryview:
        return self._model.words[at.LABELS + index * at.LABEL_WORDS :][: at.LABEL_WORDS].cast("B")

    def label(self, slot: WorkerSlot) -> str:
        return bytes(self._label_bytes(slot.index)).rstrip(b"\0").decode(errors="ignore")

    def session(self, worker: int) -> Session:
        if (session := self.sessions.get(worker)) is None:
            if worker not in self.slots:
                raise ExpiredError(f"worker {worker} has not joined, or its id has expired; nothing was applied")
            session = Session(self.slots[worker], self.now)
            self._align_clock(session)
            session.slot.record[at.PRESENT] = at.IN_SESSION
            self.sessions[worker] = session
            self.level.add(session.slot)
            self._model.words[at.WORKERS_PRESENT] = len(self.sessions)
            self._idle.pop(worker, None)
        session.heard_at = self.now
        return session

    def end_session(self, slot: WorkerSlot, present: int = at.ABSENT) -> None:
        if session := self.sessions.pop(slot.worker, None):
            self.level.remove(slot)
            if (taken := session.take_buffer()) and len(taken[0].bytes) > PART_BYTES:
                free_in_thread(taken)
            if session.held:
                session.held[0].forget()
        slot.record[at.PRESENT], self._model.words[at.WORKERS_PRESENT] = present, len(self.sessions)
        slot.free_scattered_rows()
        if not slot.is_journaled:  # a `journaled` worker may go on pushing with no session
            slot.journal = None
            if slot.phase != at.PHASE_OPEN:
                self.free_files(slot)
        self.slots[slot.worker] = self.slots.pop(slot.worker)

    @staticmethod
    def free_files(slot: WorkerSlot) -> None:
        if slot.is_journaled:
            slot.record[at.TRANSPORT] = 0
        slot.journal_path.unlink(missing_ok=True)
        slot.push_copy_path.unlink(missing_ok=True)
        large = [slot.push_copy] if slot.push_copy and len(slot.push_copy.bytes) > PART_BYTES else []
        slot.journal = slot.push_copy = None
        if large:
            free_in_thread(large)

    def leave(self, slot: WorkerSlot) -> None:
        self._awaited()  # while this one's pushes still count
        slot.abandon()
        self.end_session(slot)
        self.free_files(slot)
        slot.record[at.ID] = 0
        del self.slots[slot.worker]
        self._idle.pop(slot.worker, None)

    def tick(self, seconds: float, connected: Callable[[Peer], bool]) -> list[WorkerSlot]:
        """Ends the sessions of workers that are dead or silent, and returns their slots."""
        previous, self.now = self.now, self.now + seconds
        for worker in [worker for worker, peer in self._idle.items() if not connected(peer)]:
            del self._idle[worker]
            self.slots[worker].record[at.PRESENT] = at.ABSENT
        lost = []
        for session in self.sessions.values():
            pushes = session.slot.pushes
            if session.busy or session.held or pushes != session.samples[-1][1]:
                session.heard_at = session.pushed_at = previous
            session.samples.append((self.now, pushes))
            if session.busy:  # a thread is using its journal and buffer
                continue
            silent = session.heard_at < previous or session.held
            if self.now - session.heard_at > self._lease or (silent and session.peer and not connected(session.peer)):
                lost.append(session.slot)
                if session.peer and connected(session.peer):
                    self._idle[session.slot.worker] = session.peer
        for slot in lost:
            may_return = slot.worker in self._idle or self.sessions[slot.worker].peer is None
            self.end_session(slot, at.MAY_RETURN if may_return else at.ABSENT)
        self.level.tick(seconds, self._held())
        return lost

    def attached(self, connected: Callable[[Peer], bool]) -> list[str]:
        """Returns the labels of the workers that are connected, however long they have been silent."""
        if self.now < _RETURN_SECONDS and any(session.peer is None for session in self.sessions.values()):
            raise BusyError("the server has just restarted, and its workers may be about to return")
        peers = self._idle | {id_: session.peer for id_, session in self.sessions.items() if session.peer}
        alive = [id_ for id_, peer in peers.items() if connected(peer)]
        if not alive and any(session.busy for session in self.sessions.values()):
            raise BusyError("a dead worker's last request is still under way")
        return [self.label(self.slots[id_]) for id_ in alive]

    def are_connected(self, connected: Callable[[Peer], bool], besides: Session | None = None) -> bool:
        """For a lease after a kill, that includes those that have not reconnected."""
        peers = [*self._idle.values(), *(other.peer for other in self.sessions.values() if other is not besides)]
        return any(peer is None or connected(peer) for peer in peers)

    @property
    def has_connections(self) -> bool:
        """As of the last tick."""
        return bool(self.sessions or self._idle)

    def has_others(self, session: Session, connected: Callable[[Peer], bool]) -> bool:
        """Whether any other worker may still train."""
        return self.are_connected(connected, session) or bool(self._awaited())

    def pushing(self) -> bool:
        in_a_thread = any(session.writing for session in self.sessions.values())
        return in_a_thread or any(slot.phase == at.PHASE_OPEN for slot in self.slots.values())

    def partial_pushes(self) -> int:
        """Counts the pushes that were begun, and whose workers are not here to finish them."""
        slots = list(self.slots.values())  # other threads call this too
        orphans = (slot for slot in slots if slot.worker not in self.sessions and not slot.is_journaled)
        return self._model.words[at.ALL_PARTIAL] + sum(slot.phase == at.PHASE_OPEN for slot in orphans)

    # Holding the replies of workers that are too far ahead, for a policy that has a `lead`, or to keep them level.

    def _is_active(self, session: Session) -> bool:
        return session.held is not None or self.now - session.pushed_at <= self._patience

    def _slowest(self) -> int | None:
        return min((session.clock for session in self.sessions.values() if self._is_active(session)), default=None)

    def _align_clock(self, session: Session) -> None:
        """Moves a new or returning worker's clock up to the slowest, so that the others need not wait for it."""
        if (slowest := self._slowest()) is not None:
            session.slot.record[at.CLOCK_BASE] += max(slowest - session.clock, 0)

    def note_push(self, session: Session) -> None:
        if not self._is_active(session):
            self._align_clock(session)
        session.pushed_at = self.now

    def _held(self) -> dict[int, Session]:
        return {worker: session for worker, session in self.sessions.items() if session.held}

    def hold_until_level(self, request: Request, message: Level, session: Session, done: Callable[[], Done]) -> None:
        self.level.note(message)
        session.held = request, lambda: request.guard(lambda: request.reply(done()))

    def release(self, lead: int | None) -> None:
        """Answers the held workers that are within `lead` pushes of the slowest, or with None those that are level."""
        if not (held := self._held()):
            return
        if lead is None:
            going = self.level.let_go(held)
        else:
            slowest = self._slowest() or 0
            going = [worker for worker, session in held.items() if session.clock - slowest <= lead]
        for session in map(held.__getitem__, going):
            if session.held:
                (_, answer), session.held = session.held, None
                session.pushed_at = session.heard_at = self.now
                answer()

    def describe(self, session: Session) -> dict[str, Any]:
        slot, record = session.slot, session.slot.record
        attempts = max(slot.pushes + record[at.DROPPED], 1)
        return {
            "id": slot.worker,
            "number": record[at.NUMBER],
            "label": self.label(slot),
            "transport": at.TRANSPORTS[record[at.TRANSPORT]],
            "pushes": slot.pushes,
            "rate": session.rate,
            "staleness": {
                "last": record[at.STALENESS],
                "mean": record[at.STALENESS_SUM] / attempts,
                "max": record[at.STALENESS_MAX],
            },
            "gradient_norm": slot.gradient_norm,
            "rejected": record[at.REJECTED],
            "dropped": record[at.DROPPED],
            "waiting": session.held is not None,
            "heard": session.peer is not None,  # false for one that has not come back since the server was killed
            "last_contact": self.now - session.heard_at,
        }
