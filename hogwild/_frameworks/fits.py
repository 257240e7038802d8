"""A script may fit several times. Its workers agree on each fit's model, and on the weights that it starts from."""

import collections
import itertools
import time

from hogwild._frameworks import bookmarks
from hogwild.worker import job
from hogwild.worker.client import queries
from hogwild.worker.discovery import environment, hosting
from hogwild.worker.optim import lifetime
from hogwild.worker.optim.keywords import Keywords
from hogwild.worker.warn import warn

_POLL_SECONDS = 0.1

_fits: collections.Counter[tuple[str, int]] = collections.Counter()  # with no name, by address and rank
_last_names: dict[str, list[str]] = {}  # of the last of those, by address
_earlier_fits: dict[tuple[str, int], str] = {}  # the name of the last of any kind, by address and rank


def choose_names(endpoints: list[str], keywords: Keywords, optimizers: int) -> list[str]:
    """Each fit has its own model, as it has its own optimizers. Workers agree on it by counting their fits."""
    here, address = job.current(), ",".join(endpoints)
    first, key = keywords.name, (address, here.rank)
    replaces = keywords.fresh and here.workers == 1
    _fits[key] += not (first or (replaces and _fits[key]))
    while not first:
        first = next(itertools.islice(job.default_names(), _fits[key] - 1, None))
        if first in lifetime.open_names(endpoints):
            first, _fits[key] = None, _fits[key] + 1
    names = [first, *(f"{first}.{number}" for number in range(2, optimizers + 1))]
    if environment.is_private(endpoints) and not keywords.name:
        for name in _last_names.get(address, []):  # nothing could ask for it again
            if name not in lifetime.open_names(endpoints):
                queries.delete(address, name, keywords.timeout)
        _last_names[address] = names
    return names


def let_worker_0_begin(address: str, name: str, timeout: float) -> None:
    """After a fit each worker has other weights. A later fit starts from worker 0's, which the script has saved."""
    here, version, moved_at = job.current(), None, time.monotonic()
    earlier, _earlier_fits[address, here.rank] = _earlier_fits.get((address, here.rank)), name
    while earlier and here.rank:
        models = queries.status(address, timeout)["models"]
        first = bookmarks.read(models.get(name, {}).get("notes", {})).get(0)
        if first and first.job == hosting.job_id(here):
            return
        if version != (version := models.get(earlier, {}).get("version")):
            moved_at = time.monotonic()
        if time.monotonic() - moved_at > timeout:
            return warn(
                f"worker 0 has not begun {name!r} within {timeout:g} s of its last step, so that starts from worker"
                f" {here.rank}'s weights, not from worker 0's. Raise timeout= to wait longer"
            )
        time.sleep(_POLL_SECONDS)
