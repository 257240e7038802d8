"""Adding a checkpoint to a run's folder, whole or not at all."""

import contextlib
import hashlib
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from hogwild.protocol.errors import CheckpointError
from hogwild.protocol.folders import make_private
from hogwild.protocol.messages import REPLACED
from hogwild.protocol.model import ArrayKey
from hogwild.protocol.payload import as_bytes
from hogwild.protocol.shortage import reason_for
from hogwild.server.storage import layers
from hogwild.server.storage.catalog import DRAFT, SUPERSEDED, Catalog, Copy, names_in
from hogwild.server.storage.checkpoint import Checkpoint, FinalEdit
from hogwild.server.storage.files import CHUNK_BYTES, sync_folder, write_durably
from hogwild.server.storage.manifest import (
    NO_LABEL,
    Label,
    Listed,
    Manifest,
    SavedEdit,
    SavedModel,
    check_entry,
    entry_name,
    write_manifest,
)


class Served(NamedTuple):
    """The arrays of a running model, of which a save may write only what has changed."""

    arrays: Mapping[ArrayKey, np.ndarray]
    layers: layers.Layers
    as_of: int  # in the model's record of changes
    with_the_same_ids: Callable[[], contextlib.AbstractContextManager[object]]
    instead: layers.Source | None = None  # used in place of the arrays, while a table is being initialized


class Part(NamedTuple):
    model: SavedModel
    source: layers.Source | Served
    final_edit: FinalEdit | None = None
    same_as: SavedModel | None = None  # for a model with no workers: an earlier save of the same arrays


def save(
    catalog: Catalog, server: str, parts: Sequence[Part], label: Label = NO_LABEL, *, exact: bool = False,
    keep: int | None = None,
) -> Path:  # fmt: skip
    """Also prunes, unless `keep` is None. A model that has overflowed does not get its tag."""
    with drafted(catalog, server, parts, label, exact=exact, needs_spare=keep != 1) as commit:
        path = commit()
    for number, (model, source, *_) in enumerate(parts):
        if isinstance(source, Served):
            with contextlib.suppress(OSError):  # its next save is then whole
                source.layers.saved_in(path, number, model)
    if keep is not None:
        with contextlib.suppress(CheckpointError, OSError):  # if a manifest cannot be read just now, it may hold a tag
            catalog.refresh().prune(keep)
    return path


@contextlib.contextmanager
def drafted(
    catalog: Catalog, server: str, parts: Sequence[Part], label: Label, *, exact: bool = False, needs_spare: bool = True
) -> Iterator[Callable[[], Path]]:
    """Writes all of a checkpoint, and yields what makes it the newest. An error after that withdraws it again."""
    root, draft = catalog.root, catalog.root / DRAFT
    committed: list[Path] = []

    def commit() -> Path:
        with _explained(catalog.directory):
            committed.append(draft.rename(root / f"{catalog.records[0].number + 1 if catalog.records else 1:06d}"))
            sync_folder(root)
            sync_folder(catalog.directory)
        return committed[0]

    try:
        with _explained(catalog.directory):
            make_private(root)
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(mode=0o700)
            catalog.refresh()
            listed = [_write(catalog, draft, number, part, needs_spare) for number, part in enumerate(parts)]
            for model, *_ in parts:
                if (tag := label.tag) and model.overflowed and tag.model in (None, model.name) and tag.name != REPLACED:
                    raise CheckpointError(f"{model.describe_overflow()}, so the tag {tag.name!r} stays where it was")
            label = msgspec.structs.replace(label, created=time.time())
            write_manifest(draft, Manifest(server=server, exact=exact, models=listed, **msgspec.structs.asdict(label)))
            sync_folder(draft)
        yield commit
    except BaseException:
        for path in committed:
            path.rename(draft)
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def rewrite(saved: Checkpoint, changed: Mapping[str, tuple[SavedModel, layers.Source]]) -> None:
    """Replaces some models' arrays in a checkpoint, which keeps its number and its tag. A kill leaves old or new."""
    path, draft, listed = saved.path, saved.path.parent / DRAFT, []
    with _explained(path.parent.parent), contextlib.ExitStack() as cleanup:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(mode=0o700)
        cleanup.callback(shutil.rmtree, draft, ignore_errors=True)
        for number, old in enumerate(saved.models):
            model, source = changed.get(old.name, (old, None))
            kept = ([] if source else model.file_names(number)) + [f"model-{number}.final-edit"] * bool(
                model.final_edit
            )
            for name in kept:
                _link_or_copy(path / name, draft / name)
            if source:
                layers.write_whole(draft, number, model, source)
            check_entry(entry := msgspec.json.encode(model))
            write_durably(draft / entry_name(number), [entry])
            listed.append(model.listed(hashlib.sha256(entry).hexdigest()))
        write_manifest(draft, msgspec.structs.replace(saved.manifest, models=listed))
        sync_folder(draft)
        shutil.copystat(path, draft)
        path.rename(path.with_name(path.name + SUPERSEDED))
        draft.rename(path)
        sync_folder(path.parent)
        names_in(path.parent)  # which removes the old one
        sync_folder(path.parent)


def _link_or_copy(path: Path, target: Path) -> None:
    try:
        target.hardlink_to(path)
    except OSError:  # this filesystem has no hard links
        with path.open("rb") as file:
            write_durably(target, iter(lambda: file.read(CHUNK_BYTES), b""))


@contextlib.contextmanager
def _explained(directory: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError) as error:
        raise CheckpointError(
            f"cannot write a checkpoint in {directory}: {reason_for(error)}; the last good one stays in use"
        ) from None


def _write(catalog: Catalog, draft: Path, number: int, part: Part, needs_spare: bool) -> Listed:
    model, earlier = part.model, part.same_as

    def link(name: str, checksum: str, file_of: Callable[[Copy], Path]) -> bool:
        return catalog.link(draft / name, model.name, checksum, file_of, apart=needs_spare)

    if (
        earlier
        and not earlier.changes
        and link(earlier.file_names(number)[0], earlier.checksum, lambda copy: copy.arrays)
    ):
        model.arrays, model.keyed = earlier.arrays, earlier.keyed
        model.checksum, model.changes, model.overflowed = earlier.checksum, (), earlier.overflowed
    else:
        may_add_layer = not (earlier or (needs_spare and catalog.spare(model.name) is None))
        _write_arrays(draft, number, model, part.source, may_add_layer)
    model.final_edit = None
    if (edit := part.final_edit) and edit.message.based_on == model.version:
        write_durably(draft / f"model-{number}.final-edit", [payload := as_bytes(edit.payload)])
        model.final_edit = SavedEdit(edit.message.edits, hashlib.sha256(payload).hexdigest())
    sha256 = hashlib.sha256(entry := msgspec.json.encode(model)).hexdigest()
    if not link(entry_name(number), sha256, lambda copy: copy.record.path / entry_name(copy.position)):
        check_entry(entry)
        write_durably(draft / entry_name(number), [entry])
    return model.listed(sha256)


def _write_arrays(
    draft: Path, number: int, model: SavedModel, source: layers.Source | Served, may_add_layer: bool
) -> None:
    if not isinstance(source, Served):
        return layers.write_whole(draft, number, model, source)
    if source.instead:
        layers.write_whole(draft, number, model, source.instead)
    else:
        source.layers.write(draft, number, model, source.arrays, source.as_of, may_add_layer)
    with source.with_the_same_ids():
        content = source.layers.rows_again(model, source.arrays, source.as_of)
    return layers.add_layer(draft, number, model, content)
