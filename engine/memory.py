"""Files mapped as shared memory."""

import contextlib
import copy
import ctypes
import errno
import mmap
import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from hogwild.protocol.errors import LimitError

HUGE_PAGE = 2 << 20
_MAP_FIXED, _MAP_NORESERVE, _MADV_COLLAPSE = 0x10, 0x4000, 25
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def use_huge_pages(address: int, size: int) -> None:
    """Saves most of the TLB misses of random row access. It changes no value, and before Linux 6.1 does nothing."""
    for start in range(address + -address % HUGE_PAGE, address + size - HUGE_PAGE + 1, HUGE_PAGE):
        _libc.madvise(start, HUGE_PAGE, _MADV_COLLAPSE)  # one at a time, since a failure ends the call


def _reserve(size: int, access: int = _READ_WRITE) -> np.ndarray:
    """Returns address space, aligned for huge pages, that takes no memory until it is written."""
    alignment = HUGE_PAGE if size >= HUGE_PAGE else mmap.PAGESIZE
    reserved = np.frombuffer(mmap.mmap(-1, size + alignment, mmap.MAP_PRIVATE | _MAP_NORESERVE, access), np.uint8)
    return reserved[-reserved.ctypes.data % alignment :][:size]


def _map_into(space: np.ndarray, path: Path, offset: int, private: bool) -> None:
    access = _READ_WRITE if space.flags.writeable else mmap.PROT_READ
    flags = (mmap.MAP_PRIVATE | _MAP_NORESERVE if private else mmap.MAP_SHARED) | _MAP_FIXED
    with open(path, "rb" if private else "r+b") as file:
        if _libc.mmap(space.ctypes.data, len(space), access, flags, file.fileno(), offset) == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))


def read_only(path: Path) -> np.ndarray:
    """Maps a file that is not empty. Unlike numpy's mapping, this holds no descriptor."""
    _map_into(space := _reserve(path.stat().st_size, mmap.PROT_READ), path, 0, private=True)
    return space


def with_room(path: Path, start: int, end: int, size: int) -> np.ndarray:
    """Returns `size` bytes that begin with part of a file, copy-on-write. Only pages that are written take memory."""
    skipped = start % mmap.PAGESIZE
    space = _reserve(skipped + size)
    if end > start:
        _map_into(space[: skipped + end - start], path, start - skipped, private=True)
    return space[skipped:]


class Mapping:
    """A whole file, mapped for as long as this object or any view of `bytes` lives.

    With `room`, the file may grow to that size. What lies beyond its end must not be touched.
    """

    def __init__(self, path: Path, private: bool = False, room: int = 0) -> None:
        self.path = path
        self.bytes = _reserve(max(path.stat().st_size, room))
        self.address: int = self.bytes.ctypes.data
        _map_into(self.bytes, path, 0, private)

    def free(self) -> None:
        """Takes the file's memory back, even from other processes that map it. It then reads as zeros."""
        _libc.madvise(self.address, len(self.bytes), mmap.MADV_REMOVE)

    def private(self, used: int | None = None) -> "Mapping":
        """Returns a copy-on-write mapping. If the file has room to grow, `used` must say how many bytes it holds."""
        try:
            return Mapping(self.path, private=True, room=len(self.bytes))
        except FileNotFoundError:  # the file has been deleted, so only this mapping has its content
            duplicate = copy.copy(self)
            duplicate.bytes = self.bytes[:used].copy()
            duplicate.address = duplicate.bytes.ctypes.data
            return duplicate


