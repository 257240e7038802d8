"""Writing safetensors files durably.

They are streamed here because the safetensors library wants a second copy of what it writes, and
cannot checksum arrays that are changing. The tests read them back with it.
"""

import functools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hogwild.protocol.payload import Bytes

CHUNK_BYTES = 4 << 20
_CODES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64", "int32": "I32",
    "int16": "I16", "int8": "I8", "uint8": "U8", "bool": "BOOL", "complex64": "C64",
}  # fmt: skip


class StoredArray(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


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
    """Yields copies of a flat array's parts. Pushes may change the array, but a checksum must match the file."""
    step = CHUNK_BYTES // array.itemsize
    return (array[start : start + step].copy() for start in range(0, len(array), step))


def write_durably(path: Path, content: Iterable[Bytes], mode: int = 0o600) -> None:
    with open(path, "wb", opener=functools.partial(os.open, mode=mode)) as file:
        advised_at = 0
        for piece in content:
            file.write(piece)
            if file.tell() - advised_at >= CHUNK_BYTES:
                # The disk begins on the new pages while the rest is made, and those that it has written are used again.
                os.posix_fadvise(file.fileno(), 0, advised_at := file.tell(), os.POSIX_FADV_DONTNEED)
        file.flush()
        os.fsync(file.fileno())


def stamp(path: Path) -> tuple[int, int, int]:
    """It changes if the file is modified or replaced."""
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
