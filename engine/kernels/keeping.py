"""What a `journaled` worker does before it applies a push: sees that it may, and leaves a copy for the server."""

import math
from typing import Any

from hogwild.engine import layout as at
from hogwild.engine.kernels.conversion import CLIPPING, size_as
from hogwild.engine.kernels.spans import ARRAYS
from hogwild.engine.kernels.validation import check_lane
from hogwild.engine.llvm.compiler import kernel, stage
from hogwild.engine.llvm.intrinsics import copy, drain, floats, is_locked, words
from hogwild.engine.llvm.lanes import SPLIT, run_lanes
from hogwild.protocol.entries import ACTION, COUNT, IDS, ITEMSIZE, READ, ROWS, SOURCE, SOURCE_TYPE, WRITE, Clipping

# Each probe is a system call. Among so many open pushes a new one races some anyway, so the next few do not look.
_MOST_PROBES, _PUSHES_UNCHECKED = 4, 15


@kernel("b1(i8, i8, i8, i8)")
def is_clear(control: int, slot: int, locks: int, journal: int) -> bool:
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


@stage
def _keep_lane(entries: Any, copies: Any, kept: int, streamed: bool, lane: int, lanes: int) -> int:
    fault, _ = check_lane(entries, 0, -math.inf, math.inf, copies, kept, streamed, lane, lanes)
    drain()
    return int(fault)


@kernel(f"i8({ARRAYS}, f8[:, ::1], {CLIPPING}, i8, b1, {SPLIT})")
def keep(entries: Any, copies: Any, groups: Any, clipping: Clipping, kept: int, streamed: bool, split: Any) -> int:
    """Copies a push to `kept`, checking its gradients on the way. Returns the fault, or -1.

    `copies` lies there, and gets the entries: their targets as they are, and their sources relative to `kept`.
    """
    words(kept)[at.KEPT_ENTRIES], words(kept)[at.KEPT_GROUPS] = len(entries), len(groups)
    for number in range(3):
        floats(kept)[at.KEPT_CLIPPING + number] = clipping[number]
    end = at.KEPT_TABLE + 8 * entries.size
    copy(kept + at.KEPT_TABLE, entries.ctypes.data, 8 * entries.size)
    copy(kept + end, groups.ctypes.data, 8 * groups.size)
    end += 8 * groups.size
    for e in range(len(entries)):
        entry, ids = entries[e], 8 * max(entries[e, ROWS], 0)
        size = 0 if entry[ACTION] == READ else size_as(entry[COUNT] * entry[ITEMSIZE], entry[SOURCE_TYPE])
        copies[e, IDS], copies[e, SOURCE] = end, end + ids + 63 & -64
        copy(kept + end, entry[IDS], ids)
        if entry[ACTION] == WRITE:
            copy(kept + copies[e, SOURCE], entry[SOURCE], size)
        end = copies[e, SOURCE] + size + 7 & -8
    return int(run_lanes(split, _keep_lane, (entries, copies, kept, streamed)))
