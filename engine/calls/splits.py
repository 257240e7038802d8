"""How work is fitted to its size: over how many threads, and whether through the cache."""

import functools

from hogwild.engine.calls import cpu
from hogwild.engine.layout import MAX_LANES

# How many lanes, how many threads, and the address of OpenMP's `GOMP_parallel` or zero to start threads afresh.
Split = tuple[int, int, int]
ALONE = (1, 1, 0)
# Below these sizes, waking a thread and moving the data to its core costs more than the thread saves.
_ELEMENTS_A_NEW_THREAD = 1 << 18 if cpu.has_slow_shared_cache() else 1 << 20
ELEMENTS_A_POOL_THREAD = 1 << 16
COPY_COST = 4 if cpu.has_slow_shared_cache() else 1  # of an element of a lookup's gradient, in the elements above
# From these sizes up, stores bypass the cache. A process's own data would leave the cache before it was read again.
# Data for another process is quicker to read from memory than from this core's cache.
STREAM_OWN_BYTES, STREAM_SHARED_BYTES = 6 << 20, 32 << 10
STREAM_REPLY_BYTES = 512 << 10 if cpu.has_slow_shared_cache() else STREAM_OWN_BYTES  # that a worker writes itself


@functools.lru_cache(maxsize=256)  # each table asks three times a step
def split_for(elements: int, threads: int, pool: int = 0) -> Split:
    """With a `pool` there may be more lanes than a journal has."""
    if pool and (lanes := min(elements // ELEMENTS_A_POOL_THREAD, threads)) > 1:
        return lanes, threads, pool  # all the threads: OpenMP ends those that a job leaves out
    lanes = max(min(elements // _ELEMENTS_A_NEW_THREAD, threads, MAX_LANES), 1)
    return lanes, lanes, 0
