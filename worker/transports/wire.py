"""The `wire` transport: tensors travel in the messages."""

from collections.abc import Iterator

import numpy as np

from hogwild.engine.calls import copies
from hogwild.protocol import offsets
from hogwild.protocol.entries import (
    COLUMNS,
    COUNT,
    IDS,
    NO_CLIPPING,
    NO_TARGET,
    READ,
    SOURCE,
    PayloadLayout,
    from_array,
)
from hogwild.protocol.messages import Attach, Done
from hogwild.protocol.payload import Bytes, memory
from hogwild.worker.client.shard import ShardClient, Transfer, Transport
from hogwild.worker.threads import split_copying
from hogwild.worker.transports.lookup_payload import LookupPayload
from hogwild.worker.transports.offsets import OffsetsReader


class _Scratch:
    """A payload for only those values that cannot be sent straight from their tensors, or received into them."""

    def __init__(self) -> None:
        self._memory, self.address = np.empty(0, np.uint8), 0

    def reset(self, layout: PayloadLayout) -> None:
        self._layout = layout
        self.entries: np.ndarray | None = None  # the layout's, with a COUNT of zero in those that are not used

    def use(self, number: int, offset: int) -> memoryview:
        """Returns room for an entry's values."""
        layout, entry = self._layout, self._layout.entries[number]
        if len(self._memory) < layout.largest_size:
            self._memory = np.empty(layout.largest_size, np.uint8)  # pages that are never written cost nothing
            self.address = self._memory.ctypes.data
        if self.entries is None:
            self.entries = layout.offsets.copy()
            self.entries[:, COUNT] = 0
        self.entries[number, COUNT] = entry.elements
        return memory(self.address + offset, entry.nbytes)


class Wire(Transport):
    name = "wire"

    def __init__(self, bfloat16: bool = False) -> None:
        self._bfloat16 = bfloat16
        self._request, self._reply = _Scratch(), _Scratch()
        self._entries: np.ndarray | None = None
        self._clipped = False

    def attach(self, shard: ShardClient, size: int) -> None:
        shard.call(Attach(model=shard.name, transport="wire"))  # frees any shared buffer that proved out of reach

    def transfer(self, shard: ShardClient, transfer: Transfer) -> Done:
        entries, clipping, layout = transfer.entries, transfer.clipping, shard.layout(transfer.entries)
        # A pull of whole tensors is rare, and is how a worker gets the weights in full precision.
        if halve := self._bfloat16 and (transfer.groups is not None or layout.has_rows or bool(transfer.lookups)):
            layout = shard.shard_spec.layout(layout.table, True)
        if entries is not self._entries or self._clipped != (clipping is not None):
            self._locate(entries, layout, clipping is not None)
        if (sent := self._request.entries) is not None:
            copies.write_request(
                own=entries,
                sent=sent,
                payload_at=self._request.address,
                clipping=clipping or NO_CLIPPING,
                split=self._split,
            )
        request = shard.message_for(transfer, layout)
        request.size, request.bfloat16 = layout.request_size, halve
        if transfer.lookups:
            done = LookupPayload(transfer.lookups, clipping, halve).call(shard, request, self._pieces, self._into)
        else:
            done = shard.call(request, self._pieces, self._into)
        if (received := self._reply.entries) is not None:
            copies.read_reply(own=entries, sent=received, payload_at=self._reply.address, split=self._split)
        copies.copy_to_bases(entries, self._split)
        if self._offsets:
            self._offsets.read(self._sent_offsets, entries)
        return done

    def _pieces(self) -> Iterator[Bytes]:
        cells = self._cells
        for source, size in self._sources:
            yield memory(cells[source], size) if type(source) is int else source  # type: ignore[misc]

    def _locate(self, entries: np.ndarray, layout: PayloadLayout, clipped: bool) -> None:
        """Works out where each piece is sent from and received into. The result holds until the entries change."""
        self._entries = None  # in case this is interrupted
        self._request.reset(layout)
        self._reply.reset(layout)
        # A source is either memory, or the index of the cell that holds its address, since gradients move.
        self._sources: list[tuple[memoryview | int, int]] = []
        self._into: list[memoryview] = []
        own_entries = from_array(entries)
        for number, (sent, own) in enumerate(zip(layout.entries, own_entries, strict=True)):
            size = sent.nbytes
            if own.rows > 0:
                self._sources.append((COLUMNS * number + IDS, 8 * own.rows))
            if own.action != READ and size:
                in_place = own.source_type == sent.source_type and not (clipped and own.action >= 0)
                self._sources.append(
                    (COLUMNS * number + SOURCE if in_place else self._request.use(number, sent.source), size)
                )
            in_place = own.target_type == sent.target_type and not own.height
            self._into.append(memory(own.target, size) if in_place else self._reply.use(number, sent.target))
        self._offsets = OffsetsReader(layout) if any(own.look_ahead != NO_TARGET for own in own_entries) else None
        if self._offsets:
            self._sent_offsets = np.empty(offsets.sent_size(layout), np.uint8)
            self._into.append(self._sent_offsets.data)
        self._split = split_copying(layout)
        self._entries, self._cells, self._clipped = entries, entries.reshape(-1).data, clipped
