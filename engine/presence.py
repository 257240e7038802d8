"""Shows who is alive, by file locks. The system releases them when their holder dies, but not when it pauses."""

import fcntl
import os
import struct
import weakref
from pathlib import Path

from hogwild.engine import layout as at

_open: "weakref.WeakSet[Presence]" = weakref.WeakSet()


class Presence:
    """One opening of an arena's lock file. Its locks belong to it, and not to the whole process."""

    def __init__(self, arena: Path) -> None:
        self.descriptor = os.open(arena / at.LOCK_FILE, os.O_RDWR)
        self.close = weakref.finalize(self, os.close, self.descriptor)
        self.close.atexit = False  # optimizers may still push as they close
        _open.add(self)

    def _call(self, command: int, kind: int, who: int) -> bytes:
        return fcntl.fcntl(self.descriptor, command, struct.pack("hhqqi4x", kind, os.SEEK_SET, who, 1, 0))

    def claim(self, who: int) -> bool:
        """False if it is claimed already."""
        try:
            self._call(fcntl.F_OFD_SETLK, fcntl.F_WRLCK, who)
        except BlockingIOError:
            return False
        return True

    def is_claimed(self, who: int) -> bool:
        """Whether another opening of the file has claimed it."""
        return bool(struct.unpack_from("h", self._call(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, who))[0] != fcntl.F_UNLCK)

    def release(self, who: int) -> None:
        self._call(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, who)


def _close_all() -> None:
    """Otherwise a DataLoader's forked processes would make a dead worker seem alive."""
    for presence in list(_open):
        presence.close()


os.register_at_fork(after_in_child=_close_all)
