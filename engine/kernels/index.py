"""Finding a keyed table's rows while the server changes which ids it has. Every race between the two is here.

The index is open addressing, with linear probing. A cell's low bits hold a slot plus one, and the rest hold bits of
the id's hash. A cell is only a hint: a slot belongs to an id if `ids` says so, and it is not the header's VICTIM.

The server alone writes, and never waits for a reader. Nor does a reader wait for the server, which may be dead.

- A new row is complete before its cell is written.
- Removing a cell moves later ones back. Each is copied before it is overwritten, and INDEX_MOVES rises in between.
  So a search that finds nothing is right if that count has not changed.
- To give a slot to another id, the server names it as VICTIM, and then looks at the pins. A push pins a few slots, and
  then checks that each is still its id's. Each has a fence in between, so at least one sees the other, and skips it.
- A slot is freed without a look at the pins, since what a push then writes there is lost when the slot is reused.
- REASSIGNED rises before a slot is overwritten. If it has risen, a read checks its slots afterwards, and is made again
  if one now belongs to another id. While it is zero, a slot that has been found needs no second look at `ids`.
"""

from typing import Any

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.compiler.decorators import helper, noinline
from hogwild.engine.compiler.intrinsics import atomic_swap, fence, mix, pointer, prefetch, words
from hogwild.engine.compiler.lanes import run_lanes

NO_SLOT, PINS = -1, at.PIN_BYTES // 8
_IDS_AHEAD = 64


@helper
def cells_at(address: int) -> Any:
    return pointer(np.uint32(0), address)


@helper
def home_and_tag(id_: int, order: int) -> tuple[int, int]:
    bits = mix(id_) >> 32 & 0xFFFFFFFF
    return bits >> 32 - order, bits << order & 0xFFFFFFFF


@helper
def holds(descriptor: Any, slot: int, id_: int) -> bool:
    is_victim = words(descriptor[at.HEADER_AT])[at.VICTIM] == slot + 1
    fence()
    return bool((not is_victim) & (words(descriptor[at.IDS_AT])[slot] == id_))


@noinline
def find(descriptor: Any, id_: int) -> int:
    header, cells, mask = (
        words(descriptor[at.HEADER_AT]),
        cells_at(descriptor[at.INDEX_AT]),
        (1 << descriptor[at.ORDER]) - 1,
    )
    home, tag = home_and_tag(id_, descriptor[at.ORDER])
    while True:
        moves, position = header[at.INDEX_MOVES], home
        fence()
        while True:
            cell = np.int64(cells[position])
            if not cell:
                break
            if cell & ~mask == tag and holds(descriptor, (cell & mask) - 1, id_):
                return int((cell & mask) - 1)
            position = position + 1 & mask
        fence()
        if header[at.INDEX_MOVES] == moves:
            return NO_SLOT


@noinline
def find_all(descriptor: Any, ids_at: int, slots_at: int, count: int) -> int:
    """Fills the slots, and returns how many ids have no row. It takes two passes, so that cache misses overlap."""
    ids, slots, missing = words(ids_at), words(slots_at), 0
    order, index_at, keys_at = descriptor[at.ORDER], descriptor[at.INDEX_AT], descriptor[at.IDS_AT]
    cells, mask = cells_at(index_at), (1 << order) - 1
    for i in range(min(_IDS_AHEAD, count)):
        prefetch(index_at + 4 * home_and_tag(ids[i], order)[0])
    for i in range(count):
        prefetch(index_at + 4 * home_and_tag(ids[min(i + _IDS_AHEAD, count - 1)], order)[0])
        position, tag = home_and_tag(ids[i], order)
        cell = np.int64(cells[position])
        while cell and cell & ~mask != tag:
            position = position + 1 & mask
            cell = np.int64(cells[position])
        slots[i] = (cell & mask) - 1
        prefetch(keys_at + 8 * slots[i])
    for i in range(count):
        if slots[i] == NO_SLOT or not holds(descriptor, slots[i], ids[i]):
            slots[i] = find(descriptor, ids[i])
            missing += slots[i] == NO_SLOT
    return missing


@noinline
def _find_lane(descriptor: Any, ids_at: int, slots_at: int, count: int, lane: int, lanes: int) -> int:
    first, last = count * lane // lanes, count * (lane + 1) // lanes
    return 0 if find_all(descriptor, ids_at + 8 * first, slots_at + 8 * first, last - first) else -1


@helper
def find_in_lanes(descriptor: Any, ids_at: int, slots_at: int, count: int, split: Any) -> bool:
    """As `find_all`, but returns only whether any id has no row."""
    return bool(run_lanes(split, _find_lane, (descriptor, ids_at, slots_at, count)) == 0)


@noinline
def find_rest(descriptor: Any, ids_at: int, slots_at: int, count: int) -> bool:
    """Searches again for the ids that had no row. Returns whether any still has none."""
    ids, slots, missing = words(ids_at), words(slots_at), False
    for i in range(count):
        if slots[i] == NO_SLOT:
            slots[i] = find(descriptor, ids[i])
            missing |= slots[i] == NO_SLOT
    return missing


@helper
def are_current(descriptor: Any, found: Any, count: int) -> bool:
    """Whether the slots of `count` ids, as `bags.pool` left them, still belong to those ids."""
    return bool(len(found) > count and found[count] == words(descriptor[at.HEADER_AT])[at.REASSIGNED])


@helper
def step_of(descriptor: Any) -> Any:
    """As a row's last use is noted. Differences wrap around."""
    return np.int32(words(descriptor[at.WORDS_AT])[at.STEP])


@helper
def pins_of(descriptor: Any, worker_slot: int, lane: int) -> int:
    return int(descriptor[at.PINS_AT] + (worker_slot * at.MAX_LANES + lane) * at.PIN_BYTES)


@helper
def pin_for(tensor: int, slot: int) -> int:
    return (tensor + 1 << 32) + slot


@helper
def pin_some(descriptor: Any, pins_at: int, tensor: int, slots: Any, first: int, last: int) -> int:
    """Replaces a lane's pins with as many slots as fit, from `first` on. Returns where those end."""
    if not descriptor[at.HEADER_AT]:
        return last
    count = min(last - first, PINS)
    for i in range(1, count):
        words(pins_at)[i] = pin_for(tensor, slots[first + i])
    atomic_swap(pins_at, pin_for(tensor, slots[first]))
    return first + count


@helper
def may_update(descriptor: Any, slot: int, id_: int) -> bool:
    """Whether a pinned slot belongs to this id. If so, it will until the lane pins others or its push ends."""
    header = words(descriptor[at.HEADER_AT])
    if slot == NO_SLOT or header[at.VICTIM] == slot + 1:
        return False
    fence()
    return bool(not header[at.REASSIGNED] or words(descriptor[at.IDS_AT])[slot] == id_)
