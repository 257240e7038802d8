"""All that a server holds, from start (reattach, restore or begin afresh) to stop (save and free)."""

import contextlib
import functools
import logging
import secrets
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from hogwild.engine import layout as at
from hogwild.engine.memory import Allocator
from hogwild.engine.model import SharedModel
from hogwild.engine.presence import Presence
from hogwild.protocol.errors import AbsentError, CheckpointError, HogwildError, InUseError, LimitError
from hogwild.protocol.folders import make_folder
from hogwild.server.background import Failures
from hogwild.server.locks import FileLock
from hogwild.server.model import ServedModel
from hogwild.server.settings import Settings
from hogwild.server.storage import checkpoint, saving
from hogwild.server.storage.arena import Arena, note_clean_stop, note_finished, read_owner, read_pointer, take_arena_of
from hogwild.server.storage.catalog import Catalog
from hogwild.server.storage.deletions import Deletions
from hogwild.server.storage.manifest import NO_LABEL, DamagedError, Label, SavedModel, read_manifest, read_models
from hogwild.server.tables.tables import restore_keyed

log = logging.getLogger("hogwild")

_GRACE_SECONDS = 3  # for the pushes that workers are applying themselves


def lock_folder(directory: Path) -> FileLock:
    try:
        make_folder(directory)
        lock = FileLock.try_acquire(directory / "server.lock")
    except OSError as error:
        raise HogwildError(f"cannot use {directory} as the run's folder: {error.strerror}") from None
    if lock is None:
        raise InUseError(f"another server is already using {directory}")
    return lock


def take_arena(directory: Path, scratch: Path | None = None) -> tuple[Arena, str] | None:
    """Returns the shared memory that this folder's last server left, and that server's id."""
    if (arena := take_arena_of(directory)) is None:
        return None
    owner, emptied = read_owner(arena.path), read_pointer(directory) is None
    if owner is None or (emptied and not arena.model_folders()):
        arena.destroy()
        return None
    if emptied and not (scratch and owner.scratch == str(scratch)):  # a launcher's restart continues the run
        arena.release()
        raise HogwildError(
            f"{directory} has been emptied, but the run that it held is still in shared memory, at {arena.path}."
            " Run `hogwild clean`, which saves that run under runs/, and then start again"
        )
    if emptied:
        arena.point_from(directory, owner.server)
    with contextlib.suppress(LimitError):  # shared memory that is full must not keep a run from coming back
        arena.mark_complete(owner.server, directory, scratch)
    return arena, owner.server


def is_interrupted(directory: Path) -> bool:
    """Whether its last server died, or was stopped while workers were connected."""
    if (pointer := read_pointer(directory)) and pointer.stopped is False:
        return True
    with contextlib.suppress(DamagedError):
        for path in checkpoint.existing(directory)[:1]:
            models = read_models(path, read_manifest(path))
            return any(worker.connected for model in models for worker in (*model.workers, *model.unfinished))
    return False


