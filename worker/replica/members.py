"""The parameters and buffers that a module holds, and the modules that hold some parameters."""

import gc
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from hogwild.worker.replica.tensor import LocalTensor, describe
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
    """Leaves out buffers that the servers cannot hold, which go among the extras.

    `trained` has the `id` of the parameters in a group.
    """
    for tensor, paths, buffer, _ in found:
        try:
            spec = describe(paths[0], tensor, buffer=buffer, frozen=id(tensor) not in trained, aliases=paths[1:])
        except ValueError:
            if not buffer or nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise
        else:
            yield LocalTensor(tensor, spec, paths)


def modules_holding(parameters: Sequence[Tensor]) -> list[nn.Module]:
    """The modules that some bare parameters may have been taken from, the likeliest first.

    That is the outermost one that has nothing else to train. Parameters of unrelated modules get a list of those.
    """
    position = {id(parameter): number for number, parameter in enumerate(parameters)}
    held: dict[nn.Module, frozenset[int]] = {}
    # A parameter does not know its module, nor a module its parent.
    for module in (each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)):
        if ours := frozenset(position[id(each)] for each in module.parameters() if id(each) in position):
            held[module] = ours

    def rank(module: nn.Module) -> tuple[int, int, int]:
        others = sum(each.requires_grad and id(each) not in position for each in module.parameters())
        return -len(held[module]), others, len(list(module.modules())) * (1 if others else -1)

    ranked, covered, roots = sorted(held, key=rank), set[int](), []
    for module in ranked:
        if covered.isdisjoint(held[module]):
            roots.append(module)
            covered |= held[module]
    if len(roots) > 1:
        return [nn.ModuleList(sorted(roots, key=lambda root: min(held[root])))]
    return [module for module in ranked if held[module] == covered]


def modules_around(module: nn.Module, parameters: Sequence[Tensor]) -> list[nn.Module]:
    """For `module.parameters()`: that module, or first one around it whose other parameters are all frozen.

    A head is trained on the backbone below it, so the workers must have the same one.
    """
    holders = (each.values() for each in gc.get_referrers(module) if isinstance(each, dict))
    if not any(all(each is None or isinstance(each, nn.Module) for each in values) for values in holders):
        return [module]  # it is no module's child, which saves the slower search
    outer, own = modules_holding(parameters)[0], set(map(id, module.parameters()))
    others = [each for each in outer.parameters() if id(each) not in own]
    is_around = others and any(each is module for each in outer.modules())
    return [outer, module] if is_around and not any(each.requires_grad for each in others) else [module]


class Snapshot:
    """The objects that a module and its parts held at one time."""

    def __init__(self, module: nn.Module | None) -> None:
        parts = [] if module is None else list(module.modules())
        self._buffers = list(map(own_buffers, parts))
        holders = [*map(own_parameters, parts), *self._buffers, *map(own_children, parts)]
        self._views = [holder.values() for holder in holders] + [_END]
        self._held: list[Any] = list(itertools.chain.from_iterable(self._views))
        self._positions: dict[int, list[int]] | None = None  # in `_held`, by id

    def buffer_slots(self) -> list[Slot]:
        """A scripted module, which has no dicts, never changes."""
        holders = (holder for holder in self._buffers if isinstance(holder, dict))
        return [(holder, key, value) for holder in holders for key, value in holder.items() if value is not None]

    def holds(self) -> bool:
        """Whether the module still has the same objects. It misses a rename that keeps them in the same order."""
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
