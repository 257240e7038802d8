"""Module hooks that keep embedding rows fresh and notice loaded weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from hogwild.engine.memory import use_huge_pages
from hogwild.protocol.entries import READ
from hogwild.worker.hooks import Hook
from hogwild.worker.replica.replica import Replica
from hogwild.worker.replica.tensors import LocalTensor
from hogwild.worker.sparse.rows import distinct_ids
from hogwild.worker.torch_internals import own_parameters, version_of


class TableHooks:
    """Fetches the rows of a sparse embedding that a forward pass is about to read."""

    def __init__(self, replica: Replica, local: LocalTensor) -> None:
        self._replica, self._local = replica, local

    def before_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ids = distinct_ids(args[0] if args else kwargs["input"])
        weight: Any = module.weight
        in_range = len(ids) and 0 <= ids[0] <= ids[-1] < self._local.spec.rows  # else the module raises its own error
        if in_range and version_of(weight) == self._local.version:  # else it holds loaded weights, not yet offered
            self._replica.refresh_rows(self._local, weight, torch.from_numpy(ids))

    def before_state_dict(self, *_: Any) -> None:
        with self._replica.lock:
            self._replica.check_usable()
            if version_of(self._local.tensor) == self._local.version:
                self._replica.follow_moves([self._local])
                self._replica.fetch([self._local])

    def read(self, ids: Tensor) -> Tensor:
        return self._replica.read_rows(self._local, ids)


class ModuleHooks:
    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []
        self._tables: dict[LocalTensor, TableHooks] = {}

    def watch_loads(self, module: nn.Module, method: Callable[[nn.Module, Any], None]) -> None:
        self._handles += [part.register_load_state_dict_post_hook(Hook(method)) for part in module.modules()]

    def watch_tables(self, replica: Replica, module: nn.Module | None, tensors: list[LocalTensor]) -> None:
        users: dict[int, list[nn.Module]] = {}
        for part in module.modules() if module is not None else ():
            for parameter in own_parameters(part).values():
                users.setdefault(id(parameter), []).append(part)
        for local in tensors:
            parts = users.get(id(local.tensor), [])
            # A weight that is tied to any other kind of layer is read whole.
            is_table = parts and all(isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse for part in parts)
            if local in self._tables or not (is_table or local.remote):
                continue
            local.by_rows = True
            hooks = self._tables[local] = TableHooks(replica, local)
            if local.remote:
                # Whoever trains the table reads it, in preference to any other optimizer or reader.
                readers = vars(local.tensor).setdefault("_hogwild_readers", [])
                readers[:] = [reader for reader in readers if reader.alive]
                readers.insert(len(readers) if local.group == READ else 0, Hook(hooks.read))
                continue
            if not local.staged:
                use_huge_pages(local.pointer, local.data.nbytes)
            for part in parts:
                self._handles.append(part.register_forward_pre_hook(Hook(hooks.before_forward), with_kwargs=True))
                self._handles.append(part.register_state_dict_pre_hook(Hook(hooks.before_state_dict)))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._tables = [], {}
