"""The checkpoint format: a folder of safetensors files under a checksummed manifest.

The files are streamed here because the safetensors library wants a second copy of what it writes, and
cannot checksum arrays that are changing. The tests read them back with it.
"""

import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from hogwild.protocol.errors import CheckpointError
from hogwild.protocol.messages import Arrays
from hogwild.protocol.model import ArrayKey, Count, ModelSpec, Name, row_ranges
from hogwild.protocol.outline import Outline
from hogwild.protocol.payload import Bytes, as_bytes
from hogwild.protocol.rules import WEIGHTS
from hogwild.protocol.staleness import Policy
from hogwild.server.reports import Reports

log = logging.getLogger("hogwild")

FORMAT = 1
_CHUNK_BYTES = 4 << 20
_DRAFT = "unfinished"
_CODES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64", "int32": "I32",
    "int16": "I16", "int8": "I8", "uint8": "U8", "bool": "BOOL", "complex64": "C64",
}  # fmt: skip


class SavedWorker(msgspec.Struct):
    id: Count
    state: Count
    number: Count
    label: str


class SavedModel(msgspec.Struct, kw_only=True):
    name: Name
    spec: ModelSpec
    shard: Count
    version: Count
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
    sha256: str = ""

    def __post_init__(self) -> None:
        count, names = len(self.spec.tensors), {WEIGHTS, *self.spec.rule_record.state_names}
        Policy.parse(self.staleness)
        if (
            self.shard >= max(len(self.spec.shards), 1)
            or not len(self.steps) == len(self.moment_bounds) == count
            or any(index >= count for index in (*self.live, *self.rewritten, *self.outline.places))
            or any(index >= count or name not in names for index, name in self.arrays)
            or not {(index, WEIGHTS) for index in range(count)} <= set(self.arrays)
            or not all(series.recent for series in self.reports.metrics.values())
        ):
            raise ValueError(f"the entry for model {self.name!r} contradicts itself")

    def rows(self) -> list[range]:
        return row_ranges(self.spec.tensors, len(self.spec.shards) or 1)[self.shard]

    def stored_arrays(self) -> dict[ArrayKey, "StoredArray"]:
        """In file order, which is widest type first so that every array is aligned."""
        found, rows = {}, self.rows()
        for index, name in sorted(self.arrays, key=lambda key: (-self.spec.tensors[key[0]].stored.itemsize, key)):
            tensor, held = self.spec.tensors[index], len(rows[index])
            shape = tensor.shape if held == tensor.rows else (held, *tensor.shape[1:])
            nbytes = held * tensor.row_length * tensor.stored.itemsize
            found[index, name] = StoredArray(f"{name}/{tensor.name}", tensor.stored.name, shape, nbytes)
        return found


class Tag(msgspec.Struct, frozen=True):
    """Each model has tags of its own, so that one trial's "best" does not replace another's."""

    name: Name
    model: Name | None = None


class Manifest(msgspec.Struct, omit_defaults=True):
    server: Name
    created: float
    exact: bool
    models: list[SavedModel]
    tag: Tag | None = None
    copy_of: Count = 0  # the checkpoint that a rollback went back to


class _Sealed(msgspec.Struct):
    format: int
    sha256: str = ""  # with defaults, so that the number of any later format can be read
    content: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)


