"""Opening a checkpoint, and finding the newest one that is intact."""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Mapping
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
from hogwild.server.storage.array_files import ArrayFiles
from hogwild.server.storage.catalog import DRAFT, Catalog, names_in, unpruned
from hogwild.server.storage.manifest import DamagedError, SavedModel, read_label, read_manifest, read_models, reading

log = logging.getLogger("hogwild")


class FinalEdit(NamedTuple):
    """What a worker changed after the run's last step so far. It takes effect unless a push follows."""

    message: Edit
    payload: np.ndarray

    def applied_to(self, arrays: Mapping[ArrayKey, np.ndarray], shard_spec: ShardSpec) -> dict[ArrayKey, np.ndarray]:
        """Copies of those that it changes."""
        edited: dict[ArrayKey, np.ndarray] = {}
        for change in edits.unpack(shard_spec, self.message, self.payload):
            if (key := (change.tensor, WEIGHTS)) in arrays:
                merging.apply(change, edited.setdefault(key, arrays[key].copy()))
        return edited


def describe_overflow(catalog: Catalog, model: SavedModel) -> str:
    """Describes a model that has overflowed, and the remedy."""
    for copy in catalog.refresh().copies(model.name):
        if copy.model.lineage not in (0, model.lineage):  # it is of a model that this one has replaced
            break
        if not copy.model.overflowed:
            number = copy.record.number
            return (
                f"{model.describe_overflow()}. Checkpoint {number} is sound: export it with --checkpoint {number},"
                " or go back to it with `hogwild rollback` and lower the learning rate"
            )
    return f"{model.describe_overflow()}. No checkpoint of it is sound: start again with a lower learning rate"


def existing(directory: Path) -> list[Path]:
    """Newest first."""
    with reading(root := directory / "checkpoints"):
        found = [root / name for name in (names_in(root) if root.is_dir() else ()) if re.fullmatch("[0-9]+", name)]
    return sorted(found, key=lambda path: int(path.name), reverse=True)


class Checkpoint:
    """A verified checkpoint. If its `arrays` are mapped, they can still be read after it is pruned."""

    def __init__(self, path: Path, mapped: bool = True) -> None:
        self.path = path
        with reading(path), unpruned(path):
            self.manifest = read_manifest(path)
            self.models = read_models(path, self.manifest)
            self.files = {each.name: ArrayFiles(path, n, each) for n, each in enumerate(self.models)}
            self.arrays = {name: files.mapped() for name, files in self.files.items() if mapped}
            self.final_edits = {each.name: _read_final_edit(path, n, each) for n, each in enumerate(self.models)}

    def contents(self, model: SavedModel, with_final_edit: bool) -> tuple[SavedModel, dict[ArrayKey, np.ndarray]]:
        arrays, edit = self.arrays[model.name], self.final_edits[model.name]
        edited = edit.applied_to(arrays, ShardSpec(model.spec, model.shard)) if edit and with_final_edit else {}
        rewritten = {*model.rewritten, *(index for index, _ in edited if index not in model.live)}
        return msgspec.structs.replace(model, rewritten=tuple(sorted(rewritten)), final_edit=None), arrays | edited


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
    """Returns the newest intact checkpoint, or None if there are none. Damaged ones are logged, never deleted.

    `set_aside` is for a server that is about to restore it.
    """
    damaged: dict[Path, DamagedError] = {}
    if set_aside and (directory / "checkpoints" / DRAFT).exists():
        log.warning("a save was cut short in %s; using the last good checkpoint", directory)
        shutil.rmtree(directory / "checkpoints" / DRAFT)
    for path in existing(directory):
        try:
            found = Checkpoint(path, mapped=not set_aside)
        except DamagedError as error:
            if not os.path.lexists(path):  # a newer one has just replaced it
                return latest(directory, set_aside=set_aside)
            if (label := read_label(path)) and label.copy_of:
                raise CheckpointError(
                    f"{error}. It was a rollback to checkpoint {label.copy_of}, which an earlier one would undo:"
                    " run `hogwild rollback` again"
                ) from None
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
