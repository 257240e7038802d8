"""The table of a push or pull: which tensors it touches, and where their bytes lie in its payloads."""

import functools
import struct
from typing import NamedTuple

import numpy as np

from hogwild.protocol.errors import ProtocolError
from hogwild.protocol.model import ModelSpec, row_ranges
from hogwild.protocol.payload import padded
from hogwild.protocol.rules import Options, Rule

# An entry's columns. The first four cross the wire; the next three locate its row ids, the values sent
# and the values returned, as offsets into a payload or as a worker's own addresses. Rows are returned one
# after another, unless HEIGHT is set: then the target is a whole table that high, and each goes to its place.
TENSOR, ACTION, ROWS, COUNT, IDS, SOURCE, TARGET, HEIGHT = range(8)
WIRE_COLUMNS, COLUMNS = 4, 8
# An action of zero or more is a gradient, and the index of its group.
WRITE, READ = -1, -2
WHOLE = -1  # in ROWS: a dense entry

_ENTRY = struct.Struct("<4q")


class Entry(NamedTuple):
    tensor: int
    action: int
    rows: int
    elements: int
    ids_at: int
    source_at: int
    target_at: int
    nbytes: int  # of its values in a payload
    halved: bool  # whether they travel as bfloat16


class Prepared:
    """The groups for which some tensors' state arrays are known to exist."""

    groups: tuple[Options, ...] | None = None

    def covers(self, rule: Rule, groups: tuple[Options, ...]) -> bool:
        if self.groups is None or len(groups) != len(self.groups):
            return False
        pairs = zip(groups, self.groups, strict=True)
        if same := all(rule.states_needed(new) == rule.states_needed(old) for new, old in pairs):
            self.groups = groups
        return same


class PayloadLayout:
    """A validated table, with its offsets."""

    def __init__(self, share: "Share", table: bytes, bfloat16: bool) -> None:
        if len(table) % _ENTRY.size:
            raise ProtocolError(f"field 'table': {len(table)} bytes is not a multiple of {_ENTRY.size}")
        self.table = table
        self.entries: list[Entry] = []
        self.request_size = self.reply_size = self.gradient_elements = 0
        self.groups = 0  # how many the push must bring
        self.has_rows, self.only_reads = False, True
        actions: dict[int, int] = {}
        for tensor, action, rows, elements in _ENTRY.iter_unpack(table):
            if tensor in actions:
                raise ProtocolError(f"field 'table': tensor {share.tensors[tensor].name!r} appears twice")
            actions[tensor] = action
            share.check_entry(tensor, action, rows, elements)
            halved = bfloat16 and share.halvable[tensor]
            nbytes = elements * (2 if halved else share.itemsizes[tensor])
            ids_at = self.request_size
            source_at = ids_at + 8 * max(rows, 0)
            self.entries.append(
                Entry(tensor, action, rows, elements, ids_at, source_at, self.reply_size, nbytes, halved)
            )
            self.request_size = source_at + (0 if action == READ else padded(nbytes))
            self.reply_size += padded(nbytes)
            self.groups = max(self.groups, action + 1)
            self.gradient_elements += elements if action >= 0 else 0
            self.has_rows |= rows != WHOLE
            self.only_reads &= action == READ
        self.largest_size = max(self.request_size, self.reply_size)
        self.mirrored = self.request_size == self.reply_size and not self.has_rows  # each value comes back in its place
        self.prepared = share.prepared(tuple(actions.items()))

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        return np.array([(*entry[:HEIGHT], 0) for entry in self.entries], np.int64).reshape(-1, COLUMNS)

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return np.array([entry.nbytes for entry in self.entries], np.int64)


class Share:
    """The part of a model that one server holds: all of its tensors, some rows of each."""

    def __init__(self, spec: ModelSpec, shard: int) -> None:
        self.tensors = tensors = spec.tensors
        self.rows = rows = row_ranges(tensors, len(spec.shards) or 1)[shard]
        self.itemsizes = [tensor.stored.itemsize for tensor in tensors]
        self.row_lengths = [tensor.row_length for tensor in tensors]
        self.elements = [len(held) * length for held, length in zip(rows, self.row_lengths, strict=True)]
        self.nbytes = [count * size for count, size in zip(self.elements, self.itemsizes, strict=True)]
        self.halvable = [tensor.trainable and tensor.stored == np.float32 for tensor in tensors]
        # A training loop sends the same few tables over and over.
        self.layout = functools.lru_cache(maxsize=16)(functools.partial(PayloadLayout, self))
        # By each tensor's action, so that tables which differ only in their numbers of rows share one.
        self.prepared = functools.lru_cache(maxsize=16)(lambda _: Prepared())

    def check_index(self, index: int, field: str) -> None:
        if not 0 <= index < len(self.tensors):
            raise ProtocolError(f"field {field!r}: no tensor {index}; the model has {len(self.tensors)}")

    def check_entry(self, index: int, action: int, rows: int, elements: int) -> None:
        self.check_index(index, "table")
        tensor = self.tensors[index]
        expected = self.elements[index] if rows == WHOLE else rows * self.row_lengths[index]
        if action < READ:
            problem = f"unknown action {action}"
        elif action >= 0 and not tensor.trainable:
            problem = "only floating-point parameters take gradients"
        elif action == WRITE and (not tensor.buffer or rows != WHOLE):
            problem = "only whole buffers can be overwritten by a push"
        elif not WHOLE <= rows <= len(self.rows[index]):
            problem = f"{rows} rows named, of {len(self.rows[index])}"
        elif elements != expected:
            problem = f"wrong shape: {elements} elements sent, {expected} expected for {list(tensor.shape)}"
        else:
            return
        raise ProtocolError(f"tensor {tensor.name!r}: {problem}")


def wire_table(entries: np.ndarray) -> bytes:
    return entries[:, :WIRE_COLUMNS].tobytes()
