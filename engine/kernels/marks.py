"""Sets the marks of what has been written. `engine/layout.py` gives their order."""

from typing import Any

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.compiler.decorators import helper, noinline
from hogwild.engine.compiler.intrinsics import fence, pointer, prefetch, words
from hogwild.engine.kernels.index import NO_SLOT
from hogwild.engine.kernels.spans import local_row, row_range, slots_of
from hogwild.protocol.entries import ACTION, COUNT, READ, ROWS, TENSOR, WHOLE

_ROWS_AHEAD = 48


@noinline
def mark_rows(descriptor: Any, slots: Any, count: int) -> None:
    marks, blocks = pointer(np.uint8(0), descriptor[at.MARKS_AT]), pointer(np.uint8(0), descriptor[at.BLOCK_MARKS_AT])
    shard_rows, marks_at = row_range(descriptor), descriptor[at.MARKS_AT] - descriptor[at.FIRST_ROW]
    fence()
    for i in range(count):
        prefetch(marks_at + slots[min(i + _ROWS_AHEAD, count - 1)])
        if slots[i] != NO_SLOT:
            row = local_row(shard_rows, slots[i])
            marks[row] = 1
            fence()
            blocks[row >> at.MARK_BLOCK_BITS] = 1
    fence()
    words(descriptor[at.WORDS_AT])[at.ROWS_MARK] = 1


@helper
def mark_push(addresses: Any, entries: Any, source: int) -> None:
    fence()
    for e in range(len(entries)):
        entry, descriptor = entries[e], addresses[entries[e, TENSOR]]
        if entry[ACTION] == READ or not entry[COUNT]:
            continue
        if entry[ROWS] != WHOLE and descriptor[at.MARKS_AT]:
            mark_rows(descriptor, slots_of(descriptor, entry, source), entry[ROWS])
        else:
            words(descriptor[at.WORDS_AT])[at.WHOLE_MARK] = 1
