"""A keyed table's files: its arrays, which grow in place, and the index that finds an id's slot in them."""

import contextlib
import copy
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.memory import HUGE_PAGE, Allocator, Mapping

IDS, USES, LAST_USED = "ids", "uses", "last_used"  # the arrays that it may have beside weights and state
MARKS, BLOCK_MARKS = "marks", "block_marks"  # and two that are not saved
_HEADER, _INDEX = "header", "index"
_ORDERS, _FIRST_BYTES = range(10, 34), 4096
_MOST_LOAD = 0.625  # the index's load factor, so it takes 6.4 to 12.8 bytes a row
_SPARE_ROWS, _SPARE_SHARE = 64, 256  # files grow in small steps, since spare rows count as overhead too
_LEAST_HUGE_PAGES = 32  # a file of so many grows by whole ones


class Column(NamedTuple):
    """One of a keyed table's arrays."""

    address_column: int
    dtype: np.dtype
    length: int = 1
    block_bits: int = 0  # so many rows share a value

    def nbytes(self, rows: int) -> int:
        return -(-rows >> self.block_bits) * self.length * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return self.length * self.dtype.itemsize >> self.block_bits


ID_COLUMN, USES_COLUMN = Column(at.IDS_AT, np.dtype(np.int64)), Column(at.USES_AT, np.dtype(np.int32))
LAST_USED_COLUMN = Column(at.LAST_USED_AT, np.dtype(np.int32))
MARK_COLUMNS = {
    MARKS: Column(at.MARKS_AT, np.dtype(np.uint8)),
    BLOCK_MARKS: Column(at.BLOCK_MARKS_AT, np.dtype(np.uint8), block_bits=at.MARK_BLOCK_BITS),
}


def rows_within(order: int) -> int:
    return int(_MOST_LOAD * (1 << order))


def order_for(rows: int) -> int:
    return next(order for order in _ORDERS if rows <= rows_within(order))


