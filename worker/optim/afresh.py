"""`fresh=True`: starting a name again, once for all the workers of a job."""

import collections
import logging

from hogwild.protocol.errors import HogwildError, InUseError
from hogwild.worker import job, worker_status
from hogwild.worker.client import queries
from hogwild.worker.discovery import hosting
from hogwild.worker.optim import lifetime

log = logging.getLogger("hogwild")

_starts: collections.Counter[tuple[job.Job, str, str]] = collections.Counter()  # by address and name


def start_again(endpoints: list[str], name: str, timeout: float) -> str:
    """Deletes the model, unless this job has done so already. Returns the `started_by` to register it with."""
    here, address = job.current(), ",".join(endpoints)
    id_, (allocation, requeued) = hosting.job_id(here), job.allocation()
    _starts[here, address, name] += 1
    # A worker may be a shell script that runs several programs, so its launcher does the counting where it can.
    event = repr((here.rank, job.attempt(), address, name))
    starts = worker_status.count(event) or hosting.count(here, event) or _starts[here, address, name]
    if starts > 1 and here.workers > 1 and id_:
        raise HogwildError(
            f"with several workers, fresh=True starts {name!r} again only once in a job, since the others may still be"
            " training it. Give each fold or trial its own name="
        )
    lifetime.close_named(endpoints, name)
    mark = f"{id_}/{starts}@{allocation}" if id_ else ""
    if here.restarted and not id_:
        return mark
    if requeued:  # the job's id may have changed
        started_by = queries.status(address, timeout)["models"].get(name, {}).get("started_by", "")
        if started_by.endswith(f"/{starts}@{allocation}"):
            return str(started_by)
    try:
        version = queries.delete(address, name, timeout, unless_started_by=mark)
    except InUseError as error:
        raise InUseError(f"{error}, so fresh=True cannot start it again. End those, or use another name=") from None
    if version:
        log.warning("hogwild: starting %r afresh, in place of the model at version %d", name, version)
    return mark
