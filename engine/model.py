"""One model in shared memory: its catalog of arrays, which only ever grows, and its control words."""

import contextlib
import secrets
import threading
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import msgspec
import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls import atomics, push
from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.faults import refused_in
from hogwild.engine.keyed import (
    ID_COLUMN,
    IDS,
    LAST_USED,
    LAST_USED_COLUMN,
    MARK_COLUMNS,
    USES,
    USES_COLUMN,
    Column,
    KeyedRows,
)
from hogwild.engine.memory import Allocator, Mapping, replace_file
from hogwild.protocol import limits
from hogwild.protocol.entries import ShardSpec
from hogwild.protocol.epochs import new_epoch
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.model import ArrayKey, Keyed, ModelSpec
from hogwild.protocol.rules import WEIGHTS
from hogwild.protocol.staleness import is_paced

Fill = Callable[[ArrayKey, np.ndarray], object]
_WORDS = "words"
_FEWEST_MARKED_ROWS, _LONGEST_MARKED_ROW = 1024, 1 << 18


class _Catalog(msgspec.Struct):
    format: int
    name: str
    spec: ModelSpec
    shard: int
    temporary: bool
    segments: int = 0
    arrays: list[tuple[int, str, int, int]] = msgspec.field(default_factory=list)  # tensor, name, segment, offset
    live: list[int] = msgspec.field(default_factory=list)
    rewritten: list[int] = msgspec.field(default_factory=list)  # changed by an edit or a store while not live


class _Addresses(np.ndarray):
    keyed: dict[int, KeyedRows]  # keeps their files mapped for as long as these addresses are in use


