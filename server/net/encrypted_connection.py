"""One client's connection of encrypted records. Small messages are dealt with at once, and large ones in threads."""

import socket

from hogwild.protocol import records
from hogwild.protocol.payload import Bytes
from hogwild.server.net.cipher_threads import CipherThreads
from hogwild.server.net.connection import Connection
from hogwild.server.net.connection_limit import ConnectionLimit
from hogwild.server.net.endpoint import Endpoint, Request

_SLOW_TO_ENCRYPT_BYTES, _LARGE_BYTES = 32 << 10, 128 << 10
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)
_FAULTS = OSError, MemoryError, records.BadRecord  # each loses the place in the stream, so the client must send again


class EncryptedConnection(Connection):
    def __init__(
        self, sock: socket.socket, session: records.Session, may_write: bool, endpoint: Endpoint,
        limit: ConnectionLimit, threads: CipherThreads,
    ) -> None:  # fmt: skip
        super().__init__(sock, endpoint, limit)
        self._may_write, self._threads = may_write, threads
        self._received, self._sent = records.Decrypter(session.client_key), records.Encrypter(session.server_key)
        self._has_failed = self._was_used = False
        self._in_payload = self._holds_header = self._waits_to_write = False
        # For `work`.
        self._space: memoryview | None = None
        self._has_reply = self._takes_reply = False  # the endpoint has a large one waiting; and may now hand it over
        self._reply: tuple[bytes, Bytes] | None = None
        self._loop.add_reader(sock.fileno(), self._read)
        limit.admit(self)
        if self.open:
            del limit.silent[self]
            self._send_message(b"", b"")  # which tells the client that its ticket was good
            self._after_sending()

    def tick(self) -> None:
        if not self._was_used:
            self._received.free()
            self._sent.free()
        self._was_used = False

    # Receiving.

    def _read(self) -> None:
        self._was_used = True
        if self._large_space():
            return self._threads.add(self)
        self._receive_some()
        return self._take_records()

    def _large_space(self) -> memoryview | None:
        request = self._request
        if not (request and request.arriving and request.message.size > _LARGE_BYTES):
            return None
        return request.space(request.message.size - request.received)

    def _receive_some(self) -> bool:
        try:
            count = self._socket.recv_into(self._received.room())
            self._received.note_read(count)
        except BlockingIOError:
            return False
        except _FAULTS:
            count = 0
        self._has_failed |= not count
        return bool(count)

    def _take_records(self) -> None:
        received = self._received
        try:
            while received.is_whole and self.open and not self._has_failed:
                self._take_payload() if self._in_payload else self._take_header()
        except _FAULTS:
            self._has_failed = True
        is_large = received.size > records.PAYLOAD_BYTES
        if self.open and (is_large or self._holds_header):
            self._holds_header = is_large
            self._has_failed |= not self._endpoint.hold_header(self, received.size * is_large, self.close)
        if self._has_failed:
            self.close()

    def _take_header(self) -> None:
        more, header = self._received.more, bytes(self._received.take())
        if self._holds_header:
            self._holds_header = not self._endpoint.hold_header(self, 0, self.close)
        request = self._endpoint.begin(self, header, self._may_write)
        if more:
            self._request, self._in_payload = request, True
        elif request:
            self._endpoint.end(request, False)

    def _take_payload(self) -> None:
        received, request = self._received, self._request
        more, size = received.more, received.size
        if request and request.received + size <= request.message.size and (space := request.space(size)):
            received.take_into(space)
            request.received += size
        else:
            received.take()  # first, so that a forged size cannot fail the request
            if request:
                request.space(size)
        if not more:
            self._in_payload = False
            self._end_payload()

    def _end_payload(self) -> None:
        if request := self._request:
            self._request = None
            self._endpoint.end(request, True)

    def _receive_part(self, space: memoryview, request: Request) -> None:
        received = self._received
        while self._in_payload and (received.is_whole or self._receive_some()) and received.size <= len(space):
            if received.is_whole:
                more, size = received.more, received.size
                received.take_into(space[:size])
                self._in_payload, space = more, space[size:]
                request.received += size

    # Sending.

    def try_send(self, header: bytes, part: Bytes) -> bool:
        if not self.open:
            raise ConnectionError
        self._was_used = True
        if self._takes_reply:
            self._takes_reply, self._reply = False, (header, part)
            return True
        if self._waits_to_write:
            return False
        if self._reply or len(part) > _LARGE_BYTES:
            self._has_reply = True
            self._threads.add(self)
            return False
        self._send_message(header, part)
        self._after_sending()
        if not self.open:
            raise ConnectionError
        return True

    def _send_message(self, header: bytes, part: Bytes) -> None:
        view, has_room = memoryview(part), True
        try:
            self._sent.add(header, bool(view))
            for start in range(0, len(view), records.PAYLOAD_BYTES):
                if has_room and len(view) >= _SLOW_TO_ENCRYPT_BYTES:  # the client wakes and works on those meanwhile
                    has_room = self._send_some()
                self._sent.add(view[start : (end := start + records.PAYLOAD_BYTES)], end < len(view))
            self._send_some()
        except MemoryError:
            self._has_failed = True

    def _send_some(self) -> bool:
        """Returns whether that was all."""
        try:
            self._sent.note_sent(self._socket.send(self._sent.unsent, _NO_SIGNAL))
        except BlockingIOError:
            pass
        except OSError:
            self._has_failed = True
        return not self._sent.unsent

    def _after_sending(self) -> None:
        if self._has_failed:
            self.close()
        elif self._sent.unsent and not self._waits_to_write:
            self._waits_to_write = True
            self._loop.add_writer(self._socket.fileno(), self._write)

    def _write(self) -> None:
        if self._send_some():
            self._waits_to_write = False
            self._loop.remove_writer(self._socket.fileno())
            self._endpoint.flush(self)
        self._after_sending()

    # A turn of `CipherThreads`.

    def before_work(self) -> None:
        has_reply, self._has_reply = self._has_reply, False
        if has_reply and self.open and not self._waits_to_write:
            self._takes_reply = True  # its memory stays as it is until `after_work`, since no request begins meanwhile
            try:
                self._endpoint.flush(self)
            except MemoryError:
                self._has_failed = True
            self._takes_reply = False
        self._space = self._large_space()

    def work(self) -> None:
        try:
            if self._reply and self.open:
                self._send_message(*self._reply)
            if self._space and self._request and self.open:
                self._receive_part(self._space, self._request)
        except _FAULTS:
            self._has_failed = True

    def after_work(self) -> None:
        self._reply = self._space = None
        if self.open:
            self._after_sending()
        if self.open and not self._in_payload:
            self._end_payload()
        self._take_records()
