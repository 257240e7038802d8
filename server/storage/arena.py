"""A server's folder of shared memory, and the pointer to it that the run's folder keeps."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec

from hogwild.engine.layout import CATALOG_FILE
from hogwild.protocol.errors import HogwildError
from hogwild.server.locks import FileLock
from hogwild.server.settings import shared_memory_folder

_FORMAT = 1
_NAME = re.compile("hogwild-[0-9a-f]{16}")


class Owner(msgspec.Struct):
    """Written last and removed first: an arena without it holds nothing worth keeping."""

    format: int
    server: str
    dir: str | None


class ArenaPointer(msgspec.Struct):
    format: int
    server: str
    arena: str


def read_pointer(directory: Path) -> ArenaPointer | None:
    try:
        pointer = msgspec.json.decode((directory / "server.json").read_bytes(), type=ArenaPointer)
    except (FileNotFoundError, msgspec.DecodeError):  # a machine crash may empty it, and wipes the arena anyway
        return None
    if pointer.format != _FORMAT:
        raise HogwildError(f"{directory} has format {pointer.format}, and this release reads {_FORMAT}: upgrade")
    return pointer


def read_owner(path: Path) -> Owner | None:
    try:
        return msgspec.json.decode((path / "owner.json").read_bytes(), type=Owner)
    except FileNotFoundError:
        return None


def _write_json(path: Path, value: msgspec.Struct) -> None:
    draft = path.with_suffix(".new")
    draft.write_bytes(msgspec.json.encode(value))
    draft.replace(path)


class Arena:
    def __init__(self, path: Path, lock: FileLock) -> None:
        self.path = path
        self._lock = lock

    @classmethod
    def create(cls, server: str, directory: Path | None) -> "Arena":
        path = shared_memory_folder() / f"hogwild-{secrets.token_hex(8)}"
        if directory:
            _write_json(directory / "server.json", ArenaPointer(_FORMAT, server, str(path)))
        try:
            path.mkdir(mode=0o700)
            arena = cls.take(path)
        except OSError as error:
            raise HogwildError(
                f"cannot make shared memory in {path.parent}: {error.strerror}; point HOGWILD_SHM_DIR at a tmpfs"
            ) from None
        assert arena
        return arena

    @classmethod
    def take(cls, path: Path) -> "Arena | None":
        """The arena at `path`, if there is one of this user's that no server is using."""
        if not _NAME.fullmatch(path.name) or not path.is_dir() or path.lstat().st_uid != os.geteuid():
            return None
        lock = FileLock.try_acquire(path / "lock")
        return cls(path, lock) if lock else None

    @classmethod
    def abandoned(cls) -> Iterator["Arena"]:
        """Those that dead servers left, each locked until it is released or destroyed."""
        for path in sorted(shared_memory_folder().glob("hogwild-*")):
            if (path / "lock").exists() and (arena := cls.take(path)):
                yield arena

    def mark_whole(self, server: str, directory: Path | None) -> None:
        _write_json(self.path / "owner.json", Owner(_FORMAT, server, str(directory) if directory else None))

    def new_model_folder(self) -> Path:
        return self.path / f"model-{secrets.token_hex(8)}"

    def model_folders(self) -> list[Path]:
        """Sweeps away those whose registration a kill cut short."""
        for folder in self.path.glob("model-*"):
            if not (folder / CATALOG_FILE).exists():
                shutil.rmtree(folder)
        return sorted(self.path.glob("model-*"))

    def release(self) -> None:
        self._lock.release()

    def destroy(self) -> None:
        (self.path / "owner.json").unlink(missing_ok=True)
        shutil.rmtree(self.path)
        self.release()
