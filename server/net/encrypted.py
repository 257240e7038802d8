"""The socket of a server with a secret: a libzmq ROUTER, with CURVE and a check of the client's key."""

import asyncio
import contextlib
import hmac
import socket as sockets

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from hogwild.protocol import codec, limits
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
_LINGER_MS, _HANDSHAKE_MS = 500, 10_000


class EncryptedServerSocket:
    def __init__(self, keys: Keys, cleanup: contextlib.ExitStack) -> None:
        self._loop, self._keys = asyncio.get_running_loop(), keys
        self._full: set[bytes] = set()
        self._draining = self._closed = False
        context = zmq.Context()
        cleanup.callback(context.destroy, _LINGER_MS)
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
        socket.tcp_keepalive = 1
        socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = limits.KEEPALIVE_SECONDS
        socket.linger = 0
        socket.curve_server, socket.curve_secretkey = True, keys.server_secret
        socket.zap_domain = b"hogwild"
        with contextlib.suppress(zmq.ZMQError):  # not in every libzmq, and not needed while our handler is bound
            socket.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)

        # libzmq accepts until no descriptor is left, and then spins. So we close the surplus connections ourselves.
        self._limit = ConnectionLimit[int]()
        socket.monitor(monitor_at := "inproc://connections", zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self._monitor = context.socket(zmq.PAIR)
        self._monitor.rcvhwm = self._monitor.linger = 0  # a full queue would block libzmq's own thread
        self._monitor.connect(monitor_at)
        cleanup.callback(socket.disable_monitor)
        self._loop.add_reader(self._monitor.fileno(), self._count_connections)
        cleanup.callback(self._loop.remove_reader, self._monitor.fileno())
        self._count_connections()

    def _count_connections(self) -> None:
        surplus = set()
        while self._monitor.poll(0):
            event = recv_monitor_message(self._monitor)
            surplus.discard(descriptor := int(event["value"]))
            if event["event"] == zmq.EVENT_DISCONNECTED:
                self._limit.remove(descriptor)
            elif (oldest := self._limit.admit(descriptor)) is not None:
                surplus.add(oldest)
        for descriptor in surplus:
            with contextlib.suppress(OSError):
                borrowed = sockets.socket(fileno=descriptor)
                try:
                    borrowed.shutdown(sockets.SHUT_RDWR)
                finally:
                    borrowed.detach()

    def _answer_handshakes(self) -> None:
        while self._handshakes.poll(0):
            version, request_id, _, _, _, mechanism, *credentials = self._handshakes.recv_multipart()
            key, known = z85.encode(credentials[0]) if mechanism == b"CURVE" else b"", self._keys
            may_write = hmac.compare_digest(key, known.client_public)
            code = b"200" if may_write or hmac.compare_digest(key, known.reader_public) else b"400"
            self._handshakes.send_multipart([version, request_id, code, b"", _WRITER.encode() * may_write, b""])

    def bind(self, address: str) -> str:
        self._socket.ipv6 = "[" in address
        try:
            self._socket.bind(address)
        except zmq.ZMQError as error:
            raise OSError(error.errno, str(error)) from None
        return self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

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
        if self._limit.silent:
            self._limit.silent.pop(header.get(zmq.SRCFD), None)  # type: ignore[call-overload]
        request = self._endpoint.begin(peer, header.bytes, may_write=_user_of(header) == _WRITER)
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
