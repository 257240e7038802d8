"""The folders of a launcher's shards, which are `shard-0`, `shard-1` and so on in the run's folder."""

from pathlib import Path

from hogwild.protocol.errors import HogwildError
from hogwild.protocol.folders import make_folder, saved_shards


def of_shard(root: Path, number: int, count: int | None) -> Path:
    """Raises if the run has had other shards. A node may see only its own, and the first may not know the count."""
    saved, folder = saved_shards(root), root / f"shard-{number}"
    if (root / "checkpoints").exists() or (saved and not folder.exists()) or (count and max(saved, default=0) >= count):
        had = "one server" if not saved else f"shards {', '.join(map(str, saved))}"
        raise HogwildError(
            f"{root} holds a run of {had}, so it cannot resume on {f'{count} ' * bool(count)}shards. Run it as before,"
            " or copy it with `hogwild reshard`"
        )
    make_folder(root)
    return folder
