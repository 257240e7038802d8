"""A lookup: one call of a table that lives on the servers, or the gradient of that call's result.

Its ids lie in *bags*, and each bag has one row of values. If it is not pooled, each id is a bag.
"""

import operator
from collections.abc import Iterable, Sequence

import msgspec
import numpy as np

from hogwild.protocol import limits
from hogwild.protocol.entries import ShardSpec
from hogwild.protocol.errors import LimitError, ProtocolError
from hogwild.protocol.messages import LookedUp
from hogwild.protocol.payload import from_bfloat16, padded

PEEK, SEE, GRADIENT = range(3)  # kinds. Only SEE counts as a use of a keyed row, or gives a new id a row
UNPOOLED, SUM, MEAN = range(3)
FREE_ID = -0x6B3D_91C4_E7A2_5F0D  # in a keyed table's slot that has no row. Arbitrary, and stored in checkpoints
NO_OFFSETS, NO_WEIGHTS, NO_VALUES = np.zeros(0, np.int64), np.zeros(0, np.float32), np.zeros((0, 0), np.float32)


class Lookup(msgspec.Struct, eq=False):
    """Kernels take its arrays, so they must be contiguous, and of these types."""

    tensor: int
    kind: int
    ids: np.ndarray  # int64
    pooling: int = UNPOOLED
    offsets: np.ndarray = NO_OFFSETS  # int64: where each bag begins
    weights: np.ndarray = NO_WEIGHTS  # float32, or empty. If it is not pooled, how often each id occurred
    values: np.ndarray = NO_VALUES  # float32 [bags, row length]: the gradient, or where the answer goes

    @property
    def bags(self) -> int:
        return len(self.offsets if self.pooling else self.ids)

    def header(self) -> LookedUp:
        return LookedUp(self.tensor, self.kind, self.pooling, len(self.ids), self.bags, len(self.weights) > 0)  # type: ignore[arg-type]

    def asks_the_same_as(self, other: "Lookup") -> bool:
        pairs = (self.ids, other.ids), (self.offsets, other.offsets), (self.weights, other.weights)
        return self.pooling == other.pooling and all(np.array_equal(*pair) for pair in pairs)

    def only(self, mask: np.ndarray) -> "Lookup":
        """Returns a lookup of just the ids that a mask selects. If it is pooled, every bag stays."""
        ids, weights = self.ids[mask], self.weights[mask] if len(self.weights) else NO_WEIGHTS
        offsets, values = self.offsets, self.values
        if self.pooling:
            offsets = np.concatenate([[0], np.cumsum(mask)])[offsets]
        elif self.kind == GRADIENT:
            values = values[mask]
        return Lookup(self.tensor, self.kind, ids, self.pooling, offsets, weights, values)

    def as_sum(self) -> "Lookup":
        """Returns the same lookup, as weighted sums."""
        offsets, weights = self.offsets if self.pooling else np.arange(len(self.ids)), self.weights
        if self.pooling == MEAN:
            lengths = np.diff(offsets, append=len(self.ids))
            weights = np.repeat((1 / np.maximum(lengths, 1)).astype(np.float32), lengths)
        elif not len(weights):
            weights = np.ones(len(self.ids), np.float32)
        return Lookup(self.tensor, self.kind, self.ids, SUM, offsets, weights, self.values)


def joined(gradients: Sequence[Lookup]) -> Lookup:
    """The sum of some gradients of one table."""
    if len(gradients) == 1:
        return gradients[0]
    ids, values = (np.concatenate([getattr(each, name) for each in gradients]) for name in ("ids", "values"))
    if not any(each.pooling for each in gradients):
        return Lookup(gradients[0].tensor, GRADIENT, ids, values=values)
    sums, starts = [each.as_sum() for each in gradients], np.cumsum([0, *(len(each.ids) for each in gradients)])
    offsets = np.concatenate([each.offsets + start for each, start in zip(sums, starts, strict=False)])
    weights = np.concatenate([each.weights for each in sums])
    return Lookup(gradients[0].tensor, GRADIENT, ids, SUM, offsets, weights, values)


def signed(id_: int) -> int:
    """A uint64 id is the int64 with the same bits."""
    if not -(1 << 63) <= (id_ := operator.index(id_)) < 1 << 64:
        raise ValueError(f"an id must fit in 64 bits, got {id_}")
    return id_ - (1 << 64) if id_ >= 1 << 63 else id_


