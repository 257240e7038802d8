"""A worker's requests to one server about one model. It rejoins after whatever happens to that server."""

import contextlib
import os
import secrets
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar, cast

import msgspec
import numpy as np

from hogwild.protocol import messages as m
from hogwild.protocol.entries import ACTION, LOOK_AHEAD, NO_TARGET, READ, Clipping, PayloadLayout, Share, wire_table
from hogwild.protocol.epochs import lineage_of
from hogwild.protocol.errors import (
    AbsentError,
    DetachedError,
    ExpiredError,
    HogwildError,
    LimitError,
    MismatchError,
    RejectedError,
    RestoredError,
)
from hogwild.protocol.lookups import Lookup
from hogwild.protocol.model import ArrayKey, ModelSpec, TensorSpec
from hogwild.protocol.payload import as_bytes, padded
from hogwild.protocol.rules import WEIGHTS, Options
from hogwild.protocol.staleness import Policy
from hogwild.worker import job
from hogwild.worker.client.connection import Connection, Pieces
from hogwild.worker.warn import warn

Result = TypeVar("Result")
Values = Callable[[int], np.ndarray]  # this worker's weights, flat, by their index in the shared model


class NoSharedMemoryError(HogwildError):
    """The server's memory is out of reach or full, or this transport cannot use it."""


class Transport(Protocol):
    """How tensors get to one server and back."""

    name: str
    maps_the_model: bool  # if so, it is a `Mapped` too

    def attach(self, shard: "ShardClient", size: int) -> None:
        """Gets ready for pushes of about `size` bytes."""

    def detach(self) -> None:
        """Lets go of the server's memory. The next transfer attaches again."""

    def transfer(
        self, shard: "ShardClient", entries: np.ndarray, groups: tuple[Options, ...] | None, clipping: Clipping | None,
        lookups: Sequence[Lookup],
    ) -> m.Done:  # fmt: skip
        """Pushes, or with no groups pulls. An array that comes again may differ only in its SOURCE column."""


class Mapped(Transport, Protocol):
    def look_up(self, shard: "ShardClient", lookup: Lookup) -> m.Done | None:
        """None if only the server can answer it."""

    def look_up_again(self, lookup: Lookup) -> bool | None:
        """Without the checks, if they have just been made. None if they are due."""


def same_tensors(some: Sequence[TensorSpec], others: Sequence[TensorSpec]) -> bool:
    """Whether the shorter list begins the longer."""
    return all(a.is_like(b) for a, b in zip(some, others, strict=False))


