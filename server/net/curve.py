"""CurveZMQ, by a libzmq ROUTER. It gives hogwild's clients their session keys, and serves any other client outright.

libzmq cannot take over a connection that we have accepted, so a `Relay` passes it the bytes.
"""

import asyncio
import contextlib
import hmac
import os
import secrets
import socket as sockets
from collections.abc import Callable

import zmq
from zmq.utils import z85

from hogwild.protocol import codec, limits, records
from hogwild.protocol.keys import Keys
from hogwild.protocol.messages import Wait
from hogwild.protocol.payload import Bytes
from hogwild.server.net.connection_limit import ConnectionLimit
from hogwild.server.net.endpoint import Endpoint

# Plain integers: pyzmq's enums cost a microsecond an operation.
_NOW, _MORE_NOW = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_EVENTS, _POLLIN = zmq.EVENTS, int(zmq.POLLIN)
_QUEUED_MESSAGES = 16  # a connection, each way
_BATCH = 64
_WRITER = "writer"  # libzmq marks each message with the user id that its connection was given
_HANDSHAKE_MS = 10_000
_RELAY_BYTES, _RELAY_DESCRIPTORS = 256 << 10, 3


class Relay:
    def __init__(self, outer: sockets.socket, inner: sockets.socket, limit: ConnectionLimit) -> None:
        self._loop, self._sockets, self._limit = asyncio.get_running_loop(), (outer, inner), limit
        self.name = inner.getsockname()
        self._copies = [self._loop.create_task(self._copy(*pair)) for pair in ((outer, inner), (inner, outer))]
        asyncio.gather(*self._copies, return_exceptions=True).add_done_callback(self._close_sockets)
        limit.admit(self, _RELAY_DESCRIPTORS)

    async def _copy(self, source: sockets.socket, target: sockets.socket) -> None:
        with contextlib.suppress(OSError):
            while data := await self._loop.sock_recv(source, _RELAY_BYTES):
                await self._loop.sock_sendall(target, data)
                await asyncio.sleep(0)  # so that no client starves the others
        self.close()

    def close(self) -> None:
        self._limit.remove(self)
        for each in self._copies:
            each.cancel()

    def _close_sockets(self, _: object) -> None:
        for each in self._sockets:
            each.close()


