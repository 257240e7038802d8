"""A script may fit several times. Its workers agree on each fit's model."""

import collections
import itertools

from hogwild.worker import job
from hogwild.worker.client import queries
from hogwild.worker.discovery import environment
from hogwild.worker.optim import lifetime
from hogwild.worker.optim.keywords import Keywords

_fits: collections.Counter[tuple[str, int]] = collections.Counter()  # with no name, by address and rank
_last_names: dict[str, list[str]] = {}  # of the last of those, by address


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
