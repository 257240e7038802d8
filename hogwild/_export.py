"""Saved models as wholes, whatever shards they were on: for export, resharding and evaluation."""

import logging
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import msgspec
import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.model import SharedModel
from hogwild.protocol.errors import AbsentError, CheckpointError, HogwildError
from hogwild.protocol.folders import make_folder
from hogwild.protocol.model import ArrayKey, DType, Keyed, ModelSpec, NormalInit, TensorSpec
from hogwild.protocol.outline import LEFT_OUT, Outline, is_also_trained
from hogwild.protocol.payload import Bytes, as_bytes, to_bfloat16
from hogwild.protocol.rules import WEIGHTS
from hogwild.protocol.staleness import Policy
from hogwild.server import history
from hogwild.server.reports import Reports
from hogwild.server.storage import checkpoint, saving
from hogwild.server.storage.arena import Arena, arena_of, read_pointer
from hogwild.server.storage.catalog import Catalog
from hogwild.server.storage.files import StoredArray, chunks, safetensors_header, write_durably
from hogwild.server.storage.keyed import WholeKeyed
from hogwild.server.storage.manifest import SavedModel
from hogwild.worker.job import default_name
from hogwild.worker.warn import listed

if TYPE_CHECKING:
    import torch

log = logging.getLogger("hogwild")

_Part = tuple[SavedModel, dict[ArrayKey, np.ndarray]]


def _without_options(spec: ModelSpec) -> ModelSpec:
    """A job may have died while it was giving a table other options."""
    tensors = (
        msgspec.structs.replace(each, keyed=Keyed(), init=NormalInit(0, 0)) if each.keyed else each
        for each in spec.tensors
    )
    return msgspec.structs.replace(spec, tensors=tuple(tensors))


class WholeModel:
    def __init__(self, parts: Sequence[_Part]) -> None:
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

    def state_dict(self) -> dict[str, "torch.Tensor"]:
        with tempfile.TemporaryDirectory() as folder:
            tensors = _as_tensors(sources := _merge([self], {}), Path(folder))
            return {name: tensor.clone() for name, tensor in tensors.items()} | _ids(sources) | _extras([self])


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


def read_models(directory: str | Path, which: str | None = None, names: Sequence[str] = ()) -> dict[str, list[_Part]]:
    """From the newest checkpoint, or the one with a number or tag. Of several with one tag, `names` says whose."""
    models: dict[str, list[_Part]] = {}
    if which is None:
        history.check_shards(chosen := list(map(_newest, folders(directory))))
    else:
        chosen = history.find(folders(directory), which, names or [default_name()])
    for saved in chosen:
        for entry, arrays in history.contents(chosen, saved):
            models.setdefault(entry.name, []).append((entry, arrays))
    return models


def _choose(models: dict[str, list[_Part]], name: str) -> WholeModel:
    if name not in models:
        raise AbsentError(f"the checkpoint has no model {name!r}; it has {sorted(models) or 'none'}")
    return WholeModel(models[name])


def read_model(directory: str | Path, name: str | None = None) -> WholeModel:
    return _choose(read_models(directory), name or default_name())


_Sources = dict[str, tuple[WholeModel, int]]


def _merge(models: Sequence[WholeModel], saved: dict[str, list[_Part]]) -> _Sources:
    """By the names of a `state_dict()`. Each tensor comes from the model whose optimizer trained it."""
    sources: _Sources = {}
    known, stale = {model.entry.name: model for model in models}, set()
    for model in models:
        own: _Sources = {}
        for index, place in model.entry.outline.every_place(model.entry.spec).items():
            source = model, index
            if place.trainer and (other := place.trainer.model) in saved:
                known[other] = known.get(other) or _choose(saved, other)
                if _same_shape(source, known[other], place.trainer.tensor):
                    source = known[other], place.trainer.tensor
            if place.trainer and source[0] is model:
                stale.add(source)
            own |= dict.fromkeys(place.keys, source)
        for name, source in own.items():
            sources[name] = _better(name, sources[name], source) if name in sources else source
    if names := [name for name, source in sources.items() if source in stale]:
        log.warning(
            "the export lacks %s, which another optimizer trains, in a model that is not in this checkpoint. Export"
            " that model too",
            listed(names),
        )
    return {name: source for name, source in sources.items() if source not in stale}


def _same_shape(source: tuple[WholeModel, int], other: WholeModel, index: int) -> bool:
    tensors = other.entry.spec.tensors
    return index < len(tensors) and tensors[index].shape == source[0].entry.spec.tensors[source[1]].shape