def shard_of(ids: np.ndarray, shards: int) -> np.ndarray:
    """Returns the shard of each id of a keyed table. Checkpoints depend on this, so it cannot change."""
    mixed = ids.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return (mixed >> np.uint64(32)).astype(np.int64) % shards


def row_limits(max_rows: int | None, held: Sequence[int]) -> list[int]:
    """Returns how many rows of a keyed table each shard may have: those that it holds, and an even part of the rest."""
    if max_rows is None:
        return [limits.KEYED_ROWS] * len(held)
    share, odd = divmod(max(max_rows - sum(held), 0), len(held))
    return [min(rows + share + (shard < odd), limits.KEYED_ROWS) for shard, rows in enumerate(held)]


def too_much_to_read(size: int) -> LimitError:
    return LimitError(f"one call may read {limits.LOOKUP_BYTES:,} bytes of tables, not {size:,}: read in parts")


class LookupsLayout:
    """The sizes of a request's lookups, validated. Their pieces follow those of its entries, both ways."""

    def __init__(self, shard_spec: ShardSpec, headers: Sequence[LookedUp], bfloat16: bool) -> None:
        self._shard_spec, self._headers, self._itemsize = shard_spec, headers, 2 if bfloat16 else 4
        self.request_size = self.reply_size = self.row_bytes = 0  # the last counts every row that is named
        read = 0
        for each in headers:
            shard_spec.check_index(each.tensor, "lookups")
            tensor = shard_spec.tensors[each.tensor]
            if not tensor.takes_lookups:
                raise ProtocolError(f"tensor {tensor.name!r} is not a float32 matrix, so has no lookups")
            if each.weighted and (each.pooling == MEAN or (each.kind == GRADIENT and not each.pooling)):
                raise ProtocolError(f"tensor {tensor.name!r}: this kind of lookup takes no weights")
            if not each.pooling and each.bags != each.ids:
                raise ProtocolError(f"tensor {tensor.name!r}: a lookup that is not pooled has a bag for each id")
            length = shard_spec.row_lengths[each.tensor]
            values = padded(each.bags * length * self._itemsize)
            self.request_size += (
                8 * each.ids + 8 * each.bags * bool(each.pooling) + padded(4 * each.ids * each.weighted)
            )
            self.request_size += values if each.kind == GRADIENT else 0
            self.reply_size += 0 if each.kind == GRADIENT else values
            self.row_bytes += 4 * length * max(each.ids, each.bags)
            read += 0 if each.kind == GRADIENT else 4 * length * each.bags
        if read > limits.LOOKUP_BYTES:
            raise too_much_to_read(read)

    def unpack(self, payload: np.ndarray, reply: np.ndarray | None) -> list[Lookup]:
        """Reads the lookups from `payload`. Their answers will go into `reply`, or with none into new arrays."""
        found, at, reply_at = [], 0, 0

        def take(size: int) -> np.ndarray:
            nonlocal at
            start, at = at, at + padded(size)
            return payload[start : start + size]

        for each in self._headers:
            ids, offsets = (take(8 * count).view(np.int64) for count in (each.ids, each.bags * bool(each.pooling)))
            offsets = offsets.copy()  # a worker that shares the payload could change them after they are checked
            weights = take(4 * each.ids * each.weighted).view(np.float32)
            length = self._shard_spec.row_lengths[each.tensor]
            size = each.bags * length * self._itemsize
            if each.kind == GRADIENT:
                values = from_bfloat16(take(size)) if self._itemsize == 2 else take(size).view(np.float32)
            elif reply is None:
                values = np.empty(each.bags * length, np.float32)
            else:
                values, reply_at = reply[reply_at : reply_at + size].view(np.float32), reply_at + padded(size)
            found.append(
                Lookup(each.tensor, each.kind, ids, each.pooling, offsets, weights, values.reshape(-1, length))
            )
        return found


def reads(lookups: Iterable[Lookup]) -> list[Lookup]:
    return [each for each in lookups if each.kind != GRADIENT]


def gradients(lookups: Iterable[Lookup]) -> list[Lookup]:
    return [each for each in lookups if each.kind == GRADIENT]
