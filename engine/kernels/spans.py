"""Finding an entry's elements: which of them a lane has, and where each row lies.

Kernels have no bounds checks, so `PayloadLayout` and `validation` must have checked the entries.
"""

from typing import Any, NamedTuple

from hogwild.engine import layout as at
from hogwild.engine.calls.splits import STREAM_OWN_BYTES
from hogwild.engine.compiler.decorators import helper
from hogwild.engine.compiler.intrinsics import words
from hogwild.engine.compiler.vectors import LINE_BYTES
from hogwild.engine.rules.common import Step
from hogwild.protocol.entries import ACTION, COUNT, HEIGHT, IDS, ROWS, SCATTERED_ROWS, TARGET, Clipping

CACHED_ELEMENTS = STREAM_OWN_BYTES // 4
ROWS_AHEAD = 16  # how many rows ahead to prefetch


class Span(NamedTuple):
    """The elements of one entry that one lane is to apply."""

    entry: Any
    descriptor: Any  # of its tensor
    first: int
    last: int  # exclusive
    source: int
    target: int
    offsets_at: int  # where the entry's look-ahead offsets go, or zero
    streams_reply: bool
    lane_at: int  # this lane's part of the journal, or zero
    position: int  # the number that the journal gives to the entry's element 0
    pins_at: int  # this lane's pins, for a keyed table


class Update(NamedTuple):
    """How a gradient changes the weights."""

    rule: int
    step: Step
    clipping: Clipping


@helper
def gradient_elements(entries: Any) -> int:
    total = 0
    for e in range(len(entries)):
        if entries[e, ACTION] >= 0:
            total += entries[e, COUNT]
    return total


@helper
def lane_part(count: int, start: int, total: int, sliced: bool, lane: int, lanes: int) -> tuple[int, int]:
    """Returns a lane's range of an entry's `count` elements, which begin at `start` of the `total`. It may be empty.

    If `sliced`, a lane has a slice of every entry. torch splits its work the same way, so a small model's slices are
    already in the right core's cache. Otherwise a lane has one long run of the total.
    """
    if sliced:
        start, total = 0, count
    share = (total // lanes + 64) & ~63
    return max(lane * share - start, 0), min((lane + 1) * share - start, count)


@helper
def slots_of(descriptor: Any, entry: Any, source: int) -> Any:
    """Returns the row numbers of an entry: its ids, or for a keyed table the slots that are stored after them."""
    return words(source + entry[IDS] + (8 * entry[ROWS] if descriptor[at.HEADER_AT] else 0))


@helper
def origin_of(entry: Any, source: int, position: int) -> int:
    """Returns the row of an entry's values that belongs to the id at `position`. The ids of a bag may share a row."""
    return int(words(source + entry[IDS])[2 * entry[ROWS] + position]) if entry[HEIGHT] == SCATTERED_ROWS else position


@helper
def are_usual_rows(entry: Any, length: int, done: int) -> bool:
    """Whether the fast loop applies: scattered rows of whole cache lines, each within a block, starting at a row.

    Scattered rows are always float32, and have no reply.
    """
    fits = 4 * length % LINE_BYTES == 0 and 4 * length <= at.BLOCK_BYTES
    return bool(entry[HEIGHT] == SCATTERED_ROWS and fits and done % length == 0)


class RowRange(NamedTuple):
    """The rows that this shard has. Loops take this copy, since they would reload the descriptor after each store."""

    first: int
    count_less_one: int


@helper
def row_range(descriptor: Any) -> RowRange:
    return RowRange(descriptor[at.FIRST_ROW], descriptor[at.ROW_COUNT] - 1)


@helper
def local_row(shard_rows: RowRange, row: int) -> int:
    """Clamps the row, since a worker that shares the ids' memory could change them after they are checked."""
    return min(max(row - shard_rows.first, 0), shard_rows.count_less_one)


@helper
def row_offset(descriptor: Any, row: int) -> int:
    """Returns where a row begins in the tensor's arrays, in bytes."""
    return int(local_row(row_range(descriptor), row) * descriptor[at.ROW_LENGTH] * descriptor[at.ITEMSIZE])


@helper
def row_target(entry: Any, ids: Any, position: int, row_bytes: int) -> int:
    """Returns where the reply for the row at `position` goes."""
    row = min(max(ids[position], 0), entry[HEIGHT] - 1) if entry[HEIGHT] > 0 else position
    return int(entry[TARGET] + row * row_bytes)
