"""The `wire` transport: tensors travel in the messages."""

import ctypes
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from hogwild.protocol.entries import COLUMNS, HEIGHT, IDS, READ, SOURCE, TARGET, Entry, PayloadLayout
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.messages import Attach, Done, Pull, Push
from hogwild.protocol.payload import Bytes, from_bfloat16, to_bfloat16
from hogwild.protocol.rules import Options

if TYPE_CHECKING:
    from hogwild.worker.client.shard import ShardClient

_WRITABLE = 0x200
_make_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
# From address 1, since 0 is refused. Slicing this is many times quicker than making a view.
_ALL_MEMORY: memoryview = _make_view(1, sys.maxsize, _WRITABLE)


class NoSharedMemoryError(HogwildError):
    """The server's memory is out of reach or full, so only this transport will do."""


def memory(address: int, size: int) -> memoryview:
    """A view of memory that the caller keeps alive."""
    return _ALL_MEMORY[address - 1 : address - 1 + size] if size else _ALL_MEMORY[:0]  # an empty tensor is at 0


def request_for(
    shard: "ShardClient",
    table: bytes,
    groups: tuple[Options, ...] | None,
    *,
    size: int = 0,
    buffer: int = 0,
    bfloat16: bool = False,
) -> Pull:
    if groups is None:
        return Pull(model=shard.name, table=table, size=size, buffer=buffer, bfloat16=bfloat16)
    return Push(
        model=shard.name,
        table=table,
        size=size,
        buffer=buffer,
        bfloat16=bfloat16,
        groups=groups,
        based_on=shard.based_on,
    )


class Wire:
    name, sorter = "wire", None

    def __init__(self, bfloat16: bool = False) -> None:
        self._bfloat16 = bfloat16
        self._planned: np.ndarray | None = None

    def detach(self) -> None:
        pass

    def reserve(self, shard: "ShardClient", size: int) -> None:
        shard.call(Attach(model=shard.name, transport="wire"))  # frees any buffer that we could not use

    def exchange(self, shard: "ShardClient", entries: np.ndarray, groups: tuple[Options, ...] | None) -> Done:
        layout = shard.layout(entries)
        # A pull of whole tensors is rare, and is how a worker gets the weights in full precision.
        if halve := self._bfloat16 and (groups is not None or layout.has_rows):
            layout = shard.share.layout(layout.table, True)
        if entries is not self._planned:
            self._plan(entries, layout)
        request = request_for(shard, layout.table, groups, size=layout.request_size, bfloat16=halve)
        done: Done = shard.call(request, self._pieces, self._into)
        for each in self._staged:
            _unstage(*each)
        return done

    def _pieces(self) -> Iterator[Bytes]:
        for cell, size, halved in self._sources:
            start = self._cells[cell] - 1
            yield to_bfloat16(_ALL_MEMORY[start : start + 2 * size]) if halved else _ALL_MEMORY[start : start + size]

    def _plan(self, entries: np.ndarray, layout: PayloadLayout) -> None:
        """Works out what stays the same if the table is sent again: all but the addresses that it is sent from."""
        self._cells = entries.reshape(-1).data
        self._sources: list[tuple[int, int, bool]] = []  # the cell with a piece's address, its size, and if halved
        self._into, self._staged = list[memoryview](), []
        for number, (entry, own) in enumerate(zip(layout.entries, entries.tolist(), strict=True)):
            if entry.rows > 0:
                self._sources.append((COLUMNS * number + IDS, 8 * entry.rows, False))
            if entry.action != READ and entry.nbytes:
                self._sources.append((COLUMNS * number + SOURCE, entry.nbytes, entry.halved))
            if (entry.halved or own[HEIGHT]) and entry.nbytes:
                self._into.append(np.empty(entry.nbytes, np.uint8).data)
                self._staged.append((entry, self._into[-1], own[IDS], own[TARGET], own[HEIGHT]))
            else:
                self._into.append(memory(own[TARGET], entry.nbytes))
        self._planned = entries


def _unstage(entry: Entry, values: memoryview, ids: int, target: int, height: int) -> None:
    if entry.halved:
        size = 2 * entry.nbytes
        halves, values = values, np.empty(size, np.uint8).data if height else memory(target, size)
        from_bfloat16(halves, values)
    if height:
        row = np.dtype((np.void, len(values) // entry.rows))
        table = np.frombuffer(memory(target, height * row.itemsize), row)
        table[np.frombuffer(memory(ids, 8 * entry.rows), np.int64)] = np.frombuffer(values, row)
