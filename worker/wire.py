"""The `wire` transport: tensors travel in the messages."""

import ctypes
from typing import TYPE_CHECKING

import numpy as np

from hogwild.protocol.errors import HogwildError
from hogwild.protocol.messages import Attach, Done, Pull, Push
from hogwild.protocol.payload import Bytes, from_bfloat16, to_bfloat16
from hogwild.protocol.rules import Options
from hogwild.protocol.table import IDS, READ, Entry

if TYPE_CHECKING:
    from hogwild.worker.link import Link

_WRITABLE = 0x200
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


class NoSharedMemoryError(HogwildError):
    """The server's memory is out of reach or full, so only this transport will do."""


def memory(address: int, size: int) -> memoryview:
    """A view of memory that the caller keeps alive."""
    return _memory_view(address, size, _WRITABLE) if size else memoryview(bytearray())


def request_for(
    link: "Link",
    table: bytes,
    groups: tuple[Options, ...] | None,
    *,
    size: int = 0,
    buffer: int = 0,
    bfloat16: bool = False,
) -> Pull:
    if groups is None:
        return Pull(model=link.name, table=table, size=size, buffer=buffer, bfloat16=bfloat16)
    return Push(
        model=link.name, table=table, size=size, buffer=buffer, bfloat16=bfloat16, groups=groups, based_on=link.based_on
    )


class Wire:
    name = "wire"

    def __init__(self, bfloat16: bool = False) -> None:
        self._bfloat16 = bfloat16

    def detach(self) -> None:
        pass

    def reserve(self, link: "Link", size: int) -> None:
        link.call(Attach(model=link.name, transport="wire"))  # frees any buffer that we could not use

    def exchange(self, link: "Link", entries: np.ndarray, groups: tuple[Options, ...] | None) -> Done:
        layout = link.layout(entries)
        # A pull of whole tensors is rare, and is how a worker gets the weights in full precision.
        if halve := self._bfloat16 and (groups is not None or layout.has_rows):
            layout = link.share.layout(layout.table, True)
        pieces: list[Bytes] = []
        into, staged = [], []
        for entry, (ids, source, target, height) in zip(layout.entries, entries[:, IDS:].tolist(), strict=True):
            if entry.rows > 0:
                pieces.append(memory(ids, 8 * entry.rows))
            if entry.action != READ:
                pieces.append(
                    to_bfloat16(memory(source, 2 * entry.nbytes)) if entry.halved else memory(source, entry.nbytes)
                )
            if (entry.halved or height) and entry.nbytes:
                into.append(np.empty(entry.nbytes, np.uint8).data)
                staged.append((entry, into[-1], ids, target, height))
            else:
                into.append(memory(target, entry.nbytes))
        request = request_for(link, layout.table, groups, size=layout.request_size, bfloat16=halve)
        done: Done = link.call(request, lambda: pieces, into)
        for each in staged:
            _unstage(*each)
        return done


def _unstage(entry: Entry, values: memoryview, ids: int, target: int, height: int) -> None:
    if entry.halved:
        size = 2 * entry.nbytes
        halves, values = values, np.empty(size, np.uint8).data if height else memory(target, size)
        from_bfloat16(halves, values)
    if height:
        row = np.dtype((np.void, len(values) // entry.rows))
        table = np.frombuffer(memory(target, height * row.itemsize), row)
        table[np.frombuffer(memory(ids, 8 * entry.rows), np.int64)] = np.frombuffer(values, row)
