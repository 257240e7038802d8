"""Turns saved models into a `state_dict()`, in memory or in a file."""

import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from hogwild._saved.reading import SavedShard, WholeModel, choose, folders, read_models
from hogwild.protocol.errors import CheckpointError, HogwildError
from hogwild.protocol.model import DType, TensorSpec
from hogwild.protocol.outline import LEFT_OUT, is_also_trained
from hogwild.protocol.payload import Bytes, as_bytes, to_bfloat16
from hogwild.protocol.rules import WEIGHTS
from hogwild.server.storage import checkpoint
from hogwild.server.storage.catalog import Catalog
from hogwild.server.storage.files import StoredArray, safetensors_header, write_durably
from hogwild.server.storage.manifest import SavedModel
from hogwild.worker.job import default_name
from hogwild.worker.warn import listed

if TYPE_CHECKING:
    import torch

log = logging.getLogger("hogwild")


_Sources = dict[str, tuple[WholeModel, int]]


def _merge(models: Sequence[WholeModel], saved: dict[str, list[SavedShard]]) -> _Sources:
    """By the names of a `state_dict()`. Each tensor comes from the model whose optimizer trained it."""
    sources: _Sources = {}
    known, stale = {model.entry.name: model for model in models}, set()
    for model in models:
        own: _Sources = {}
        for index, place in model.entry.outline.every_place(model.entry.spec).items():
            source = model, index
            if place.trainer and (other := place.trainer.model) in saved:
                known[other] = known.get(other) or choose(saved, other)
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


def _warn_of_other_stages(saved: dict[str, list[SavedShard]], left_out: set[str]) -> None:
    for name, ((entry, _), *_) in saved.items():
        if trained := sorted(left_out & {entry.spec.tensors[index].name for index in entry.live}):
            log.warning(
                "--trained-only leaves out %s, which model %r trained. If this model began there, export it whole",
                listed(trained), name,
            )  # fmt: skip


def _check_default_is_meant(default: SavedModel, saved: dict[str, list[SavedShard]]) -> None:
    others = (entry for (entry, _), *_ in saved.values() if entry.name != default.name and entry.version)
    if rivals := [each.name for each in others if is_also_trained(default.spec, default.outline, each.spec, each.live)]:
        raise HogwildError(
            f"the optimizer of {listed(rivals)} has trained the same module as that of {default.name!r}, as in a second"
            f" phase. Choose one, as with --name {rivals[-1]}"
        )


def state_dict(model: WholeModel) -> dict[str, "torch.Tensor"]:
    with tempfile.TemporaryDirectory() as folder:
        tensors = _as_tensors(sources := _merge([model], {}), Path(folder))
        return {name: tensor.clone() for name, tensor in tensors.items()} | _ids(sources) | _extras([model])


def export(
    directory: str | Path, file: Path, names: Sequence[str] = (), which: str | None = None, trained_only: bool = False
) -> list[WholeModel]:
    if file.suffix not in (".pt", ".pth", ".safetensors"):
        raise ValueError(f"{file} must end in .pt or .safetensors")
    saved = read_models(directory, which, names)
    models = [choose(saved, name) for name in dict.fromkeys(names) or (saved if len(saved) == 1 else [default_name()])]
    if not names and len(saved) > 1:
        _check_default_is_meant(models[0].entry, saved)
    if any(model.entry.spec.positional for model in models):
        log.warning("this run's parameters came from no module, so they are named by position")
    for entry in (entry for model in models for entry in model.entries if entry.overflowed):
        if which is None:
            raise CheckpointError(checkpoint.describe_overflow(Catalog(folders(directory)[0]), entry))
        log.warning("%s", entry.describe_overflow())
    extras = _extras(models)
    sources = {name: source for name, source in _merge(models, saved).items() if name not in extras}
    if not names and (
        unused := saved.keys() - {each.entry.name for each in (*models, *(m for m, _ in sources.values()))}
    ):
        log.warning("exporting only %r of %s; choose with --name", default_name(), sorted({default_name(), *unused}))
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
