"""How a worker that maps the arena asks its server for new ids' rows: a datagram each way, between sockets there.

Even an empty request costs a quarter of a small step. A datagram is only a hint, so it needs none of a request's
retries or errors: the server may ignore it, and its answer says only that the worker should look again. If ids still
have no row, or no answer comes, the worker makes an ordinary lookup.
"""

import socket
from pathlib import Path

from hogwild.protocol.model import Keyed

SERVER_FILE = "new-ids"  # in the arena's folder. A worker's is `new-ids-N` in its model's, for its slot N
# A datagram is these words, and then the ids. The answer is its NUMBER. SEQ is that of the worker's last request.
NUMBER, EPOCH, WORKER, SEQ, TENSOR = range(5)
HEADER_WORDS, MOST_IDS = 5, 8192


def needs_only_new_ids(options: Keyed) -> bool:
    """Whether a table with room gives an id its row at once, and sweeps out no other meanwhile."""
    return options.min_count == 1 and not options.steps_to_live


def bound_to(path: Path) -> socket.socket | None:
    """None if there can be no socket there, as when the path is too long for one."""
    made = None
    try:
        path.unlink(missing_ok=True)
        made = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        made.bind(str(path))
    except OSError:
        if made:
            made.close()
        return None
    return made
