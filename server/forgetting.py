"""Erasing ids from all of a run's checkpoints."""

import contextlib
import functools
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from hogwild.engine.keyed import IDS
from hogwild.protocol.errors import CheckpointError
from hogwild.protocol.lookups import FREE_ID
from hogwild.protocol.model import ArrayKey
from hogwild.protocol.outline import first_name
from hogwild.server import history
from hogwild.server.storage import saving
from hogwild.server.storage.arena import arena_of, read_pointer
from hogwild.server.storage.catalog import DRAFT, Catalog
from hogwild.server.storage.checkpoint import Checkpoint
from hogwild.server.storage.files import CHUNK_BYTES, chunks
from hogwild.server.storage.layers import Source
from hogwild.server.storage.manifest import (
    WAITING_COUNTS,
    WAITING_IDS,
    DamagedError,
    SavedModel,
    read_manifest,
    read_models,
)

_SPREADSHEET_DIGITS = 15


class Outcome(NamedTuple):
    found: int  # ids that some checkpoint had
    rewritten: int


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.rpartition(".")[2] in ("weight", IDS) else name


def _tables(model: SavedModel) -> dict[int, set[str]]:
    """Each keyed table's names. One that the module has since replaced keeps those that it had."""
    found = {}
    for index in model.keyed:
        tensor, place = model.spec.tensors[index], model.outline.place(index, model.spec.tensors[index])
        found[index] = {_stem(name) for name in (first_name(tensor.name), *tensor.aliases, *place.paths, *place.keys)}
    return found


def forget(directories: Sequence[Path], table: str, ids: np.ndarray, models: Sequence[str] = ()) -> Outcome:
    """Safe to repeat after a kill. It does what it can before it raises for a checkpoint that it cannot read."""
    with history.stopped(directories, "run this again. Meanwhile, the table's delete() removes its live rows"):
        for directory in directories:
            history.save_memory(directory)
        paths = [record.path for directory in directories for record in Catalog(directory).refresh().records]
        table = _checked_table(paths, table, models)
        elsewhere: set[tuple[str, str]] = set()
        is_found, near, rewritten, problems = np.zeros(len(ids), bool), dict[int, int](), 0, list[str]()
        for path in paths:
            try:
                saved = Checkpoint(path)
            except DamagedError as error:
                problems.append(f"{error}, so it may still hold the ids: remove that folder")
                continue
            changed = {}
            for model in (each for each in saved.models if not models or each.name in models):
                arrays = saved.arrays[model.name]
                indices = [index for index, names in _tables(model).items() if table in names]
                # An optimizer that was given only a part of the module has the table under another name.
                for index, names in {} if indices or models else _tables(model).items():
                    if any(np.isin(ids, arrays.get((index, name), ids[:0])).any() for name in (IDS, WAITING_IDS)):
                        elsewhere.add((model.name, min(names)))
                stored = [arrays[key] for key in arrays if key[0] in indices and key[1] in (IDS, WAITING_IDS)]
                held = [np.isin(ids, each) for each in stored]
                is_found |= np.any(held, axis=0)
                for each in stored:
                    near |= _rounded_from(ids[~is_found], each)
                if indices and (np.any(held) or model.changes):  # an earlier layer may have a row that has since gone
                    changed[model.name] = _without(model, arrays, indices, ids)
            if changed:
                saving.rewrite(saved, changed)
                rewritten += 1
        for directory in directories:
            _remove_leftovers(directory)
            if (pointer := read_pointer(directory)) and pointer.stopped is False and not arena_of(directory.resolve()):
                problems.append(
                    f"the last server of {directory} did not stop cleanly, and its memory may still hold the ids on"
                    " another machine: start and stop a server where it ran, and run this again"
                )
    problems += [
        f"no row has the id {id_}, which is {near[id_]} as a spreadsheet would round it: keep ids in a column of text"
        for id_ in ids[~is_found].tolist()
        if id_ in near
    ]
    problems += [
        f"model {name!r} has some of them in its table {other!r}: if that is the same table, erase them there too, with"
        f" --name {name}. Choosing models with --name leaves the others alone"
        for name, other in sorted(elsewhere)
    ]
    if problems:
        raise CheckpointError(f"erased {is_found.sum():,} of {len(ids):,} id(s), but {'; and '.join(problems[:4])}")
    return Outcome(int(is_found.sum()), rewritten)


