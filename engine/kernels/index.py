"""Finding a keyed table's rows while the server changes which ids it has. Every race between the two is here.

The index is open addressing, with linear probing. A cell holds a slot plus one, under whatever bits of the id's hash
there is room for. It is only a hint: a slot is an id's if `ids` says so, and it is not the header's VICTIM.

The server alone writes, and never waits for a reader. Nor does a reader wait for the server, which may be dead.

- A new row is whole before its cell is written.
- Removing a cell moves later ones back. Each is copied before it is overwritten, and INDEX_MOVES rises in between.
  So a search that finds nothing is right if that count has not changed.
- To give a slot to another id, the server names it as VICTIM, and then looks at the pins. A push pins a few slots, and
  then checks that each is still its id's. Each has a fence in between, so at least one sees the other, and gives way.
- EVICTED rises before a slot is overwritten. If it has risen, a read checks its slots afterwards, and is made again
  if one has changed hands.
"""

from typing import Any

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.llvm.compiler import helper, stage
from hogwild.engine.llvm.intrinsics import atomic_swap, in_order, mix, pointer, prefetch, words
from hogwild.engine.llvm.lanes import run_lanes

NO_SLOT, PINS = -1, at.PIN_BYTES // 8
_IDS_AHEAD = 24


@helper
def cells_at(address: int) -> Any:
    return pointer(np.uint32(0), address)


@helper
def home_and_tag(id_: int, order: int) -> tuple[int, int]:
    bits = mix(id_) >> 32 & 0xFFFFFFFF
    return bits >> 32 - order, bits << order & 0xFFFFFFFF


@helper
def holds(stored: Any, slot: int, id_: int) -> bool:
    is_victim = words(stored[at.HEADER_AT])[at.VICTIM] == slot + 1
    in_order()
    return bool((not is_victim) & (words(stored[at.IDS_AT])[slot] == id_))


@stage
def find(stored: Any, id_: int) -> int:
    header, cells, mask = words(stored[at.HEADER_AT]), cells_at(stored[at.INDEX_AT]), (1 << stored[at.ORDER]) - 1
    home, tag = home_and_tag(id_, stored[at.ORDER])
    while True:
        moves, position = header[at.INDEX_MOVES], home
        in_order()
        while True:
            cell = np.int64(cells[position])
            if not cell:
                break
            if cell & ~mask == tag and holds(stored, (cell & mask) - 1, id_):
                return int((cell & mask) - 1)
            position = position + 1 & mask
        in_order()
        if header[at.INDEX_MOVES] == moves:
            return NO_SLOT


@stage
def find_all(stored: Any, ids_at: int, slots_at: int, count: int) -> int:
    """Returns how many have no row. It takes two passes, so that their cache misses overlap."""
    ids, slots, missing = words(ids_at), words(slots_at), 0
    order, index_at, keys_at = stored[at.ORDER], stored[at.INDEX_AT], stored[at.IDS_AT]
    cells, mask = cells_at(index_at), (1 << order) - 1
    for i in range(count):
        prefetch(index_at + 4 * home_and_tag(ids[min(i + _IDS_AHEAD, count - 1)], order)[0])
        position, tag = home_and_tag(ids[i], order)
        cell = np.int64(cells[position])
        while cell and cell & ~mask != tag:
            position = position + 1 & mask
            cell = np.int64(cells[position])
        slots[i] = (cell & mask) - 1
    for i in range(count):
        prefetch(keys_at + 8 * slots[min(i + _IDS_AHEAD, count - 1)])
        if slots[i] == NO_SLOT or not holds(stored, slots[i], ids[i]):
            slots[i] = find(stored, ids[i])
            missing += slots[i] == NO_SLOT
    return missing


@stage
def _find_lane(stored: Any, ids_at: int, slots_at: int, count: int, lane: int, lanes: int) -> int:
    first, last = count * lane // lanes, count * (lane + 1) // lanes
    return 0 if find_all(stored, ids_at + 8 * first, slots_at + 8 * first, last - first) else -1


@helper
def find_in_lanes(stored: Any, ids_at: int, slots_at: int, count: int, split: Any) -> bool:
    """Returns whether any has no row."""
    return bool(run_lanes(split, _find_lane, (stored, ids_at, slots_at, count)) == 0)


@helper
def pin_at(stored: Any, worker_slot: int, lane: int) -> int:
    return int(stored[at.PINS_AT] + (worker_slot * at.MAX_LANES + lane) * at.PIN_BYTES)


@helper
def pin_for(tensor: int, slot: int) -> int:
    return (tensor + 1 << 32) + slot


@helper
def pin_some(stored: Any, pins_at: int, tensor: int, slots: Any, first: int, last: int) -> int:
    """Pins the slots from `first` on, as many as there is room for, in place of any before. Returns where they end."""
    if not stored[at.PINS_AT]:
        return last
    count = min(last - first, PINS)
    for i in range(1, count):
        words(pins_at)[i] = pin_for(tensor, slots[first + i])
    atomic_swap(pins_at, pin_for(tensor, slots[first]))
    return first + count


@helper
def may_update(stored: Any, slot: int, id_: int) -> bool:
    """Of a slot that is pinned. If so, it stays this id's until the lane pins others, or its push ends."""
    return bool(slot != NO_SLOT and (not stored[at.PINS_AT] or holds(stored, slot, id_)))
