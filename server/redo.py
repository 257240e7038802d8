"""A redo log for stores and edits. If a kill cuts one short, the next server finishes it, even if its worker died.

While one is being applied, its slot's file `redo-N` holds the length of its header, a merge's progress, the header, and
the payload. If there is no room for the payload, the progress still keeps a retry from merging an element twice.
"""

import contextlib
import logging
from pathlib import Path

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls.merging import PROGRESS_WORDS
from hogwild.engine.memory import Allocator, Mapping
from hogwild.engine.model import SharedModel
from hogwild.engine.slot import WorkerSlot
from hogwild.protocol import codec
from hogwild.protocol.errors import HogwildError, LimitError
from hogwild.protocol.messages import Edit, Store
from hogwild.protocol.payload import padded
from hogwild.server import arrays

log = logging.getLogger("hogwild")

_HEADER_AT = 8 + 8 * PROGRESS_WORDS


def _apply(
    allocator: Allocator, slot: WorkerSlot, message: Store | Edit, payload: np.ndarray, file: np.ndarray
) -> None:
    if isinstance(message, Store):
        arrays.store(allocator, slot.model, message, payload)
    else:
        arrays.edit(allocator, slot.model, message, payload, file[8:_HEADER_AT].view(np.int64))
    slot.record_outcome(message.seq)


def _read(file: np.ndarray) -> tuple[Store | Edit | None, np.ndarray]:
    """Returns the message and its payload. The message is None if a kill came before the file was complete."""
    if len(file) < _HEADER_AT or not (length := int(file[:8].view(np.int64)[0])):
        return None, file[:0]
    message = codec.decode_request(file[_HEADER_AT:][:length].tobytes())
    assert isinstance(message, Store | Edit)
    return message, file[_HEADER_AT + padded(length) :]


def _map(path: Path) -> np.ndarray:
    return Mapping(path).bytes if path.exists() and path.stat().st_size else np.zeros(0, np.uint8)


def write(allocator: Allocator, slot: WorkerSlot, message: Store | Edit, payload: np.ndarray) -> None:
    path, header = slot.model.folder / f"redo-{slot.index}", codec.encode(message)
    start = _HEADER_AT + padded(len(header))

    def log_with(values: np.ndarray) -> np.ndarray:
        path.unlink(missing_ok=True)
        file = allocator.allocate(path, start + len(values), "a copy of the new weights").bytes
        file[_HEADER_AT:][: len(header)], file[start:] = np.frombuffer(header, np.uint8), values
        file[:8].view(np.int64)[0] = len(header)  # last, since it marks the file as complete
        return file

    try:
        begun, _ = _read(file := _map(path))
        if begun and (begun.worker, begun.seq) == (message.worker, message.seq):
            return _apply(allocator, slot, message, payload, file)
        with contextlib.suppress(LimitError):  # the write itself raises this only before it has changed anything
            return _apply(allocator, slot, message, payload, log_with(payload))
        file = np.zeros(_HEADER_AT, np.uint8)
        with contextlib.suppress(LimitError):
            file = log_with(payload[:0])
        return _apply(allocator, slot, message, payload, file)
    finally:
        path.unlink(missing_ok=True)


def finish(allocator: Allocator, model: SharedModel, slots: dict[int, WorkerSlot]) -> None:
    for path in model.folder.glob("redo-*"):
        message, payload = _read(file := _map(path))
        slot = slots.get(message.worker) if message else None
        if message and slot and slot.seq < message.seq:
            if len(payload) < message.size:
                model.add(at.ALL_PARTIAL)
                log.warning(
                    "a publish or an edit of model %r was cut short, with no room to keep a copy. Unless its worker"
                    " sends it again, the weights are part old and part new: publish again, or roll back",
                    model.name,
                )
                continue
            with contextlib.suppress(HogwildError):  # it would have been refused before any of it was written
                _apply(allocator, slot, message, payload, file)
                log.info("finished a publish or an edit of model %r that a kill had cut short", model.name)
        path.unlink()
