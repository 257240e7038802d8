"""The checkpoints in a run's folders, as a user names them: finding one, and going back to it.

A sharded run has a folder for each shard, and each function here takes them all.
"""

import collections
import contextlib
import functools
import logging
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from hogwild.protocol import shards
from hogwild.protocol.errors import CheckpointError, InUseError
from hogwild.protocol.model import ArrayKey
from hogwild.server.lifecycle import Run, lock_folder, take_arena
from hogwild.server.lost_batches import describe_shard_behind
from hogwild.server.settings import Settings
from hogwild.server.storage import saving
from hogwild.server.storage.arena import forget_arena
from hogwild.server.storage.catalog import Catalog
from hogwild.server.storage.checkpoint import Checkpoint
from hogwild.server.storage.deletions import Deletions
from hogwild.server.storage.files import chunks
from hogwild.server.storage.manifest import DamagedError, Label, SavedModel, Tag, drop_tag, read_manifest
from hogwild.server.storage.naming import numbered, tagged, tags_of

log = logging.getLogger("hogwild")


def _catalogs(directories: Sequence[Path]) -> list[Catalog]:
    for directory in directories:
        if not directory.is_dir():
            raise CheckpointError(f"there is no folder {directory}")
    return [Catalog(directory).refresh() for directory in directories]


def listing(directories: Sequence[Path]) -> list[list[dict[str, Any]]]:
    """Each folder's checkpoints, oldest first. It reads only the manifests, so damage to the arrays does not show."""
    catalogs = _catalogs(directories)
    tags = {record.path: tag for tag, records in tags_of(catalogs).items() for record in records}
    return [list(_entries(catalog, tags)) for catalog in catalogs]


def _entries(catalog: Catalog, tags: dict[Path, Tag]) -> Iterator[dict[str, Any]]:
    for number, path, _, is_set_aside in reversed(catalog.records):
        if is_set_aside:
            continue
        try:
            manifest, tag = read_manifest(path), tags.get(path)
        except DamagedError as error:
            yield from [{"number": number, "damaged": str(error)}] if path.exists() else []  # else it was just pruned
            continue
        yield {
            "number": number, "damaged": None, "created": manifest.created, "copy_of": manifest.copy_of or None,
            "versions": {model.name: model.version for model in manifest.models},
            "overflowed": [model.name for model in manifest.models if model.overflowed],
            "tag": tag and tag.name, "tagged_by": tag and tag.model,
        }  # fmt: skip


def find(directories: Sequence[Path], which: str, models: Sequence[str] = ()) -> list[Checkpoint]:
    """By a tag, a number, or a number for each folder. If several models have the tag, `models` says whose it is."""
    catalogs, numbers = _catalogs(directories), [each.strip() for each in which.split(",")]
    if all(map(str.isdecimal, numbers)) and len(numbers) in (1, len(catalogs)):
        records = list(map(numbered, catalogs, map(int, numbers * len(catalogs))))
    else:
        records = tagged(catalogs, which, models)
    found = []
    for record in records:
        try:
            found.append(Checkpoint(record.path))
        except DamagedError as error:
            raise CheckpointError(f"{error}. Choose another than {which!r}, from `hogwild checkpoints`") from None
    check_shards(found, is_accepted=len(numbers) == len(catalogs) and all(map(str.isdecimal, numbers)))
    return found


def _by_model(chosen: Sequence[Checkpoint]) -> dict[str, list[tuple[SavedModel, Checkpoint]]]:
    """The sharded ones, in the order of their shards."""
    found = collections.defaultdict(list)
    for saved in chosen:
        for model in (model for model in saved.models if model.spec.shards):
            found[model.name].append((model, saved))
    return {name: sorted(parts, key=lambda part: part[0].shard) for name, parts in found.items()}


def contents(chosen: Sequence[Checkpoint], saved: Checkpoint) -> list[tuple[SavedModel, dict[ArrayKey, np.ndarray]]]:
    """The models in one of them. Each has its final edit if training had ended on every shard, and it has no tag."""
    sharded = _by_model(chosen)

    def has_final_edit(model: SavedModel) -> bool:
        parts = [each for each, _ in sharded[model.name]] if model.spec.shards else [model]
        # A shard that holds none has either applied it, which counts as a write, or was saved before it came.
        return not saved.manifest.tag and all(
            not each.in_use if each.final_edit else each.writes > model.writes for each in parts
        )

    return [saved.contents(model, has_final_edit(model)) for model in saved.models]


