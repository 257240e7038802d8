"""The server's changes to a keyed table's ids, under the rules in `index.py`.

`repair` finishes a change that a kill cut short.
"""

from typing import Any

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls.arguments import (
    Descriptor,
    Int32s,
    Int64s,
)
from hogwild.engine.compiler.decorators import helper, kernel, noinline
from hogwild.engine.compiler.intrinsics import address_of, atomic_swap, fence, floats, pointer, prefetch, words
from hogwild.engine.kernels import index
from hogwild.engine.kernels.pooled import clear, prefetch_row
from hogwild.engine.kernels.table_init import init_row
from hogwild.protocol.lookups import FREE_ID

_IDS_AHEAD = 16


@helper
def _uses(descriptor: Any) -> Any:
    return pointer(np.int32(0), descriptor[at.USES_AT])


@helper
def _insert(index_at: int, order: int, id_: int, slot: int) -> None:
    if id_ == FREE_ID:
        return
    cells = index.cells_at(index_at)
    position, tag = index.home_and_tag(id_, order)
    while cells[position] and cells[position] != tag + slot + 1:
        position = position + 1 & (1 << order) - 1
    cells[position] = tag + slot + 1


@noinline
def _remove(descriptor: Any, slot: int) -> None:
    header, ids, order = words(descriptor[at.HEADER_AT]), words(descriptor[at.IDS_AT]), descriptor[at.ORDER]
    cells, mask = index.cells_at(descriptor[at.INDEX_AT]), (1 << order) - 1
    hole, tag = index.home_and_tag(ids[slot], order)
    while cells[hole] != tag + slot + 1:
        if not cells[hole]:
            return
        hole = hole + 1 & mask
    position = hole + 1 & mask
    while cells[position]:
        cell = np.int64(cells[position])
        home = index.home_and_tag(ids[(cell & mask) - 1], order)[0]
        if position - home & mask >= position - hole & mask:
            cells[hole], hole = cell, position
            fence()
            header[at.INDEX_MOVES] += 1
            fence()
        position = position + 1 & mask
    cells[hole] = 0


@noinline
def _start_row(descriptor: Any, slot: int, id_: int) -> None:
    """For FREE_ID it writes zeros, so that nothing of the old row is saved."""
    header, length = words(descriptor[at.HEADER_AT]), descriptor[at.ROW_LENGTH]
    figures = floats(descriptor[at.HEADER_AT])
    if id_ == FREE_ID:
        clear(descriptor[at.WEIGHTS_AT] + 4 * length * slot, 4 * length)
    else:
        init_row(descriptor[at.WEIGHTS_AT] + 4 * length * slot, 4 * length, header[at.SEED], figures[at.STD], id_)
    for position in range(3):
        if descriptor[at.STATE_0 + position]:
            count = 1 if header[at.BY_ROW] >> position & 1 else length
            value = figures[at.FIRST_SUM] if header[at.ACCUMULATORS] >> position & 1 else 0.0
            state = pointer(np.float32(0), descriptor[at.STATE_0 + position] + 4 * count * slot)
            for i in range(count):
                state[i] = value
    if descriptor[at.USES_AT]:
        _uses(descriptor)[slot] = header[at.USES_FLOOR] - 1  # the lookup that admits it has yet to be counted
    if descriptor[at.LAST_USED_AT]:
        pointer(np.int32(0), descriptor[at.LAST_USED_AT])[slot] = index.step_of(descriptor)
    fence()
    words(descriptor[at.IDS_AT])[slot] = id_
    fence()


@kernel
def append(descriptor: Descriptor, ids: Int64s) -> None:
    """Gives a row to each id that has none. There must be room for them all."""
    header, order = words(descriptor[at.HEADER_AT]), descriptor[at.ORDER]
    for i in range(len(ids)):
        prefetch(descriptor[at.INDEX_AT] + 4 * index.home_and_tag(ids[min(i + _IDS_AHEAD, len(ids) - 1)], order)[0])
        if index.find(descriptor, ids[i]) != index.NO_SLOT:
            continue
        slot = header[at.KEYED_ROWS]
        _start_row(descriptor, slot, ids[i])
        header[at.KEYED_ROWS] = slot + 1
        fence()
        _insert(descriptor[at.INDEX_AT], order, ids[i], slot)


@helper
def _is_pinned(descriptor: Any, control: int, pin: int) -> bool:
    for worker in range(words(control)[at.SLOTS_USED]):
        if words(control)[at.RECORDS + worker * at.RECORD_WORDS + at.STATE] & 3 == at.PHASE_OPEN:
            for lane in range(at.MAX_LANES):
                for i in range(index.PINS):
                    if words(index.pins_of(descriptor, worker, lane))[i] == pin:
                        return True
    return False


@noinline
def _reassign_slot(descriptor: Any) -> None:
    """Gives the VICTIM's slot to the NEWCOMER. Safe to repeat from any point."""
    header = words(descriptor[at.HEADER_AT])
    slot, id_ = header[at.VICTIM] - 1, header[at.NEWCOMER]
    header[at.REPLACING], header[at.REASSIGNED] = 1, header[at.REASSIGNED] + 1
    fence()
    if words(descriptor[at.IDS_AT])[slot] != id_:
        if words(descriptor[at.IDS_AT])[slot] != FREE_ID:
            _remove(descriptor, slot)
        _start_row(descriptor, slot, id_)
    _insert(descriptor[at.INDEX_AT], descriptor[at.ORDER], id_, slot)
    fence()
    header[at.REPLACING] = 0
    fence()
    header[at.VICTIM] = 0


