"""The outer optimizer. Its model is the mirror, and its gradient is a worker's change."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from hogwild.protocol.epochs import lineage_of
from hogwild.protocol.errors import RejectedError
from hogwild.protocol.messages import Counted
from hogwild.protocol.rules import OUTER_RULE
from hogwild.worker.local.pairs import Pair
from hogwild.worker.local.peers import Peers
from hogwild.worker.local.settings import Settings
from hogwild.worker.optim import lifetime
from hogwild.worker.optim.base import SharedOptimizer


@dataclasses.dataclass
class Shipment:
    """One round's changes, and what became of them."""

    changes: dict[Pair, Tensor]
    steps: int
    weight: float = 0.0  # until it is about to be pushed
    refusal: RejectedError | None = None
    is_void: bool = False  # it was refused, or its model has been rolled back. The mirror has been pulled


class Outer(SharedOptimizer):
    _rule = OUTER_RULE

    def __init__(
        self, mirror: nn.Module, trained: Sequence[Pair], settings: Settings, options: Mapping[str, Any],
        started_by: str, quiet: bool,
    ) -> None:  # fmt: skip
        self._started_by, self._tells_of_resuming = started_by, not quiet
        groups = [{"params": [pair.shared for pair in trained]}]
        hyperparameters = {"lr": settings.outer_lr, "momentum": settings.outer_momentum, "delay": 1}
        super().__init__(mirror, hyperparameters, {**options, "groups": groups})
        self._replica.alarm.silence()
        self._every, self._made, self._known_lineage = settings.every, 0, self._lineage
        self._noted_at = 0  # by the server's clock
        counted = self._census()
        self._peers, self._noted_at = Peers(settings.every, counted.others), counted.clock

    def _defaults(self, hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
        return dict(hyperparameters)

    @property
    def _lineage(self) -> int:
        return lineage_of(self._replica.client.shards[0].epoch)

    @property
    def usable(self) -> bool:
        return self._replica.usable

    @property
    def heard_at(self) -> float:
        return self._heard_at

    @property
    def has_heard_of_stop(self) -> bool:
        return self._replica.client.stopped

    @property
    def is_private(self) -> bool:
        """Whether nothing outlives this worker."""
        return self._replica.client.shards[0].temporary

    def check_usable(self) -> None:
        self._replica.check_usable()

    def hurry(self) -> None:
        self._replica.client.hurry()

    def trains(self, pairs: Sequence[Pair]) -> bool:
        return list(map(id, self.param_groups[0]["params"])) == [id(pair.shared) for pair in pairs]

    def regroup(self, trained: Sequence[Pair]) -> None:
        self.param_groups[0]["params"] = [pair.shared for pair in trained]
        with self._session():
            self._follow()

    def begin(self) -> bool:
        """At the first local step. Returns whether another worker has replaced the weights that this one joined."""
        self.check_in()
        assert self._tracker
        self._tracker.begin()
        first = self._replica.client.shards[0]
        return first.revision != first.known_revision

    def _census(self) -> Counted:
        with self._session():
            return self._replica.client.census(self._made, self._every, self._noted_at)

    def _count_the_others(self) -> None:
        with self._session():
            counted = self._census()
            self._peers.note(counted.others, self._made)
            self._noted_at = counted.clock

    def is_alone(self) -> bool:
        return not any(each.present for each in self._census().others) and self._replica.foreign_pushes <= 0

    def check_in(self) -> None:
        with self._session():
            self._peers.meet(self._census().others)

    def pull(self) -> None:
        self._count_the_others()
        super().pull()
        self._note_fresh_weights()

    def publish(self) -> None:
        """The momentum belonged to the old weights."""
        super().publish()
        self._count_the_others()
        self._note_fresh_weights()
        if self.defaults["momentum"]:
            with self._session():
                self._replica.client.store({}, {local.index: 0 for local in self._replica.trained}, initial=False)

    def _note_fresh_weights(self) -> None:
        with self._replica.lock:
            self._peers.note_fresh_weights()
        self._known_lineage = self._lineage

    def ship(self, shipment: Shipment) -> None:
        self._made += max(shipment.steps, 1)  # so that the others hear of one that holds only an edit
        self._count_the_others()
        if self._lineage == self._known_lineage:
            try:
                return self._push_changes(shipment)
            except RejectedError as error:
                shipment.refusal = RejectedError(str(error))  # without its traceback's tensors
        self.pull()
        shipment.is_void = True
        return None

    def _push_changes(self, shipment: Shipment) -> None:
        weight = self._peers.weight
        self.param_groups[0]["delay"] = round(self._peers.workers)
        self._replica.watch.looks_around = True  # pushes are too far apart to spare any check
        try:
            for pair, change in shipment.changes.items():
                pair.shared.grad = change * weight
            shipment.weight = weight
            self._step()  # without torch's global hooks, which have seen the real steps
        finally:
            for pair in shipment.changes:
                pair.shared.grad = None
        self._note_fresh_weights()

    def leave(self, owner: object, asked: bool, failed: bool) -> None:
        lifetime.hand_over(owner, self)
        self._close(asked, failed)

    def __del__(self) -> None:
        """Its owner closes it, once the last steps are sent."""
