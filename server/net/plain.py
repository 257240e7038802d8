"""The socket of a server without a secret: plain sockets that speak as a ZeroMQ ROUTER."""

import contextlib
import socket
from collections.abc import Callable

from hogwild.protocol import limits, zmtp
from hogwild.protocol.payload import Bytes, after
from hogwild.server.net.connection import Connection
from hogwild.server.net.connection_limit import ConnectionLimit
from hogwild.server.net.endpoint import Endpoint
from hogwild.server.net.listener import Listener

_HELLO = zmtp.GREETING + zmtp.ready(b"ROUTER")
_SCRATCH_BYTES = 128 << 10  # a small request takes one read; the rest of a larger one is read into its payload
_HEADER_READ_BYTES = 4 << 10
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)


class PlainConnection(Connection):
    def __init__(self, sock: socket.socket, endpoint: Endpoint, scratch: memoryview, limit: ConnectionLimit) -> None:
        super().__init__(sock, endpoint, limit)
        self._scratch, self.ready, self._greeted = scratch, False, False
        self._partial, self._wanted = bytearray(), 0  # the start of a header or command, and its full size
        self._left, self._more = 0, False  # bytes still to come of a payload frame, and whether another follows
        self._read_size = len(scratch)
        self._unsent = memoryview(b"")
        self._loop.add_reader(sock.fileno(), self._read)
        limit.admit(self)
        self._send_command(_HELLO)

    def close(self) -> None:
        super().close()
        self._partial = bytearray()

    def _read(self) -> None:
        """Reads only once, so that no client starves the others."""
        request = self._request
        space = request.space(self._left) if request and self._left else None
        try:
            count = self._socket.recv_into(space or self._scratch, 0 if space else self._read_size)
        except BlockingIOError:
            return
        except OSError:
            count = 0
        if not count:
            self.close()
        elif request and space:
            request.received += count
            self._consumed(count)
        elif not self._partial:
            self._parse(self._scratch, count)
        else:
            self._gather(count)

    def _gather(self, count: int) -> None:
        try:
            self._partial += self._scratch[:count]
            if len(self._partial) >= self._wanted:
                self._endpoint.hold_header(self, 0, self.close)
                self._parse(memoryview(self._partial), len(self._partial))
            else:
                self._hold_header()
        except MemoryError:  # the position in the stream is lost, so the client must send it all again
            self.close()

    def _hold_header(self) -> None:
        if self.open and not self._endpoint.hold_header(self, self._wanted, self.close):
            self.close()  # the client tries again shortly

    def _parse(self, data: memoryview, end: int) -> None:
        at = self._wanted = 0
        if not self._greeted:
            if not zmtp.could_greet(bytes(data[: min(end, len(zmtp.GREETING))])):
                return self.close()
            if end < len(zmtp.GREETING):
                self._partial = bytearray(data[:end])
                return None
            at, self._greeted = len(zmtp.GREETING), True
        while at < end and self.open:
            if self._left:
                count = min(self._left, end - at)
                if self._request and (space := self._request.space(self._left)):
                    space[:count] = data[at : at + count]
                    self._request.received += count
                at += count
                self._consumed(count)
                continue
            if not (head := zmtp.read_head(data, at, end)):
                break
            flags, size, start = head
            if size > limits.FRAME_BYTES:
                return self.close()
            if self._more and not flags & zmtp.COMMAND:
                at, self._left, self._more = start, size, bool(flags & zmtp.MORE)
                self._read_size = _HEADER_READ_BYTES if size > len(self._scratch) else len(self._scratch)
                if not size:
                    self._consumed(0)
            elif start + size > end:
                self._wanted = start + size - at
                self._hold_header()
                break
            else:
                at = start + size
                self._take(flags, data[start:at].tobytes())
        if self.open and (at < end or self._partial):
            self._partial = bytearray(data[at:end])
        return None

    def _take(self, flags: int, frame: bytes) -> None:
        if not self.ready:
            self.ready = bool(flags & zmtp.COMMAND) and zmtp.socket_type(frame) in (b"DEALER", b"REQ", b"ROUTER")
            self._limit.silent.pop(self, None)
            if not self.ready:
                self.close()
        elif flags & zmtp.COMMAND:
            if answer := zmtp.pong(frame):
                self._send_command(answer)
        elif flags & zmtp.MORE:
            self._request, self._more = self._endpoint.begin(self, frame), True
        elif request := self._endpoint.begin(self, frame):
            self._endpoint.end(request, False)

    def _consumed(self, count: int) -> None:
        self._left -= count
        if not (self._left or self._more) and (request := self._request):
            self._request = None
            self._endpoint.end(request, True)

    def _send_command(self, command: bytes) -> None:
        with contextlib.suppress(ConnectionError):
            self.try_send(command, b"")

    def try_send(self, opening: bytes, part: Bytes) -> bool:
        if not self.open:
            raise ConnectionError
        if self._unsent:
            return False
        if (sent := self._send(opening, part)) < len(opening) + len(part):
            self._unsent = memoryview(b"".join(after([opening, part], sent)))
            self._loop.add_writer(self._socket.fileno(), self._write)
        return True

    def _send(self, first: Bytes, second: Bytes) -> int:
        try:
            return (
                self._socket.sendmsg((first, second), (), _NO_SIGNAL)
                if second
                else self._socket.send(first, _NO_SIGNAL)
            )
        except BlockingIOError:
            return 0
        except OSError:
            self.close()
            raise ConnectionError from None

    def _write(self) -> None:
        with contextlib.suppress(ConnectionError):
            self._unsent = self._unsent[self._send(self._unsent, b"") :]
        if not self._unsent:
            self._unsent = memoryview(b"")
            self._loop.remove_writer(self._socket.fileno())
            self._endpoint.flush(self)


class PlainServerSocket(Listener):
    def __init__(self, cleanup: contextlib.ExitStack, admits: Callable[[socket.socket], bool] | None) -> None:
        super().__init__(cleanup, admits)
        self._scratch = memoryview(bytearray(_SCRATCH_BYTES))

    def _serve(self, sock: socket.socket) -> None:
        PlainConnection(sock, self._endpoint, self._scratch, self._limit)

    def try_send(self, peer: PlainConnection, header: bytes, part: Bytes) -> bool:
        return peer.try_send(zmtp.opening(header, len(part)), part)

    def connected(self, peer: PlainConnection) -> bool:
        return peer.open
