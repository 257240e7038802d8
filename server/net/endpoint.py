"""Assembles requests and sends replies, without ever waiting for one client. A `ServerSocket` moves the bytes."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from hogwild.protocol import codec
from hogwild.protocol.errors import BusyError, HogwildError, ProtocolError
from hogwild.protocol.limits import PART_BYTES
from hogwild.protocol.messages import Error, Message, Part, Ping, Resend, Wait
from hogwild.protocol.payload import Bytes, parts
from hogwild.protocol.shortage import shortage
from hogwild.server.net.inbox import FREE_BYTES, Inbox, Payload
from hogwild.server.net.read_only import check_only_reads

log = logging.getLogger("hogwild")

_PARTS_AT_ONCE = 16
_STALLED_TICKS, _ABANDONED_TICKS, _TRIM_TICKS = 10, 120, 10

_NOTHING: Iterator[bytes] = iter(())

Peer = Hashable  # a connection, as its `ServerSocket` identifies it


class ServerSocket(Protocol):
    """Calls `Endpoint.begin` for each message, and `flush` when a peer that was full has room."""

    def start(self, endpoint: "Endpoint") -> None: ...

    def try_send(self, peer: Any, header: bytes, part: Bytes) -> bool:
        """False if the peer is full; a `ConnectionError` if it has gone. Keeps no reference to `part`."""

    def connected(self, peer: Any) -> bool: ...

    def tick(self) -> None: ...

    def close(self) -> None: ...


class Request:
    """A message with its whole payload. It is answered, or forgotten, exactly once."""

    __slots__ = ("_endpoint", "arriving", "message", "payload", "peer", "received")

    def __init__(self, endpoint: "Endpoint", peer: Peer, message: Message) -> None:
        self._endpoint, self.peer, self.message = endpoint, peer, message
        self.payload: Payload | None = None
        self.received = 0
        self.arriving = True

    def space(self, size: int) -> memoryview | None:
        """Returns where the next `size` bytes of payload go, or None to discard them. The caller adds to `received`."""
        if not self.arriving:
            return None
        if (end := self.received + size) > self.message.size:
            self.fail(ProtocolError(f"field 'size' is {self.message.size}, but at least {end} bytes came"))
        return self.payload.view[self.received : end] if self.payload else None

    @property
    def content(self) -> np.ndarray:
        return self.payload.array[: self.message.size] if self.payload else np.zeros(0, np.uint8)

    def reply(self, message: Message, pieces: Iterable[Bytes] = (), keeps_payload: bool = False) -> None:
        """`pieces` is read as fast as the client takes it. It may point into the payload only if `keeps_payload`."""
        message.id, kept = self.message.id, self.payload if keeps_payload else None
        if kept:
            self.payload = None
        # Copied first. A socket reading straight from the arena could send half of a float that is being updated.
        rest = map(b"".join, parts(pieces)) if message.size else _NOTHING
        self._endpoint.send(self, message, next(rest, b""), rest, kept)

    def reply_in_place(self, message: Message) -> None:
        """Sends a reply whose payload has been written over the request's."""
        payload, self.payload, message.id = self.payload, None, self.message.id
        assert payload
        view = payload.view[: message.size]
        later = range(PART_BYTES, message.size, PART_BYTES)
        rest = (view[at : at + PART_BYTES] for at in later) if later else _NOTHING
        self._endpoint.send(self, message, view[:PART_BYTES], rest, payload)

    def fail(self, error: BaseException) -> None:
        error = shortage(error, "the server") or error
        if not isinstance(error, HogwildError):
            log.error("failed on a %s request", type(self.message).__name__, exc_info=error)
            error = HogwildError(f"the server failed: {error!r}")
        self.reply(Error(code=error.code, message=str(error)))

    def guard(self, answer: Callable[[], None]) -> None:
        try:
            answer()
        except Exception as error:
            self.fail(error)

    def forget(self) -> None:
        self._endpoint.finish(self)


class _Backlog:
    """What is left to send of a reply."""

    def __init__(self, header: bytes, part: Bytes, rest: Iterator[tuple[bytes, Bytes]], lent: Payload | None) -> None:
        self.unsent: tuple[bytes, Bytes] | None = header, part
        self.rest, self.lent = rest, lent


