"""Divides what has changed in a model into pages, so that a request takes bounded memory and time."""

from typing import NamedTuple, Protocol

import numpy as np

from hogwild.engine.keyed import IDS
from hogwild.protocol.errors import ProtocolError
from hogwild.protocol.messages import Changed, Page, Read
from hogwild.protocol.model import ArrayKey, ModelSpec
from hogwild.protocol.payload import as_bytes, padded, total_size
from hogwild.protocol.rules import WEIGHTS


class Source(Protocol):
    @property
    def spec(self) -> ModelSpec: ...

    def array(self, key: ArrayKey) -> np.ndarray: ...

    def rows_since(self, index: int, time: int, first: int, most: int) -> np.ndarray | None:
        """None if any part of the tensor may have changed."""


class Plan(NamedTuple):
    parts: list[tuple[Changed, np.ndarray | None]]  # each with the numbers of its rows
    rest: tuple[int, int] | None


def plan(source: Source, message: Read) -> Plan:
    tensors, room, (first_place, start) = source.spec.tensors, message.room & ~7, message.start or (0, 0)
    if message.tensors and max(message.tensors) >= len(tensors):
        raise ProtocolError(f"field 'tensors': the model has only {len(tensors)}")
    parts: list[tuple[Changed, np.ndarray | None]] = []
    for place, index in list(enumerate(message.tensors))[first_place:]:
        tensor, weights = tensors[index], source.array((index, WEIGHTS))
        length, row_bytes = (
            max(tensor.row_length, 1),
            tensor.row_length * weights.itemsize + 8 * (1 + bool(tensor.keyed)),
        )
        height, most = len(weights) // length, room // row_bytes
        rows = source.rows_since(index, message.since, start // length, most + 1)
        if rows is None and tensor.keyed:
            rows = np.arange(start // length, min(start // length + most + 1, height))
        if rows is None:
            count = max(min(len(weights) - start, room // weights.itemsize), 0)
            parts += [(Changed(index, start, count), None)] if count else []
            rest, room = start + count, room - padded(count * weights.itemsize)
        else:
            rows = rows[rows < height]
            sent, rest = rows[:most], int(rows[most]) * length if len(rows) > most else len(weights)
            parts += [(Changed(index, rows=len(sent), slots=height * bool(tensor.keyed)), sent)] if len(sent) else []
            room -= padded(len(sent) * row_bytes)
        if rest < len(weights):
            if not parts:
                raise ProtocolError(f"field 'room': a row of {tensor.name!r} needs {row_bytes} bytes")
            return Plan(parts, (place, rest))
        start = 0
    return Plan(parts, None)


def fill(page: Page, source: Source, planned: Plan) -> list[memoryview]:
    """Returns its payload, which is a copy."""
    arrays = []
    for part, rows in planned.parts:
        tensor, weights = source.spec.tensors[part.tensor], source.array((part.tensor, WEIGHTS))
        if rows is None:
            arrays.append(weights[part.first :][: part.elements].copy())
        else:
            ids = [source.array((part.tensor, IDS))[rows]] if tensor.keyed else []
            arrays += rows, *ids, weights.reshape(-1, tensor.row_length).take(rows, axis=0)
    pieces = list(map(as_bytes, arrays))
    page.changed, page.rest, page.size = tuple(part for part, _ in planned.parts), planned.rest, total_size(pieces)
    return pieces
