"""Answers the calls of a table that lives on the servers."""

import warnings

import numpy as np
from torch import Tensor

from hogwild.protocol.entries import READ
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.lookups import PEEK, Lookup
from hogwild.worker import torch_internals
from hogwild.worker.replica.homes import TO_KEEP_ROWS
from hogwild.worker.replica.replica import Replica
from hogwild.worker.replica.tensors import LocalTensor
from hogwild.worker.sparse.awaited import awaiting, has_come
from hogwild.worker.sparse.given import fill


class RemoteTable:
    """Rows read under activation checkpointing are *pinned* until the next step, since they will be read again."""

    def __init__(self, replica: Replica, local: LocalTensor) -> None:
        self._replica, self.local, self._columns = replica, local, local.spec.row_length
        self._pinned: tuple[np.ndarray, np.ndarray] | None = None  # ids in order, and their rows
        self._has_warned = False
        self.is_behind = False  # a newer optimizer has trained the table, in another model

    @property
    def is_open(self) -> bool:
        """Not if another optimizer trains it, since our servers' copy is then old."""
        return self._replica.usable and not (self.local.trainer or self.is_behind)

    @property
    def trains(self) -> bool:
        return self.is_open and self.local.group != READ

    def check_usable(self) -> None:
        if self._replica.closed and self._replica.client.shards[0].temporary:
            raise HogwildError(
                f"the optimizer of {self.local.spec.name!r} is closed, and that table's rows have gone with its model"
                f" on the private server. {TO_KEEP_ROWS}"
            )
        if self._replica.closed:
            raise HogwildError(
                f"the optimizer of {self.local.spec.name!r} is closed, and that table's rows are on the servers. To go"
                " on reading them, call hogwild.pull(model), with that optimizer's address and name"
            )
        self._replica.check_usable()
        if self.is_behind:
            raise HogwildError(
                f"a newer optimizer has trained {self.local.spec.name!r}, and is closed. The one that is open has only"
                " older rows. To go on from the latest, make another optimizer"
            )

    @property
    def needs_rows(self) -> bool:
        return self._pinned is not None or (torch_internals.may_be_recomputed() and bool(self._replica.trained))

    def unpin(self) -> None:
        self._pinned = None

    def after_step(self) -> None:
        self.unpin()
        readers = self.local.placeholder.readers
        if (self.is_behind or readers[0]() is not self) and self.local.group != READ and not self._has_warned:
            first = next((reader for reference in readers if (reader := reference()) and reader.is_open), self)
            if self.is_behind or first.model != self.model:
                self._has_warned = True
                warnings.warn(
                    f"a newer optimizer has {self.local.spec.name!r}, and its calls read that one's rows, so this"
                    " optimizer's steps do not change them. Make each optimizer after the last step of the one before",
                    stacklevel=2,
                )

    @property
    def model(self) -> tuple[str, str]:
        return self._replica.client.server, self._replica.client.name

    def _address(self, lookup: Lookup) -> None:
        lookup.tensor = self.local.index
        if not self._replica.client.shards[0].worker:  # it only reads the model
            lookup.kind = PEEK

    def look_up(self, lookup: Lookup, result: Tensor, in_place: bool) -> Tensor:
        replica = self._replica
        self._address(lookup)
        with replica.lock:
            replica.check_usable()
            pins = not lookup.pooling and self.needs_rows
            if not replica.batcher.answer_at_once(lookup):
                if replica.batcher.depth and not pins:
                    return self._await(lookup, result, in_place)
                replica.batcher.add(lookup, lambda: None)
                replica.batcher.send()
            replica.note_lookup()
            if pins:
                self._pin(lookup)
        if not in_place:
            fill(result, lookup.values)
        return result

    def _await(self, lookup: Lookup, result: Tensor, in_place: bool) -> Tensor:
        replica, answered = self._replica, False

        def arrive() -> None:
            nonlocal answered
            if not in_place:
                fill(result, lookup.values)
            answered = True
            has_come(awaited, result)
            replica.note_lookup()

        def send() -> None:
            with replica.lock:
                replica.check_usable()
                replica.batcher.send()
            if not answered:
                raise HogwildError(f"this result of {self.local.spec.name!r} has no values, since its lookup failed")

        awaited = awaiting(result, send)
        replica.batcher.add(lookup, arrive)
        return awaited

    def _pin(self, lookup: Lookup) -> None:
        ids, rows = lookup.ids, lookup.values
        if self._pinned is not None:
            ids, rows = np.concatenate([self._pinned[0], ids]), np.concatenate([self._pinned[1], rows])
        ids, first = np.unique(ids, return_index=True)
        lookup.values[:] = rows[first[ids.searchsorted(lookup.ids)]]
        if torch_internals.may_be_recomputed():
            self._pinned = ids, rows[first]

    def prefetch(self, lookup: Lookup) -> None:
        self._address(lookup)
        lookup.values = np.empty((lookup.bags, self._columns), np.float32)
        with self._replica.lock:
            self._replica.check_usable()
            if self.local.spec.keyed or not self._replica.client.maps_the_model:  # else it will take no message
                self._replica.batcher.prefetch(lookup)

    def top_k(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        with self._replica.lock:
            self._replica.check_usable()
            self._replica.batcher.send()
            return self._replica.client.top_k(self.local.index, queries, k)

    def rows(self) -> int:
        with self._replica.lock:
            self._replica.check_usable()
            self._replica.batcher.send()
            return self._replica.client.rows(self.local.index)
