"""A worker's requests about one model, to all of its shards. Tensors are named by their index on the server."""

import concurrent.futures
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np

from hogwild.protocol import messages as m
from hogwild.protocol.edits import Change
from hogwild.protocol.entries import Clipping
from hogwild.protocol.errors import AbsentError, HogwildError, MismatchError, ProtocolError
from hogwild.protocol.model import ModelSpec, differences, locate, mismatch
from hogwild.protocol.outline import Outline
from hogwild.protocol.payload import padded
from hogwild.protocol.rules import Options
from hogwild.protocol.staleness import Policy
from hogwild.worker.client.portion import Portion
from hogwild.worker.client.shard import ShardClient, Transport, Values, same_tensors

Result = TypeVar("Result")
Arrays = Mapping[tuple[int, str], np.ndarray]  # whole and flat, by tensor index and array name

_PARTING_SECONDS = 2.0


class ModelClient:
    def __init__(
        self, endpoints: Sequence[str], name: str, timeout: float, transports: Callable[[], list[Transport]]
    ) -> None:
        self.name = name
        self.shards = [
            ShardClient(endpoint, name, index, timeout, transports()) for index, endpoint in enumerate(endpoints)
        ]
        self._first = self.shards[0]
        self._threads = concurrent.futures.ThreadPoolExecutor(len(endpoints), "hogwild-shard")
        self._servers: tuple[str, ...] = ()  # their ids, if there are several
        self.server = ""  # the first one's
        self._divided: np.ndarray | None = None
        self._portions: list[Portion] = []

    @property
    def version(self) -> int:
        return self._first.version

    @property
    def stopped(self) -> bool:
        return self._first.stopped

    @property
    def policy(self) -> Policy:
        return self._first.policy

    def _each(self, work: Callable[[ShardClient], Result]) -> list[Result]:
        """On all shards at once."""
        if len(self.shards) == 1:
            return [work(self._first)]
        try:
            others = [self._threads.submit(work, shard) for shard in self.shards[1:]]
        except RuntimeError:  # the interpreter is exiting, and starts no more threads
            return [work(shard) for shard in self.shards]
        try:
            return [work(self._first), *(other.result() for other in others)]
        except BaseException:
            for shard in self.shards:
                shard.connection.cancelled = True
            concurrent.futures.wait(others)  # they hold pointers into the caller's tensors
            for shard in self.shards:
                shard.connection.cancelled = False
            raise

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
            stranger = next(one for one, id_ in zip(self.shards, self._servers, strict=True) if id_ not in expected)
            problem = f"{stranger.connection.endpoint} is not one of them"
        raise MismatchError(
            f"model {self.name!r} at {shard.connection.endpoint} is held by {len(expected)} shard(s), but {problem}"
        )

    def refresh(self) -> bool:
        """Returns whether anything but a push has changed the model, which no reply will now say."""
        known = [shard.known_revision for shard in self.shards]
        self._adopt(self._describe())
        return known != [shard.known_revision for shard in self.shards]

    def _adopt(self, found: Sequence[m.Description]) -> None:
        specs = []
        for shard, description in zip(self.shards, found, strict=True):
            if description.spec is None:
                raise AbsentError(f"the server at {shard.connection.endpoint} has no model {self.name!r}")
            specs.append(description.spec)
        self.spec = min(specs, key=lambda spec: len(spec.tensors))  # another worker may be appending
        if not all(same_tensors(spec.tensors, self.spec.tensors) for spec in specs):
            raise MismatchError(f"the shards hold different models under the name {self.name!r}")
        for shard, description in zip(self.shards, found, strict=True):
            shard.adopt(self.spec)
            shard.revision = shard.known_revision = description.revision
        self.live = {index for description in found for index in description.live}
        self.states = set.intersection(*(set(description.states) for description in found))

    def agree(self, own: ModelSpec, values: Values) -> list[int]:
        """Registers what the servers lack of `own`, whose weights `values` gives by position.

        Returns each tensor's index in the shared model.
        """
        found = self._describe()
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
        for shard in self.shards:
            shard.values = _by_index(indices, values)
        return [index for index in indices if index is not None]

    def join(self, staleness: str | None, pushed: Sequence[int]) -> None:
        self._each(lambda shard: shard.join(staleness, sum(padded(shard.share.nbytes[index]) for index in pushed)))

    def transfer(
        self, entries: np.ndarray, groups: tuple[Options, ...] | None = None, clipping: Clipping | None = None
    ) -> bool:
        """Pushes, or with no groups pulls. Returns whether the push was dropped as stale.

        What follows from an array of entries is kept, so one that comes again may differ only in its SOURCE column.
        """
        if len(self.shards) == 1:
            return self._first.transfer(entries, groups, clipping).dropped
        if entries is not self._divided:
            self._portions, self._divided = [Portion(entries, shard.share) for shard in self.shards], entries
        portions = [portion.current() for portion in self._portions]
        return self._each(lambda shard: shard.transfer(portions[shard.index], groups, clipping))[0].dropped

    @property
    def missed(self) -> int:
        """The pushes that the worker has heard of, but that its weights do not have."""
        return self._first.version - self._first.based_on

    def caught_up(self) -> bool:
        """Notes that the worker's weights are as of the last reply. Its next push's staleness counts from there.

        Returns whether something other than a push has changed the model since `refresh`.
        """
        outdated = False
        for shard in self.shards:
            shard.based_on = shard.version
            outdated |= shard.revision != shard.known_revision
        return outdated

    def fetch(self, arrays: Arrays) -> tuple[int, ...]:
        """Fills the arrays, and returns every tensor's step count."""

        def fetch(shard: ShardClient) -> m.Done:
            into = [shard.held(index, values) for (index, _), values in arrays.items()]
            return shard.persist(lambda: shard.call(m.Fetch(model=self.name, arrays=tuple(arrays)), into=into))

        return self._each(fetch)[0].steps

    def store(self, arrays: Arrays, steps: Mapping[int, int], initial: bool) -> bool:
        """Returns False if `initial` and something has been pushed already."""

        def store(shard: ShardClient, initial: bool) -> m.Done:
            pieces = [shard.held(index, values) for (index, _), values in arrays.items()]
            size = sum(padded(len(piece)) for piece in pieces)
            message = m.Store(
                model=self.name, arrays=tuple(arrays), steps=tuple(steps.items()), initial=initial, size=size
            )
            return shard.persist(lambda: shard.call(message, lambda: pieces))

        if store(self._first, initial).dropped:  # the first shard decides for all
            return False
        self._each(lambda shard: shard is self._first or store(shard, False))
        return True

    def edit(self, changes: Sequence[Change]) -> None:
        """Overwrites some elements, or refuses them all."""
        for change in changes:
            change.check_values(self.spec.tensors[change.tensor])

        def edit(shard: ShardClient) -> m.Done:
            parts = [change.part(shard.share.rows[change.tensor]) for change in changes]
            pieces = [piece for part in parts for piece in part.pieces()]
            size = sum(padded(len(piece)) for piece in pieces)
            message = m.Edit(model=self.name, edits=tuple(part.header() for part in parts), size=size)
            return shard.persist(lambda: shard.call(message, lambda: pieces))

        self._each(edit)

    def arrange(self, outline: Outline, initial: bool) -> None:
        self._first.persist(lambda: self._first.call(m.Arrange(model=self.name, outline=outline, initial=initial)))

    def outline(self, extras: bool = False) -> Outline:
        try:
            found: m.Outlined = self._first.persist(lambda: self._first.call(m.Inspect(model=self.name, extras=extras)))
        except ProtocolError:  # a server of the first release keeps none
            return Outline()
        return found.outline

    def report(self, **fields: Any) -> m.Progress:
        def report(shard: ShardClient, **fields: Any) -> m.Progress:
            return shard.persist(lambda: shard.call(m.Report(model=self.name, **fields)))

        if fields.get("stop"):
            return self._each(lambda shard: report(shard, stop=True))[0]
        return report(self._first, **fields)

    def _present(self) -> list[dict[str, Any]]:
        model = self._first.connection.call(m.Status()).info["models"].get(self.name)
        return [worker for worker in model["workers"] if worker.get("heard", True)] if model else []

    def pushing_workers(self) -> int:
        """Those present that have ever pushed."""
        return sum(worker["pushes"] > 0 for worker in self._present())

    def comes_after_all_have_left(self) -> bool:
        """Whether others had this model before, and none of them is still here."""
        number = self._first.number
        return number > 0 and not any(worker["number"] < number for worker in self._present())

    def began_with_its_job(self) -> bool:
        """Whether the server is a job's own, and the model is no older than it."""
        info = self._first.connection.call(m.Status()).info
        return bool(info["server"].get("job")) and not info["models"].get(self.name, {}).get("inherited")

    def checkpoint(self, tag: str | None) -> None:
        self._each(lambda shard: shard.connection.call(m.Checkpoint(tag=tag, model=None if tag is None else self.name)))

    def hurry(self) -> None:
        """On the way out, a dead server is not worth the full timeout."""
        for shard in self.shards:
            shard.connection.timeout = min(shard.connection.timeout, _PARTING_SECONDS)

    def close(self) -> None:
        self.hurry()
        for shard in self.shards:
            try:
                if shard.worker:
                    shard.seq += 1
                    shard.call(m.Leave(model=self.name))
            except HogwildError:
                pass  # the server will notice by itself
            shard.transport.detach()
            shard.connection.close()
        self._threads.shutdown(wait=False)


def _register(spec: ModelSpec, found: Sequence[m.Description], values: Values, shard: ShardClient) -> m.Description:
    return shard.register(spec, found[shard.index], values)


def _by_index(indices: Sequence[int | None], values: Values) -> Values:
    positions = {index: position for position, index in enumerate(indices)}

    def by_index(index: int) -> np.ndarray:
        if index not in positions:
            raise MismatchError(f"a server lacks tensor {index}, which this worker does not have either")
        return values(positions[index])

    return by_index
