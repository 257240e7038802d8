"""The checkpoints in a run's folder: which has each tag, which share files, and so which must be kept.

It reads each manifest once, so that a save costs about the same however many checkpoints there are.
"""

import collections
import contextlib
import fcntl
import functools
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from hogwild.protocol import limits
from hogwild.server.storage import checksums
from hogwild.server.storage.files import stamp
from hogwild.server.storage.manifest import DamagedError, Label, Listed, Tag, read_label, read_manifest

DRAFT = "unfinished"
SUPERSEDED = ".superseded"  # ends the name of a checkpoint while its rewritten copy is moved into place
_NAME = re.compile(r"([0-9]+)(\.damaged)?")
_GROUP_RANDOM_BITS = 24


def names_in(root: Path) -> list[str]:
    """Lists a folder of checkpoints. First it puts back any that a kill caught while it was being rewritten."""
    for name in (name for name in os.listdir(root) if name.endswith(SUPERSEDED)):
        with contextlib.suppress(FileNotFoundError):  # another process has seen to it
            if (root / name.removesuffix(SUPERSEDED)).exists():
                shutil.rmtree(root / name)
            else:
                (root / name).rename(root / name.removesuffix(SUPERSEDED))
    return os.listdir(root)


@contextlib.contextmanager
def _locked(path: Path, how: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, how)
        except BlockingIOError:
            raise
        except OSError:  # this filesystem has no such locks
            pass
        yield
    finally:
        os.close(descriptor)


def unpruned(path: Path) -> contextlib.AbstractContextManager[None]:
    """Keeps a running server from removing a checkpoint while it is verified, which may outlast the next save."""
    return _locked(path, fcntl.LOCK_SH)


class Record(NamedTuple):
    number: int
    path: Path
    label: Label | None  # None if damage has hidden it
    is_set_aside: bool  # it was found damaged, and renamed


class Copy(NamedTuple):
    """One model in one checkpoint."""

    record: Record
    position: int
    model: Listed

    @property
    def arrays(self) -> Path:
        return self.record.path / self.model.file_names(self.position)[0]


def _models_in(record: Record) -> dict[str, Copy]:
    with contextlib.suppress(DamagedError):
        return {each.name: Copy(record, n, each) for n, each in enumerate(read_manifest(record.path).models)}
    return {}


def _is_same_file(one: Path, other: Path) -> bool:
    """A file that is missing counts as the same, since it is no second copy."""
    try:
        return one.samefile(other)
    except FileNotFoundError:
        return True