def _checked_table(paths: Sequence[Path], table: str, chosen: Sequence[str]) -> str:
    """Returns its name, which may have been given with `.weight` or `.ids`."""
    models = []
    for path in paths:
        with contextlib.suppress(DamagedError):
            models += read_models(path, read_manifest(path))
    if absent := sorted(set(chosen) - (known := {model.name for model in models})):
        raise CheckpointError(f"no checkpoint has a model {absent[0]!r}; they have {sorted(known) or 'none'}")
    models = [model for model in models if not chosen or model.name in chosen]
    names = {name for model in models for each in _tables(model).values() for name in each}
    if (table := table if table in names else _stem(table)) not in names:
        raise CheckpointError(f"no checkpoint has a keyed table {table!r}; they have {sorted(names) or 'none'}")
    models = [model for model in models if any(table in each for each in _tables(model).values())]
    if not (table or chosen) and len(owners := sorted({model.name for model in models})) > 1:
        raise CheckpointError(f"the models {owners} each have a table with no name. Choose with --name")
    present = {model.spec.shards[model.shard] for model in models if model.spec.shards}
    for model in models:
        if missing := [number for number, server in enumerate(model.spec.shards) if server not in present]:
            raise CheckpointError(
                f"model {model.name!r} also has shard(s) {missing}: list every shard's folder, with commas between"
            )
    return table


def _rounded_from(absent: np.ndarray, stored: np.ndarray) -> dict[int, int]:
    """For each absent id that ends in zeros where a spreadsheet keeps no digits: a stored id that it may have been."""
    found, in_order = dict[int, int](), functools.cache(lambda: np.sort(stored))
    for id_ in absent[(absent % 10 == 0) | (absent.view(np.uint64) % 10 == 0)].tolist():
        for typed in {id_, id_ % (1 << 64)}:
            unit = 10 ** max(len(str(abs(typed))) - _SPREADSHEET_DIGITS, 0)
            if unit > 1 and not typed % unit:
                place = int(in_order().searchsorted(id_))
                beside = in_order()[max(place - 1, 0) : place + 1].tolist()
                found.update((id_, each) for each in beside if abs(each - id_) < unit)
    return found


def _without(
    model: SavedModel, arrays: Mapping[ArrayKey, np.ndarray], indices: Sequence[int], ids: np.ndarray
) -> tuple[SavedModel, Source]:
    """Free slots go too."""
    kept, keyed, gone = dict[ArrayKey, np.ndarray](), dict(model.keyed), np.append(ids, FREE_ID)
    for index in indices:
        rows, waiting = (~np.isin(arrays.get((index, name), gone[:0]), gone) for name in (IDS, WAITING_IDS))
        kept |= {key: waiting if key[1] in (WAITING_IDS, WAITING_COUNTS) else rows for key in arrays if key[0] == index}
        keyed[index] = msgspec.structs.replace(keyed[index], rows=int(rows.sum()), waiting=int(waiting.sum()))

    def source(key: ArrayKey) -> Iterator[np.ndarray]:
        if key not in kept or not len(kept[key]):
            yield from chunks(arrays[key])
            return
        table = arrays[key].reshape(len(kept[key]), -1)
        for start in range(0, len(table), step := CHUNK_BYTES // table[0].nbytes + 1):
            yield table[start : start + step][kept[key][start : start + step]].reshape(-1)

    return msgspec.structs.replace(model, keyed=keyed), source


def _remove_leftovers(directory: Path) -> None:
    """Those of a save or a write that a kill cut short."""
    if (draft := directory / "checkpoints" / DRAFT).exists():
        shutil.rmtree(draft)
    for path in directory.glob("model-*.redo-*"):
        path.unlink()
