"""Turns a lookup's gradient, which has a row for each bag, into a row for each distinct id. Compiled with `bags`."""

from typing import Any, NamedTuple

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls.arguments import (
    Addresses,
    Float32Rows,
    Int64s,
)
from hogwild.engine.calls.bags import Gradients, LookupArgs
from hogwild.engine.calls.faults import BAD_GRADIENT
from hogwild.engine.calls.push import PushArgs
from hogwild.engine.calls.splits import Split
from hogwild.engine.compiler.decorators import helper, kernel, noinline
from hogwild.engine.compiler.intrinsics import (
    FLUSH_DENORMALS,
    address_of,
    copy,
    fetch_add,
    mix,
    swap_float_mode,
    words,
    zeroed_stack,
)
from hogwild.engine.compiler.lanes import run_lanes
from hogwild.engine.compiler.vectors import LINE_BYTES, any_nan, load
from hogwild.engine.kernels import index
from hogwild.engine.kernels.pooled import add_row, clear, members, prefetch_row, weight_of
from hogwild.engine.kernels.records import load_record, store_record
from hogwild.engine.kernels.spans import ROWS_AHEAD
from hogwild.protocol.entries import (
    ACTION,
    COUNT,
    HEIGHT,
    IDS,
    NO_TARGET,
    ROWS,
    SCATTERED_ROWS,
    SOURCE,
    SOURCE_TYPE,
    STORED,
    TARGET,
    TENSOR,
)


class _Gradient(NamedTuple):
    lookup: LookupArgs
    found: Any  # what `pool` left for the same ids, or an empty array
    split: Split


class _Sums(NamedTuple):
    """Where a gradient's sums go. The ids of a bag share a row of them, unless they repeat or are weighted."""

    places_at: int  # for each id, its number among the distinct ids
    distinct: int  # how many there are
    origins_at: int  # for each distinct id, the row of the sums that it gets
    rows_at: int
    shared: int  # how many of the first rows are shared: one for each bag, or none


