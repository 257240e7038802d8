"""Pushes and pulls: where their values lie, which thread works on them, and how they are answered."""

import functools
import itertools
from collections.abc import Iterable

import numpy as np

from hogwild.engine import batches
from hogwild.engine import layout as at
from hogwild.engine.calls import copies
from hogwild.engine.calls.push import PushArgs
from hogwild.engine.calls.splits import ALONE, STREAM_SHARED_BYTES, Split, split_for
from hogwild.engine.memory import Allocator
from hogwild.engine.slot import pull
from hogwild.protocol import offsets
from hogwild.protocol.entries import NO_TARGET
from hogwild.protocol.errors import DetachedError, LimitError, ProtocolError, RejectedError, ReplacedError
from hogwild.protocol.int8 import PackedLayout
from hogwild.protocol.messages import Done, Prepare, Pull, Push
from hogwild.protocol.payload import Bytes
from hogwild.server import arrays, int8
from hogwild.server.lookups import RequestLookups
from hogwild.server.model import ServedModel
from hogwild.server.net.endpoint import Request
from hogwild.server.offload import Pool, is_small
from hogwild.server.workers import Session


def _wants_offsets(message: Pull) -> bool:
    return type(message) is Push and message.look_ahead


class _Transfer:
    """One push or pull. Its values lie in its payload, or in its worker's shared buffer."""

    __slots__ = ("_buffer", "_model", "_offsets", "batches", "layout", "lookups", "request", "source", "target")

    def __init__(self, request: Request, message: Pull, model: ServedModel, session: Session | None) -> None:
        self.request, self._model = request, model
        self.batches: tuple[int, ...] | None = None
        self.layout = model.shared.shard_spec.layout(message.table, message.bfloat16 and not message.buffer)
        self.lookups = RequestLookups(message, model, session, self.layout) if message.lookups else None
        offsets_size = self.layout.look_ahead_size if _wants_offsets(message) else 0
        if message.buffer:
            if session is None or session.buffer is None or message.buffer != session.buffer_id:
                raise DetachedError("field 'buffer': this is not the worker's current buffer")
            self._buffer = session.buffer  # keeps it mapped while this transfer points into it
            half = len(self._buffer.bytes) // 2
            layout, lookups = self.layout, self.lookups
            sent, returned = layout.request_size, layout.reply_size + offsets_size  # before any lookups
            needed = max(sent + lookups.layout.request_size, returned + lookups.reply_size) if lookups else 0
            if (needed := max(needed, sent, returned)) > half:
                raise ProtocolError(f"field 'buffer': the table needs {needed} bytes, but the buffer has {half}")
            self.source, self.target = self._buffer.address, self._buffer.address + half
            self._offsets = self._buffer.bytes[half + layout.reply_size :] if offsets_size else None
            if lookups:
                lookups.unpack(self._buffer.bytes[sent:], self._buffer.bytes[half + returned :])
            return
        self._take_payload(self.layout.request_size)
        self._offsets = np.zeros(offsets.room_for(self.layout), np.uint8) if offsets_size else None
        self.source, self.target = request.payload.address if request.payload else 0, NO_TARGET
        if request.payload and self.layout.replies_in_place:  # the gradient's memory is still in cache
            self.target = self.source

    def _take_payload(self, entries_size: int) -> None:
        size, sent = entries_size + (self.lookups.layout.request_size if self.lookups else 0), self.request.message.size
        if sent != size:
            raise ProtocolError(f"field 'size': the table takes {size} bytes, not {sent}")
        if self.lookups:
            self.lookups.unpack(self.request.content[entries_size:], None)

    def is_small(self, alone: bool = False) -> bool:
        if lookups := self.lookups:
            return not lookups.may_take_long and is_small(self.layout.reply_size + lookups.layout.row_bytes, alone)
        return is_small(self.layout.reply_size, alone)

    def apply(self, message: Push, session: Session, split: Split) -> tuple[int, bool]:
        push = PushArgs(
            entries=self.layout.offsets,
            groups=session.slot.scalars(message.groups),
            source=self.source,
            target=self.target,
            look_ahead=NO_TARGET if self._offsets is None else self._offsets.ctypes.data,
            streams_reply=message.buffer != 0 and self.layout.reply_size >= STREAM_SHARED_BYTES,
            split=split,
        )
        try:
            if self.lookups:
                self.lookups.before_push()
                push = session.slot.scatter(push, self.lookups.gradients, ALONE)
            outcome = session.slot.push(push, seq=message.seq, based_on=message.based_on)
        except RejectedError as error:
            session.refusal = message.seq, RejectedError(str(error))  # a copy, since the traceback holds the payload
            raise
        if self.lookups and self._model.lead is None:  # otherwise they are read when the held reply is released
            self.lookups.read()
        return outcome

    def read(self) -> int:
        """Writes the weights to the target, if there is one, and returns their version."""
        version = pull(self._model.shared, self.layout.offsets, source=self.source, target=self.target)
        if self.lookups:
            self.lookups.read()
        return version

    def answer(self, version: int, dropped: bool = False) -> None:
        done = self._model.done(version, dropped, self.layout.reply_size)
        done.batches = self.batches
        if self.lookups:
            done.unread = self.lookups.unread
        if self.target == self.source:
            if self._offsets is not None or (self.lookups and self.lookups.reply_size):
                self._send(done, [self.request.content[: done.size].data], keeps_payload=True)
            else:
                self.request.reply_in_place(done)
        elif self.target != NO_TARGET:  # the shared buffer already holds the weights
            done.size = 0
            self.request.reply(done)
        else:
            self._send(done, arrays.reply_pieces(self._model.shared, self.layout, self.request.content))

    def _send(self, done: Done, pieces: Iterable[Bytes], keeps_payload: bool = False) -> None:
        if self._offsets is not None:
            copies.pack_offsets(values=self._offsets, blocks=offsets.blocks_in(self.layout))
            done.size += (size := offsets.sent_size(self.layout))
            pieces = itertools.chain(pieces, [self._offsets[:size].data])
        if self.lookups:
            done.size += self.lookups.reply_size
            pieces = itertools.chain(pieces, self.lookups.reply_pieces())
        self.request.reply(done, pieces, keeps_payload)