class Run:
    def __init__(self, settings: Settings, arena: Arena, server: str) -> None:
        self.settings, self.arena, self.server = settings, arena, server
        self.directory = None if settings.dir == settings.scratch else settings.dir
        self._catalog = Catalog(self.directory) if self.directory else None
        self.allocator = Allocator(arena.path, settings.max_memory)
        self.presence = Presence(arena.path)
        self.models: dict[str, ServedModel] = {}
        saved = checkpoint.existing(self.directory) if self.directory else []
        self.saved_at = saved[0].stat().st_mtime if saved else None
        self.save_error: str | None = None
        self._saved_state: list[object] = []
        self._save_overhead = 0.0  # the seconds of the last save that do not depend on what has changed
        self.failures = Failures()
        self.overflows: list[str] = []  # as of the last save
        self.lost_its_memory = False  # if so, its workers may hold models that it has no record of
        self.deleted: set[str] = set()  # the names that this server has deleted
        self.deletions = Deletions(self.directory)
        self._finished: dict[str, tuple[int, int]] | None = None

    @classmethod
    def open(cls, settings: Settings) -> "Run":
        """The caller holds the folder's lock."""
        directory = settings.dir
        if left := take_arena(directory, settings.scratch):
            return cls.reattach(settings, *left)
        pointer = read_pointer(directory)
        saved = checkpoint.latest(directory, set_aside=True)
        server = saved.manifest.server if saved else pointer.server if pointer else secrets.token_hex(8)
        with contextlib.ExitStack() as undo:
            if pointer is None or pointer.stopped is not False:
                undo.callback(note_clean_stop, directory)  # so that the next start is not told of a loss
            undo.callback((arena := Arena.create(server, directory)).destroy)
            run = cls(settings, arena, server)
            if saved:
                run._restore(saved)
            arena.mark_complete(server, directory, settings.scratch)
            undo.pop_all()
        run.lost_its_memory = pointer is not None and pointer.stopped is False
        if run.lost_its_memory:
            since = f"checkpoint {int(saved.path.name)}" if saved else "nothing, since there is no checkpoint"
            log.warning(
                "the last server of %s did not stop cleanly, and its memory is gone; starting from %s", directory, since
            )
        return run

    @classmethod
    def reattach(cls, settings: Settings, arena: Arena, server: str) -> "Run":
        run = cls(settings, arena, server)
        for folder in arena.model_folders():
            run.host(SharedModel.open(folder)).recover()
        return run

    def _restore(self, saved: checkpoint.Checkpoint) -> None:
        for model in saved.models:
            if model.lineage in self.deletions.lineages:
                log.warning("model %r was deleted after %s, so it is not restored", model.name, saved.path)
                continue
            shared = SharedModel.create(
                self.allocator,
                self.arena.new_model_folder(),
                model.name,
                model.spec,
                model.shard,
                lineage=model.lineage,
            )
            files = saved.files[model.name]
            fill_keyed = functools.partial(restore_keyed, self.allocator, model, files)
            shared.grow(
                self.allocator,
                model.weights_and_state(),
                model.live,
                fill=files.copy_into,
                rewritten=model.rewritten,
                fill_keyed=fill_keyed,
            )
            (served := self.host(shared)).restore(model, saved.manifest.exact, saved.final_edits[model.name])
            served.tables.restore(files)
            log.info("restored model %r at version %d from %s", model.name, model.version, saved.path)
        self._log_overflows(saved.models)
        self._saved_state = self._state()

    def _log_overflows(self, models: list[SavedModel]) -> None:
        self.overflows = [checkpoint.describe_overflow(self.catalog, model) for model in models if model.overflowed]
        for text in self.overflows:
            log.error("%s", text)

    @property
    def has_checkpoints(self) -> bool:
        return bool(self.directory and checkpoint.existing(self.directory))

    def models_in_use(self) -> set[str] | None:
        """At a start: those whose workers may return. None if the last server's memory was lost."""
        slots = ((name, slot) for name, model in self.models.items() for slot in model.workers.slots.values())
        return None if self.lost_its_memory else {name for name, slot in slots if slot.record[at.PRESENT] != at.ABSENT}

    def model(self, name: str) -> ServedModel:
        if name not in self.models:
            raise AbsentError(f"the server has no model {name!r}; it has {sorted(self.models) or 'none'}")
        return self.models[name]

    def host(self, shared: SharedModel) -> ServedModel:
        self.models[shared.name] = ServedModel(shared, self.settings, self.presence, self.allocator)
        return self.models[shared.name]

    def forget(self, model: ServedModel) -> None:
        (model.shared.folder / at.CATALOG_FILE).unlink(missing_ok=True)  # first, since only this can fail
        del self.models[model.name]
        model.tables.table_init.stop()
        model.shared.add(at.CLOSED)  # stops a `direct` worker that still maps it
        shutil.rmtree(model.shared.folder, ignore_errors=True)

    def note_finished(self) -> None:
        """Lets an export on another machine tell that the last checkpoint lacks the end of the training."""
        if not self.directory:
            return
        finished = {
            name: (model.shared.version, model.shared.words[at.WRITES])
            for name, model in self.models.items()
            if not (model.workers.sessions or model.shared.temporary)
        }
        if finished != self._finished:
            with contextlib.suppress(OSError, HogwildError):  # a save reports a folder that cannot be written
                note_finished(self.directory, self.arena.path, finished)
                self._finished = finished

    @property
    def catalog(self) -> Catalog:
        if self._catalog is None:
            raise CheckpointError(
                "this server has no folder to save in: give dir= to hogwild.Server or launch, or use `hogwild run`"
            )
        return self._catalog

    def _state(self) -> list[object]:
        return [model.last_change() for model in self.models.values()]

    @property
    def has_unsaved_changes(self) -> bool:
        return bool(self.models) and (self._state() != self._saved_state or not self.has_checkpoints)

    def seconds_to_save(self) -> float:
        """An estimate, for what has changed since the last save."""
        return self._save_overhead + sum(model.seconds_to_save() for model in list(self.models.values()))

    def prepare_save(self, label: Label = NO_LABEL, exact: bool = False) -> Callable[[], Path]:
        """Takes the snapshots now, and returns the slow part, which any thread may run."""
        began, state = time.monotonic(), self._state()
        catalog, parts = self.catalog, [model.snapshot(exact) for model in self.models.values()]

        def save() -> Path:
            try:
                self._check_folder(catalog.directory)
                path = saving.save(catalog, self.server, parts, label, exact=exact, keep=self.settings.keep)
            except Exception as error:
                self.save_error = str(error) or repr(error)
                raise
            finally:
                served = (part.source for part in parts if isinstance(part.source, saving.Served))
                self._save_overhead = time.monotonic() - began - sum(each.layers.seconds for each in served)
            self.saved_at, self.save_error, self._saved_state = time.time(), None, state
            self.failures.by_task.pop("saving", None)
            self._log_overflows([part.model for part in parts])
            return path

        return save

    def _check_folder(self, directory: Path) -> None:
        """The folder may have been deleted, or taken over by another machine while this one was cut off."""
        try:
            if (pointer := read_pointer(directory)) is None:
                make_folder(directory)
                self.arena.point_from(directory, self.server)
            elif pointer.arena != str(self.arena.path):
                raise CheckpointError(f"another server has taken over {directory}, so this one saves nothing there")
        except (OSError, LimitError) as error:
            raise CheckpointError(f"cannot write a checkpoint in {directory}: {error}") from None

    def close(self) -> Path | None:
        """Saves, then frees the shared memory. If the save fails the memory stays, for the next start."""
        self._shut_out_workers()
        path = None
        live = list(self.models.values())
        is_quiet = not any(
            slot.phase == at.PHASE_OPEN and slot.is_mapped for each in live for slot in each.workers.slots.values()
        )
        if self.directory and self.models:
            try:
                self.models = {name: model.with_every_push_finished() for name, model in self.models.items()}
                path = self.prepare_save(exact=True)()
            except CheckpointError as error:
                self.arena.release()
                raise CheckpointError(
                    f"{error}. Newer state is kept in {self.arena.path}: make room and start the server again"
                ) from None
        self.arena.destroy()
        for model in live if is_quiet else ():  # a worker that is paused in a push must find its memory as it was
            model.shared.free()
        if self.directory:
            note_clean_stop(self.directory, self.arena.path)
        return path

    def _shut_out_workers(self) -> None:
        for model in self.models.values():
            model.shared.add(at.CLOSED)
            model.tables.table_init.stop()
        slots = [slot for model in self.models.values() for slot in model.workers.slots.values()]
        own = [slot for slot in slots if slot.is_mapped]
        deadline = time.monotonic() + _GRACE_SECONDS
        while any(slot.phase == at.PHASE_OPEN for slot in own) and time.monotonic() < deadline:
            for model in self.models.values():
                model.journaled.finish_dead_pushes(may_compile=True)
            time.sleep(0.005)
