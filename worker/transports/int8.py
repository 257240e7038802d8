"""The `wire` transport under `compress="int8"`."""

import numpy as np

from hogwild.engine.calls import copies
from hogwild.protocol import offsets
from hogwild.protocol.entries import NO_CLIPPING, PayloadLayout
from hogwild.protocol.errors import ProtocolError, ReplacedError
from hogwild.protocol.int8 import PackedLayout
from hogwild.protocol.messages import Done, Push
from hogwild.worker.client.shard import ShardClient, Transfer
from hogwild.worker.threads import split_copying
from hogwild.worker.transports.lookup_payload import LookupPayload
from hogwild.worker.transports.offsets import OffsetsReader
from hogwild.worker.transports.wire import Wire


class Int8Wire(Wire):
    def __init__(self) -> None:
        super().__init__()
        self._residuals: dict[int, np.ndarray] = {}  # by tensor: the rounding error to add to its next gradient
        self._replacement = 0  # the server's, as of the push that left those
        self._view, self._view_name = np.empty(0, np.float32), 0
        self._plain = np.empty(0, np.uint8)
        self._packed_for: PayloadLayout | None = None

    def transfer(self, shard: ShardClient, transfer: Transfer) -> Done:
        try:
            return self._transfer(shard, transfer)
        except ReplacedError:  # the rounding of what has been undone may be huge, in either direction
            self._residuals, self._replacement, self._view_name = {}, 0, 0
            return self._transfer(shard, transfer)

    def _transfer(self, shard: ShardClient, transfer: Transfer) -> Done:
        entries, is_pull, layout = transfer.entries, transfer.groups is None, shard.layout(transfer.entries)
        if is_pull and (layout.has_rows or transfer.lookups):
            return super().transfer(shard, transfer)
        if layout is not self._packed_for:
            self._packing, self._packed_for = PackedLayout(shard.shard_spec, layout), layout
            self._int8_offsets: OffsetsReader | None = None
        if len(self._plain) <= layout.largest_size:
            self._plain = np.zeros(layout.largest_size + 8, np.uint8)
        clipping, split = transfer.clipping or NO_CLIPPING, split_copying(layout)
        copies.write_request(
            own=entries, sent=layout.offsets, payload_at=self._plain.ctypes.data, clipping=clipping, split=split
        )
        sent, lookups = self._pack(), LookupPayload(transfer.lookups, transfer.clipping)
        request = shard.message_for(transfer, layout)
        request.size, request.lookups = len(sent) + lookups.size, lookups.headers
        request.int8, request.view = True, 0 if is_pull else self._view_name  # with no view, the reply is exact
        if isinstance(request, Push):
            request.replacement = self._replacement
        offsets_size = offsets.sent_size(layout) if shard.wants_offsets else 0
        room = max(layout.reply_size, self._packing.reply.size) + offsets_size + lookups.reply_size
        received = np.empty(room, np.uint8)
        done: Done = shard.call(request, lambda: [sent.data, *lookups.pieces], [received.data])
        size = self._packing.reply.size if done.int8 else layout.reply_size
        if done.size != size + offsets_size + (0 if done.unread else lookups.reply_size):
            raise ProtocolError(f"field 'size': the server's int8 reply of {done.size} bytes does not fit the table")
        if not (done.dropped or is_pull):
            self._update_residuals(sent)
            self._replacement = done.replacement
        lookups.read_from(received[size + offsets_size :])
        reply = self._unpack(received, done)
        copies.read_reply(own=entries, sent=layout.offsets, payload_at=reply.ctypes.data, split=split)
        copies.copy_to_bases(entries, split)
        if offsets_size:
            self._int8_offsets = self._int8_offsets or OffsetsReader(layout)
            self._int8_offsets.read(received[size : size + offsets_size], entries)
        return done

    def _pack(self) -> np.ndarray:
        """Leaves the residuals unchanged, so that a retry sends the same bytes."""
        sent = self._packing.request.start(self._plain)
        for coded in self._packing.request.coded:
            values = coded.values(self._plain)
            if coded.tensor in self._residuals:
                values += self._residuals[coded.tensor]
            coded.encode(values, sent)
        return sent

    def _update_residuals(self, sent: np.ndarray) -> None:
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
