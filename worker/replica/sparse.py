"""Tables that a worker holds and trains with sparse gradients, such as `nn.Embedding(sparse=True)`.

A step returns only the rows that it pushed. The others are refreshed just before torch reads them: a lookup's rows for
a lookup, and all of them for any other use.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_exporting
from torch.func import debug_unwrap
from torch.nn import functional

from hogwild.protocol.entries import READ, as_array
from hogwild.worker import torch_internals
from hogwild.worker.client.model import ModelClient
from hogwild.worker.replica.base_copies import Bases
from hogwild.worker.replica.tensor import LocalTensor
from hogwild.worker.tables.placeholder import reads_values
from hogwild.worker.tables.rows import distinct_ids

_ELEMENTS_A_READ = 1 << 22
_NO_ROWS = np.empty(0, np.int64)
_LOOKUPS = functional.embedding, functional.embedding_bag
_reads_values = functools.cache(reads_values)

# By the `id` of a tensor, since an attribute of it would be pickled.
_watchers: dict[int, "weakref.WeakSet[SparseTables]"] = {}


def _as_plain(name: str) -> Callable[..., Any]:
    def method(self: "_Watched", *args: Any) -> Any:
        _before(self, None, False)
        watched, self.__class__ = type(self), self.plain_class  # type: ignore[assignment]
        try:
            return getattr(self, name)(*args)
        finally:
            self.__class__ = watched

    return method


class _Watched(Tensor):
    """Mixed into the class of a table's weight while it is trained. Copies and pickles have the plain class."""

    plain_class: type
    __reduce_ex__, __deepcopy__, __repr__ = map(_as_plain, ("__reduce_ex__", "__deepcopy__", "__repr__"))  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        if is_compiling() and not is_exporting():
            return torch_internals.call_uncompiled(_call, function, args, keywords or {})
        if is_exporting():
            with torch_internals.without_subclasses():
                return function(*args, **keywords or {})
        return _call(function, args, keywords or {})


