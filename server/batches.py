"""Who holds which of a job's batches. `engine/batches.py` has the part that needs no request.

A batch is done once the counter has passed it, unless it is in a hand or has been given back. All that is not in
shared words is in the file `holders`, which is replaced whole. So a kill never leaves a batch in two places, or none.
"""

import secrets
from collections.abc import Iterable

import msgspec

from hogwild.engine import layout as at
from hogwild.engine.batches import Counter, Hand
from hogwild.engine.memory import Allocator, replace_file
from hogwild.engine.model import SharedModel
from hogwild.engine.slot import WorkerSlot
from hogwild.protocol import limits
from hogwild.protocol.batches import Commit, Epoch, Number, Opaque, Wanted
from hogwild.protocol.errors import LimitError, ProtocolError
from hogwild.protocol.messages import Loops, Loss, Rank
from hogwild.protocol.model import Count

_KEPT_EPOCHS, _MOST_CADENCES, _MOST_RECORDS = 3, 4096, 256


class Cadence(msgspec.Struct, array_like=True):
    """How the script stepped its schedulers, from one epoch until the next entry's."""

    epoch: Count
    value: Opaque
    cut_at: Count | None = None  # how many batches were done, if every worker broke out of the loop


class Reached(msgspec.Struct, array_like=True):
    """With no more pushes than `version`, the job had done the batches before `next`, other than the `due` ones."""

    version: Count
    next: Number
    due: list[Number]


class Position(msgspec.Struct):
    """How far a job has got. Checkpoints store this."""

    epochs: list[Epoch] = msgspec.field(default_factory=list)  # the last few
    next: Number = 0
    returned: list[Number] = msgspec.field(default_factory=list)  # in rising order
    cadences: list[Cadence] = msgspec.field(default_factory=list)
    made_by_weights: dict[Count, Count] = msgspec.field(default_factory=dict)  # as in `Loops`, oldest first
    phases: list[Count] = msgspec.field(default_factory=list)
    # For the loss of a later shard. See `lost_batches`.
    history: list[Reached] = msgspec.field(default_factory=list)  # oldest first
    losses: list[Loss] = msgspec.field(default_factory=list)  # a later shard's own; those that the first has handled
    shards_behind: list[Count] = msgspec.field(default_factory=list)  # they lack batches that cannot be repeated


class Holder(msgspec.Struct):
    generation: int = 0
    held: list[int] = msgspec.field(default_factory=list)
    parked: set[int] = msgspec.field(default_factory=set)  # their push is yet to come, but no epoch's end waits for it
    revoked: set[int] = msgspec.field(default_factory=set)
    per_step: int = 0
    epoch: int = 0
    is_inside: bool = False  # its loop over that epoch


class Awaited(msgspec.Struct):
    rank: Rank
    worker: int = 0  # its latest, which may have gone
    epoch: int = 0  # the furthest that it has come to


class _File(msgspec.Struct):
    position: Position = msgspec.field(default_factory=Position)
    holders: dict[int, Holder] = msgspec.field(default_factory=dict)
    awaited: dict[int, Awaited] = msgspec.field(default_factory=dict)  # by rank


