"""The socket to a server with a secret: a libzmq DEALER, with CURVE."""

import contextlib
from collections.abc import Callable
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from hogwild.protocol import limits
from hogwild.protocol.keys import Keys
from hogwild.protocol.payload import Bytes, Scatter
from hogwild.worker.client.client_socket import POLL_MS, RECONNECT_SECONDS, ConnectionLost, Deadline

_MORE = int(zmq.SNDMORE)
_COPY_BELOW = 256 << 10  # copying less than this is quicker than having pyzmq track it
_MOST_FRAMES = 40
_HANDSHAKE_EVENTS = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


class EncryptedClientSocket:
    def __init__(self, endpoint: str, keys: Keys, deadline: Deadline) -> None:
        context = zmq.Context()
        socket = context.socket(zmq.DEALER)
        socket.linger, socket.immediate = 0, 1  # or a queued message could reach a later server
        socket.sndtimeo = socket.rcvtimeo = 0  # every signal would restart these timeouts, so we wait in `poll`
        socket.sndhwm = socket.rcvhwm = 16
        socket.reconnect_ivl = int(1000 * RECONNECT_SECONDS)
        socket.maxmsgsize = limits.FRAME_BYTES
        socket.tcp_keepalive, socket.ipv6 = 1, "[" in endpoint
        socket.curve_serverkey = keys.server_public
        socket.curve_publickey, socket.curve_secretkey = keys.client_public, keys.client_secret
        monitor_at = "inproc://monitor"
        socket.monitor(monitor_at, _HANDSHAKE_EVENTS)
        self._monitor = context.socket(zmq.PAIR)
        self._monitor.rcvhwm = self._monitor.linger = 0  # a full queue would block libzmq's own thread
        self._monitor.connect(monitor_at)
        self._socket: Any = socket
        self._deadline = deadline
        self._poller = zmq.Poller()
        self._poller.register(socket, zmq.POLLIN)
        try:
            socket.connect(endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise ValueError(f"bad address {endpoint!r}: {error}") from None

    def close(self) -> None:
        self._socket.disable_monitor()
        self._socket.context.destroy()  # returns only once libzmq has let go of every frame

    def _check_after_wait(self) -> None:
        while self._monitor.poll(0):
            self._deadline.note_handshake(recv_monitor_message(self._monitor)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED)
        self._deadline.check_after_wait()

    def send(self, header: bytes, pieces: list[Bytes], size: int) -> None:
        if size < _COPY_BELOW or len(pieces) > _MOST_FRAMES:
            pieces = [b"".join(pieces)] if size else []
        while True:
            try:
                self._socket.send(header, _MORE if pieces else 0)
                break
            except zmq.Again:
                if not self._socket.poll(POLL_MS, zmq.POLLOUT):
                    self._check_after_wait()
        try:
            for number, piece in enumerate(pieces, 1):
                self._socket.send(piece, _MORE if number < len(pieces) else 0, copy=len(piece) < _COPY_BELOW)
        except zmq.Again:
            raise ConnectionLost from None

    def receive(self, ping: Callable[[], bytes]) -> tuple[bytes, bool]:
        while not self._poller.poll(POLL_MS):
            self._check_after_wait()
            with contextlib.suppress(zmq.Again):
                self._socket.send(ping())
        header = self._socket.recv(copy=False)
        return header.bytes, header.more

    def receive_payload(self, into: Scatter | None) -> int:
        size, more = 0, True
        while more:
            frame = self._socket.recv(copy=False)
            if into:
                into.feed(frame.buffer)
            size, more = size + len(frame), frame.more
        return size
