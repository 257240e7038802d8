"""A served model's tables: answering their lookups, saving them, and their status."""

import contextlib
import logging
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine import lookups
from hogwild.engine.calls import admission, bags, faults
from hogwild.engine.keyed import IDS, MARK_COLUMNS, KeyedRows
from hogwild.engine.memory import Allocator
from hogwild.engine.model import SharedModel
from hogwild.protocol.errors import BusyError, ProtocolError
from hogwild.protocol.lookups import SEE, Lookup, row_limits, shard_of
from hogwild.protocol.messages import Configure, FindRows, ListRows
from hogwild.protocol.model import ArrayKey, ModelSpec
from hogwild.protocol.rows import RowWrite
from hogwild.protocol.rules import WEIGHTS
from hogwild.server.changes import ChangeRecord
from hogwild.server.storage.array_files import ArrayFiles
from hogwild.server.storage.manifest import WAITING_COUNTS, WAITING_IDS, SavedKeyed, SavedModel
from hogwild.server.tables import row_access, rows
from hogwild.server.tables.admission import Admission
from hogwild.server.tables.table_init import TableInit

log = logging.getLogger("hogwild")

_FIXED = {"keyed": False, "max_rows": None, "evictions": 0, "waiting": 0, "turned_away": 0, "unknown": None}


def restore_keyed(allocator: Allocator, saved: SavedModel, files: ArrayFiles, index: int, table: KeyedRows) -> None:
    figures = saved.keyed[index]
    rows.describe_new_rows(table, saved.spec, index, figures.limit)
    table.header[at.EVICTED], table.header[at.USES_FLOOR] = figures.evicted, figures.floor

    def fill(name: str, into: np.ndarray) -> None:
        if (index, name) in files.stored:
            files.copy_into((index, name), into)

    rows.load(allocator, table, fill, figures.rows, _purpose(saved.spec, index))


def start_keyed(
    allocator: Allocator,
    spec: ModelSpec,
    shard: int,
    given: Mapping[ArrayKey, np.ndarray],
    index: int,
    table: KeyedRows,
) -> None:
    """Every shard is given all of the first rows, and keeps its own."""
    tensor, shards = spec.tensors[index], len(spec.shards) or 1
    assert tensor.keyed
    ids = given.get((index, IDS), np.zeros(0, np.int64))
    owners = shard_of(ids, shards)
    limit = row_limits(tensor.keyed.max_rows, np.bincount(owners, minlength=shards).tolist())[shard]
    rows.describe_new_rows(table, spec, index, limit)
    if count := int(np.count_nonzero(own := owners == shard)):
        weights = given[index, WEIGHTS].reshape(len(ids), -1)
        arrays = {IDS: ids[own], WEIGHTS: (weights if own.all() else weights[own]).reshape(-1)}
        states = {name: spec.first_value(name) for name in spec.states}
        first = states | arrays
        rows.load(
            allocator,
            table,
            lambda name, into: np.copyto(into, first.get(name, 0), "unsafe"),
            count,
            _purpose(spec, index),
        )


def _purpose(spec: ModelSpec, index: int) -> str:
    return f"table {spec.tensors[index].name!r}"


