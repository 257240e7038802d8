"""How far each worker of a job has come through its barriers. The workers ask until the others are as far.

Places only rise, so a restarted worker passes the barriers that the job has passed. They are kept in the arena, since a
worker that is past one will not say so again to a restarted server.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from hogwild.engine.memory import replace_file
from hogwild.protocol import limits
from hogwild.protocol.messages import Arrive, Arrived
from hogwild.server.net.endpoint import Peer, Request

_FORMAT = 1
_Value = TypeVar("_Value")


class _Stored(msgspec.Struct):
    format: int
    places: dict[str, dict[str, dict[int, tuple[int, ...]]]]  # by job, barrier and rank; the last to change is last


class Arrivals:
    def __init__(self, arena: Path, connected: Callable[[Peer], bool]) -> None:
        self._path, self._connected = arena / "arrivals.json", connected
        self._stored = _Stored(_FORMAT, {})
        self._without_id: set[Peer] = set()
        with contextlib.suppress(FileNotFoundError):
            self._stored = msgspec.json.decode(self._path.read_bytes(), type=_Stored)

    def arrive(self, request: Request, message: Arrive) -> None:
        jobs = self._stored.places
        if not message.job and request.peer not in self._without_id:
            # With no id to tell jobs apart, one is over when none of its workers is connected.
            if not (others := set(filter(self._connected, self._without_id))):
                jobs.pop("", None)
            self._without_id = {request.peer, *others}
        places = jobs.get(message.job, {}).get(message.barrier, {})
        if message.place > places.get(message.rank, ()):
            places[message.rank] = message.place
            _put_last(jobs, message.job, barriers := jobs.get(message.job, {}), limits.BARRIER_JOBS)
            _put_last(barriers, message.barrier, places, limits.BARRIERS)
            with contextlib.suppress(FileNotFoundError):  # the arena has been wiped, which the server reports itself
                replace_file(self._path, msgspec.json.encode(self._stored))
        request.reply(Arrived(places=places))


def _put_last(recent: dict[str, _Value], key: str, value: _Value, most: int) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > most:
        del recent[next(iter(recent))]
