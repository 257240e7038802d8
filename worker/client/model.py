"""A worker's requests about one model, to all of its shards. Tensors are named by their index on the server."""

import contextlib
import copy
import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np

from hogwild.protocol import messages as m
from hogwild.protocol import shards
from hogwild.protocol.edits import Change
from hogwild.protocol.entries import Clipping
from hogwild.protocol.errors import AbsentError, HogwildError, MismatchError
from hogwild.protocol.lookups import Lookup
from hogwild.protocol.model import ModelSpec, differences, locate, mismatch
from hogwild.protocol.outline import Outline
from hogwild.protocol.payload import as_bytes, padded, total_size
from hogwild.protocol.rules import Options
from hogwild.protocol.staleness import Policy
from hogwild.worker.client import queries
from hogwild.worker.client.shard import ShardClient, Transfer, Transport, Values, same_tensors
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
        self, endpoints: Sequence[str], name: str, timeout: float, transports: Callable[[], list[Transport]]
    ) -> None:
        self.endpoints, self.name, self.timeout = endpoints, name, timeout
        self.shards = [
            ShardClient(endpoint, name, index, timeout, transports()) for index, endpoint in enumerate(endpoints)
        ]
        self._first = self.shards[0]
        self._threads = (
            ShardThreads(len(endpoints), functools.partial(_cancel, self.shards)) if len(endpoints) > 1 else None
        )
        for shard in self.shards if self._threads else ():
            shard.reached = functools.partial(_reached, self.shards)
        self.lock = threading.RLock()  # callers hold it, since a socket takes one thread at a time
        self.busy = False  # true during a request, to detect re-entry from a signal handler
        self.closed, self._process = False, _process
        self.has_unread_changes = False  # `refresh` has seen a change that no push made. A pull clears this
        self._has_stopped = False  # `stop` was called during a request, whose reply will not say so
        self._servers: tuple[str, ...] = ()  # their ids, if there are several
        self._has_ended = False  # no worker is connected, so a reader sees any final edit
        self.server = ""  # the first server's id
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
            raise HogwildError("this optimizer is closed")

    @property
    def is_temporary(self) -> bool:
        """Whether the model is deleted when its last worker leaves."""
        return self._first.temporary

    @property
    def version(self) -> int:
        return self._first.version

    @property
    def stopped(self) -> bool:
        return self._first.stopped or self._has_stopped

    @property
    def is_undone(self) -> bool:
        return any(shard.is_undone for shard in self.shards)

    @property
    def policy(self) -> Policy:
        return self._first.policy

    def _exclusively(self, call: Callable[[Argument], Result], argument: Argument) -> Result:
        if self.busy:
            raise HogwildError(FROM_A_HANDLER)
        self.busy = True
        try:
            return call(argument)
        finally:
            self.busy = False

    def _each(self, work: Callable[[ShardClient], Result], writes: bool = False) -> list[Result]:
        """Runs `work` on all shards at once. If it `writes`, it reaches them all even if the caller is interrupted."""
        if self._threads is None:
            return [self._exclusively(work, self._first)]
        run = functools.partial(self._threads.run, finishes=writes)
        return self._exclusively(run, [functools.partial(work, shard) for shard in self.shards])

    def _request(self, message: m.ModelRequest) -> Any:
        return self._exclusively(self._first.request, message)

    def _describe(self) -> list[m.Description]:
        found = self._each(ShardClient.describe)
        servers = tuple(description.server for description in found)
        if len(set(servers)) < len(servers):
            raise MismatchError("the list of addresses names the same server twice")
        self.server = servers[0]
        self._servers = servers if len(servers) > 1 else ()
        for shard, description in zip(self.shards, found, strict=True):
            self._check_shards(shard, description)
        return found

    def _check_shards(self, shard: ShardClient, found: m.Description) -> None:
        if found.spec is None or found.spec.shards == self._servers:
            return
        expected = found.spec.shards or (found.server,)
        if len(expected) != len(self.shards):
            problem = f"address lists {len(self.shards)}"
        elif set(expected) == set(self._servers):
            order = ",".join(self.shards[self._servers.index(server)].connection.endpoint for server in expected)
            problem = f"the addresses are in the wrong order; it is {order}"
        else:
            unknown = next(one for one, id_ in zip(self.shards, self._servers, strict=True) if id_ not in expected)
            problem = f"{unknown.connection.endpoint} is not one of them"
        raise MismatchError(
            f"model {self.name!r} at {shard.connection.endpoint} is held by {len(expected)} shard(s), but {problem}"
        )

    def check_versions(self, even_in_use: bool) -> None:
        """Refuses shards of which one has gone back to a checkpoint. A worker that was there would move it forward."""
        found = self._describe() if self._threads else []
        if not all(each.spec for each in found) or (any(each.in_use for each in found) and not even_in_use):
            return
        if shards.version_mismatch(self.name, found) and (
            problem := shards.version_mismatch(self.name, found, self._describe())
        ):
            raise MismatchError(f"{problem}. If no worker is left to bring it up to date: {shards.TO_MATCH}")

    def stored_spec(self) -> ModelSpec | None:
        """Returns the model's spec, if it has been registered."""
        return self._describe()[0].spec

    def describe_other(self, name: str) -> m.Description:
        """Another model, as the first shard has it."""
        found: m.Description = self._exclusively(self._first.connection.call, m.Describe(model=name))
        return found

    def refresh(self) -> None:
        if self.busy:  # the interrupted request depends on everything but `states`
            found = [shard.connection.call_aside(m.Describe(model=self.name)) for shard in self.shards]
            self.states = _states_on_all(found)
        else:
            self._adopt(self._describe())

    def _adopt(self, found: Sequence[m.Description]) -> None:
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
            self.has_unread_changes |= shard.known_revision != description.revision
            shard.revision = shard.known_revision = description.revision
        self.rewritten = {index for description in found for index in description.rewritten}
        self._has_ended = not any(description.in_use for description in found)
        self.live = {index for description in found for index in description.live}
        self.states, self.epoch = _states_on_all(found), found[0].epoch

    def agree(self, own: ModelSpec, values: Values) -> list[int]:
        """Registers the tensors of `own` that the servers lack. Returns each tensor's index in the shared model.

        `values` gives their weights, by their positions in `own`.
        """
        found = self._describe()
        self._check_none_is_empty(found)
        while True:
            for description in found:
                if description.spec and (problems := differences(description.spec, own)):
                    raise mismatch(
                        self.name, problems, "Use another name= for another model, or fresh=True to replace this one"
                    )
            target = found[0].spec or msgspec.structs.replace(own, shards=self._servers)
            indices = locate(target, own.tensors, own.positional)
            new = tuple(tensor for tensor, index in zip(own.tensors, indices, strict=True) if index is None)
            if not new and all(d.spec and len(d.spec.tensors) >= len(target.tensors) for d in found):
                break
            target = msgspec.structs.replace(target, tensors=target.tensors + new, added=target.added + len(new))
            by_index = _by_index(locate(target, own.tensors, own.positional), values)
            # The first shard settles a race between different models, and the others follow it.
            if new or not found[0].spec:
                found[0] = self._first.register(target, found[0], by_index)
                self._check_shards(self._first, found[0])
            else:
                found = self._each(functools.partial(_register, target, found, by_index))
        self._adopt(found)
        tables = {index for index, tensor in enumerate(self.spec.tensors) if tensor.init}
        remote = {index for index, tensor in zip(indices, own.tensors, strict=True) if tensor.init}
        for shard in self.shards:
            shard.values, shard.looks_up = _by_index(indices, values), bool(tables) and tables <= remote
        return [index for index in indices if index is not None]

    def _check_none_is_empty(self, found: Sequence[m.Description]) -> None:
        """A shard may lack the model while that is being registered, but not once anyone has pushed."""
        holders = [shard for shard, description in zip(self.shards, found, strict=True) if description.spec]
        if not 0 < len(holders) < len(self.shards):
            return
        models = (shard.connection.call_aside(m.Status()).info["models"] for shard in holders)
        if not (version := max(each.get(self.name, {}).get("version", 0) for each in models)):
            return
        for shard, description in zip(self.shards, self._describe(), strict=True):
            if not description.spec:
                raise MismatchError(
                    f"shard {shard.index}, at {shard.connection.endpoint}, has lost its part of model {self.name!r},"
                    f" which the others hold at version {version}. Start it on a folder that has its checkpoints, or"
                    " start the model again with fresh=True"
                )

    def join(self, staleness: str | None, pushed: Sequence[int]) -> None:
        self._each(lambda shard: shard.join(staleness, sum(padded(shard.shard_spec.nbytes[index]) for index in pushed)))

    def transfer(
        self, entries: np.ndarray, groups: tuple[Options, ...] | None = None, clipping: Clipping | None = None,
        lookups: Sequence[Lookup] = (),
    ) -> m.Done:  # fmt: skip
        """Pushes, or with no groups pulls. The reply says if a push was dropped, or left its lookups unread.

        The same array of entries may come again only if nothing but its SOURCE column has changed.
        """
        if self._threads is None:
            return self._exclusively(self._first.transfer, Transfer(entries, groups, clipping, lookups))
        if self.busy:  # and the interrupted request is using the entries below
            raise HogwildError(FROM_A_HANDLER)
        if entries is not self._divided:
            self._parts, self._divided = [ShardEntries(entries, shard.shard_spec) for shard in self.shards], entries
        divided = ShardLookups(lookups, [shard.shard_spec for shard in self.shards])
        transfers = [
            Transfer(part.current(), groups, clipping, own)
            for part, own in zip(self._parts, divided.parts, strict=True)
        ]
        done = self._each(lambda shard: shard.transfer(transfers[shard.index]), writes=groups is not None)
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

    def top_k(self, index: int, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """For each query, up to `k` scores from each shard, and their ids. They are in no order."""

        def search(shard: ShardClient) -> tuple[np.ndarray, np.ndarray]:
            ids, scores = np.empty((len(queries), k), np.int64), np.empty((len(queries), k), np.float32)
            message = m.TopK(model=self.name, tensor=index, queries=len(queries), k=k)
            done = shard.request(message, [as_bytes(queries)], [as_bytes(ids), as_bytes(scores)])
            return scores[:, : done.rows], ids[:, : done.rows]

        scores, ids = zip(*self._each(search), strict=True)
        return np.concatenate(scores, axis=1), np.concatenate(ids, axis=1)

    def rows(self, index: int) -> int:
        """Returns how many rows a table has."""
        return sum(self._each(lambda shard: shard.request(m.TopK(model=self.name, tensor=index, queries=0, k=0)).rows))

    def caught_up(self) -> bool:
        """Notes that the worker's weights are as of the last reply. Its next push's staleness counts from there.

        Returns whether something other than a push has changed the model since the last pull.
        """
        outdated = self.has_unread_changes
        for shard in self.shards:
            shard.based_on, shard.holds_copy = shard.version, True
            outdated |= shard.revision != shard.known_revision
        return outdated

    def fetch(self, arrays: Arrays) -> tuple[int, ...]:
        """Fills the arrays, and returns every tensor's step count."""
        aside = self.busy

        def fetch(shard: ShardClient) -> Any:
            into = [shard.own_part(key, values) for key, values in arrays.items()]
            message = m.Fetch(model=self.name, arrays=tuple(arrays), final=self._has_ended and not shard.worker)
            return shard.connection.call_aside(message, into) if aside else shard.request(message, into=into)

        return tuple((list(map(fetch, self.shards)) if aside else self._each(fetch))[0].steps)

    def store(
        self, arrays: Arrays, steps: Mapping[int, int], initial: bool = False, load: int = 0,
        unbounded: Sequence[int] = (),
    ) -> m.Done:  # fmt: skip
        """If `initial`, it is dropped once anything has been pushed."""

        def store(shard: ShardClient, initial: bool) -> m.Done:
            sent = {} if initial and shard.version else arrays  # it will be dropped, so only its hash matters
            pieces = [shard.own_part(key, values) for key, values in sent.items()]
            message = m.Store(
                model=self.name, arrays=tuple(sent), steps=tuple(steps.items()), initial=initial, load=load,
                unbounded=tuple(unbounded),
            )  # fmt: skip
            return shard.store(message, pieces)

        if not initial:
            return self._each(lambda shard: store(shard, False), writes=True)[0]
        if not (done := self._exclusively(lambda first: store(first, True), self._first)).dropped:  # it decides for all
            self._each(lambda shard: shard is self._first or store(shard, False), writes=True)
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
        self._each(ShardClient.send_edits, writes=True)

    def arrange(self, outline: Outline, initial: bool) -> None:
        self._request(m.Arrange(model=self.name, outline=outline, initial=initial))

    def outline(self, extras: bool = False) -> Outline:
        found: m.Outlined = self._request(m.Inspect(model=self.name, extras=extras))
        return found.outline

    def report(self, **fields: Any) -> m.Progress:
        progress: m.Progress = self._request(m.Report(model=self.name, **fields))
        return progress

    def census(self, made: int, every: int, since: int) -> m.Counted:
        counted: m.Counted = self._request(m.Census(model=self.name, made=made, every=every, since=since))
        return counted

    def progress_aside(self) -> m.Progress:
        progress: m.Progress = self._first.connection.call_aside(m.Report(model=self.name))
        self._first.stopped |= progress.stopped
        return progress

    def stop(self) -> None:
        if self.busy:
            for shard in self.shards:
                shard.connection.call_aside(m.Report(model=self.name, stop=True))
            self._has_stopped = True
        else:
            self._each(lambda shard: shard.request(m.Report(model=self.name, stop=True)), writes=True)

    def _status(self) -> dict[str, Any]:
        reply: m.Info = self._exclusively(self._first.connection.call, m.Status())
        return reply.info

    def is_alone(self) -> bool:
        """Whether no other worker is connected. A silent one counts as connected."""
        counted: m.Counted = self._request(m.Census(model=self.name))
        return counted.alone

    def comes_after_all_have_left(self) -> bool:
        """Whether other workers joined this model before this one, and all of them have left."""
        if not (number := self._first.number):
            return False
        workers = self._status()["models"].get(self.name, {}).get("workers", ())
        return not any(worker["heard"] and worker["number"] < number for worker in workers)

    def began_with_its_job(self) -> bool:
        """Whether a launcher or a script started the server, and the model is no older than it."""
        info = self._status()
        return bool(info["server"]["parent"]) and not info["models"].get(self.name, {}).get("inherited")

    def check_in(self) -> None:
        """Rejoins any server that has been restored, and offers it this worker's weights."""
        self._each(lambda shard: shard.request(m.Report(model=self.name)))

    def has_every_push(self) -> bool:
        """Whether this worker's weights are as of the newest version, on every shard."""
        self.check_in()
        return all(shard.version == shard.based_on for shard in self.shards)

    def is_restored_aside(self) -> bool:
        """Whether a server has been restored, and this worker has yet to rejoin it."""
        return any(
            shard.connection.call_aside(m.Describe(model=self.name)).epoch != shard.epoch for shard in self.shards
        )

    def checkpoint(self, tag: str | None) -> None:
        def each(message: m.Message) -> list[m.Info]:
            if self.busy:
                return [shard.connection.call_aside(message) for shard in self.shards]
            return self._each(lambda shard: shard.connection.call(copy.copy(message)))  # which gives it an id

        message = m.Checkpoint(tag=tag, model=None if tag is None else self.name)
        queries.save_together(self._first.connection.call_aside, each, len(self.shards), message)

    def shorten_timeout(self) -> None:
        """Shortens the timeout, so that a dead server does not delay an exit for long."""
        for shard in self.shards:
            shard.connection.timeout = min(shard.connection.timeout, _CLOSING_SECONDS)

    def close(self) -> None:
        if not self.usable:
            return
        self.closed = True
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


def _states_on_all(found: Sequence[m.Description]) -> set[tuple[int, str]]:
    return set.intersection(*(set(description.states) for description in found))


def _reached(shards: Sequence[ShardClient]) -> tuple[int, ...]:
    known = tuple(changes for shard in shards if (changes := shard.changes) is not None)
    return known if len(known) == len(shards) else ()


def _cancel(shards: Sequence[ShardClient], cancelled: bool) -> None:
    for shard in shards:
        shard.connection.cancelled = cancelled


def _register(spec: ModelSpec, found: Sequence[m.Description], values: Values, shard: ShardClient) -> m.Description:
    return shard.register(spec, found[shard.index], values)


def _by_index(indices: Sequence[int | None], values: Values) -> Values:
    positions = {index: position for position, index in enumerate(indices)}

    def by_index(index: int) -> np.ndarray:
        if index not in positions:
            raise MismatchError(f"a server lacks tensor {index}, which this worker does not have either")
        return values(positions[index])

    return by_index
