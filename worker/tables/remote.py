"""The tables of one optimizer or reader: answering their calls, and sharing the rows that are loaded into them."""

import contextlib
import functools
import operator
import secrets
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from hogwild.protocol.errors import HogwildError, LimitError, RejectedError
from hogwild.protocol.lookups import PEEK, SEE, SUM, Lookup
from hogwild.protocol.model import ArrayKey, TensorSpec
from hogwild.protocol.outline import Trainer
from hogwild.protocol.rows import REPLACE, RowWrite
from hogwild.protocol.rules import WEIGHTS
from hogwild.worker import torch_internals
from hogwild.worker.client.model import ModelClient
from hogwild.worker.hooks import HiddenHook, Hook
from hogwild.worker.tables.awaited import awaiting, has_come
from hogwild.worker.tables.batching import Batcher
from hogwild.worker.tables.calls import room_for
from hogwild.worker.tables.given import GivenRows, fill
from hogwild.worker.tables.placeholder import Placeholder
from hogwild.worker.tables.rows import without
from hogwild.worker.tables.served import Home, ServedRows
from hogwild.worker.tables.source import SMALL_BYTES


class SharedTable(Protocol):
    """What an optimizer or a reader knows of a tensor. It is a table on the servers if it is `remote`."""

    spec: TensorSpec
    index: int
    group: int
    remote: bool
    trainer: Trainer | None
    first_rows: GivenRows | None

    @property
    def placeholder(self) -> Placeholder: ...


class RemoteTables:
    def __init__(self, client: ModelClient, dense: Sized = ()) -> None:
        """A model with no `dense` tensors is as fresh as the rows that it has just read."""
        self.client, self.batcher, self.dense = client, Batcher(client), dense
        self.all: dict[Any, RemoteTable] = {}
        self.after_write = Hook()  # takes the table, and the ids that the script has deleted from it
        self._hooks: list[HiddenHook] = []
        self._stepped_at = [0] * len(client.shards)  # their versions. Lookups do not count, since they bring few rows
        self._mark = secrets.randbits(24) + 1  # added to a table's count of changes, so that two runs' differ

    def attach(self, module: nn.Module | None, tensors: Iterable[SharedTable], taken_back: Iterable[Any] = ()) -> None:
        """Answers for the tables among `tensors` from now on. Another optimizer has trained those `taken_back`."""
        newer = {local: local.placeholder.source.snapshot() for local in taken_back if local.remote}
        self.detach()
        known, tables = self.all, (local for local in tensors if local.remote and not local.trainer)
        self.all = {local: known.get(local) or RemoteTable(self, local) for local in tables}
        for local, rows in newer.items():
            local.placeholder.source.load(rows)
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
        for table in self.all.values():
            table.pinned = None

    def before_push(self, gradients: Sequence[Lookup]) -> None:
        """Has the servers see the ids whose gradient comes from a call that gave them no rows."""
        trained = {each.tensor for each in gradients}
        for local, table in self.all.items():
            if local.index not in trained:
                continue
            if table.source.home != table.joined_home:
                raise HogwildError(
                    f"a newer optimizer has {local.spec.name!r}, and its calls read that one's rows, so this optimizer"
                    " cannot train it. Make each optimizer after the last step of the one before"
                )
            table.source.changes += self._mark
            if table.unseen:
                ids, table.unseen = np.concatenate(table.unseen), []
                values = room_for((1, local.spec.row_length))  # as one bag, so that one row comes back
                self.batcher.add(Lookup(local.index, SEE, ids, SUM, np.zeros(1, np.int64), values=values), lambda: None)

    def take_unseen(self) -> None:
        """At each `step()`, since the gradients may be cleared before they are pushed."""
        for local, table in self.all.items():
            if local.placeholder.unseen and local.group >= 0:
                table.unseen, local.placeholder.unseen = table.unseen + local.placeholder.unseen, []

    def saved_unseen(self, numbers: Mapping[int, Any]) -> dict[int, Tensor]:
        """For an open accumulation window."""
        tables = ((n, self.all.get(local)) for n, local in numbers.items())
        return {n: torch.from_numpy(np.concatenate(table.unseen)) for n, table in tables if table and table.unseen}

    def load_unseen(self, saved: Mapping[int, Tensor], numbers: Mapping[int, Any]) -> None:
        for n, local in numbers.items():
            if table := self.all.get(local):
                table.unseen = [saved[n].cpu().numpy().copy()] if n in saved else []

    def after_step(self) -> None:
        self._stepped_at = [shard.version for shard in self.client.shards]
        for table in self.all.values():
            table.pinned, table.unseen = None, []
            table.source.forget_copies()

    def before_closing(self) -> None:
        """A module keeps its weights when its optimizer closes. Large tables go on reading the servers' rows."""
        room = SMALL_BYTES
        for local, table in self.all.items():
            if self.client.is_temporary and table.source.last_home == table.joined_home:
                table.source.last_home = None
            others = (each() for each in table.source.readers if each() is not table)
            is_last = not any(other and other.serves(table.joined_home) for other in others)
            if local.trainer or table.source.home != table.joined_home or table.source.own_rows() is not None:
                continue
            if self.client.is_temporary:
                table.source.hold()
            elif is_last:
                room -= table.source.hold(room)

    # Loads.

    def loaded(self) -> list[Any]:
        """The tables that hold rows which this optimizer has yet to share."""
        return [local for local, table in self.all.items() if table.source.own_rows() is not None and not local.trainer]

    def hash_of_loads(self) -> int:
        """Of the last that each table has had. It is the same in every worker that has loaded the same rows."""
        for local in self.loaded():
            self.all[local].last_load = local.placeholder.source.held.digest()
        return functools.reduce(
            operator.xor, (each.last_load * (n + 1) % (1 << 59) for n, each in enumerate(self.all.values())), 0
        )

    def store(self, loaded: Sequence[Any], arrays: dict[ArrayKey, np.ndarray], **options: Any) -> Any:
        """Stores their rows, together with some dense arrays. Rows that are refused as bad are given up."""
        rows, arrays = [], dict(arrays)
        for local in loaded:
            held = local.placeholder.source.held
            if local.spec.keyed:
                rows.append(RowWrite(local.index, REPLACE, held.ids(), {WEIGHTS: held.as_float32()}))
            else:
                arrays[local.index, WEIGHTS] = held.values()
        try:
            done = self.client.store(arrays, {}, rows=rows, **options)
        except (RejectedError, LimitError):
            self.discard(loaded)
            raise
        for local in () if done.dropped else loaded:
            local.placeholder.source.changes += self._mark
            self.discard([local])
        return done

    def share_loads(self, point: int = 0) -> None:
        """One that another worker has made, at this `point` in the script or since this one's last step, is skipped."""
        if (loaded := self.loaded()) and point:
            self.store(loaded, {}, load=point, since=0)
        elif loaded:
            digests = sum(local.placeholder.source.held.digest() * (local.index + 1) for local in loaded)
            self.store(loaded, {}, load=digests % ((1 << 59) - 1) + 1, since=self._stepped_at)

    def differing(self, loaded: Sequence[Any]) -> list[Any]:
        """Those whose rows are not the servers'."""

        def is_same(table: RemoteTable, held: GivenRows) -> bool:
            with contextlib.suppress(LimitError):
                return table.rows() == held.rows() and table.snapshot().digest() == held.digest()
            return False

        return [local for local in loaded if not is_same(self.all[local], local.placeholder.source.held)]

    def discard(self, loaded: Iterable[Any]) -> None:
        for local in loaded:
            local.placeholder.source.move_to(self.all[local].joined_home)
            self.batcher.outdate()


