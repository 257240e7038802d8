"""Taking and committing the batches of `share` in shared memory, so that a step needs no message for them.

    batches      | NEXT | RETURNED | WON: a word a slot |
    batches-ID   | GENERATION | HELD | INTENT | PUSHES_AFTER | COMMITTED | PROPOSED | a ring of batch numbers |

A worker's *hand* is the HELD batches that the server has on file for it, and then those in its ring. It commits them
in that order. Each `share` request moves what is left of the ring to the server's file, and starts a new generation.
Until then the hand has one writer, which is whoever applies that worker's pushes. A kill may come between any two
writes, and so may a pause of any length.

To take batches:

1. Write their numbers to the ring, and then PROPOSED.
2. Raise the WON of the slot in NEXT, which made the last take, to the number in NEXT.
3. Swap NEXT for the number after these, with this slot. That is the take, and if it fails the three are tried again.

So the entries of a ring that count are those below its slot's WON, or below NEXT if that has its slot.

To commit batches:

1. Write what is committed so far to COMMITTED, and the slot's next push count to PUSHES_AFTER.
2. Swap INTENT for the new count. That fails if the server has set its lowest bit, to give the batches to others.
3. Push. The store that commits the push makes INTENT the count that is committed.
"""

from collections.abc import Sequence
from pathlib import Path

from hogwild.engine import layout as at
from hogwild.engine.calls.atomics import compare_and_swap, fetch_add
from hogwild.engine.memory import Allocator, Mapping
from hogwild.engine.slot import WorkerSlot
from hogwild.protocol.batches import Commit, Wanted
from hogwild.protocol.errors import RevokedError
from hogwild.protocol.limits import WORKERS

_NEXT, _RETURNED, _WON = 0, 8, 16
_SLOT_BITS, _SERVER = 12, WORKERS  # the second stands for a slot in NEXT
_GENERATION, _HELD, _INTENT, _PUSHES_AFTER, _COMMITTED, _PROPOSED = range(6)
_RING, _RING_WORDS = 8, 2040
_REVOKED = 1


def _mapped(path: Path, words: int, allocator: Allocator | None) -> Mapping:
    """Only the server has an allocator, and makes the file."""
    return allocator.allocate(path, 8 * words, "sharing batches") if allocator else Mapping(path)


class Counter:
    """The first batch that nobody has taken."""

    def __init__(self, folder: Path, allocator: Allocator | None = None) -> None:
        self._file = _mapped(folder / "batches", _WON + WORKERS + 1, allocator)
        self._words = self._file.bytes.data.cast("q")

    def read(self) -> tuple[int, int]:
        """Returns it, and the slot that made the last take."""
        return divmod(fetch_add(self._file.address + 8 * _NEXT, 0), 1 << _SLOT_BITS)

    @property
    def has_returned(self) -> bool:
        """Whether the server has batches that were given back, which go before any new ones."""
        return self._words[_RETURNED] != 0

    def note_returned(self, any_are: bool) -> None:
        self._words[_RETURNED] = any_are

    def swap(self, seen: tuple[int, int], following: int, slot: int) -> bool:
        (number, last), address = seen, self._file.address
        while (won := self._words[_WON + last]) < number:
            compare_and_swap(address + 8 * (_WON + last), won, number)
        return compare_and_swap(address + 8 * _NEXT, number << _SLOT_BITS | last, following << _SLOT_BITS | slot)

    def skip_to(self, number: int) -> None:
        while (seen := self.read())[0] < number:
            self.swap(seen, number, _SERVER)

    def taken_below(self, slot: int) -> int:
        number, last = self.read()
        return number if last == slot else self._words[_WON + slot]


