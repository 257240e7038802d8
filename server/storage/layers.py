"""A model's files in a checkpoint: one with all its arrays, and any that hold what has changed since.

A save links to the files of the save before, and adds one. So every checkpoint's folder is complete by itself.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hogwild.engine.calls import fingerprints
from hogwild.protocol.model import ArrayKey
from hogwild.protocol.payload import Bytes, as_bytes
from hogwild.server.storage.files import CHUNK_BYTES, StoredArray, chunks, safetensors_header, stamp, write_durably
from hogwild.server.storage.manifest import WAITING_COUNTS, WAITING_IDS, SavedModel

Source = Callable[[ArrayKey], Iterable[np.ndarray]]
_Hashes = dict[ArrayKey, np.ndarray]

EXTENT = 256  # bytes that are saved together if any of them has changed. Their hash takes 8
_LEAST_BYTES = 4 << 20  # a smaller model is saved whole
_MOST_FILES, _MOST_CHANGED = 64, 0.5  # as is one with more layers, or whose layers exceed this part of its size


def write_whole(folder: Path, number: int, model: SavedModel, source: Source) -> None:
    def content() -> Iterator[Bytes]:
        stored = model.stored_arrays()
        yield safetensors_header(stored.values())
        for key in stored:
            for chunk in source(key):
                model.check(key, chunk)
                yield as_bytes(chunk)

    model.changes, model.overflowed = (), ()
    model.sha256 = write_durably(folder / model.file_names(number)[0], content())


def add_layer(folder: Path, number: int, model: SavedModel, content: list[Bytes]) -> None:
    """Adds a layer over the files that have just been written."""
    if content:
        first, earlier = model.file_names(number)[0], model.changes
        model.changes += ("",)
        names = model.file_names(number)
        (folder / first).rename(folder / names[0])
        model.changes = (*earlier, write_durably(folder / names[-1], content))


def _hashes_of(values: np.ndarray) -> np.ndarray:
    hashes = np.empty(-(-values.nbytes // EXTENT), np.int64)
    fingerprints.of_extents(values.view(np.uint8), EXTENT, hashes)
    return hashes


def _lengthened(hashes: np.ndarray, array: np.ndarray) -> np.ndarray:
    missing = -(-array.nbytes // EXTENT) - len(hashes)
    return np.pad(hashes, (0, missing)) if missing else hashes


class _Saved(NamedTuple):
    model: SavedModel
    files: dict[Path, tuple[int, int, int]]  # each with its stamp, which shows if it has been modified
    hashes: _Hashes


class Layers:
    """Saves one running model incrementally."""

    def __init__(self) -> None:
        self._last: _Saved | None = None
        self._hashes: _Hashes = {}

    def write(
        self, folder: Path, number: int, model: SavedModel, arrays: Mapping[ArrayKey, np.ndarray], may_add_layer: bool
    ) -> None:
        last, self._last = self._last, None  # until this save is known to have worked
        size, self._hashes = sum(arrays[key].nbytes for key in model.arrays), {}
        if size < _LEAST_BYTES:
            return write_whole(folder, number, model, lambda key: chunks(arrays[key]))
        if last and may_add_layer and (changed := _changes(last, model, arrays, size)) is not None:
            model.sha256, model.changes = last.model.sha256, last.model.changes + ("",) * bool(changed)
            paths = [folder / name for name in model.file_names(number)]
            if _link(last, paths[: len(last.files)]):
                self._hashes = {key: _lengthened(hashes, arrays[key]) for key, hashes in last.hashes.items()}
                if changed:
                    content = self._changed_content(model, arrays, changed)
                    model.changes = (*last.model.changes, write_durably(paths[-1], content))
                return None
        return write_whole(folder, number, model, lambda key: self._noting_hashes(key, arrays[key]))

    def saved_in(self, folder: Path, number: int, model: SavedModel) -> None:
        if self._hashes and not model.overflowed:
            paths = [folder / name for name in model.file_names(number)]
            self._last = _Saved(model, {path: stamp(path) for path in paths}, self._hashes)

    def rows_again(
        self, model: SavedModel, arrays: Mapping[ArrayKey, np.ndarray], slots: Mapping[int, np.ndarray]
    ) -> list[Bytes]:
        """Returns a layer with the keyed rows that were reassigned during the save, whose ids may not match them."""
        changed = {}
        for index, name in model.arrays:
            if index in slots and name not in (WAITING_IDS, WAITING_COUNTS):
                size = arrays[index, name].nbytes // model.keyed[index].rows
                starts, ends = slots[index] * size // EXTENT, ((slots[index] + 1) * size - 1) // EXTENT
                every = np.minimum(starts[:, None] + np.arange(size // EXTENT + 2), ends[:, None])
                changed[index, name] = np.unique(every)
        return list(self._changed_content(model, arrays, changed)) if changed else []

    # Pushes go on meanwhile, so hashes are always taken of the copies that are written.

    def _noting_hashes(self, key: ArrayKey, array: np.ndarray) -> Iterator[np.ndarray]:
        hashes = self._hashes[key] = np.empty(-(-array.nbytes // EXTENT), np.int64)
        for number, chunk in enumerate(chunks(array)):
            hashes[number * CHUNK_BYTES // EXTENT :][: CHUNK_BYTES // EXTENT] = _hashes_of(chunk)
            yield chunk

    def _changed_content(
        self, model: SavedModel, arrays: Mapping[ArrayKey, np.ndarray], changed: dict[ArrayKey, np.ndarray]
    ) -> Iterator[Bytes]:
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
                values, inside = np.zeros((len(some), EXTENT), np.uint8), some[some < len(whole)]
                values[: len(inside)], values[len(inside) :, : len(tail)] = whole[inside], tail
                used = values.reshape(-1)[: len(inside) * EXTENT + (len(some) - len(inside)) * len(tail)]
                if self._hashes:
                    self._hashes[key][some] = _hashes_of(used)
                model.check(key, used.view(arrays[key].dtype))
                yield as_bytes(values.reshape(-1))


def extents(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns an array's bytes, as whole extents and the remainder."""
    content, end = array.view(np.uint8), array.nbytes - array.nbytes % EXTENT
    return content[:end].reshape(-1, EXTENT), content[end:]


def _changes(
    last: _Saved, model: SavedModel, arrays: Mapping[ArrayKey, np.ndarray], size: int
) -> dict[ArrayKey, np.ndarray] | None:
    """The numbers of the extents that have changed, or None if the model is better saved whole."""
    if set(model.arrays) != last.hashes.keys() or len(last.files) >= _MOST_FILES:
        return None
    room, changed = _MOST_CHANGED * size - sum(each[1] for each in list(last.files.values())[1:]), {}
    for key, before in last.model.stored_arrays().items():
        if arrays[key].nbytes < before.nbytes:
            return None
        differs = _hashes_of(arrays[key]) != _lengthened(last.hashes[key], arrays[key])
        if arrays[key].nbytes > before.nbytes:  # a keyed table has grown
            differs[before.nbytes // EXTENT :] = True
        if len(ids := np.flatnonzero(differs)):
            changed[key] = ids
            if (room := room - len(ids) * EXTENT) < 0:
                return None
    return changed


def _link(last: _Saved, links: list[Path]) -> bool:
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
