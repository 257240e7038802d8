"""Finds which shared tensor each of a module's tensors is, for a process that only reads."""

import contextlib
import itertools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import nn

from hogwild.protocol.errors import AbsentError, HogwildError
from hogwild.protocol.model import ModelSpec, locate, mismatch
from hogwild.protocol.outline import LEFT_OUT, Outline, Trainer, is_also_trained
from hogwild.worker import job
from hogwild.worker.replica.members import Member, members, plain_name, shareable
from hogwild.worker.replica.outline import EXTRA_STATE, sort_out, unpack
from hogwild.worker.replica.tensor import LocalTensor
from hogwild.worker.tables.saving import without_rows
from hogwild.worker.warn import listed


class _Unnamed(str):
    """Tells a name that was left out from one that was chosen."""


UNNAMED = _Unnamed("default")


class Shared(NamedTuple):
    spec: ModelSpec
    outline: Outline
    live: Collection[int]


Describe = Callable[[str], Shared]  # by a model's name. It raises AbsentError


class Match:
    def __init__(self, module: nn.Module, name: str, describe: Describe, strict: bool, advice: str) -> None:
        self._module, self.name = module, job.default_name() if name is UNNAMED else name
        spec, outline, _ = describe(self.name)
        if name is UNNAMED:
            _check_default_is_meant(self.name, spec, outline, describe)
        found, problems, self._extras = members(module), [], unpack(outline.extras)
        if strict and outline.extras and outline.extras.left_out:
            problems.append(f"{listed(outline.extras.left_out)} stayed with the workers: {LEFT_OUT}")
        self._own_buffers = _own_buffers(module, found, self._extras)
        self.tensors: dict[str, list[LocalTensor]] = {self.name: []}  # by the model that trains them
        own = list(shareable([each for each in found if id(each.tensor) not in self._own_buffers], set()))
        matched, places = set(indices := _locate(module, own, spec, outline)), outline.every_place(spec).items()
        self.lacked = [place.keys[0] for index, place in places if place.keys and index not in matched]
        for local, index in zip(own, indices, strict=True):
            source, tensors, lack = self.name, spec.tensors, "is not on the server"
            if index is not None and (trainer := outline.place(index, tensors[index]).trainer):
                index, lack = None, "is trained by another optimizer, whose model is not on this server"
                with contextlib.suppress(AbsentError):
                    if trainer != Trainer():
                        source, tensors, index = trainer.model, describe(trainer.model).spec.tensors, trainer.tensor
            if index is None or index >= len(tensors):
                problems += [f"{local.spec.name!r} ({local.spec}) {lack}"] if strict else []
            elif (tensors[index].shape, bool(tensors[index].keyed)) != (local.spec.shape, bool(local.spec.keyed)):
                problems.append(f"{local.spec.name!r} is {local.spec} here but {tensors[index]} on the server")
            else:
                local.share_as(tensors[index], index)
                self.tensors.setdefault(source, []).append(local)
        if problems:
            raise mismatch(self.name, problems, advice)

    def load_extras(self) -> None:
        """The entries of a `state_dict()` that are not shared tensors."""
        extras = self._extras
        for member, key in self._own_buffers.values():
            holder: Any = member.holder
            for slot in [slot for slot, tensor in holder.items() if tensor is member.tensor]:
                holder[slot] = extras[key].to(member.tensor.device)
        if any(key.endswith(EXTRA_STATE) for key in extras):
            with without_rows():
                saved = self._module.state_dict()  # for its metadata, without which tables would be missing
            wanted = [key for key in saved if key.endswith(EXTRA_STATE) and plain_name(key) in extras]
            saved.clear()
            saved.update({key: extras[plain_name(key)] for key in wanted})
            self._module.load_state_dict(saved, strict=False)


def _check_default_is_meant(default: str, spec: ModelSpec, outline: Outline, describe: Describe) -> None:
    """Looks only at a script's other unnamed optimizers, since whoever chose a name knows to pass it."""
    for name in itertools.islice(job.default_names(), 1, None):
        try:
            other = describe(name)
        except AbsentError:
            return
        if is_also_trained(spec, outline, other.spec, other.live):
            raise HogwildError(
                f"the optimizer of {name!r} has trained the same module as that of {default!r}, as in a second"
                f" phase. Choose one, as with name={name!r}"
            )


def _locate(model: nn.Module, tensors: list[LocalTensor], spec: ModelSpec, outline: Outline) -> list[int | None]:
    """Finds each one's index by its path in the trained module, or else by its key in that one's `state_dict()`."""
    if spec.positional:
        return locate(spec, [local.spec for local in tensors], False)
    places = outline.every_place(spec)
    by_path = {path: index for index, place in places.items() for path in place.paths}
    if all(local.spec.name in by_path for local in tensors):
        return [by_path[local.spec.name] for local in tensors]
    by_key = {key: index for index, place in places.items() for key in place.keys}
    keys, _ = sort_out(model, tensors)
    return [
        by_path.get(local.spec.name, next((by_key[key] for key in keys.get(local, ()) if key in by_key), None))
        for local in tensors
    ]


def _own_buffers(model: nn.Module, found: list[Member], extras: dict[str, Any]) -> dict[int, tuple[Member, str]]:
    """The buffers that were a worker's own, by `id`, each with its key among the extras."""
    if not extras:
        return {}
    with without_rows():
        keys = {id(value): plain_name(key) for key, value in model.state_dict(keep_vars=True).items()}
    buffers = ((each, keys.get(id(each.tensor), "")) for each in found if each.buffer)
    return {id(each.tensor): (each, key) for each, key in buffers if key in extras}
