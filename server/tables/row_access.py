"""Listing, reading and writing a table's rows, other than by lookups and pushes."""

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.keyed import IDS
from hogwild.engine.model import SharedModel
from hogwild.protocol import limits
from hogwild.protocol.errors import LimitError, ProtocolError
from hogwild.protocol.lookups import FREE_ID, too_much_to_read
from hogwild.protocol.messages import FindRows, ListRows
from hogwild.protocol.rows import ASSIGN, DELETE, REPLACE, UPDATE, RowWrite
from hogwild.server.tables.admission import Admission
from hogwild.server.tables.slots import Slots


def check_keyed(shared: SharedModel, index: int) -> None:
    shared.shard_spec.check_index(index, "tensor")
    if index not in shared.keyed:
        raise ProtocolError(f"tensor {shared.spec.tensors[index].name!r} is not a keyed table")


def listed(slots: Slots, message: ListRows) -> np.ndarray:
    if not message.count:
        slots.expire_all()
    ids, found = np.full(message.count, FREE_ID), slots.rows.array(IDS)[message.start :][: message.count]
    ids[: len(found)] = found
    return ids


def found(shared: SharedModel, slots: Slots, message: FindRows, payload: np.ndarray) -> list[np.ndarray]:
    """Whether each id has a row, and then each array's rows. An id with none gets zeros."""
    if len(payload) != 8 * message.ids:
        raise ProtocolError(f"field 'size': {len(payload)} bytes are not {message.ids} ids")
    if missing := [name for name in message.arrays if (message.tensor, name) not in shared.arrays]:
        raise ProtocolError(f"field 'arrays': the table has no array {missing[0]!r}")
    lengths = [shared.shard_spec.row_length_of((message.tensor, name)) for name in message.arrays]
    if (size := 4 * message.ids * sum(lengths)) > limits.LOOKUP_BYTES:
        raise too_much_to_read(size)
    places = slots.find(payload.view(np.int64))
    answers: list[np.ndarray] = [known := places >= 0]
    for name, length in zip(message.arrays, lengths, strict=True):
        answers.append(rows := np.zeros((len(places), length), np.float32))
        rows[known] = slots.rows.array(name).reshape(-1, length)[places[known]]
    return answers


def prepare(slots: Slots, write: RowWrite) -> None:
    """Does all that could fail."""
    if write.method in (DELETE, UPDATE):
        return
    if len(write.ids) > (limit := write.limit or slots.limit):
        raise LimitError(
            f"this shard's part of the max_rows of {slots.purpose} is {limit:,}, and {len(write.ids):,} of these ids"
            " belong on it. Raise max_rows, or write fewer"
        )
    kept = len(slots) - np.count_nonzero(slots.find(write.ids) >= 0) if write.method == ASSIGN else 0
    slots.reserve(min(int(kept) + len(write.ids), limit))


def write_keyed(shared: SharedModel, table: Admission, write: RowWrite) -> None:
    """Safe to repeat from any point."""
    slots, places = table.slots, table.slots.find(write.ids)
    if write.method == UPDATE:
        write = write._replace(arrays={name: rows[places >= 0] for name, rows in write.arrays.items()})
        return _write(shared, write, places[places >= 0])
    table.waiting.forget(write.ids)
    if write.method == DELETE:
        return slots.remove(places[places >= 0])
    if write.limit:
        slots.rows.header[at.ROW_LIMIT] = write.limit
    if write.method == REPLACE:
        others = slots.rows.array(IDS) != FREE_ID
        others[places[places >= 0]] = False
        slots.remove(np.flatnonzero(others))
    new = write.ids[places < 0]
    if slots.options.max_rows:
        slots.evict_down_to(slots.limit - len(new), spared=places)
    slots.add(new)
    slots.note_use(places := slots.find(write.ids))
    return _write(shared, write, places)


def write_fixed(shared: SharedModel, write: RowWrite) -> None:
    _write(shared, write, write.ids - shared.shard_spec.rows[write.tensor].start)


def _write(shared: SharedModel, write: RowWrite, places: np.ndarray) -> None:
    for name, rows in write.arrays.items():
        shared.whole((write.tensor, name)).reshape(-1, rows.shape[1])[places] = rows
    shared.mark(write.tensor, places)
