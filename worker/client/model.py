"""A worker's requests about one model, to all of its shards. Tensors are named by their index on the server."""

import contextlib
import copy
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np

from hogwild.protocol import messages as m
from hogwild.protocol import shards
from hogwild.protocol.batches import Commit
from hogwild.protocol.edits import Change
from hogwild.protocol.entries import Clipping
from hogwild.protocol.errors import AbsentError, HogwildError, MismatchError
from hogwild.protocol.lookups import Lookup
from hogwild.protocol.outline import Outline
from hogwild.protocol.payload import as_bytes, padded, total_size
from hogwild.protocol.rows import RowWrite
from hogwild.protocol.rules import Options
from hogwild.protocol.staleness import Policy
from hogwild.worker.client import queries
from hogwild.worker.client.level import LevelWaiter
from hogwild.worker.client.shard import ShardClient, Transfer, Transport, same_tensors
from hogwild.worker.client.shard_threads import ShardThreads
from hogwild.worker.client.sharding import ShardEntries, ShardLookups

Argument = TypeVar("Argument")
Result = TypeVar("Result")
Arrays = Mapping[tuple[int, str], np.ndarray]  # whole and flat, by tensor index and array name

_CLOSING_SECONDS = 2.0
FROM_A_HANDLER = (
    "this call came while the optimizer was in the middle of another, as a signal handler's may. Have the handler set a"
    " flag, and make the call from the training loop"
)

_process = os.getpid()  # cached, to save a system call in each step


def _note_fork() -> None:
    global _process
    _process = os.getpid()


os.register_at_fork(after_in_child=_note_fork)


