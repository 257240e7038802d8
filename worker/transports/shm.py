"""The `shm` transport: tensors go through a buffer that worker and server both map, and messages are only headers."""

from hogwild.engine.calls import copies
from hogwild.engine.memory import Mapping
from hogwild.protocol.entries import NO_CLIPPING
from hogwild.protocol.errors import DetachedError
from hogwild.protocol.messages import Done
from hogwild.worker.client.shard import ShardClient, Transfer, Transport
from hogwild.worker.threads import split_copying
from hogwild.worker.transports.lookup_payload import LookupPayload


class Shm(Transport):
    """Requests lie in the first half of the buffer, and replies in the second."""

    name = "shm"

    def __init__(self) -> None:
        self._buffer: Mapping | None = None
        self._buffer_id = self._half = 0

    def attach(self, shard: ShardClient, size: int) -> None:
        self._reserve(shard, 0)  # finds out cheaply whether the memory is in reach
        self._reserve(shard, size)

    def detach(self) -> None:
        self._buffer = None

    def _reserve(self, shard: ShardClient, size: int) -> Mapping:
        if self._buffer is None or size > self._half:
            self._buffer = None
            spare = size // 4 if size > self._half > 64 else 0  # sparse pushes vary in size
            reply, path = shard.attach_to_arena("shm", size + spare)
            try:
                self._buffer = Mapping(path)
            except FileNotFoundError:
                raise DetachedError("the server restarted") from None
            self._buffer_id, self._half = reply.buffer, len(self._buffer.bytes) // 2
        return self._buffer

    def transfer(self, shard: ShardClient, transfer: Transfer) -> Done:
        entries, clipping, layout = transfer.entries, transfer.clipping, shard.layout(transfer.entries)
        lookups = LookupPayload(transfer.lookups, clipping, deduplicate=False) if transfer.lookups else None
        returned = layout.reply_size + layout.look_ahead_size * shard.wants_offsets
        size = max(layout.request_size, returned) + (max(lookups.size, lookups.reply_size) if lookups else 0)
        buffer, split, sent = self._reserve(shard, size), split_copying(layout), layout.offsets
        copies.write_request(
            own=entries, sent=sent, payload_at=buffer.address, clipping=clipping or NO_CLIPPING, split=split
        )
        request, reply_at = shard.message_for(transfer, layout), buffer.address + self._half
        request.buffer = self._buffer_id
        if lookups:
            request.lookups = lookups.headers
            lookups.write_to(buffer.bytes[layout.request_size :])
        done: Done = shard.call(request)
        if lookups:
            lookups.read_from(buffer.bytes[self._half + returned :])
        copies.read_reply(own=entries, sent=sent, payload_at=reply_at, split=split)
        copies.copy_to_bases(entries, split)
        if shard.wants_offsets:
            copies.read_offsets(own=entries, sent=sent, offsets_at=reply_at + layout.reply_size)
        return done
