"""Finds changes by their values: in a worker's parameters, where `.data` hides an edit from torch's version counter,
and in a server's arrays since their last save.
"""

from typing import Any

import numpy as np

from hogwild.engine.kernels.spans import ROWS_AHEAD
from hogwild.engine.llvm.compiler import helper, kernel, stage
from hogwild.engine.llvm.hashing import digest, mix
from hogwild.engine.llvm.intrinsics import copy, pointer, prefetch, same_bytes, words
from hogwild.engine.llvm.vectors import LINE_BYTES, load

# A watched tensor's row. The rows come as an address, since unpacking an array would cost as much as the work.
# It has a SHADOW, which is a copy of it, or else a sample of one line every STRIDE bytes.
# PRINTS is the address of four words. FOLLOWED is zero for a tensor at rest, which no step overwrites.
ADDRESS, SIZE, SHADOW, PRINTS, FOLLOWED, CHANGED, COLUMNS = range(7)
STRIDE, SAMPLE, WHOLE, WHOLE_IS_KNOWN = range(4)
AT_REST, SAMPLED, ALWAYS_WHOLE = range(3)

UNKNOWN = 0  # in place of the fingerprint of a row that has been refreshed, and is about to be pushed
# How rows are compared. An unknown one counts as changed only if DOUBTING. A glance reads only most rows' first line.
TRUSTING, DOUBTING, GLANCE_AND_FORGET = range(3)
_GLANCES_A_LOOK = 64

_LOW = 0xFFFFFFFF


@helper
def _line(address: int, size: int) -> Any:
    return load(np.float64(0), address, size)


@helper
def _add(sums: Any, address: int, start: int, size: int) -> Any:
    """Adds a run's bytes from `start`, which begins a line."""
    whole = max(size & -LINE_BYTES, start)
    for offset in range(start, whole, LINE_BYTES):
        sums = mix(sums, _line(address + offset, np.int64(LINE_BYTES)), offset >> 6)
    if whole < size:
        sums = mix(sums, _line(address + whole, size - whole & -8), whole >> 6)
        for offset in range(size & -8, size):  # less than a word
            byte = _line(0, np.int64(0)) + np.float64(pointer(np.uint8(0), address)[offset])
            sums = mix(sums, byte, offset)
    return sums


@stage
def _whole(address: int, size: int) -> int:
    return int(digest(_add(_line(0, np.int64(0)), address, np.int64(0), size)))


@stage
def _sample(address: int, size: int, stride: int) -> int:
    """Always has the first and the last line, where padding rows lie."""
    last = max(size - LINE_BYTES, 0)
    sums = _add(_line(0, np.int64(0)), address + last, np.int64(0), size - last)
    for offset in range(0, last, stride):
        sums = mix(sums, _line(address + offset, np.int64(LINE_BYTES)), offset + 1)
    return int(digest(sums))


@kernel("i8(i8, i8)")
def of_memory(address: int, size: int) -> int:
    return int(_whole(address, size))


@kernel("void(i8, i8, i8, i8[::1])")
def of_stretches(address: int, size: int, stretch: int, prints: Any) -> None:
    """One for every `stretch` bytes. The last stretch may be shorter."""
    for number in range(len(prints)):
        prints[number] = _whole(address + number * stretch, min(stretch, size - number * stretch))


@kernel("void(i8, i8, b1, b1)")
def take(rows_at: int, count: int, everything: bool, whole: bool) -> None:
    """Notes what the followed tensors hold now, or all of them. With `whole`, beyond their samples too."""
    for number in range(count):
        row = words(rows_at + 8 * COLUMNS * number)
        if not (everything or row[FOLLOWED]):
            continue
        if row[SHADOW]:
            copy(row[SHADOW], row[ADDRESS], row[SIZE])
            continue
        prints = words(row[PRINTS])
        prints[SAMPLE] = _sample(row[ADDRESS], row[SIZE], prints[STRIDE])
        prints[WHOLE_IS_KNOWN] = whole or row[FOLLOWED] == ALWAYS_WHOLE
        if prints[WHOLE_IS_KNOWN]:
            prints[WHOLE] = _whole(row[ADDRESS], row[SIZE])


