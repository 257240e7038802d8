"""A server's folder of shared memory, and the pointer to it that the run's folder keeps."""

import contextlib
import os
import re
import secrets
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

import msgspec

from hogwild.engine.layout import CATALOG_FILE, LOCK_FILE
from hogwild.engine.memory import replace_file
from hogwild.protocol.errors import HogwildError, InUseError
from hogwild.server.locks import FileLock
from hogwild.server.settings import shared_memory_folder

_FORMAT = 1
_NAME = re.compile("hogwild-[0-9a-f]{16}")


class Owner(msgspec.Struct):
    """Written last and removed first: an arena without it holds nothing worth keeping."""

    format: int
    server: str
    dir: str | None
    host: str = ""  # containers may share memory, yet have different folders at the same path
    scratch: str | None = None  # the same for all the servers that one launcher starts


class ArenaPointer(msgspec.Struct):
    format: int
    server: str
    arena: str
    stopped: bool | None = None  # whether it stopped cleanly; older folders do not say
    # The version and the count of writes of each model whose workers have left, for a reader on another machine.
    finished: dict[str, tuple[int, int]] = msgspec.field(default_factory=dict)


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
    replace_file(path, msgspec.json.encode(value))


def note_clean_stop(directory: Path, arena: Path | None = None) -> None:
    """Tells the next server that no memory was lost. With `arena`, it does so only if the folder points to that."""
    with contextlib.suppress(OSError, HogwildError):
        if (pointer := read_pointer(directory)) and (arena is None or pointer.arena == str(arena)):
            _write_json(directory / "server.json", msgspec.structs.replace(pointer, stopped=True))


def note_finished(directory: Path, arena: Path, finished: dict[str, tuple[int, int]]) -> None:
    if pointer := pointer_to(directory, arena):
        _write_json(directory / "server.json", msgspec.structs.replace(pointer, finished=finished))


def forget_arena(directory: Path) -> None:
    """Keeps the next server from the last one's memory, which may be on another machine, and so out of reach here."""
    if pointer := read_pointer(directory):
        _write_json(directory / "server.json", msgspec.structs.replace(pointer, arena="", stopped=True))


def arena_of(directory: Path) -> Path | None:
    """Returns the shared memory of this folder's last server, if that still exists. The folder may be empty."""
    if (pointer := read_pointer(directory)) is None:
        for path in sorted(shared_memory_folder().glob("hogwild-*")):
            with contextlib.suppress(OSError):  # another user's
                if (owner := read_owner(path)) and (owner.dir, owner.host) == (str(directory), socket.gethostname()):
                    return path
        return None
    if not (_NAME.fullmatch((path := Path(pointer.arena)).name) and path.is_dir()):
        return None
    if path.lstat().st_uid != os.geteuid():
        raise HogwildError(f"{directory} may have newer state in {path}, which is another user's; start as that user")
    owner = read_owner(path)
    is_copy = owner and owner.dir and Path(owner.dir) != directory and pointer_to(Path(owner.dir), path)
    return None if is_copy else path


def pointer_to(directory: Path, arena: Path) -> ArenaPointer | None:
    """None unless the folder points to that arena."""
    return pointer if (pointer := read_pointer(directory)) and pointer.arena == str(arena) else None


def take_arena_of(directory: Path) -> "Arena | None":
    """Locks the folder's arena. The folder's own lock is not enough, since people delete one that looks stale."""
    if (path := arena_of(directory)) is None:
        return None
    if (arena := Arena.take(path)) is None and path.exists():
        raise InUseError(f"another server is already using {directory}, and holds its newest state in {path}")
    return arena


def check_arena_is_free(directory: Path) -> None:
    if arena := take_arena_of(directory):
        arena.release()


class Arena:
    def __init__(self, path: Path, lock: FileLock) -> None:
        self.path = path
        self._lock = lock

    @classmethod
    def create(cls, server: str, directory: Path | None) -> "Arena":
        path = shared_memory_folder() / f"hogwild-{secrets.token_hex(8)}"
        if directory:
            _write_json(directory / "server.json", ArenaPointer(_FORMAT, server, str(path), False))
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
        lock = FileLock.try_acquire(path / LOCK_FILE)
        return cls(path, lock) if lock else None

    @classmethod
    def abandoned(cls) -> Iterator["Arena"]:
        """Yields the arenas that dead servers left. Each is locked until it is released or destroyed."""
        for path in sorted(shared_memory_folder().glob("hogwild-*")):
            if (path / LOCK_FILE).exists() and (arena := cls.take(path)):
                yield arena

    def mark_complete(self, server: str, directory: Path | None, scratch: Path | None) -> None:
        folder, launcher = (str(path) if path else None for path in (directory, scratch))
        _write_json(self.path / "owner.json", Owner(_FORMAT, server, folder, socket.gethostname(), launcher))

    def point_from(self, directory: Path, server: str) -> None:
        _write_json(directory / "server.json", ArenaPointer(_FORMAT, server, str(self.path), False))

    def new_model_folder(self) -> Path:
        return self.path / f"model-{secrets.token_hex(8)}"

    def model_folders(self) -> list[Path]:
        """Also deletes any folder whose registration a kill cut short."""
        for folder in self.path.glob("model-*"):
            if not (folder / CATALOG_FILE).exists():
                shutil.rmtree(folder)
        return sorted(self.path.glob("model-*"))

    @property
    def is_wiped(self) -> bool:
        """Whether its files have been deleted. Mappings still work, but nothing can be added or found again."""
        return not (self.path / "owner.json").exists()

    def release(self) -> None:
        self._lock.release()

    def destroy(self) -> None:
        (self.path / "owner.json").unlink(missing_ok=True)
        shutil.rmtree(self.path, ignore_errors=True)
        self.release()
