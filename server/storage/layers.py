"""A model's files in a checkpoint: one with all its arrays, and any that hold what has changed since.

A save links to the files of the save before, and adds one. So every checkpoint's folder is complete by itself.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hogwild.engine.keyed import IDS
from hogwild.protocol.model import ArrayKey
from hogwild.protocol.payload import Bytes, as_bytes
from hogwild.server.changes import START, ChangeRecord
from hogwild.server.storage.checksums import write_summed
from hogwild.server.storage.files import CHUNK_BYTES, StoredArray, chunks, safetensors_header, stamp
from hogwild.server.storage.manifest import WAITING_COUNTS, WAITING_IDS, SavedModel

Source = Callable[[ArrayKey], Iterable[np.ndarray]]
_Arrays = Mapping[ArrayKey, np.ndarray]
_Extents = dict[ArrayKey, np.ndarray]

EXTENT = 256  # bytes that are saved together if any of them has changed
_LEAST_BYTES = 4 << 20  # a smaller model is saved whole
_MOST_FILES, _MOST_CHANGED = 64, 0.5  # as is one with more layers, or of which more than this part has changed
_WAITING = WAITING_IDS, WAITING_COUNTS


def write_whole(folder: Path, number: int, model: SavedModel, source: Source) -> None:
    def content() -> Iterator[Bytes]:
        stored = model.stored_arrays()
        yield safetensors_header(stored.values())
        for key in stored:
            for chunk in source(key):
                model.check(key, chunk)
                yield as_bytes(chunk)

    model.changes, model.overflowed = (), ()
    model.checksum = write_summed(folder / model.file_names(number)[0], content())


def add_layer(folder: Path, number: int, model: SavedModel, content: list[Bytes]) -> None:
    """Adds a layer over the files that have just been written."""
    if content:
        first, earlier = model.file_names(number)[0], model.changes
        model.changes += ("",)
        names = model.file_names(number)
        (folder / first).rename(folder / names[0])
        model.changes = (*earlier, write_summed(folder / names[-1], content))


class _Saved(NamedTuple):
    time: int  # in the record of changes
    waiting: _Arrays  # these have no marks, and so are compared


class _Last(NamedTuple):
    saved: _Saved
    model: SavedModel
    files: dict[Path, tuple[int, int, int]]  # each with its stamp, which shows if it has been modified


class Layers:
    """Saves one running model incrementally."""

    def __init__(self, record: ChangeRecord) -> None:
        self._record, self._whole_seconds = record, 0.0
        self._last: _Last | None = None
        self._written: _Saved | None = None
        self.seconds = 0.0  # that it took in the last save, if that grows with the model

    @property
    def saved_until(self) -> int:
        """A time in the record."""
        return self._written.time if self._written else START

    def seconds_for(self, share: float) -> float:
        """To save so much of the model, with its part of the whole save that the layers will make due."""
        return self._whole_seconds * min(share + max(share, 1 / _MOST_FILES), 1)

    def write(
        self, folder: Path, number: int, model: SavedModel, arrays: _Arrays, as_of: int, may_add_layer: bool
    ) -> None:
        """`as_of` is from the record, and from before any of the arrays is read."""
        last, self._last, self._written = self._last, None, None  # until this save is known to have worked
        if (size := sum(arrays[key].nbytes for key in model.arrays)) < _LEAST_BYTES:
            return write_whole(folder, number, model, lambda key: chunks(arrays[key]))
        began = time.monotonic()
        changed = self._changed(model, arrays, last.saved, _MOST_CHANGED * size) if last and may_add_layer else None
        if not (last and changed is not None and _add_to(last, folder, number, model, arrays, changed)):
            write_whole(folder, number, model, lambda key: chunks(arrays[key]))
            self._whole_seconds = time.monotonic() - began
        self.seconds = time.monotonic() - began
        self._written = _Saved(as_of, {key: each for key, each in arrays.items() if key[1] in _WAITING})
        return None

    def saved_in(self, folder: Path, number: int, model: SavedModel) -> None:
        if self._written and not model.overflowed:
            paths = [folder / name for name in model.file_names(number)]
            self._last = _Last(self._written, model, {path: stamp(path) for path in paths})

    def _changed(self, model: SavedModel, arrays: _Arrays, last: _Saved, most_bytes: float) -> _Extents | None:
        """None if that is more than so many bytes."""
        changed: _Extents = {}
        rows = {index: self._record.rows_since(index, last.time) for index in range(len(model.spec.tensors))}
        for (index, name), array in ((key, arrays[key]) for key in model.stored_arrays()):
            own = self._record.new_ids_since(index, last.time) if name == IDS else rows[index]
            if name in _WAITING:
                found = _differing(last.waiting.get((index, name), array[:0]), array)
            elif own is not None:
                found = _extents_of(own, model, index, array)
            elif array.nbytes <= most_bytes:
                found = np.arange(-(-array.nbytes // EXTENT))
            else:
                return None
            if (most_bytes := most_bytes - EXTENT * len(found)) < 0:
                return None
            changed |= {(index, name): found} if len(found) else {}
        return changed

    def rows_again(self, model: SavedModel, arrays: _Arrays, as_of: int) -> list[Bytes]:
        """Returns a layer with the keyed rows that were reassigned during the save, whose ids may not match them."""
        slots = {index: self._record.new_ids_since(index, as_of) for index in model.keyed}
        keys = (key for key in model.arrays if key[0] in slots and key[1] not in _WAITING)
        changed = {key: found for key in keys if len(found := _extents_of(slots[key[0]], model, key[0], arrays[key]))}
        return list(_content(model, arrays, changed)) if changed else []


def _extents_of(rows: np.ndarray, model: SavedModel, index: int, array: np.ndarray) -> np.ndarray:
    """For rows in rising order. It leaves out any that a keyed table has gained since it had that array."""
    if not len(rows):
        return rows
    count = model.keyed[index].rows if index in model.keyed else len(model.rows()[index])
    rows, size = rows[rows < count], array.nbytes // max(count, 1)
    starts, ends = rows * size // EXTENT, -(-(rows + 1) * size // EXTENT)
    starts[1:] = np.maximum(starts[1:], ends[:-1])
    lengths = ends - starts
    return np.repeat(ends - np.cumsum(lengths), lengths) + np.arange(lengths.sum())  # type: ignore[no-any-return]


def _differing(before: np.ndarray, now: np.ndarray) -> np.ndarray:
    old, new = extents(before[: len(now)])[0], extents(now)[0]
    changed = np.flatnonzero((old != new[: len(old)]).any(1))
    is_same_end = np.array_equal(extents(before)[1], extents(now)[1]) and len(before) == len(now)
    return changed if is_same_end else np.concatenate([changed, np.arange(len(old), -(-now.nbytes // EXTENT))])


def _add_to(last: _Last, folder: Path, number: int, model: SavedModel, arrays: _Arrays, changed: _Extents) -> bool:
    """Links the last save's files, and adds a layer. False if the model is better saved whole, or must be."""
    before, sizes = last.model.stored_arrays(), [size for _, size, _ in last.files.values()]
    if before.keys() != set(model.arrays) or any(arrays[key].nbytes < each.nbytes for key, each in before.items()):
        return False
    if len(sizes) >= _MOST_FILES or sum(sizes[1:]) + EXTENT * sum(map(len, changed.values())) > sizes[0]:
        return False
    model.checksum, model.changes = last.model.checksum, last.model.changes + ("",) * bool(changed)
    paths = [folder / name for name in model.file_names(number)]
    if not _link(last, paths[: len(last.files)]):
        return False
    if changed:
        model.changes = (*last.model.changes, write_summed(paths[-1], _content(model, arrays, changed)))
    return True


