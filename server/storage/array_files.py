"""Reading the files that `layers.py` writes."""

import contextlib
import json
import os
from pathlib import Path

import numpy as np

from hogwild.engine.memory import read_only, with_room
from hogwild.protocol.model import ArrayKey
from hogwild.server.storage import checksums
from hogwild.server.storage.files import CHUNK_BYTES
from hogwild.server.storage.layers import EXTENT, extents
from hogwild.server.storage.manifest import SavedModel


def _verified(path: Path, checksum: str) -> tuple[bytes, range]:
    """A safetensors file's header, and the offsets of what follows it."""
    if checksums.of_file(path, like=checksum) != checksum:
        raise ValueError(f"{path.name} does not match its checksum")
    with open(path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        header = file.read(min(int.from_bytes(file.read(8), "little"), size))
    return header, range(8 + len(header), size)


def _read(path: Path, span: range) -> np.ndarray:
    return np.fromfile(path, np.uint8, len(span), offset=span.start)


class ArrayFiles:
    """One model's, once their checksums have been verified."""

    def __init__(self, folder: Path, number: int, model: SavedModel) -> None:
        self._first, *later = (folder / name for name in model.file_names(number))
        self.stored = stored = model.stored_arrays()
        header, self._content = _verified(self._first, model.checksum)
        sizes = {key: array.nbytes for key, array in stored.items()}
        if later and model.keyed:  # whose arrays may have grown since
            with contextlib.suppress(LookupError, TypeError):
                places = json.loads(header)
                spans = {
                    key: places[each.name]["data_offsets"] for key, each in stored.items() if key[0] in model.keyed
                }
                sizes |= {key: min(end - start, sizes[key]) for key, (start, end) in spans.items()}
        if sum(sizes.values()) != len(self._content):
            raise ValueError(f"{self._first.name} does not hold what the manifest lists")
        ends = np.cumsum(list(sizes.values())).tolist()
        self._spans = {
            key: self._content[end - size : end] for (key, size), end in zip(sizes.items(), ends, strict=True)
        }
        self._changes: dict[ArrayKey, list[tuple[Path, range, range]]] = {key: [] for key in stored}  # ids and values
        for path, checksum in zip(later, model.changes, strict=True):
            header, content = _verified(path, checksum)
            try:
                places = json.loads(header)
                for key, name in ((key, each.name) for key, each in stored.items() if each.name in places):
                    ids, values = (content[slice(*places[each]["data_offsets"])] for each in (f"at/{name}", name))
                    self._changes[key].append((path, ids, values))
            except (LookupError, TypeError):
                raise ValueError(f"{path.name} does not fit the arrays that the manifest lists") from None

    def mapped(self) -> dict[ArrayKey, np.ndarray]:
        """Only the pages that layers change take memory."""
        content, arrays = read_only(self._first), {}
        for key, span in self._spans.items():
            array, values = self.stored[key], content[span.start : span.stop]
            if len(span) < array.nbytes or self._changes[key]:
                values = with_room(self._first, span.start, span.stop, array.nbytes)
            arrays[key] = self._apply_layers(key, values.view(array.dtype))
        return arrays

    def copy_into(self, key: ArrayKey, into: np.ndarray) -> np.ndarray:
        """It maps nothing, so that a restore needs no more address space than the model did."""
        span = self._spans[key]
        with open(self._first, "rb") as file:
            file.seek(span.start)
            if file.readinto(into.view(np.uint8)[: len(span)].data) != len(span):
                raise ValueError(f"{self._first.name} has been cut short")
        return self._apply_layers(key, into)

    def read(self, key: ArrayKey) -> np.ndarray:
        return self.copy_into(key, np.zeros(self.stored[key].shape, self.stored[key].dtype).reshape(-1))

    def _apply_layers(self, key: ArrayKey, array: np.ndarray) -> np.ndarray:
        (whole, tail), step = extents(array), CHUNK_BYTES // EXTENT
        for path, all_ids, all_values in self._changes[key]:
            for first in range(0, len(all_ids) // 8, step):
                ids = _read(path, all_ids[8 * first :][: 8 * step]).view(np.int64)
                values = _read(path, all_values[EXTENT * first :][:CHUNK_BYTES]).reshape(-1, EXTENT)
                if len(ids) != len(values) or ids.min() < 0 or ids.max() > len(whole):
                    raise ValueError(f"{path.name} does not fit the arrays that the manifest lists")
                if ids[-1] == len(whole):
                    tail[:], ids, values = values[-1, : len(tail)], ids[:-1], values[:-1]
                whole[ids] = values
        return array
