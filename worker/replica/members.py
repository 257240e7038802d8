"""The parameters and buffers that a module holds, and noticing when that changes."""

import itertools
import operator
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hogwild.worker.replica.tensors import LocalTensor, describe
from hogwild.worker.torch_internals import COMPILED_WRAPPER, is_persistent, own_buffers, own_children, own_parameters

Slot = tuple[dict[str, Any], str, Tensor]  # a module's dict, a key in it, and what that holds
_END = (object(),)


class Member(NamedTuple):
    tensor: Tensor
    paths: tuple[str, ...]  # several if it is tied
    buffer: bool
    holder: object  # the dict in which its first module keeps it


def plain_name(name: str) -> str:
    """Without torch.compile's wrapper, so that compiled and plain workers agree."""
    return ".".join(part for part in name.split(".") if part not in ("", COMPILED_WRAPPER))


def members(module: nn.Module) -> list[Member]:
    """Its parameters, then its persistent buffers."""
    found: dict[int, Member] = {}
    parts = list(module.named_modules(remove_duplicate=False))
    for buffer, (path, part) in itertools.product((False, True), parts):
        holder = own_buffers(part) if buffer else own_parameters(part)
        for key, tensor in holder.items():
            if tensor is not None and (not buffer or is_persistent(part, key)):
                first = found.get(id(tensor)) or Member(tensor, (), buffer, holder)
                found[id(tensor)] = first._replace(paths=(*first.paths, plain_name(f"{path}.{key}")))
    return list(found.values())


def shareable(found: list[Member], trained: set[int]) -> Iterator[LocalTensor]:
    """Leaves out buffers that the servers cannot hold. `trained` has the `id` of the parameters in a group."""
    for tensor, paths, buffer, _ in found:
        try:
            spec = describe(paths[0], tensor, buffer=buffer, frozen=id(tensor) not in trained, aliases=paths[1:])
        except ValueError:
            if not buffer or nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise
            kind = tensor.dtype if tensor.layout is torch.strided else "sparse"
            warnings.warn(f"buffer {paths[0]!r} is {kind}, so it is not shared", stacklevel=2)
        else:
            yield LocalTensor(tensor, spec, paths)


class Snapshot:
    """The objects that a module and its parts held at one time."""

    def __init__(self, module: nn.Module, buffers: bool = True) -> None:
        parts, kinds = list(module.modules()), (own_parameters, own_buffers) if buffers else (own_parameters,)
        self._holders = [holder_of(part) for part in parts for holder_of in kinds]
        self._views = [holder.values() for holder in self._holders + list(map(own_children, parts))] + [_END]
        self._held: list[Any] = list(itertools.chain.from_iterable(self._views))
        self._positions: dict[int, list[int]] | None = None  # in `_held`, by id

    def slots(self) -> list[Slot]:
        """Where it holds its tensors. A scripted module, which has no dicts, never changes."""
        holders = (holder for holder in self._holders if isinstance(holder, dict))
        return [(holder, key, value) for holder in holders for key, value in holder.items() if value is not None]

    def holds(self) -> bool:
        """It misses only a change of name that moves nothing."""
        return all(map(operator.is_, itertools.chain.from_iterable(self._views), self._held))

    def note(self, old: Tensor, tensor: Tensor) -> bool:
        """Accepts another tensor in an old one's slot. False if either is in another slot too, as tied ones are."""
        if self._positions is None:
            self._positions = {}
            for position, each in enumerate(self._held):
                self._positions.setdefault(id(each), []).append(position)
        if id(tensor) in self._positions or len(self._positions[id(old)]) > 1:
            return False
        (position,) = self._positions[id(tensor)] = self._positions.pop(id(old))
        self._held[position] = tensor
        return True