class Hand:
    def __init__(self, slot: WorkerSlot, counter: Counter, allocator: Allocator | None = None) -> None:
        self.slot, self._counter = slot, counter
        self.path = slot.model.folder / f"batches-{slot.worker}"
        self._file = _mapped(self.path, _RING + _RING_WORDS, allocator)
        self._words, self._intent_at = self._file.bytes.data.cast("q"), self._file.address + 8 * _INTENT

    @property
    def generation(self) -> int:
        return self._words[_GENERATION]

    @property
    def is_revoked(self) -> bool:
        return bool(self._words[_INTENT] & _REVOKED)

    @property
    def intended(self) -> int:
        return self._words[_INTENT] >> 1

    def _pushes(self) -> int:
        return self.slot.model.words[at.PUSHES + self.slot.index]

    def committed(self) -> int:
        intended = fetch_add(self._intent_at, 0) >> 1
        return intended if self._words[_PUSHES_AFTER] <= self._pushes() else self._words[_COMMITTED]

    def _in_ring(self, start: int) -> list[int]:
        """The batches from a position in the hand on, without those that the server has on file."""
        words, below = self._words, self._counter.taken_below(self.slot.index)
        positions = range(max(start - words[_HELD], 0), words[_PROPOSED])
        return [number for position in positions if (number := words[_RING + position % _RING_WORDS]) < below]

    # For whoever applies the worker's pushes.

    def take(self, generation: int, known: int, wanted: Wanted, despite_returned: bool = False) -> tuple[int, ...]:
        """Returns the batches after the first `known`. Safe to repeat, since it takes more only if there are none."""
        words, counter = self._words, self._counter
        if words[_GENERATION] != generation or words[_INTENT] & _REVOKED or known < words[_HELD]:
            return ()
        position = known - words[_HELD]
        if words[_PROPOSED] != position and ((taken := self._in_ring(known)) or position > words[_PROPOSED]):
            return tuple(taken)
        room = _RING_WORDS - position + max(words[_COMMITTED] - words[_HELD], 0)
        while wanted.first <= (first := (seen := counter.read())[0]) < wanted.end:
            if counter.has_returned and not despite_returned:
                break
            count, left = wanted.count, wanted.end - first
            if count > wanted.unit:  # so that a slow worker is not left with many as the epoch ends
                fair = min(left // (2 * max(self.slot.model.words[at.WORKERS_PRESENT], 1)), _RING_WORDS // 4)
                count -= wanted.unit * min(max(count - fair, 0) // wanted.unit, (count - 1) // wanted.unit)
            if not 0 < (count := min(count, left, _RING_WORDS // 2)) <= room:
                break
            words[_PROPOSED] = position
            for offset in range(count):
                words[_RING + (position + offset) % _RING_WORDS] = first + offset
            fetch_add(self._file.address + 8 * _PROPOSED, count)
            if counter.swap(seen, first + count, self.slot.index):
                return tuple(range(first, first + count))
        return ()

    def intend(self, commit: Commit) -> bool:
        """Has the slot's next push commit the batches. False if they may have gone to another worker."""
        words = self._words
        if words[_GENERATION] != commit.generation:
            return False
        words[_COMMITTED] = self.committed()
        words[_PUSHES_AFTER] = self._pushes() + 1
        return compare_and_swap(self._intent_at, words[_INTENT] & ~_REVOKED, commit.count << 1)

    # For the server.

    def restart(self, generation: int, held: int) -> None:
        words = self._words
        words[_GENERATION] = 0
        words[_INTENT] = words[_PUSHES_AFTER] = words[_COMMITTED] = words[_PROPOSED] = 0
        words[_HELD] = held
        words[_GENERATION] = generation

    def revoke(self) -> None:
        while not (intent := self._words[_INTENT]) & _REVOKED:
            compare_and_swap(self._intent_at, intent, intent | _REVOKED)

    def from_position(self, start: int, held: Sequence[int]) -> list[int]:
        return [*held[start:], *self._in_ring(start)]

    def progress(self) -> tuple[int, int, int]:
        """Changes whenever the worker takes or commits a batch."""
        return self._words[_GENERATION], self._words[_PROPOSED], self.committed()


def before_push(hand: Hand | None, slot: WorkerSlot, commit: Commit, seq: int) -> None:
    """A push that is being repeated has passed already. With shards it goes on, since the others apply their parts."""
    if seq > slot.seq and not (hand and hand.intend(commit)) and not slot.model.spec.shards:
        raise RevokedError("field 'commit': this worker may no longer hold those batches; nothing was applied")


def after_push(hand: Hand | None, commit: Commit) -> tuple[int, ...] | None:
    """Returns the worker's next batches, or None if the push is not known to have committed its own."""
    if not hand or hand.generation != commit.generation or hand.committed() < commit.count:
        return None
    return hand.take(commit.generation, commit.known, commit.wanted) if commit.wanted.count else ()