class Batches:
    def __init__(self, allocator: Allocator, model: SharedModel, slots: dict[int, WorkerSlot]) -> None:
        self._allocator, self._slots, self._path = allocator, slots, model.folder / "holders"
        self._file = msgspec.msgpack.decode(self._path.read_bytes(), type=_File) if self._path.exists() else _File()
        self.position, self.holders, self.awaited = self._file.position, self._file.holders, self._file.awaited
        self._counter: Counter | None = None
        self._has_more_than_pushes = len(model.spec.shards) > 1
        self.hands: dict[int, Hand] = {}
        self.has_lost_some = False  # with a machine. Those of the epoch before then go first too

    def recover(self) -> None:
        """After a kill of the server."""
        for worker in self.holders.keys() - self._slots.keys():
            del self.holders[worker]
        self.hands = {worker: Hand(self._slots[worker], self.counter, self._allocator) for worker in self.holders}
        if self._path.exists():
            self.save()

    @property
    def counter(self) -> Counter:
        self._counter = self._counter or Counter(self._path.parent, self._allocator)
        return self._counter

    @property
    def current(self) -> Epoch | None:
        return self.position.epochs[-1] if self.position.epochs else None

    def epoch(self, number: int) -> Epoch | None:
        return next((each for each in self.position.epochs if each.number == number), None)

    def _is_in_a_kept_epoch(self, batch: int) -> bool:
        return any(epoch.has(batch) for epoch in self.position.epochs)

    def replace(self, epoch: Epoch, **changes: object) -> Epoch:
        epochs = self.position.epochs
        epochs[epochs.index(epoch)] = changed = msgspec.structs.replace(epoch, **changes)
        return changed

    def save(self) -> None:
        """Writes the file, and then the shared words that follow from it."""
        counter, current, returned = self.counter, self.current, self.position.returned
        replace_file(self._path, msgspec.msgpack.encode(self._file))
        counter.skip_to(max(self.position.next, current.first if current else 0))
        counter.note_returned(any(self.has_lost_some or (current and current.has(each)) for each in returned))
        for worker, holder in self.holders.items():
            if self.hands[worker].generation != holder.generation:
                self.hands[worker].restart(holder.generation, len(holder.held))

    def in_hand(self, worker: int, counts_open_push: bool = False) -> list[int]:
        """Those that the worker has not committed."""
        holder, hand = self.holders[worker], self.hands[worker]
        if hand.generation != holder.generation:
            return holder.held
        start = hand.intended if counts_open_push and hand.slot.phase == at.PHASE_OPEN else hand.committed()
        return [batch for batch in hand.from_position(start, holder.held) if batch not in holder.revoked]

    def is_waited_for(self, worker: int) -> bool:
        """A push may reach other shards later, or be followed by an edit. Then it is in once its worker asks again."""
        holder, hand = self.holders[worker], self.hands[worker]
        if (
            self._has_more_than_pushes
            and holder.is_inside
            and hand.generation == holder.generation
            and hand.committed()
        ):
            return True
        return not holder.parked.issuperset(self.in_hand(worker))

    def note_edit(self, worker: int) -> None:
        """For one that follows a step, as a clip does."""
        self._has_more_than_pushes |= worker in self.holders and self.holders[worker].is_inside

    def in_hands(self) -> list[int]:
        return [batch for worker in self.holders for batch in self.in_hand(worker)]

    def _unfinished(self) -> list[int]:
        """Of those that the counter has passed."""
        return [*self.position.returned, *self.in_hands()]

    def done(self, epoch: Epoch) -> int:
        taken = min(self.counter.read()[0], epoch.end)
        return taken - epoch.first - sum(epoch.first <= batch < taken for batch in self._unfinished())

    def are_in(self, epoch: Epoch, end: int) -> bool:
        """Whether all of its batches before that number are done."""
        if self.counter.read()[0] < end:  # first, so that none can be taken after the hands have been read
            return False
        return not any(epoch.first <= batch < end for batch in self._unfinished())

    def checked(self, worker: int, commit: Commit) -> Commit:
        """Keeps a push from committing batches that its worker lacks, or from taking any beyond the epoch."""
        hand, end = self.hands.get(worker), self.current.end if self.current else 0
        is_current = hand and hand.generation == commit.generation and not hand.is_revoked
        if hand and is_current and not 0 <= commit.count - hand.committed() <= len(self.in_hand(worker)):
            raise ProtocolError(f"field 'commit': this worker does not hold the batches up to {commit.count}")
        if commit.wanted.end <= end:
            return commit
        return msgspec.structs.replace(commit, wanted=msgspec.structs.replace(commit.wanted, end=end))

    # Changes. Each must be followed by `save`.

    def _give_back(self, batches: list[int]) -> None:
        self.position.returned = sorted({*self.position.returned, *filter(self._is_in_a_kept_epoch, batches)})

    def repeat(self, batches: Iterable[int]) -> None:
        """Makes them due, unless they are already."""
        self._give_back(list(set(batches).difference(self.in_hands())))

    def keep(self, worker: int, holding: tuple[int, ...], finished: tuple[int, ...]) -> bool:
        """Leaves the worker with just these, in a new generation. False, and none, if another has had any of them."""
        if worker not in self.holders:
            self.hands[worker], self.holders[worker] = (
                Hand(self._slots[worker], self.counter, self._allocator),
                Holder(),
            )
        own, holder = self.in_hand(worker), self.holders[worker]
        is_kept = set(holding) <= {*own, *self.position.returned}
        holder.held, holder.parked, holder.revoked = list(holding) if is_kept else [], set(), set()
        holder.generation, gone = secrets.randbits(59) + 1, {*holder.held, *finished}
        self._give_back(own)
        self.position.returned = [batch for batch in self.position.returned if batch not in gone]
        return is_kept

    def hand_out_returned(self, worker: int, epoch: Epoch, wanted: Wanted) -> tuple[int, ...]:
        count = (wanted.count - 1) % wanted.unit + 1  # only enough to finish one step
        given = [batch for batch in self.position.returned if epoch.has(batch)][:count]
        self.position.returned = sorted(set(self.position.returned).difference(given))
        self.holders[worker].held += given
        return tuple(given)

    def revoke(self, worker: int) -> None:
        """For one that may yet wake. It keeps those of a push that it has begun."""
        (hand := self.hands[worker]).revoke()
        holder, intended = self.holders[worker], hand.intended
        later = [batch for batch in hand.from_position(intended, holder.held) if batch not in holder.revoked]
        self._give_back(later)
        holder.revoked.update(later)
        holder.parked, holder.is_inside = set(self.in_hand(worker)), False

    def remove(self, worker: int) -> None:
        """For one that has gone. It saves, since the hand must outlast the entry for it."""
        (hand := self.hands[worker]).revoke()
        hand.slot.abandon()
        self._give_back(self.in_hand(worker))
        del self.holders[worker], self.hands[worker]
        self.save()
        hand.path.unlink(missing_ok=True)

    def begin(self, number: int, length: int, start: bytes) -> Epoch:
        """What is left of an epoch that has not ended is dropped."""
        position, current = self.position, self.current
        if (first := current.end if current else 1) + length >= limits.BATCH_NUMBERS:
            raise LimitError(f"a run is limited to {limits.BATCH_NUMBERS:,} shared batches")
        if current and current.number == number:
            position.epochs.pop()
            position.cadences = [each for each in position.cadences if each.epoch < number]
        elif current and not current.has_ended:
            cadence = self.cadence(current.number)
            self.note_cadence(current.number, cadence.value if cadence else b"", self.done(current))
            position.returned = [batch for batch in position.returned if not current.has(batch)]
            self.replace(current, has_ended=True)
        epoch = Epoch(secrets.randbits(59) + 1, number, first, length, start)
        position.epochs, returned, position.returned = [*position.epochs, epoch][-_KEPT_EPOCHS:], position.returned, []
        self._give_back(returned)
        return epoch

    def end_if_all_in(self) -> bool:
        current = self.current
        if not current or current.has_ended or self.counter.read()[0] < current.end:
            return False
        if any(map(current.has, self.position.returned)) or any(map(self.is_waited_for, self.holders)):
            return False
        self.replace(current, has_ended=True)
        return True

    def cadence(self, number: int) -> Cadence | None:
        """None if no worker has told of it yet."""
        known = [each for each in self.position.cadences if each.epoch <= number]
        is_past = bool(self.current and number < self.current.number)
        return known[-1] if known and (known[-1].epoch == number or is_past) else None

    def note_cadence(self, number: int, value: bytes, cut_at: int | None = None) -> None:
        cadences = self.position.cadences
        if len(cadences) > 1 and cadences[-1].value == cadences[-2].value and cadences[-1].cut_at is None:
            cadences.pop()
        self.position.cadences = [*cadences, Cadence(number, value, cut_at)][-_MOST_CADENCES:]

    def note_loops(self, message: Loops) -> None:
        position = self.position
        if message.weights:
            earlier = [each for each in position.made_by_weights.items() if each[0] != message.weights]
            position.made_by_weights = dict([*earlier, (message.weights, message.made)][-_MOST_RECORDS:])
        if message.is_new_phase:
            position.phases = sorted({*position.phases, message.made})[-_MOST_RECORDS:]

    # Checkpoints.

    def snapshot(self, exact: bool) -> Position | None:
        """As if every worker had given its batches back. One that returns takes them again, unless another has.

        Only an `exact` checkpoint has the pushes that are open.
        """
        if not (self.position.epochs or self.position.losses):
            return None
        position, following = self.position, self.counter.read()[0]
        held = (batch for worker in self.holders for batch in self.in_hand(worker, counts_open_push=exact))
        left = (batch for batch in held if batch < following and self._is_in_a_kept_epoch(batch))
        returned = sorted({*position.returned, *left})
        return msgspec.structs.replace(position, epochs=list(position.epochs), next=following, returned=returned)

    def restore(self, position: Position | None) -> None:
        if position:
            self.position = self._file.position = msgspec.convert(msgspec.to_builtins(position), Position)
            self.save()
