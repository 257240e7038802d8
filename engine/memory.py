"""Files mapped as shared memory."""

import contextlib
import copy
import ctypes
import errno
import mmap
import os
import shutil
import threading
from pathlib import Path

import numpy as np

from hogwild.protocol.errors import LimitError

_HUGE_PAGE = 2 << 20
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def use_huge_pages(address: int, size: int) -> None:
    """Spares random row access most of its TLB misses. It changes no value, and before Linux 6.1 does nothing."""
    for start in range(address + -address % _HUGE_PAGE, address + size - _HUGE_PAGE + 1, _HUGE_PAGE):
        _libc.madvise(start, _HUGE_PAGE, _MADV_COLLAPSE)  # one at a time, since a failure ends the call


class Mapping:
    """A whole file, mapped for as long as this object or any view of `bytes` lives."""

    def __init__(self, path: Path, private: bool = False) -> None:
        self.path = path
        with open(path, "r+b") as file:
            size = os.fstat(file.fileno()).st_size
            # Huge pages need an aligned address, so the file is laid over part of a larger reservation.
            alignment = _HUGE_PAGE if size >= _HUGE_PAGE else mmap.PAGESIZE
            self._reservation = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE)
            reserved = np.frombuffer(self._reservation, np.uint8)
            skipped = -reserved.ctypes.data % alignment
            self.address: int = reserved.ctypes.data + skipped
            access, flags = (
                mmap.PROT_READ | mmap.PROT_WRITE,
                (mmap.MAP_PRIVATE if private else mmap.MAP_SHARED) | _MAP_FIXED,
            )
            if _libc.mmap(self.address, size, access, flags, file.fileno(), 0) == -1:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
        self.bytes = reserved[skipped : skipped + size]

    def private(self) -> "Mapping":
        """What is written to this stays in this process."""
        try:
            return Mapping(self.path, private=True)
        except FileNotFoundError:  # it has been wiped, and lives on only here
            twin = copy.copy(self)
            twin.bytes = self.bytes.copy()
            twin.address = twin.bytes.ctypes.data
            return twin


class Allocator:
    """Makes the files under one folder, within the filesystem's space and an optional limit."""

    def __init__(self, root: Path, limit: int | None = None) -> None:
        self._root = root
        self._limit = limit
        self._lock = threading.Lock()
        self._claimed = 0  # as last counted, plus all that has been made since
        self._count_in = 0  # allocations

    def _sizes(self) -> list[int]:
        sizes = []
        for path in self._root.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                sizes.append(path.stat().st_size)
        return sizes

    def used(self) -> int:
        return sum(self._sizes())

    def _check_limit(self, extra: int, needs: str) -> None:
        """Counting walks every file, so it is done before a refusal, and otherwise more rarely as they grow."""
        if self._limit is None:
            return
        self._count_in -= 1
        if self._count_in < 0 or self._claimed + extra > self._limit:
            sizes = self._sizes()
            self._claimed, self._count_in = sum(sizes), len(sizes) // 8
        if extra > (left := max(self._limit - self._claimed, 0)):
            raise LimitError(f"{needs}, but the server's --max-memory leaves {left:,}; raise it")
        self._claimed += extra

    def allocate(self, path: Path, size: int, purpose: str) -> Mapping:
        """Makes or extends a file. Its space is claimed now: a full tmpfs would be a SIGBUS later."""
        extra = size - (path.stat().st_size if path.exists() else 0)
        needs = f"{purpose} needs {extra:,} bytes of shared memory"
        try:
            if extra > shutil.disk_usage(self._root).free:
                raise OSError(errno.ENOSPC, "full")
            with open(path, "ab") as file:
                with self._lock:  # until the file has its size, another thread's count would miss it
                    self._check_limit(extra, needs)
                    file.truncate(max(size, size - extra))
                os.posix_fallocate(file.fileno(), 0, size)
        except (OSError, LimitError) as error:
            if extra == size:
                path.unlink(missing_ok=True)
            elif extra > 0:
                os.truncate(path, size - extra)
            if not (isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.ENOMEM)):
                raise
            raise LimitError(
                f"{needs}, but {self._root.parent} has {shutil.disk_usage(self._root).free:,} free. Enlarge it"
                " (in Docker, --shm-size), point HOGWILD_SHM_DIR at a larger tmpfs, or free what dead runs"
                " left with `hogwild clean`"
            ) from None
        mapping = Mapping(path)
        use_huge_pages(mapping.address, size)
        return mapping


def replace_file(path: Path, content: bytes) -> None:
    """Atomic against a kill. Shared memory does not outlive the machine, so there is no fsync."""
    draft = path.with_name(f"{path.name}.new")
    try:
        draft.write_bytes(content)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        raise LimitError(f"there is no room to write {path}; free some, or enlarge its filesystem") from None
    os.replace(draft, path)
