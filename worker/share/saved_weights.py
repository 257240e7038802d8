"""Rank 0's weights at the points where its script saved the model. A point is the number of loops made before it.

A note lists the points of each site in the script. The weights are files in the run's folder, if this machine has that.
"""

import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import msgspec
import safetensors.torch
from torch import Tensor

from hogwild.protocol import run_record
from hogwild.protocol.epochs import lineage_of
from hogwild.protocol.messages import Status
from hogwild.worker.client.model import ModelClient
from hogwild.worker.discovery.hosting import own_folder
from hogwild.worker.share.notes import read_note, write_note
from hogwild.worker.warn import warn

FOLDER = "saved-weights"
_NOTE, _FORMAT = "saves", 1
_MOST_SITES, _MOST_POINTS = 16, 100  # which fit in a note
_MOST_BYTES = 256 << 20  # of all files but each site's latest


class _Note(msgspec.Struct):
    format: int
    sites: dict[str, list[int]]  # the one that saved last is last


class SavedWeights:
    def __init__(self, client: ModelClient) -> None:
        self._client = client
        self._first_read: dict[str, list[int]] | None = None

    @functools.cached_property
    def sites(self) -> dict[str, list[int]]:
        with self._client.lock:
            note = read_note(self._client, _NOTE, _Note)
        sites = note.sites if note else {}
        self._first_read = sites.copy() if self._first_read is None else self._first_read
        return sites

    @property
    def last_point_at_start(self) -> int:
        """Before any that this process has added. -1 for none."""
        sites = self.sites if self._first_read is None else self._first_read
        return max((points[-1] for points in sites.values()), default=-1)

    def refresh(self) -> None:
        vars(self).pop("sites", None)

    def add(self, sites: set[str], point: int, weights: dict[int, Tensor]) -> None:
        """With the client's lock. The first weights that a point is given stay."""
        self.refresh()
        known = self.sites
        is_new = not any(point in points for points in known.values())
        for site in sites:
            known[site] = sorted({*known.pop(site, ()), point})[-_MOST_POINTS:]
        self.sites = dict(list(known.items())[-_MOST_SITES:])
        try:
            if weights and is_new:
                self._write(point, weights)
            write_note(self._client, _NOTE, _Note(_FORMAT, self.sites))
            self._prune()
        except OSError as error:
            warn(f"cannot keep the saved weights in {self._folder}, for use after a restart: {error}")

    def standing_for(self, point: int) -> int | None:
        """The last point up to this one with a save, since nothing better came later. Or the next that has a file."""
        points = self._points()
        last = max((each for each in points if each <= point), default=0)
        return next((each for each in points if each >= last and self._file(each).exists()), None)

    def read(self, point: int) -> dict[int, Tensor]:
        """Empty if rank 0 has just pruned them."""
        with contextlib.suppress(FileNotFoundError):
            return {int(index): values for index, values in safetensors.torch.load_file(self._file(point)).items()}
        return {}

    def has_all(self, point: int, indices: Iterable[int]) -> bool:
        with contextlib.suppress(FileNotFoundError), safetensors.safe_open(self._file(point), "pt") as file:
            return set(map(str, indices)).issubset(file.keys())
        return False

    def remove_if_temporary(self) -> None:
        """Files outside the run's folder are only for a restart."""
        if "_folder" in vars(self) and self._folder.is_relative_to(own_folder()):
            shutil.rmtree(self._folder, ignore_errors=True)

    def _points(self) -> list[int]:
        return sorted({point for points in self.sites.values() for point in points})

    @functools.cached_property
    def _folder(self) -> Path:
        with self._client.lock:
            runs = self._client.ask(Status()).info["server"]["dir"], os.environ.get(run_record.VARIABLE)
        run = next((Path(each) for each in runs if each and os.access(each, os.W_OK)), None)
        root = run / FOLDER if run else own_folder() / f"{FOLDER}-{self._client.server}"
        return root / hashlib.sha256(self._client.name.encode()).hexdigest()[:16]

    def _file(self, point: int) -> Path:
        return self._folder / f"{lineage_of(self._client.epoch)}-{point}.safetensors"

    def _write(self, point: int, weights: dict[int, Tensor]) -> None:
        self._folder.parent.mkdir(mode=0o700, exist_ok=True)
        self._folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            draft = Path(scratch, "draft")
            try:
                safetensors.torch.save_file(
                    {str(index): each.contiguous() for index, each in weights.items()}, draft, {"format": str(_FORMAT)}
                )
            except safetensors.SafetensorError as error:
                raise OSError(error) from None
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.replace(self._file(point))

    def _prune(self) -> None:
        wanted, room = {self._file(points[-1]) for points in self.sites.values()}, _MOST_BYTES
        for file in map(self._file, reversed(self._points())):
            with contextlib.suppress(FileNotFoundError):
                if file not in wanted and (room := room - file.stat().st_size) >= 0:
                    wanted.add(file)
        for path in set(self._folder.glob("*")) - wanted:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
