"""A job's new model starts from rank 0's weights, as under DDP, so a script may load weights in rank 0 alone.

Any worker may register the model. If that is not rank 0, all wait until rank 0 has joined and given its own values.
A script whose rank 0 does other work must not hang, so they may go on without it. If rank 0 then comes after all, with
other values, the job fails: nothing can tell a load from another random start.
"""

import dataclasses
import logging
import time
import weakref
from typing import Any

import msgspec

from hogwild.protocol.errors import HogwildError
from hogwild.protocol.messages import Rank0, Report, Status
from hogwild.protocol.model import FirstWeights
from hogwild.worker import job, worker_status
from hogwild.worker.client.model import ModelClient
from hogwild.worker.discovery.hosting import id_on_server
from hogwild.worker.replica.replica import Replica
from hogwild.worker.replica.tensor import LocalTensor, fingerprint
from hogwild.worker.warn import failing_the_job

log = logging.getLogger("hogwild")

_BETWEEN_PHASES_SECONDS = 600.0  # rank 0 often evaluates and saves there
_SILENT_SECONDS = 10.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5

_joined: dict[tuple[str, str], "weakref.ref[Replica]"] = {}  # by this process, by server and name


def _leads(here: job.Job) -> bool:
    """Whether this is rank 0 of several workers."""
    return here.rank == 0 and here.workers > 1


def _fingerprint(local: LocalTensor) -> int:
    """Zero for a table that brings no rows."""
    if local.remote:
        return local.first_rows.digest() if local.first_rows else 0
    return fingerprint(local.data)


def note_in_spec(replica: Replica) -> None:
    """The servers keep the spec if this worker is the first."""
    here, structure = job.current(), replica.structure
    if here.rank and not replica.client.describe()[0].spec:
        first = FirstWeights(id_on_server(here), tuple(map(_fingerprint, structure.tensors)))
        structure.spec = msgspec.structs.replace(structure.spec, first_weights=first)


def not_as_registered(replica: Replica) -> list[LocalTensor]:
    assert replica.client.spec.first_weights
    first = replica.client.spec.first_weights.fingerprints
    own = (each for each in replica.structure.tensors if not (each.trainer or each.unshared))
    return [local for local in own if local.index < len(first) and _fingerprint(local) not in (0, first[local.index])]


def note_joined(client: ModelClient, has_given: bool) -> None:
    here = job.current()
    if has_given or _leads(here):
        client.request(Report, rank_0=Rank0(id_on_server(here), "trains"))


def note_read(client: ModelClient) -> None:
    here, first = job.current(), client.spec.first_weights
    if first and _leads(here) and first.job == id_on_server(here):
        client.request(Report, rank_0=Rank0(first.job, "reads"))


def leads_a_new_model(client: ModelClient) -> bool:
    """Whether this is rank 0 of several workers, none of which has pushed. They may as soon as it has registered."""
    return _leads(job.current()) and not client.describe()[0].version


def offered_by_no_other(client: ModelClient, tensors: list[LocalTensor]) -> list[LocalTensor]:
    offered, own = client.describe()[0].offered, client.shards[0].worker
    others = {index for worker, indices in offered if worker != own for index in indices}
    return [local for local in tensors if local.index not in others]


def refusal(client: ModelClient, cause: str) -> HogwildError:
    """Marks the model, so that running the script again does not resume it."""
    client.request(Report, rank_0=Rank0(id_on_server(job.current()), "differs"))
    return failing_the_job(f"{cause}. Then start again with a new folder or fresh=True")


def wait_for_rank_0(replica: Replica) -> bool:
    """Returns whether this worker is the one that is to give the first weights."""
    client, here, first = replica.client, job.current(), replica.client.spec.first_weights
    _joined[client.server, client.name] = weakref.ref(replica)
    if client.describe()[0].lacks_first_weights:
        raise failing_the_job(
            f"{client.name!r} was trained from other weights than its rank 0 had loaded, so it cannot be resumed. Start"
            " again with a new folder or fresh=True"
        )
    if not first:
        return False
    ours, wait = id_on_server(here), _Wait(client)
    while True:
        model = (models := client.ask(Status()).info["models"])[client.name]
        if known := model["rank_0"]:
            return _leads(here) and known["role"] == "absent" and ours in (first.job, known["job"])
        if model["version"]:
            return False
        if here.rank == 0 and (first.job == ours or first.job not in model["jobs"]):  # which failed before its rank 0
            return True
        of_rank_0 = {
            name: each
            for name, each in models.items()
            if each["rank_0"] and each["rank_0"]["job"] == ours and each["rank_0"]["role"] != "absent"
        }
        if (end := worker_status.end_of(0)) == worker_status.FAILED:
            raise failing_the_job(f"rank 0 has failed before giving {client.name!r} its first weights")
        if end or _has_other_work(client, of_rank_0) or not wait.goes_on(of_rank_0):
            client.request(Report, rank_0=Rank0(ours, "absent"))
            return False


def _has_other_work(client: ModelClient, of_rank_0: dict[str, Any]) -> bool:
    """Whether rank 0 only reads, or is training a model that this worker has not joined."""
    return any(
        model["rank_0"]["role"] == "reads"
        or (model["version"] and model["workers"] and (client.server, name) not in _joined)
        for name, model in of_rank_0.items()
    )


@dataclasses.dataclass
class _Wait:
    client: ModelClient
    since: float = dataclasses.field(default_factory=time.monotonic)
    earlier_steps: int = 0
    has_told: bool = False

    def goes_on(self, of_rank_0: dict[str, Any]) -> bool:
        """Sleeps, unless the time is up. That does not run while rank 0 may still be training an earlier phase."""
        name, timeout = self.client.name, self.client.timeout
        if earlier := [model["version"] for each, model in of_rank_0.items() if self._is_earlier_phase(each)]:
            timeout = max(timeout, _BETWEEN_PHASES_SECONDS)
        if sum(earlier) != self.earlier_steps:
            self.earlier_steps, self.since = sum(earlier), time.monotonic()
        if (waited := time.monotonic() - self.since) > timeout:
            log.warning("hogwild: rank 0 has not joined %r in %g s, so training begins without it", name, timeout)
            return False
        if waited > _SILENT_SECONDS and not self.has_told:
            self.has_told = True
            log.warning(
                "hogwild: waiting up to %g s for rank 0 to make its optimizer, since %r starts from its weights. If"
                " rank 0 does not train, have it call hogwild.pull()", timeout, name,
            )  # fmt: skip
        time.sleep(min(max(waited / 10, _SHORTEST_PAUSE * (10 if earlier else 1)), _LONGEST_PAUSE))
        return True

    def _is_earlier_phase(self, name: str) -> bool:
        if (reference := _joined.get((self.client.server, name))) is None:
            return False
        return (replica := reference()) is None or not replica.client.usable or replica.pushes > 0