def _better(name: str, first: tuple[WholeModel, int], second: tuple[WholeModel, int]) -> tuple[WholeModel, int]:
    trained = [bool(model.entry.steps[index]) for model, index in (first, second)]
    if first != second and (all(trained) or not _same_shape(first, *second)):
        raise HogwildError(
            f"models {first[0].entry.name!r} and {second[0].entry.name!r} each have their own {name!r}:"
            " export them to separate files"
        )
    return second if second[1] in second[0].entry.live and not trained[0] else first


def _extras(models: Sequence[WholeModel]) -> dict[str, Any]:
    """The entries that only a worker had, such as a module's extra state."""
    entries: dict[str, Any] = {}
    for model in models:
        if extras := model.entry.outline.extras:
            from hogwild.worker.replica.outline import unpack, with_metadata  # which loads torch

            entries = with_metadata(entries | (sent := unpack(extras)), sent)
            if extras.left_out:
                log.warning("the export lacks %s: %s", listed(extras.left_out), LEFT_OUT)
            if sent and extras.version < model.version:
                log.warning(
                    "%s: as a worker had them at version %d. Have a worker call checkpoint() or close() for newer ones",
                    listed(list(sent)), extras.version,
                )  # fmt: skip
    return entries


def _ids(sources: _Sources) -> dict[str, Any]:
    """Of the keyed tables, each beside its weight."""
    found = {}
    for name, (model, index) in sources.items():
        if table := model.keyed.get(index):
            import torch

            key = f"{name.removesuffix('weight')}ids" if name.rpartition(".")[2] == "weight" else f"{name}.ids"
            found[key] = torch.empty(len(table.by_id), dtype=torch.int64).copy_(
                torch.from_numpy(table.ids[table.by_id])
            )
    return found


def _spec(source: tuple[WholeModel, int]) -> TensorSpec:
    return source[0].exported_spec(source[1])


def _nbytes(tensor: TensorSpec) -> int:
    return tensor.rows * tensor.row_length * (2 if tensor.dtype.endswith("float16") else tensor.stored.itemsize)


def _content(source: tuple[WholeModel, int]) -> Iterator[Bytes]:
    """In the model's own type, from the float32 masters."""
    dtype = _spec(source).dtype
    for chunk in source[0].chunks((source[1], WEIGHTS)):
        yield to_bfloat16(as_bytes(chunk)) if dtype == "bfloat16" else as_bytes(chunk.astype(dtype, copy=False))


def _as_safetensors(sources: _Sources, extras: dict[str, Any]) -> Iterator[Bytes]:
    """The format cannot tie tensors, so a tied one is written under each of its names."""
    arrays: dict[StoredArray, Iterable[Bytes]] = {}
    for name, source in sources.items():
        spec = _spec(source)
        arrays[StoredArray(name, spec.dtype, spec.shape, _nbytes(spec))] = _content(source)
    for name, value in extras.items():
        import torch

        if not isinstance(value, torch.Tensor) or (dtype := str(value.dtype).removeprefix("torch.")) not in get_args(
            DType
        ):
            log.warning("the export lacks %r, which safetensors cannot hold: export to a .pt file", name)
            continue
        content = value.to_dense().reshape(-1).contiguous().view(torch.uint8).numpy()
        arrays[StoredArray(name, dtype, tuple(value.shape), len(content))] = [as_bytes(content)]
    widest_first = sorted(arrays, key=lambda array: -np.dtype(array.dtype.replace("bf", "f")).itemsize)
    yield safetensors_header(widest_first)
    for array in widest_first:
        yield from arrays[array]


def _as_tensors(sources: _Sources, scratch: Path) -> dict[str, "torch.Tensor"]:
    """Backed by files, so that a table larger than memory can pass through."""
    import torch

    tensors = {}
    for number, source in enumerate(dict.fromkeys(sources.values())):
        spec, path = _spec(source), scratch / str(number)
        dtype, count = getattr(torch, spec.dtype), spec.rows * spec.row_length
        if _nbytes(spec) < 1 << 20:
            content = bytearray(b"".join(_content(source)))
            flat = torch.frombuffer(content, dtype=dtype) if count else torch.empty(0, dtype=dtype)
        else:
            with path.open("wb") as file:
                file.writelines(_content(source))
            flat = torch.from_file(str(path), shared=True, size=count, dtype=dtype)
        tensors[source] = flat.view(spec.shape)
    return {name: tensors[source] for name, source in sources.items()}


def _is_trained(source: tuple[WholeModel, int]) -> bool:
    """Or changed in any other way, as a running mean is. The model that the run began from has all the rest."""
    model, index = source
    added = index >= len(model.entry.spec.tensors) - model.entry.spec.added
    return added or any(index in entry.live or index in entry.rewritten for entry in model.entries)


