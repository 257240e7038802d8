"""The socket to a server without a secret: a plain socket that speaks as a ZeroMQ DEALER."""

import contextlib
import errno
import os
import select
import socket
import struct
import time
import weakref
from collections.abc import Callable

from hogwild.protocol import address, limits, zmtp
from hogwild.protocol.payload import Bytes, Scatter, after
from hogwild.worker.client.client_socket import POLL_MS, POLL_SECONDS, RECONNECT_SECONDS, ConnectionLost, Deadline

_BUFFER_BYTES = 128 << 10  # a small reply takes one read; the rest of a larger one is read into its tensors
_HEADER_READ_BYTES = 4 << 10
_MOST_PIECES = 1024  # that one system call takes
_FASTEST_RESTART_SECONDS = 0.1  # no server restarts sooner than this
_NOW, _ALL = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT), int(socket.MSG_WAITALL)
_POLL_TIMEVAL = struct.pack("ll", 0, int(1e6 * POLL_SECONDS))


class PlainClientSocket:
    def __init__(self, endpoint: str, deadline: Deadline) -> None:
        self._endpoint, self._deadline = endpoint, deadline
        self._socket: socket.socket
        self._close: Callable[[], object] = lambda: None
        self._used_at: float | None = None
        self._midway = False  # true between the parts of a request
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._at = self._end = 0  # what has been read into it, and not yet taken
        self._read_size = _BUFFER_BYTES

    def close(self) -> None:
        self._close()

    def _connect(self) -> None:
        while True:
            self.close()
            try:
                self._open()
            except OSError as error:
                self._deadline.note_connect_error(error)
            else:
                try:
                    accepted = self._handshake()
                except ConnectionLost:
                    accepted = False
                self._deadline.note_handshake(accepted)
                if accepted:
                    return
            time.sleep(RECONNECT_SECONDS)
            self._deadline.check_after_wait()

    def _open(self) -> None:
        local = self._endpoint.startswith("ipc://")
        family = socket.AF_UNIX if local else socket.AF_INET6 if "[" in self._endpoint else socket.AF_INET
        self._socket = sock = socket.socket(family)
        self._close = weakref.finalize(self, _disconnect, sock, os.getpid())
        self._close.atexit = False  # optimizers still send their `Leave` at exit
        self._at = self._end = 0
        for option in address.socket_options(local):
            sock.setsockopt(*option)
        sock.setblocking(False)
        error = sock.connect_ex(
            self._endpoint.removeprefix("ipc://") if local else address.host_and_port(self._endpoint)
        )
        if error == errno.EINPROGRESS:
            while not self._poll(select.POLLOUT, POLL_SECONDS):
                self._deadline.check_after_wait()
            error = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if error:
            raise OSError(error, os.strerror(error))
        # Every signal restarts the kernel's timeouts, so a blocking call is made only after `poll` has seen data.
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)
        sock.setblocking(True)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _POLL_TIMEVAL)

    def _poll(self, events: int, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._socket, events)
        return bool(poller.poll(1000 * seconds))

    def _handshake(self) -> bool:
        self._send([zmtp.GREETING[: zmtp.OPENING_BYTES]], zmtp.OPENING_BYTES)
        while self._end < len(zmtp.GREETING):
            self._fill(None)
            if not zmtp.could_greet(self._buffer[: self._end].tobytes()):
                return False
        self._at = len(zmtp.GREETING)
        rest = zmtp.GREETING[zmtp.OPENING_BYTES :] + zmtp.ready(b"DEALER")
        self._send([rest], len(rest))
        return zmtp.socket_type(self._frame(None)[1]) == b"ROUTER"

    def send(self, header: bytes, pieces: list[Bytes], size: int) -> None:
        now = time.monotonic()
        # After a pause, check that the connection is alive. A request sent into a dead one has an unknown outcome.
        if self._used_at is None or (
            now - self._used_at > _FASTEST_RESTART_SECONDS and not self._midway and self._poll(select.POLLRDHUP, 0)
        ):
            self._connect()
        self._used_at = now
        opening = zmtp.opening(header, size)
        self._midway = True
        self._send([opening, *pieces], len(opening) + size)

    def _send(self, pieces: list[Bytes], size: int) -> None:
        while True:
            try:
                if len(pieces) == 1:
                    sent = self._socket.send(pieces[0], _NOW)
                else:
                    sent = self._socket.sendmsg(pieces[:_MOST_PIECES], (), _NOW)
            except BlockingIOError:
                sent = 0
            except OSError:
                raise ConnectionLost from None
            if not (size := size - sent):
                return
            pieces = after(pieces, sent)
            if not self._poll(select.POLLOUT, POLL_SECONDS):
                self._deadline.check_after_wait()

    def _fill(self, ping: Callable[[], bytes] | None) -> None:
        """Reads at least one more byte into the buffer."""
        buffer, kept = self._buffer, self._end - self._at
        if kept:
            buffer[:kept] = buffer[self._at : self._end]
            buffer = buffer[kept:]
        self._at, self._end = 0, kept
        while not self._readable.poll(POLL_MS):
            self._deadline.check_after_wait()
            if ping and self._poll(select.POLLOUT, 0):
                opening = zmtp.opening(ping(), 0)
                self._send([opening], len(opening))
        try:
            count = self._socket.recv_into(buffer, min(self._read_size, len(buffer)))
        except OSError:
            raise ConnectionLost from None
        if not count:
            raise ConnectionLost
        self._end += count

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
                count = self._socket.recvmsg_into(targets[:_MOST_PIECES], 0, _ALL)[0]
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


def _disconnect(sock: socket.socket, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)  # closing alone would leave it open in any forked child
    sock.close()