class StoredArray(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


class DamagedError(CheckpointError):
    pass


def safetensors_header(arrays: Iterable[StoredArray]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, dtype, shape, nbytes in arrays:
        entries[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (offset, offset + nbytes)}
        offset += nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Copies of a flat array's successive parts: a checksum must see the same bytes as the file."""
    step = _CHUNK_BYTES // array.itemsize
    return (array[start : start + step].copy() for start in range(0, len(array), step))


def write_durably(path: Path, content: Iterable[Bytes]) -> str:
    digest = hashlib.sha256()
    with open(path, "wb") as file:
        for piece in content:
            digest.update(piece)
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


Source = Callable[[ArrayKey], Iterable[np.ndarray]]


def _file_content(model: SavedModel, source: Source) -> Iterator[Bytes]:
    stored = model.stored_arrays()
    yield safetensors_header(stored.values())
    for key in stored:
        yield from map(as_bytes, source(key))


def save(
    directory: Path,
    server: str,
    exact: bool,
    models: Sequence[tuple[SavedModel, Source]],
    keep: int | None,
    *,
    tag: Tag | None = None,
    copy_of: int = 0,
) -> Path:
    """Adds a checkpoint to a run's folder, whole or not at all. Prunes all but the last `keep` and the tagged ones."""
    root = directory / "checkpoints"
    draft = root / _DRAFT
    try:
        root.mkdir(exist_ok=True)
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        for number, (model, source) in enumerate(models):
            model.sha256 = write_durably(draft / f"model-{number}.safetensors", _file_content(model, source))
        manifest = Manifest(server, time.time(), exact, [model for model, _ in models], tag, copy_of)
        content = msgspec.json.encode(manifest)
        sealed = _Sealed(FORMAT, hashlib.sha256(content).hexdigest(), msgspec.Raw(content))
        write_durably(draft / "manifest.json", [msgspec.json.encode(sealed)])
        sync_folder(draft)
        taken = (int(found[0]) for path in root.iterdir() if (found := re.match("[0-9]+", path.name)))
        final = draft.rename(root / f"{max(taken, default=0) + 1:06d}")
        sync_folder(root)
        sync_folder(directory)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise CheckpointError(
            f"cannot write a checkpoint in {directory}: {error.strerror}; the last good one stays in use"
        ) from None
    if keep is not None:
        with contextlib.suppress(CheckpointError):  # if a manifest cannot be read just now, it may hold a tag
            _prune(directory, keep)
    return final


def _prune(directory: Path, keep: int) -> None:
    tagged = tags(directory).values()
    for old in existing(directory)[keep:]:
        if old not in tagged:
            with contextlib.suppress(OSError):  # renamed first, so that a kill leaves no half of it
                shutil.rmtree(old.rename(old.with_name(_DRAFT)))


def tags(directory: Path) -> dict[Tag, Path]:
    """The checkpoint that last took each, newest first."""
    found: dict[Tag, Path] = {}
    for path in existing(directory):
        with contextlib.suppress(DamagedError):
            if tag := read_manifest(path).tag:
                found.setdefault(tag, path)
    return found


def existing(directory: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in (directory / "checkpoints").glob("*") if re.fullmatch("[0-9]+", path.name)]
    return sorted(found, key=lambda path: int(path.name), reverse=True)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise CheckpointError(f"cannot read {error.filename}: {error.strerror}") from None
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise DamagedError(f"checkpoint {path} is damaged: {error}") from None


def read_manifest(path: Path) -> Manifest:
    with _reading(path):
        sealed = msgspec.json.decode((path / "manifest.json").read_bytes(), type=_Sealed)
        if sealed.format > FORMAT:
            raise CheckpointError(
                f"checkpoint {path} has format {sealed.format}, and this release reads up to {FORMAT}: upgrade hogwild"
            )
        if sealed.format < 1 or hashlib.sha256(sealed.content).hexdigest() != sealed.sha256:
            raise ValueError("manifest.json does not match its checksum")
        return msgspec.json.decode(sealed.content, type=Manifest)


class Checkpoint:
    """A verified checkpoint. Its files stay mapped, so pruning cannot pull them from under a reader."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.arrays: dict[str, dict[ArrayKey, np.ndarray]] = {}
        self.manifest = read_manifest(path)
        with _reading(path):
            for number, model in enumerate(self.manifest.models):
                self.arrays[model.name] = self._map(path / f"model-{number}.safetensors", model)

    @staticmethod
    def _map(path: Path, model: SavedModel) -> dict[ArrayKey, np.ndarray]:
        stored = model.stored_arrays()
        with open(path, "rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != model.sha256:
                raise ValueError(f"{path.name} does not match its checksum")
            content = np.memmap(file, np.uint8, "r").view(np.ndarray)
        offset = 8 + int.from_bytes(content[:8].tobytes(), "little")
        if offset + sum(array.nbytes for array in stored.values()) != len(content):
            raise ValueError(f"{path.name} does not hold what the manifest lists")
        arrays = {}
        for key, array in stored.items():
            arrays[key] = content[offset : offset + array.nbytes].view(array.dtype)
            offset += array.nbytes
        return arrays


def latest(directory: Path, *, set_aside: bool = False) -> Checkpoint | None:
    """The newest sound checkpoint; None if there never was one. Damaged ones are named, never deleted."""
    damaged: dict[Path, DamagedError] = {}
    if set_aside and (directory / "checkpoints" / _DRAFT).exists():
        log.warning("a save was cut short in %s; using the last good checkpoint", directory)
        shutil.rmtree(directory / "checkpoints" / _DRAFT)
    for path in existing(directory):
        try:
            found = Checkpoint(path)
        except DamagedError as error:
            damaged[path] = error
            continue
        for bad, reason in damaged.items():
            log.warning("%s; using the last good one, %s", reason, path.name)
            if set_aside:  # so that it does not count among those kept
                bad.rename(bad.with_suffix(".damaged"))
        return found
    if damaged:
        raise CheckpointError(f"{next(iter(damaged.values()))}, and there is no good one before it")
    return None
