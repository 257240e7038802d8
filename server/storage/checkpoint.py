"""A run's checkpoints: adding one whole or not at all, choosing which to keep, and opening the newest intact one."""

import contextlib
import hashlib
import logging
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from hogwild.engine.calls import merging
from hogwild.protocol import edits
from hogwild.protocol.entries import ShardSpec
from hogwild.protocol.errors import CheckpointError
from hogwild.protocol.messages import Edit
from hogwild.protocol.model import ArrayKey
from hogwild.protocol.payload import as_bytes
from hogwild.protocol.rules import WEIGHTS
from hogwild.server.storage import layers
from hogwild.server.storage.files import sync_folder, write_durably
from hogwild.server.storage.manifest import (
    DamagedError,
    Manifest,
    SavedEdit,
    SavedModel,
    Tag,
    read_manifest,
    reading,
    write_manifest,
)

log = logging.getLogger("hogwild")

_DRAFT = "unfinished"


class Served(NamedTuple):
    """The arrays of a running model, of which a save may write only what has changed."""

    arrays: Mapping[ArrayKey, np.ndarray]
    layers: layers.Layers
    # Gives each keyed table's slots that have been reassigned since the snapshot, and blocks further evictions.
    replaced: Callable[[], contextlib.AbstractContextManager[dict[int, np.ndarray]]]
    instead: layers.Source | None = None  # used in place of the arrays, while a table is being initialized


class FinalEdit(NamedTuple):
    """What a worker changed after the run's last step so far. It takes effect unless a push follows."""

    message: Edit
    payload: np.ndarray


Part = tuple[SavedModel, layers.Source | Served]


