"""The files that a script writes for one epoch only, such as `epoch-3.pt`. Each must have that epoch's weights."""

import contextlib
import functools
import os

import msgspec

from hogwild.protocol.messages import Report
from hogwild.worker import job
from hogwild.worker.client.model import ModelClient
from hogwild.worker.warn import failing_the_job, listed

_FORMAT = 1


class _Note(msgspec.Struct):
    format: int
    written_until: int  # the last point whose files this rank has finished


def _identity(path: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        found = os.stat(path)
        return found.st_ino, found.st_mtime_ns
    return None


class EpochFiles:
    def __init__(self, client: ModelClient) -> None:
        self._client, self._name = client, f"epoch_files/{job.rank()}"
        self._first_writes: dict[str, tuple[str, int]] = {}  # each path's site and point
        self._rewritten: set[str] = set()  # such as `last.pt`
        self._pending: set[str] = set()  # a script's last save may have any weights, so these wait for the next loop
        self._wrong: dict[str, tuple[int, int] | None] = {}

    @property
    def sites(self) -> set[str]:
        """Of the script, that write such files."""
        return {site for path, (site, _) in self._first_writes.items() if path not in self._rewritten}

    @functools.cached_property
    def written_until(self) -> int:
        """By this rank, before any restart. `SavedWeights` has that for the files that rank 0 writes too."""
        with self._client.lock:
            text = self._client.request(Report).notes.get(self._name)
        return msgspec.json.decode(text, type=_Note).written_until if text else 0

    def note_written(self, point: int) -> None:
        """With the client's lock."""
        self._client.request(Report, notes={self._name: msgspec.json.encode(_Note(_FORMAT, point)).decode()})

    def note(self, path: str, site: str, point: int, has_other_weights: bool) -> None:
        if self._first_writes.setdefault(path, (site, point))[1] != point:
            self._rewritten.add(path)
        if has_other_weights:
            self._pending.add(path)

    def forget(self, path: str) -> None:
        self._first_writes.pop(path, None)

    def before_loop(self) -> None:
        self._wrong |= {path: _identity(path) for path in self._pending}
        self._pending = set()

    def check(self) -> None:
        """At the end, since the script or another worker may yet replace or remove them."""
        wrong, self._wrong = sorted(path for path, was in self._wrong.items() if was and was == _identity(path)), {}
        if wrong:
            raise failing_the_job(
                f"the training is done, but the weights in {listed(wrong)} are another epoch's, since the job had gone"
                f" on when worker {job.rank()} came to save them. Delete those files. To leave them out, save only"
                " `if not loader.was_done`"
            )
