"""A run's folders, which only their user may enter."""

import contextlib
from pathlib import Path


def make_folder(path: Path) -> None:
    """One that exists is the user's own, and stays as it is."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)


def make_private(path: Path) -> None:
    """For one inside a run's folder. An earlier release may have left it open."""
    make_folder(path)
    with contextlib.suppress(OSError):  # another user's, or on a filesystem with no modes
        path.chmod(0o700)


def saved_shards(root: Path) -> list[int]:
    """The numbers of the `shard-N` folders in a run's folder that have checkpoints."""
    numbers = (each.parent.name.removeprefix("shard-") for each in root.glob("shard-*/checkpoints"))
    return sorted(int(each) for each in numbers if each.isdecimal())
