"""What a `Connection` needs of a socket."""

from collections.abc import Callable
from typing import Protocol

from hogwild.protocol.payload import Bytes, Scatter

POLL_SECONDS = 0.2  # the longest that any one call blocks
POLL_MS = int(1000 * POLL_SECONDS)
RECONNECT_SECONDS = 0.05


class ConnectionLost(Exception):
    """The connection is of no more use. What was sent on it may or may not have arrived."""


class Deadline(Protocol):
    """Keeps a call's deadline. A socket reports to it."""

    def note_progress(self) -> None: ...

    def note_handshake(self, accepted: bool) -> None: ...

    def note_connect_error(self, error: OSError) -> None: ...

    def check_after_wait(self) -> None:
        """Raises if it is time to give up on the call, or on this connection."""


class ClientSocket(Protocol):
    def send(self, header: bytes, pieces: list[Bytes], size: int) -> None:
        """Connects if need be."""

    def receive(self, ping: Callable[[], bytes]) -> tuple[bytes, bool]:
        """Returns the next message's header, and whether payload follows. Sends `ping()` after each silent poll."""

    def receive_payload(self, into: Scatter | None) -> int: ...

    def close(self) -> None: ...