def check_shards(chosen: Sequence[Checkpoint], is_accepted: bool = False) -> None:
    """Refuses shards that are not parts of the same weights, unless the user has chosen each one."""
    for name, parts in _by_model(chosen).items():
        models, groups = [model for model, _ in parts], {saved.manifest.group for _, saved in parts}
        if [model.shard for model in models] != list(range(len(models[0].spec.shards))):
            continue  # that matters only to a command that needs this model
        were_saved_together = len(groups) == 1 and 0 not in groups
        problem = shards.rollback_mismatch(name, models)
        problem = problem or (None if were_saved_together else shards.version_mismatch(name, models))
        if (position := models[0].position) and position.shards_behind:
            problem = describe_shard_behind(name, position)
        if problem and not is_accepted:
            numbers = ",".join(str(int(saved.path.stem)) for saved in chosen)
            raise CheckpointError(
                f"{problem}. Choose a tag, which `hogwild checkpoint --tag` gives to all of them at once. To take them"
                f" as they are, choose the checkpoints {numbers}"
            )
        if len(versions := {model.version for model in models}) > 1:
            log.warning("the shards of %r were saved at versions %d to %d", name, min(versions), max(versions))


@contextlib.contextmanager
def stopped(directories: Sequence[Path], action: str) -> Iterator[None]:
    """Keeps servers out of these folders."""
    if len({each.resolve() for each in directories}) < len(directories):
        raise CheckpointError("a folder is listed twice")
    with contextlib.ExitStack() as locks:
        for catalog in _catalogs(directories):
            try:
                locks.callback(lock_folder(catalog.directory).release)
            except InUseError as error:
                raise InUseError(f"{error}: stop it, then {action}") from None
        yield


def save_memory(directory: Path) -> None:
    """Turns a killed server's memory, which the next start would prefer, into a checkpoint."""
    if left := take_arena(directory.resolve()):
        Run.reattach(Settings(dir=directory, keep=None), *left).close()


def untag(directories: Sequence[Path], name: str, model: str | None = None) -> list[int]:
    """Returns the numbers of the checkpoints that had the tag."""
    with stopped(directories, "drop the tag"):
        catalogs = _catalogs(directories)
        tags = {tag for catalog in catalogs for tag in catalog.holders()}
        if not (named := {tag for tag in tags if tag.name == name and (model is None or tag.model in (None, model))}):
            raise CheckpointError(
                f"{directories[0]} has no tag {name!r}; it has {sorted({tag.name for tag in tags}) or 'none'}"
            )
        if len(owners := sorted(tag.model for tag in named if tag.model)) > 1:
            raise CheckpointError(f"several models have the tag {name!r}: {owners}. Choose one with --name")
        records = [each for catalog in catalogs for each in catalog.records if each.label and each.label.tag in named]
        for record in sorted(records, key=lambda each: each.number):  # or a kill would move the tag to an older one
            drop_tag(record.path)
        return sorted({record.number for record in records})


def roll_back(directories: Sequence[Path], which: str, model: str | None = None) -> None:
    """Copies a checkpoint in every shard's folder, or in none, so that it is the newest."""
    chosen = find(directories, which, [model] if model else [])
    sharded, rollback = _by_model(chosen), secrets.randbits(59) + 1
    for name, parts in sharded.items():
        if missing := sorted(set(range(len(parts[0][0].spec.shards))) - {each.shard for each, _ in parts}):
            raise CheckpointError(
                f"model {name!r} also has shard(s) {missing}, and all must go back together: list every shard's"
                " folder, with commas between"
            )

    def part(saved: SavedModel, arrays: dict[ArrayKey, np.ndarray]) -> saving.Part:
        reached = tuple(each.version + each.writes for each, _ in sharded[saved.name]) if saved.spec.shards else ()
        entry = msgspec.structs.replace(saved.without_workers(), reached=reached, rollback=rollback)
        return saving.Part(entry, functools.partial(_chunks, arrays))

    with contextlib.ExitStack() as stack:
        stack.enter_context(stopped(directories, "roll back"))
        commits, removed = [], []
        for directory, saved in zip(directories, chosen, strict=True):
            save_memory(directory)
            catalog, kept = Catalog(directory).refresh(), {each.name for each in saved.models}
            removed.append([each.lineage for each in catalog.newest_models() if each.name not in kept])
            new, label = [part(*each) for each in contents(chosen, saved)], Label(copy_of=int(saved.path.stem))
            commits.append(stack.enter_context(saving.drafted(catalog, saved.manifest.server, new, label)))
        for commit in commits:
            commit()
        for directory in directories:
            forget_arena(directory)
        for directory, lineages in zip(directories, removed, strict=True):
            Deletions(directory).add(*filter(None, lineages))  # or a worker that is waiting would bring one back


def _chunks(arrays: dict[ArrayKey, np.ndarray], key: ArrayKey) -> Iterator[np.ndarray]:
    return chunks(arrays[key])