class RemoteTable(ServedRows):
    """Rows read under activation checkpointing are *pinned* until the next step, since they will be read again."""

    def __init__(self, tables: RemoteTables, local: SharedTable) -> None:
        super().__init__(tables.client, local.index)
        self._client, self._batcher, self._dense = tables.client, tables.batcher, tables.dense
        self._tables = weakref.ref(tables)
        self.local, self._columns, self.source = local, local.spec.row_length, local.placeholder.source
        self.pinned: tuple[np.ndarray, np.ndarray] | None = None  # ids in order, and their rows
        self.unseen: list[np.ndarray] = []
        self.last_load = 0
        self.joined_home = self.home  # which stays its name through a rollback
        self.source.name = local.spec.name
        self.source.readers[:] = [weakref.ref(self), *(each for each in self.source.readers if each())]
        self.source.move_to(self.joined_home)

    def serves(self, home: Home | None) -> bool:
        return home == self.joined_home and self._client.usable

    @property
    def trains(self) -> bool:
        return self._client.usable and self.local.group >= 0 and not self.local.trainer

    @contextlib.contextmanager
    def _asking(self) -> Iterator[ModelClient]:
        with super()._asking() as client:
            if client is self._client:
                self._batcher.send()
            yield client

    def write(self, method: int, ids: np.ndarray, values: np.ndarray | None) -> None:
        with self._asking():
            super().write(method, ids, values)
            self._batcher.outdate()

    def note_write(self, deleted: np.ndarray) -> None:
        """Nothing that this worker has yet to push may bring a deleted id back."""
        with self._client.lock:
            self.unseen = without(self.unseen, deleted)
            if tables := self._tables():
                tables.after_write(self.local, deleted)

    def _note_lookup(self) -> None:
        if not self._dense:
            self._client.note_weights()

    @property
    def needs_rows(self) -> bool:  # type: ignore[override]
        """Whether bags must be pooled here, from rows that may be read a second time."""
        return self.pinned is not None or (torch_internals.may_be_recomputed() and bool(self._client.shards[0].worker))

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
        if torch_internals.may_be_recomputed() and torch_internals.will_have_gradients():
            self.pinned = ids, rows[first]

    def prefetch(self, lookup: Lookup) -> None:
        self._address(lookup)
        lookup.values = room_for((lookup.bags, self._columns))
        with self._client.lock:
            self._client.check_usable()
            if self.local.spec.keyed or not self._client.maps_the_model:  # else it will take no message
                self._batcher.prefetch(lookup)
