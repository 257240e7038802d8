"""Notices which tensors `load_state_dict` writes to."""

import gc
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from hogwild.worker.hooks import Hook
from hogwild.worker.replica.baselines import fingerprint
from hogwild.worker.replica.replica import Replica
from hogwild.worker.replica.tables import Tables
from hogwild.worker.replica.tensors import LocalTensor
from hogwild.worker.torch_internals import hook_loads, own_buffers, own_parameters


def owners(tensors: list[LocalTensor]) -> list[nn.Module]:
    """The modules that hold some bare parameters. A parameter does not know its own, and a load looks like an edit."""
    wanted = {id(local.tensor) for local in tensors}
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_parameters" in vars(each))
    return [module for module in modules if not wanted.isdisjoint(map(id, own_parameters(module).values()))]


class Loads:
    def __init__(self, replica: Replica, tables: Tables) -> None:
        self._replica, self._tables = replica, tables
        self._handles: list[Any] = []
        self._by_id: dict[int, LocalTensor] | None = None
        self._loading: dict[int, LocalTensor] = {}
        self.assigned = False  # a load has put other objects in the module
        self.held: dict[LocalTensor, int] = {}  # loaded since the last step, each with its fingerprint from before

    def hook(self, module: nn.Module | None, after_whole_load: Callable[..., None]) -> None:
        """In place of any hooks before."""
        self.remove()
        parts = owners(self._replica.tensors) if module is None else module.modules()
        for part in parts:
            if len(own_parameters(part)) or len(own_buffers(part)):
                self._handles += hook_loads(part, Hook(self._before_load), Hook(self._after_load))
        if module is not None:
            self._handles += hook_loads(module, None, Hook(after_whole_load))

    def _before_load(
        self, module: nn.Module, saved: Mapping[str, Any], prefix: str, metadata: Mapping[str, Any], *_: Any
    ) -> None:
        replica = self._replica
        if not replica.usable:
            return
        with replica.lock:
            self.assigned |= bool(metadata.get("assign_to_params_buffers"))
            if self._by_id is None:
                self._by_id = {id(local.tensor): local for local in replica.own()}
            for key, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
                local = self._by_id.get(id(tensor))
                if local and prefix + key in saved and not local.private:
                    self._loading[id(tensor)] = local
                    if local not in self.held:
                        self.held[local] = fingerprint(tensor)
                        replica.watch.look_closer(local)
                        self._tables.pause(local, True)

    def _after_load(self, module: nn.Module, *_: Any) -> None:
        """Weights that were swapped out for an evaluation, and are now back, do not count as loaded."""
        with self._replica.lock:
            for tensor in own_parameters(module).values():
                local = self._loading.pop(id(tensor), None)
                if (
                    local
                    and local in self.held
                    and (fingerprint(tensor) == self.held[local] or self._replica.watch.is_as_it_was(local))
                ):
                    del self.held[local]
                    self._tables.pause(local, False)

    def release(self) -> None:
        self.held, self._loading, self._by_id, self.assigned = {}, {}, None, False
        self._tables.resume()

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._by_id = [], None
