"""Fingerprints of a table's rows, one each."""

from typing import Any

import numpy as np

from hogwild.engine.calls.row_prints import DOUBTING, GLANCE_AND_FORGET, UNKNOWN
from hogwild.engine.kernels.fingerprints import add_run, line_at
from hogwild.engine.kernels.spans import ROWS_AHEAD
from hogwild.engine.llvm.compiler import helper, kernel
from hogwild.engine.llvm.hashing import digest, mix
from hogwild.engine.llvm.intrinsics import prefetch
from hogwild.engine.llvm.vectors import LINE_BYTES

_GLANCES_A_LOOK = 64
_LOW = 0xFFFFFFFF


@helper
def _half_digest(sums: Any) -> int:
    total = digest(sums)
    return int((total ^ total >> 32) & _LOW)


@helper
def _head(address: int, size: int) -> Any:
    if size >= LINE_BYTES:
        return mix(line_at(0, np.int64(0)), line_at(address, np.int64(LINE_BYTES)), np.int64(0))
    return add_run(line_at(0, np.int64(0)), address, np.int64(0), size)


@helper
def _head_print(address: int, size: int) -> int:
    return int(_half_digest(_head(address, size)) | 1)


@helper
def _row_print(address: int, size: int) -> int:
    """Its low half stands for the row's first line alone, and is never UNKNOWN."""
    head = _head(address, size)
    return int(_half_digest(add_run(head, address, np.int64(LINE_BYTES), size)) << 32 | _half_digest(head) | 1)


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