def save(
    directory: Path,
    server: str,
    exact: bool,
    models: Sequence[Part],
    keep: int | None,
    *,
    tag: Tag | None = None,
    copy_of: int = 0,
    final_edits: Mapping[str, FinalEdit | None] | None = None,
) -> Path:
    """Adds a checkpoint to a run's folder, and prunes. A model that has overflowed does not get its `tag`."""
    root = directory / "checkpoints"
    draft = root / _DRAFT
    try:
        root.mkdir(exist_ok=True)
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        for number, (model, source) in enumerate(models):
            if isinstance(source, Served):
                if source.instead:
                    layers.write_whole(draft, number, model, source.instead)
                else:
                    source.layers.write(draft, number, model, source.arrays)
                with source.replaced() as slots:
                    content = source.layers.rows_again(model, source.arrays, slots)
                layers.add_layer(draft, number, model, content)
            else:
                layers.write_whole(draft, number, model, source)
            model.final_edit = None
            if (edit := (final_edits or {}).get(model.name)) and edit.message.based_on == model.version:
                sha256 = write_durably(draft / f"model-{number}.final-edit", [as_bytes(edit.payload)])
                model.final_edit = SavedEdit(edit.message.edits, sha256)
            if tag and model.overflowed and tag.model in (None, model.name):
                raise CheckpointError(f"{model.describe_overflow()}, so the tag {tag.name!r} stays where it was")
        write_manifest(draft, Manifest(server, time.time(), exact, [model for model, _ in models], tag, copy_of))
        sync_folder(draft)
        taken = (int(found[0]) for path in root.iterdir() if (found := re.match("[0-9]+", path.name)))
        final = draft.rename(root / f"{max(taken, default=0) + 1:06d}")
        sync_folder(root)
        sync_folder(directory)
        for number, (model, source) in enumerate(models):
            if isinstance(source, Served):
                source.layers.saved_in(final, number, model)
    except (OSError, MemoryError) as error:
        reason = error.strerror if isinstance(error, OSError) else "out of memory"
        raise CheckpointError(
            f"cannot write a checkpoint in {directory}: {reason}; the last good one stays in use"
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    if keep is not None:
        with contextlib.suppress(CheckpointError, OSError):  # if a manifest cannot be read just now, it may hold a tag
            _prune(directory, keep)
    return final


def _manifests(directory: Path) -> dict[Path, Manifest]:
    """Newest first, without the damaged."""
    found = {}
    for path in existing(directory):
        with contextlib.suppress(DamagedError):
            found[path] = read_manifest(path)
    return found


def _prune(directory: Path, keep: int) -> None:
    manifests = _manifests(directory)
    spared: set[Path | None] = set(_tags(manifests).values())
    for newest in next(iter(manifests.values())).models if manifests else ():
        history = [(path, each) for path in manifests for each in manifests[path].models if each.name == newest.name]
        finite = [(path, each) for path, each in history if not each.overflowed]
        if newest.overflowed:
            spared.add(next((path for path, _ in finite), None))
        elif keep > 1 and _is_shared(finite[0][0]):  # so that damage to one shared file cannot ruin them all
            spared.add(next((path for path, each in finite if each.sha256 != newest.sha256), None))
    for old in existing(directory)[keep:]:
        if old not in spared:
            with contextlib.suppress(OSError):  # renamed first, so that a kill leaves no half of it
                shutil.rmtree(old.rename(old.with_name(_DRAFT)))


def _is_shared(path: Path) -> bool:
    return any(file.stat().st_nlink > 1 for file in path.iterdir())


def _tags(manifests: dict[Path, Manifest]) -> dict[Tag, Path]:
    found: dict[Tag, Path] = {}
    for path, each in manifests.items():
        if each.tag:
            found.setdefault(each.tag, path)
    return found


def tags(directory: Path) -> dict[Tag, Path]:
    """Returns the newest checkpoint that has each tag, newest first."""
    return _tags(_manifests(directory))


def describe_overflow(directory: Path, model: SavedModel) -> str:
    """Describes a model that has overflowed, and the remedy."""
    for path, each in _manifests(directory).items():
        if any(other.name == model.name and not other.overflowed for other in each.models):
            number = int(path.name)
            return (
                f"{model.describe_overflow()}. Checkpoint {number} is sound: export it with --checkpoint {number},"
                " or go back to it with `hogwild rollback` and lower the learning rate"
            )
    return f"{model.describe_overflow()}. No checkpoint of it is sound: start again with a lower learning rate"


def existing(directory: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in (directory / "checkpoints").glob("*") if re.fullmatch("[0-9]+", path.name)]
    return sorted(found, key=lambda path: int(path.name), reverse=True)


class Checkpoint:
    """A verified checkpoint. Its files stay mapped, so it can still be read if it is pruned."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = read_manifest(path)
        with reading(path):
            self.arrays = {each.name: layers.read(path, n, each) for n, each in enumerate(self.manifest.models)}
            self.final_edits = {
                each.name: _read_final_edit(path, n, each) for n, each in enumerate(self.manifest.models)
            }

    def finished(self) -> Iterator[tuple[SavedModel, dict[ArrayKey, np.ndarray]]]:
        """Each model as it is if the run ends here. A tag names the weights that its worker had, with no final edit."""
        for model in self.manifest.models:
            arrays, edit = dict(self.arrays[model.name]), None if self.manifest.tag else self.final_edits[model.name]
            changes = list(edits.unpack(ShardSpec(model.spec, model.shard), *edit)) if edit else []
            for change in changes:
                arrays[change.tensor, WEIGHTS] = arrays[change.tensor, WEIGHTS].copy()
                merging.apply(change, arrays[change.tensor, WEIGHTS])
            rewritten = {*model.rewritten, *(change.tensor for change in changes if change.tensor not in model.live)}
            yield msgspec.structs.replace(model, rewritten=tuple(sorted(rewritten)), final_edit=None), arrays


def _read_final_edit(path: Path, number: int, model: SavedModel) -> FinalEdit | None:
    if not model.final_edit:
        return None
    payload = np.fromfile(file := path / f"model-{number}.final-edit", np.uint8)
    if hashlib.sha256(as_bytes(payload)).hexdigest() != model.final_edit.sha256:
        raise ValueError(f"{file.name} does not match its checksum")
    message = Edit(
        model=model.name, edits=model.final_edit.edits, based_on=model.version, final=True, size=len(payload)
    )
    return FinalEdit(message, payload)


def latest(directory: Path, *, set_aside: bool = False) -> Checkpoint | None:
    """Returns the newest intact checkpoint, or None if there are none. Damaged ones are logged, never deleted."""
    damaged: dict[Path, DamagedError] = {}
    if set_aside and (directory / "checkpoints" / _DRAFT).exists():
        log.warning("a save was cut short in %s; using the last good checkpoint", directory)
        shutil.rmtree(directory / "checkpoints" / _DRAFT)
    for path in existing(directory):
        try:
            found = Checkpoint(path)
        except DamagedError as error:
            damaged[path] = error
            continue
        for bad, reason in damaged.items():
            log.warning("%s; using the last good one, %s", reason, path.name)
            if set_aside:  # so that it does not count among those kept
                bad.rename(bad.with_suffix(".damaged"))
        return found
    if damaged:
        raise CheckpointError(f"{next(iter(damaged.values()))}, and there is no good one before it")
    return None
