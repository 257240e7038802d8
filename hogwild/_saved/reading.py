"""Reads saved models as wholes, whatever shards they were on."""

import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.model import SharedModel
from hogwild.protocol.errors import AbsentError, CheckpointError
from hogwild.protocol.model import ArrayKey, Keyed, ModelSpec, NormalInit, TensorSpec
from hogwild.protocol.rules import WEIGHTS
from hogwild.server import history
from hogwild.server.storage import checkpoint
from hogwild.server.storage.arena import Arena, arena_of, read_pointer
from hogwild.server.storage.files import chunks
from hogwild.server.storage.keyed import WholeKeyed
from hogwild.server.storage.manifest import SavedModel
from hogwild.worker.job import default_name

log = logging.getLogger("hogwild")

SavedShard = tuple[SavedModel, dict[ArrayKey, np.ndarray]]


def _without_options(spec: ModelSpec) -> ModelSpec:
    """A job may have died while it was giving a table other options."""
    tensors = (
        msgspec.structs.replace(each, keyed=Keyed(), init=NormalInit(0, 0)) if each.keyed else each
        for each in spec.tensors
    )
    return msgspec.structs.replace(spec, tensors=tuple(tensors))


class WholeModel:
    def __init__(self, parts: Sequence[SavedShard]) -> None:
        self._parts = sorted(parts, key=lambda part: part[0].shard)
        self.entries = [entry for entry, _ in self._parts]  # one a shard
        self.entry = first = self.entries[0]
        count = len(first.spec.shards) or 1
        if [entry.shard for entry, _ in self._parts] != list(range(count)):
            found = ", ".join(str(entry.shard) for entry, _ in self._parts)
            raise CheckpointError(
                f"model {first.name!r} has {count} shard(s), but the folders hold shard(s) {found}: list each"
                " shard's folder once, with commas between"
            )
        if any(_without_options(entry.spec) != _without_options(first.spec) for entry, _ in self._parts):
            raise CheckpointError(f"the folders hold shards of different models named {first.name!r}")
        self.version, self.notes, self.counters = first.version, first.reports.notes, first.reports.counters
        self._too_large: dict[int, bool] = {}
        self._rows = [entry.rows() for entry, _ in self._parts]
        self.keyed = {index: WholeKeyed(self._parts, index) for index in first.keyed}

    def chunks(self, key: ArrayKey, rows: range | None = None) -> Iterator[np.ndarray]:
        tensor = self.entry.spec.tensors[key[0]]
        if tensor.keyed:
            yield from self.keyed[key[0]].chunks(key[1], self.keyed[key[0]].by_id)
            return
        wanted = range(tensor.rows) if rows is None else rows
        length = self.entry.spec.rule_record.row_length(key[1], tensor.row_length)
        for (_, arrays), held in zip(self._parts, (rows[key[0]] for rows in self._rows), strict=True):
            start, stop = max(wanted.start, held.start) - held.start, min(wanted.stop, held.stop) - held.start
            if start < stop:
                yield from chunks(arrays[key][start * length : stop * length])

    def exported_spec(self, index: int) -> TensorSpec:
        """As registered, unless a worker has since widened a float16 tensor, and filled it beyond that range."""
        spec = self.entry.spec.tensors[index]
        if spec.keyed:
            return TensorSpec(spec.name, (len(self.keyed[index].by_id), spec.row_length))
        if spec.dtype == "float16" and index not in self._too_large:
            sizes = (np.abs(chunk[np.isfinite(chunk)]) for chunk in self.chunks((index, WEIGHTS)))
            self._too_large[index] = any((size > np.finfo(np.float16).max).any() for size in sizes)
        return msgspec.structs.replace(spec, dtype="float32") if self._too_large.get(index) else spec

    def shared_arrays(self) -> tuple[ArrayKey, ...]:
        return tuple(key for key in self.entry.arrays if all(key in arrays for _, arrays in self._parts))


def folders(directory: str | Path) -> list[Path]:
    """One run's folder, several with commas between, or a folder of `shard-N` folders."""
    if not Path(directory).is_dir() and "," in str(directory):
        return [Path(part) for part in str(directory).split(",")]
    return sorted(Path(directory).glob("shard-[0-9]*")) or [Path(directory)]


def _newest(folder: Path) -> checkpoint.Checkpoint:
    """Refuses one that lacks the end of the training, which is then only in shared memory."""
    saved, memory = checkpoint.latest(folder), arena_of(folder.resolve()) if folder.is_dir() else None
    changes = {entry.name: (entry.version, entry.writes) for entry in saved.models} if saved else {}
    older = f". For the older weights of its last checkpoint, add --checkpoint {int(saved.path.name)}" if saved else ""
    catalogs = list(memory.glob(f"model-*/{at.CATALOG_FILE}")) if memory else []
    if memory and catalogs and (abandoned := Arena.take(memory)):
        abandoned.release()
        raise CheckpointError(
            f"the server of {folder} ended without saving, and its newest weights are still in shared memory. Run"
            f" `hogwild clean`, which saves them{older}"
        )
    for model in (SharedModel.open_header(catalog.parent) for catalog in catalogs):
        if model.temporary or (model.version, model.words[at.WRITES]) == changes.get(model.name, (0, 0)):
            continue
        text = f"the server of {folder} has {model.name!r} at version {model.version}, with changes yet to be saved"
        if not (saved and model.words[at.WORKERS_PRESENT]):
            raise CheckpointError(f"{text}. Run `hogwild checkpoint`{older}")
        log.warning("%s. Training goes on, so this is its last checkpoint", text)
    if saved is None:
        raise CheckpointError(f"there is no checkpoint in {folder}")
    if memory is None and (pointer := read_pointer(folder)) and pointer.stopped is False:
        for name, (version, writes) in pointer.finished.items():
            if (version, writes) > changes.get(name, (0, 0)):
                raise CheckpointError(
                    f"the training of {name!r} in {folder} ended at version {version}, with changes yet to be saved."
                    f" If its server is still running, run `hogwild checkpoint`{older}"
                )
        log.warning(
            "the server of %s has not stopped, and its memory is not on this machine. This is its last checkpoint, from"
            " %s",
            folder, time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(saved.manifest.created)),
        )  # fmt: skip
    return saved


def read_models(
    directory: str | Path, which: str | None = None, names: Sequence[str] = ()
) -> dict[str, list[SavedShard]]:
    """From the newest checkpoint, or the one with a number or tag. Of several with one tag, `names` says whose."""
    models: dict[str, list[SavedShard]] = {}
    if which is None:
        history.check_shards(chosen := list(map(_newest, folders(directory))))
    else:
        chosen = history.find(folders(directory), which, names or [default_name()])
    for saved in chosen:
        for entry, arrays in history.contents(chosen, saved):
            models.setdefault(entry.name, []).append((entry, arrays))
    return models


def choose(models: dict[str, list[SavedShard]], name: str) -> WholeModel:
    if name not in models:
        raise AbsentError(f"the checkpoint has no model {name!r}; it has {sorted(models) or 'none'}")
    return WholeModel(models[name])


def read_model(directory: str | Path, name: str | None = None) -> WholeModel:
    return choose(read_models(directory), name or default_name())
