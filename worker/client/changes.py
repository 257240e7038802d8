"""Reads what has changed in a model, from all of its shards, a page at a time."""

import os
import socket
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from hogwild.protocol import shards
from hogwild.protocol.entries import ShardSpec
from hogwild.protocol.errors import AbsentError, MismatchError, ProtocolError
from hogwild.protocol.messages import Described, Page, Read
from hogwild.protocol.payload import PieceReader, as_bytes
from hogwild.worker.client.connection import Connection
from hogwild.worker.client.shard import same_tensors

_PAGE_BYTES = 8 << 20


class OutdatedError(Exception):
    """The model has changed in another way than by its weights, and must be described again."""


class Run(NamedTuple):
    """Consecutive elements."""

    tensor: int
    first: int
    values: np.ndarray


class Rows(NamedTuple):
    tensor: int
    numbers: np.ndarray  # in a keyed table they are slots, and the shards take turns at those
    values: np.ndarray
    ids: np.ndarray
    slots: int  # that a keyed table needs


class ChangeReader:
    """One model, as it is described now."""

    def __init__(self, connections: Sequence[Connection], name: str, checkpoint: str | None, reader: int) -> None:
        label = f"{socket.gethostname()[:32]}:{os.getpid()}"
        self._connections, self._request = (
            connections,
            Read(model=name, reader=reader, label=label, checkpoint=checkpoint),
        )
        self._pages = self._describe()
        if len(groups := {each.group for each in self._pages}) > 1 and not (checkpoint or "").isdecimal():
            self._request.group = min(groups)  # a tag moves only once every shard has its new checkpoint
            self._pages = self._describe()
        self.described = self._checked([each.described for each in self._pages if each.described])
        self._check_shards(self._pages)
        self.histories = [each.history for each in self._pages]
        self._shard_specs = [ShardSpec(self.described.spec, shard) for shard in range(len(connections))]

    def _describe(self) -> list[Page]:
        return [each.call(self._request) for each in self._connections]

    def _checked(self, found: list[Described]) -> Described:
        name, endpoints = self._request.model, [each.endpoint for each in self._connections]
        if problem := shards.address_mismatch(name, endpoints, found):
            raise MismatchError(problem)
        spec = min((each.spec for each in found), key=lambda each: len(each.tensors))  # a worker may be appending
        if not all(same_tensors(each.spec.tensors, spec.tensors) for each in found):
            raise MismatchError(f"the shards hold different models under the name {name!r}")
        return msgspec.structs.replace(found[0], spec=spec)

    def _check_shards(self, pages: Sequence[Page]) -> None:
        name, groups = self._request.model, {each.group for each in pages}
        if problem := shards.rollback_mismatch(name, pages):
            raise MismatchError(f"{problem}. {shards.TO_MATCH}")
        if len(groups) > 1:
            raise MismatchError(f"the shards did not save checkpoint {self._request.checkpoint!r} together. Use a tag")
        may_differ = not any(groups) and shards.version_mismatch(name, pages)
        if may_differ and (problem := shards.version_mismatch(name, pages, self._describe())):
            raise MismatchError(f"{problem}. It stays so unless a worker returns. {shards.TO_MATCH}")

    def read(self, tensors: Sequence[int], since: Sequence[int]) -> Iterator[Run | Rows]:
        """`since` has a time for each shard. Afterwards `times` has the next, and `version` that of these weights."""
        specs, firsts = self.described.spec.tensors, list[Page]()
        room = max([_PAGE_BYTES, *(4 * specs[index].row_length + 64 for index in tensors if specs[index].keyed)])
        for shard, (connection, described) in enumerate(zip(self._connections, self._pages, strict=True)):
            request = msgspec.structs.replace(
                self._request, history=described.history, arrangement=described.arrangement, since=since[shard],
                tensors=tuple(tensors), room=room, reader=0 if shard else self._request.reader,
            )  # fmt: skip
            while True:
                try:
                    page: Page = connection.call(request, into=[as_bytes(payload := np.empty(room, np.uint8))])
                except AbsentError:
                    raise OutdatedError from None
                if page.described or page.history != described.history:
                    raise OutdatedError
                firsts += [] if request.start else [page]
                yield from self._parts(shard, page, payload[: page.size].copy() if page.size < room // 2 else payload)
                if page.rest is None:
                    break
                request.start = page.rest
        self.times, self.version = [each.time for each in firsts], firsts[0].version

    def _parts(self, shard: int, page: Page, payload: np.ndarray) -> Iterator[Run | Rows]:
        take, shard_spec = PieceReader(payload, "changes").take, self._shard_specs[shard]
        for part in page.changed:
            tensor, held, count = shard_spec.tensors[part.tensor], shard_spec.rows[part.tensor], shard_spec.shards
            numbers, ids = (take(8 * rows).view(np.int64) for rows in (part.rows, part.rows * bool(tensor.keyed)))
            values = take((part.elements + part.rows * tensor.row_length) * tensor.stored.itemsize).view(tensor.stored)
            if not part.rows:
                yield Run(part.tensor, held.start * tensor.row_length + part.first, values)
                continue
            if not 0 <= numbers.min() <= numbers.max() < (part.slots if tensor.keyed else len(held)):
                raise ProtocolError(f"the server sent rows that {tensor.name!r} does not have")
            numbers = numbers * count + shard if tensor.keyed else numbers + held.start
            yield Rows(part.tensor, numbers, values.reshape(part.rows, -1), ids, part.slots * count)