class _Int8Transfer(_Transfer):
    """Unpacks its values into private memory, and from there is like any other transfer."""

    def __init__(
        self, request: Request, message: Pull, model: ServedModel, session: Session | None, allocator: Allocator
    ) -> None:
        if session is None or message.buffer or message.bfloat16:
            raise ProtocolError("field 'int8': it needs a worker, and cannot go with 'buffer' or 'bfloat16'")
        self.request, self._model, self._session, self._allocator = request, model, session, allocator
        self.batches = None
        self.layout = model.shared.shard_spec.layout(message.table, False)
        self._packing, self._held = PackedLayout(model.shared.shard_spec, self.layout), message.view
        self.lookups = RequestLookups(message, model, session, self.layout) if message.lookups else None
        self._take_payload(self._packing.request.size)
        try:
            self._request = np.zeros(self.layout.request_size + 8, np.uint8)
            self._reply = (
                self._request if self.layout.replies_in_place else np.zeros(self.layout.reply_size + 8, np.uint8)
            )
        except MemoryError:
            raise LimitError(f"the server has no memory to unpack {self.layout.largest_size:,} bytes") from None
        self.source, self.target = self._request.ctypes.data, self._reply.ctypes.data
        self._offsets = np.zeros(offsets.room_for(self.layout), np.uint8) if _wants_offsets(message) else None
        self._unpacked = self._is_ready = False
        self._replacement: int = model.shared.words[at.REPLACEMENT]

    def _unpack(self) -> None:
        if not self._unpacked:
            int8.make_room(self._allocator, self._session, self._packing)
            int8.unpack_request(self._packing, self.request.content, self._request)
            self._unpacked = True

    def _pack(self) -> None:
        self._packed = int8.pack_reply(self._session, self._packing, self._reply, self._held)
        self._is_ready = True

    def apply(self, message: Push, session: Session, split: Split) -> tuple[int, bool]:
        self._unpack()
        outcome = super().apply(message, session, split)
        if self._model.lead is None:  # otherwise the weights are read when the held reply is released
            self._pack()
        return outcome

    def read(self) -> int:
        self._unpack()
        version = super().read()
        self._pack()
        return version

    def answer(self, version: int, dropped: bool = False) -> None:
        if not self._is_ready:
            self._pack()
        payload = self._reply[: self.layout.reply_size] if self._packed is None else self._packed
        done = self._model.done(version, dropped, len(payload))
        done.int8, done.view = self._packed is not None, self._session.view
        done.replacement, done.batches = self._replacement, self.batches
        done.unread = bool(self.lookups and self.lookups.unread)
        self._send(done, [payload.data])