@kernel("b1(i8, i8)")
def mark_changed(rows_at: int, count: int) -> bool:
    """Sets each one's CHANGED, and returns whether any is. A tensor at rest is only sampled."""
    found = False
    for number in range(count):
        row = words(rows_at + 8 * COLUMNS * number)
        prints = words(row[PRINTS])
        if row[SHADOW]:
            changed = not same_bytes(row[ADDRESS], row[SHADOW], row[SIZE])
        elif prints[WHOLE_IS_KNOWN] and row[FOLLOWED]:
            changed = prints[WHOLE] != _whole(row[ADDRESS], row[SIZE])
        else:
            changed = prints[SAMPLE] != _sample(row[ADDRESS], row[SIZE], prints[STRIDE])
        row[CHANGED] = changed
        found |= changed
    return found


@helper
def _half_digest(sums: Any) -> int:
    total = digest(sums)
    return int((total ^ total >> 32) & _LOW)


@helper
def _head(address: int, size: int) -> Any:
    if size >= LINE_BYTES:
        return mix(_line(0, np.int64(0)), _line(address, np.int64(LINE_BYTES)), np.int64(0))
    return _add(_line(0, np.int64(0)), address, np.int64(0), size)


@helper
def _head_print(address: int, size: int) -> int:
    return int(_half_digest(_head(address, size)) | 1)


@helper
def _row_print(address: int, size: int) -> int:
    """Its low half stands for the row's first line alone, and is never UNKNOWN."""
    head = _head(address, size)
    return int(_half_digest(_add(head, address, np.int64(LINE_BYTES), size)) << 32 | _half_digest(head) | 1)


@helper
def _look_ahead(table: int, row_bytes: int, size: int, prints: Any, ids: Any, i: int) -> None:
    later = ids[min(i + 2 * ROWS_AHEAD, len(ids) - 1)]
    prefetch(prints.ctypes.data + 8 * later)
    for line in range(0, min(size, 512), LINE_BYTES):
        prefetch(table + later * row_bytes + line)


# In these, an id that is out of range is left for the push to refuse.


@kernel("void(i8, i8, i8[::1], i8[::1], b1, b1)")
def note_rows(table: int, row_bytes: int, prints: Any, ids: Any, every_row: bool, only_unknown: bool) -> None:
    ids = ids[::-1]  # the rows that a push wrote last are the likeliest to be in cache
    for i in range(len(prints) if every_row else len(ids)):
        row = i if every_row else ids[i]
        if not (every_row or only_unknown):
            _look_ahead(table, row_bytes, row_bytes, prints, ids, i)
        if 0 <= row < len(prints) and not (only_unknown and prints[row] != UNKNOWN):
            prints[row] = _row_print(table + row * row_bytes, row_bytes)


@kernel("i8(i8, i8, i8[::1], i8[::1], b1, i8, i8[::1])")
def changed_rows(table: int, row_bytes: int, prints: Any, ids: Any, every_row: bool, manner: int, found: Any) -> int:
    """Returns how many differ from their fingerprints, and lists in `found` as many as fit."""
    count = 0
    for i in range(len(prints) if every_row else len(ids)):
        row = i if every_row else ids[i]
        if manner == GLANCE_AND_FORGET:
            _look_ahead(table, row_bytes, np.int64(1), prints, ids, i)
        if not 0 <= row < len(prints):
            continue
        address, known = table + row * row_bytes, prints[row]
        if known == UNKNOWN:
            changed = manner == DOUBTING
        elif manner == GLANCE_AND_FORGET:
            whole = i % _GLANCES_A_LOOK == 0
            changed = (
                known != _row_print(address, row_bytes) if whole else known & _LOW != _head_print(address, row_bytes)
            )
            if not changed:
                prints[row] = UNKNOWN
        else:
            changed = known != _row_print(address, row_bytes)
        if changed:
            if count < len(found):
                found[count] = row
            count += 1
    return count
