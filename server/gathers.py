"""Holds the last value that each worker of a job has offered the others, for a collective such as `all_gather`.

The values are kept in the arena, since a worker will not offer one again to a restarted server.
"""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from hogwild.engine.memory import replace_file
from hogwild.protocol.messages import GetValue, SetValue, Value
from hogwild.protocol.payload import padded
from hogwild.server.net.endpoint import Peer, Request


class Gathers:
    def __init__(self, arena: Path, connected: Callable[[Peer], bool]) -> None:
        self._root, self._connected = arena / "gathers-1", connected
        self._folders: dict[Peer, Path] = {}  # of the jobs that are running

    def _file(self, job: str, rank: int) -> Path:
        return self._root / hashlib.sha256(job.encode()).hexdigest() / str(rank)

    def set_value(self, request: Request, message: SetValue) -> None:
        file = self._file(message.job, message.rank)
        self._folders = {peer: each for peer, each in self._folders.items() if self._connected(peer)}
        self._folders[request.peer] = file.parent
        for each in set(self._root.glob("*")).difference(self._folders.values()):
            shutil.rmtree(each)
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        replace_file(file, request.content.tobytes())
        request.reply(Value())

    def get_value(self, request: Request, message: GetValue) -> None:
        file = self._file(message.job, message.rank)
        length = padded(file.stat().st_size) if file.exists() else 0
        if 0 < length <= message.room:
            request.reply(Value(length=length, size=length), [file.read_bytes()])
        else:
            request.reply(Value(length=length))
