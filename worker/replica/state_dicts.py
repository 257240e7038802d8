"""Which entries of a module's `state_dict()` are which shared tensors, and the extras that are none of them."""

import contextlib
import io
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hogwild.protocol import limits
from hogwild.protocol.outline import Extras
from hogwild.worker.replica.members import plain_name
from hogwild.worker.replica.tensors import LocalTensor, differing

EXTRA_STATE = "_extra_state"  # how the key of a module's `get_extra_state()` ends


def _memory_of(value: object) -> tuple[Any, ...] | None:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value) or value.layout is not torch.strided:
        return None
    return value.device, value.data_ptr(), value.dtype, value.shape, value.stride()


def _is_copy(value: Any, local: LocalTensor) -> bool:
    """As a hook that moves weights to the CPU makes."""
    memory = _memory_of(value)
    if memory is None or (value.dtype, value.shape) != (local.data.dtype, local.data.shape) or value.is_meta:
        return False
    return memory == _memory_of(local.data) or not differing(value.to(local.data), local.data).any()


def sort_out(module: nn.Module, tensors: Iterable[LocalTensor]) -> tuple[dict[LocalTensor, list[str]], dict[str, Any]]:
    """Each tensor's keys, and the other entries."""
    keys: dict[LocalTensor, list[str]] = {local: [] for local in tensors if not local.remote}
    try:
        saved = dict(module.state_dict())
    except Exception:  # the user's own code, which the user has not asked to run, and which may not be ready to
        return {local: list(local.paths) for local in keys}, {}
    by_path = {path: local for local in keys for path in local.paths}
    by_memory = {_memory_of(local.data): local for local in keys if local.count}
    extras = {}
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
    kept: dict[str, Any] = {}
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
