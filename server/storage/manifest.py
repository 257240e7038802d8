"""What a checkpoint holds beside its arrays: a manifest that carries its own checksum, and an entry for each model.

An entry has a file to itself, so that checkpoints can share those of the models that have not changed.
"""

import contextlib
import hashlib
import math
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from hogwild.engine.keyed import IDS, LAST_USED, USES
from hogwild.engine.slot import OpenPush
from hogwild.protocol.epochs import lineage_of, new_lineage
from hogwild.protocol.errors import CheckpointError
from hogwild.protocol.messages import Arrays, Edited
from hogwild.protocol.model import ArrayKey, Count, ModelSpec, Name, row_ranges
from hogwild.protocol.outline import Outline
from hogwild.protocol.rules import WEIGHTS
from hogwild.protocol.shortage import reason_for
from hogwild.protocol.staleness import Policy
from hogwild.server.batches import Position
from hogwild.server.load_log import Loads
from hogwild.server.reports import Reports
from hogwild.server.storage.files import StoredArray, sync_folder, write_durably

FORMAT = 7
WAITING_IDS, WAITING_COUNTS = "waiting_ids", "waiting_counts"
# A keyed table's arrays, beside weights and state.
_KEYED_TYPES = {IDS: "int64", USES: "int32", LAST_USED: "int32", WAITING_IDS: "int64", WAITING_COUNTS: "int32"}


class SavedWorker(msgspec.Struct):
    id: Count
    state: Count
    number: Count
    label: str
    push: OpenPush | None = None
    connected: bool = False


class SavedEdit(msgspec.Struct):
    edits: tuple[Edited, ...]
    sha256: str  # of the file that holds its payload


class SavedKeyed(msgspec.Struct):
    rows: Count  # with any free slots
    limit: Count  # this shard's part of `max_rows`
    waiting: Count = 0
    evicted: Count = 0
    floor: Count = 0


class _Stored(msgspec.Struct, kw_only=True):
    name: Name
    version: Count
    lineage: Count = 0
    # Trained tensors whose weights or state are not finite.
    overflowed: tuple[Count, ...] = msgspec.field(default=(), name="spoilt")
    checksum: str = ""
    sha256: str | msgspec.UnsetType = msgspec.UNSET  # that field's name before format 7
    changes: tuple[str, ...] = ()  # the checksums of the layers that follow the first file

    def __post_init__(self) -> None:
        self.checksum, self.sha256 = self.sha256 or self.checksum, msgspec.UNSET

    def file_names(self, number: int) -> list[str]:
        """With layers, the first file has another name, so that nobody mistakes it for the whole model."""
        parts = [".base", *(f".changes-{n + 1}" for n in range(len(self.changes)))] if self.changes else [""]
        return [f"model-{number}{part}.safetensors" for part in parts]


class Listed(_Stored, kw_only=True, omit_defaults=True):
    """A model in a manifest."""

    entry: str = ""  # its entry's checksum. Before format 4, the entry was in the manifest


