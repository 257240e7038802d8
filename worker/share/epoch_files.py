"""The files that a script writes between loops. One such as `epoch-3.pt` must have that epoch's weights."""

import contextlib
import functools
import os
import zlib

import msgspec

from hogwild.worker import job
from hogwild.worker.client.model import ModelClient
from hogwild.worker.share.notes import read_note, write_note
from hogwild.worker.warn import failing_the_job, listed

_FORMAT, _MOST_FILES = 1, 700  # which fit in a note


class _Note(msgspec.Struct):
    format: int
    points: dict[str, int]  # by the hash of a path: the last point whose weights it was written with


def _key(path: str) -> str:
    return f"{zlib.crc32(os.fsencode(path)):08x}"


def _identity(path: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        found = os.stat(path)
        return found.st_ino, found.st_mtime_ns
    return None


class EpochFiles:
    def __init__(self, client: ModelClient) -> None:
        self._client, self._name = client, f"epoch_files/{job.rank()}"
        self._new: dict[str, int] = {}  # with their own point's weights, since the last loop
        self._written: set[str] = set()  # by this process
        self._pending: set[str] = set()  # a script's last save may have any weights, so these wait for the next loop
        self._wrong: dict[str, tuple[int, int] | None] = {}

    @functools.cached_property
    def _points(self) -> dict[str, int]:
        with self._client.lock:
            note = read_note(self._client, self._name, _Note)
        return note.points if note else {}

    def has_written(self, path: str) -> bool:
        """This process has, so the file is no earlier one's work."""
        return path in self._written

    def was_written_by(self, path: str, point: int) -> bool:
        """Whether this rank had finished that file at this point or a later one."""
        return self._points.get(_key(path), 0) >= point

    def note(self, path: str, point: int, weights_of: int | None) -> None:
        """As it is written. `weights_of` is None for those of some later point."""
        self._written.add(path)
        if weights_of == point:
            self._new[path] = point
        elif weights_of is None or weights_of != self._points.get(_key(path)):
            self._pending.add(path)

    def forget(self, path: str) -> None:
        self._new.pop(path, None)

    def before_loop(self, records: bool) -> None:
        self._wrong |= {path: _identity(path) for path in self._pending}
        new, self._new, self._pending = self._new, {}, set()
        if new and records:
            points = self._points
            for path, point in new.items():
                points[_key(path)] = max(points.pop(_key(path), 0), point)
            self._points = dict(list(points.items())[-_MOST_FILES:])
            with self._client.lock:
                write_note(self._client, self._name, _Note(_FORMAT, self._points))

    def check(self) -> None:
        """At the end, since the script or another worker may yet replace or remove them."""
        wrong, self._wrong = sorted(path for path, was in self._wrong.items() if was and was == _identity(path)), {}
        if wrong:
            raise failing_the_job(
                f"the training is done, but the weights in {listed(wrong)} are another epoch's, since the job had gone"
                f" on when worker {job.rank()} came to save them. Rename or delete those files. To leave them out, save"
                " only `if not loader.was_done`"
            )
