"""All that a server holds, from start (reattach, restore or begin afresh) to stop (save and free)."""

import functools
import logging
import secrets
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.memory import Allocator
from hogwild.engine.model import SharedModel
from hogwild.protocol.errors import CheckpointError, HogwildError, InUseError
from hogwild.server.locks import FileLock
from hogwild.server.model import ServedModel
from hogwild.server.settings import Settings
from hogwild.server.storage import checkpoint
from hogwild.server.storage.arena import Arena, read_owner, read_pointer

log = logging.getLogger("hogwild")

_DIRECT_GRACE_SECONDS = 3


def lock_folder(directory: Path) -> FileLock:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock.try_acquire(directory / "server.lock")
    except OSError as error:
        raise HogwildError(f"cannot use {directory} as the run's folder: {error.strerror}") from None
    if lock is None:
        raise InUseError(f"another server is already using {directory}")
    return lock


def take_arena(directory: Path) -> tuple[Arena, str] | None:
    """The shared memory that this folder's last server left, and that server's id."""
    pointer = read_pointer(directory)
    if not (pointer and (arena := Arena.take(Path(pointer.arena)))):
        return None
    owner = read_owner(arena.path)
    if owner is None:
        arena.destroy()
    elif owner.dir and Path(owner.dir) != directory and read_pointer(Path(owner.dir)) == pointer:
        arena.release()  # this folder is a copy, and the memory is the original's
    else:
        arena.mark_whole(owner.server, directory)
        return arena, owner.server
    return None


class Run:
    def __init__(self, settings: Settings, arena: Arena, server: str) -> None:
        self.settings, self.arena, self.server = settings, arena, server
        self.directory = None if settings.dir == settings.scratch else settings.dir
        self.allocator = Allocator(arena.path, settings.max_memory)
        self.models: dict[str, ServedModel] = {}
        saved = checkpoint.existing(self.directory) if self.directory else []
        self.saved_at = saved[0].stat().st_mtime if saved else None
        self.save_error: str | None = None

    @classmethod
    def open(cls, settings: Settings) -> "Run":
        """The caller holds the folder's lock."""
        directory = settings.dir
        if directory and (left := take_arena(directory)):
            return cls.reattach(settings, *left)
        pointer = read_pointer(directory) if directory else None
        saved = checkpoint.latest(directory, set_aside=True) if directory else None
        server = saved.manifest.server if saved else pointer.server if pointer else secrets.token_hex(8)
        run = cls(settings, Arena.create(server, directory), server)
        try:
            if saved:
                run._restore(saved)
        except BaseException:
            run.arena.destroy()
            raise
        run.arena.mark_whole(server, directory)
        return run

    @classmethod
    def reattach(cls, settings: Settings, arena: Arena, server: str) -> "Run":
        run = cls(settings, arena, server)
        for folder in arena.model_folders():
            run.host(SharedModel.open(folder)).recover()
        return run

    def _restore(self, saved: checkpoint.Checkpoint) -> None:
        for model in saved.manifest.models:
            shared = SharedModel.create(
                self.allocator, self.arena.new_model_folder(), model.name, model.spec, model.shard
            )
            fill = functools.partial(_copy, saved.arrays[model.name])
            shared.grow(self.allocator, model.arrays, model.live, fill=fill, rewritten=model.rewritten)
            self.host(shared).restore(model, saved.manifest.exact, self.allocator)
            log.info("restored model %r at version %d from %s", model.name, model.version, saved.path)

    def host(self, shared: SharedModel) -> ServedModel:
        self.models[shared.name] = ServedModel(shared, self.settings)
        return self.models[shared.name]

    def forget(self, model: ServedModel) -> None:
        del self.models[model.name]
        model.shared.add(at.CLOSED)  # for a `direct` worker that has been away, and still maps it
        (model.shared.folder / at.CATALOG_FILE).unlink()
        shutil.rmtree(model.shared.folder)

    def prepare_save(self, exact: bool = False, tag: checkpoint.Tag | None = None) -> Callable[[], Path]:
        """Notes the counts now, and returns the slow part, for any thread to run."""
        if (directory := self.directory) is None:
            raise CheckpointError("this server has no folder to save in: start it with --dir, or Server(dir=...)")
        snapshots = [model.snapshot(exact) for model in self.models.values()]

        def save() -> Path:
            try:
                path = checkpoint.save(directory, self.server, exact, snapshots, self.settings.keep, tag=tag)
            except CheckpointError as error:
                self.save_error = str(error)
                raise
            self.saved_at, self.save_error = time.time(), None
            return path

        return save

    def close(self) -> Path | None:
        """Saves, then frees the shared memory. If the save fails the memory stays, for the next start."""
        self._shut_out_direct_workers()
        path = None
        if self.directory and self.models:
            try:
                path = self.prepare_save(exact=True)()
            except CheckpointError as error:
                self.arena.release()
                raise CheckpointError(
                    f"{error}. Newer state is kept in {self.arena.path}: make room and start the server again"
                ) from None
        self.arena.destroy()
        return path

    def _shut_out_direct_workers(self) -> None:
        for model in self.models.values():
            model.shared.add(at.CLOSED)
        slots = [slot for model in self.models.values() for slot in model.workers.slots.values()]
        direct = [slot for slot in slots if at.TRANSPORTS[slot.record[at.TRANSPORT]] == "direct"]
        deadline = time.monotonic() + _DIRECT_GRACE_SECONDS
        while any(slot.phase == at.PHASE_OPEN for slot in direct) and time.monotonic() < deadline:
            time.sleep(0.005)


def _copy(arrays: dict[checkpoint.ArrayKey, np.ndarray], key: checkpoint.ArrayKey, into: np.ndarray) -> None:
    into[:] = arrays[key]