class SavedModel(_Stored, kw_only=True):
    spec: ModelSpec
    shard: Count
    arrays: Arrays
    live: list[Count]
    steps: list[Count]
    moment_bounds: list[float]
    staleness: str
    joins: Count
    totals: dict[str, Count]
    reports: Reports = msgspec.field(name="board")  # its name in format 1
    workers: list[SavedWorker]  # saved only at a clean stop, so that they can carry on after the restart
    outline: Outline = Outline()
    rewritten: tuple[Count, ...] = ()  # tensors that have changed, though they are not live
    unfinished: tuple[SavedWorker, ...] = ()  # as `workers`, but each has an open push that its retry will finish
    keyed: dict[Count, SavedKeyed] = msgspec.field(default_factory=dict)
    writes: Count = 0  # how many stores and edits it has had
    loads: Loads = msgspec.field(default_factory=dict)
    final_edit: SavedEdit | None = None  # which the arrays do not hold yet
    in_use: bool = False  # workers were connected, and the server was not stopping
    reached: tuple[Count, ...] = ()  # for each shard: how many pushes and writes it is known to have had
    rollback: Count = 0  # the id of its last rollback
    position: Position | None = None  # in the data that its workers share
    tables_behind: Count = 0  # the pushes in its version that its tables have lost with a machine

    def __post_init__(self) -> None:
        super().__post_init__()
        count, names = len(self.spec.tensors), {WEIGHTS, *self.spec.rule_record.state_names}
        Policy.parse(self.staleness)
        if (
            self.shard >= max(len(self.spec.shards), 1)
            or not len(self.steps) == len(self.moment_bounds) == count
            or any(index >= count for index in (*self.live, *self.rewritten, *self.overflowed, *self.outline.places))
            or self.keyed.keys() != {index for index, tensor in enumerate(self.spec.tensors) if tensor.keyed}
            or any(index >= count or name not in names for index, name in self.weights_and_state())
            or not {(index, IDS) for index in self.keyed} <= set(self.arrays)
            or not {(index, WEIGHTS) for index in range(count)} <= set(self.arrays)
            or not all(worker.push and len(worker.push.claims) <= count for worker in self.unfinished)
            or len(self.reached) not in (0, len(self.spec.shards))
            or self.lineage > lineage_of(1 << 59)
            or not all(series.recent for series in self.reports.metrics.values())
        ):
            raise ValueError(f"the entry for model {self.name!r} contradicts itself")

    def weights_and_state(self) -> list[ArrayKey]:
        return [key for key in self.arrays if not (key[0] in self.keyed and key[1] in _KEYED_TYPES)]

    def without_workers(self) -> "SavedModel":
        """Returns the model as the start of a new lineage, so that no worker's own copy can replace it."""
        totals = self.totals | {"partial": self.totals.get("partial", 0) + len(self.unfinished)}
        position = self.position and msgspec.structs.replace(self.position, losses=[], shards_behind=[])
        return msgspec.structs.replace(
            self, workers=[], unfinished=(), totals=totals, lineage=new_lineage(), position=position
        )

    def check(self, key: ArrayKey, values: np.ndarray) -> None:
        """Notes the tensor as overflowed if these values, which are being saved, are not all finite."""
        if self.steps[key[0]] and key[0] not in self.overflowed and not np.isfinite(values).all():
            self.overflowed += (key[0],)

    def describe_overflow(self) -> str:
        names = ", ".join(repr(self.spec.tensors[index].name) for index in self.overflowed[:4])
        return f"model {self.name!r} has overflowed: {names} holds a NaN or an infinity at version {self.version}"

    def listed(self, entry: str) -> Listed:
        return Listed(entry=entry, **{name: getattr(self, name) for name in _Stored.__struct_fields__})

    def rows(self) -> list[range]:
        return row_ranges(self.spec.tensors, len(self.spec.shards) or 1)[self.shard]

    def stored_arrays(self) -> dict[ArrayKey, StoredArray]:
        """Returns them in file order, which is widest type first so that every array is aligned."""
        rows = self.rows()
        found = {key: self._stored_array(*key, len(rows[key[0]])) for key in self.arrays}
        return dict(sorted(found.items(), key=lambda item: (-np.dtype(item[1].dtype).itemsize, item[0])))

    def _stored_array(self, index: int, name: str, rows: int) -> StoredArray:
        tensor, keyed = self.spec.tensors[index], self.keyed.get(index)
        if keyed:
            rows = keyed.waiting if name in (WAITING_IDS, WAITING_COUNTS) else keyed.rows
        dtype, shape = tensor.stored.name, tensor.shape if rows == tensor.rows else (rows, *tensor.shape[1:])
        if name in _KEYED_TYPES or ((state := self.spec.rule_record.state(name)) and state.by_row):
            dtype, shape = _KEYED_TYPES.get(name, dtype), (rows,)
        return StoredArray(f"{name}/{tensor.name}", dtype, shape, math.prod(shape) * np.dtype(dtype).itemsize)


class Tag(msgspec.Struct, frozen=True):
    """Each model has tags of its own, so that one trial's "best" does not replace another's."""

    name: Name
    model: Name | None = None


class Manifest(msgspec.Struct, omit_defaults=True):
    server: Name
    created: float
    exact: bool
    models: list[Listed]
    tag: Tag | None = None
    copy_of: Count = 0  # the checkpoint that a rollback went back to
    group: Count = 0  # the same in the checkpoints that several shards made together
    is_automatic: bool = False  # the server chose when to save it


