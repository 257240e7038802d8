"""`fresh=True`: starting a name again, once for all the workers of a job."""

import collections
import logging

from hogwild.protocol.errors import HogwildError, InUseError
from hogwild.worker import job, stage
from hogwild.worker.client import queries
from hogwild.worker.discovery import hosting
from hogwild.worker.optim import lifetime

log = logging.getLogger("hogwild")

_starts: collections.Counter[tuple[job.Job, str, str]] = collections.Counter()  # by address and name


def start_again(endpoints: list[str], name: str, timeout: float) -> str:
    """Deletes the model, unless this job has done so already. Returns the `started_by` to register it with."""
    here, address = job.current(), ",".join(endpoints)
    id_ = hosting.job_id(here)
    if _starts[here, address, name] and here.workers > 1 and id_:
        raise HogwildError(
            f"with several workers, fresh=True starts {name!r} again only once in a job, since the others may still be"
            " training it. Give each fold or trial its own name="
        )
    lifetime.close_named(endpoints, name)
    _starts[here, address, name] += 1
    mark = f"{id_}/{_starts[here, address, name]}" if id_ else ""
    if here.restarted and stage.may_have_joined_before:
        model = queries.status(address, timeout)["models"].get(name)
        # A script that starts one name again for each fold has gone back to its first, and must not meet a later one.
        if not (id_ and model and model["started_by"].startswith(f"{id_}/")):
            return mark
    try:
        version = queries.delete(address, name, timeout, unless_started_by=mark)
    except InUseError as error:
        raise InUseError(f"{error}, so fresh=True cannot start it again. End those, or use another name=") from None
    if version:
        log.warning("hogwild: starting %r afresh, in place of the model at version %d", name, version)
    return mark