class ModelClient:
    def __init__(
        self, endpoints: Sequence[str], name: str, timeout: float, transports: Callable[[], list[Transport]],
        is_temporary: bool = False,
    ) -> None:  # fmt: skip
        """A model that `is_temporary` is deleted when its last worker leaves."""
        self.endpoints, self.name, self.timeout, self._transports = endpoints, name, timeout, transports
        self.shards = [ShardClient(at, name, index, timeout, transports()) for index, at in enumerate(endpoints)]
        self.is_temporary = self.shards[0].temporary = is_temporary
        self._first = self.shards[0]
        self._threads = (
            ShardThreads(len(endpoints), functools.partial(_cancel, self.shards)) if len(endpoints) > 1 else None
        )
        for shard in self.shards if self._threads else ():
            shard.reached = functools.partial(_reached, self.shards)
        self.lock = threading.RLock()  # callers hold it, since a socket takes one thread at a time
        self.busy = False  # true during a request, to detect re-entry from a signal handler
        self.wait_for_push: Callable[[], object] | None = None  # that another thread is making without the lock
        self.closed, self._process = False, _process
        self.failure: HogwildError | None = None  # found by another thread, and raised by every later call
        self._has_unread_changes = False  # `refresh` has seen a change that no push made
        self._has_stopped = False  # heard during a request, whose reply will not say so
        self._has_ended = False  # no worker is connected, so a reader sees any final edit
        self.server = ""  # the first server's id
        self.has_like_data = False  # if set, this worker never waits for others to catch up, nor they for it
        self._level = LevelWaiter(self.shards)
        self._divided: np.ndarray | None = None
        self._parts: list[ShardEntries] = []

    @property
    def usable(self) -> bool:
        return not self.closed and _process == self._process

    def check_usable(self) -> None:
        if _process != self._process:
            raise HogwildError(
                "a hogwild optimizer belongs to the process that made it, and this is a fork: build it in the child"
            )
        if self.closed:
            raise HogwildError(
                "this optimizer is closed. Step it or save it before close(), or inside its `with` block"
            )
        if self.failure:
            raise self.failure

    @property
    def version(self) -> int:
        return self._first.version

    @property
    def stopped(self) -> bool:
        return self._first.stopped or self._has_stopped

    @property
    def is_rolled_back(self) -> bool:
        return any(shard.is_rolled_back for shard in self.shards)

    @property
    def staleness(self) -> Policy:
        return self._first.policy

    def _exclusively(self, call: Callable[[Argument], Result], argument: Argument) -> Result:
        if self.wait_for_push:
            self.wait_for_push()
        if self.busy:
            raise HogwildError(FROM_A_HANDLER)
        self.busy = True
        try:
            return call(argument)
        finally:
            self.busy = False

    def each(self, work: Callable[[ShardClient], Result], writes: bool = False) -> list[Result]:
        """Runs `work` on all shards at once. If it `writes`, it reaches them all even if the caller is interrupted."""
        if self._threads is None:
            return [self._exclusively(work, self._first)]
        run = functools.partial(self._threads.run, finishes=writes)
        return self._exclusively(run, [functools.partial(work, shard) for shard in self.shards])

    def ask(self, message: m.Message) -> Any:
        """Asks the first shard, as any client could."""
        return self._exclusively(self._first.connection.call, message)

    def request(self, kind: Callable[..., m.ModelRequest], **fields: Any) -> Any:
        """Makes a request about this model to the first shard, exactly once."""
        return self._exclusively(self._first.request, kind(model=self.name, **fields))

    def share(self, message: Callable[..., m.Share]) -> m.Shared:
        """As `request`. A retry after a restore must say what that has lost."""

        def losses() -> dict[str, object]:
            return {"lost": self.lost, "losses": tuple(each for shard in self.shards for each in shard.losses)}

        def send(first: ShardClient) -> Any:
            return first.with_retries(lambda _: first.call(message(model=self.name, **losses())), None)

        reply: m.Shared = self._exclusively(send, self._first)
        return reply

    @contextlib.contextmanager
    def unless_busy(self) -> Iterator["ModelClient"]:
        """Itself. But a signal handler that has interrupted a request gets another client, which is no worker."""
        if not self.busy:
            yield self
            return
        with contextlib.closing(ModelClient(self.endpoints, self.name, self.timeout, self._transports)) as other:
            yield other

    def describe(self) -> list[m.Description]:
        found = self.each(ShardClient.describe)
        if problem := shards.address_mismatch(self.name, [each.connection.endpoint for each in self.shards], found):
            raise MismatchError(problem)
        self.server = found[0].server
        return found

    def refresh(self) -> None:
        self.adopt(self.describe())

    def keep_to_its_lineage(self) -> None:
        """As `refresh`, for a client that is no worker. Its requests then fail after a rollback or a fresh start."""
        self.adopt(found := self.describe())
        for shard, description in zip(self.shards, found, strict=True):
            shard.epoch = description.epoch

    def adopt(self, found: Sequence[m.Description]) -> None:
        specs = []
        for shard, description in zip(self.shards, found, strict=True):
            if description.spec is None:
                raise AbsentError(f"the server at {shard.connection.endpoint} has no model {self.name!r}")
            specs.append(description.spec)
        if problem := shards.rollback_mismatch(self.name, found):
            raise MismatchError(f"{problem}. {shards.TO_MATCH}")
        self.spec = min(specs, key=lambda spec: len(spec.tensors))  # another worker may be appending
        if not all(same_tensors(spec.tensors, self.spec.tensors) for spec in specs):
            raise MismatchError(f"the shards hold different models under the name {self.name!r}")
        for shard, description in zip(self.shards, found, strict=True):
            shard.adopt(self.spec)
            self._has_unread_changes |= shard.known_revision != description.revision
            shard.revision = shard.known_revision = description.revision
        self.rewritten = {index for description in found for index in description.rewritten}
        self._has_ended = not any(description.in_use for description in found)
        self.live = {index for description in found for index in description.live}  # those that pushes change
        self.states, self.epoch = set.intersection(*(set(each.states) for each in found)), found[0].epoch

    def join(self, staleness: str | None, pushed: Sequence[int]) -> None:
        self.each(lambda shard: shard.join(staleness, sum(padded(shard.shard_spec.nbytes[index]) for index in pushed)))
        self._level.join()

    def keep_level(self, made: int = 0, thread: int | None = None) -> bool:
        """Waits while this worker is ahead of others whose data differ. Returns whether it was kept level."""
        is_alike = self.has_like_data
        return self._level.has_work(is_alike) and self._level.wait(self.each, is_alike, made, thread)

    def transfer(
        self, entries: np.ndarray, groups: tuple[Options, ...] | None = None, clipping: Clipping | None = None,
        lookups: Sequence[Lookup] = (), commit: Commit | None = None,
    ) -> m.Done:  # fmt: skip
        """Pushes, or with no groups pulls. The reply says if a push was dropped, or left its lookups unread.

        The same array of entries may come again only if nothing but its SOURCE column has changed.
        """
        if self._threads is None:
            return self._exclusively(self._first.transfer, Transfer(entries, groups, clipping, lookups, commit))
        if self.busy:  # and the interrupted request is using the entries below
            raise HogwildError(FROM_A_HANDLER)
        if entries is not self._divided:
            self._parts, self._divided = [ShardEntries(entries, shard.shard_spec) for shard in self.shards], entries
        divided = ShardLookups(lookups, [shard.shard_spec for shard in self.shards])
        transfers = [
            Transfer(part.current(), groups, clipping, own)
            for part, own in zip(self._parts, divided.parts, strict=True)
        ]
        transfers[0].commit = commit
        done = self.each(lambda shard: shard.transfer(transfers[shard.index]), writes=groups is not None)
        if not (unread := any(each.unread for each in done)):
            divided.gather()
        return msgspec.structs.replace(done[0], unread=unread)

    @property
    def maps_the_model(self) -> bool:
        """Whether this process maps any shard."""
        if self._threads is None:
            return self._first.transport.maps_the_model
        return any(shard.transport.maps_the_model for shard in self.shards)

    def look_up_here(self, lookup: Lookup) -> bool:
        """Reads rows from mapped memory. False if that would take a message or a thread."""
        if self._threads or self.busy:
            return False
        return self._exclusively(lambda first: first.transport.look_up_here(first, lookup), self._first)

    def take_batches(self, commit: Commit) -> tuple[int, ...]:
        return self._exclusively(self._first.transport.take_batches, commit)

    def top_k(self, index: int, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """For each query, up to `k` scores from each shard, and their ids. They are in no order."""

        def search(shard: ShardClient) -> tuple[np.ndarray, np.ndarray]:
            ids, scores = np.empty((len(queries), k), np.int64), np.empty((len(queries), k), np.float32)
            message = m.TopK(model=self.name, tensor=index, queries=len(queries), k=k)
            done = shard.request(message, [as_bytes(queries)], [as_bytes(ids), as_bytes(scores)])
            return scores[:, : done.rows], ids[:, : done.rows]

        scores, ids = zip(*self.each(search), strict=True)
        return np.concatenate(scores, axis=1), np.concatenate(ids, axis=1)

    def note_pull(self) -> None:
        """Notes that the worker is about to read all that it holds."""
        self._has_unread_changes = False

    def finish_rollback(self) -> None:
        """Notes that the worker holds nothing from before a rollback, and so may push again."""
        for shard in self.shards:
            shard.is_rolled_back = False

    def offer_from(self, own_copy: Callable[[], dict[int, np.ndarray]], pushes_rows: Callable[[], bool] = bool) -> None:
        """The first gives the worker's dense weights, by index, for a server that has lost its own."""
        for shard in self.shards:
            shard.own_copy, shard.pushes_rows = own_copy, pushes_rows

    @property
    def lost(self) -> tuple[int, ...]:
        """The shards whose tables have gone back, unless a shared loop has made up for that."""
        return tuple(shard.index for shard in self.shards if shard.has_lost_rows)

    def note_weights(self, versions: Sequence[int] = ()) -> None:
        """Notes that the worker's weights are of these, or of the last reply. A push's staleness counts from there."""
        for shard in self.shards:
            shard.based_on = min(versions[shard.index], shard.version) if versions else shard.version
            shard.holds_copy = True

    @property
    def based_on(self) -> list[int]:
        return [shard.based_on for shard in self.shards]

    @contextlib.contextmanager
    def gradients_from(self, versions: Sequence[int]) -> Iterator[None]:
        """For a push of gradients from earlier weights than the worker now has."""
        try:
            for shard, version in zip(self.shards, versions, strict=True):
                shard.earlier_weights = version
            yield
        finally:
            for shard in self.shards:
                shard.earlier_weights = None

    @property
    def needs_pull(self) -> bool:
        """Whether something other than a push has changed the model since the last pull."""
        for shard in self.shards:  # a generator shows in a small model's step
            if shard.revision != shard.known_revision:
                return True
        return self._has_unread_changes

    def fetch(self, arrays: Arrays) -> tuple[int, ...]:
        """Fills the arrays, and returns every tensor's step count."""

        def fetch(shard: ShardClient) -> Any:
            message = m.Fetch(model=self.name, arrays=tuple(arrays), final=self._has_ended and not shard.worker)
            return shard.request(message, into=[shard.own_part(key, values) for key, values in arrays.items()])

        return tuple(self.each(fetch)[0].steps)

    def store(
        self, arrays: Arrays, steps: Mapping[int, int], initial: bool = False, load: int = 0,
        unbounded: Sequence[int] = (), rows: Sequence[RowWrite] = (), since: Sequence[int] = (),
    ) -> m.Done:  # fmt: skip
        """If `initial`, it is dropped once anything has been pushed.

        `since` has a version for each shard. If another worker has made the same `load` since then, it is skipped.
        """

        def store(shard: ShardClient, initial: bool) -> m.Done:
            is_late = initial and shard.version  # it will be dropped, so only its hash matters
            sent, parts = ({}, []) if is_late else (arrays, [each.part(shard.shard_spec) for each in rows])
            pieces = [shard.own_part(key, values) for key, values in sent.items()]
            pieces += [piece for part in parts for piece in part.pieces()]
            message = m.Store(
                model=self.name, arrays=tuple(sent), steps=tuple(steps.items()), initial=initial, load=load,
                unbounded=tuple(unbounded), rows=tuple(part.header() for part in parts),
                based_on=since[shard.index] if since else None,
            )  # fmt: skip
            return shard.store(message, pieces)

        if not initial:
            return self.each(lambda shard: store(shard, False), writes=True)[0]
        if not (done := self._exclusively(lambda first: store(first, True), self._first)).dropped:  # it decides for all
            self.each(lambda shard: shard is self._first or store(shard, False), writes=True)
        return done

    def prepare_edit(
        self, changes: Sequence[Change], load: int = 0, final: bool = False, since: int | None = None
    ) -> Callable[[], None]:
        """Checks the changes, and returns what queues them for `send_edits`. That is safe to repeat.

        The servers apply them all, or refuse them all. A `final` edit is dropped if any push follows it. A `load`
        is skipped if another worker has made it `since` that version, which by default is that of this one's weights.
        """
        for change in changes:
            change.check_values(self.spec.tensors[change.tensor])
        requests = []
        for shard in self.shards if changes else ():
            parts = [change.part(shard.shard_spec.rows[change.tensor]) for change in changes]
            pieces = [piece for part in parts for piece in part.pieces()]
            message = m.Edit(
                model=self.name, edits=tuple(part.header() for part in parts), load=load, final=final,
                based_on=shard.based_on if since is None else since, size=total_size(pieces),
            )  # fmt: skip
            requests.append((shard.edits, (message, pieces)))

        def queue() -> None:
            for edits, request in requests:
                edits.extend([] if any(each is request for each in edits) else [request])

        return queue

    def send_edits(self) -> None:
        self.each(ShardClient.send_edits, writes=True)

    def outline(self, extras: bool = False) -> Outline:
        found: m.Outlined = self.request(m.Inspect, extras=extras)
        return found.outline

    def stop(self) -> None:
        with self.unless_busy() as client:
            client.each(lambda shard: shard.request(m.Report(model=self.name, stop=True)), writes=True)
        self._has_stopped |= self.busy

    def progress(self) -> m.Progress:
        with self.unless_busy() as client:
            progress: m.Progress = client.request(m.Report)
        self._has_stopped |= self.busy and progress.stopped
        return progress

    def is_alone(self) -> bool:
        """Whether no other worker is connected. A silent one counts as connected."""
        return bool(self.request(m.Census).alone)

    def check_in(self) -> None:
        """Rejoins any server that has been restored, and offers it this worker's weights."""
        self.each(lambda shard: shard.request(m.Report(model=self.name)))

    def has_every_push(self) -> bool:
        """Whether this worker's weights are as of the newest version, on every shard."""
        self.check_in()
        return all(shard.version == shard.based_on for shard in self.shards)

    def is_behind(self) -> bool:
        return self.needs_pull or not self.has_every_push()

    def checkpoint(self, tag: str | None) -> None:
        def each(message: m.Message) -> list[m.Info]:
            return self.each(lambda shard: shard.connection.call(copy.copy(message)))  # which gives it an id

        message = m.Checkpoint(tag=tag, model=None if tag is None else self.name)
        queries.save_together(self.ask, each, len(self.shards), message)

    def shorten_timeout(self) -> None:
        """Shortens the timeout, so that a dead server does not delay an exit for long."""
        for shard in self.shards:
            shard.connection.timeout = min(shard.connection.timeout, _CLOSING_SECONDS)

    @contextlib.contextmanager
    def briefly(self) -> Iterator[None]:
        """Shortens the timeout only inside it."""
        before = [shard.connection.timeout for shard in self.shards]
        self.shorten_timeout()
        try:
            yield
        finally:
            for shard, timeout in zip(self.shards, before, strict=True):
                shard.connection.timeout = timeout

    def close(self) -> None:
        if not self.usable:
            return
        self.closed = True
        self._level.leave()
        self.shorten_timeout()
        is_last = False
        for shard in self.shards:
            with contextlib.suppress(HogwildError):  # the server will notice by itself
                if shard.worker:
                    shard.send_edits()
                    shard.seq += 1
                    is_last = shard.call(m.Leave(model=self.name, is_last=is_last)).alone
            shard.transport.detach()
            shard.connection.close()
        if self._threads:
            self._threads.close()


def _reached(shards: Sequence[ShardClient]) -> tuple[int, ...]:
    known = tuple(changes for shard in shards if (changes := shard.changes) is not None)
    return known if len(known) == len(shards) else ()


def _cancel(shards: Sequence[ShardClient], cancelled: bool) -> None:
    for shard in shards:
        shard.connection.cancelled = cancelled
