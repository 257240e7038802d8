"""The socket of a server with a secret. One port takes both CurveZMQ and `protocol/records.py`'s records."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

import msgspec

from hogwild.protocol import limits, records, zmtp
from hogwild.protocol.keys import Keys
from hogwild.protocol.payload import Bytes
from hogwild.server.net.cipher_threads import CipherThreads
from hogwild.server.net.connection_limit import ConnectionLimit
from hogwild.server.net.curve import CurveRouter
from hogwild.server.net.encrypted_connection import EncryptedConnection
from hogwild.server.net.endpoint import Endpoint
from hogwild.server.net.listener import Listener

_OPENING_BYTES = len(records.OPENING) + records.TICKET_BYTES
_MOST_TICKETS = 4 * limits.WORKERS  # that have not been used. The oldest go first


class _NewConnection:
    """Until its first bytes show which kind it is. `serve` is given a ticket, or None for ZeroMQ."""

    def __init__(
        self, sock: socket.socket, limit: ConnectionLimit, serve: Callable[[socket.socket, bytes | None], None]
    ) -> None:
        self._loop, self._socket, self._limit, self._serve = asyncio.get_running_loop(), sock, limit, serve
        self._opening = b""
        self._loop.add_reader(sock.fileno(), self._read)
        limit.admit(self)

    def _read(self) -> None:
        try:
            if not self._opening and self._socket.recv(1, socket.MSG_PEEK) == zmtp.GREETING[:1]:
                return self._serve(self._release(), None)
            self._opening += (data := self._socket.recv(_OPENING_BYTES - len(self._opening)))
        except BlockingIOError:
            return None
        except OSError:
            return self.close()
        if not (data and records.OPENING.startswith(self._opening[: len(records.OPENING)])):
            return self.close()
        if len(self._opening) == _OPENING_BYTES:
            self._serve(self._release(), self._opening[len(records.OPENING) :])
        return None

    def _release(self) -> socket.socket:
        self._loop.remove_reader(self._socket.fileno())
        self._limit.remove(self)
        return self._socket

    def close(self) -> None:
        self._release().close()


class EncryptedServerSocket(Listener):
    """A peer is an `EncryptedConnection`, or libzmq's id for one of its own."""

    def __init__(self, keys: Keys, cleanup: contextlib.ExitStack) -> None:
        super().__init__(cleanup, None)
        self._sessions: dict[bytes, tuple[records.Session, bool]] = {}  # by ticket, with whether it may write
        self._router = CurveRouter(keys, cleanup, self._limit, self._new_session)
        self._threads = cleanup.enter_context(contextlib.closing(CipherThreads()))

    def _new_session(self, may_write: bool) -> bytes:
        if len(self._sessions) >= _MOST_TICKETS:
            del self._sessions[next(iter(self._sessions))]
        session = records.Session.draw()
        self._sessions[session.ticket] = session, may_write
        return msgspec.msgpack.encode(session)

    def start(self, endpoint: Endpoint) -> None:
        self._router.start(endpoint)
        super().start(endpoint)

    def _serve(self, sock: socket.socket) -> None:
        _NewConnection(sock, self._limit, self._serve_by_kind)

    def _serve_by_kind(self, sock: socket.socket, ticket: bytes | None) -> None:
        if ticket is None:
            self._router.relay(sock)
        elif found := self._sessions.pop(ticket, None):  # only once, or a whole connection could be replayed
            EncryptedConnection(sock, *found, self._endpoint, self._limit, self._threads)
        else:
            sock.close()

    def try_send(self, peer: EncryptedConnection | bytes, header: bytes, part: Bytes) -> bool:
        return self._router.try_send(peer, header, part) if isinstance(peer, bytes) else peer.try_send(header, part)

    def connected(self, peer: EncryptedConnection | bytes) -> bool:
        return self._router.connected(peer) if isinstance(peer, bytes) else peer.open

    def tick(self) -> None:
        super().tick()
        self._router.tick()
        for connection in self._limit.all:
            if isinstance(connection, EncryptedConnection):
                connection.tick()

    def close(self) -> None:
        super().close()
        self._router.close()
