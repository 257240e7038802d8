"""Tells the servers how a module's names and `state_dict()` differ from the spec, for readers and exports.

The entries of a `state_dict()` that are not shared tensors are its *extras*.
"""

import collections
import contextlib
import io
import math
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hogwild.protocol import limits
from hogwild.protocol.entries import READ
from hogwild.protocol.errors import AbsentError, MismatchError
from hogwild.protocol.messages import Arrange
from hogwild.protocol.outline import Extras, Outline, Place, Trainer, usual_place
from hogwild.protocol.rules import WEIGHTS
from hogwild.worker.client.model import ModelClient
from hogwild.worker.replica.members import plain_name
from hogwild.worker.replica.sparse import SparseTables
from hogwild.worker.replica.structure import Structure
from hogwild.worker.replica.tensor import LocalTensor, differing, names
from hogwild.worker.tables.saving import without_rows
from hogwild.worker.transports.choice import candidates
from hogwild.worker.warn import warn

_EXTRAS_SECONDS = 10.0
EXTRA_STATE = "_extra_state"  # how the key of a module's `get_extra_state()` ends


class Outliner:
    def __init__(self, client: ModelClient, structure: Structure, sparse: SparseTables) -> None:
        self._client, self._structure, self._sparse = client, structure, sparse
        self._sent: dict[LocalTensor, Place] = {}
        self._epoch = 0  # of the model that has those
        self._steps_at_join: Sequence[int] = ()  # of each tensor, if the model has some that this worker lacks
        self._has_extras = False
        self.due_at = math.inf  # when to send the extras again

    def join(self) -> list[LocalTensor]:
        """A worker that starts from the top of its script must not undo what the run has become since.

        Returns the tensors that have taken their values from another optimizer's model, which trained them last.
        """
        places, tensors = self._client.outline().places, self._structure.tensors
        self.send(initial=True)
        self._steps_at_join = self._client.fetch({}) if self.lacks_tensors else ()
        theirs = {local: places[local.index] for local in tensors if local.index in places and not local.spec.buffer}
        removed = [local for local, place in theirs.items() if local.paths and not (place.paths or local.spec.frozen)]
        frozen = (local for local in tensors if local.spec.frozen)
        if removed and (merged := [local for local in frozen if local.index in self._client.rewritten]):
            raise MismatchError(
                f"this run has since removed {names(removed)} and changed {names(merged)}, as merging an adapter does."
                " With both, this worker would count the adapter twice. Start from an export under a new name=, or use"
                " `hogwild rollback`. To keep a run resumable, merge after close()"
            )
        if moved := [local for local, place in theirs.items() if local.paths and set(place.paths) != set(local.paths)]:
            warn(
                f"this run has since replaced or renamed {names(moved)}, and this worker has the original. Make the"
                " same changes to the module here, every one and in order, and it will take the shared values"
            )
        taken = {local: place.trainer for local, place in theirs.items() if place.trainer and local.group != READ}
        if taken:
            self._client.store({(local.index, WEIGHTS): self._latest(local, by) for local, by in taken.items()}, {})
            self._sent |= {local: theirs[local] for local in taken}
            self.send()
        return list(taken)

    def _latest(self, local: LocalTensor, trainer: Trainer) -> Any:
        if trainer.model and not local.remote:
            other = ModelClient(self._client.endpoints, trainer.model, self._client.timeout, candidates)
            with contextlib.closing(other), contextlib.suppress(AbsentError):
                other.refresh()
                other.fetch({(trainer.tensor, WEIGHTS): (values := local.values())})
                local.assign(values)
                return values
        raise MismatchError(
            f"another optimizer has been training {local.name!r}, so model {self._client.name!r} has only an old copy"
            " of it. Leave it out of this optimizer's groups, or load its values and use a new name="
        )

    @property
    def lacks_tensors(self) -> bool:
        return len(self._client.spec.tensors) > sum(bool(each.paths or each.loose) for each in self._structure.tensors)

    def claim(self, stepped: Collection[LocalTensor]) -> list[str]:
        """Sees to it that a name means the tensor which is being trained. Returns the names that stay with another.

        A worker that has skipped one of the run's replacements trains an earlier tensor than readers get. That is so
        of every worker, if a job resumes and goes straight to its latest head. So the later tensor keeps the name only
        if someone has trained it since this worker joined.
        """
        if not (stepped and self.lacks_tensors):
            return []
        client, ours = self._client, {path: local for local in stepped for path in local.paths}
        held = {local.index for local in self._structure.tensors if local.paths}
        places = client.outline().every_place(client.spec).items()
        rivals = {at: paths for at, place in places if at not in held and (paths := ours.keys() & place.paths)}
        steps = client.fetch({}) if rivals else ()
        in_use = (at for at in rivals if self._steps_at_join[at : at + 1] != steps[at : at + 1])
        if trained := [path for at in in_use for path in rivals[at] if at > ours[path].index]:
            return sorted(trained)
        if rivals:
            client.request(Arrange, outline=Outline(dict.fromkeys(rivals, Place())), initial=False)
            self.send(everything=True)
        return []

    def send_if_needed(self) -> None:
        if self._has_extras or any(local.unshared for local in self._structure.tensors):
            self.send()

    def send(self, initial: bool = False, everything: bool = False) -> None:
        """Sends what has changed here, or `everything`. With `initial`, the servers keep whatever they have already."""
        module, tensors = self._structure.module, self._structure.tensors
        if self._epoch != (epoch := self._client.epoch):  # a checkpoint may be from before those were sent
            self._epoch, sent, self._sent = epoch, self._sent, {}
            if sent:
                self.send(initial=True)
        keys: dict[LocalTensor, list[str]] = {}
        entries: dict[str, object] = {}
        if module is not None:
            with self._sparse.paused():
                keys, entries = sort_out(module, (local for local in tensors if not local.unshared))
        extras = pack(entries, self._client.version) if entries or self._has_extras else None
        # What was left out may hold weights in another form, which must then be exported as they are.
        keep_all = bool(extras and extras.left_out)
        places = {local: _place(local, keys.get(local), keep_all) for local in tensors}
        known = {} if everything else {local: self._sent.get(local) or usual_place(local.spec) for local in tensors}
        changed = {local: now for local, now in places.items() if now != known.get(local)}
        if changed or extras:
            outline = Outline({local.index: place for local, place in changed.items()}, extras)
            self._client.request(Arrange, outline=outline, initial=initial)
        self._sent |= changed
        self._has_extras |= bool(entries)
        self.due_at = time.monotonic() + _EXTRAS_SECONDS if self._has_extras else math.inf


