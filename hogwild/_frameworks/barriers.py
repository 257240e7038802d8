"""The waits that a script asks its framework for: barriers, and `main_process_first()`.

A worker waits until the others have come at least as far, so one that is restarted or late passes whatever the job has
passed. How far is a *place*: the fits that it has begun and ended, its point in the fit, and its barriers since then.
A worker that is restarted from an epoch in its own file has skipped some barriers, so it goes by its shared loops.
"""

import collections
import contextlib
import functools
import hashlib
import inspect
import os
import socket
import time
import traceback
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from hogwild._frameworks.polling import pause
from hogwild.protocol import limits
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.messages import Arrive, GetValue, OfValue, SetValue
from hogwild.protocol.payload import padded
from hogwild.worker import job, worker_status
from hogwild.worker.client.connection import Connection, Pieces
from hogwild.worker.discovery import environment, hosting
from hogwild.worker.share.feed import Feed
from hogwild.worker.share.loop_counts import has_skipped_loops, loops_made
from hogwild.worker.warn import failing_the_job

Point = tuple[int, int, int]  # an epoch, a step in it, and how far it is with that step
_Places = dict[int, tuple[int, ...]]

_HAS_COME, _HAS_SHARED, _HAS_LEFT = range(3)
_UNCOUNTED = 1 << 48  # above any count of barriers, so that it replaces the one from before the restart
_WAIT_SECONDS = 1800.0  # as torch.distributed's barrier does
_SERVER_SECONDS = 60.0
_BETWEEN_STEPS = (
    "a barrier cannot be used between two shared steps, since the workers do not make the same ones. Move it to where"
    " the model is evaluated or saved, to the start or the end of an epoch, or out of the training"
)


def _is_before(theirs: tuple[int, ...], ours: tuple[int, ...]) -> bool:
    """By the count of barriers where both have one, since a worker that only evaluates makes no loops."""
    if theirs and _UNCOUNTED in (theirs[4], ours[4]):
        return theirs[:4] + theirs[5:] < ours[:4] + ours[5:]
    return theirs[:5] < ours[:5]


@functools.cache
def _connection(endpoint: str, pid: int) -> Connection:
    """It stays open, which is how the server tells jobs apart if they have no id."""
    return Connection(endpoint, _SERVER_SECONDS)