class Label(msgspec.Struct, frozen=True):
    """These are also in a file of their own, so that damage to a manifest cannot hide what its checkpoint was."""

    tag: Tag | None = None
    copy_of: Count = 0
    group: Count = 0
    is_automatic: bool = False
    created: float = 0.0


NO_LABEL = Label()


class _Entries(msgspec.Struct):
    models: list[SavedModel]


class _Checksummed(msgspec.Struct):
    format: int
    sha256: str = ""  # with defaults, so that the number of any later format can be read
    content: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)


class DamagedError(CheckpointError):
    pass


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Only content that is wrong or missing is damage. Any other failure says nothing about the checkpoint."""
    try:
        yield
    except (
        FileNotFoundError,
        IsADirectoryError,
        NotADirectoryError,
        ValueError,
        RecursionError,
        msgspec.DecodeError,
    ) as error:
        raise DamagedError(f"checkpoint {path} is damaged: {error}") from None
    except (OSError, MemoryError) as error:
        raise CheckpointError(f"cannot read {getattr(error, 'filename', None) or path}: {reason_for(error)}") from None


def _content(path: Path) -> msgspec.Raw:
    outer = msgspec.json.decode((path / "manifest.json").read_bytes(), type=_Checksummed)
    if outer.format > FORMAT:
        raise CheckpointError(
            f"checkpoint {path} has format {outer.format}, and this release reads up to {FORMAT}: upgrade hogwild"
        )
    if outer.format < 1 or hashlib.sha256(outer.content).hexdigest() != outer.sha256:
        raise ValueError("manifest.json does not match its checksum")
    return outer.content


def read_manifest(path: Path) -> Manifest:
    with reading(path):
        return msgspec.json.decode(_content(path), type=Manifest)


def read_label(path: Path) -> Label | None:
    """None if neither of its copies can be read."""
    with contextlib.suppress(DamagedError), reading(path):
        return msgspec.json.decode(_content(path), type=Label)
    with contextlib.suppress(DamagedError), reading(path):
        return msgspec.json.decode((path / "label.json").read_bytes(), type=Label)
    return None


def entry_name(number: int) -> str:
    return f"model-{number}.json"


def read_models(path: Path, manifest: Manifest) -> list[SavedModel]:
    with reading(path):
        if not all(listed.entry for listed in manifest.models):
            return msgspec.json.decode(_content(path), type=_Entries).models
        entries = [(path / entry_name(number)).read_bytes() for number in range(len(manifest.models))]
        for number, (entry, listed) in enumerate(zip(entries, manifest.models, strict=True)):
            if hashlib.sha256(entry).hexdigest() != listed.entry:
                raise ValueError(f"{entry_name(number)} does not match its checksum")
        return [msgspec.json.decode(entry, type=SavedModel) for entry in entries]


def check_entry(entry: bytes) -> None:
    try:
        msgspec.json.decode(entry, type=SavedModel)
    except msgspec.DecodeError as error:
        raise CheckpointError(f"this checkpoint could not be read back ({error}), so it is not kept") from None


def drop_tag(folder: Path) -> None:
    """Leaves the manifest in its own format, since an older one holds the models' entries."""
    with reading(folder):
        outer = msgspec.json.decode((folder / "manifest.json").read_bytes(), type=_Checksummed)
        fields = msgspec.json.decode(_content(folder), type=dict[str, msgspec.Raw])
    content = msgspec.json.encode({name: value for name, value in fields.items() if name != "tag"})
    outer = _Checksummed(outer.format, hashlib.sha256(content).hexdigest(), msgspec.Raw(content))
    for name, value in (("label.json", msgspec.json.decode(content, type=Label)), ("manifest.json", outer)):
        write_durably(draft := folder / f"{name}.new", [msgspec.json.encode(value)])
        draft.replace(folder / name)
    sync_folder(folder)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = msgspec.json.encode(manifest)
    outer = _Checksummed(FORMAT, hashlib.sha256(content).hexdigest(), msgspec.Raw(content))
    label = msgspec.json.decode(content, type=Label)
    write_durably(folder / "label.json", [msgspec.json.encode(label)])
    write_durably(folder / "manifest.json", [msgspec.json.encode(outer)])