class KeyedRows:
    """A keyed table, mapped at one size of its index. Other threads may be using it, so growth makes a new one."""

    _mappings: dict[str, Mapping]

    def __init__(
        self, prefix: Path, columns: dict[str, Column], earlier: "KeyedRows | None" = None, order: int = 0
    ) -> None:
        """With the index that is in use, unless it is given another's `order`."""
        self.prefix, self.columns = prefix, columns
        self.row_bytes = sum(column.row_bytes for column in columns.values())
        header = Mapping(self.path(_HEADER)) if earlier is None else earlier._mappings[_HEADER]  # noqa: SLF001
        self.header = header.bytes.data.cast("q")
        self.order: int = order or self.header[at.INDEX_ORDER]
        mapped = earlier._mappings if earlier is not None and earlier.order == self.order else {}  # noqa: SLF001
        self._mappings = {name: mapped[name] for name in (_INDEX, *columns) if name in mapped}
        self._mappings[_HEADER] = header
        if _INDEX not in self._mappings:
            self._mappings[_INDEX] = Mapping(self._index_path(self.order))
        for name in columns.keys() - self._mappings.keys():
            self._mappings[name] = Mapping(self.path(name), room=columns[name].nbytes(rows_within(self.order)))
        self.reserved = 0  # rows that every file is known to hold

    @classmethod
    def create(cls, allocator: Allocator, prefix: Path, columns: dict[str, Column], purpose: str) -> "KeyedRows":
        for name in (_HEADER, *columns, *(f"{_INDEX}-{order}" for order in _ORDERS)):  # left by an earlier attempt
            Path(f"{prefix}-{name}").unlink(missing_ok=True)
        sizes = dict.fromkeys((_HEADER, *columns), _FIRST_BYTES) | {f"{_INDEX}-{_ORDERS[0]}": 4 << _ORDERS[0]}
        made = {name: allocator.allocate(Path(f"{prefix}-{name}"), size, purpose) for name, size in sizes.items()}
        made[_HEADER].bytes.view(np.int64)[at.INDEX_ORDER] = _ORDERS[0]
        return cls(prefix, columns)

    def _index_path(self, order: int) -> Path:
        return self.path(f"{_INDEX}-{order}")

    def path(self, name: str) -> Path:
        return Path(f"{self.prefix}-{name}")

    def __len__(self) -> int:
        return self.header[at.KEYED_ROWS]

    def array(self, name: str, rows: int | None = None) -> np.ndarray:
        """Returns a flat array, of the current rows or else of so many reserved ones."""
        column = self.columns[name]
        return self._mappings[name].bytes[: column.nbytes(len(self) if rows is None else rows)].view(column.dtype)

    def write_descriptor(self, descriptor: np.ndarray) -> None:
        for name, column in self.columns.items():
            descriptor[column.address_column] = self._mappings[name].address
        descriptor[at.HEADER_AT], descriptor[at.INDEX_AT] = (
            self._mappings[_HEADER].address,
            self._mappings[_INDEX].address,
        )
        descriptor[at.ORDER], descriptor[at.ROW_COUNT] = self.order, rows_within(self.order)

    @property
    def nbytes(self) -> int:
        return len(self) * self.row_bytes + (4 << self.order)

    def descriptor(self) -> np.ndarray:
        self.write_descriptor(descriptor := np.zeros(at.ADDRESS_COLUMNS, np.int64))
        return descriptor

    def private(self) -> "KeyedRows":
        duplicate, used = copy.copy(self), {name: column.nbytes(len(self)) for name, column in self.columns.items()}
        duplicate._mappings = self._mappings | {name: self._mappings[name].private(size) for name, size in used.items()}  # noqa: SLF001
        return duplicate

    def free(self) -> None:
        for name in (_INDEX, *self.columns):
            self._mappings[name].free()

    # Only the server changes the files.

    def with_room(self, allocator: Allocator, rows: int, purpose: str, spare: bool = True) -> "KeyedRows":
        """Claims memory for this many rows in all, or changes nothing.

        If they need a larger index, it returns a new object. That one's index is empty, and unused until `use_index`.
        """
        if rows <= rows_within(self.order):
            self._reserve(allocator, rows, purpose, spare)
            return self
        (path := self._index_path(order := order_for(rows))).unlink(missing_ok=True)
        try:
            allocator.allocate(path, 4 << order, purpose)
            larger = KeyedRows(self.prefix, self.columns, self, order)
            larger._reserve(allocator, rows, purpose, spare)
        except Exception:
            path.unlink(missing_ok=True)
            raise
        return larger

    def with_spare(self, rows: int) -> int:
        """How many rows the files grow to, when they must hold so many."""
        rows, widest = rows + _SPARE_ROWS + rows // _SPARE_SHARE, max(each.row_bytes for each in self.columns.values())
        if (pages := -(-rows * widest // HUGE_PAGE)) >= _LEAST_HUGE_PAGES:
            rows = -(-pages * HUGE_PAGE // widest)  # or every 4 KiB of new rows is a page fault, and is copied later
        return min(rows, rows_within(self.order))

    def _reserve(self, allocator: Allocator, rows: int, purpose: str, spare: bool) -> None:
        if rows > self.reserved:
            rows = self.with_spare(rows) if spare else rows
            allocator.extend({self._mappings[name]: each.nbytes(rows) for name, each in self.columns.items()}, purpose)
            self.reserved = rows

    def use_index(self) -> None:
        """It cannot fail."""
        before, self.header[at.INDEX_ORDER] = self.header[at.INDEX_ORDER], self.order
        if before != self.order:
            with contextlib.suppress(OSError):
                self._index_path(before).unlink()

    def add_array(self, allocator: Allocator, name: str, column: Column, value: float, purpose: str) -> None:
        """Makes the array's file. The next `KeyedRows` maps it."""
        self.path(name).unlink(missing_ok=True)
        size = column.nbytes(len(self))
        made = allocator.allocate(self.path(name), max(size, _FIRST_BYTES), purpose)
        made.bytes[:size].view(column.dtype).fill(value)
