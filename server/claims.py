"""Which launched jobs are training each model, so that a job with other hyperparameters is refused.

A worker's claim lasts as long as the connection that made it. None is stored: the worker repeats its claim every
second, which is how a restarted server learns which jobs are still alive.
"""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Collection
from pathlib import Path

from hogwild.protocol import limits, run_record
from hogwild.protocol.errors import BusyError, MismatchError
from hogwild.protocol.messages import Claim, Info
from hogwild.server.net.endpoint import Peer, Request

_RETURN_SECONDS = 4.0  # after a restart, new claims wait this long for the earlier ones to be repeated
_LATE_RANK_SECONDS = 30.0  # and this long for the first job's worker of the same rank, which may differ from the others
_MOST_SETS = 4 * limits.WORKERS

_Hyperparameters = tuple[tuple[str, str], ...]


@dataclasses.dataclass
class _Claimed:
    """One model. This lasts while any claim on it does, even after the first job has gone."""

    first_jobs: set[str]  # one, unless several were there before a restart
    workers: int
    since: float = dataclasses.field(default_factory=time.monotonic)
    sets: dict[tuple[int, _Hyperparameters], None] = dataclasses.field(default_factory=dict)  # theirs, with ranks
    jobs: dict[Peer, str] = dataclasses.field(default_factory=dict)

    def add_set(self, claim: Claim) -> None:
        self.sets[claim.rank, tuple(claim.hyperparameters.items())] = None
        if len(self.sets) > _MOST_SETS:
            del self.sets[next(iter(self.sets))]

    def check(self, claim: Claim) -> None:
        of_rank = [each for rank, each in self.sets if rank == claim.rank]
        others = of_rank or {each for _, each in self.sets}
        if not (differences := min((_differences(each, claim) for each in others), key=len)):
            return
        if not of_rank and claim.rank < self.workers and time.monotonic() - self.since < _LATE_RANK_SECONDS:
            raise BusyError(f"the first job's worker {claim.rank} has yet to give its hyperparameters")
        raise MismatchError(
            f"another job is training model {claim.model!r} on this server, with other hyperparameters:"
            f" {'; '.join(differences[:8])}. To train a separate model, name this job's: `hogwild run --name NAME`,"
            " HOGWILD_NAME=NAME, or name= in the script"
        )


def _differences(theirs: _Hyperparameters, claim: Claim) -> list[str]:
    """One that only one side has is no difference, since releases of torch add options."""
    ours = claim.hyperparameters
    return [
        f"{name} is {value} there and {ours[name]} here" for name, value in theirs if ours.get(name, value) != value
    ]


class Claims:
    def __init__(
        self, connected: Callable[[Peer], bool], folder: Path | None, were_in_use: Collection[str] | None
    ) -> None:
        """`were_in_use` are the models that had workers when the last server ended, or None if that is not known."""
        self._connected, self._folder, self._were_in_use = connected, folder, were_in_use
        self._started_at = time.monotonic()
        self._models: dict[str, _Claimed] = {}
        self._last: dict[Peer, Claim] = {}

    def claim(self, request: Request, message: Claim) -> None:
        last = self._last.get(request.peer)
        if not (message.repeated and last and (last.model, last.job) == (message.model, message.job)):
            self._admit(request.peer, message)
        request.reply(Info(info={}))

    def _admit(self, peer: Peer, claim: Claim) -> None:
        may_have_jobs = self._were_in_use is None or claim.model in self._were_in_use
        is_gathering = may_have_jobs and time.monotonic() - self._started_at < _RETURN_SECONDS
        if is_gathering and not claim.repeated:
            raise BusyError("the server has just restarted, and its jobs may be about to return")
        self._forget(peer)
        self._forget_closed(claim.model)
        model = self._models.setdefault(claim.model, _Claimed({claim.job}, claim.workers))
        if is_gathering or claim.job in model.first_jobs:
            model.first_jobs.add(claim.job)
            model.add_set(claim)
        else:
            model.check(claim)
        model.jobs[peer], self._last[peer] = claim.job, claim
        if self._folder and not claim.repeated:
            asyncio.get_running_loop().run_in_executor(None, run_record.add_optimizer, self._folder, claim)

    def _forget(self, peer: Peer) -> None:
        if claim := self._last.pop(peer, None):
            del (jobs := self._models[claim.model].jobs)[peer]
            if not jobs:
                del self._models[claim.model]

    def _forget_closed(self, name: str) -> None:
        """A sweep leaves closed ones under many names, so those go too, once they are many."""
        is_crowded = len(self._last) > 2 * limits.WORKERS or len(self._models) > limits.MODELS
        peers = self._last if is_crowded else self._models[name].jobs if name in self._models else {}
        for peer in [peer for peer in peers if not self._connected(peer)]:
            self._forget(peer)

    def jobs(self, name: str) -> list[str]:
        self._forget_closed(name)
        return sorted(set(self._models[name].jobs.values())) if name in self._models else []
