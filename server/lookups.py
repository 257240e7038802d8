"""The lookups that come with one push or pull."""

import numpy as np

from hogwild.protocol import lookups
from hogwild.protocol.entries import PayloadLayout
from hogwild.protocol.errors import HogwildError, ProtocolError
from hogwild.protocol.messages import Pull, Push
from hogwild.protocol.payload import Bytes, as_bytes, to_bfloat16
from hogwild.server.model import ServedModel
from hogwild.server.workers import Session


class RequestLookups:
    def __init__(self, message: Pull, model: ServedModel, session: Session | None, entries: PayloadLayout) -> None:
        self._tables, self._bfloat16 = model.tables, message.bfloat16 and not message.buffer
        self._is_push = type(message) is Push
        self.layout = lookups.LookupsLayout(model.shared.shard_spec, message.lookups, self._bfloat16)
        trained = [each.tensor for each in message.lookups if each.kind == lookups.GRADIENT]
        if len(set(trained)) < len(trained) or not entries.open_to_lookups.issuperset(trained):
            raise ProtocolError("field 'lookups': each gradient needs an entry of its own, with a group and no rows")
        self._seen_at = message.seq if any(each.kind == lookups.SEE for each in message.lookups) else 0
        if self._seen_at and session is None:
            raise ProtocolError("field 'lookups': only a worker that has joined can give ids their rows")
        self._slot = session and session.slot
        self._counts = bool(self._slot and self._seen_at > self._slot.seq)
        self.unread = False

    def unpack(self, payload: np.ndarray, reply: np.ndarray | None) -> None:
        found = self.layout.unpack(payload, reply)
        self.gradients, self._reads = lookups.gradients(found), lookups.reads(found)
        self.may_take_long = self._tables.may_take_long(found)

    def before_push(self) -> None:
        self._tables.check(self.gradients)
        self._tables.init_rows_of(self.gradients)

    def read(self) -> None:
        """After a push, a failure only sets `unread`, so that the worker does not think that the push failed."""
        counts, self._counts = self._counts, False
        try:
            self._tables.check(self._reads)
            if counts and self._slot and not self._is_push:
                self._slot.record_outcome(self._seen_at)  # first, so a kill cannot count the ids twice
            self._tables.read(self._reads, counts)
        except (HogwildError, OSError, MemoryError):
            if not self._is_push:
                raise
            self.unread = True

    @property
    def reply_size(self) -> int:
        return 0 if self.unread else self.layout.reply_size

    def reply_pieces(self) -> list[Bytes]:
        pieces = [] if self.unread else [as_bytes(each.values) for each in self._reads]
        return [to_bfloat16(piece) if self._bfloat16 else piece for piece in pieces]
