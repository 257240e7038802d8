"""Finding an entry's elements: a lane's share of them, and where each row lies.

In every kernel, `addresses` says where the model lies in this process, and `descriptor` is one tensor's row of it.
The locations in `entries` are relative to `source` and `target`. There are no bounds checks, so `PayloadLayout`
and `validation` must come first.
"""

from typing import Any, NamedTuple

from hogwild.engine import layout as at
from hogwild.engine.calls.splits import STREAM_OWN_BYTES
from hogwild.engine.compiler.decorators import helper
from hogwild.engine.compiler.intrinsics import words
from hogwild.engine.compiler.vectors import LINE_BYTES
from hogwild.protocol.entries import ACTION, COUNT, HEIGHT, IDS, ROWS, SCATTERED_ROWS, TARGET

ARRAYS = "i8[:, ::1], i8[:, ::1]"  # `addresses` and `entries`, in a kernel's signature
CACHED_ELEMENTS = STREAM_OWN_BYTES // 4
ROWS_AHEAD = 16  # how far prefetching runs ahead


@helper
def gradient_elements(entries: Any) -> int:
    total = 0
    for e in range(len(entries)):
        if entries[e, ACTION] >= 0:
            total += entries[e, COUNT]
    return total


@helper
def lane_part(count: int, start: int, total: int, sliced: bool, lane: int, lanes: int) -> tuple[int, int]:
    """A lane's part of an entry that holds `count` of the `total`, from `start` on. It may be empty.

    If `sliced`, a lane has a slice of every entry. That is how torch splits its work, so a small model's slices are
    already in the right core's cache. Otherwise a lane has one long run of the total.
    """
    if sliced:
        start, total = 0, count
    share = (total // lanes + 64) & ~63
    return max(lane * share - start, 0), min((lane + 1) * share - start, count)


@helper
def slots_of(descriptor: Any, entry: Any, source: int) -> Any:
    """The rows that an entry names. A keyed table's slots follow its ids."""
    return words(source + entry[IDS] + (8 * entry[ROWS] if descriptor[at.HEADER_AT] else 0))


@helper
def origin_of(entry: Any, source: int, position: int) -> int:
    """Which row of an entry's values is for the id at `position`. The ids of one bag may share one."""
    return int(words(source + entry[IDS])[2 * entry[ROWS] + position]) if entry[HEIGHT] == SCATTERED_ROWS else position


@helper
def are_usual_rows(entry: Any, length: int, done: int) -> bool:
    """Spread rows of whole lines and at most one block, from the start of one. They are float32, and have no reply."""
    fits = 4 * length % LINE_BYTES == 0 and 4 * length <= at.BLOCK_BYTES
    return bool(entry[HEIGHT] == SCATTERED_ROWS and fits and done % length == 0)


class RowRange(NamedTuple):
    """The rows that this shard has. A loop keeps one, since `descriptor` would be read again after every store."""

    first: int
    count_less_one: int


@helper
def row_range(descriptor: Any) -> RowRange:
    return RowRange(descriptor[at.FIRST_ROW], descriptor[at.ROW_COUNT] - 1)


@helper
def local_row(shard_rows: RowRange, row: int) -> int:
    """A worker that shares the ids' memory could change them after the check, hence the clamp."""
    return min(max(row - shard_rows.first, 0), shard_rows.count_less_one)


@helper
def row_offset(descriptor: Any, row: int) -> int:
    """In bytes."""
    return int(local_row(row_range(descriptor), row) * descriptor[at.ROW_LENGTH] * descriptor[at.ITEMSIZE])


@helper
def row_target(entry: Any, ids: Any, position: int, row_bytes: int) -> int:
    """Where the row that an entry names at `position` is returned."""
    row = min(max(ids[position], 0), entry[HEIGHT] - 1) if entry[HEIGHT] > 0 else position
    return int(entry[TARGET] + row * row_bytes)
