"""How often a worker asks the server about the others while it waits for them."""

import time

LONGEST_PAUSE_SECONDS = 0.05
RESTART_SECONDS = 600.0  # that a worker may take to come back


def pause(waiting_since: float) -> None:
    time.sleep(min((time.monotonic() - waiting_since) / 10 + 0.002, LONGEST_PAUSE_SECONDS))
