"""Keeps fresh the rows that a forward pass reads, of a sparse embedding or of a table on the servers."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import debug_unwrap
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hogwild.engine.memory import use_huge_pages
from hogwild.protocol.entries import READ
from hogwild.worker import torch_internals
from hogwild.worker.hooks import CallWrapper, Hook, SaveHook
from hogwild.worker.replica import homes
from hogwild.worker.replica.remote import RemoteTable
from hogwild.worker.replica.replica import Replica
from hogwild.worker.replica.row_baseline import NO_ROWS, merged
from hogwild.worker.replica.tensors import LocalTensor
from hogwild.worker.sparse.placeholder import reads_values
from hogwild.worker.sparse.rows import distinct_ids, ids_and_values

_PLAIN_FORWARDS = (nn.Embedding.forward, nn.EmbeddingBag.forward)


class _LocalTable:
    """Rows read under activation checkpointing are *pinned* until the next step, since they will be read again."""

    def __init__(self, replica: Replica, local: LocalTensor) -> None:
        self._replica, self._local = replica, local
        self.pinned = NO_ROWS
        self.paused = False  # it holds loaded values, or we are calling `state_dict()` ourselves
        self._read: list[np.ndarray] | None = []  # the rows refreshed since the last step; None for all
        self._read_before: list[np.ndarray] | None = None
        self._warned, self._rows = False, local.spec.rows

    def call(self, module: Any, forward: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if torch.jit.is_tracing() or torch_internals.in_backward():
            return forward(*args, **keywords)
        renorms = module.max_norm is not None
        version = torch_internals.version_of(self._local.tensor) if renorms else 0
        plain = type(module).forward in _PLAIN_FORWARDS and "forward" not in vars(module)
        if plain and not torch_internals.has_forward_pre_hooks(module):
            self.refresh(args[0] if args else keywords.get("input"), module)
            result = forward(*args, **keywords)
        else:  # there is no telling which rows its arguments stand for
            with _Lookups(self, self._local, module):
                result = forward(*args, **keywords)
        if renorms and (baseline := self._replica.table(self._local)):
            baseline.own_bumps += torch_internals.version_of(self._local.tensor) - version
        return result

    def refresh(self, input: object, module: Any) -> None:
        if not isinstance(input, Tensor) or input.is_floating_point():  # the module raises its own error
            return
        if torch_internals.in_transform():
            with torch_internals.outside_transforms():
                return self._refresh(debug_unwrap(input), module)  # under vmap, the whole batch
        return self._refresh(input, module)

    def _refresh(self, input: Tensor, module: Any) -> None:
        ids = distinct_ids(input.values() if input.is_nested else input)
        if not (len(ids) and 0 <= ids.item(-1) < self._rows):  # negative ids come last
            return
        replica, trains, renorms = self._replica, torch.is_grad_enabled(), module.max_norm is not None
        with replica.lock:
            replica.check_usable()
            if not self.paused:
                fresh = np.setdiff1d(ids, self.pinned, assume_unique=True) if len(self.pinned) else ids
                replica.refresh_rows(self._local, fresh, pushed_next=trains and not renorms)
            if renorms and (baseline := replica.table(self._local)):
                baseline.renormed = True
                baseline.suspect(ids)
            if pins := module.training and torch_internals.may_be_recomputed() and bool(replica.trained):
                self.pinned = np.union1d(self.pinned, ids)
            if (trains or pins) and self._read is not None:
                self._read = merged([*self._read, ids]) if self._read else [ids]

    def before_saving(self, memo: dict[int, Any]) -> None:
        replica, local = self._replica, self._local
        if self.paused or not replica.usable or not replica.table(local):
            return
        with replica.lock:
            if len(self.pinned):
                replica.refresh_rows(local, np.setdiff1d(np.arange(local.spec.rows), self.pinned))
            else:
                replica.refresh_table(local)
            self.note_whole_refresh()
        if (duplicate := memo.get(id(local.tensor))) is not None:  # deepcopy has been to the weight already
            duplicate.data.copy_(local.data)

    def unpin(self) -> None:
        self.pinned = NO_ROWS

    def note_whole_refresh(self) -> None:
        self._read = None

    def after_step(self) -> None:
        self.unpin()
        read, before = self._read, self._read_before
        self._read, self._read_before = [], read
        if (
            self._warned
            or read is None
            or self._replica.foreign_pushes <= 0
            or (gradient := self._local.tensor.grad) is None
        ):
            return
        if gradient.layout is torch.strided:  # the step has refreshed every row
            self._read = None
        elif not ((baseline := self._replica.table(self._local)) and baseline.pushes_what_was_read):
            ids = ids_and_values(gradient, self._local.stored)[0].numpy(force=True)
            self._warned = not np.isin(ids, np.concatenate([NO_ROWS, *read, *(before or [])])).all()
            if self._warned:
                warnings.warn(
                    f"rows of {self._local.spec.name!r} were read without calling its module, as F.embedding does, so"
                    " they lacked other workers' updates. Call the module, or pull() first, or use sparse=False",
                    stacklevel=2,
                )


class _Lookups(TorchFunctionMode):
    """Sees what a forward pass really does with a table."""

    def __init__(self, table: _LocalTable, local: LocalTensor, module: nn.Module) -> None:
        self._table, self._local, self._module = table, local, module

    def __torch_function__(self, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        keywords, weight = keywords or {}, self._local.tensor
        if function in (functional.embedding, functional.embedding_bag):
            if args[1] is weight:
                self._table.refresh(args[0], self._module)
        elif _is_among(weight, [*args, *keywords.values()]) and reads_values(function):
            self._table.refresh(torch.arange(self._local.spec.rows, device="cpu"), self._module)
        return function(*args, **keywords)


def _is_among(tensor: Tensor, values: list[Any] | tuple[Any, ...]) -> bool:
    return any(each is tensor or (isinstance(each, list | tuple) and _is_among(tensor, each)) for each in values)


class Tables:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._handles: list[Any] = []
        self.all: dict[LocalTensor, _LocalTable | RemoteTable] = {}
        self.renormed: set[LocalTensor] = set()  # by `max_norm`, whether sparse or not

    def find(self, module: nn.Module | None, tensors: list[LocalTensor]) -> None:
        """Hooks the tables among `tensors`, in place of any before."""
        self.remove()
        users: dict[int, list[nn.Module]] = {}
        for part in module.modules() if module is not None else ():
            for parameter in torch_internals.own_parameters(part).values():
                users.setdefault(id(parameter), []).append(part)
        known, self.all = self.all, {}
        for local in tensors:
            parts = users.get(id(local.tensor), [])
            lookups = [part for part in parts if isinstance(part, nn.Embedding | nn.EmbeddingBag)]
            if any(part.max_norm is not None for part in lookups):
                self.renormed.add(local)
            if local.remote:
                self._hook_remote(local, known.get(local))
            elif parts and len(lookups) == len(parts) and all(part.sparse for part in lookups):
                self._hook_local(local, known.get(local), parts)
            elif local in known:  # a weight that is tied to any other kind of layer is read whole
                local.by_rows = False
        if module is not None:
            self._hook_holders(module, {id(local.tensor) for local in tensors if local.remote})

    def _hook_holders(self, module: nn.Module, remote: set[int]) -> None:
        """Inside a call of a module that holds several tables on the servers, their lookups wait for one another."""
        for part in module.modules() if len(remote) > 1 else ():
            if len(remote.intersection(map(id, part.parameters()))) > 1 and not isinstance(
                part, torch.jit.ScriptModule
            ):
                self._handles.append(part.register_forward_pre_hook(Hook(self._enter)))
                self._handles.append(part.register_forward_hook(Hook(self._leave), always_call=True))

    def _enter(self, *_: object) -> None:
        self._replica.batcher.depth += 1

    def _leave(self, *_: object) -> None:
        replica = self._replica
        replica.batcher.depth = max(replica.batcher.depth - 1, 0)
        if not replica.batcher.depth and replica.usable:
            with replica.lock:
                replica.batcher.send()

    def _hook_remote(self, local: LocalTensor, known: object) -> None:
        local.by_rows = True
        self.all[local] = table = known if isinstance(known, RemoteTable) else RemoteTable(self._replica, local)
        if table is not known:
            # Whoever trains the table reads it, in preference to any other optimizer or reader.
            readers = local.placeholder.readers
            homes.settle(self._replica.client, local)
            readers[:] = [reader for reader in readers if reader()]
            readers.insert(len(readers) if local.group == READ else 0, weakref.ref(table))

    def _hook_local(self, local: LocalTensor, known: object, parts: list[nn.Module]) -> None:
        local.by_rows = True
        self.all[local] = table = known if isinstance(known, _LocalTable) else _LocalTable(self._replica, local)
        if table is not known and not local.staged:
            use_huge_pages(local.pointer, local.data.nbytes)
        for part in parts:
            self._handles.append(CallWrapper(part, table.call))
            self._handles.append(part.register_state_dict_pre_hook(SaveHook(table.before_saving)))

    def _local(self) -> Iterator[_LocalTable]:
        return (table for table in self.all.values() if isinstance(table, _LocalTable))

    def pause(self, local: LocalTensor, paused: bool) -> None:
        if isinstance(table := self.all.get(local), _LocalTable):
            table.paused = paused

    def resume(self) -> None:
        for table in self._local():
            table.paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before = {table: table.paused for table in self._local()}
        for table in before:
            table.paused = True
        try:
            yield
        finally:
            for table, paused in before.items():
                table.paused = paused

    def after_pull(self) -> None:
        self._replica.batcher.outdate()
        for table in self.all.values():
            table.unpin()
        for table in self._local():
            table.note_whole_refresh()

    def after_step(self) -> None:
        for table in self.all.values():
            table.after_step()

    def remove(self) -> None:
        for handle in reversed(self._handles):
            handle.remove()
        self._handles = []