class SharedModel:
    def __init__(
        self,
        folder: Path,
        catalog: _Catalog,
        control: Mapping,
        segments: Iterable[Mapping] = (),
        pacing: Mapping | None = None,
        keyed: dict[int, KeyedRows] | None = None,
        pins: Mapping | None = None,
    ) -> None:
        self.addresses: np.ndarray
        self.folder = folder
        self.name, self.shard, self.temporary = catalog.name, catalog.shard, catalog.temporary
        self.rule_index = push.KERNELS.index(catalog.spec.rule_record.kernel)
        self.control = control
        self.words = control.bytes.data.cast("q")
        self._segments = list(segments)
        self._claim_lock = np.zeros(1, np.int64)  # held by a thread of this process while it claims step counts
        self.claim_lock_at: int = self._claim_lock.ctypes.data
        self.growing = threading.RLock()  # held while it gains arrays, or a keyed table gains or loses rows
        self.keyed, self._pins = keyed or {}, pins
        self._map_pacing(pacing)
        self._prepare(catalog)()

    @classmethod
    def create(
        cls, allocator: Allocator, folder: Path, name: str, spec: ModelSpec, shard: int, temporary: bool = False,
        lineage: int = 0,
    ) -> "SharedModel":  # fmt: skip
        """Makes an empty model. A restarted server ignores it until its first `grow`."""
        folder.mkdir()
        control = allocator.allocate(folder / "control", 8 * at.CONTROL_WORDS, f"model {name!r}")
        model = cls(folder, _Catalog(at.FORMAT, name, spec, shard, temporary), control)
        model.words[at.EPOCH] = new_epoch(lineage)
        model.note_replacement()
        return model

    @classmethod
    def open(cls, folder: Path) -> "SharedModel":
        return cls(folder, cls._read_catalog(folder), Mapping(folder / "control"))

    @classmethod
    def open_header(cls, folder: Path) -> "SharedModel":
        """For its name and counts. It maps none of the arrays."""
        catalog = cls._read_catalog(folder)
        spec = msgspec.structs.replace(catalog.spec, tensors=())
        empty = _Catalog(catalog.format, catalog.name, spec, catalog.shard, catalog.temporary)
        return cls(folder, empty, Mapping(folder / "control"))

    def private(self) -> "SharedModel":
        """Returns a copy-on-write mapping of the model, whose changes stay in this process."""
        segments = [segment.private() for segment in self._segments]
        keyed, pins = {index: rows.private() for index, rows in self.keyed.items()}, self._pins and self._pins.private()
        return SharedModel(self.folder, self._catalog, self.control.private(), segments, self._pacing, keyed, pins)

    @staticmethod
    def _read_catalog(folder: Path) -> _Catalog:
        catalog = msgspec.msgpack.decode((folder / at.CATALOG_FILE).read_bytes(), type=_Catalog)
        if catalog.format != at.FORMAT:
            raise HogwildError(
                f"{folder} has shared-memory format {catalog.format}, and this release has {at.FORMAT}. Run"
                " `hogwild clean` from the release that made it, which saves it as a checkpoint"
            )
        return catalog

    def reload(self) -> None:
        """Maps any arrays that another process has added."""
        self._prepare(self._read_catalog(self.folder))()

    def remap(self) -> None:
        """Maps any keyed tables that another process has given a larger index."""
        grown = (item for item in self.keyed.items() if item[1].order != item[1].header[at.INDEX_ORDER])
        addresses = self._with_keyed(self.addresses, {n: KeyedRows(old.prefix, old.columns, old) for n, old in grown})
        self.keyed, self.addresses = addresses.keyed, addresses

    def replace_keyed(self, index: int, larger: KeyedRows) -> None:
        """Begins to use a table's larger index, and tells other processes to."""
        addresses = self._with_keyed(self.addresses, {index: larger})
        larger.use_index()
        self.keyed, self.addresses = addresses.keyed, addresses
        self.add(at.REMAPS)

    def _with_keyed(self, addresses: np.ndarray, tables: dict[int, KeyedRows]) -> _Addresses:
        new = addresses.copy().view(_Addresses)
        new.keyed = self.keyed | tables
        for index, table in tables.items():
            table.write_descriptor(new[index])
        return new

    def _prepare(self, catalog: _Catalog, made: Iterable[Mapping] = ()) -> Callable[[], None]:
        """Maps all that a catalog lists, and returns what puts that to use. Only the first part can fail."""
        segments = [*self._segments, *made]
        segments += [Mapping(self.folder / f"segment-{number}") for number in range(len(segments), catalog.segments)]
        if not self._pacing and (path := self.folder / at.PACING_FILE).exists():
            self._map_pacing(Mapping(path))
        shard_spec = ShardSpec(catalog.spec, self.shard)
        columns = _address_columns(shard_spec)
        addresses = np.zeros((len(shard_spec.tensors), at.ADDRESS_COLUMNS), np.int64)
        for index, (tensor, rows) in enumerate(zip(shard_spec.tensors, shard_spec.rows, strict=True)):
            refuses = refused_in(tensor)
            figures = tensor.stored.itemsize, refuses, tensor.row_length, rows.start, len(rows)
            addresses[index, at.ITEMSIZE : at.ROW_COUNT + 1] = figures
        arrays, tensor_words, marks = {}, [], {}
        for index, name, number, offset in catalog.arrays:
            segment = segments[number]
            addresses[index, columns[name]] = segment.address + offset
            if name == _WORDS:
                tensor_words.append(segment.bytes[offset : offset + 8 * at.TENSOR_WORDS].view(np.int64))
            elif column := MARK_COLUMNS.get(name):
                marks[index, name] = segment.bytes[offset:][: column.nbytes(len(shard_spec.rows[index]))]
            else:
                arrays[index, name] = _view(segment, offset, shard_spec, (index, name))
        addresses = self._with_keyed(addresses, self._map_keyed(shard_spec, arrays, addresses))
        units = [push.unit_for(catalog.spec, paced) for paced in (False, True)]

        def use() -> None:
            self._segments, self._units, self.keyed = segments, units, addresses.keyed
            self.addresses, self.arrays, self.tensor_words, self._marks = addresses, arrays, tensor_words, marks
            self.live, self._catalog, self.spec = frozenset(catalog.live), catalog, catalog.spec
            self.rewritten = frozenset(catalog.rewritten)
            self.shard_spec = shard_spec  # last, since a thread that is pushing finds its tensors through this

        return use

    def _map_keyed(
        self, shard_spec: ShardSpec, keys: Collection[ArrayKey], addresses: np.ndarray
    ) -> dict[int, KeyedRows]:
        """Their arrays have files of their own, and are empty in the catalog."""
        keyed = {}
        for index, tensor in enumerate(shard_spec.tensors):
            if tensor.keyed and (index, WEIGHTS) in keys:
                columns = _keyed_columns(shard_spec, index, keys)
                keyed[index] = KeyedRows(self.folder / f"keyed-{index}", columns, self.keyed.get(index))
                self._pins = self._pins or Mapping(self.folder / at.PINS_FILE)
                addresses[index, at.PINS_AT] = self._pins.address
        return keyed

    def grow(
        self,
        allocator: Allocator,
        keys: Iterable[ArrayKey],
        live: Iterable[int] = (),
        *,
        spec: ModelSpec | None = None,
        fill: Fill | None = None,
        rewritten: Iterable[int] = (),
        fill_keyed: Callable[[int, KeyedRows], None] | None = None,
        unclaimed: Collection[int] = (),
    ) -> None:
        """Adds the arrays that are missing, all or none. `spec` may append tensors.

        The tensors in `unclaimed` get neither memory nor values here. `claim` gives them memory later.
        """
        with self.growing, contextlib.ExitStack() as undo:
            old, spec = self._catalog, spec or self.spec
            shard_spec = ShardSpec(spec, self.shard)
            # Like arrays lie together, so that reading the weights alone is one stream.
            missing = sorted(sought := set(keys) - self.arrays.keys(), key=lambda key: key[::-1])
            new = range(len(self.tensor_words), len(spec.tensors))
            now = [(index, _WORDS) for index in new]
            now += [(index, name) for index in new if _has_marked_rows(shard_spec, index) for name in MARK_COLUMNS]
            now += [key for key in missing if key[0] not in unclaimed]
            later = [key for key in missing if key[0] in unclaimed]
            placed, segments = list[tuple[int, str, int, int]](), list[Mapping]()
            for wanted in filter(None, (now, later)):
                number = old.segments + len(segments)
                segment, offsets = self._new_segment(allocator, number, shard_spec, wanted, claimed=wanted is now)
                undo.callback(segment.path.unlink, missing_ok=True)
                segments.append(segment)
                placed += [(*key, number, offset) for key, offset in offsets.items()]
                for key, offset in offsets.items() if wanted is now else ():
                    if key in sought and not spec.tensors[key[0]].keyed:
                        if value := spec.first_value(key[1]):
                            _view(segment, offset, shard_spec, key).fill(value)
                        if fill:
                            fill(key, _view(segment, offset, shard_spec, key))
            keyed = {key for key in missing if spec.tensors[key[0]].keyed}
            undo.callback(self._remove_keyed_files, keyed)
            for index in {index for index, _ in keyed}:
                if (made := self._grow_keyed(allocator, spec, shard_spec, index, keyed)) is not None and fill_keyed:
                    fill_keyed(index, made)
            catalog = msgspec.structs.replace(
                old,
                spec=spec,
                segments=old.segments + len(segments),
                arrays=old.arrays + placed,
                live=sorted(self.live.union(live)),
                rewritten=sorted(self.rewritten.union(rewritten)),
            )
            use = self._prepare(catalog, segments)
            replace_file(self.folder / at.CATALOG_FILE, msgspec.msgpack.encode(catalog))
            undo.pop_all()
            use()
            self.add(at.REVISION)

    def configure(self, allocator: Allocator, index: int, options: Keyed, std: float) -> None:
        """Gives a keyed table other options, and the arrays that they need. Every row counts as just used."""
        with self.growing:
            table, tensors = self.keyed[index], list(self.spec.tensors)
            init = tensors[index].init
            tensors[index] = msgspec.structs.replace(
                tensors[index], keyed=options, init=init and msgspec.structs.replace(init, std=std)
            )
            spec = msgspec.structs.replace(self.spec, tensors=tuple(tensors))
            columns = _keyed_columns(ShardSpec(spec, self.shard), index, self.arrays)
            step = int(self.tensor_words[index][at.STEP].astype(np.int32))
            for name in columns.keys() - table.columns.keys():
                value = step if name == LAST_USED else table.header[at.USES_FLOOR]
                table.add_array(allocator, name, columns[name], value, f"table {tensors[index].name!r}")
            self.grow(allocator, (), spec=spec)
            for name in table.columns.keys() - columns.keys():
                table.path(name).unlink()

    def _remove_keyed_files(self, keys: Iterable[ArrayKey]) -> None:
        """Of arrays that could not be added. Without its weights, that is all of a table's."""
        names = {f"keyed-{index}-{'*' if name == WEIGHTS else name}" for index, name in keys}
        for path in self.folder.glob("keyed-*") if names else ():
            if {path.name, f"keyed-{path.name.split('-')[1]}-*"} & names:
                path.unlink()

    def _new_segment(
        self, allocator: Allocator, number: int, shard_spec: ShardSpec, keys: list[ArrayKey], claimed: bool
    ) -> tuple[Mapping, dict[ArrayKey, int]]:
        offsets, size = {}, 0
        for key in keys:
            offsets[key] = size
            size += (_nbytes(shard_spec, key) + 63) & ~63
        path = self.folder / f"segment-{number}"
        path.unlink(missing_ok=True)  # left by a kill part-way through growing
        return allocator.allocate(path, max(size, 64), f"model {self.name!r}", claimed), offsets

    def _grow_keyed(
        self, allocator: Allocator, spec: ModelSpec, shard_spec: ShardSpec, index: int, keys: set[ArrayKey]
    ) -> KeyedRows | None:
        """Returns the table if it is new."""
        columns, purpose = _keyed_columns(shard_spec, index, keys), f"table {spec.tensors[index].name!r}"
        if index in self.keyed:
            for name in columns.keys() - self.keyed[index].columns.keys():
                self.keyed[index].add_array(allocator, name, columns[name], spec.first_value(name), purpose)
            return None
        if not self._pins:
            allocator.allocate(self.folder / at.PINS_FILE, limits.WORKERS * at.MAX_LANES * at.PIN_BYTES, purpose)
        return KeyedRows.create(allocator, self.folder / f"keyed-{index}", columns, purpose)

    def whole(self, key: ArrayKey) -> np.ndarray:
        """Returns an array, which may be a keyed table's."""
        return self.keyed[key[0]].array(key[1]) if key[0] in self.keyed else self.arrays[key]

    def marks(self, index: int) -> list[np.ndarray]:
        """Returns those of a tensor's rows and of its blocks, or none if it has none."""
        if (table := self.keyed.get(index)) is not None:
            return [table.array(name) for name in MARK_COLUMNS]
        return [self._marks[index, name] for name in MARK_COLUMNS if (index, name) in self._marks]

    def mark(self, index: int, rows: np.ndarray | None = None) -> None:
        """After a change to those rows of a tensor, or to any part of it."""
        if rows is None or not (marks := self.marks(index)):
            self.tensor_words[index][at.WHOLE_MARK] = 1
        else:
            marks[0][rows] = 1
            marks[1][rows >> at.MARK_BLOCK_BITS] = 1
            self.tensor_words[index][at.ROWS_MARK] = 1

    def claim(self, allocator: Allocator, index: int, rows: list[range]) -> None:
        """Gives memory to some rows of a tensor that was left unclaimed."""
        for tensor, name, number, offset in self._catalog.arrays:
            if tensor == index and (tensor, name) in self.arrays:
                size = self.shard_spec.row_length_of((index, name)) * self.shard_spec.itemsizes[index]
                extents = [range(offset + each.start * size, offset + each.stop * size) for each in rows]
                allocator.claim(self._segments[number], extents, f"table {self.spec.tensors[index].name!r}")

    def start_pacing(self, allocator: Allocator) -> None:
        """Resets the estimates, when a worker joins a model that has no others."""
        if not self._pacing:
            draft = self.folder / f"{at.PACING_FILE}.new"  # a kill must not leave a short file under the real name
            pacing = allocator.allocate(draft, 8 * at.PACING_WORDS, f"model {self.name!r}")
            draft.rename(self.folder / at.PACING_FILE)
            self._map_pacing(pacing)
            self.add(at.REVISION)
        np.asarray(self._pacing_words)[: at.PACES] = 0

    def _map_pacing(self, pacing: Mapping | None) -> None:
        self._pacing, self.pacing_at = pacing, pacing.address if pacing else 0
        self._pacing_words = pacing.bytes.view(np.int64).data if pacing else memoryview(b"")

    def pace(self) -> tuple[float, float]:
        """Returns how many workers are pushing, and the factor on the last push's learning rate."""
        assert self._pacing
        figures = self._pacing.bytes.view(np.float64)
        return 1 + float(figures[at.OTHERS]), 1 - float(figures[at.RATE_CUT])

    @property
    def looks_ahead(self) -> bool:
        """Whether workers should ask for look-ahead offsets. With two, Nesterov steps are as good, and quicker."""
        words = self.words
        return (
            words[at.WORKERS_PRESENT] > 2
            and is_paced(words[at.POLICY])
            and self.pacing_at != 0
            and self._pacing_words[at.OTHERS] != 0
        )

    def pace_of(self, slot: int) -> np.ndarray:
        """Returns the measures of a slot's open push. They are empty if the model has never been paced."""
        figures = self._pacing.bytes.view(np.float64) if self._pacing else np.zeros(0)
        return figures[at.PACES + slot * at.PACE_WORDS :][: at.PACE_WORDS]

    @property
    def version(self) -> int:
        return self.words[at.ORIGIN] + sum(self.words[at.PUSHES : at.PUSHES + self.words[at.SLOTS_USED]])

    @property
    def unit(self) -> Unit:
        """The kernels that its pushes need now."""
        return self._units[is_paced(self.words[at.POLICY])]

    def add(self, word: int, amount: int = 1) -> None:
        atomics.fetch_add(self.control.address + 8 * word, amount)

    def note_replacement(self) -> None:
        self.words[at.REPLACEMENT] = secrets.randbits(59) + 1

    @property
    def reached(self) -> np.ndarray:
        """For each shard, how many changes it is known to have had. Empty for a model with no shards."""
        return np.asarray(self.words[at.REACHED :][: len(self.spec.shards)])

    def free(self) -> None:
        """Gives the arrays' memory back at once, since a worker that is idle may map it for a long time."""
        self.add(at.FREED)
        for segment in self._segments:
            segment.free()
        for table in self.keyed.values():
            table.free()

    def set_step(self, index: int, step: int, moment_bound: float) -> None:
        self.tensor_words[index][at.STEP] = step
        self.tensor_words[index].view(np.float64)[at.MOMENT_BOUND] = moment_bound

    def steps(self) -> list[int]:
        return [int(words[at.STEP]) for words in self.tensor_words]


