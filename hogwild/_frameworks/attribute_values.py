"""Turns the value of a script's attribute into plain data, and back. Unlike unpickling, that runs none of its code."""

import collections
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hogwild._frameworks.script_code import is_scripts

_PLAIN = bool, int, float, str, type(None)
_SEQUENCES: dict[str, type] = {each.__name__: each for each in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, type] = {each.__name__: each for each in (dict, collections.OrderedDict)}
_MOST_ITEMS = 200  # so that a bookmark has room for several


class UnkeptError(Exception):
    pass


def encode(value: object, modules: Mapping[str, nn.Module]) -> Any:
    """A plain value stays as it is. `modules` are those that the model began with, by their paths."""
    return _encode(value, modules, iter(range(_MOST_ITEMS)))


def _encode(value: Any, modules: Mapping[str, nn.Module], room: Iterator[int]) -> Any:
    inner, kind = functools.partial(_encode, modules=modules, room=room), type(value)
    if next(room, None) is None:
        raise UnkeptError
    if kind in _PLAIN:
        return value
    if isinstance(value, np.generic):
        return value.item()
    if kind in _SEQUENCES.values():
        return kind.__name__, list(map(inner, value))
    if kind in _MAPPINGS.values():
        return kind.__name__, [(inner(key), inner(each)) for key, each in value.items()]
    if kind is Tensor and not value.requires_grad and value.numel() <= _MOST_ITEMS:
        return "tensor", (inner(value.tolist()), str(value.dtype).removeprefix("torch."), value.device.type)
    if isinstance(value, nn.Module) and (paths := [path for path, each in modules.items() if each is value]):
        return "module", paths[0]
    if inspect.isfunction(value) or inspect.isbuiltin(value) or isinstance(value, type):
        return "name", _name_of(value)
    if _can_be_made(kind):  # one with parameters fails on those
        return "object", (_name_of(kind), inner(vars(value)))
    raise UnkeptError


def decode(encoded: Any, modules: Mapping[str, nn.Module]) -> Any:
    inner = functools.partial(decode, modules=modules)
    match encoded:
        case kind, items if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(inner, items))
        case kind, items if kind in _MAPPINGS:
            return _MAPPINGS[kind]((inner(key), inner(each)) for key, each in items)
        case "tensor", (values, dtype, device):
            return torch.tensor(inner(values), dtype=getattr(torch, dtype), device=device)
        case "module", path if path in modules:
            return modules[path]
        case "name", name:
            return _named(name)
        case "object", (name, state) if _can_be_made(kind := _named(name)):
            vars(made := object.__new__(kind)).update(inner(state))
            return made
        case tuple():
            raise UnkeptError
    return encoded


def _can_be_made(kind: Any) -> bool:
    """From its attributes alone."""
    is_known = isinstance(kind, type) and (issubclass(kind, nn.Module) or is_scripts(kind))
    return is_known and kind.__new__ is object.__new__ and not hasattr(kind, "__slots__")


def _name_of(defined: Any) -> str:
    is_method = "." in defined.__qualname__ and not inspect.isbuiltin(defined)
    if _named(name := f"{defined.__module__}:{defined.__qualname__ if is_method else defined.__name__}") is not defined:
        raise UnkeptError
    return name


def _named(name: str) -> Any:
    """Only the script's own, and torch's layers and losses, so that a bookmark cannot bring in any other code."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    if not (is_scripts(found) or str(getattr(found, "__module__", "")).startswith(("torch.nn.", "torch._C._nn"))):
        raise UnkeptError
    return found