class Catalog:
    def __init__(self, directory: Path) -> None:
        self.directory, self.root = directory, directory / "checkpoints"
        self._known: dict[str, Record] = {}
        self._models_in = functools.lru_cache(maxsize=128)(_models_in)
        self._checksums: dict[tuple[int, int, int], str] = {}  # by a file's stamp
        self._is_whole: dict[int, bool] = {}  # by group: whether every shard has saved its part, if that is known
        self._last_group = 0
        self.records: list[Record] = []  # newest first, as of the last `refresh`
        self._usable: list[Record] = []

    def refresh(self) -> "Catalog":
        try:
            names = names_in(self.root)
        except (FileNotFoundError, NotADirectoryError):
            names = []
        if not self._known.keys() <= set(names):  # the user has removed some, and their numbers may be used again
            self._models_in.cache_clear()
        self._known = {name: record for name in names if (record := self._known.get(name) or self._read(name))}
        self.records = sorted(self._known.values(), reverse=True, key=lambda record: record.number)
        self._usable = [record for record in self.records if not record.is_set_aside]
        return self

    def _read(self, name: str) -> Record | None:
        if not (found := _NAME.fullmatch(name)):
            return None
        return Record(int(found[1]), self.root / name, read_label(self.root / name), bool(found[2]))

    def newest_models(self) -> list[Listed]:
        return [copy.model for record in self._usable[:1] for copy in self._models_in(record).values()]

    # Files that checkpoints share.

    def copies(self, name: str) -> Iterator[Copy]:
        """Newest first."""
        return filter(None, (self._models_in(record).get(name) for record in self._usable))

    def spare(self, name: str) -> Record | None:
        """The newest that has the same model as the last checkpoint, in other files."""
        newest = self._models_in(self._usable[0]).get(name) if self._usable else None
        for record in self._usable[1:] if newest else ():
            assert newest
            if not (models := self._models_in(record)):
                continue
            if (copy := models.get(name)) is None or copy.model.lineage != newest.model.lineage:
                break
            if not (copy.model.overflowed or _is_same_file(copy.arrays, newest.arrays)):
                return record
        return None

    def link(self, target: Path, name: str, checksum: str, file_of: Callable[[Copy], Path], apart: bool) -> bool:
        """Links `target` to a recent file of this model that has this checksum. False if there is none.

        If it must be `apart` from the last checkpoint's file, two copies take turns, and no damage can spoil both.
        """
        recent = [copy for record in self._usable[:3] if (copy := self._models_in(record).get(name))]
        for copy in recent[apart:]:
            if checksum in (copy.model.checksum, copy.model.entry):
                with contextlib.suppress(OSError):  # it has gone, or this filesystem has no hard links
                    path = file_of(copy)
                    if not (apart and _is_same_file(path, file_of(recent[0]))) and self._has(path, checksum):
                        os.link(path, target)
                        return True
        return False

    def _has(self, path: Path, checksum: str) -> bool:
        if (key := stamp(path)) not in self._checksums:
            if len(self._checksums) > 16 * limits.MODELS:
                self._checksums.clear()
            self._checksums[key] = checksums.of_file(path, like=checksum)
        return self._checksums[key] == checksum

    # Tags. With shards, a tag moves only once every shard has a checkpoint of the same group.

    def new_group(self) -> int:
        """It is above any that this folder has had. Only a model's first shard is asked for one."""
        known = max((record.label.group for record in self.refresh().records if record.label), default=0)
        count = (max(known, self._last_group) >> _GROUP_RANDOM_BITS) + 1
        self._last_group = count << _GROUP_RANDOM_BITS | secrets.randbits(_GROUP_RANDOM_BITS)
        return self._last_group

    def settle(self, group: int, is_whole: bool) -> None:
        self._is_whole[group] = is_whole

    def holders(self) -> dict[Tag, dict[int, Record]]:
        """For each tag, by group: the newest checkpoint that was given it. Each dict has its newest first."""
        found: dict[Tag, dict[int, Record]] = collections.defaultdict(dict)
        for record in self.records:
            if (label := record.label) and label.tag:
                found[label.tag].setdefault(label.group, record)
        return found

    def _tagged(self) -> Iterator[Record]:
        for groups in self.holders().values():
            whole = max(filter(self._is_whole.get, groups), default=0)
            for place, (group, record) in enumerate(groups.items()):
                if (group >= whole and self._is_whole.get(group, True)) or not (group or place):
                    yield record

    def _first_in_each(self, seconds: float) -> list[Record]:
        """Of the automatic ones, in each period of that length. Newest first."""
        labelled = ((record, record.label) for record in self._usable if record.label)
        return list({label.created // seconds: each for each, label in labelled if label.is_automatic}.values())

    def _kept_by_age(self, keep: int) -> list[Record]:
        """Automatic saves may come every few seconds, so only the first of each minute counts towards `keep`."""
        if keep == 1:
            return self._usable[:1]
        firsts = self._first_in_each(60)
        counted = [each for each in self._usable if each in firsts or not (each.label and each.label.is_automatic)]
        return [self._usable[0], *counted[:keep], *self._first_in_each(3600)[:2]]

    def prune(self, keep: int) -> None:
        kept = {record.number for record in (*self._kept_by_age(keep), *self._tagged())}
        for name, newest in self._models_in(self._usable[0]).items():
            if newest.model.overflowed:
                spare = next((copy.record for copy in self.copies(name) if not copy.model.overflowed), None)
            else:
                spare = self.spare(name) if keep > 1 else None
            kept.update([spare.number] if spare else [])
        for record in self._usable:
            if record.label and record.number not in kept:  # one with no label may have a tag
                with contextlib.suppress(OSError), _locked(record.path, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    gone = record.path.rename(self.root / DRAFT)  # first, so that a kill leaves no half of it
                    del self._known[record.path.name]
                    shutil.rmtree(gone)
        groups = {record.label.group for record in self.records if record.label}
        self._is_whole = {group: whole for group, whole in self._is_whole.items() if group in groups}