def _content(model: SavedModel, arrays: _Arrays, changed: _Extents) -> Iterator[Bytes]:
    stored, listed = model.stored_arrays(), []
    for key, ids in changed.items():
        listed.append(StoredArray(f"at/{stored[key].name}", "int64", ids.shape, ids.nbytes))
        listed.append(StoredArray(stored[key].name, "uint8", (len(ids), EXTENT), len(ids) * EXTENT))
    yield safetensors_header(listed)
    for key, ids in changed.items():
        yield as_bytes(ids)
        whole, tail = extents(arrays[key])
        for start in range(0, len(ids), CHUNK_BYTES // EXTENT):
            some = ids[start : start + CHUNK_BYTES // EXTENT]
            values = whole.take(some[some < len(whole)], axis=0).reshape(-1)
            if some[-1] == len(whole):
                values = np.concatenate([values, tail, np.zeros(EXTENT - len(tail), np.uint8)])
            model.check(key, values.view(arrays[key].dtype))
            yield as_bytes(values)


def extents(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns an array's bytes, as whole extents and the remainder."""
    content, end = array.view(np.uint8), array.nbytes - array.nbytes % EXTENT
    return content[:end].reshape(-1, EXTENT), content[end:]


def _link(last: _Last, links: list[Path]) -> bool:
    """False if the last save's files have been modified, or this filesystem has no hard links."""
    try:
        if all(stamp(path) == known for path, known in last.files.items()):
            for path, link in zip(last.files, links, strict=True):
                os.link(path, link)
            return True
    except OSError:
        for link in links:
            link.unlink(missing_ok=True)
    return False