class Tables:
    def __init__(self, allocator: Allocator, shared: SharedModel, record: ChangeRecord) -> None:
        self._allocator, self._shared, self._record = allocator, shared, record
        self.table_init = TableInit(allocator, shared)
        self._admissions: dict[int, Admission] = {}
        self._making = threading.Lock()
        self._misses = 0  # lookups with an id that had no row, since this server started

    @property
    def changes(self) -> int:
        """Rises with any change to the rows that no push or store has made."""
        return self._misses + sum(each.slots.removals for each in self._admissions.copy().values())

    @property
    def shortages(self) -> list[str]:
        return [each.shortage for each in self._admissions.copy().values() if each.shortage]

    def _admission(self, index: int) -> Admission:
        with self._making:
            if index not in self._admissions:
                self._admissions[index] = Admission(self._allocator, self._shared, self._record, index)
        return self._admissions[index]

    def repair(self) -> None:
        """Finishes any eviction that a crash of the server cut short."""
        for index in self._shared.keyed:
            admission.repair(self._shared.addresses[index])
            self._admission(index)

    def restore(self, files: ArrayFiles) -> None:
        """Restores the waiting ids, which `restore_keyed` leaves out."""
        for index in self._shared.keyed:
            if (index, WAITING_IDS) in files.stored and len(ids := files.read((index, WAITING_IDS))):
                self._admission(index).waiting.note(ids, files.read((index, WAITING_COUNTS)))

    def may_take_long(self, asked: Sequence[Lookup]) -> bool:
        return self.table_init.is_under_way or any(
            each.kind == SEE and each.tensor in self._shared.keyed for each in asked
        )

    def check(self, asked: Sequence[Lookup]) -> None:
        shard_spec = self._shared.shard_spec
        for each in asked:
            tensor, held = shard_spec.tensors[each.tensor], shard_spec.rows[each.tensor]
            fault = bags.check(each.ids, each.offsets, *(bags.ANY_ID if tensor.keyed else (held.start, held.stop - 1)))
            if fault == bags.BAD_OFFSETS:
                raise ProtocolError(f"tensor {tensor.name!r}: a lookup's offsets must rise from 0, within its ids")
            if fault != bags.VALID:
                raise faults.refusal(tensor.name, faults.BAD_ROWS)

    def init_rows_of(self, asked: Sequence[Lookup]) -> None:
        with _busy_if_wiped():
            for each in asked if self.table_init.is_under_way else ():
                self.table_init.init_rows_now(each.tensor, each.ids)

    def read(self, asked: Sequence[Lookup], counts: bool) -> None:
        """Answers lookups. `counts` is false on a retry, so that no id is counted twice."""
        shared = self._shared
        self.init_rows_of(asked)
        for each in asked:
            if lookups.read(shared.addresses, each, bags.GIVES_UP if each.kind == SEE else bags.READS_ZEROS):
                continue
            with shared.growing, _busy_if_wiped():  # until it has been read, so that no other lookup evicts its rows
                had_memory = (table := self._admission(each.tensor)).admit(each, counts)
                self._misses += 1
                # With no `min_count`, an id then lacks a row only if the table is too small for this one lookup.
                is_due_a_row = had_memory and table.slots.options.min_count == 1
                lookups.read(shared.addresses, each, bags.READS_FIRST_VALUES if is_due_a_row else bags.READS_ZEROS)

    def admit_at_once(self, index: int, ids: np.ndarray) -> None:
        """Gives these ids rows, unless that could hold up the event loop."""
        table, growing = self._admissions.get(index), self._shared.growing
        if table and growing.acquire(blocking=False):
            try:
                self._misses += table.admit_at_once(ids)
            finally:
                growing.release()

    def list_rows(self, message: ListRows) -> tuple[np.ndarray, int, int]:
        """Returns the ids, and how many rows and slots there are."""
        row_access.check_keyed(self._shared, message.tensor)
        with self._shared.growing:
            slots = self._admission(message.tensor).slots
            return row_access.listed(slots, message), len(slots), len(slots.rows)

    def find_rows(self, message: FindRows, payload: np.ndarray) -> list[np.ndarray]:
        row_access.check_keyed(self._shared, message.tensor)
        with self._shared.growing:
            return row_access.found(self._shared, self._admission(message.tensor).slots, message, payload)

    @contextlib.contextmanager
    def storing(self, writes: Sequence[RowWrite], recounted: Iterable[int]) -> Iterator[None]:
        """Makes room for the writes, and makes them after the rest of a store. That sets `recounted` tensors' steps."""
        shared = self._shared
        recounted = [index for index in recounted if index in shared.keyed]
        with shared.growing if writes or recounted else contextlib.nullcontext(), _busy_if_wiped():
            if missing := {(each.tensor, name) for each in writes for name in each.arrays} - shared.arrays.keys():
                shared.grow(self._allocator, missing)
            for each in (each for each in writes if each.tensor in shared.keyed):
                row_access.prepare(self._admission(each.tensor).slots, each)
            yield
            for index in recounted:
                self._admission(index).slots.note_use(slice(None))
            for each in writes:
                if each.tensor in shared.keyed:
                    row_access.write_keyed(shared, self._admission(each.tensor), each)
                else:
                    row_access.write_fixed(shared, each)

    def configure(self, message: Configure) -> None:
        with self._shared.growing:
            table = self._admission(message.tensor)
            slots, before = table.slots, len(table.slots)
            header = np.asarray(slots.rows.header)
            limit, std = header[at.ROW_LIMIT], header[at.STD]
            # First, since a retry stops at options that are the same.
            header[at.ROW_LIMIT], header.view(np.float64)[at.STD] = message.limit, message.std
            try:
                self._shared.configure(self._allocator, message.tensor, message.keyed, message.std)
            except Exception:
                header[at.ROW_LIMIT], header[at.STD] = limit, std
                raise
            if message.keyed.min_count == 1:
                table.waiting.forget()
            slots.evict_down_to(slots.limit, spared=np.zeros(0, np.int64))
        evicted = f"; {before - len(slots):,} rows were evicted to fit" if len(slots) < before else ""
        level, name = logging.WARNING if evicted else logging.INFO, self._shared.name
        log.log(level, "%s of model %r now has %s, std=%g%s", slots.purpose, name, message.keyed, message.std, evicted)

    def tick(self) -> None:
        """Admissions do the same as they go, so this need not wait for one."""
        self.table_init.resume()
        if self._shared.keyed and self._shared.growing.acquire(blocking=False):
            try:
                for table in map(self._admission, self._shared.keyed):
                    table.slots.expire()
                    table.unknown.share()
            finally:
                self._shared.growing.release()

    def with_the_same_ids(self) -> contextlib.AbstractContextManager[object]:
        """Inside it, no keyed table gains or loses a row."""
        return self._shared.growing if self._shared.keyed else contextlib.nullcontext()

    def snapshot(self, count: int) -> tuple[dict[int, SavedKeyed], dict[ArrayKey, np.ndarray]]:
        """The counts and the arrays of the keyed tables among the first `count` tensors, `with_the_same_ids`."""
        figures, arrays = {}, dict[ArrayKey, np.ndarray]()
        for index, table in self._shared.keyed.items():
            if index >= count:
                continue
            admitting, header = self._admission(index), table.header
            ids, counts = admitting.waiting.saved()
            figures[index] = SavedKeyed(
                len(table), header[at.ROW_LIMIT], len(ids), header[at.EVICTED], header[at.USES_FLOOR]
            )
            arrays |= {(index, name): table.array(name) for name in table.columns if name not in MARK_COLUMNS}
            if admitting.slots.options.min_count > 1:
                arrays |= {(index, WAITING_IDS): ids, (index, WAITING_COUNTS): counts}
        return figures, arrays

    def status(self) -> dict[str, dict[str, Any]]:
        return {
            tensor.name: self._status(index)
            for index, tensor in enumerate(self._shared.shard_spec.tensors)
            if tensor.init
        }

    def _status(self, index: int) -> dict[str, Any]:
        shared, shard_spec = self._shared, self._shared.shard_spec
        found = {"columns": shard_spec.row_lengths[index], "drawn": self.table_init.fraction_done(index)}
        if (keyed := shard_spec.tensors[index].keyed) is None:
            keys = ((index, name) for name in (WEIGHTS, *shard_spec.rule.state_names))
            size = sum(shard_spec.nbytes_of(key) for key in keys if key in shared.arrays)
            return found | _FIXED | {"rows": len(shard_spec.rows[index]), "bytes": size}
        table = self._admission(index)
        return found | {
            "keyed": True, "max_rows": keyed.max_rows, "evictions": table.slots.rows.header[at.EVICTED],
            "waiting": len(table.waiting), "turned_away": table.turned_away, "unknown": table.unknown.share(),
            "rows": len(table.slots), "bytes": table.slots.rows.nbytes + table.waiting.nbytes,
        }  # fmt: skip


@contextlib.contextmanager
def _busy_if_wiped() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise BusyError("the model's shared memory has been deleted") from None
