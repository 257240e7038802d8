"""The entries of a push or pull: which tensors it touches, and where their values lie.

On the wire they are the field `table`. In a process they are the rows of an array, which kernels read.
"""

import functools
import itertools
import math
import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hogwild.protocol.errors import ProtocolError
from hogwild.protocol.model import ArrayKey, ModelSpec, row_ranges
from hogwild.protocol.payload import padded
from hogwild.protocol.rules import Options, Rule

TENSOR, ACTION, ROWS, COUNT, IDS, SOURCE, TARGET, HEIGHT, ITEMSIZE, SOURCE_TYPE, TARGET_TYPE = range(11)
BASE_SHIFT, LOOK_AHEAD, CHECKSUM = 11, 12, 13
WIRE_COLUMNS, COLUMNS = 4, 14
WRITE, READ = -1, -2  # in ACTION. Zero or more means a gradient, and is the index of its group
WHOLE = -1  # in ROWS: a dense entry
SCATTERED_ROWS = -1  # in HEIGHT: the rows are a lookup's gradient, so they are already checked, and in no order
NO_TARGET = -1  # in TARGET or LOOK_AHEAD, or in place of the address that one of those is relative to
STORED, BFLOAT16, FLOAT16 = range(3)  # value types. STORED is the server's own; the others stand for its float32

# What a gradient's values are clamped between, and then what they are multiplied by.
Clipping = tuple[float, float, float]
NO_CLIPPING = (-math.inf, math.inf, 1.0)

_ENTRY = struct.Struct("<4q")


def size_as(size: int, value_type: int) -> int:
    """Returns the bytes that values take in this type, if they take `size` on the server. Kernels compile this too."""
    return size if value_type == STORED else size >> 1


def offsets_size(size: int, itemsize: int) -> int:
    """The bytes of look-ahead offsets for `size` bytes of weights. Those of float32 weights are bfloat16."""
    return size >> 1 if itemsize == 4 else size


class Entry(NamedTuple):
    """One tensor's part in a push or pull. Its fields are the columns above, and the first four cross the wire."""

    tensor: int
    action: int
    rows: int
    elements: int
    # Where its row ids, the values sent and the values returned lie: offsets in a payload, or a worker's addresses.
    ids: int = 0
    source: int = 0
    target: int = 0
    height: int = 0  # if set, the target is a whole tensor of this many rows, and each row returns to its own place
    itemsize: int = 4  # on the server
    source_type: int = STORED
    target_type: int = STORED
    base_shift: int = 0  # if set, the values returned also go this many bytes further on, to the worker's base copy
    look_ahead: int = NO_TARGET  # where a dense gradient's look-ahead offsets go
    checksum: int = 0  # if set, the address of a word that gets the checksum of a dense gradient's reply

    @property
    def is_dense_gradient(self) -> bool:
        return self.action >= 0 and self.rows == WHOLE

    @property
    def nbytes(self) -> int:
        """The size of the values returned. In a payload, those sent are the same size."""
        return size_as(self.elements * self.itemsize, self.target_type)

    @property
    def look_ahead_bytes(self) -> int:
        return offsets_size(self.elements * self.itemsize, self.itemsize)


def as_array(entries: Iterable[Entry]) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(entries), np.int64).reshape(-1, COLUMNS)


def from_array(entries: np.ndarray) -> list[Entry]:
    return list(map(Entry._make, entries.tolist()))


class PreparedGroups:
    """The last groups whose state arrays were known to exist, for some set of tensors."""

    groups: tuple[Options, ...] | None = None

    def covers(self, rule: Rule, groups: tuple[Options, ...]) -> bool:
        if self.groups is None or len(groups) != len(self.groups):
            return False
        pairs = zip(groups, self.groups, strict=True)
        return all(rule.states_needed(new) == rule.states_needed(old) for new, old in pairs)


class PayloadLayout:
    """A request's entries, validated, with their offsets in its payload and in the reply's."""

    def __init__(self, shard_spec: "ShardSpec", table: bytes, bfloat16: bool) -> None:
        if len(table) % _ENTRY.size:
            raise ProtocolError(f"field 'table': {len(table)} bytes is not a multiple of {_ENTRY.size}")
        self.table = table
        self.entries: list[Entry] = []
        self.request_size = self.reply_size = self.look_ahead_size = self.gradient_elements = 0
        self.groups = 0  # how many the push must bring
        self.has_rows, self.only_reads, self.has_only_float32_gradients = False, True, True
        actions: dict[int, int] = {}
        for tensor, action, rows, elements in _ENTRY.iter_unpack(table):
            if tensor in actions:
                raise ProtocolError(f"field 'table': tensor {shard_spec.tensors[tensor].name!r} appears twice")
            actions[tensor] = action
            shard_spec.check_entry(tensor, action, rows, elements)
            kind = BFLOAT16 if bfloat16 and shard_spec.halvable[tensor] else STORED
            ids, source, itemsize = (
                self.request_size,
                self.request_size + 8 * max(rows, 0),
                shard_spec.itemsizes[tensor],
            )
            entry = Entry(tensor, action, rows, elements, ids, source, self.reply_size, 0, itemsize, kind, kind)
            if entry.is_dense_gradient:
                entry = entry._replace(look_ahead=self.look_ahead_size)
                self.look_ahead_size += padded(entry.look_ahead_bytes)
                self.has_only_float32_gradients &= itemsize == 4
            self.entries.append(entry)
            size = padded(entry.nbytes)
            self.request_size = source + (0 if action == READ else size)
            self.reply_size += size
            self.groups = max(self.groups, action + 1)
            self.gradient_elements += elements if action >= 0 else 0
            self.has_rows |= rows != WHOLE
            self.only_reads &= action == READ
        self.largest_size = max(self.request_size, self.reply_size)
        # Whether each value of the reply has the same offset as in the request, and so can overwrite it.
        self.replies_in_place = self.request_size == self.reply_size and not self.has_rows
        # The tensors whose gradients may come as lookups.
        self.open_to_lookups = {entry.tensor for entry in self.entries if entry.action >= 0 and entry.rows == 0}
        self.prepared = shard_spec.prepared(tuple(actions.items()))

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        return as_array(self.entries)


class ShardSpec:
    """The part of a model that one server holds, which is some rows of every tensor."""

    def __init__(self, spec: ModelSpec, shard: int) -> None:
        self.rule = spec.rule_record
        self.tensors = tensors = spec.tensors
        self.shard, self.shards = shard, len(spec.shards) or 1
        self.rows = rows = row_ranges(tensors, self.shards)[shard]
        self.itemsizes = [tensor.stored.itemsize for tensor in tensors]
        self.row_lengths = [tensor.row_length for tensor in tensors]
        self.elements = [len(held) * length for held, length in zip(rows, self.row_lengths, strict=True)]
        self.nbytes = [count * size for count, size in zip(self.elements, self.itemsizes, strict=True)]
        self.halvable = [tensor.trainable and tensor.stored == np.float32 for tensor in tensors]
        # A training loop sends the same few lists of entries over and over.
        self.layout = functools.lru_cache(maxsize=16)(functools.partial(PayloadLayout, self))
        # Keyed by each tensor's action, so that pushes which differ only in their numbers of rows share one.
        self.prepared = functools.lru_cache(maxsize=16)(lambda _: PreparedGroups())

    def row_length_of(self, key: ArrayKey) -> int:
        return self.rule.row_length(key[1], self.row_lengths[key[0]])

    def nbytes_of(self, key: ArrayKey) -> int:
        return len(self.rows[key[0]]) * self.row_length_of(key) * self.itemsizes[key[0]]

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
