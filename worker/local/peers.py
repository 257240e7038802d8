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
    made: int  # its steps, as last heard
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
        self._peers = {each.worker: self._newcomer(each.made) for each in found}

    def _newcomer(self, made: int) -> _Peer:
        return _Peer(made, self._every, self._now, self._every, self._every)

    def note(self, others: Iterable[Tally], now: int) -> None:
        for peer in self._peers.values():
            peer.present = False
        for worker, made, every, present in ((each.worker, each.made, each.every, each.present) for each in others):
            peer = self._peers.setdefault(worker, self._newcomer(0))
            peer.present, peer.every = present, every or peer.every
            if (new := made - peer.made) > 0:
                elapsed = now - peer.moved_at
                if not peer.has_pushed:  # we may have asked just too soon to hear of it a round ago
                    elapsed -= min(max(elapsed - new, 0), self._every)
                kept = _MEMORY ** min(elapsed / max(self._every, peer.every), 16)
                peer.theirs, peer.ours = kept * peer.theirs + new, kept * peer.ours + elapsed
                peer.moved_at, peer.missed, peer.has_pushed = now, peer.missed + new, True
            peer.made = made  # lower, if the server has restarted
        self._now = now

    def note_fresh_weights(self) -> None:
        """Until then, one that pushed and left still counts. Or the last to leave would push with the whole weight."""
        self._peers = {worker: peer for worker, peer in self._peers.items() if peer.present}
        for peer in self._peers.values():
            peer.missed = 0

    @property
    def workers(self) -> float:
        """As many of the fastest would step as often as all of them do."""
        rates = [1.0, *(peer.rate(self._now) for peer in self._peers.values() if peer.present or peer.missed)]
        fastest = max(rates)
        return sum(rate / fastest for rate in rates if rate >= _IDLE * fastest)

    @property
    def weight(self) -> float:
        rounds = sum(peer.missed / max(peer.every, self._every) for peer in self._peers.values())
        return min(1 / self.workers, _LATENESS / (1 + rounds))
