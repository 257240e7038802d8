"""Finding the server's shared memory, for the transports that map it."""

import contextlib
import os
import re
from pathlib import Path

from hogwild.protocol.errors import LimitError
from hogwild.protocol.messages import Attach, Attached
from hogwild.worker.client.shard import NoSharedMemoryError, ShardClient

_ARENA_PATH = re.compile(r"(/(?:.*/)?hogwild-[0-9a-f]{16}/model-[0-9a-f]{16})(?:/buffer-[0-9]+)?")


def attach_to_arena(shard: ShardClient, message: Attach) -> tuple[Attached, Path]:
    for _ in range(2):  # twice, since the server may have stopped, and removed the folder, just after it answered
        try:
            reply: Attached = shard.call(message)
        except LimitError as error:
            raise NoSharedMemoryError(str(error)) from error
        # A server must not be able to point a worker at any other file.
        found = _ARENA_PATH.fullmatch(reply.path)
        with contextlib.suppress(OSError):
            if found and os.stat(found[1]).st_uid == os.geteuid():
                return reply, Path(reply.path)
    raise NoSharedMemoryError(
        f"transport={message.transport!r} needs the shared memory of the server at {shard.connection.endpoint}, which"
        " is on another machine, in another container or another user's; use transport='wire' or 'auto'"
    )
