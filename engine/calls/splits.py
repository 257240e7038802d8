"""How a kernel's work is fitted to its size: how many threads share it, and whether its stores bypass the cache."""

import functools
from typing import NamedTuple

from hogwild.engine.calls import cpu
from hogwild.engine.layout import MAX_LANES


class Split(NamedTuple):
    """A kernel's work is divided into *lanes*, which threads take until none is left."""

    lanes: int
    threads: int
    pool: int  # the address of OpenMP's `GOMP_parallel`, or zero to start new threads


ALONE = Split(lanes=1, threads=1, pool=0)
# Below these sizes, waking a thread and moving the data to its core costs more than the thread saves.
_ELEMENTS_A_NEW_THREAD = 1 << 18 if cpu.has_slow_shared_cache() else 1 << 20
ELEMENTS_A_POOL_THREAD = 1 << 16
# Copying an element of a lookup's gradient costs as much as updating this many.
COPY_COST = 4 if cpu.has_slow_shared_cache() else 1
# From these sizes up, stores bypass the cache. A process's own data would leave the cache before it was read again.
# Data for another process is quicker to read from memory than from this core's cache.
STREAM_OWN_BYTES, STREAM_SHARED_BYTES = 6 << 20, 32 << 10
# For a reply that the worker writes itself.
STREAM_REPLY_BYTES = 512 << 10 if cpu.has_slow_shared_cache() else STREAM_OWN_BYTES


@functools.lru_cache(maxsize=256)  # each table asks three times a step
def split_for(elements: int, threads: int, pool: int = 0) -> Split:
    """With a `pool`, the result may have more lanes than a journal has room for."""
    if pool and (lanes := min(elements // ELEMENTS_A_POOL_THREAD, threads)) > 1:
        return Split(lanes, threads, pool)  # all the threads, since OpenMP ends any that a job leaves out
    lanes = max(min(elements // _ELEMENTS_A_NEW_THREAD, threads, MAX_LANES), 1)
    return Split(lanes=lanes, threads=lanes, pool=0)
