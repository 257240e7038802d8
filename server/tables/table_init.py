"""Gives a fixed table its initial values.

Most of that time goes to the operating system, which must clear the memory. So a large table is initialized in the
background, and the rows that lookups name are done first. A save generates the rest as it writes. Anything else that
needs the whole table waits.
"""

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from hogwild.engine import first_rows
from hogwild.engine import layout as at
from hogwild.engine.memory import Allocator, Mapping
from hogwild.engine.model import SharedModel
from hogwild.protocol.entries import ShardSpec
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.model import ArrayKey
from hogwild.protocol.rules import WEIGHTS
from hogwild.server.storage.files import chunks

log = logging.getLogger("hogwild")

_AT_ONCE_BYTES = 64 << 20  # a smaller table is initialized as it is registered
_EXTENT_BYTES, _EXTENTS_AT_ONCE = 4096, 4096


def init_rows(shard_spec: ShardSpec, index: int, first: int, into: np.ndarray) -> None:
    """Fills whole rows, starting at this shard's row `first`."""
    init = shard_spec.tensors[index].init
    assert init
    first_rows.draw(init, shard_spec.row_lengths[index], shard_spec.rows[index].start + first, into)


def is_initialized_later(shard_spec: ShardSpec, index: int) -> bool:
    tensor = shard_spec.tensors[index]
    by_row = tensor.init is not None and tensor.init.by_row and tensor.is_server_initialized
    return by_row and tensor.takes_lookups and shard_spec.nbytes[index] > _AT_ONCE_BYTES


def _path(shared: SharedModel, index: int) -> Path:
    return shared.folder / f"init-{index}"