def _warn_of_other_stages(saved: dict[str, list[_Part]], left_out: set[str]) -> None:
    for name, ((entry, _), *_) in saved.items():
        if trained := sorted(left_out & {entry.spec.tensors[index].name for index in entry.live}):
            log.warning(
                "--trained-only leaves out %s, which model %r trained. If this model began there, export it whole",
                listed(trained), name,
            )  # fmt: skip


def _check_default_is_meant(default: SavedModel, saved: dict[str, list[_Part]]) -> None:
    others = (entry for (entry, _), *_ in saved.values() if entry.name != default.name and entry.version)
    if rivals := [each.name for each in others if is_also_trained(default.spec, default.outline, each.spec, each.live)]:
        raise HogwildError(
            f"the optimizer of {listed(rivals)} has trained the same module as that of {default.name!r}, as in a second"
            f" phase. Choose one, as with --name {rivals[-1]}"
        )


def export(
    directory: str | Path, file: Path, names: Sequence[str] = (), which: str | None = None, trained_only: bool = False
) -> list[WholeModel]:
    if file.suffix not in (".pt", ".pth", ".safetensors"):
        raise ValueError(f"{file} must end in .pt or .safetensors")
    saved = read_models(directory, which, names)
    models = [_choose(saved, name) for name in dict.fromkeys(names) or (saved if len(saved) == 1 else [default_name()])]
    if not names and len(saved) > 1:
        _check_default_is_meant(models[0].entry, saved)
        log.warning("exporting only %r of %s; choose with --name", default_name(), sorted(saved))
    if any(model.entry.spec.positional for model in models):
        log.warning("this run's parameters came from no module, so they are named by position")
    for entry in (entry for model in models for entry in model.entries if entry.overflowed):
        if which is None:
            raise CheckpointError(checkpoint.describe_overflow(Catalog(folders(directory)[0]), entry))
        log.warning("%s", entry.describe_overflow())
    extras = _extras(models)
    sources = {name: source for name, source in _merge(models, saved).items() if name not in extras}
    if trained_only:
        whole, sources = sources, {name: source for name, source in sources.items() if _is_trained(source)}
        _warn_of_other_stages(saved, whole.keys() - sources.keys())
    extras |= _ids(sources)
    try:
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=".hogwild-export-") as scratch:
            draft = Path(scratch) / "weights"
            if file.suffix == ".safetensors":
                write_durably(draft, _as_safetensors(sources, extras), mode=0o666)
            else:
                import torch

                from hogwild.worker.replica.outline import with_metadata

                with draft.open("wb") as stream:
                    torch.save(with_metadata(_as_tensors(sources, Path(scratch)) | extras, extras), stream)
            draft.replace(file)
    except OSError as error:
        raise HogwildError(f"cannot write {file}: {error.strerror}") from None
    return models


def reshard(directory: str | Path, targets: Sequence[Path], which: str | None = None) -> None:
    """Writes the checkpoint again as one for each of `targets`, for servers to resume from."""
    models = [WholeModel(parts) for parts in read_models(directory, which).values()]
    if len({target.resolve() for target in targets}) < len(targets):
        raise ValueError("each shard needs a folder of its own")
    for target in targets:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise HogwildError(f"{target} is not an empty folder")
    for model in models:
        if conflict := Policy.parse(model.entry.staleness).conflict(sharded=len(targets) > 1):
            log.warning("%s. The new shards of %r start with 'plain'", conflict, model.entry.name)
    servers = tuple(secrets.token_hex(8) for _ in targets)
    try:
        for shard, target in enumerate(targets):
            make_folder(target)
            saving.save(Catalog(target), servers[shard], [_part(model, servers, shard) for model in models])
    except BaseException:
        for target in targets:
            shutil.rmtree(target / "checkpoints", ignore_errors=True)
        raise


def _part(model: WholeModel, servers: tuple[str, ...], shard: int) -> saving.Part:
    old, sharded = model.entry, len(servers) > 1
    keyed = {index: table.part(shard, len(servers)) for index, table in model.keyed.items()}
    entry = msgspec.structs.replace(
        old.without_workers(),
        spec=msgspec.structs.replace(old.spec, shards=servers if sharded else ()),
        shard=shard,
        reached=(),
        arrays=model.shared_arrays(),
        rewritten=tuple(sorted({index for each in model.entries for index in each.rewritten})),
        staleness=str(Policy()) if Policy.parse(old.staleness).conflict(sharded=sharded) else old.staleness,
        reports=old.reports if shard == 0 else Reports(),
        outline=old.outline if shard == 0 else Outline(),
        keyed={index: figures for index, (figures, _) in keyed.items()},
    )
    rows = entry.rows()
    return saving.Part(
        entry, lambda key: keyed[key[0]][1](key[1]) if key[0] in keyed else model.chunks(key, rows[key[0]])
    )
