"""Answers the calls of a table that lives on the servers."""

import weakref
from collections.abc import Iterable, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hogwild.protocol.entries import READ
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.lookups import PEEK, Lookup
from hogwild.worker import torch_internals
from hogwild.worker.client.model import ModelClient
from hogwild.worker.hooks import HiddenHook
from hogwild.worker.tables import moving
from hogwild.worker.tables.awaited import awaiting, has_come
from hogwild.worker.tables.batching import Batcher
from hogwild.worker.tables.calls import room_for
from hogwild.worker.tables.given import fill
from hogwild.worker.tables.moving import TO_KEEP_ROWS, SharedTable


class RemoteTables:
    """Those of one model, for one optimizer or reader."""

    def __init__(self, client: ModelClient, dense: Sized = ()) -> None:
        """A model with no `dense` tensors is as fresh as the rows that it has just read."""
        self.client, self.batcher, self.dense = client, Batcher(client), dense
        self.all: dict[Any, RemoteTable] = {}
        self._hooks: list[HiddenHook] = []

    def attach(self, module: nn.Module | None, tensors: Iterable[SharedTable], taken_back: Iterable[Any] = ()) -> None:
        """Answers for the tables among `tensors` from now on."""
        for local in taken_back:
            if local.remote:
                raise HogwildError(
                    f"this optimizer's copy of {local.spec.name!r} lacks what another optimizer has taught it. To train"
                    " it again, make a new optimizer in place of add_param_group"
                )
        self.detach()
        known, tables = self.all, (local for local in tensors if local.remote and not local.trainer)
        self.all = {local: known.get(local) or RemoteTable(self, local) for local in tables}
        # Inside a call of a module that holds several tables, their lookups wait for one another.
        weights = {id(local.placeholder) for local in self.all}
        for part in module.modules() if module is not None and len(weights) > 1 else ():
            if len(weights.intersection(map(id, part.parameters()))) > 1 and not isinstance(
                part, torch.jit.ScriptModule
            ):
                self._hooks += torch_internals.around_calls(part, HiddenHook, self.batcher.enter, self.batcher.leave)

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def after_pull(self) -> None:
        self.batcher.outdate()
        self.after_step()

    def after_step(self) -> None:
        for table in self.all.values():
            table.pinned = None


class RemoteTable:
    """Rows read under activation checkpointing are *pinned* until the next step, since they will be read again."""

    def __init__(self, tables: RemoteTables, local: SharedTable) -> None:
        self._client, self._batcher, self._dense = tables.client, tables.batcher, tables.dense
        self.local, self._columns = local, local.spec.row_length
        self.pinned: tuple[np.ndarray, np.ndarray] | None = None  # ids in order, and their rows
        self.is_behind = False  # a newer optimizer has trained the table, in another model
        moving.note_home(self._client, local)
        # Whoever trains the table reads it, in preference to any other optimizer or reader.
        readers = local.placeholder.readers
        readers[:] = [reader for reader in readers if reader()]
        readers.insert(len(readers) if local.group == READ else 0, weakref.ref(self))

    @property
    def is_open(self) -> bool:
        """Not if another optimizer trains it, since our servers' copy is then old."""
        return self._client.usable and not (self.local.trainer or self.is_behind)

    @property
    def trains(self) -> bool:
        return self.is_open and self.local.group != READ

    @property
    def has_been_trained(self) -> bool:
        with self._client.lock:
            return bool(self._client.fetch({})[self.local.index])

    def _note_lookup(self) -> None:
        if not self._dense:
            self._client.note_weights()

    def check_usable(self) -> None:
        if self._client.closed and self._client.is_temporary:
            raise HogwildError(
                f"the optimizer of {self.local.spec.name!r} is closed, and that table's rows have gone with its model"
                f" on the private server. {TO_KEEP_ROWS}"
            )
        if self._client.closed:
            raise HogwildError(
                f"the optimizer of {self.local.spec.name!r} is closed, and that table's rows are on the servers. To go"
                " on reading them, call hogwild.pull(model), with that optimizer's address and name"
            )
        self._client.check_usable()
        if self.is_behind:
            raise HogwildError(
                f"a newer optimizer has trained {self.local.spec.name!r}, and is closed. The one that is open has only"
                " older rows. To go on from the latest, make another optimizer"
            )

    @property
    def needs_rows(self) -> bool:
        return self.pinned is not None or (torch_internals.may_be_recomputed() and bool(self._client.shards[0].worker))

    @property
    def model(self) -> tuple[str, str]:
        return self._client.server, self._client.name

    def _address(self, lookup: Lookup) -> None:
        lookup.tensor = self.local.index
        if not self._client.shards[0].worker:  # it only reads the model
            lookup.kind = PEEK

    def look_up(self, lookup: Lookup, result: Tensor, in_place: bool) -> Tensor:
        self._address(lookup)
        with self._client.lock:
            self._client.check_usable()
            pins = not lookup.pooling and self.needs_rows
            if not self._batcher.answer_at_once(lookup):
                if self._batcher.is_gathering and not pins:
                    return self._await(lookup, result, in_place)
                self._batcher.add(lookup, lambda: None)
                self._batcher.send()
            self._note_lookup()
            if pins:
                self._pin(lookup)
        if not in_place:
            fill(result, lookup.values)
        return result

    def _await(self, lookup: Lookup, result: Tensor, in_place: bool) -> Tensor:
        answered = False

        def arrive() -> None:
            nonlocal answered
            if not in_place:
                fill(result, lookup.values)
            answered = True
            has_come(awaited, result)
            self._note_lookup()

        def send() -> None:
            with self._client.lock:
                self._client.check_usable()
                self._batcher.send()
            if not answered:
                raise HogwildError(f"this result of {self.local.spec.name!r} has no values, since its lookup failed")

        awaited = awaiting(result, send)
        self._batcher.add(lookup, arrive)
        return awaited

    def _pin(self, lookup: Lookup) -> None:
        ids, rows = lookup.ids, lookup.values
        if self.pinned is not None:
            ids, rows = np.concatenate([self.pinned[0], ids]), np.concatenate([self.pinned[1], rows])
        ids, first = np.unique(ids, return_index=True)
        lookup.values[:] = rows[first[ids.searchsorted(lookup.ids)]]
        if torch_internals.may_be_recomputed():
            self.pinned = ids, rows[first]

    def prefetch(self, lookup: Lookup) -> None:
        self._address(lookup)
        lookup.values = room_for((lookup.bags, self._columns))
        with self._client.lock:
            self._client.check_usable()
            if self.local.spec.keyed or not self._client.maps_the_model:  # else it will take no message
                self._batcher.prefetch(lookup)

    def top_k(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        with self._client.lock:
            self._client.check_usable()
            self._batcher.send()
            return self._client.top_k(self.local.index, queries, k)

    def rows(self) -> int:
        with self._client.lock:
            self._client.check_usable()
            self._batcher.send()
            return self._client.rows(self.local.index)
