"""A table's rows in one model on the servers."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hogwild.protocol.entries import as_array
from hogwild.protocol.epochs import lineage_of
from hogwild.protocol.lookups import PEEK, Lookup
from hogwild.protocol.model import TensorSpec
from hogwild.protocol.rows import RowWrite
from hogwild.protocol.rules import WEIGHTS
from hogwild.worker.client import rows
from hogwild.worker.client.model import ModelClient
from hogwild.worker.tables.given import GivenRows, check_room, fill
from hogwild.worker.transports.choice import candidates


class Home(NamedTuple):
    """Names a table on the servers."""

    endpoints: tuple[str, ...]
    name: str
    lineage: int
    tensor: int


class ServedRows:
    needs_rows = False

    def __init__(self, client: ModelClient, index: int) -> None:
        self.client, self._index = client, index

    @property
    def home(self) -> Home:
        return Home(tuple(self.client.endpoints), self.client.name, lineage_of(self.client.epoch), self._index)

    @property
    def spec(self) -> TensorSpec:
        return self.client.spec.tensors[self._index]

    @contextlib.contextmanager
    def _asking(self) -> Iterator[ModelClient]:
        with self.client.lock, self.client.unless_busy() as client:
            self.client.check_usable()
            if client is not self.client:  # a signal handler is saving the model
                client.refresh()
            yield client

    @property
    def steps(self) -> int:
        with self._asking() as client:
            return client.fetch({})[self._index]

    @property
    def has_been_trained(self) -> bool:
        return self.steps > 0

    @property
    def is_as_drawn(self) -> bool:
        with self._asking() as client:
            return self.spec.is_server_initialized and not (self.steps or client.describe()[0].writes)

    def look_up(self, lookup: Lookup, result: Tensor, in_place: bool) -> Tensor:
        lookup.tensor, lookup.kind = self._index, PEEK
        with self._asking() as client:
            client.transfer(as_array(()), lookups=[lookup])
        if not in_place:
            fill(result, lookup.values)
        return result

    def prefetch(self, lookup: Lookup) -> None:
        pass

    def top_k(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        with self._asking() as client:
            return client.top_k(self._index, queries, k)

    def rows(self) -> int:
        with self._asking() as client:
            return rows.count(client, self._index) if self.spec.keyed else self.spec.rows

    def nbytes(self, arrays: int = 1) -> int:
        return self.rows() * (4 * arrays * self.spec.row_length + 8 * bool(self.spec.keyed))

    def ids(self) -> np.ndarray:
        with self._asking() as client:
            return rows.ids(client, self._index)

    def contains(self, ids: np.ndarray) -> np.ndarray:
        with self._asking() as client:
            return rows.read(client, self._index, ids, {})

    @torch.inference_mode(False)
    def read(self, names: Sequence[str]) -> tuple[Tensor | None, list[Tensor]]:
        """Returns a keyed table's ids, and all the rows of each array. Raises `LimitError` if they are too many."""
        spec, rule = self.spec, self.client.spec.rule_record
        with self._asking() as client:
            lengths = [rule.row_length(name, spec.row_length) for name in names]
            check_room(spec.name, self.rows() * (4 * sum(lengths) + 16 * bool(spec.keyed)))
            ids = rows.ids(client, self._index) if spec.keyed else None
            count = spec.rows if ids is None else len(ids)
            arrays = {name: np.empty((count, n), np.float32) for name, n in zip(names, lengths, strict=True)}
            if ids is None:
                client.fetch({(self._index, name): array.reshape(-1) for name, array in arrays.items()})
            elif not (known := rows.read(client, self._index, ids, arrays)).all():  # some have just been removed
                ids, arrays = ids[known], {name: array[known] for name, array in arrays.items()}
        return None if ids is None else torch.from_numpy(ids), list(map(torch.from_numpy, arrays.values()))

    def snapshot(self) -> GivenRows:
        ids, (weight,) = self.read([WEIGHTS])
        return GivenRows(weight, ids)

    def write(self, method: int, ids: np.ndarray, values: np.ndarray | None) -> None:
        writes = [RowWrite(self._index, method, ids, {} if values is None else {WEIGHTS: values})]
        with self.client.lock:
            self.client.check_usable()
            if self.client.shards[0].worker:
                self.client.store({}, {}, rows=writes)
                return
        # Only a worker's requests are numbered, and so applied once.
        client = ModelClient(self.client.endpoints, self.client.name, self.client.timeout, lambda: candidates("wire"))
        with contextlib.closing(client):
            client.refresh()
            client.join(None, ())
            client.store({}, {}, rows=writes)
