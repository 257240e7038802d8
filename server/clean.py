"""Shared memory left by dead servers: list it, or checkpoint it and then free it."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from hogwild.engine.memory import Allocator
from hogwild.protocol.errors import HogwildError
from hogwild.server.lifecycle import Run, lock_folder
from hogwild.server.settings import Settings
from hogwild.server.storage.arena import Arena, Owner, pointer_to, read_owner


def clean(say: Callable[[str], None], only_list: bool) -> bool:
    """Returns whether all went well. What could not be saved is not removed."""
    found, well = False, True
    for arena in Arena.abandoned():
        found, owner = True, read_owner(arena.path)
        whose = _folder_of(owner) or "a run with no folder"
        summary = f"{arena.path}: {Allocator(arena.path).used():,} bytes, of {whose}"
        if only_list:
            arena.release()
            say(summary)
            continue
        try:
            saved = _save_and_free(arena, owner)
        except HogwildError as error:
            well = False
            say(f"{summary}; kept: {error}")
        else:
            say(f"{summary}; {f'saved as {saved}' if saved else 'nothing to save'}; removed")
    if not found:
        say("no shared memory is left over")
    return well


def _folder_of(owner: Owner | None) -> Path | None:
    return Path(owner.dir) if owner and owner.dir and owner.dir != owner.scratch else None


def _save_and_free(arena: Arena, owner: Owner | None) -> Path | None:
    if owner is None or not arena.model_folders():
        arena.destroy()
        return None
    # Save into the run's folder only if that still points to this arena. Another run may be using it by now.
    directory = _folder_of(owner)
    if not (directory and pointer_to(directory, arena.path)):
        directory = Path("runs", f"recovered-{arena.path.name}").absolute()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(lock_folder(directory).release)
        return Run.reattach(Settings(dir=directory, keep=None), arena, owner.server).close()
