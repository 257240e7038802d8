"""Finds changes by their values: in a worker's parameters, where `.data` hides an edit from torch's version counter,
and in a server's arrays since their last save.
"""

from typing import Any

import numpy as np

from hogwild.engine.calls.fingerprints import (
    ADDRESS,
    ALWAYS_WHOLE,
    CHANGED,
    COLUMNS,
    FOLLOWED,
    PRINTS,
    SAMPLE,
    SHADOW,
    SIZE,
    STRIDE,
    WHOLE,
    WHOLE_IS_KNOWN,
)
from hogwild.engine.llvm.compiler import helper, kernel, stage
from hogwild.engine.llvm.hashing import digest, mix
from hogwild.engine.llvm.intrinsics import copy, pointer, same_bytes, words
from hogwild.engine.llvm.vectors import LINE_BYTES, load


@helper
def line_at(address: int, size: int) -> Any:
    return load(np.float64(0), address, size)


@helper
def add_run(sums: Any, address: int, start: int, size: int) -> Any:
    """Adds a run's bytes from `start`, which begins a line."""
    whole = max(size & -LINE_BYTES, start)
    for offset in range(start, whole, LINE_BYTES):
        sums = mix(sums, line_at(address + offset, np.int64(LINE_BYTES)), offset >> 6)
    if whole < size:
        sums = mix(sums, line_at(address + whole, size - whole & -8), whole >> 6)
        for offset in range(size & -8, size):  # less than a word
            byte = line_at(0, np.int64(0)) + np.float64(pointer(np.uint8(0), address)[offset])
            sums = mix(sums, byte, offset)
    return sums


@stage
def _whole(address: int, size: int) -> int:
    return int(digest(add_run(line_at(0, np.int64(0)), address, np.int64(0), size)))


@stage
def _sample(address: int, size: int, stride: int) -> int:
    """Always has the first and the last line, where padding rows lie."""
    last = max(size - LINE_BYTES, 0)
    sums = add_run(line_at(0, np.int64(0)), address + last, np.int64(0), size - last)
    for offset in range(0, last, stride):
        sums = mix(sums, line_at(address + offset, np.int64(LINE_BYTES)), offset + 1)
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
