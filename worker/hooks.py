"""Module hooks that keep embedding rows fresh and notice loaded weights."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from hogwild.protocol.entries import READ
from hogwild.worker.replica.replica import Replica
from hogwild.worker.replica.tensors import LocalTensor
from hogwild.worker.sparse.pages import make_huge
from hogwild.worker.sparse.rows import flat_ids


def outside_graphs(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function that torch.compile must not trace. Unlike the decorator, this loads no compiler."""
    return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args)


class Hook:
    """Calls a method without keeping its object alive. In a copy or pickle of the module it does nothing.

    Users' pickled modules name this class, so it must stay importable from here.
    """

    def __init__(self, method: Callable[..., Any] | None = None) -> None:
        self._method = weakref.WeakMethod(method) if method else None  # type: ignore[arg-type]

    def __call__(self, *args: Any) -> Any:
        return outside_graphs(self._call, *args)

    @property
    def alive(self) -> bool:
        return bool(self._method and self._method())

    def _call(self, *args: Any) -> Any:
        method = self._method() if self._method else None
        return method(*args) if method else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


class TableHooks:
    """Fetches the rows of a sparse embedding that a forward pass is about to read."""

    def __init__(self, replica: Replica, local: LocalTensor) -> None:
        self._replica, self._local = replica, local

    def before_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ids = self._replica.sorter.distinct(flat_ids(args[0] if args else kwargs["input"]))
        weight: Any = module.weight
        in_range = len(ids) and 0 <= ids[0] <= ids[-1] < self._local.spec.rows  # else the module raises its own error
        if in_range and weight._version == self._local.version:  # else it holds loaded weights, not yet offered
            self._replica.refresh_rows(self._local, weight, torch.from_numpy(ids))

    def before_state_dict(self, *_: Any) -> None:
        with self._replica.lock:
            self._replica.check_usable()
            if self._local.tensor._version == self._local.version:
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
            for parameter in part._parameters.values():
                users.setdefault(id(parameter), []).append(part)
        for local in tensors:
            parts = users.get(id(local.tensor), [])
            # Tied to any other kind of layer, it is read whole.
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
                make_huge(local.pointer, local.nbytes)
            for part in parts:
                self._handles.append(part.register_forward_pre_hook(Hook(hooks.before_forward), with_kwargs=True))
                self._handles.append(part.register_state_dict_pre_hook(Hook(hooks.before_state_dict)))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._tables = [], {}
