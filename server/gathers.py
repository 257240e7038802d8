"""Holds the values that a job's workers offer one another, as for `all_gather`, or keep for their own restarts.

The values are kept in the arena, since a worker will not offer one again to a restarted server.
"""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from hogwild.engine.memory import replace_file
from hogwild.protocol.messages import GetValue, OfValue, SetValue, Value
from hogwild.protocol.payload import padded
from hogwild.server.net.endpoint import Peer, Request


class Gathers:
    def __init__(self, arena: Path, connected: Callable[[Peer], bool]) -> None:
        self._root, self._connected = arena / "gathers-1", connected
        self._folders: dict[Peer, Path] = {}  # of the jobs that are running

    def _file(self, message: OfValue) -> Path:
        job, name = (hashlib.sha256(each.encode()).hexdigest() for each in (message.job, message.name))
        return self._root / job / f"{message.rank}-{name}"

    def set_value(self, request: Request, message: SetValue) -> None:
        file = self._file(message)
        self._folders = {peer: each for peer, each in self._folders.items() if self._connected(peer)}
        self._folders[request.peer] = file.parent
        for each in set(self._root.glob("*")).difference(self._folders.values()):
            shutil.rmtree(each)
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        if not message.at:
            replace_file(file, request.content.tobytes())
        elif file.exists() and file.stat().st_size >= message.at:
            with file.open("r+b") as opened:
                opened.seek(message.at)
                opened.write(request.content.tobytes())
                opened.truncate()
        else:
            return request.reply(Value())
        return request.reply(Value(length=message.at + message.size))

    def get_value(self, request: Request, message: GetValue) -> None:
        file = self._file(message)
        length = padded(file.stat().st_size) if file.exists() else 0
        if 0 < length <= message.room:
            request.reply(Value(length=length, size=length), [file.read_bytes()])
        else:
            request.reply(Value(length=length))
