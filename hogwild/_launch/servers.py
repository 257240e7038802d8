"""A launcher's own server, or its shards."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hogwild._launch import terminal
from hogwild.protocol import address
from hogwild.worker.discovery import shard_folders
from hogwild.worker.discovery.server_process import Server


def has_stopped(server: Server) -> bool:
    return not server._running  # noqa: SLF001 (ours, but hidden from users)


@contextlib.contextmanager
def serving(
    shards: int, directory: Path | None, bind: str | None, flags: Sequence[str], start: dict[str, Any]
) -> Iterator[list[Server]]:
    """They start, and save, side by side. The first shard has the job's metrics, so only that serves them."""
    folders = [
        shard_folders.of_shard(directory, number, shards) if directory and shards > 1 else directory
        for number in range(shards)
    ]

    def begin(number: int) -> Server:
        own = [each for each in flags if not (number and each.startswith("--metrics"))]
        return Server(folders[number], bind=_bind_of(number, bind), _flags=own, _say=terminal.write, _start=start)

    with ThreadPoolExecutor(shards) as threads:
        starts = [threads.submit(begin, number) for number in range(shards)]
        try:
            yield [each.result() for each in starts]
        finally:
            for closing in [threads.submit(each.result().close) for each in starts if not each.exception()]:
                closing.result()


def _bind_of(number: int, bind: str | None) -> str | None:
    if not (bind and number):
        return bind
    if (endpoint := address.parse(bind, binding=True)).startswith("ipc://"):
        return f"{endpoint}-{number}"
    host, _, port = endpoint.rpartition(":")
    return f"{host}:{int(port) and int(port) + number}"
