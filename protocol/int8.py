"""`compress="int8"`: a byte for each element, and a scale for each block of them.

A request carries gradients. A reply carries the difference between the weights and the worker's last copy of them, its
*view*, which both ends keep. So the rounding error of one reply is corrected by the next.

A rule such as Adam's gives a tiny gradient as large a step as any other. Its gradients are *wide*: a byte is the
fourth root of its value, so that one a million times smaller than its block's largest is not rounded to zero.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hogwild.protocol.entries import READ, WHOLE, PayloadLayout, ShardSpec
from hogwild.protocol.payload import padded

BLOCK = 256
_LARGEST = np.float32(127)
_CHUNK = 256 * BLOCK  # elements that stay in cache from one pass to the next


class Coded(NamedTuple):
    """One tensor's values. The offsets are in bytes."""

    tensor: int
    elements: int
    plain_at: int
    packed_at: int  # its scales, then its codes
    is_wide: bool

    @property
    def blocks(self) -> int:
        return -(-self.elements // BLOCK)

    def values(self, plain: np.ndarray) -> np.ndarray:
        return plain[self.plain_at :][: 4 * self.elements].view(np.float32)

    def scales(self, packed: np.ndarray) -> np.ndarray:
        return packed[self.packed_at :][: 4 * self.blocks].view(np.float32)

    def _chunks(self, values: np.ndarray, packed: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Values, codes and scales, with a row for each block."""
        codes = packed[self.packed_at + padded(4 * self.blocks) :][: self.elements].view(np.int8)
        scales, whole = self.scales(packed)[:, None], self.elements // BLOCK * BLOCK
        for start in range(0, whole, _CHUNK):
            part = slice(start, end := min(start + _CHUNK, whole))
            yield values[part].reshape(-1, BLOCK), codes[part].reshape(-1, BLOCK), scales[start // BLOCK : end // BLOCK]
        if whole < self.elements:
            yield values[None, whole:], codes[None, whole:], scales[-1:]

    @np.errstate(all="ignore")
    def encode(self, values: np.ndarray, packed: np.ndarray) -> None:
        """A block with a NaN or an infinity gets a scale that is not finite, so the server still refuses it."""
        for some, codes, scales in self._chunks(values, packed):
            work = np.abs(some)
            np.divide(work.max(axis=1, keepdims=True), _LARGEST**4 if self.is_wide else _LARGEST, out=scales)
            work /= np.maximum(scales, np.finfo(np.float32).tiny)
            if self.is_wide:
                np.sqrt(np.sqrt(work, out=work), out=work)
            np.copyto(codes, np.copysign(np.rint(work, out=work), some, out=work), casting="unsafe")

    @np.errstate(all="ignore")
    def add_to(self, values: np.ndarray, packed: np.ndarray, sign: int = 1) -> None:
        for some, codes, scales in self._chunks(values, packed):
            work = codes.astype(np.float32)
            if self.is_wide:
                work = np.copysign(np.square(np.square(work)), work)
            some += np.multiply(work, sign * scales, out=work)


class Packing:
    """Where the pieces of a plain payload lie once it is packed."""

    def __init__(self, pieces: Sequence[tuple[int, int, int | None]], is_wide: bool = False) -> None:
        """Each piece is an offset, a size in bytes, and a tensor's index, or None if it is not to be coded."""
        self.coded: list[Coded] = []
        self._others: list[tuple[slice, slice]] = []  # plain, and packed
        self.size = 0
        for offset, size, tensor in pieces:
            if tensor is None:
                self._others.append((slice(offset, offset + size), slice(self.size, self.size + size)))
                self.size += padded(size)
            else:
                self.coded.append(coded := Coded(tensor, size // 4, offset, self.size, is_wide))
                self.size += padded(4 * coded.blocks) + padded(coded.elements)

    def start(self, plain: np.ndarray) -> np.ndarray:
        """Returns a packed payload, with all but the coded pieces filled in."""
        packed = np.zeros(self.size, np.uint8)
        for source, target in self._others:
            packed[target] = plain[source]
        return packed

    def unpack_others(self, packed: np.ndarray, plain: np.ndarray) -> None:
        for target, source in self._others:
            plain[target] = packed[source]


class PackedLayout:
    def __init__(self, shard_spec: ShardSpec, layout: PayloadLayout) -> None:
        request: list[tuple[int, int, int | None]] = []
        reply = []
        for entry in layout.entries:
            tensor = entry.tensor if entry.rows == WHOLE and shard_spec.halvable[entry.tensor] else None
            if entry.rows > 0:
                request.append((entry.ids, 8 * entry.rows, None))
            if entry.action != READ:
                request.append((entry.source, entry.nbytes, tensor))
            reply.append((entry.target, entry.nbytes, tensor))
        self.request, self.reply = Packing(request, shard_spec.rule.is_adaptive), Packing(reply)
        # A view holds the reply's coded tensors in the order of their indices.
        self._in_view = sorted(self.reply.coded)
        self.viewed = tuple(coded.tensor for coded in self._in_view)
        self.view_elements = sum(coded.elements for coded in self._in_view)

    def views(self, view: np.ndarray) -> Iterator[tuple[Coded, np.ndarray]]:
        start = 0
        for coded in self._in_view:
            yield coded, view[start : (start := start + coded.elements)]
