"""Keeps connections from taking the descriptors that saving and shared memory need."""

import logging
import os
import resource
from typing import Protocol

log = logging.getLogger("hogwild")

_RESERVED_DESCRIPTORS = 40
_HANDSHAKE_TICKS = 60


class Closes(Protocol):
    def close(self) -> None:
        """Calls `ConnectionLimit.remove`."""


class ConnectionLimit:
    def __init__(self) -> None:
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most = max(descriptors - len(os.listdir("/proc/self/fd")) - _RESERVED_DESCRIPTORS, 4)
        self.all: dict[Closes, int] = {}  # each with its descriptors
        self.silent: dict[
            Closes, int
        ] = {}  # those in their handshake, oldest first, each with the tick that it came at
        self._used = self._ticks = 0
        self._has_warned = False

    @property
    def is_full(self) -> bool:
        """Whether the connections that have finished their handshake are at the limit by themselves."""
        return self._warn_if(self._used - sum(map(self.all.__getitem__, self.silent)) >= self._most)

    def admit(self, connection: Closes, descriptors: int = 1) -> None:
        """If there are now too many, it closes the oldest silent ones. That may be the new one."""
        self.all[connection], self.silent[connection] = descriptors, self._ticks
        self._used += descriptors
        while self.silent and self._warn_if(self._used > self._most):
            next(iter(self.silent)).close()

    def remove(self, connection: Closes) -> None:
        self._used -= self.all.pop(connection, 0)
        self.silent.pop(connection, None)

    def tick(self) -> None:
        self._ticks += 1
        for connection in [each for each, since in self.silent.items() if self._ticks - since > _HANDSHAKE_TICKS]:
            connection.close()

    def _warn_if(self, is_over: bool) -> bool:
        if is_over and not self._has_warned:
            self._has_warned = True
            log.warning("has only %d descriptors for connections, so some must wait; raise `ulimit -n`", self._most)
        return is_over