def _call(function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    with torch_internals.without_subclasses():
        if function in _LOOKUPS and isinstance(args[1], _Watched):
            _before(args[1], args[0], keywords.get("max_norm") is not None)
        elif _reads_values(function):
            for each in torch_internals.leaves((args, keywords)):
                if isinstance(each, _Watched):
                    _before(each, None, True)
        return function(*args, **keywords)


def _before(weight: Tensor, ids: Tensor | None, may_edit: bool) -> None:
    with torch_internals.without_subclasses():
        for tables in list(_watchers.get(id(weight), ())):
            if torch_internals.is_tracing():  # what it records may look up any row
                with torch_internals.outside_tracing():
                    tables.before_use(weight, None, may_edit)
            elif not torch_internals.in_transform():
                tables.before_use(weight, ids, may_edit)
            else:
                with torch_internals.outside_transforms():  # under vmap, the whole batch
                    tables.before_use(weight, None if ids is None else debug_unwrap(ids), may_edit)


def _before_scripting(reference: Callable[[], Any]) -> nn.Module:
    """TorchScript reads tensors without `__torch_function__`."""
    module: nn.Module = reference()
    for weight in torch_internals.own_parameters(module).values():
        _before(weight, None, False)
    return module


@functools.cache
def _watched_class(plain: type) -> type:
    return type(plain.__name__, (_Watched, plain), {"plain_class": plain})


def sparse_weights(module: nn.Module | None) -> set[int]:
    """The `id` of each parameter that only sparse embeddings hold."""
    sparse, dense = set[int](), set[int]()
    for part in module.modules() if module is not None else ():
        is_sparse = isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse
        (sparse if is_sparse else dense).update(map(id, torch_internals.own_parameters(part).values()))
    return sparse - dense


class SparseTables:
    def __init__(self, client: ModelClient, bases: Bases, loaded: Collection[LocalTensor], dense: Sized) -> None:
        """A model with no `dense` tensors is as fresh as the rows that it has just read."""
        self._client, self._bases, self._loaded, self._dense = client, bases, loaded, dense
        self.all: dict[int, tuple[Tensor, LocalTensor]] = {}  # by the weight's `id`
        self._paused = False
        self._pinned: dict[LocalTensor, np.ndarray] = {}  # rows that activation checkpointing will read again
        self._fresh: set[LocalTensor] = set()  # refreshed whole since the last step
        self._seen: set[LocalTensor] = set()  # in use since the last step
        self._refreshed_at: dict[LocalTensor, tuple[int, int]] = {}  # others' pushes, and the revision
        self._pushes = 0

    def watch(self, tensors: Iterable[LocalTensor], module: nn.Module | None) -> None:
        """Watches these tables, in place of any before."""
        had_any = bool(self.all)
        for key, (weight, local) in self.all.items():
            local.by_rows = False
            _watchers[key].discard(self)
            if not _watchers[key]:
                del _watchers[key]
                weight.__class__ = getattr(weight, "plain_class", type(weight))
        self.all = {id(local.tensor): (local.tensor, local) for local in tensors}
        for key, (weight, local) in self.all.items():
            local.by_rows = True
            _watchers.setdefault(key, weakref.WeakSet()).add(self)
            if not isinstance(weight, _Watched):
                weight.__class__ = _watched_class(type(weight))
        for part in module.modules() if module is not None and (had_any or self.all) else ():
            is_watched = not _watchers.keys().isdisjoint(map(id, torch_internals.own_parameters(part).values()))
            prepare = functools.partial(_before_scripting, weakref.ref(part))
            torch_internals.before_scripting(part, prepare if is_watched else None)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Refreshes nothing meanwhile, for when hogwild itself reads the module."""
        was_paused, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was_paused

    def before_use(self, weight: Tensor, ids: Tensor | None, may_edit: bool) -> None:
        """Refreshes these rows, or with no `ids` the whole table."""
        client, (_, local) = self._client, self.all[id(weight)]
        if self._paused or not client.usable:
            return
        with client.lock:
            if client.busy:  # a signal handler is reading it
                return
            if weight.data_ptr() != local.pointer:
                self._bases.rebind()
            self._seen.add(local)
            if ids is None:
                self.refresh(local)
                if may_edit:
                    self._bases.suspect(local)
            elif isinstance(ids, Tensor) and not ids.is_floating_point():  # or torch raises its own error
                self._before_lookup(local, distinct_ids(ids.values() if ids.is_nested else ids), may_edit)

    def _before_lookup(self, local: LocalTensor, ids: np.ndarray, may_edit: bool) -> None:
        if not (len(ids) and 0 <= ids.item(-1) < local.spec.rows):  # negative ids come last
            return
        self._refresh_rows(local, ids)
        if may_edit:
            self._bases.suspect(local, ids)
        if torch_internals.may_be_recomputed():
            self._pinned[local] = np.union1d(self._pinned.get(local, _NO_ROWS), ids)

    def refresh(self, local: LocalTensor, again: bool = False) -> None:
        """Refreshes the whole table, once between two steps unless `again`."""
        if local in self._fresh and not again:
            return
        self._client.fetch({})
        changes = self._client.version - self._pushes, self._client.shards[0].revision
        if changes != self._refreshed_at.get(local):
            rows, step = local.spec.rows, _ELEMENTS_A_READ // max(local.spec.row_length, 1) + 1
            parts = [self._refresh_rows(local, np.arange(at, min(at + step, rows))) for at in range(0, rows, step)]
            if all(parts):
                self._refreshed_at[local] = changes
        self._fresh.add(local)

    def _refresh_rows(self, local: LocalTensor, ids: np.ndarray) -> bool:
        """Returns whether it refreshed them all. Those that hold edits stay, and so do loaded and pinned ones."""
        if local in self._loaded or torch_internals.in_backward():
            return False
        wanted = len(ids)
        if local in self._pinned:
            ids = np.setdiff1d(ids, self._pinned[local], assume_unique=True)
        if len(edited := self._bases.edited_rows(local, ids)):
            self._bases.suspect(local, edited)
            ids = np.setdiff1d(ids, edited, assume_unique=True)
        index = torch.from_numpy(ids)
        into = (
            torch.empty((len(ids), *local.spec.shape[1:]), dtype=local.stored, device="cpu") if local.staged else None
        )
        try:
            self._client.transfer(as_array([local.rows_entry(READ, index, 0, into)]))
            if into is not None:
                local.copy_rows_from_host(index, into)
        except BaseException:
            self._bases.accept({local: ids})  # even half of a reply is not the script's edit
            raise
        if not self._dense:
            self._client.note_weights()
        return len(ids) == wanted

    def after_step(self, pushes: int, pushed: Iterable[LocalTensor] = ()) -> None:
        """Lets every row be refreshed again, also after a pull. `pushes` counts this worker's own."""
        seen, self._seen, self._pinned, self._fresh, self._pushes = self._seen, set(), {}, set(), pushes
        for local in pushed:
            if local not in seen:  # its gradient came from a use that cannot be watched, as in a scripted module
                self.refresh(local)
