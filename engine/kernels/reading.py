"""Copying weights out of the arena."""

from typing import Any, NamedTuple

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls.arguments import (
    Addresses,
    Entries,
)
from hogwild.engine.calls.faults import BAD_ROWS
from hogwild.engine.calls.splits import Split
from hogwild.engine.compiler.decorators import kernel, noinline
from hogwild.engine.compiler.intrinsics import copy, prefetch, words
from hogwild.engine.compiler.lanes import run_lanes
from hogwild.engine.kernels import validation
from hogwild.engine.kernels.conversion import copy_as, size_as
from hogwild.engine.kernels.spans import ROWS_AHEAD, row_offset, row_target
from hogwild.protocol.entries import (
    ACTION,
    BASE_SHIFT,
    COUNT,
    IDS,
    NO_TARGET,
    READ,
    ROWS,
    STORED,
    TARGET,
    TARGET_TYPE,
    TENSOR,
    WHOLE,
)


class Read(NamedTuple):
    entries: Any
    source: int  # for their ids
    target: int
    all_entries: bool  # or only those whose action is READ


@noinline
def read(addresses: Any, request: Read, lane: int, lanes: int) -> int:
    """Copies a lane's part of the entries' weights to their targets, and to any base copies."""
    entries, source, target, all_entries = request
    for e in range(len(entries)):
        entry = entries[e]
        if not (all_entries or entry[ACTION] == READ) or entry[TARGET] == NO_TARGET:
            continue
        descriptor, rows, own_type, shift = addresses[entry[TENSOR]], entry[ROWS], entry[TARGET_TYPE], entry[BASE_SHIFT]
        if rows == WHOLE:
            if e % lanes == lane:
                size = entry[COUNT] * descriptor[at.ITEMSIZE]
                copy_as(target + entry[TARGET], own_type, descriptor[at.WEIGHTS_AT], np.int64(STORED), size)
                if shift:
                    copy(target + entry[TARGET] + shift, target + entry[TARGET], size_as(size, own_type))
            continue
        ids, size = words(source + entry[IDS]), descriptor[at.ROW_LENGTH] * descriptor[at.ITEMSIZE]
        own_size = size_as(size, own_type)
        for row in range(rows * lane // lanes, rows * (lane + 1) // lanes):
            later = min(row + ROWS_AHEAD, rows - 1)
            for line in range(0, min(size, 512), 64):
                prefetch(descriptor[at.WEIGHTS_AT] + row_offset(descriptor, ids[later]) + line)
                prefetch(target + row_target(entry, ids, later, own_size) + line)
            weights = descriptor[at.WEIGHTS_AT] + row_offset(descriptor, ids[row])
            into = target + row_target(entry, ids, row, own_size)
            copy_as(into, own_type, weights, np.int64(STORED), size)
            if shift:
                copy(into + shift, into, own_size)
    return -1


@kernel
def pull(addresses: Addresses, entries: Entries, split: Split, *, source: int, target: int) -> int:
    """Checks the row ids and, unless `target` is NO_TARGET, reads every entry. Returns the fault, or -1."""
    for e in range(len(entries)):
        if validation.bad_rows(addresses[entries[e, TENSOR]], entries[e], source):
            return 4 * e + BAD_ROWS
    if target != NO_TARGET:
        run_lanes(split, read, (addresses, Read(entries, source=source, target=target, all_entries=True)))
    return -1
