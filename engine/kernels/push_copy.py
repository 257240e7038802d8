"""What a `journaled` worker does before it applies a push: sees that it may, and leaves a copy for the server."""

import math
from typing import Any

from hogwild.engine import layout as at
from hogwild.engine.compiler.decorators import kernel, noinline
from hogwild.engine.compiler.intrinsics import copy, floats, is_locked, stream_fence, words
from hogwild.engine.compiler.lanes import SPLIT, run_lanes
from hogwild.engine.kernels.conversion import CLIPPING, size_as
from hogwild.engine.kernels.spans import ARRAYS
from hogwild.engine.kernels.validation import check_lane
from hogwild.protocol.entries import ACTION, COUNT, IDS, ITEMSIZE, READ, ROWS, SOURCE, SOURCE_TYPE, WRITE, Clipping

# Each probe is a system call. Among so many open pushes a new one races some anyway, so the next few do not look.
_MOST_PROBES, _PUSHES_UNCHECKED = 4, 15


@kernel("b1(i8, i8, i8, i8)")
def may_push(control: int, slot: int, locks: int, journal: int) -> bool:
    """Whether the server is alive and holds nobody back, and no dead worker's push waits to be finished."""
    header = words(control)
    if header[at.HELD] or not is_locked(locks, at.SERVING):
        return False
    own = words(journal)
    if own[at.UNCHECKED]:
        own[at.UNCHECKED] -= 1
        return True
    used, probes = header[at.SLOTS_USED], 0
    for distance in range(1, used):
        other = slot + distance if slot + distance < used else slot + distance - used
        record = words(control + 8 * (at.RECORDS + other * at.RECORD_WORDS))
        if record[at.STATE] & 3 == at.PHASE_OPEN and record[at.TRANSPORT] == at.JOURNALED:
            if not is_locked(locks, record[at.ID]):
                return False
            probes += 1
            if probes == _MOST_PROBES:
                own[at.UNCHECKED] = _PUSHES_UNCHECKED
                break
    return True


@noinline
def _copy_lane(entries: Any, copies: Any, copy_at: int, streamed: bool, lane: int, lanes: int) -> int:
    fault, _ = check_lane(entries, 0, -math.inf, math.inf, copies, copy_at, streamed, lane, lanes)
    stream_fence()
    return int(fault)


@kernel(f"i8({ARRAYS}, f8[:, ::1], {CLIPPING}, i8, b1, {SPLIT})")
def copy_push(
    entries: Any, copies: Any, groups: Any, clipping: Clipping, copy_at: int, streamed: bool, split: Any
) -> int:
    """Copies a push to `copy_at`, checking its gradients on the way. Returns the fault, or -1.

    `copies` lies there, and gets the entries: their targets as they are, and their sources relative to `copy_at`.
    """
    words(copy_at)[at.COPY_ENTRY_COUNT], words(copy_at)[at.COPY_GROUP_COUNT] = len(entries), len(groups)
    for number in range(3):
        floats(copy_at)[at.COPY_CLIPPING + number] = clipping[number]
    end = at.COPY_ENTRIES_AT + 8 * entries.size
    copy(copy_at + at.COPY_ENTRIES_AT, entries.ctypes.data, 8 * entries.size)
    copy(copy_at + end, groups.ctypes.data, 8 * groups.size)
    end += 8 * groups.size
    for e in range(len(entries)):
        entry, ids = entries[e], 8 * max(entries[e, ROWS], 0)
        size = 0 if entry[ACTION] == READ else size_as(entry[COUNT] * entry[ITEMSIZE], entry[SOURCE_TYPE])
        copies[e, IDS], copies[e, SOURCE] = end, end + ids + 63 & -64
        copy(copy_at + end, entry[IDS], ids)
        if entry[ACTION] == WRITE:
            copy(copy_at + copies[e, SOURCE], entry[SOURCE], size)
        end = copies[e, SOURCE] + size + 7 & -8
    return int(run_lanes(split, _copy_lane, (entries, copies, copy_at, streamed)))