@noinline
def _gather_lane(source: int, stride: int, into: Any, lane: int, lanes: int) -> int:
    size, target = 4 * into.shape[1], address_of(into)
    for row in range(len(into) * lane // lanes, len(into) * (lane + 1) // lanes):
        prefetch_row(source + (row + ROWS_AHEAD) * stride, size)
        prefetch_row(target + (row + ROWS_AHEAD) * size, size)
        copy(target + row * size, source + row * stride, size)
    return -1


@kernel
def gather(source: int, stride: int, into: Float32Rows, split: Split) -> None:
    """Copies rows that lie `stride` bytes apart, as those in a slice of a concatenation's gradient do."""
    run_lanes(split, _gather_lane, (source, stride, into))


@noinline
def _group(ids: Any, work: Any) -> int:
    """Returns the number of distinct ids.

    `work` gets each id's number among them, followed by the distinct ids in the order that they first appear.
    """
    count, bits, distinct = len(ids), 4, 0
    while 1 << bits < 4 * count:
        bits += 1
    places, found = words(address_of(work)), words(address_of(work) + 8 * count)
    cells_at, mask = address_of(work) + 16 * count, (1 << bits) - 1
    cells = index.cells_at(cells_at)
    clear(cells_at, 4 << bits)
    for i in range(count):
        id_ = ids[i]
        position = mix(id_) >> 64 - bits & mask
        while cells[position] and found[np.int64(cells[position]) - 1] != id_:
            position = position + 1 & mask
        if not cells[position]:
            found[distinct], distinct = id_, distinct + 1
            cells[position] = distinct
        places[i] = np.int64(cells[position]) - 1
    return distinct


@kernel
def group(ids: Int64s, work: Int64s) -> int:
    """`work` has room for six words an id, and eight more."""
    return int(_group(ids, work))


@helper
def _place_sums(lookup: LookupArgs, sums: _Sums) -> int:
    """Gives each id its bag's shared row, or a row of its own if it repeats. Returns the number of rows in use."""
    places, origins, shared = words(sums.places_at), words(sums.origins_at), sums.shared
    begun, used = 0, shared
    for bag in range(shared):
        first, last = members(lookup, bag)
        for i in range(first, last):
            if places[i] == begun:
                origins[begun], begun = bag, begun + 1
            elif origins[places[i]] < shared:
                origins[places[i]], used = used, used + 1
    return used


@noinline
def _add_up_lane(lookup: LookupArgs, sums: _Sums, used: int, lane: int, lanes: int) -> int:
    """Each lane has some of the sums, and adds to them in the ids' order, so any split gives the same result."""
    values, sums_at, shared = lookup.values, sums.rows_at, sums.shared
    size, places, origins, begun = 4 * values.shape[1], words(sums.places_at), words(sums.origins_at), 0
    low, high = shared + (used - shared) * lane // lanes, shared + (used - shared) * (lane + 1) // lanes
    first_shared, last_shared = shared * lane // lanes, shared * (lane + 1) // lanes
    float_mode, check = swap_float_mode(FLUSH_DENORMALS), load(np.float32(0), 0, 0)
    for bag in range(first_shared, last_shared):
        (first, last), row = members(lookup, bag), address_of(values) + bag * size
        if first < last:
            weight = weight_of(lookup, first, last - first)
            check = check + add_row(sums_at + bag * size, row, size, weight, np.bool_(False))
    for bag in range(len(values) if low < high else 0):
        (first, last), row = members(lookup, bag), address_of(values) + bag * size
        for i in range(first, last):
            place = places[i]
            adds, begun = place < begun, max(begun, place + 1)
            if low <= origins[place] < high:
                to = sums_at + origins[place] * size
                prefetch_row(row + ROWS_AHEAD * size, size)
                prefetch_row(to + ROWS_AHEAD * size, size)
                check = check + add_row(to, row, size, weight_of(lookup, i, last - first), adds)
    swap_float_mode(float_mode)
    return 0 if any_nan(check) else -1


@noinline
def _add_up(lookup: LookupArgs, sums: _Sums, split: Split) -> bool:
    """Writes the origins and the rows. Returns whether the square of every sum is finite."""
    for row in range(0 if sums.shared else sums.distinct):
        words(sums.origins_at)[row] = row
    used = _place_sums(lookup, sums) if sums.shared else sums.distinct
    return bool(run_lanes(split, _add_up_lane, (lookup, sums, used)) == -1)


@kernel
def add_up(lookup: LookupArgs, split: Split, *, places: Int64s, rows: Float32Rows, work: Int64s) -> bool:
    """`places` is from `group`. `rows` gets a sum for each distinct id, and `work` has a word for each."""
    sums = _Sums(
        places_at=address_of(places), distinct=len(rows), origins_at=address_of(work),
        rows_at=address_of(rows), shared=0,
    )  # fmt: skip
    return bool(_add_up(lookup, sums, split))


@noinline
def _scatter_one(addresses: Any, push: PushArgs, gradient: _Gradient, work: Any, used_at: int, end: int) -> int:
    """Takes its room from the address in the word at `used_at`. Returns the fault or -1."""
    lookup, found, split = gradient
    entries, source, tensor, bags = push.entries, push.source, lookup.tensor, len(lookup.values)
    descriptor, number, count = addresses[tensor], 0, len(lookup.ids)
    while entries[number, TENSOR] != tensor or entries[number, ACTION] < 0:
        number += 1
    rows = _group(lookup.ids, work) if bags else 0
    shared = bags if lookup.pooling and not len(lookup.weights) and bags < rows else 0
    sums_from = 24 * rows + LINE_BYTES - 1 & -LINE_BYTES
    size = sums_from + (shared + min(rows, count - rows) if shared else rows) * 4 * descriptor[at.ROW_LENGTH]
    start = fetch_add(used_at, size + LINE_BYTES - 1 & -LINE_BYTES)
    if start + size > end:
        return -1
    copy(start, address_of(work) + 8 * count, 8 * rows)
    sums = _Sums(
        places_at=address_of(work),
        distinct=rows,
        origins_at=start + 16 * rows,
        rows_at=start + sums_from,
        shared=shared,
    )
    if not _add_up(lookup, sums, split):
        return 4 * number + BAD_GRADIENT
    if descriptor[at.HEADER_AT] and rows and index.are_current(descriptor, found, count):
        for i in range(count):
            words(start)[rows + work[i]] = found[i]
        index.find_rest(descriptor, start, start + 8 * rows, rows)
    elif descriptor[at.HEADER_AT]:
        index.find_in_lanes(descriptor, start, start + 8 * rows, rows, split)
    entry = entries[number]
    entry[ROWS], entry[COUNT], entry[HEIGHT], entry[TARGET] = (
        rows,
        rows * descriptor[at.ROW_LENGTH],
        SCATTERED_ROWS,
        NO_TARGET,
    )
    entry[IDS], entry[SOURCE], entry[SOURCE_TYPE] = start - source, sums.rows_at - source, STORED
    return -1


@noinline
def _scatter_lane(
    addresses: Any, push: PushArgs, like: _Gradient, listed: Any, work: Any, counts_at: int, end: int, lane: int,
    lanes: int,
) -> int:  # fmt: skip
    """Takes gradients until none is left."""
    own, least = work[len(work) // lanes * lane :], -1
    while True:
        number = fetch_add(counts_at, 1)
        if number >= len(listed):
            return least
        fault = _scatter_one(addresses, push, load_record(like, address_of(listed[number])), own, counts_at + 8, end)
        least = fault if least < 0 or 0 <= fault < least else least


@kernel
def list_gradient(lookup: LookupArgs, found: Int64s, split: Split, listed: Gradients, number: int) -> bool:
    """For `scatter`, until when the arrays must live. False if a row of `listed` is too short."""
    return bool(store_record(address_of(listed[number]), 8 * listed.shape[1], _Gradient(lookup, found, split)))


@kernel
def scatter(
    addresses: Addresses, push: PushArgs, like: LookupArgs, listed: Gradients, work: Int64s, split: Split, *,
    start: int, end: int,
) -> tuple[int, int]:  # fmt: skip
    """Makes each gradient into its tensor's entry: the distinct ids, their slots, their sums' origins, and the sums.

    They are written from the address `start`, except any that would pass `end`. Returns the fault or -1, and their end.
    `like` is any lookup. Each lane has an equal part of `work`, which must be enough to `group` any gradient's ids.
    """
    counts_at = zeroed_stack(16)  # how many gradients have been taken, and where the room that they took ends
    words(counts_at)[1] = start + LINE_BYTES - 1 & -LINE_BYTES
    args = addresses, push, _Gradient(like, work, split), listed, work, counts_at, end
    return run_lanes(split, _scatter_lane, args), words(counts_at)[1]
