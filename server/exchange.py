"""Where a push or pull's values lie, on the wire or in a shared buffer, and how it is answered."""

from hogwild.protocol.errors import DetachedError, ProtocolError
from hogwild.protocol.messages import Pull
from hogwild.server import weights
from hogwild.server.endpoint import Request
from hogwild.server.engine.seat import pull
from hogwild.server.engine.spans import NO_TARGET
from hogwild.server.hosted import HostedModel
from hogwild.server.roster import Session


class Exchange:
    def __init__(self, request: Request, message: Pull, model: HostedModel, session: Session | None) -> None:
        self._request, self._model = request, model
        share = model.shared.share
        self.layout = self._as_sent = share.layout(message.table, False)
        if message.buffer:
            if session is None or session.buffer is None or message.buffer != session.buffer_id:
                raise DetachedError("field 'buffer': this is not the worker's current buffer")
            self._buffer = session.buffer  # stays mapped while we point into it
            half = len(self._buffer.bytes) // 2
            if (needed := max(self.layout.request_size, self.layout.reply_size)) > half:
                raise ProtocolError(f"field 'buffer': the table needs {needed} bytes, but the buffer has {half}")
            self.source, self.target = self._buffer.address, self._buffer.address + half
            return
        if message.bfloat16:
            self._as_sent = share.layout(message.table, True)
        if message.size != self._as_sent.request_size:
            raise ProtocolError(f"field 'size': the table takes {self._as_sent.request_size} bytes, not {message.size}")
        self.source, self.target = request.payload.address if request.payload else 0, NO_TARGET
        if message.bfloat16:
            self._widened = weights.widen(self._as_sent, self.layout, request.content)
            self.source = self._widened.ctypes.data

    def answer(self, version: int, dropped: bool = False) -> None:
        """A shared buffer already holds the reply's weights."""
        if self.target != NO_TARGET:
            self._request.reply(self._model.done(version, dropped))
        else:
            pieces = weights.reply_pieces(self._model.shared, self._as_sent, self._request.content)
            self._request.reply(self._model.done(version, dropped, self._as_sent.reply_size), pieces)

    def answer_afresh(self) -> None:
        self.answer(pull(self._model.shared, self.layout.offsets, self.source, self.target))
