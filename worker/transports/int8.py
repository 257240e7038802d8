"""The `wire` transport under `compress="int8"`."""

from collections.abc import Sequence

import numpy as np

from hogwild.engine.calls import copies
from hogwild.protocol.entries import NO_CLIPPING, Clipping, PayloadLayout
from hogwild.protocol.errors import ProtocolError
from hogwild.protocol.int8 import PackedLayout
from hogwild.protocol.lookups import Lookup
from hogwild.protocol.messages import Done
from hogwild.protocol.rules import Options
from hogwild.worker.client.shard import ShardClient
from hogwild.worker.threads import split_copying
from hogwild.worker.transports.lookup_payload import LookupPayload
from hogwild.worker.transports.wire import Wire


class Int8Wire(Wire):
    def __init__(self) -> None:
        super().__init__()
        self._residuals: dict[int, np.ndarray] = {}  # by tensor: what rounding has left out of its gradients so far
        self._view, self._view_name = np.empty(0, np.float32), 0
        self._plain = np.empty(0, np.uint8)
        self._packed_for: PayloadLayout | None = None

    def transfer(
        self, shard: ShardClient, entries: np.ndarray, groups: tuple[Options, ...] | None, clipping: Clipping | None,
        lookups: Sequence[Lookup],
    ) -> Done:  # fmt: skip
        layout = shard.layout(entries)
        if groups is None and (layout.has_rows or lookups):
            return super().transfer(shard, entries, groups, clipping, lookups)
        if layout is not self._packed_for:
            self._packing, self._packed_for = PackedLayout(shard.share, layout), layout
        if len(self._plain) <= layout.largest_size:
            self._plain = np.zeros(layout.largest_size + 8, np.uint8)
        plain, split = self._plain, split_copying(layout)
        copies.copy_payload(entries, layout.offsets, plain.ctypes.data, True, clipping or NO_CLIPPING, split)
        sent, looked_up = self._pack(), LookupPayload(lookups, clipping)
        request = shard.push_or_pull(layout.table, groups, len(sent) + looked_up.size, 0, False)
        request.lookups = looked_up.headers
        request.int8, request.view = True, 0 if groups is None else self._view_name  # a pull is exact
        offsets_size = self._packing.look_ahead_size * shard.wants_offsets
        room = max(layout.reply_size, self._packing.reply.size) + offsets_size + looked_up.reply_size
        received = np.empty(room, np.uint8)
        done: Done = shard.call(request, lambda: [sent.data, *looked_up.pieces], [received.data])
        size = self._packing.reply.size if done.int8 else layout.reply_size
        if done.size != size + offsets_size + (0 if done.unread else looked_up.reply_size):
            raise ProtocolError(f"field 'size': the server's int8 reply of {done.size} bytes does not fit the table")
        if not done.dropped:
            self._note_rounding(sent)
        looked_up.read_from(received[size + offsets_size :])
        reply = self._unpack(received, done)
        copies.copy_payload(entries, layout.offsets, reply.ctypes.data, False, NO_CLIPPING, split)
        copies.copy_to_bases(entries, split)
        if offsets_size:
            offsets = self._packing.unpack_offsets(received[size:])
            copies.copy_offsets(entries, layout.offsets, offsets.ctypes.data)
        return done

    def _pack(self) -> np.ndarray:
        """It changes nothing that lasts, so a retry sends the same bytes."""
        sent = self._packing.request.start(self._plain)
        for coded in self._packing.request.coded:
            values = coded.values(self._plain)
            if coded.tensor in self._residuals:
                values += self._residuals[coded.tensor]
            coded.encode(values, sent)
        return sent

    def _note_rounding(self, sent: np.ndarray) -> None:
        for coded in self._packing.request.coded:
            coded.add_to(values := coded.values(self._plain), sent, sign=-1)
            self._residuals[coded.tensor] = values.copy()

    def _unpack(self, received: np.ndarray, done: Done) -> np.ndarray:
        packing, self._view_name = self._packing, 0  # in case this is interrupted
        if done.int8:
            packing.reply.unpack_others(received, self._plain)
        elif len(self._view) != packing.view_elements:
            self._view = np.empty(packing.view_elements, np.float32)
        for coded, view in packing.views(self._view):
            if done.int8:
                coded.add_to(view, received)
                coded.values(self._plain)[:] = view
            else:
                view[:] = coded.values(received)
        self._view_name = done.view
        return self._plain if done.int8 else received
