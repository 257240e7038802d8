"""Notices which tensors `load_state_dict` writes to. A load sets values, where any other edit is merged."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from hogwild.worker.hooks import HiddenHook
from hogwild.worker.replica.structure import Structure
from hogwild.worker.replica.tensor import LocalTensor, fingerprint
from hogwild.worker.torch_internals import load_hooks, own_buffers, own_parameters


class Loads:
    def __init__(self, structure: Structure, prepare: Callable[[LocalTensor], None]) -> None:
        """`prepare` is given each tensor just before it is loaded."""
        self._structure, self._prepare = structure, prepare
        self._hooks: list[HiddenHook] = []
        self.tensors: dict[LocalTensor, int] = {}  # loaded and not yet shared, each with its fingerprint from before
        self.ever: set[LocalTensor] = set()  # loaded at any time, even with the values that they had
        self.since_last_loop: set[LocalTensor] = set()  # likewise, since a loop over shared data ended. Tables too

    def hook(self, after_load: Callable[..., None] | None) -> None:
        """Replaces any earlier hooks. `after_load` follows a load of the whole module. With None it only unhooks."""
        while self._hooks:
            self._hooks.pop().remove()
        if (module := self._structure.module) is None or after_load is None:
            return
        for part in module.modules():
            if len(own_parameters(part)) or len(own_buffers(part)):
                (before, after), holders = load_hooks(part), (own_parameters(part), own_buffers(part))
                self._hooks += [HiddenHook(before, self._before_load, holders), HiddenHook(after, self._after_load)]
        self._hooks.append(HiddenHook(load_hooks(module)[1], after_load))

    def _before_load(self, holders: tuple[Any, ...], saved: Mapping[str, Any], prefix: str, *_: Any) -> None:
        for key, tensor in (item for holder in holders for item in holder.items()):
            local = self._structure.find(tensor)
            if not (local and prefix + key in saved) or local.unshared:
                continue
            self.since_last_loop.add(local)
            if not (local in self.tensors or local.remote):
                self._prepare(local)
                self.ever.add(local)
                self.tensors[local] = fingerprint(local.data)

    def _after_load(self, module: nn.Module, *_: Any) -> None:
        """Weights that were swapped out for an evaluation, and are now back, do not count as loaded."""
        for tensor in (*own_parameters(module).values(), *own_buffers(module).values()):
            local = self._structure.find(tensor)
            if local and self.tensors.get(local) == fingerprint(local.data):
                del self.tensors[local]
