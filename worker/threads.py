"""Lends torch's own threads to the kernels. After a backward pass they are awake, with its gradients in cache."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path

import numpy as np
import torch

from hogwild.engine.calls.splits import ALONE, ELEMENTS_A_POOL_THREAD, Split, split_for
from hogwild.protocol.entries import COUNT, ROWS, WHOLE, PayloadLayout
from hogwild.worker import torch_internals

_FORKED_WITHOUT_EXEC = 0x40  # among a process's flags


def split_updating(elements: int) -> Split:
    if elements < 2 * ELEMENTS_A_POOL_THREAD:
        return ALONE
    return split_for(elements, torch.get_num_threads(), openmp_pool())


def split_copying(layout: PayloadLayout) -> Split:
    """Copying is several times quicker than updating, except for rows, which cost a cache miss each."""
    return split_updating(layout.reply_size // (4 if layout.has_rows else 16))


def split_reading(entries: np.ndarray) -> Split:
    """As `split_copying`, where there is no payload to lay out."""
    elements = 0
    for entry in entries.tolist():
        elements += entry[COUNT] // 4 if entry[ROWS] == WHOLE else entry[COUNT]
    return split_updating(elements)


@functools.cache
def openmp_pool() -> int:
    """The address of `GOMP_parallel` in the OpenMP that torch uses, or zero if that cannot be used."""
    with contextlib.suppress(OSError, AttributeError):
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        if not flags & _FORKED_WITHOUT_EXEC:  # after a fork, OpenMP would wait for ever for its parent's threads
            return ctypes.cast(ctypes.CDLL(torch_internals.LIBRARY).GOMP_parallel, ctypes.c_void_p).value or 0
    return 0


os.register_at_fork(after_in_child=openmp_pool.cache_clear)  # asking for the pid on each call shows in a step
