"""A lane's record of how far it has got, from which `repair.py` goes on after a kill."""

from typing import Any

from hogwild.engine import layout as at
from hogwild.engine.compiler.decorators import helper
from hogwild.engine.compiler.intrinsics import copy, fence, words


@helper
def open_block(lane_at: int, descriptor: Any, offset: int, size: int, arrays: int, position: int, n: int) -> None:
    """Saves what the next block will overwrite."""
    lane = words(lane_at)
    lane[at.BLOCK_OFFSET], lane[at.BLOCK_LENGTH] = offset, n
    for array in range(4):
        if arrays >> array & 1:
            saved = lane_at + at.LANE_HEADER_BYTES + array * at.BLOCK_BYTES
            if size == at.BLOCK_BYTES:
                copy(saved, descriptor[array] + offset, at.BLOCK_BYTES)  # unrolled
            else:
                copy(saved, descriptor[array] + offset, size)
    fence()
    lane[at.POSITION] = 2 * position + 1
    fence()


@helper
def close_block(lane_at: int, position: int) -> None:
    fence()
    words(lane_at)[at.POSITION] = 2 * position
    fence()
