"""A lane's record of how far it has got. `engine/layout.py` describes it, and `engine/repair.py` reads it."""

from hogwild.engine import layout as at
from hogwild.engine.compiler.decorators import helper
from hogwild.engine.compiler.intrinsics import copy, fence, words
from hogwild.engine.kernels.spans import Span
from hogwild.protocol.entries import TENSOR


@helper
def begin_entry(span: Span, arrays: int) -> None:
    """Notes which tensor the next blocks are in. `arrays` has a bit for each of its arrays that they change."""
    if span.lane_at:
        lane = words(span.lane_at)
        lane[at.BLOCK_TENSOR], lane[at.BLOCK_ARRAYS] = span.entry[TENSOR], arrays


@helper
def open_block(span: Span, done: int, count: int, offset: int, size: int, arrays: int) -> None:
    """Saves what the entry's next `count` elements will overwrite: `size` bytes at `offset` in each of `arrays`."""
    if not span.lane_at:
        return
    lane = words(span.lane_at)
    lane[at.BLOCK_OFFSET], lane[at.BLOCK_LENGTH] = offset, count
    for array in range(4):
        if arrays >> array & 1:
            saved = span.lane_at + at.LANE_HEADER_BYTES + array * at.BLOCK_BYTES
            if size == at.BLOCK_BYTES:
                copy(saved, span.descriptor[array] + offset, at.BLOCK_BYTES)  # a constant size is unrolled
            else:
                copy(saved, span.descriptor[array] + offset, size)
    fence()
    lane[at.POSITION] = 2 * (span.position + done) + 1
    fence()


@helper
def close_block(span: Span, done: int) -> None:
    """Records that the entry's elements before `done` have been applied."""
    if span.lane_at:
        fence()
        words(span.lane_at)[at.POSITION] = 2 * (span.position + done)
        fence()