class Endpoint:
    def __init__(self, server_socket: ServerSocket, inbox: Inbox, handle: Callable[[Request], None]) -> None:
        self._server_socket, self._inbox, self._handle = server_socket, inbox, handle
        self._loop = asyncio.get_running_loop()
        self._requests: dict[Peer, Request] = {}  # each peer's latest, until it is answered
        self._backlogs: dict[Peer, _Backlog] = {}
        self._moved_at: dict[Peer, int] = {}  # the tick of an upload's or a backlog's last progress
        self._headers: dict[Peer, tuple[int, int, Callable[[], None]]] = {}  # size, tick of last progress, `close`
        self._ticks = self._evicted_at = self.messages = 0
        self._closed = False
        self.connected = server_socket.connected
        server_socket.start(self)

    def close(self) -> None:
        self._closed = True
        self._server_socket.close()

    def begin(self, peer: Peer, header: bytes, may_write: bool = True) -> Request | None:
        """Takes a message's header. The socket then gives the request any payload, and calls `end`."""
        self.messages += 1
        request = None
        try:
            message = codec.decode_request(header)
            if type(message) is Ping:
                self._answer_ping(peer, message)
                return None
            if type(message) is Part:
                request = self._upload_of(peer, message)  # none for the rest of a request that was refused
                if request and message.offset != request.received:
                    raise ProtocolError(f"field 'offset': expected {request.received}, got {message.offset}")
                return request
            if (earlier := self._requests.get(peer)) and earlier.arriving:
                self.finish(earlier)
            request = self._requests[peer] = Request(self, peer, message)
            self._moved_at[peer] = self._ticks
            if not may_write:
                check_only_reads(message)
            if message.size:
                self._make_room(message.size)
                request.payload = self._inbox.take(message.size)
            return request
        except Exception as error:
            (request or Request(self, peer, Message(id=getattr(error, "request_id", 0)))).fail(error)
            return None

    def hold_header(self, peer: Peer, size: int, close: Callable[[], None]) -> bool:
        """Whether a socket may buffer a header of this size. It calls again on each read, and with 0 at the end."""
        if peer in self._headers:
            self._inbox.count(-self._headers.pop(peer)[0])
        if size <= FREE_BYTES:
            return True
        if not self._make_room(size):
            return False
        self._inbox.count(size)
        self._headers[peer] = size, self._ticks, close
        return True

    def _make_room(self, size: int) -> bool:
        if not self._inbox.has_room(size) and self._evicted_at != self._ticks:
            self._evicted_at = self._ticks  # nothing more can count as stalled before the next tick
            self._evict(_STALLED_TICKS)
        return self._inbox.has_room(size)

    def end(self, request: Request, had_payload: bool) -> None:
        if not request.arriving:
            return
        try:
            if request.received == request.message.size:
                request.arriving = False
                self._handle(request)
            elif not had_payload or request.received % PART_BYTES:
                raise ProtocolError(f"field 'size' is {request.message.size}, but {request.received} bytes came")
        except Exception as error:
            request.fail(error)

    def _upload_of(self, peer: Peer, part: Part) -> Request | None:
        request = self._requests.get(peer)
        if not request or not request.arriving or request.message.id != part.id:
            return None
        if self._moved_at[peer] != self._ticks:
            self._moved_at[peer] = self._ticks
            self._try_send(peer, codec.encode(Wait(id=part.id)), b"")  # so that a slow upload does not time out
        return request

    def _answer_ping(self, peer: Peer, ping: Ping) -> None:
        if peer not in self._backlogs:
            request = self._requests.get(peer)
            working = request and request.message.id == ping.id and not request.arriving
            self._try_send(peer, codec.encode(Wait(id=ping.id) if working else Resend(id=ping.id)), b"")

    def finish(self, request: Request) -> None:
        request.arriving = False
        if request.payload:
            self._inbox.give_back(request.payload)
            request.payload = None
        if self._requests.get(request.peer) is request:
            del self._requests[request.peer]

    def send(
        self, request: Request, message: Message, part: Bytes, rest: Iterator[Bytes], lent: Payload | None
    ) -> None:
        """Answers a request. `lent` is memory that the parts lie in, to be given back once they are sent."""
        peer, whole = request.peer, message.size <= PART_BYTES
        header = codec.encode(message)
        latest = self._requests.get(peer)
        self.finish(request)
        if latest and latest.message.id != message.id:  # the client has sent a newer request, so leave its backlog
            if whole:
                self._try_send(peer, header, part)
        elif not whole or peer in self._backlogs or not self._try_send(peer, header, part):
            offsets = itertools.count(PART_BYTES, PART_BYTES)
            later = ((codec.encode(Part(id=message.id, offset=next(offsets))), each) for each in rest)
            self._drop_backlog(peer)
            self._backlogs[peer], self._moved_at[peer] = _Backlog(header, part, later, lent), self._ticks
            return self.flush(peer)
        return self._inbox.give_back(lent) if lent else None

    def flush(self, peer: Peer) -> None:
        if not (backlog := self._backlogs.get(peer)):
            return
        for _ in range(_PARTS_AT_ONCE):
            if backlog.unsent is None or self._closed:
                return self._drop_backlog(peer)
            try:
                if not self._server_socket.try_send(peer, *backlog.unsent):
                    return
            except ConnectionError:
                return self._drop_backlog(peer)
            backlog.unsent, self._moved_at[peer] = next(backlog.rest, None), self._ticks
        self._loop.call_soon(self.flush, peer)

    def _drop_backlog(self, peer: Peer) -> None:
        if (backlog := self._backlogs.pop(peer, None)) and backlog.lent:
            self._inbox.give_back(backlog.lent)

    def _try_send(self, peer: Peer, header: bytes, part: Bytes) -> bool:
        """False if the client is full. A message for a client that has gone counts as sent."""
        try:
            return self._closed or self._server_socket.try_send(peer, header, part)
        except ConnectionError:
            return True

    def lost(self, peer: Peer) -> None:
        """Called by a socket that can tell when a connection closes, which frees its memory sooner."""
        if (request := self._requests.get(peer)) and request.arriving:
            self.finish(request)
        self._drop_backlog(peer)

    def _is_stalled(self, peer: Peer, ticks: int) -> bool:
        silence = self._ticks - self._moved_at[peer]
        return silence > ticks or (silence > 1 and not self.connected(peer))

    def _evict(self, ticks: int) -> None:
        for _, moved_at, close in list(self._headers.values()):
            if self._ticks - moved_at > ticks:
                close()
        for peer, request in list(self._requests.items()):
            if request.arriving and request.payload and self._is_stalled(peer, ticks):
                request.fail(BusyError("the upload stalled, and its memory was taken back"))
        for peer, backlog in list(self._backlogs.items()):
            if self._is_stalled(peer, ticks if backlog.lent else _ABANDONED_TICKS):
                self._drop_backlog(peer)  # its next ping is told to resend

    def tick(self) -> None:
        self._ticks += 1
        self._evict(_ABANDONED_TICKS)
        self._moved_at = {peer: self._moved_at[peer] for peer in (*self._requests, *self._backlogs)}
        if self._ticks % _TRIM_TICKS == 0:
            self._inbox.trim()
        self._server_socket.tick()
