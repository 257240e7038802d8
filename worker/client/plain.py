"""The socket to a server without a secret: a plain socket that speaks as a ZeroMQ DEALER."""

import socket
from collections.abc import Callable

from hogwild.protocol import limits, zmtp
from hogwild.protocol.payload import Bytes, Scatter, after
from hogwild.worker.client.client_socket import POLL_MS, ConnectionLost, Deadline
from hogwild.worker.client.stream import MOST_PIECES, StreamSocket

_BUFFER_BYTES = 128 << 10  # a small reply takes one read; the rest of a larger one is read into its tensors
_HEADER_READ_BYTES = 4 << 10
_ALL = int(socket.MSG_WAITALL)


class PlainClientSocket(StreamSocket):
    def __init__(self, endpoint: str, deadline: Deadline) -> None:
        super().__init__(endpoint, deadline)
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._at = self._end = 0  # what has been read into it, and not yet taken
        self._read_size = _BUFFER_BYTES

    def _handshake(self) -> bool:
        self._at = self._end = 0
        self._send([zmtp.GREETING[: zmtp.OPENING_BYTES]], zmtp.OPENING_BYTES)
        while self._end < len(zmtp.GREETING):
            self._fill(None)
            if not zmtp.could_greet(self._buffer[: self._end].tobytes()):
                return False
        self._at = len(zmtp.GREETING)
        rest = zmtp.GREETING[zmtp.OPENING_BYTES :] + zmtp.ready(b"DEALER")
        self._send([rest], len(rest))
        return zmtp.socket_type(self._frame(None)[1]) == b"ROUTER"

    def _send_message(self, header: bytes, pieces: list[Bytes], size: int) -> None:
        opening = zmtp.opening(header, size)
        self._send([opening, *pieces], len(opening) + size)

    def _fill(self, ping: Callable[[], bytes] | None) -> None:
        """Reads at least one more byte into the buffer."""
        buffer, kept = self._buffer, self._end - self._at
        if kept:
            buffer[:kept] = buffer[self._at : self._end]
            buffer = buffer[kept:]
        self._at, self._end = 0, kept
        self._end += self._read_some(buffer[: self._read_size], ping)

    def _head(self, ping: Callable[[], bytes] | None) -> tuple[int, int]:
        while self._at == self._end or not (head := zmtp.read_head(self._buffer, self._at, self._end)):
            self._fill(ping)
        flags, size, self._at = head
        if size > limits.FRAME_BYTES:
            raise ConnectionLost
        return flags, size

    def _frame(self, ping: Callable[[], bytes] | None) -> tuple[int, bytes]:
        flags, size = self._head(ping)
        if (end := self._at + size) <= self._end:
            start, self._at = self._at, end
            return flags, self._buffer[start:end].tobytes()
        body = bytearray(size)
        self._read_into([memoryview(body)])
        return flags, bytes(body)

    def _read_into(self, targets: list[memoryview]) -> None:
        buffer, at, end = self._buffer, self._at, self._end
        for number, target in enumerate(targets):
            if at + len(target) > end:
                target[: end - at] = buffer[at:end]
                targets = [target[end - at :], *targets[number + 1 :]]
                self._at = end
                break
            target[:] = buffer[at : (at := at + len(target))]
        else:
            self._at = at
            return
        while targets:
            while not self._readable.poll(POLL_MS):
                self._deadline.check_after_wait()
            try:
                count = self._socket.recvmsg_into(targets[:MOST_PIECES], 0, _ALL)[0]
            except OSError:
                raise ConnectionLost from None
            if not count:
                raise ConnectionLost
            if targets := after(targets, count):
                self._deadline.note_progress()

    def receive(self, ping: Callable[[], bytes]) -> tuple[bytes, bool]:
        self._midway = False
        while True:
            flags, frame = self._frame(ping)
            if not flags & zmtp.COMMAND:
                return frame, bool(flags & zmtp.MORE)

    def receive_payload(self, into: Scatter | None) -> int:
        total, flags = 0, zmtp.MORE
        while flags & zmtp.MORE:
            flags, size = self._head(None)
            self._read_size = _HEADER_READ_BYTES if size > _BUFFER_BYTES else _BUFFER_BYTES
            self._read_into(into.take(size) if into else [memoryview(bytearray(size))])
            total += size
        return total
