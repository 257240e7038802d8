"""Binds a server's address, and accepts connections for as long as there are descriptors."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Callable

from hogwild.protocol import address as addresses
from hogwild.protocol import limits
from hogwild.server.net.connection_limit import ConnectionLimit
from hogwild.server.net.endpoint import Endpoint

log = logging.getLogger("hogwild")


class Listener:
    def __init__(self, cleanup: contextlib.ExitStack, admits: Callable[[socket.socket], bool] | None) -> None:
        self._loop, self._cleanup, self._admits = asyncio.get_running_loop(), cleanup, admits
        self._limit = ConnectionLimit()
        self._accepting = False

    def bind(self, address: str) -> str:
        if address.startswith("ipc://"):
            self._socket = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
            with contextlib.suppress(FileNotFoundError):
                os.unlink(address.removeprefix("ipc://"))  # a dead server's
            self._socket.bind(address.removeprefix("ipc://"))
            self._socket.listen(limits.WORKERS)
            return address
        six = "[" in address
        family, place = socket.AF_INET6 if six else socket.AF_INET, addresses.host_and_port(address)
        self._socket = self._cleanup.enter_context(
            socket.create_server(
                place, family=family, backlog=limits.WORKERS, dualstack_ipv6=six and socket.has_dualstack_ipv6()
            )
        )
        return f"{address.rpartition(':')[0]}:{self._socket.getsockname()[1]}"

    def start(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._socket.setblocking(False)
        self.tick()

    def _accept(self) -> None:
        if self._limit.is_full:
            return self._pause()
        try:
            sock, _ = self._socket.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # out of descriptors or memory, so trying again at once would only spin
            log.warning("cannot take a connection: %s", error.strerror)
            return self._pause()
        if self._admits and not self._admits(sock):
            return sock.close()
        sock.setblocking(False)
        with contextlib.suppress(OSError):  # it has gone already, which its first read will show
            for option in addresses.socket_options(sock.family == socket.AF_UNIX):
                sock.setsockopt(*option)
        return self._serve(sock)

    def _serve(self, sock: socket.socket) -> None:
        raise NotImplementedError

    def _pause(self) -> None:
        self._accepting = False
        self._loop.remove_reader(self._socket.fileno())

    def tick(self) -> None:
        if not self._accepting:
            self._accepting = True
            self._loop.add_reader(self._socket.fileno(), self._accept)
        self._limit.tick()

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        for connection in list(self._limit.all):
            connection.close()
