"""A client's end of a TCP or Unix connection. Subclasses put messages on it."""

import contextlib
import errno
import os
import select
import socket
import struct
import time
import weakref
from collections.abc import Callable

from hogwild.protocol import address
from hogwild.protocol.payload import Bytes, after
from hogwild.worker.client.client_socket import POLL_MS, POLL_SECONDS, RECONNECT_SECONDS, ConnectionLost, Deadline

MOST_PIECES = 1024  # that one system call takes
_FASTEST_RESTART_SECONDS = 0.1  # no server restarts sooner than this
_NOW = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
_POLL_TIMEVAL = struct.pack("ll", 0, int(1e6 * POLL_SECONDS))


class StreamSocket:
    def __init__(self, endpoint: str, deadline: Deadline) -> None:
        self._endpoint, self._deadline = endpoint, deadline
        self._socket: socket.socket
        self._close: Callable[[], object] = lambda: None
        self._used_at: float | None = None
        self._midway = False  # true between the parts of a request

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
        """Returns whether the server has accepted this client."""
        raise NotImplementedError

    def _send_message(self, header: bytes, pieces: list[Bytes], size: int) -> None:
        raise NotImplementedError

    def send(self, header: bytes, pieces: list[Bytes], size: int) -> None:
        now = time.monotonic()
        # After a pause, check that the connection is alive. A request sent into a dead one has an unknown outcome.
        if self._used_at is None or (
            now - self._used_at > _FASTEST_RESTART_SECONDS and not self._midway and self._poll(select.POLLRDHUP, 0)
        ):
            self._connect()
        self._used_at, self._midway = now, True
        self._send_message(header, pieces, size)

    def _send(self, pieces: list[Bytes], size: int) -> None:
        while True:
            try:
                if len(pieces) == 1:
                    sent = self._socket.send(pieces[0], _NOW)
                else:
                    sent = self._socket.sendmsg(pieces[:MOST_PIECES], (), _NOW)
            except BlockingIOError:
                sent = 0
            except OSError:
                raise ConnectionLost from None
            if not (size := size - sent):
                return
            pieces = after(pieces, sent)
            if not self._poll(select.POLLOUT, POLL_SECONDS):
                self._deadline.check_after_wait()

    def _read_some(self, buffer: memoryview, ping: Callable[[], bytes] | None) -> int:
        """At least one byte. It sends `ping()` after each silent poll."""
        while not self._readable.poll(POLL_MS):
            self._deadline.check_after_wait()
            if ping and self._poll(select.POLLOUT, 0):
                self._send_message(ping(), [], 0)
        try:
            count = self._socket.recv_into(buffer)
        except OSError:
            raise ConnectionLost from None
        if not count:
            raise ConnectionLost
        return count


def _disconnect(sock: socket.socket, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)  # closing alone would leave it open in any forked child
    sock.close()