class CurveRouter:
    def __init__(
        self, keys: Keys, cleanup: contextlib.ExitStack, limit: ConnectionLimit, new_session: Callable[[bool], bytes]
    ) -> None:
        """`new_session` is told whether the client may write."""
        self._loop, self._keys, self._limit, self._new_session = asyncio.get_running_loop(), keys, limit, new_session
        self._full: set[bytes] = set()
        self._draining = self._closed = False
        context = zmq.Context()
        cleanup.callback(context.destroy, 0)
        self._handshakes = context.socket(zmq.REP)
        self._handshakes.bind("inproc://zeromq.zap.01")
        self._loop.add_reader(self._handshakes.fileno(), self._answer_handshakes)
        cleanup.callback(self._loop.remove_reader, self._handshakes.fileno())
        self._answer_handshakes()

        self._socket = socket = context.socket(zmq.ROUTER)
        socket.router_mandatory = True  # else a full queue drops replies silently
        socket.sndhwm = socket.rcvhwm = _QUEUED_MESSAGES
        socket.maxmsgsize = limits.FRAME_BYTES
        socket.handshake_ivl = _HANDSHAKE_MS
        socket.backlog = limits.WORKERS
        socket.linger = 0
        socket.curve_server, socket.curve_secretkey = True, keys.server_secret
        socket.zap_domain = b"hogwild"
        with contextlib.suppress(zmq.ZMQError):  # not in every libzmq, and not needed while our handler is bound
            socket.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)
        socket.setsockopt(zmq.IPC_FILTER_PID, os.getpid())  # or other processes could get round the connection limit
        self._name = f"hogwild-{secrets.token_hex(16)}"
        socket.bind(f"ipc://@{self._name}")  # abstract, so that a killed server leaves no file

    def relay(self, outer: sockets.socket) -> None:
        with contextlib.ExitStack() as undo, contextlib.suppress(OSError):  # out of descriptors; the client tries again
            undo.enter_context(outer)
            inner = undo.enter_context(sockets.socket(sockets.AF_UNIX))
            inner.setblocking(False)
            inner.bind("")  # which gives it a name
            inner.connect(f"\0{self._name}")
            Relay(outer, inner, self._limit)
            undo.pop_all()

    def _note_handshake(self, frame: zmq.Frame) -> None:
        """Of the relay that this came through."""
        with contextlib.suppress(OSError):
            borrowed = sockets.socket(fileno=frame.get(zmq.SRCFD))  # type: ignore[call-overload]
            try:
                name = borrowed.getpeername()
            finally:
                borrowed.detach()
            for relay in [each for each in self._limit.silent if isinstance(each, Relay) and each.name == name]:
                del self._limit.silent[relay]

    def _answer_handshakes(self) -> None:
        while self._handshakes.poll(0):
            version, request_id, _, _, _, mechanism, *credentials = self._handshakes.recv_multipart()
            key, known = z85.encode(credentials[0]) if mechanism == b"CURVE" else b"", self._keys
            may_write = hmac.compare_digest(key, known.client_public)
            code = b"200" if may_write or hmac.compare_digest(key, known.reader_public) else b"400"
            self._handshakes.send_multipart([version, request_id, code, b"", _WRITER.encode() * may_write, b""])

    def start(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._loop.add_reader(self._socket.fileno(), self._drain)
        self.tick()

    def close(self) -> None:
        self._closed = True
        self._loop.remove_reader(self._socket.fileno())

    def tick(self) -> None:
        self._loop.call_soon(self._drain)

    def _drain(self) -> None:
        """The socket's descriptor only signals changes, so this runs until there is nothing to read."""
        if self._closed:
            return
        self._draining = True
        try:
            for _ in range(_BATCH):
                if self._full:
                    self._socket.getsockopt(_EVENTS)  # lets the socket learn of queues that have room again
                    full, self._full = self._full, set()
                    for peer in full:
                        self._endpoint.flush(peer)
                if not self._socket.getsockopt(_EVENTS) & _POLLIN:  # type: ignore[operator]
                    break
                self._receive()
            else:
                self._loop.call_soon(self._drain)  # timers and finished threads get a turn
        finally:
            self._draining = False

    def _receive(self) -> None:
        peer = self._socket.recv(_NOW)
        frame = header = self._socket.recv(_NOW, copy=False)
        may_write = _user_of(header) == _WRITER
        if header.bytes == records.OPENING and not header.more:
            with contextlib.suppress(ConnectionError):
                self.try_send(peer, self._new_session(may_write), b"")
            return
        if self._limit.silent:
            self._note_handshake(header)
        request = self._endpoint.begin(peer, header.bytes, may_write)
        while frame.more:
            frame = self._socket.recv(_NOW, copy=False)
            if request and (space := request.space(len(frame))):
                space[:] = frame.buffer
                request.received += len(frame)
        if request:
            self._endpoint.end(request, bool(header.more))

    def try_send(self, peer: bytes, header: bytes, part: Bytes) -> bool:
        if not self._draining:
            self._loop.call_soon(self._drain)  # a send may consume the descriptor's edge-triggered event
        try:
            self._socket.send(peer, _MORE_NOW)
            self._socket.send(header, _MORE_NOW if part else _NOW)
            if part:
                self._socket.send(part, _NOW)
        except zmq.ZMQError as error:
            if error.errno == zmq.EHOSTUNREACH:
                raise ConnectionError from None
            self._full.add(peer)
            return False
        return True

    def connected(self, peer: bytes) -> bool:
        """libzmq reports a closed connection only by failing a send, so this sends a message that clients ignore."""
        try:
            self.try_send(peer, codec.encode(Wait()), b"")
        except ConnectionError:
            return False
        return True


def _user_of(frame: zmq.Frame) -> object:
    try:
        return frame.get("User-Id")  # type: ignore[call-overload]
    except zmq.ZMQError:  # it was given none
        return None
