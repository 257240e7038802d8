"""Repairs a model after a process was killed in the middle of a push. `layout.py` describes the journal."""

from collections.abc import Iterable

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls.push import STATE_BITS, PushArgs
from hogwild.engine.memory import Mapping
from hogwild.engine.model import SharedModel
from hogwild.engine.slot import WorkerSlot
from hogwild.protocol.entries import COLUMNS, NO_TARGET
from hogwild.protocol.rules import WEIGHTS


def repair(model: SharedModel, slots: Iterable[WorkerSlot]) -> tuple[int, int]:
    """Closes each open block, so that a retry can go on from there. Returns (open pushes, open blocks)."""
    pushes = blocks = 0
    for slot in slots:
        if slot.phase != at.PHASE_OPEN or not (slot.journal or slot.journal_path.exists()):
            continue
        pushes += 1
        journal = (slot.journal or Mapping(slot.journal_path)).bytes
        for words, claim in zip(model.tensor_words, journal[at.CLAIMS_AT :].view(np.int64), strict=False):
            if claim > words[at.STEP]:
                words[at.STEP] = claim
        for number in range(slot.record[at.LANES]):
            lane = journal[number * at.LANE_BYTES :][: at.LANE_BYTES]
            if lane.view(np.int64)[at.POSITION] & 1:
                _close_block(model, lane)
                blocks += 1
    return pushes, blocks


def finish(slot: WorkerSlot) -> None:
    """Applies the rest of a `journaled` worker's open push, from its push copy. Safe to repeat."""
    push_copy = slot.push_copy
    assert push_copy and slot.journal
    words, figures = push_copy.bytes.view(np.int64), push_copy.bytes.view(np.float64)
    entries = copied_entries(push_copy, words[at.COPY_ENTRY_COUNT])
    groups = figures[at.COPY_ENTRIES_AT // 8 + entries.size :][: words[at.COPY_GROUP_COUNT] * (STATE_BITS + 1)]
    low, high, scale = figures[at.COPY_CLIPPING :][:3].tolist()
    repair(slot.model, [slot])
    push = PushArgs(
        entries=entries, groups=groups.reshape(-1, STATE_BITS + 1), source=push_copy.address, target=NO_TARGET,
        is_checked=True, by_worker=True,
    )  # fmt: skip
    slot.push(push, (low, high, scale), seq=slot.seq, based_on=0)


def push_copy_size(payload_bytes: int, entries: int, groups: int) -> int:
    return at.COPY_ENTRIES_AT + (8 * COLUMNS + 64) * entries + 8 * (STATE_BITS + 1) * groups + payload_bytes


def copied_entries(push_copy: Mapping, count: int) -> np.ndarray:
    return push_copy.bytes[at.COPY_ENTRIES_AT :].view(np.int64)[: count * COLUMNS].reshape(count, COLUMNS)


def _close_block(model: SharedModel, lane: np.ndarray) -> None:
    """Closes a block at its last changed weight, and restores the state beyond that. Safe to repeat.

    If another push changed that weight, the two were racing, and this one loses the elements between. No weight is ever
    restored, so a repair cannot erase another push.
    """
    words = lane.view(np.int64)
    tensor, start = int(words[at.BLOCK_TENSOR]), int(words[at.BLOCK_OFFSET])
    itemsize = model.shard_spec.itemsizes[tensor]
    size = int(words[at.BLOCK_LENGTH]) * itemsize
    saved = lane[at.LANE_HEADER_BYTES :].reshape(-1, at.BLOCK_BYTES)[:, :size]

    def whole(name: str) -> np.ndarray:
        return model.whole((tensor, name)).view(np.uint8)

    def current(name: str) -> np.ndarray:
        return whole(name)[start : start + size]

    changed = np.flatnonzero(current(WEIGHTS) != saved[0])
    done = int(changed[-1]) // itemsize + 1 if len(changed) else 0
    row, within = divmod(start, model.shard_spec.row_lengths[tensor] * itemsize)
    for position, state in enumerate(model.spec.rule_record.states, 1):
        if not words[at.BLOCK_ARRAYS] >> position & 1:
            continue
        if not state.by_row:
            current(state.name)[done * itemsize :] = saved[position, done * itemsize :]
        elif not (done or within):
            whole(state.name)[row * itemsize :][:itemsize] = saved[position, :itemsize]
    words[at.POSITION] += 2 * done - 1