class Allocator:
    """Makes the files under one folder, within the filesystem's space and an optional limit."""

    def __init__(self, root: Path, limit: int | None = None) -> None:
        self._root = root
        self._limit = limit
        self._lock = threading.Lock()
        self._claimed = 0  # as last counted, plus all that has been made since
        self._count_in = 0  # allocations until the files are counted again
        self._sparse: list[Path] = []  # the files that it has made whose space is claimed later

    def _sizes(self) -> list[int]:
        sizes = []
        for path in self._root.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                sizes.append(path.lstat().st_size)
        return sizes

    def used(self) -> int:
        return sum(self._sizes())

    def _check_limit(self, extra: int, needs: str) -> None:
        """Counting visits every file, so it is done before a refusal, and otherwise less often as files multiply."""
        if self._limit is None:
            return
        self._count_in -= 1
        if self._count_in < 0 or self._claimed + extra > self._limit:
            sizes = self._sizes()
            self._claimed, self._count_in = sum(sizes), len(sizes) // 8
        if extra > (left := max(self._limit - self._claimed, 0)):
            raise LimitError(f"{needs}, but the server's --max-memory leaves {left:,}; raise it")
        self._claimed += extra

    def _free(self) -> int:
        promised = 0
        for path in self._sparse:
            with contextlib.suppress(FileNotFoundError):
                found = path.stat()
                promised += max(found.st_size - 512 * found.st_blocks, 0)
        return max(shutil.disk_usage(self._root).free - promised, 0)

    @contextlib.contextmanager
    def _explained_if_full(self, purpose: str, size: int) -> Iterator[str]:
        needs = f"{purpose} needs {size:,} bytes of shared memory"
        try:
            yield needs
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise LimitError(
                f"{needs}, but {self._root.parent} has {self._free():,} free. Enlarge it (in Docker, --shm-size),"
                " point HOGWILD_SHM_DIR at a larger tmpfs, or free what dead runs left with `hogwild clean`"
            ) from None

    @contextlib.contextmanager
    def _lengthened(self, path: Path, before: int, size: int, purpose: str) -> Iterator[None]:
        """Extends a file, and undoes that if it or the body of the `with` fails."""
        with self._explained_if_full(purpose, size - before) as needs:
            try:
                if size - before > self._free():
                    raise OSError(errno.ENOSPC, "full")
                with self._lock:  # until the file has its size, another thread's count would miss it
                    self._check_limit(size - before, needs)
                    os.truncate(path, max(size, before))
                yield
            except Exception:
                if before:
                    os.truncate(path, before)
                else:
                    path.unlink(missing_ok=True)
                raise

    def check_room(self, size: int, purpose: str) -> None:
        """Raises unless that much is left. It claims none."""
        with self._explained_if_full(purpose, size) as needs, self._lock:
            if size > self._free():
                raise OSError(errno.ENOSPC, "full")
            self._check_limit(size, needs)
            self._claimed -= size

    def allocate(self, path: Path, size: int, purpose: str, claimed: bool = True) -> Mapping:
        """Makes or extends a file. Space must be claimed before it is used, since on a full tmpfs that is a SIGBUS."""
        with self._explained_if_full(purpose, size):
            path.touch()
        if not claimed and path not in self._sparse:
            self._sparse.append(path)
        with self._lengthened(path, path.stat().st_size, size, purpose):
            mapping = Mapping(path)
            if claimed:
                _claim(mapping, [range(size)])
        return mapping

    def extend(self, sizes: dict[Mapping, int], purpose: str) -> None:
        """Extends all of some files, or none, within the `room` that they were mapped with."""
        with contextlib.ExitStack() as extended:
            for mapping, size in sizes.items():
                if size > (before := mapping.path.stat().st_size):
                    extended.enter_context(self._lengthened(mapping.path, before, size, purpose))
                    _claim(mapping, [range(before, size)])

    def claim(self, mapping: Mapping, extents: list[range], purpose: str) -> None:
        """Gives memory to parts of a sparse file. It changes no value, so it may be repeated."""
        with self._explained_if_full(purpose, sum(map(len, extents))):
            _claim(mapping, extents)


def _claim(mapping: Mapping, extents: Iterable[range]) -> None:
    with open(mapping.path, "r+b", buffering=0) as file:
        for extent in extents:
            for page in range(extent.start - extent.start % HUGE_PAGE, extent.stop - HUGE_PAGE + 1, HUGE_PAGE):
                os.posix_fallocate(file.fileno(), page, 1)  # collapsing 1 small page is far quicker than 512
                use_huge_pages(mapping.address + page, HUGE_PAGE)
            os.posix_fallocate(file.fileno(), extent.start, len(extent))


def replace_file(path: Path, content: bytes) -> None:
    """Atomic against a kill. Shared memory does not outlive the machine, so there is no fsync."""
    draft = path.with_name(f"{path.name}.new")
    try:
        draft.touch(0o600)
        draft.write_bytes(content)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        draft.unlink(missing_ok=True)
        raise LimitError(f"there is no room to write {path}; free some, or enlarge its filesystem") from None
    os.replace(draft, path)
