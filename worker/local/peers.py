"""How much a worker's change counts, given how fast the others step. docs/local-steps.md has the reasons."""

import dataclasses
import math
from collections.abc import Iterable

from hogwild.protocol.messages import Tally

_MEMORY = 0.8  # the share of what was counted that outlasts a round
_LATENESS = 4.0  # a change that has missed over this many times N rounds counts less
_IDLE = 0.02  # a worker this slow, beside the fastest, is not counted


@dataclasses.dataclass
class _Peer:
    made: int | None  # its steps, as last heard
    every: int
    moved_at: int  # our own steps when that count last rose
    theirs: float  # its steps lately, beside so many of ours. A newcomer is taken to be as fast as we are
    ours: float
    present: bool = True
    has_pushed: bool = False  # since we first heard of it
    missed: int = 0  # its steps that our weights lack

    def rate(self, now: int) -> float:
        """In steps for each of ours. One that is overdue can be no faster than if it pushed now."""
        return min(self.theirs / self.ours, self.every / (now - self.moved_at) if now > self.moved_at else math.inf)


class Peers:
    """Its clock is this worker's own steps, so a pause that all workers make changes nothing."""

    def __init__(self, every: int, found: Iterable[Tally]) -> None:
        self._every, self._now = every, 0
        self._peers: dict[int, _Peer] = {}
        self._gone: dict[int, int] = {}  # the last count of each, since it may return
        for each in found:
            self._peer(each.worker).made = each.made if each.every else None

    def _peer(self, worker: int) -> _Peer:
        if worker not in self._peers:
            made = self._gone.pop(worker, None)
            self._peers[worker] = _Peer(made, self._every, self._now, self._every, self._every)
        return self._peers[worker]

    def meet(self, others: Iterable[Tally]) -> None:
        """Notes who is there, between rounds, since a restarted server knows a worker only once it returns."""
        for each in others:
            if each.present:
                self._peer(each.worker)

    def note(self, others: Iterable[Tally], now: int) -> None:
        for peer in self._peers.values():
            peer.present = False
        for each in others:
            (peer := self._peer(each.worker)).present = each.present
            if each.every:
                self._count(peer, each, now)
        self._now = now

    def _count(self, peer: _Peer, told: Tally, now: int) -> None:
        peer.every = told.every
        if (new := told.made - (peer.made or 0)) > 0:
            elapsed = now - peer.moved_at
            peer.missed += new
            if not peer.has_pushed:  # we may have asked just too soon to hear of it a round ago
                elapsed -= min(max(elapsed - new, 0), self._every)
            if peer.made is None:  # it may have made them long ago, under another id
                new = min(new, elapsed)
            kept = _MEMORY ** min(elapsed / max(self._every, peer.every), 16)
            peer.theirs, peer.ours = kept * peer.theirs + new, kept * peer.ours + elapsed
            peer.moved_at, peer.has_pushed = now, True
        peer.made = told.made

    def note_fresh_weights(self) -> None:
        """Until then, one that has left still counts. Or the last to leave would push with the whole weight."""
        for worker, peer in list(self._peers.items()):
            peer.missed = 0
            if not peer.present and (made := self._peers.pop(worker).made) is not None:
                self._gone[worker] = made

    @property
    def workers(self) -> float:
        """As many of the fastest would step as often as all of them do."""
        rates = [1.0, *(peer.rate(self._now) for peer in self._peers.values())]
        fastest = max(rates)
        return sum(rate / fastest for rate in rates if rate >= _IDLE * fastest)

    @property
    def rounds_missed(self) -> list[float]:
        """For each other worker, how many of its rounds our weights lack."""
        return [peer.missed / max(peer.every, self._every) for peer in self._peers.values()]

    @property
    def weight(self) -> float:
        return min(1 / self.workers, _LATENESS / (1 + sum(self.rounds_missed)))
