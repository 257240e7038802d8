"""What a `journaled` worker does before it applies a push: checks that it may, and leaves a copy for the server."""

import math

from hogwild.engine import layout as at
from hogwild.engine.calls.arguments import (
    Entries,
)
from hogwild.engine.calls.push import PushArgs, SlotArgs
from hogwild.engine.calls.splits import Split
from hogwild.engine.compiler.decorators import kernel, noinline
from hogwild.engine.compiler.intrinsics import copy, floats, is_locked, stream_fence, words
from hogwild.engine.compiler.lanes import run_lanes
from hogwild.engine.kernels.conversion import size_as
from hogwild.engine.kernels.validation import Destination, Gradients, check_lane
from hogwild.protocol.entries import ACTION, COUNT, IDS, ITEMSIZE, READ, ROWS, SOURCE, SOURCE_TYPE, WRITE, Clipping

# Each probe of a lock is a system call. If this many pushes are open, a new one races with some of them anyway, so the
# next few pushes skip the probes.
_MOST_PROBES, _PUSHES_UNCHECKED = 4, 15


@kernel
def may_push(slot: SlotArgs, locks: int) -> bool:
    """Whether the server is alive and is not holding pushes, and no dead worker's push waits to be finished.

    `locks` is a file descriptor of the arena's lock file.
    """
    header = words(slot.control_at)
    if header[at.HELD] or not is_locked(locks, at.SERVING):
        return False
    own = words(slot.journal_at)
    if own[at.UNCHECKED]:
        own[at.UNCHECKED] -= 1
        return True
    used, probes = header[at.SLOTS_USED], 0
    for distance in range(1, used):
        other = slot.number + distance - (0 if slot.number + distance < used else used)
        record = words(slot.control_at + 8 * (at.RECORDS + other * at.RECORD_WORDS))
        if record[at.STATE] & 3 == at.PHASE_OPEN and record[at.TRANSPORT] == at.JOURNALED:
            if not is_locked(locks, record[at.ID]):
                return False
            probes += 1
            if probes == _MOST_PROBES:
                own[at.UNCHECKED] = _PUSHES_UNCHECKED
                break
    return True


@noinline
def _copy_lane(gradients: Gradients, destination: Destination, lane: int, lanes: int) -> int:
    fault, _ = check_lane(gradients, destination, lane, lanes)
    stream_fence()
    return int(fault)


@kernel
def copy_push(entries: Entries, into: PushArgs, clipping: Clipping, streams: bool, split: Split) -> int:
    """Writes the push copy that `into` is to be applied from, and checks its gradients. Returns the fault, or -1.

    `into.source` is the address of the copy, and `into.entries` must be the entries inside it. They become `entries`,
    except that their ids and sources point into the copy.
    """
    copy_at, copies, groups = into.source, into.entries, into.groups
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
    gradients = Gradients(entries=entries, source=0, low=-math.inf, high=math.inf)
    return int(run_lanes(split, _copy_lane, (gradients, Destination(entries=copies, source=copy_at, streams=streams))))
