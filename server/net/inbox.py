"""Bounded memory for incoming payloads. It is reused, since fresh pages cost more than the update does."""

import collections

import numpy as np

from hogwild.protocol.errors import BusyError, LimitError
from hogwild.protocol.shortage import reason_for
from hogwild.server.background import free_in_thread

FREE_BYTES = 16 << 10  # a connection may always hold this much, so small requests never wait behind large ones


class Payload:
    def __init__(self, capacity: int) -> None:
        self.array = np.empty(capacity, np.uint8)
        self.view = self.array.data
        self.address: int = self.array.ctypes.data
        self.size = 0


class Inbox:
    def __init__(self, largest: int) -> None:
        self._largest = largest
        self._budget = largest // 4
        self._held = self._spared = 0
        self._spare: dict[int, list[Payload]] = collections.defaultdict(list)
        self._wanted: set[int] = set()

    def has_room(self, size: int) -> bool:
        return size <= FREE_BYTES or not self._held or self._held + size <= self._budget

    def count(self, size: int) -> None:
        """Counts memory that a socket holds. A negative size frees it."""
        self._held += size

    def take(self, size: int) -> Payload:
        if size > self._largest:
            raise LimitError(f"a payload of {size:,} bytes is over the server's --max-memory of {self._largest:,}")
        if not self.has_room(size):
            raise BusyError("the server is receiving as much as it has memory for")
        capacity = 1 << (size - 1).bit_length()  # pages that are never written cost nothing
        self._wanted.add(capacity)
        if self._spare[capacity]:
            payload = self._spare[capacity].pop()
            self._spared -= payload.size
        else:
            if self._held + self._spared + size > self._budget:
                self._free(set(self._spare))
            try:
                payload = Payload(capacity)
            except MemoryError as error:
                raise LimitError(
                    f"the server has no memory for a payload of {size:,} bytes: {reason_for(error)}"
                ) from None
        payload.size = size
        self._held += size if size > FREE_BYTES else 0
        return payload

    def give_back(self, payload: Payload) -> None:
        self._held -= payload.size if payload.size > FREE_BYTES else 0
        self._spared += payload.size
        self._spare[len(payload.array)].append(payload)

    def trim(self) -> None:
        """Frees the sizes that nobody has asked for since the last call."""
        self._free(self._spare.keys() - self._wanted)
        self._wanted.clear()

    def _free(self, capacities: set[int]) -> None:
        if unwanted := [payload for capacity in capacities for payload in self._spare.pop(capacity)]:
            self._spared -= sum(payload.size for payload in unwanted)
            free_in_thread(unwanted)
