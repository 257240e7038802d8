"""The checkpoints in a run's folder, as a user names them: finding one, and going back to it."""

import collections
import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hogwild.protocol.errors import CheckpointError, InUseError
from hogwild.protocol.model import ArrayKey
from hogwild.server.lifecycle import Run, lock_folder, take_arena
from hogwild.server.settings import Settings
from hogwild.server.storage import checkpoint
from hogwild.server.storage.arena import note_clean_stop
from hogwild.server.storage.files import chunks
from hogwild.server.storage.manifest import DamagedError, read_manifest

log = logging.getLogger("hogwild")


def listing(directory: Path) -> list[dict[str, Any]]:
    """Lists the checkpoints, oldest first. It reads only the manifests, so damage to the arrays does not show."""
    _check_folder(directory)
    holders, entries = checkpoint.tags(directory), []
    for path in reversed(checkpoint.existing(directory)):
        entry: dict[str, Any] = {"number": int(path.name), "damaged": None}
        try:
            manifest = read_manifest(path)
        except DamagedError as error:
            entries += [entry | {"damaged": str(error)}] if path.exists() else []  # else it has just been pruned
            continue
        entry["overflowed"] = [model.name for model in manifest.models if model.overflowed]
        tag = manifest.tag if manifest.tag and holders.get(manifest.tag) == path else None
        entry |= {"created": manifest.created, "versions": {model.name: model.version for model in manifest.models}}
        entry |= {"tag": tag and tag.name, "tagged_by": tag and tag.model, "copy_of": manifest.copy_of or None}
        entries.append(entry)
    return entries


def _check_folder(directory: Path) -> None:
    if not directory.is_dir():
        raise CheckpointError(f"there is no folder {directory}")


def find(directory: Path, which: str, models: Sequence[str] = ()) -> checkpoint.Checkpoint:
    """Finds one by number or by tag. If several models have the tag, one of `models` is preferred to the newest."""
    _check_folder(directory)
    paths, tags = checkpoint.existing(directory), checkpoint.tags(directory)
    if which.isdecimal():
        found = [path for path in paths if int(path.name) == int(which)]
    else:
        named = [tag for tag in tags if tag.name == which]
        wanted, owners = [tag for tag in named if tag.model in models], [tag for tag in named if tag.model]
        found = [tags[tag] for tag in wanted or named]
        if len(owners) > 1 and not wanted:
            whose = ", ".join(f"{tag.model!r} (checkpoint {int(tags[tag].name)})" for tag in owners)
            raise CheckpointError(
                f"several models have the tag {which!r}: {whose}. Choose one with --name, or by number"
            )
    if not found:
        choices = [*(str(int(path.name)) for path in reversed(paths)), *sorted({repr(tag.name) for tag in tags})]
        raise CheckpointError(f"{directory} has no checkpoint {which!r}; it has {', '.join(choices) or 'none'}")
    return checkpoint.Checkpoint(found[0])


def roll_back(directories: Sequence[Path], which: str, model: str | None = None) -> None:
    """Copies a checkpoint in each shard's folder, so that it is the newest."""
    chosen = [find(directory, which, [model] if model else []) for directory in directories]
    _check_shards(chosen)
    with contextlib.ExitStack() as locks:
        for directory in directories:
            try:
                locks.callback(lock_folder(directory).release)
            except InUseError as error:
                raise InUseError(f"{error}: stop it, then roll back") from None
        for directory, saved in zip(directories, chosen, strict=True):
            _make_newest(directory, saved)


def _check_shards(chosen: Sequence[checkpoint.Checkpoint]) -> None:
    """Warns if the shards of a model would not all go back to the same version."""
    servers, versions = {saved.manifest.server for saved in chosen}, collections.defaultdict(set)
    for model in (model for saved in chosen for model in saved.manifest.models):
        versions[model.name].add(model.version)
        if missing := [number for number, server in enumerate(model.spec.shards) if server not in servers]:
            log.warning("model %r also has shard(s) %s: roll their folders back too", model.name, missing)
    for name, found in versions.items():
        if len(found) > 1:
            log.warning("the shards of %r were saved at versions %d to %d", name, min(found), max(found))


def _make_newest(directory: Path, saved: checkpoint.Checkpoint) -> None:
    if left := take_arena(directory.resolve()):  # a killed server's memory, which the next start would prefer
        Run.reattach(Settings(dir=directory, keep=None), *left).close()
    models = [(model.without_workers(), functools.partial(_chunks, arrays)) for model, arrays in saved.finished()]
    checkpoint.save(directory, saved.manifest.server, False, models, None, copy_of=int(saved.path.name))
    note_clean_stop(directory)


def _chunks(arrays: dict[ArrayKey, np.ndarray], key: ArrayKey) -> Iterator[np.ndarray]:
    return chunks(arrays[key])
