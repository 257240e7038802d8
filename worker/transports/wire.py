"""The `wire` transport: tensors travel in the messages."""

from collections.abc import Iterator, Sequence

import numpy as np

from hogwild.engine.calls import copies
from hogwild.protocol.entries import (
    COLUMNS,
    COUNT,
    IDS,
    NO_CLIPPING,
    NO_TARGET,
    READ,
    SOURCE,
    Clipping,
    PayloadLayout,
    from_array,
)
from hogwild.protocol.lookups import Lookup
from hogwild.protocol.messages import Attach, Done
from hogwild.protocol.payload import Bytes, memory
from hogwild.protocol.rules import Options
from hogwild.worker.client.shard import ShardClient
from hogwild.worker.threads import split_copying
from hogwild.worker.transports.lookup_payload import LookupPayload, call_with


class _Scratch:
    """A payload of which only some values are used: those that cannot be sent from, or received in, their tensors."""

    def __init__(self, outbound: bool) -> None:
        self._outbound = outbound
        self._memory, self._address = np.empty(0, np.uint8), 0
        self.used: list[int] = []

    def reset(self, layout: PayloadLayout) -> None:
        self._layout, self.used = layout, []
        self._offsets: np.ndarray | None = None

    def use(self, number: int) -> memoryview:
        """Makes room for an entry's values."""
        layout, entry = self._layout, self._layout.entries[number]
        if len(self._memory) < layout.largest_size:
            self._memory = np.empty(layout.largest_size, np.uint8)  # pages that are never written cost nothing
            self._address = self._memory.ctypes.data
        self.used.append(number)
        return memory(self._address + (entry.source if self._outbound else entry.target), entry.nbytes)

    def copy(self, entries: np.ndarray, clipping: Clipping) -> None:
        if self._offsets is None:
            self._offsets = self._layout.offsets.copy()
            self._offsets[:, COUNT] = 0
            self._offsets[self.used, COUNT] = entries[self.used, COUNT]
        copies.copy_payload(
            entries, self._offsets, self._address, self._outbound, clipping, split_copying(self._layout)
        )


class Wire:
    name, maps_the_model = "wire", False

    def __init__(self, bfloat16: bool = False) -> None:
        self._bfloat16 = bfloat16
        self._request, self._reply = _Scratch(outbound=True), _Scratch(outbound=False)
        self._entries: np.ndarray | None = None
        self._clipped = False

    def attach(self, shard: ShardClient, size: int) -> None:
        shard.call(Attach(model=shard.name, transport="wire"))  # frees any shared buffer that proved out of reach

    def detach(self) -> None:
        pass

    def transfer(
        self, shard: ShardClient, entries: np.ndarray, groups: tuple[Options, ...] | None, clipping: Clipping | None,
        lookups: Sequence[Lookup],
    ) -> Done:  # fmt: skip
        layout = shard.layout(entries)
        # A pull of whole tensors is rare, and is how a worker gets the weights in full precision.
        if halve := self._bfloat16 and (groups is not None or layout.has_rows or bool(lookups)):
            layout = shard.share.layout(layout.table, True)
        if entries is not self._entries or self._clipped != (clipping is not None):
            self._locate(entries, layout, clipping is not None)
        if self._request.used:
            self._request.copy(entries, clipping or NO_CLIPPING)
        request = shard.push_or_pull(layout.table, groups, layout.request_size, 0, halve)
        if lookups:
            done = call_with(shard, request, self._pieces, self._into, LookupPayload(lookups, clipping, halve))
        else:
            done = shard.call(request, self._pieces, self._into)
        if self._reply.used:
            self._reply.copy(entries, NO_CLIPPING)
        copies.copy_to_bases(entries, self._split)
        return done

    def _pieces(self) -> Iterator[Bytes]:
        cells = self._cells
        for source, size in self._sources:
            yield memory(cells[source], size) if type(source) is int else source  # type: ignore[misc]

    def _locate(self, entries: np.ndarray, layout: PayloadLayout, clipped: bool) -> None:
        """Works out where each piece is sent from and received in, for as long as the same entries come."""
        self._entries = None  # in case this is interrupted
        self._request.reset(layout)
        self._reply.reset(layout)
        # A source is the memory itself, or the cell that holds its address, since gradients move.
        self._sources: list[tuple[memoryview | int, int]] = []
        self._into: list[memoryview] = []
        own_entries = from_array(entries)
        for number, (sent, own) in enumerate(zip(layout.entries, own_entries, strict=True)):
            size = sent.nbytes
            if own.rows > 0:
                self._sources.append((COLUMNS * number + IDS, 8 * own.rows))
            if own.action != READ and size:
                as_it_lies = own.source_type == sent.source_type and not (clipped and own.action >= 0)
                self._sources.append((COLUMNS * number + SOURCE if as_it_lies else self._request.use(number), size))
            as_it_comes = own.target_type == sent.target_type and not own.height
            self._into.append(memory(own.target, size) if as_it_comes else self._reply.use(number))
        self._into += [
            memory(own.look_ahead, own.look_ahead_bytes) for own in own_entries if own.look_ahead != NO_TARGET
        ]
        self._split = split_copying(layout)
        self._entries, self._cells, self._clipped = entries, entries.reshape(-1).data, clipped
