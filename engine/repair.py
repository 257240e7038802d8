"""Makes a model whole after its server was killed, before anything is served."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.memory import Mapping
from hogwild.engine.model import SharedModel
from hogwild.engine.slot import WorkerSlot
from hogwild.protocol.rules import WEIGHTS


class _Block(NamedTuple):
    lane: np.ndarray  # its bytes in the journal
    words: np.ndarray
    tensor: int
    start: int  # bytes into the tensor
    stop: int


def repair(model: SharedModel, slots: Iterable[WorkerSlot]) -> tuple[int, int]:
    """Undoes each open block, so that a retry can go on from there. Returns (open pushes, open blocks).

    A block that raced another writer is left as it stands and counted as done: undoing it would erase
    the other's writes, or apply its own twice. That loses no more than the race could have.
    """
    pushes, blocks = 0, []
    for slot in slots:
        if slot.phase != at.PHASE_OPEN or not slot.journal_path.exists():
            continue
        pushes += 1
        journal = Mapping(slot.journal_path).bytes
        for words, claim in zip(model.tensor_words, journal[at.CLAIMS_AT :].view(np.int64), strict=False):
            if claim > words[at.STEP]:
                words[at.STEP] = claim
        for number in range(slot.record[at.LANES]):
            lane = journal[number * at.LANE_BYTES :][: at.LANE_BYTES]
            words = lane.view(np.int64)
            if words[at.POSITION] & 1:
                tensor, start = int(words[at.BLOCK_TENSOR]), int(words[at.BLOCK_OFFSET])
                size = int(words[at.BLOCK_LENGTH]) * model.share.itemsizes[tensor]
                blocks.append(_Block(lane, words, tensor, start, start + size))
    for block in blocks:
        if _raced(model, block, blocks):
            block.words[at.POSITION] += 2 * block.words[at.BLOCK_LENGTH] - 1
        else:
            _undo(model, block)
            block.words[at.POSITION] -= 1
    return pushes, len(blocks)


def _raced(model: SharedModel, block: _Block, blocks: list[_Block]) -> bool:
    if model.tensor_words[block.tensor][at.DIRECT_WRITES] != block.words[at.BLOCK_DIRECT_WRITES]:
        return True
    return any(
        other is not block and other.tensor == block.tensor and other.start < block.stop and block.start < other.stop
        for other in blocks
    )


def _undo(model: SharedModel, block: _Block) -> None:
    for position, name in enumerate((WEIGHTS, *model.spec.rule_record.state_names)):
        if block.words[at.BLOCK_ARRAYS] >> position & 1:
            saved = block.lane[at.LANE_HEADER_BYTES + position * at.BLOCK_BYTES :][: block.stop - block.start]
            model.arrays[block.tensor, name].view(np.uint8)[block.start : block.stop] = saved