def _place(local: LocalTensor, keys: list[str] | None, keep_all: bool) -> Place:
    paths = () if local.unshared else local.paths or ((local.spec.name,) if local.loose else ())
    if not keys and (keys is None or keep_all or not local.paths):
        keys = list(paths)
    return Place(_fitting(paths), _fitting(keys), local.trainer)


def _fitting(given: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in given if 0 < len(name) <= limits.NAME_LENGTH)


def _memory_of(value: object) -> tuple[Any, ...] | None:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value) or value.layout is not torch.strided:
        return None
    return value.device, value.data_ptr(), value.dtype, value.shape, value.stride()


def _is_copy(value: Any, local: LocalTensor) -> bool:
    """Whether it is the tensor or a copy of it, such as a hook that moves weights to the CPU makes."""
    memory = _memory_of(value)
    if memory is None or (value.dtype, value.shape) != (local.data.dtype, local.data.shape) or value.is_meta:
        return False
    return memory == _memory_of(local.data) or not differing(value.to(local.data), local.data).any()


def with_metadata(entries: dict[str, Any], like: Mapping[str, Any]) -> dict[str, Any]:
    """Gives them the modules' versions from another state dict. Some modules, such as quantized ones, need those."""
    if (metadata := getattr(like, "_metadata", None)) is None:
        return entries
    versions = {plain_name(path): {"version": each["version"]} for path, each in metadata.items() if "version" in each}
    vars(ordered := collections.OrderedDict(entries)).update(_metadata=versions)
    return ordered


def sort_out(module: nn.Module, tensors: Iterable[LocalTensor]) -> tuple[dict[LocalTensor, list[str]], dict[str, Any]]:
    """Each tensor's keys, and the other entries."""
    keys: dict[LocalTensor, list[str]] = {local: [] for local in tensors if not local.remote}
    try:
        with without_rows():
            saved = module.state_dict()
    except Exception:  # the user's own code, which the user has not asked to run, and which may not be ready to
        return {local: list(local.paths) for local in keys}, {}
    by_path = {path: local for local in keys for path in local.paths}
    by_memory = {_memory_of(local.data): local for local in keys if local.count}
    extras = with_metadata({}, saved)
    for key, value in saved.items():
        name = plain_name(str(key))
        local = by_path.get(name)
        if local is None or not _is_copy(value, local):
            local = by_memory.get(_memory_of(value))
        if local is None:
            extras[name] = value
        else:
            keys[local].append(name)
    return keys, extras


def _saved(value: object) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def pack(entries: Mapping[str, Any], version: int) -> Extras:
    """Leaves out what is too large, and what could be read only by running its code."""
    kept = with_metadata({}, entries)
    room = limits.EXTRAS_BYTES
    for key, value in entries.items():
        with contextlib.suppress(Exception):  # pickling runs the user's code too
            if isinstance(value, Tensor):
                if value.numel() * value.element_size() > room:
                    continue
                value = value.detach().to("cpu", copy=True)  # a view would save all of its storage
            if len(content := _saved(value)) <= room:
                unpack(Extras(content))
                kept[key], room = value, room - len(content)
    left_out = tuple(key[: limits.NAME_LENGTH] for key in entries if key not in kept)
    return Extras(_saved(kept) if kept else b"", left_out, version)


def unpack(extras: Extras | None) -> dict[str, Any]:
    if not (extras and extras.content):
        return {}
    entries: dict[str, Any] = torch.load(io.BytesIO(extras.content), "cpu", weights_only=True)
    return entries