class PushHandler:
    def __init__(self, allocator: Allocator, pool: Pool, threads: int) -> None:
        self._allocator, self._pool, self._threads = allocator, pool, threads

    def _transfer(self, request: Request, message: Pull, model: ServedModel, session: Session | None) -> _Transfer:
        if message.int8:
            return _Int8Transfer(request, message, model, session, self._allocator)
        return _Transfer(request, message, model, session)

    def pull(self, request: Request, message: Pull, model: ServedModel, session: Session | None) -> None:
        transfer = self._transfer(request, message, model, session)
        if not transfer.layout.only_reads:
            raise ProtocolError("field 'table': a pull may only read")
        self._read_and_answer(transfer, model, session)

    def _read_and_answer(self, transfer: _Transfer, model: ServedModel, session: Session | None) -> None:
        # With no target nothing is copied now: the reply is read part by part, as the client takes it.
        copies_nothing = transfer.target == NO_TARGET and not transfer.lookups
        if copies_nothing or transfer.is_small(model.has_one_worker):
            transfer.answer(transfer.read())
        else:
            self._pool.run(transfer.request, session, transfer.read, transfer.answer, writes=False)

    def prepare(self, request: Request, message: Prepare, model: ServedModel, session: Session) -> None:
        layout = model.shared.shard_spec.layout(message.table, False)
        if arrays.is_prepared(model.shared, layout, message.groups):
            request.reply(model.done())
        else:
            grow = functools.partial(arrays.prepare, self._allocator, model.shared, layout, message.groups)
            self._pool.run(request, session, grow, lambda _: request.reply(model.done()), writes=False)

    def push(self, request: Request, message: Push, model: ServedModel, session: Session) -> None:
        if session.refusal and session.refusal[0] == message.seq:
            raise session.refusal[1]
        try:
            transfer = self._transfer(request, message, model, session)
            layout = transfer.layout
            prepared = arrays.is_prepared(model.shared, layout, message.groups)
        except ProtocolError as error:
            session.slot.count_rejection()
            session.refusal = message.seq, error
            raise
        if message.replacement not in (0, model.shared.words[at.REPLACEMENT]) and message.seq > session.slot.seq:
            raise ReplacedError("field 'replacement': the weights have been replaced since; nothing was applied")
        session.slot.open_journal(self._allocator)
        if message.commit:
            message.commit = model.batches.checked(message.worker, message.commit)
            batches.before_push(model.batches.hands.get(message.worker), session.slot, message.commit, message.seq)
        model.workers.note_push(session)
        small = transfer.is_small()
        split = ALONE if small else split_for(layout.gradient_elements, self._threads // (self._pool.jobs + 1))
        if prepared and (small or transfer.is_small(model.has_one_worker)):
            return self._answer_push(transfer, model, session, transfer.apply(message, session, split))

        def work() -> tuple[int, bool]:
            if not prepared:
                arrays.prepare(self._allocator, model.shared, layout, message.groups)
            return transfer.apply(message, session, split)

        answer = functools.partial(self._answer_push, transfer, model, session)
        return self._pool.run(request, session, work, answer, writes=True)

    def _answer_push(
        self, transfer: _Transfer, model: ServedModel, session: Session, outcome: tuple[int, bool]
    ) -> None:
        if type(message := transfer.request.message) is Push and message.commit:
            transfer.batches = batches.after_push(model.batches.hands.get(message.worker), message.commit)
        if (lead := model.lead) is None:
            return transfer.answer(*outcome)
        answer_later = functools.partial(self._read_and_answer, transfer, model, session)
        session.held = transfer.request, functools.partial(transfer.request.guard, answer_later)
        return model.workers.release(lead)
