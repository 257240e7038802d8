"""How much a worker's change counts, given how fast the others go. docs/local-steps.md has the reasons."""

from typing import NamedTuple

_MEMORY = 0.8  # the share of what was counted that outlasts a round
_ROUNDS_LATE = 4.0  # a later change counts less
_IDLE = 0.02  # a worker this slow, beside the fastest, is not counted


class _Seen(NamedTuple):
    total: int  # its pushes at the last census
    pushes: float = 1.0  # lately, in so many of our own rounds. A newcomer is taken to be as fast as we are
    rounds: float = 1.0


class Peers:
    """Its clock is this worker's own rounds, so a pause that all workers make changes nothing."""

    def __init__(self) -> None:
        self._seen: dict[int, _Seen] = {}
        self.workers = 1.0  # as many of the fastest would push as often as all of them do

    def note(self, others: dict[int, int]) -> None:
        """Once a round: the pushes of each other worker that is there."""
        self._seen = {worker: self._after(self._seen.get(worker), total) for worker, total in others.items()}
        rates = [1.0, *(seen.pushes / seen.rounds for seen in self._seen.values())]
        fastest = max(rates)
        self.workers = sum(rate / fastest for rate in rates if rate >= _IDLE * fastest)

    @staticmethod
    def _after(seen: _Seen | None, total: int) -> _Seen:
        if seen is None:
            return _Seen(total)
        return _Seen(total, _MEMORY * seen.pushes + max(total - seen.total, 0), _MEMORY * seen.rounds + 1)

    def weight(self, staleness: int) -> float:
        return min(1 / self.workers, _ROUNDS_LATE / (1 + staleness))