def _extent_rows(shard_spec: ShardSpec, index: int) -> int:
    return max(_EXTENT_BYTES // (4 * shard_spec.row_lengths[index]), 1)


def mark_uninitialized(
    allocator: Allocator, shared: SharedModel, shard_spec: ShardSpec, indices: Iterable[int], later: set[int]
) -> None:
    """Marks the tensors in `later`, of those that a model is about to gain."""
    for index in indices:
        _path(shared, index).unlink(missing_ok=True)  # left by a registration that failed
        if index in later:
            extents = -(-len(shard_spec.rows[index]) // _extent_rows(shard_spec, index))
            allocator.allocate(_path(shared, index), extents, f"table {shard_spec.tensors[index].name!r}")
            shared.words[at.INITIALIZING] = 1


class TableInit:
    def __init__(self, allocator: Allocator, shared: SharedModel) -> None:
        self._allocator, self._shared = allocator, shared
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self.error: HogwildError | None = None
        self._stopped = False

    @property
    def is_under_way(self) -> bool:
        return self._shared.words[at.INITIALIZING] != 0

    def unfinished(self) -> set[int]:
        found = self._shared.folder.glob("init-*") if self.is_under_way else ()
        return {int(path.name.partition("-")[2]) for path in found} & set(range(len(self._shared.spec.tensors)))

    def resume(self) -> None:
        """Starts two threads, one from each end, unless they are running. Calling it again retries after a failure."""
        if self.is_under_way and not (self._stopped or any(thread.is_alive() for thread in self._threads)):
            self._threads = [threading.Thread(target=self._try, args=(way,), daemon=True) for way in (1, -1)]
            for thread in self._threads:
                thread.start()

    def _try(self, way: int) -> None:
        try:
            self._finish(way)
            self.error = None
        except HogwildError as error:
            if not self.error:
                log.error("cannot finish initializing a table, and will try again: %s", error)
            self.error = error
        except FileNotFoundError:  # the model has been deleted, or its memory wiped
            self.error = HogwildError(f"the shared memory of model {self._shared.name!r} is gone")

    async def wait(self, seconds: float = math.inf) -> None:
        """Waits until every table is initialized, or the time is up."""
        deadline, self.error = time.monotonic() + seconds, None
        while self.unfinished() and time.monotonic() < deadline and not self._stopped:
            self.resume()
            await asyncio.sleep(0.01)
            if self.error:
                raise self.error

    def stop(self) -> None:
        self._stopped = True

    def _finish(self, way: int) -> None:
        for index in sorted(self.unfinished()):
            if (done := self._map(index)) is None:
                continue
            for first in range(0, len(done), _EXTENTS_AT_ONCE)[::way]:
                if self._stopped:
                    return
                self._init_extents(index, done, [range(first, min(first + _EXTENTS_AT_ONCE, len(done)))])
            _path(self._shared, index).unlink(missing_ok=True)
        if self.is_under_way:
            with self._shared.growing:  # or it might be about to gain another such table
                self._shared.words[at.INITIALIZING] = bool(self.unfinished())

    def _map(self, index: int) -> np.ndarray | None:
        with contextlib.suppress(FileNotFoundError):
            return Mapping(_path(self._shared, index)).bytes
        return None

    def fraction_done(self, index: int) -> float:
        done = self._map(index) if self.is_under_way else None
        return 1.0 if done is None else int(np.count_nonzero(done)) / len(done)

    def chunks(self, key: ArrayKey, array: np.ndarray) -> Iterator[np.ndarray]:
        """Yields an array as it will be once it is initialized, without touching the parts that have no memory yet."""
        (index, name), shard_spec = key, self._shared.shard_spec
        if (done := self._map(index)) is None:
            yield from chunks(array)
            return
        rows = _extent_rows(shard_spec, index)
        size = rows * shard_spec.row_length_of(key)
        for first in range(0, len(done), _EXTENTS_AT_ONCE):
            values = array[first * size :][: _EXTENTS_AT_ONCE * size]
            chunk = np.full(len(values), self._shared.spec.first_value(name), values.dtype)
            if name == WEIGHTS:
                init_rows(shard_spec, index, first * rows, chunk)
            for run in _runs(np.flatnonzero(done[first : first + _EXTENTS_AT_ONCE])):
                chunk[run.start * size : run.stop * size] = values[run.start * size : run.stop * size]
            yield chunk

    def init_rows_now(self, index: int, ids: np.ndarray) -> None:
        if (done := self._map(index)) is not None:
            shard_spec = self._shared.shard_spec
            extents = np.unique((ids - shard_spec.rows[index].start) // _extent_rows(shard_spec, index)).clip(
                0, len(done) - 1
            )
            self._init_extents(index, done, _runs(extents[done[extents] == 0]))

    def _init_extents(self, index: int, done: np.ndarray, runs: list[range]) -> None:
        """Initializes some runs of extents. It skips those that are done, since they may have been trained."""
        shared, shard_spec = self._shared, self._shared.shard_spec
        size, height = _extent_rows(shard_spec, index), len(shard_spec.rows[index])
        runs = [run for run in runs if not done[run.start : run.stop].all()]
        shared.claim(self._allocator, index, [range(run.start * size, min(run.stop * size, height)) for run in runs])
        arrays = {key[1]: values.reshape(height, -1) for key, values in shared.arrays.items() if key[0] == index}
        sums = {name: value for name in arrays if (value := shared.spec.first_value(name))}
        with self._lock:
            for run in runs:
                left = done[run.start : run.stop] == 0
                for part in [run] if left.all() else _runs(run.start + np.flatnonzero(left)):
                    rows = slice(part.start * size, part.stop * size)
                    init_rows(shard_spec, index, rows.start, arrays[WEIGHTS][rows].reshape(-1))
                    for name, value in sums.items():
                        arrays[name][rows] = value
                    done[part.start : part.stop] = 1


def _runs(numbers: np.ndarray) -> list[range]:
    """Returns the runs of consecutive numbers in an increasing array."""
    starts = np.flatnonzero(np.diff(numbers, prepend=-2) > 1)
    lengths = np.diff(starts, append=len(numbers))
    return [
        range(first, first + count) for first, count in zip(numbers[starts].tolist(), lengths.tolist(), strict=True)
    ]
