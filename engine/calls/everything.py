"""Fills the cache ahead of time, as for a Docker image: `python -m hogwild.engine.calls.everything`."""

import concurrent.futures
import itertools
import os
from collections.abc import Iterable

from hogwild.engine.calls import (
    admission,
    bags,
    bases,
    cache,
    clipping,
    copies,
    cpu,
    fingerprints,
    merging,
    push_copy,
    reading,
    rows,
    table_init,
)
from hogwild.engine.calls.cache import Unit

_PARTS = admission, bags, bases, clipping, copies, fingerprints, merging, push_copy, reading, rows, table_init
BESIDE_PUSH = [part.UNIT for part in _PARTS]


def compile_all(units: Iterable[Unit], levels: Iterable[str]) -> None:
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        list(threads.map(lambda job: cache.machine_code([job[0]], job[1]), itertools.product(units, levels)))


if __name__ == "__main__":
    compile_all([Unit("push"), *BESIDE_PUSH], cpu.LEVELS)  # the image may run on another CPU
