"""Keeps connections from taking the descriptors that saving and shared memory need."""

import logging
import os
import resource
from collections.abc import Hashable
from typing import Generic, TypeVar

log = logging.getLogger("hogwild")

_RESERVED_DESCRIPTORS = 40
_Connection = TypeVar("_Connection", bound=Hashable)


class ConnectionLimit(Generic[_Connection]):
    def __init__(self) -> None:
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most = max(descriptors - len(os.listdir("/proc/self/fd")) - _RESERVED_DESCRIPTORS, 4)
        self.all: set[_Connection] = set()
        self.silent: dict[_Connection, None] = {}  # those that have not yet spoken our protocol, oldest first
        self._has_warned = False

    @property
    def is_full(self) -> bool:
        """Whether the connections that have spoken our protocol are at the limit by themselves."""
        return self._warn_if(len(self.all) - len(self.silent) >= self._most)

    def admit(self, connection: _Connection) -> _Connection | None:
        """Returns a connection to close, if there are now too many. It may be the new one."""
        self.all.add(connection)
        self.silent[connection] = None
        if not self._warn_if(len(self.all) > self._most):
            return None
        self.remove(oldest := next(iter(self.silent)))
        return oldest

    def remove(self, connection: _Connection) -> None:
        self.all.discard(connection)
        self.silent.pop(connection, None)

    def _warn_if(self, is_over: bool) -> bool:
        if is_over and not self._has_warned:
            self._has_warned = True
            log.warning("has descriptors for only %d connections, so some must wait; raise `ulimit -n`", self._most)
        return is_over
