"""Brings a module up to date with a shared model: by what has changed if it can, and otherwise whole."""

import dataclasses
import secrets
import threading
import time

import torch
from torch import Tensor, nn

from hogwild.protocol.errors import CheckpointError, HogwildError
from hogwild.protocol.model import mismatch
from hogwild.worker.client.changes import ChangeReader, OutdatedError
from hogwild.worker.client.connection import Connection
from hogwild.worker.replica.members import Snapshot
from hogwild.worker.serving.gate import Gate
from hogwild.worker.serving.matching import Match, Shared
from hogwild.worker.serving.updates import TableUpdate, Update, checked
from hogwild.worker.tables.given import GivenRows

_ATTEMPTS = 5


@dataclasses.dataclass(frozen=True)
class Held:
    """What the module holds."""

    checkpoint: str | None
    # By model: each shard's history, and the indices of the module's tensors, each with that tensor's `id`.
    sources: dict[str, tuple[list[int], list[tuple[int, int]]]]
    times: dict[str, list[int]]
    tables: dict[int, GivenRows | None]  # by the `id` of their placeholders
    version: int
    as_of: float
    storages: frozenset[int] = frozenset()  # the addresses of the dense tensors' memory

    def is_in_the_weights(self, value: object) -> bool:
        is_dense = isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested
        return is_dense and value.untyped_storage().data_ptr() in self.storages  # type: ignore[attr-defined]


class Follower:
    """One thread at a time refreshes it."""

    def __init__(self, module: nn.Module, endpoints: list[str], name: str, is_strict: bool) -> None:
        self._module, self._endpoints, self._name, self._is_strict = module, endpoints, name, is_strict
        self.gate, self.changing, self.closed = Gate(), threading.Lock(), threading.Event()
        self.held = Held(None, {}, {}, {}, 0, 0.0)
        self.connect()

    def connect(self) -> None:
        self._connections, self._id = [Connection(each, 0) for each in self._endpoints], secrets.randbits(31) + 1
        self._readers: dict[str, ChangeReader] = {}

    def cancel(self) -> None:
        """From any thread."""
        self.closed.set()
        for each in self._connections:
            each.cancelled = True

    def close(self) -> None:
        for each in self._connections:
            each.close()

    def refresh(self, checkpoint: str | None, timeout: float) -> None:
        """If it fails, the module is as it was."""
        for each in self._connections:
            each.timeout = timeout
        for _ in range(_ATTEMPTS):
            began, readers, self._readers = time.monotonic(), self._readers, {}
            try:
                is_known = readers and checkpoint == self.held.checkpoint and self._snapshot.holds()
                readers = readers if is_known else self._describe(checkpoint)
                self._read(readers, checkpoint, began, loads_extras=not is_known)
            except OutdatedError:
                continue
            except CheckpointError:
                if not (checkpoint and checkpoint.isdecimal() and checkpoint == self.held.checkpoint):
                    raise
                self.held = dataclasses.replace(self.held, as_of=began)  # it has been pruned, and cannot change
                return
            self._readers = readers
            return
        raise HogwildError(f"model {self._name!r} was replaced {_ATTEMPTS} times while it was being read. Try again")

    def _describe(self, checkpoint: str | None) -> dict[str, ChangeReader]:
        readers: dict[str, ChangeReader] = {}

        def describe(name: str) -> Shared:
            readers[name] = readers.get(name) or ChangeReader(self._connections, name, checkpoint, self._id)
            return Shared((found := readers[name].described).spec, found.outline, found.live)

        self._match = Match(self._module, self._name, describe, True, "Give Reader the module that is being trained")
        if self._is_strict and (lacked := self._match.lacked):
            advice = "Give Reader the module that is being trained, or pass strict=False to serve only a part of it"
            raise mismatch(self._match.name, [f"the server's {name!r} is not here" for name in lacked], advice)
        return {name: readers[name] for name in self._match.tensors}

    def _read(self, readers: dict[str, ChangeReader], checkpoint: str | None, began: float, loads_extras: bool) -> None:
        held, tensors = self.held, self._match.tensors
        sources = {
            name: (each.histories, [(local.index, id(local.tensor)) for local in tensors[name]])
            for name, each in readers.items()
        }
        is_whole, updates = sources != held.sources, dict[int, Update]()
        for name, reader in readers.items():
            by_index: dict[int, list[Update]] = {}  # the module may have several tensors where the model has tied them
            for local in tensors[name]:
                earlier = None if is_whole else held.tables[id(local.tensor)]
                updates[id(local.tensor)] = update = (TableUpdate if local.remote else Update)(local, earlier)
                by_index.setdefault(local.index, []).append(update)
            specs, live = reader.described.spec.tensors, set(reader.described.live)
            for part in reader.read(list(by_index), [0] * len(self._endpoints) if is_whole else held.times[name]):
                if self.closed.is_set():
                    raise InterruptedError
                shared = specs[part.tensor]
                part = checked(part, shared, part.tensor in live or not shared.frozen, checkpoint is not None)
                for update in by_index[part.tensor]:
                    update.add(part)
        for update in updates.values():
            update.prepare()
        times, tables = {name: each.times for name, each in readers.items()}, {n: u.table for n, u in updates.items()}
        dense = (local.data for some in tensors.values() for local in some if not local.remote)
        storages = frozenset(each.untyped_storage().data_ptr() for each in dense)
        with self.gate.writing(self.closed), self.changing:
            for update in updates.values():
                update.apply()
            if loads_extras:
                self._match.load_extras()
                self._snapshot = Snapshot(self._module)
            self.held = Held(checkpoint, sources, times, tables, readers[self._match.name].version, began, storages)
