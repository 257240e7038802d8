"""A redo log for stores and edits. If a kill cuts one short, the next server finishes it, even if its worker died.

While one is being applied, its slot's file `redo-N` holds the length of its header, a merge's progress, the header, and
the payload. If shared memory has no room for it, `redo-N` is a link to such a file in the run's folder.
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
from hogwild.protocol.folders import make_folder
from hogwild.protocol.messages import Edit, Store
from hogwild.protocol.payload import padded
from hogwild.server import arrays
from hogwild.server.tables.tables import Tables

log = logging.getLogger("hogwild")

_HEADER_AT = 8 + 8 * PROGRESS_WORDS


def apply(
    allocator: Allocator,
    model: SharedModel,
    tables: Tables,
    message: Store | Edit,
    payload: np.ndarray,
    file: np.ndarray,
) -> None:
    if isinstance(message, Store):
        arrays.store(allocator, model, tables, message, payload)
    else:
        arrays.edit(allocator, model, message, payload, file[8:_HEADER_AT].view(np.int64))
    model.add(at.WRITES)


def read_log(file: np.ndarray) -> tuple[Store | Edit | None, np.ndarray]:
    """Returns the message and its payload. The message is None if a kill came before the file was complete."""
    if len(file) < _HEADER_AT or not (length := int(file[:8].view(np.int64)[0])):
        return None, file[:0]
    message = codec.decode_request(file[_HEADER_AT:][:length].tobytes())
    assert isinstance(message, Store | Edit)
    return message, file[_HEADER_AT + padded(length) :]


def map_log(path: Path) -> np.ndarray:
    return Mapping(path).bytes if path.exists() and path.stat().st_size else np.zeros(0, np.uint8)


def new_log(allocator: Allocator, path: Path, message: Store | Edit, payload: np.ndarray) -> np.ndarray:
    header = codec.encode(message)
    start = _HEADER_AT + padded(len(header))
    path.unlink(missing_ok=True)
    file = allocator.allocate(path, start + len(payload), "a copy of the new weights").bytes
    file[_HEADER_AT:][: len(header)], file[start:] = np.frombuffer(header, np.uint8), payload
    file[:8].view(np.int64)[0] = len(header)  # last, since it marks the file as complete
    return file


def _remove(path: Path) -> None:
    for each in (path, path.resolve()):
        each.unlink(missing_ok=True)


def write(
    allocator: Allocator, directory: Path, slot: WorkerSlot, tables: Tables, message: Store | Edit, payload: np.ndarray
) -> None:
    path = slot.model.folder / f"redo-{slot.index}"

    def apply_with(file: np.ndarray) -> None:
        apply(allocator, slot.model, tables, message, payload, file)
        slot.record_outcome(message.seq)

    try:
        with contextlib.suppress(LimitError):  # the write itself raises this only before it has changed anything
            return apply_with(new_log(allocator, path, message, payload))
        path.unlink(missing_ok=True)
        make_folder(directory)
        try:
            file = new_log(
                Allocator(directory), on_disk := directory / f"{path.parent.name}.{path.name}", message, payload
            )
        except LimitError:
            raise LimitError(
                f"neither shared memory nor {directory} has room for a copy of the new weights; nothing was applied"
            ) from None
        path.symlink_to(on_disk)
        return apply_with(file)
    finally:
        with contextlib.suppress(OSError):  # the outcome is recorded, so one that stays is never applied again
            _remove(path)


def finish(allocator: Allocator, model: SharedModel, tables: Tables, slots: dict[int, WorkerSlot]) -> None:
    for path in [path for path in model.folder.iterdir() if path.name.startswith("redo-")]:
        if not path.exists():
            model.add(at.ALL_PARTIAL)
            log.warning("a publish or an edit of model %r was cut short, and its copy has been deleted", model.name)
        message, payload = read_log(file := map_log(path))
        if message and (slot := slots.get(message.worker)) and slot.seq < message.seq:
            with contextlib.suppress(HogwildError):  # it would have been refused before any of it was written
                apply(allocator, model, tables, message, payload, file)
                slot.record_outcome(message.seq)
                log.info("finished a publish or an edit of model %r that a kill had cut short", model.name)
        _remove(path)
