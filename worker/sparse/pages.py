"""Huge pages for a worker's own tables, where each random row would otherwise cost a walk of the page tables."""

import ctypes

_HUGE_PAGE, _MADV_COLLAPSE = 2 << 20, 25
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def make_huge(address: int, size: int) -> None:
    """Changes no value and no address. Needs Linux 6.1 and free huge pages; without them, a no-op."""
    start, end = -(-address // _HUGE_PAGE) * _HUGE_PAGE, (address + size) // _HUGE_PAGE * _HUGE_PAGE
    if start < end:
        _madvise(start, end - start, _MADV_COLLAPSE)
