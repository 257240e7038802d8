"""Stores and edits that a kill cuts short. Their worker may have died too, so the next server finishes them.

While one is being applied, its slot's file `redo-N` holds the length of its header, the header, and the payload.
"""

import contextlib
import logging
from collections.abc import Mapping

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.memory import Allocator
from hogwild.engine.model import SharedModel
from hogwild.engine.slot import WorkerSlot
from hogwild.protocol import codec
from hogwild.protocol.errors import HogwildError, LimitError
from hogwild.protocol.messages import Edit, Store
from hogwild.protocol.payload import padded
from hogwild.server import arrays

log = logging.getLogger("hogwild")


def _apply(allocator: Allocator, slot: WorkerSlot, message: Store | Edit, payload: np.ndarray) -> None:
    if isinstance(message, Store):
        arrays.store(allocator, slot.model, message, payload)
    else:
        arrays.edit(allocator, slot.model, message, payload)
    slot.settle(message.seq)


def write(allocator: Allocator, slot: WorkerSlot, message: Store | Edit, payload: np.ndarray) -> None:
    if isinstance(message, Edit) and all(each.repeated for each in message.edits):  # the next step makes it again
        return _apply(allocator, slot, message, payload)
    path, header = slot.model.folder / f"redo-{slot.index}", codec.encode(message)
    start = 8 + padded(len(header))

    def keep(values: np.ndarray) -> None:
        kept = allocator.allocate(path, start + len(values), "a copy of the new weights").bytes
        kept[8:][: len(header)], kept[start:] = np.frombuffer(header, np.uint8), values
        kept[:8].view(np.int64)[0] = len(header)  # last, since it says that the rest is there

    try:
        with contextlib.suppress(LimitError):
            keep(payload)
            return _apply(allocator, slot, message, payload)
        path.unlink(missing_ok=True)  # the write itself may need its room
        with contextlib.suppress(LimitError):
            keep(payload[:0])
        return _apply(allocator, slot, message, payload)
    finally:
        path.unlink(missing_ok=True)


def finish(allocator: Allocator, model: SharedModel, slots: Mapping[int, WorkerSlot]) -> None:
    for path in model.folder.glob("redo-*"):
        kept = np.fromfile(path, np.uint8)
        if len(kept) >= 8 and (length := int(kept[:8].view(np.int64)[0])):
            message, payload = codec.decode_request(kept[8:][:length].tobytes()), kept[8 + padded(length) :]
            assert isinstance(message, Store | Edit)
            if (slot := slots.get(message.worker)) and slot.seq < message.seq:
                _finish_one(allocator, slot, message, payload)
        path.unlink()


def _finish_one(allocator: Allocator, slot: WorkerSlot, message: Store | Edit, payload: np.ndarray) -> None:
    if len(payload) == message.size:
        with contextlib.suppress(HogwildError):  # it would have been refused before any of it was written
            _apply(allocator, slot, message, payload)
            log.info("finished a publish or an edit of model %r that a kill had cut short", slot.model.name)
        return
    slot.model.add(at.ALL_PARTIAL)
    log.warning(
        "a publish or an edit of model %r was cut short, with no room to keep a copy. Unless its worker sends it again,"
        " the weights are part old and part new: publish again, or roll back",
        slot.model.name,
    )