@helper
def _claim(descriptor: Any, tensor: int, control: int, slot: int, id_: int) -> bool:
    """Names the slot as the VICTIM, unless a push is updating it."""
    header = words(descriptor[at.HEADER_AT])
    header[at.NEWCOMER] = id_
    atomic_swap(descriptor[at.HEADER_AT] + 8 * at.VICTIM, slot + 1)
    if _is_pinned(descriptor, control, index.pin_for(tensor, slot)):
        header[at.VICTIM] = 0
        return False
    return True


@helper
def _prefetch_slot(descriptor: Any, slot: int, id_: int) -> None:
    size = 4 * descriptor[at.ROW_LENGTH]
    prefetch(descriptor[at.INDEX_AT] + 4 * index.home_and_tag(id_, descriptor[at.ORDER])[0])
    prefetch_row(descriptor[at.WEIGHTS_AT] + slot * size, size)
    for position in range(3):
        if descriptor[at.STATE_0 + position] and not words(descriptor[at.HEADER_AT])[at.BY_ROW] >> position & 1:
            prefetch_row(descriptor[at.STATE_0 + position] + slot * size, size)


@kernel
def replace(
    descriptor: Descriptor, *, tensor: int, control: int, ids: Int64s, victims: Int64s, their_uses: Int32s
) -> int:
    """Gives new ids the slots of victims, and returns how many ids it placed.

    It skips a victim that has been used or removed since it was chosen, or that a push is updating.
    """
    header, placed = words(descriptor[at.HEADER_AT]), 0
    for i in range(min(len(ids), len(victims))):
        slot, uses = victims[i], their_uses[i]
        is_idle = _uses(descriptor)[slot] == uses and words(descriptor[at.IDS_AT])[slot] != FREE_ID
        if is_idle and _claim(descriptor, tensor, control, slot, ids[placed]):
            header[at.EVICTED], header[at.USES_FLOOR] = header[at.EVICTED] + 1, max(header[at.USES_FLOOR], uses)
            _reassign_slot(descriptor)
            placed += 1
    return placed


@kernel
def reuse(descriptor: Descriptor, *, tensor: int, control: int, ids: Int64s, slots: Int64s) -> int:
    """As `replace`, for slots that are free."""
    count, placed = min(len(ids), len(slots)), 0
    for i in range(count):
        later = min(i + _IDS_AHEAD, count - 1)
        _prefetch_slot(descriptor, slots[later], ids[later])
        if _claim(descriptor, tensor, control, slots[i], ids[placed]):
            _reassign_slot(descriptor)
            placed += 1
    return placed


@kernel
def remove(descriptor: Descriptor, slots: Int64s) -> None:
    header, ids = words(descriptor[at.HEADER_AT]), words(descriptor[at.IDS_AT])
    header[at.HAS_FREE], header[at.NEWCOMER] = 1, FREE_ID
    for i in range(len(slots)):
        later = slots[min(i + _IDS_AHEAD, len(slots) - 1)]
        _prefetch_slot(descriptor, later, ids[later])
        fence()
        header[at.VICTIM] = slots[i] + 1
        fence()
        _reassign_slot(descriptor)


@kernel
def find_expired(descriptor: Descriptor, *, first: int, life: int, slots: Int64s) -> int:
    """Checks `len(slots)` slots from `first` on. It lists those that have expired in `slots`, and counts them."""
    last_used, step, count = pointer(np.int32(0), descriptor[at.LAST_USED_AT]), index.step_of(descriptor), 0
    for slot in range(first, first + len(slots)):
        if np.int32(step - last_used[slot]) > life and words(descriptor[at.IDS_AT])[slot] != FREE_ID:
            slots[count], count = slot, count + 1
    return count


@kernel
def repair(descriptor: Descriptor) -> None:
    header = words(descriptor[at.HEADER_AT])
    if header[at.REPLACING]:
        _reassign_slot(descriptor)
    header[at.VICTIM] = 0
    last = header[at.KEYED_ROWS] - 1
    if last >= 0:
        _insert(descriptor[at.INDEX_AT], descriptor[at.ORDER], words(descriptor[at.IDS_AT])[last], last)


@kernel
def fill_index(ids: Int64s, *, index_at: int, order: int) -> None:
    for slot in range(len(ids)):
        prefetch(index_at + 4 * index.home_and_tag(ids[min(slot + _IDS_AHEAD, len(ids) - 1)], order)[0])
        _insert(index_at, order, ids[slot], slot)


@kernel
def find(descriptor: Descriptor, *, ids: Int64s, slots: Int64s) -> int:
    """Fills `slots`, and returns how many of the ids have no row."""
    return int(index.find_all(descriptor, address_of(ids), address_of(slots), len(ids)))


@kernel
def assign_slots(descriptor: Descriptor, *, slots: Int64s, ids: Int64s) -> None:
    """For a reader's own copy of a table, which nobody reads meanwhile. It leaves the rows as they are."""
    own, order = words(descriptor[at.IDS_AT]), descriptor[at.ORDER]
    for i in range(len(slots)):
        prefetch(descriptor[at.INDEX_AT] + 4 * index.home_and_tag(ids[min(i + _IDS_AHEAD, len(ids) - 1)], order)[0])
        if own[slots[i]] != ids[i]:
            if own[slots[i]] != FREE_ID:
                _remove(descriptor, slots[i])
            own[slots[i]] = ids[i]
            _insert(descriptor[at.INDEX_AT], order, ids[i], slots[i])