class ShardClient:
    def __init__(self, endpoint: str, name: str, index: int, timeout: float, transports: list[Transport]) -> None:
        self.connection = Connection(endpoint, timeout)
        self.name, self.index = name, index
        self.transport, *self._fallbacks = transports
        self.worker = self.epoch = self.seq = self.number = 0
        self.version = self.based_on = 0  # as of the last reply, and of the last that held weights
        self.revision, self.stopped = -1, False
        self.known_revision: int | None = None  # the one that the worker has caught up with
        self.values: Values | None = None
        self.own_copy: Callable[[], dict[int, np.ndarray]] = dict  # its dense weights as of `based_on`, by index
        self.holds_copy = False  # of this epoch
        self.wrote_at = -1  # the version at which it last stored or edited weights
        self.temporary = False
        self.looks_up = False  # it has tables on the servers, and holds a copy of none of them
        self.policy = Policy()
        self._staleness: str | None = None

    def describe(self) -> m.Description:
        description: m.Description = self.connection.call(m.Describe(model=self.name))
        return description

    def adopt(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.share = Share(spec, self.index)
        self._laid_out: np.ndarray | None = None

    def layout(self, entries: np.ndarray) -> PayloadLayout:
        if entries is not self._laid_out:
            self._layout, self._laid_out = self.share.layout(wire_table(entries), False), entries
            self.wants_offsets = bool((entries[:, LOOK_AHEAD] != NO_TARGET).any())
        return self._layout

    def held(self, key: ArrayKey, values: np.ndarray) -> memoryview:
        """The bytes of a whole flat array that belong on this shard."""
        rows, length = self.share.rows[key[0]], self.share.row_length_of(key)
        return as_bytes(values[rows.start * length : rows.stop * length])

    def register(self, spec: ModelSpec, found: m.Description, values: Values, heir_of: int = 0) -> m.Description:
        """Offers whatever of `spec` the server lacks. Another worker's offer may win."""
        first = len(found.spec.tensors) if found.spec else 0
        if first >= len(spec.tensors):
            return found
        self.adopt(spec)
        sent = [index for index in range(first, len(spec.tensors)) if not spec.tensors[index].is_drawn]
        keyed = [as_bytes(values(index)) for index in sent if spec.tensors[index].keyed]
        whole = [index for index in sent if not spec.tensors[index].keyed]
        size = sum(padded(len(piece)) for piece in keyed) + sum(padded(self.share.nbytes[index]) for index in whole)

        def pieces() -> Iterator[memoryview]:
            yield from keyed
            yield from (self.held((index, WEIGHTS), values(index)) for index in whole)

        message = m.Register(model=self.name, spec=spec, first=first, temporary=self.temporary, size=size)
        message.heir_of = heir_of
        description: m.Description = self.connection.call(message, pieces)
        return description

    def join(self, staleness: str | None, push_bytes: int) -> None:
        self._staleness = staleness
        self._join()
        self.with_retries(lambda: self.transport.attach(self, push_bytes))

    def _join(self) -> None:
        here = job.current()
        label = f"{socket.gethostname()[:32]}:{os.getpid()}" + (f" rank {here.rank}"[:14] if here.launcher else "")
        message = m.Join(model=self.name, token=secrets.randbits(59) + 1, label=label, staleness=self._staleness)
        joined: m.Joined = self.connection.call(message)
        self.policy, self._staleness = Policy.parse(joined.staleness), joined.staleness  # a lost model gets it back
        self.worker, self.epoch, self.number = joined.worker, joined.epoch, joined.number

    def keep_in_reserve(self, transport: Transport) -> None:
        """For a push that runs out of shared memory here, and that other shards will take."""
        if not self._fallbacks and self.transport.name != transport.name:
            self._fallbacks = [transport]

    def _fall_back(self, error: NoSharedMemoryError) -> None:
        if not self._fallbacks:
            raise error.__cause__ or error from None
        if error.__cause__ and len(self._fallbacks) == 1:
            warn(f"using the slower wire transport: {error}")
        self.transport.detach()
        self.transport = self._fallbacks.pop(0)

    def call(self, message: m.ModelRequest, pieces: Pieces | None = None, into: list[memoryview] | None = None) -> Any:
        message.worker, message.epoch, message.seq = self.worker, self.epoch, self.seq
        return self.connection.call(message, pieces, into)

    def push_or_pull(
        self, table: bytes, groups: tuple[Options, ...] | None, size: int, buffer: int, bfloat16: bool
    ) -> m.Pull:
        if groups is None:
            return m.Pull(model=self.name, table=table, size=size, buffer=buffer, bfloat16=bfloat16)
        return m.Push(
            model=self.name, table=table, size=size, buffer=buffer, bfloat16=bfloat16, groups=groups,
            based_on=self.based_on, look_ahead=self.wants_offsets,
        )  # fmt: skip

    def with_retries(
        self, attempt: Callable[..., Result], args: tuple[Any, ...] = (), instead: Callable[..., Result] | None = None
    ) -> Result:
        """Makes the request `attempt(*args)` under one sequence number, through any retries and rejoins.

        If it may have been applied already, and the server can no longer tell, `instead` is called in its place.
        """
        self.seq += 1
        repeats = self.connection.repeats
        while True:
            try:
                result = attempt(*args)
            except DetachedError:
                self.transport.detach()
            except NoSharedMemoryError as error:
                self._fall_back(error)
            except (AbsentError, RestoredError, ExpiredError) as error:
                if not self.worker:
                    raise
                self.transport.detach()
                if not self._recover(error, pushing=instead is not None, repeated=self.connection.repeats != repeats):
                    attempt, instead = instead or attempt, None
            except RejectedError:
                raise
            except BaseException:
                self.transport.detach()  # the server may still be reading the buffer: never write it again
                raise
            else:
                if isinstance(result, m.Done):
                    self.version, self.revision, self.stopped = result.version, result.revision, result.stopped
                return result

    def _recover(self, error: HogwildError, pushing: bool, repeated: bool) -> bool:
        """Returns whether the request can safely be sent again."""
        where = f"model {self.name!r} at {self.connection.endpoint}"
        if isinstance(error, ExpiredError):
            self._join()
            if pushing and repeated:
                warn(
                    f"this worker's id for {where} expired during a push, so the outcome of that push is unknown;"
                    " rejoined without it"
                )
            return not repeated
        found = self.describe()
        spec, lost = self.spec, self.version - found.origin
        same_place = not spec.shards or spec.shards[self.index] == found.server
        if not same_place or (
            found.spec and (found.spec.rule != spec.rule or not same_tensors(found.spec.tensors, spec.tensors))
        ):
            raise MismatchError(f"{where} is no longer the one that this worker joined")
        self.adopt(spec)  # what was known to be prepared may be gone
        self.known_revision = None
        if found.exact and lost <= 0:
            self.epoch = found.epoch
            return True
        assert self.values
        old_epoch, newest = self.epoch, self.version
        if self.register(spec, found, self.values, heir_of=old_epoch).origin < self.based_on + self.has_published:
            self._offer_copy()
        self.holds_copy = False
        self._join()
        self.version = self.based_on = origin = self.describe().origin
        related = lineage_of(self.epoch) == lineage_of(old_epoch)
        if not related:
            news = (
                f"has been rolled back or started afresh, at version {origin}, and this worker leaves version {newest}"
            )
        elif origin >= newest:
            news = (
                f"was restored after its server lost its memory. Its dense weights are those of version {origin}, from"
                " the newest copy; optimizer state and tables may be older"
            )
        else:
            news = f"was restored at version {origin}: at least {newest - origin} pushes were lost"
        goes_on = related and not repeated
        warn(
            f"{where} {news}"
            + ("; this worker's pending push is dropped" if pushing and not goes_on else "")
            + ("" if found.spec else ". The server had no checkpoint, so it took a worker's weights")
        )
        return goes_on

    def _offer_copy(self) -> None:
        if not self.holds_copy or not (copy := self.own_copy()):
            return
        pieces = [self.held((index, WEIGHTS), values) for index, values in copy.items()]
        message = m.Offer(
            model=self.name, epoch=self.epoch, version=self.based_on, published=self.has_published,
            started_by=self.spec.started_by, tensors=tuple(copy), size=sum(padded(len(piece)) for piece in pieces),
        )  # fmt: skip
        with contextlib.suppress(RejectedError, LimitError):  # a copy that has overflowed, or does not fit
            self.connection.call(message, lambda: pieces)

    @property
    def has_published(self) -> bool:
        """Whether its copy may be newer than others of the same version."""
        return self.wrote_at == self.based_on

    def transfer(
        self, entries: np.ndarray, groups: tuple[Options, ...] | None, clipping: Clipping | None,
        lookups: Sequence[Lookup] = (),
    ) -> m.Done:  # fmt: skip
        """A push, or with no groups a pull."""
        return self.with_retries(
            _transfer, (self, entries, groups, clipping, lookups), None if groups is None else _only_read
        )

    def look_up_here(self, lookup: Lookup) -> bool:
        """False if only the server can answer it."""
        return self.with_retries(_look_up_here, (self, lookup)) is not None


def _look_up_here(shard: ShardClient, lookup: Lookup) -> m.Done | None:
    return cast(Mapped, shard.transport).look_up(shard, lookup) if shard.transport.maps_the_model else None


def _transfer(
    shard: ShardClient, entries: np.ndarray, groups: tuple[Options, ...] | None, clipping: Clipping | None,
    lookups: Sequence[Lookup],
) -> m.Done:  # fmt: skip
    return shard.transport.transfer(shard, entries, groups, clipping, lookups)  # a retry may find another transport


def _only_read(shard: ShardClient, entries: np.ndarray, *_: object) -> m.Done:
    reads = entries.copy()
    reads[:, ACTION], reads[:, LOOK_AHEAD] = READ, NO_TARGET
    return msgspec.structs.replace(_transfer(shard, reads, None, None, ()), unread=True)
