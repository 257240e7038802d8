"""Lends torch's own threads to the kernels. After a backward pass they are awake, with its gradients in cache."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path

import torch

_FORKED_WITHOUT_EXEC = 0x40  # among a process's flags


def pool() -> int:
    """The address of `GOMP_parallel` in the OpenMP that torch uses, or zero if that cannot be used."""
    return _pool(os.getpid())


@functools.cache
def _pool(pid: int) -> int:
    with contextlib.suppress(OSError, AttributeError):
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        if not flags & _FORKED_WITHOUT_EXEC:  # there OpenMP would wait for ever for its parent's threads
            return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    return 0
