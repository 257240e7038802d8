"""The checksums of a checkpoint's files. One with no prefix is a SHA-256, which is too slow for files of arrays."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from xxhash import xxh3_128

from hogwild.protocol.payload import Bytes
from hogwild.server.storage.files import write_durably

_XXH3 = "xxh128:"


def write_summed(path: Path, content: Iterable[Bytes]) -> str:
    """Writes a file durably, and returns its checksum."""
    digest = xxh3_128()

    def summed() -> Iterator[Bytes]:
        for piece in content:
            digest.update(piece)
            yield piece

    write_durably(path, summed())
    return _XXH3 + digest.hexdigest()


def of_file(path: Path, like: str) -> str:
    """Of the same kind as that checksum."""
    with path.open("rb") as file:
        if like.startswith(_XXH3):
            return _XXH3 + hashlib.file_digest(file, xxh3_128).hexdigest()  # type: ignore[arg-type]
        return hashlib.file_digest(file, "sha256").hexdigest()
