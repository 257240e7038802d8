"""A worker's requests to one server about one model. It rejoins after a restart, a restore or an expired id."""

import collections
import contextlib
import functools
import os
import re
import secrets
import socket
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from hogwild.protocol import messages as m
from hogwild.protocol.batches import Commit
from hogwild.protocol.entries import ACTION, LOOK_AHEAD, NO_TARGET, READ, Clipping, PayloadLayout, ShardSpec, wire_table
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
    RevokedError,
    UnreachableError,
)
from hogwild.protocol.lookups import Lookup
from hogwild.protocol.model import ArrayKey, ModelSpec, TensorSpec
from hogwild.protocol.payload import Bytes, as_bytes, padded, total_size
from hogwild.protocol.rules import WEIGHTS, Options
from hogwild.protocol.shortage import shortage
from hogwild.protocol.staleness import Policy
from hogwild.worker import job
from hogwild.worker.client.connection import Connection, Pieces
from hogwild.worker.warn import warn

Argument = TypeVar("Argument")
Result = TypeVar("Result")
_Attempt = Callable[[Argument], Result]
Values = Callable[[int], np.ndarray]  # this worker's weights, flat, by their index in the shared model


_ARENA_PATH = re.compile(r"(/(?:.*/)?hogwild-[0-9a-f]{16}/model-[0-9a-f]{16})(?:/buffer-[0-9]+)?")


class NoSharedMemoryError(HogwildError):
    """The server's memory is out of reach or full, or this transport cannot use it."""


class Transfer(msgspec.Struct):
    """A push, or with no groups a pull."""

    entries: np.ndarray  # the same array may come again only if nothing but its SOURCE column has changed
    groups: tuple[Options, ...] | None = None
    clipping: Clipping | None = None  # if set, the worker has validated the gradients
    lookups: Sequence[Lookup] = ()
    commit: Commit | None = None  # the shared batches in a push, for the first shard


class Transport:
    """How tensors get to one server and back."""

    name: str
    maps_the_model = False

    def attach(self, shard: "ShardClient", size: int) -> None:
        """Gets ready for pushes of about `size` bytes."""

    def detach(self) -> None:
        """Lets go of the server's memory. The next transfer attaches again."""

    def transfer(self, shard: "ShardClient", transfer: Transfer) -> m.Done:
        raise NotImplementedError

    def look_up_here(self, shard: "ShardClient", lookup: Lookup) -> bool:
        """Reads rows from mapped memory. False if only the server can answer."""
        return False

    def take_batches(self, commit: Commit) -> tuple[int, ...]:
        """Takes shared batches from mapped memory. With none, the worker must ask the server."""
        return ()


def same_tensors(some: Sequence[TensorSpec], others: Sequence[TensorSpec]) -> bool:
    """Whether the shorter list is a prefix of the longer."""
    return all(a.is_like(b) for a, b in zip(some, others, strict=False))


