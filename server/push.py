"""A push or pull under way: where its values lie, on the wire or in a shared buffer, and how it is answered."""

import functools

from hogwild.engine.kernels.spans import NO_TARGET
from hogwild.engine.llvm.lanes import Split
from hogwild.engine.llvm.vectors import STREAM_SHARED_BYTES
from hogwild.engine.slot import pull
from hogwild.protocol.errors import DetachedError, ProtocolError, RejectedError
from hogwild.protocol.messages import Pull, Push
from hogwild.server import arrays
from hogwild.server.model import ServedModel
from hogwild.server.net.endpoint import Request
from hogwild.server.workers import Session


class ServedTransfer:
    __slots__ = ("_buffer", "_model", "_request", "layout", "source", "target")

    def __init__(self, request: Request, message: Pull, model: ServedModel, session: Session | None) -> None:
        self._request, self._model = request, model
        self.layout = model.shared.share.layout(message.table, message.bfloat16 and not message.buffer)
        if message.buffer:
            if session is None or session.buffer is None or message.buffer != session.buffer_id:
                raise DetachedError("field 'buffer': this is not the worker's current buffer")
            self._buffer = session.buffer  # stays mapped while we point into it
            half = len(self._buffer.bytes) // 2
            if (needed := self.layout.largest_size) > half:
                raise ProtocolError(f"field 'buffer': the table needs {needed} bytes, but the buffer has {half}")
            self.source, self.target = self._buffer.address, self._buffer.address + half
            return
        if message.size != self.layout.request_size:
            raise ProtocolError(f"field 'size': the table takes {self.layout.request_size} bytes, not {message.size}")
        self.source, self.target = request.payload.address if request.payload else 0, NO_TARGET
        if request.payload and self.layout.mirrored:  # each gradient is still in cache when its weights are ready
            self.target = self.source

    def apply(self, message: Push, session: Session, split: Split) -> tuple[int, bool]:
        layout = self.layout
        streamed = message.buffer != 0 and layout.reply_size >= STREAM_SHARED_BYTES
        try:
            return session.slot.push(
                message.seq, message.based_on, layout.offsets, message.groups, self.source, self.target, split, streamed
            )
        except RejectedError as error:
            session.refusal = message.seq, RejectedError(str(error))  # without its traceback's payload
            raise

    def answer_push(self, session: Session, outcome: tuple[int, bool]) -> None:
        if (lead := self._model.lead) is None:
            return self.answer(*outcome)
        session.held = self._request, functools.partial(self._request.guard, self.answer_afresh)
        return self._model.workers.release(lead)

    def answer(self, version: int, dropped: bool = False) -> None:
        if self.target == self.source:
            self._request.reply_in_place(self._model.done(version, dropped, self.layout.reply_size))
        elif self.target != NO_TARGET:  # the shared buffer already holds the weights
            self._request.reply(self._model.done(version, dropped))
        else:
            pieces = arrays.reply_pieces(self._model.shared, self.layout, self._request.content)
            self._request.reply(self._model.done(version, dropped, self.layout.reply_size), pieces)

    def answer_afresh(self) -> None:
        self.answer(pull(self._model.shared, self.layout.offsets, self.source, self.target))
