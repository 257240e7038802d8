"""The `shm` transport: tensors go through a buffer that worker and server both map, and messages are only headers."""

from collections.abc import Sequence

import numpy as np

from hogwild.engine.calls import copies
from hogwild.engine.memory import Mapping
from hogwild.protocol.entries import NO_CLIPPING, Clipping
from hogwild.protocol.errors import DetachedError
from hogwild.protocol.lookups import Lookup
from hogwild.protocol.messages import Attach, Done
from hogwild.protocol.rules import Options
from hogwild.worker.client.shard import ShardClient
from hogwild.worker.threads import split_copying
from hogwild.worker.transports.attach import attach_to_arena
from hogwild.worker.transports.lookup_payload import LookupPayload


class Shm:
    """Requests lie in the first half of the buffer, and replies in the second."""

    name, maps_the_model = "shm", False

    def __init__(self) -> None:
        self._buffer: Mapping | None = None
        self._buffer_id = self._half = 0

    def attach(self, shard: ShardClient, size: int) -> None:
        self._reserve(shard, 0)  # finds out cheaply whether the memory is in reach
        self._reserve(shard, size)

    def detach(self) -> None:
        self._buffer = None

    def _reserve(self, shard: ShardClient, size: int) -> int:
        if self._buffer is None or size > self._half:
            self._buffer = None
            spare = size // 4 if size > self._half > 64 else 0  # sparse pushes vary in size
            reply, path = attach_to_arena(shard, Attach(model=shard.name, transport="shm", bytes=size + spare))
            try:
                self._buffer = Mapping(path)
            except FileNotFoundError:
                raise DetachedError("the server restarted") from None
            self._buffer_id, self._half = reply.buffer, len(self._buffer.bytes) // 2
        return self._buffer.address

    def transfer(
        self, shard: ShardClient, entries: np.ndarray, groups: tuple[Options, ...] | None, clipping: Clipping | None,
        lookups: Sequence[Lookup],
    ) -> Done:  # fmt: skip
        layout, looked_up = (
            shard.layout(entries),
            LookupPayload(lookups, clipping, deduplicate=False) if lookups else None,
        )
        returned = layout.reply_size + layout.look_ahead_size * shard.wants_offsets
        size = max(layout.request_size, returned) + (max(looked_up.size, looked_up.reply_size) if looked_up else 0)
        buffer, split = self._reserve(shard, size), split_copying(layout)
        copies.copy_payload(entries, layout.offsets, buffer, True, clipping or NO_CLIPPING, split)
        request = shard.push_or_pull(layout.table, groups, 0, self._buffer_id, False)
        if looked_up and self._buffer:
            request.lookups = looked_up.headers
            looked_up.write_to(self._buffer.bytes[layout.request_size :])
        done: Done = shard.call(request)
        if looked_up and self._buffer:
            looked_up.read_from(self._buffer.bytes[self._half + returned :])
        copies.copy_payload(entries, layout.offsets, buffer + self._half, False, NO_CLIPPING, split)
        copies.copy_to_bases(entries, split)
        if shard.wants_offsets:
            copies.copy_offsets(entries, layout.offsets, buffer + self._half + layout.reply_size)
        return done