class ShardClient:
    def __init__(self, endpoint: str, name: str, index: int, timeout: float, transports: list[Transport]) -> None:
        self.connection = Connection(endpoint, timeout)
        self.name, self.index = name, index
        self.transport, *self._fallbacks = transports
        self.worker = self.seq = self.number = 0
        self.epoch = 0  # changes when the server restores the model from a checkpoint
        self.version = self.based_on = 0  # that of the last reply, and of the last one that held weights
        self.revision, self.stopped = -1, False  # a change that no push made raises the revision
        self.changes: int | None = None  # its pushes, stores and edits, as of the last reply
        self.reached: Callable[[], tuple[int, ...]] = tuple  # those of all the shards, if there are several
        self.known_revision: int | None = None  # the revision that the worker's weights reflect
        self.values: Values | None = None
        self.own_copy: Callable[[], dict[int, np.ndarray]] = dict  # its dense weights as of `based_on`, by index
        self.holds_copy = False  # whether `own_copy` is from this epoch
        self.is_rolled_back = False  # the model has been rolled back, and this worker has yet to take its weights
        self.has_lost_rows = False  # its tables went back, and the first shard has yet to hear of it in a loop
        self.has_lost_lookups = False  # it may lack rows that this worker's gradients are for
        self.losses: tuple[m.Loss, ...] = ()  # that it has on record
        self.after_losing_rows: Callable[[], object] = tuple  # which may raise
        self.pushes_rows: Callable[[], bool] = bool  # whether it trains any tensor that `own_copy` lacks
        self._wrote_at = -1  # the version at which it last stored or edited weights
        self.edits = collections.deque[tuple[m.Edit, Sequence[Bytes]]]()  # that have had no answer yet
        self.earlier_weights: int | None = None  # the version of the gradients, if the worker has had a reply since
        self.temporary = False
        self.is_unlike = False  # whether the workers' gradients differed, as of its last push
        self.looks_up = False  # whether it reaches all of the model's tables by lookups, and holds none
        self.policy = Policy()
        self._staleness: str | None = None

    def describe(self) -> m.Description:
        description: m.Description = self.connection.call(m.Describe(model=self.name))
        return description

    def adopt(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.shard_spec = ShardSpec(spec, self.index)
        self._laid_out: np.ndarray | None = None

    def layout(self, entries: np.ndarray) -> PayloadLayout:
        if entries is not self._laid_out:
            self._layout, self._laid_out = self.shard_spec.layout(wire_table(entries), False), entries
            self.wants_offsets = bool((entries[:, LOOK_AHEAD] != NO_TARGET).any())
        return self._layout

    def own_part(self, key: ArrayKey, values: np.ndarray) -> memoryview:
        """Returns the part of a whole flat array that belongs on this shard."""
        rows, length = self.shard_spec.rows[key[0]], self.shard_spec.row_length_of(key)
        return as_bytes(values[rows.start * length : rows.stop * length])

    def register(self, spec: ModelSpec, found: m.Description, values: Values, heir_of: int = 0) -> m.Description:
        """Sends the tensors of `spec` that the server lacks. Another worker may register its own first."""
        first = len(found.spec.tensors) if found.spec else 0
        if first >= len(spec.tensors):
            return found
        self.adopt(spec)
        sent = [index for index in range(first, len(spec.tensors)) if not spec.tensors[index].is_server_initialized]
        keyed = [as_bytes(values(index)) for index in sent if spec.tensors[index].keyed]
        whole = [index for index in sent if not spec.tensors[index].keyed]
        size = total_size(keyed) + sum(padded(self.shard_spec.nbytes[index]) for index in whole)

        def pieces() -> Iterator[memoryview]:
            yield from keyed
            yield from (self.own_part((index, WEIGHTS), values(index)) for index in whole)

        message = m.Register(model=self.name, spec=spec, first=first, temporary=self.temporary, size=size)
        message.heir_of = heir_of
        description: m.Description = self.connection.call(message, pieces)
        return description

    def join(self, staleness: str | None, push_bytes: int) -> None:
        self._staleness = staleness
        self._join()
        self.with_retries(lambda size: self.transport.attach(self, size), push_bytes)

    def _join(self, has_lost_rows: bool = False) -> None:
        here = job.current()
        label = f"{socket.gethostname()[:32]}:{os.getpid()}" + (f" rank {here.rank}"[:14] if here.launcher else "")
        message = m.Join(model=self.name, token=secrets.randbits(59) + 1, label=label, staleness=self._staleness)
        message.has_lost_rows = has_lost_rows
        joined: m.Joined = self.connection.call(message)
        # To ask for again, if the model is lost.
        self.policy, self._staleness = Policy.parse(joined.staleness), joined.staleness
        self.worker, self.epoch, self.number, self.losses = joined.worker, joined.epoch, joined.number, joined.losses

    def add_fallback(self, transport: Transport) -> None:
        """Adds a fallback, so that this shard can take a push that the others take, even with no shared memory."""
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
        message.reached = self.reached()
        return self.connection.call(message, pieces, into)

    def request(
        self, message: m.ModelRequest, pieces: Sequence[Bytes] = (), into: list[memoryview] | None = None
    ) -> Any:
        """As `call`, under a new sequence number and with retries."""
        message.size = total_size(pieces)
        return self.with_retries(lambda each: self.call(each, lambda: pieces, into), message)

    def store(self, message: m.Store, pieces: Sequence[Bytes]) -> m.Done:
        done: m.Done = self.request(message, pieces)
        self._wrote_at = self._wrote_at if done.dropped else done.version
        return done

    def send_edits(self) -> None:
        """One that is interrupted goes again before the next request, under the same number. So it counts once."""
        while self.edits:
            message, pieces = self.edits[0]
            self.seq = message.seq or self.seq + 1
            try:
                self._wrote_at = self._retry(functools.partial(self._send_edit, pieces), message).version
            except HogwildError as error:
                if not (isinstance(error, UnreachableError) or self.connection.cancelled):
                    self.edits.clear()
                raise
            self.edits.popleft()

    def _send_edit(self, pieces: Sequence[Bytes], message: m.Edit) -> Any:
        """One that is not a load was made on weights that may since have been undone."""
        if self.is_rolled_back and not message.load:
            return self.call(m.Report(model=self.name))
        return self.call(message, pieces.__iter__)

    @property
    def gradients_from(self) -> int:
        """The version of the weights that a push's gradients were computed at."""
        return self.based_on if self.earlier_weights is None else min(self.earlier_weights, self.based_on)

    def message_for(self, transfer: Transfer, layout: PayloadLayout) -> m.Pull:
        if transfer.groups is None:
            return m.Pull(model=self.name, table=layout.table)
        return m.Push(
            model=self.name, table=layout.table, groups=transfer.groups, based_on=self.gradients_from,
            look_ahead=self.wants_offsets, commit=transfer.commit,
        )  # fmt: skip

    def attach_to_arena(self, transport: m.Transport, size: int = 0) -> tuple[m.Attached, Path]:
        """Asks for `size` bytes of shared memory, and checks that this process can map it."""
        message = m.Attach(
            model=self.name, transport=transport, bytes=size, lookups=self.looks_up and transport != "shm"
        )
        for _ in range(2):  # the server may have stopped, and removed the folder, just after it answered
            try:
                reply: m.Attached = self.call(message)
            except LimitError as error:
                raise NoSharedMemoryError(str(error)) from error
            # A server must not be able to point a worker at any other file.
            found = _ARENA_PATH.fullmatch(reply.path)
            with contextlib.suppress(OSError):
                if found and os.stat(found[1]).st_uid == os.geteuid():
                    return reply, Path(reply.path)
        raise NoSharedMemoryError(
            f"transport={transport!r} needs the shared memory of the server at {self.connection.endpoint}, which is on"
            " another machine, in another container or another user's; use transport='wire' or 'auto'"
        )

    def with_retries(
        self, attempt: _Attempt[Argument, Result], argument: Argument, instead: _Attempt[Argument, Result] | None = None
    ) -> Result:
        """Makes the request `attempt(argument)` under one sequence number, through any retries and rejoins.

        If it may have been applied already, and the server can no longer tell, `instead` is called in its place.
        """
        if self.edits:
            self.send_edits()
        self.seq += 1
        return self._retry(attempt, argument, instead)

    def _retry(
        self, attempt: _Attempt[Argument, Result], argument: Argument, instead: _Attempt[Argument, Result] | None = None
    ) -> Result:
        repeats = self.connection.repeats
        while True:
            try:
                result = attempt(argument)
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
            except (RejectedError, RevokedError):
                raise
            except BaseException as error:
                self.transport.detach()  # the server may still be reading the buffer: never write it again
                if not (lack := shortage(error, "this worker")):
                    raise
                if not self.transport.maps_the_model:
                    raise lack from error
                (unmapped := NoSharedMemoryError(str(lack))).__cause__ = lack
                self._fall_back(unmapped)
            else:
                if isinstance(result, m.Done):
                    self.version, self.revision, self.stopped = result.version, result.revision, result.stopped
                    self.changes = result.version + result.writes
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
        if (
            found.spec
            and len(found.spec.tensors) < len(spec.tensors)
            and lineage_of(found.epoch) != lineage_of(self.epoch)
        ):
            raise MismatchError(
                f"{where} has been rolled back to before {spec.tensors[-1].name!r} was added to it, and this worker"
                " cannot undo that change to its module. Start the worker again"
            )
        self.adopt(spec)  # forgets which state arrays exist, since some may be gone
        self.known_revision = self.changes = None
        if found.exact and lost <= 0:
            self.epoch = found.epoch
            return True
        if self.values is None:  # it joined only to write rows
            raise MismatchError(f"{where} has been restored from a checkpoint meanwhile. Try again")
        old_epoch, newest = self.epoch, self.version
        if self.register(spec, found, self.values, heir_of=old_epoch).origin < self.based_on + self.has_published:
            self._offer_copy()
        self.holds_copy = False
        related = lineage_of(self.describe().epoch) == lineage_of(old_epoch)
        # A push leaves out the ids that have no row, and a lookup may have made theirs since the checkpoint.
        loses_lookups = related and self.pushes_rows() and any(each.keyed for each in spec.tensors)
        may_retry = related and not (repeated or (pushing and loses_lookups))
        loses_rows = related and self.pushes_rows() and (newest > found.restored_at or (pushing and not may_retry))
        self._join(has_lost_rows=loses_rows)
        self.version = self.based_on = origin = self.describe().origin
        self.has_lost_rows |= loses_rows
        self.has_lost_lookups |= loses_lookups
        if not related:
            self.is_rolled_back = True
            outcome = (
                f"has been rolled back or started afresh, at version {origin}, and this worker leaves version {newest}"
            )
        elif origin >= newest:
            outcome = (
                f"was restored after its server lost its memory. Its dense weights are those of version {origin}, from"
                f" the newest copy; its optimizer state{' and tables' * loses_rows} went back to version"
                f" {found.restored_at}"
            )
        else:
            outcome = f"was restored at version {origin}: at least {newest - origin} pushes were lost"
        warn(
            f"{where} {outcome}"
            + ("; this worker's pending push is dropped" if pushing and not may_retry else "")
            + ("" if found.spec else ". The server had no checkpoint, so it took a worker's weights")
        )
        if loses_rows:
            self.after_losing_rows()
        return may_retry

    def _offer_copy(self) -> None:
        if not self.holds_copy or not (copy := self.own_copy()):
            return
        pieces = [self.own_part((index, WEIGHTS), values) for index, values in copy.items()]
        message = m.Offer(
            model=self.name, epoch=self.epoch, version=self.based_on, published=self.has_published,
            started_by=self.spec.started_by, tensors=tuple(copy), size=total_size(pieces),
        )  # fmt: skip
        with contextlib.suppress(RejectedError, LimitError):  # a copy that has overflowed, or does not fit
            self.connection.call(message, lambda: pieces)

    @property
    def has_published(self) -> bool:
        """Whether it has written weights at its copy's version, so that the copy may be newer than others'."""
        return self._wrote_at == self.based_on

    def transfer(self, transfer: Transfer) -> m.Done:
        if transfer.groups is None:
            return self.with_retries(self._transfer, transfer)
        done = self.with_retries(self._push, transfer, self._only_read)
        self.is_unlike = done.unlike
        return done

    def _push(self, push: Transfer) -> m.Done:
        return self._only_read(push) if self.is_rolled_back else self._transfer(push)

    def _transfer(self, transfer: Transfer) -> m.Done:
        return self.transport.transfer(self, transfer)  # a retry may find another transport

    def _only_read(self, push: Transfer) -> m.Done:
        reads = push.entries.copy()
        reads[:, ACTION], reads[:, LOOK_AHEAD] = READ, NO_TARGET
        return msgspec.structs.replace(self._transfer(Transfer(reads)), unread=True)