def _view(segment: Mapping, offset: int, shard_spec: ShardSpec, key: ArrayKey) -> np.ndarray:
    return segment.bytes[offset : offset + shard_spec.nbytes_of(key)].view(shard_spec.tensors[key[0]].stored)


def _has_marked_rows(shard_spec: ShardSpec, index: int) -> bool:
    """Among the segments. A keyed table's marks grow with it."""
    tensor = shard_spec.tensors[index]
    is_matrix = tensor.trainable and len(tensor.shape) > 1 and tensor.row_length <= _LONGEST_MARKED_ROW
    return is_matrix and len(shard_spec.rows[index]) >= _FEWEST_MARKED_ROWS


def _nbytes(shard_spec: ShardSpec, key: ArrayKey) -> int:
    if column := MARK_COLUMNS.get(key[1]):
        return column.nbytes(len(shard_spec.rows[key[0]]))
    return 8 * at.TENSOR_WORDS if key[1] == _WORDS else shard_spec.nbytes_of(key)


def _address_columns(shard_spec: ShardSpec) -> dict[str, int]:
    states = {name: at.STATE_0 + position for position, name in enumerate(shard_spec.rule.state_names)}
    marks = {name: column.address_column for name, column in MARK_COLUMNS.items()}
    return {WEIGHTS: at.WEIGHTS_AT, _WORDS: at.WORDS_AT} | states | marks


def _keyed_columns(shard_spec: ShardSpec, index: int, keys: Collection[ArrayKey]) -> dict[str, Column]:
    tensor = shard_spec.tensors[index]
    assert tensor.keyed
    columns = {IDS: ID_COLUMN} | MARK_COLUMNS | ({USES: USES_COLUMN} if tensor.keyed.max_rows else {})
    columns |= {LAST_USED: LAST_USED_COLUMN} if tensor.keyed.steps_to_live else {}
    for name, address_column in _address_columns(shard_spec).items():
        if name != _WORDS and (index, name) in keys:
            columns[name] = Column(address_column, tensor.stored, shard_spec.row_length_of((index, name)))
    return columns
