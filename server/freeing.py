"""Giving a large block of memory back takes time, so it is not done on the event loop."""

import threading
from typing import Any


def free_in_thread(owner: list[Any]) -> None:
    """Empties a list that holds the last references to some memory."""
    try:
        threading.Thread(target=owner.clear, name="hogwild-free", daemon=True).start()
    except RuntimeError:  # no memory for a thread, so this is urgent
        owner.clear()
