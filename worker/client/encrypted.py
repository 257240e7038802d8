"""The socket to a server with a secret. It fetches keys over CurveZMQ, and then sends encrypted records."""

import os
from collections.abc import Callable, Iterator

import msgspec
import zmq

from hogwild.protocol import limits, records
from hogwild.protocol.keys import Keys
from hogwild.protocol.payload import Bytes, Scatter
from hogwild.worker.client.client_socket import POLL_MS, ConnectionLost, Deadline
from hogwild.worker.client.stream import StreamSocket

_OWN_RECORD_BYTES = 32 << 10  # below this, joining pieces costs less than encrypting each
_ONE_RECORD_BYTES = 128 << 10  # likewise, of a whole payload
_FAILURES = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_CLOSED
)


def _frames(pieces: list[Bytes]) -> Iterator[Bytes]:
    small: list[Bytes] = []
    size = 0
    for piece in pieces:
        if len(piece) < _OWN_RECORD_BYTES:
            small.append(piece)
            size += len(piece)
        if size and (len(piece) >= _OWN_RECORD_BYTES or size > records.PAYLOAD_BYTES - _OWN_RECORD_BYTES):
            yield b"".join(small)
            small, size = [], 0
        if len(piece) >= _OWN_RECORD_BYTES:
            view = memoryview(piece)
            yield from (view[at : at + records.PAYLOAD_BYTES] for at in range(0, len(view), records.PAYLOAD_BYTES))
    if size:
        yield b"".join(small)


class EncryptedClientSocket(StreamSocket):
    def __init__(self, endpoint: str, keys: Keys, deadline: Deadline) -> None:
        super().__init__(endpoint, deadline)
        self._keys, self._pid = keys, os.getpid()
        self._checked = memoryview(bytearray(records.PAYLOAD_BYTES))

    def _handshake(self) -> bool:
        if not (session := self._fetch_session()):
            return False
        self._sent, self._received = records.Encrypter(session.client_key), records.Decrypter(session.server_key)
        self._send([opening := records.OPENING + session.ticket], len(opening))
        return self.receive(None) == (b"", False)

    def _fetch_session(self) -> records.Session | None:
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket, context.socket(zmq.PAIR) as failures:
            socket.linger = failures.linger = failures.rcvhwm = 0  # a full queue would block libzmq's own thread
            socket.maxmsgsize, socket.ipv6 = limits.FRAME_BYTES, "[" in self._endpoint
            socket.curve_serverkey = self._keys.server_public
            socket.curve_publickey, socket.curve_secretkey = self._keys.client_public, self._keys.client_secret
            socket.monitor(monitor_at := "inproc://failures", _FAILURES)
            try:
                failures.connect(monitor_at)
                socket.connect(self._endpoint)
                socket.send(records.OPENING, zmq.DONTWAIT)
                while not (ready := zmq.select([socket, failures], [], [], POLL_MS / 1000)[0]):
                    self._deadline.check_after_wait()
                return msgspec.msgpack.decode(socket.recv(), type=records.Session) if socket in ready else None
            except (zmq.ZMQError, msgspec.DecodeError):  # the second, from a server of an older release
                return None
            finally:
                socket.disable_monitor()

    def _send_message(self, header: bytes, pieces: list[Bytes], size: int) -> None:
        if os.getpid() != self._pid:  # a forked child would use its parent's nonces
            raise ConnectionLost
        sent = self._sent
        sent.add(header, bool(size))
        for frame in _frames(pieces) if size > _ONE_RECORD_BYTES or not size else [b"".join(pieces)]:
            if len(frame) >= _OWN_RECORD_BYTES:
                self._flush()  # the server wakes and works on those meanwhile
            size -= len(frame)
            sent.add(frame, bool(size))
        self._flush()

    def _flush(self) -> None:
        self._send([unsent := self._sent.unsent], len(unsent))
        self._sent.note_sent(len(unsent))

    def _wait_for_record(self, ping: Callable[[], bytes] | None) -> None:
        received = self._received
        while not received.is_whole:
            received.note_read(self._read_some(received.room(), ping))

    def receive(self, ping: Callable[[], bytes] | None) -> tuple[bytes, bool]:
        self._midway = False
        try:
            self._wait_for_record(ping)
            more = self._received.more
            return bytes(self._received.take()), more
        except records.BadRecord:
            raise ConnectionLost from None

    def receive_payload(self, into: Scatter | None) -> int:
        received, total, more = self._received, 0, True
        try:
            while more:
                self._wait_for_record(None)
                if (size := received.size) > len(self._checked):
                    raise ConnectionLost
                more, total = received.more, total + size
                received.take_into(frame := self._checked[:size])  # so that nothing forged ever reaches a tensor
                if into:
                    into.feed(frame)
                self._deadline.note_progress()
        except records.BadRecord:
            raise ConnectionLost from None
        return total