class _Barriers:
    def __init__(self) -> None:
        self._endpoint, self.stage = "", 0
        self._blocks: collections.Counter[str] = collections.Counter()
        self.move_to((-1, 0, 0))

    def use_server(self, endpoint: str) -> None:
        self._endpoint = endpoint

    def next_stage(self) -> None:
        """As a fit begins, and as it ends."""
        self.stage += 1
        self.move_to((-1, 0, 0))

    def move_to(self, point: Point | None) -> None:
        """None among shared steps."""
        self._point, self._calls = point, 0
        self._loops, self._calls_since_loop = loops_made(), 0

    def tell_others(self) -> None:
        """Before it waits for something else, so that nobody waits for it at a barrier that it has had no call for."""
        if self._point and job.workers() > 1:
            self._arrive("everyone", self._place())

    def _place(self, progress: int = _HAS_COME) -> tuple[int, ...]:
        assert self._point
        epoch, step, phase = self._point
        count = _UNCOUNTED if job.current().restarted and has_skipped_loops() else 3 * self._calls + progress
        return self.stage, epoch + 1, step, phase, count, self._loops, self._calls_since_loop, progress

    def wait_for_everyone(self, feeds: list[Feed]) -> None:
        """`feeds` are those of the script's own optimizers, which then have all that was pushed or edited before it."""
        if self._point is None or any(each.is_inside for each in feeds):
            raise HogwildError(_BETWEEN_STEPS)
        for each in feeds:
            self.use_server(each.client.endpoints[0])
            each.flush()
        self._calls += 1
        self._calls_since_loop = 1 + self._calls_since_loop * (self._loops == loops_made())
        self._loops = loops_made()
        self._wait_for_all(self._place())
        if feeds:
            for each in feeds:  # only now, so that no worker makes the same edit on top of another's
                each.share_at_barrier()
            self._wait_for_all(self._place(_HAS_SHARED))
            for each in feeds:
                each.pull_after_barrier()
        if job.rank():
            self._arrive("everyone", self._place(_HAS_LEFT))
        else:  # its end may be the server's
            self._wait_for_all(self._place(_HAS_LEFT))

    @property
    def is_at_a_meeting(self) -> bool:
        """A point that every worker comes to."""
        return self._point is not None

    def all_gather(self, value: bytes) -> dict[int, bytes]:
        """By rank. A restarted worker gets the value that it had offered here, if it had."""
        own, place = job.rank(), self._place()
        if not (job.current().restarted and self._value_of(own, place)):
            self.set_value("all_gather", zlib.compress(msgspec.msgpack.encode((place, value)), 1))
        self.wait_for_everyone([])
        found = {rank: self._value_of(rank, place) for rank in range(job.workers())}
        self.wait_for_everyone([])  # so that none is replaced before all have it
        return {rank: each for rank, each in found.items() if each}

    def _value_of(self, rank: int, place: tuple[int, ...]) -> bytes:
        """Empty unless it was offered at that place, or later in the same epoch."""
        if not (packed := self.get_value("all_gather", rank)):
            return b""
        its_place, value = msgspec.msgpack.decode(zlib.decompress(packed), type=tuple[tuple[int, ...], bytes])
        return value if its_place >= place and its_place[:2] == place[:2] else b""

    def set_value(self, name: str, value: bytes, at: int = 0) -> int:
        """Returns the length that the server now has."""
        message = SetValue(name=name, rank=job.rank(), at=at, size=padded(len(value)))
        return int(self._call(message, lambda: [value]).length)

    def get_value(self, name: str, rank: int) -> bytearray:
        value = bytearray()
        while True:
            length = self._call(GetValue(name=name, rank=rank, room=len(value)), into=[memoryview(value)]).length
            if length <= len(value):
                return value[:length]
            value = bytearray(length)

    def _wait_for_all(self, place: tuple[int, ...]) -> None:
        def absent(places: _Places) -> list[int]:
            return [rank for rank in range(job.workers()) if _is_before(places.get(rank, ()), place)]

        if missing := self._wait("everyone", place, absent, _WAIT_SECONDS):
            ended = list(filter(worker_status.end_of, missing))
            how = f"worker {ended[0]} has ended" if ended else f"worker {missing[0]} has taken {_WAIT_SECONDS:g} s"
            raise failing_the_job(
                f"worker {job.rank()} is at a barrier, and {how} without coming to it. Have every worker call it, or"
                " remove it"
            )

    @contextlib.contextmanager
    def main_process_first(self, local: bool, seconds: float = _WAIT_SECONDS) -> Iterator[None]:
        """The others wait until the first worker, of the job or of their machine, has left the block at this line."""
        here = job.current()
        lines = (f"{frame.f_code.co_name}:{line}" for frame, line in traceback.walk_stack(inspect.currentframe()))
        self._blocks[block := hashlib.sha256(ascii(list(lines)).encode()).hexdigest()[:16]] += 1
        count, of_machine = (self._blocks[block],), f"{block} {socket.gethostname()}"
        is_first = not (here.local_rank if local else here.rank)

        def absent(places: _Places) -> list[int]:
            return [] if max(places.values(), default=()) >= count else [0]

        if is_first:
            self._arrive(block, ())  # any server that it is to start must be there while the others wait
        else:
            name = of_machine if local and here.rank != here.local_rank else block
            # If rank 0 has ended, it has taken another way through the script.
            if self._wait(name, (), absent, seconds) and not worker_status.end_of(0):
                raise HogwildError(
                    f"worker {here.rank} has waited {seconds:g} s in main_process_first() for the first worker. Have"
                    " every worker enter that block, or prepare the data before the job"
                )
        yield
        for name in [of_machine, *[block] * (here.rank == 0)] if is_first else ():
            self._arrive(name, count)

    def _wait(
        self, name: str, place: tuple[int, ...], absent: Callable[[_Places], list[int]], seconds: float
    ) -> list[int]:
        """Returns the ranks that are still absent."""
        began, ended = time.monotonic(), set[int]()
        while (missing := absent(self._arrive(name, place))) and ended.isdisjoint(missing):
            if time.monotonic() - began > seconds:
                break
            ended = set(filter(worker_status.end_of, missing))  # one may have come just before, so this asks again
            pause(began)
        return missing

    def _arrive(self, name: str, place: tuple[int, ...]) -> _Places:
        places: _Places = self._call(Arrive(barrier=name, rank=job.rank(), place=place)).places
        return places

    @property
    def job_name(self) -> str:
        return (found := hosting.job_id(job.current())) and f"{found}.{job.requeues()}"[-limits.NAME_LENGTH :]

    def _call(
        self, message: Arrive | OfValue, pieces: Pieces | None = None, into: list[memoryview] | None = None
    ) -> Any:
        endpoint = self._endpoint or environment.endpoints(None, _WAIT_SECONDS, start=True)[0]
        message.job = self.job_name
        return _connection(endpoint, os.getpid()).call(message, pieces, into)


barriers = _Barriers()
