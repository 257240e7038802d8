"""A payload is a run of pieces, each padded to 8 bytes. It is sent in fixed-size parts, which may split a piece."""

import ctypes
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from hogwild.protocol.errors import ProtocolError
from hogwild.protocol.limits import PART_BYTES

Bytes = bytes | memoryview
Piece = TypeVar("Piece", bound=Bytes)
_PADDING = bytes(8)
_OWN_FRAME_BYTES = 64 << 10  # below this, joining pieces costs less than sending each
_WRITABLE = 0x200
_make_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
# It starts at address 1, since 0 is refused. Slicing this is many times quicker than making a view.
_ALL_MEMORY: memoryview = _make_view(1, sys.maxsize, _WRITABLE)


def memory(address: int, size: int) -> memoryview:
    """A view of memory that the caller keeps alive."""
    return _ALL_MEMORY[address - 1 : address - 1 + size] if size else _ALL_MEMORY[:0]  # an empty tensor is at 0


def padded(size: int) -> int:
    return (size + 7) & ~7


def total_size(pieces: Iterable[Bytes]) -> int:
    return sum(padded(len(piece)) for piece in pieces)


def as_bytes(array: np.ndarray) -> memoryview:
    """A contiguous array's memory, which the view keeps alive."""
    return array.reshape(-1).view(np.uint8).data


def with_padding(pieces: Iterable[Bytes]) -> list[Bytes]:
    """Returns the pieces of a payload that fits in one part."""
    part = []
    for piece in pieces:
        part.append(piece)
        if len(piece) & 7:
            part.append(_PADDING[: -len(piece) & 7])
    return part


def parts(pieces: Iterable[Bytes]) -> Iterator[list[Bytes]]:
    """Lazily cuts pieces into the frames of each message, so that a large payload never exists twice."""
    frames: list[Bytes] = []
    small: list[Bytes] = []
    room = PART_BYTES
    for whole in pieces:
        for piece in (whole, _PADDING[: -len(whole) & 7]) if len(whole) & 7 else (whole,):
            while len(piece):
                taken, piece = (piece, b"") if len(piece) <= room else (piece[:room], piece[room:])
                room -= len(taken)
                if len(taken) < _OWN_FRAME_BYTES:
                    small.append(taken)
                else:
                    frames += [b"".join(small), taken] if small else [taken]
                    small = []
                if not room:
                    yield [*frames, b"".join(small)] if small else frames
                    frames, small, room = [], [], PART_BYTES
    if room < PART_BYTES:
        yield [*frames, b"".join(small)] if small else frames


def keep_freed_frames() -> None:
    """Stops glibc from handing each frame's memory back to the kernel, only to fault it in again.

    glibc keeps freed blocks up to the size of the largest that it has seen freed, to a limit of 32 MiB.
    """
    np.empty(31 << 20, np.uint8)


def after(pieces: list[Piece], count: int) -> list[Piece]:
    """Returns the pieces without their first `count` bytes."""
    for number, piece in enumerate(pieces):
        if count < len(piece):
            return [piece[count:], *pieces[number + 1 :]]  # type: ignore[list-item]
        count -= len(piece)
    return []


class PieceReader:
    """Takes a payload's pieces in turn. `what` they are is for its errors."""

    def __init__(self, payload: np.ndarray, what: str) -> None:
        self._payload, self._what, self._offset = payload, what, 0

    def take(self, size: int) -> np.ndarray:
        start, self._offset = self._offset, self._offset + padded(size)
        if self._offset > len(self._payload):
            raise ProtocolError(f"field 'size': the {self._what} take more than {len(self._payload)} bytes")
        return self._payload[start : start + size]

    def check_ended(self) -> None:
        if self._offset != (size := len(self._payload)):
            raise ProtocolError(f"field 'size': the {self._what} take {self._offset} bytes, but {size} came")


class Scatter:
    """Hands out, in order, the memory that each byte of a payload belongs in."""

    def __init__(self, pieces: list[memoryview]) -> None:
        self._rest: list[memoryview] = []  # last first
        for piece in reversed(pieces):
            self._rest += (memoryview(bytearray(-len(piece) & 7)), piece) if len(piece) & 7 else (piece,)

    def take(self, size: int) -> list[memoryview]:
        targets, rest = [], self._rest
        while size:
            if not rest:
                raise ProtocolError("the server sent more payload than was asked for")
            if len(piece := rest.pop()) > size:
                rest.append(piece[size:])
                piece = piece[:size]
            targets.append(piece)
            size -= len(piece)
        return targets

    def feed(self, frame: memoryview) -> None:
        for target in self.take(len(frame)):
            target[:], frame = frame[: len(target)], frame[len(target) :]


def from_bfloat16(halves: np.ndarray) -> np.ndarray:
    return (halves.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def to_bfloat16(values: Bytes) -> memoryview:
    """Rounds float32 values to the nearest bfloat16, ties to even."""
    bits = np.frombuffer(values, np.uint32)
    rounded = ((bits + (np.uint32(0x7FFF) + ((bits >> 16) & 1))) >> 16).astype(np.uint16)
    rounded[np.isnan(bits.view(np.float32))] = 0x7FC0  # rounding could turn a NaN into zero
    return as_bytes(rounded)
