"""What a client's connection has, whether it is plain or encrypted."""

import asyncio
import socket

from hogwild.server.net.connection_limit import ConnectionLimit
from hogwild.server.net.endpoint import Endpoint, Request


class Connection:
    def __init__(self, sock: socket.socket, endpoint: Endpoint, limit: ConnectionLimit) -> None:
        self._socket, self._endpoint, self._limit = sock, endpoint, limit
        self._loop, self.open = asyncio.get_running_loop(), True
        self._request: Request | None = None  # the one that the payload now coming is for

    def close(self) -> None:
        if self.open:
            self.open = False
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
            self._limit.remove(self)
            self._endpoint.hold_header(self, 0, self.close)
            self._loop.call_soon(self._endpoint.lost, self)
