"""Sends a round's changes, and takes in the reply. At most one exchange is under way."""

import functools
import warnings
from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from hogwild.protocol.errors import RejectedError, UnreachableError
from hogwild.worker.client.errands import Errand
from hogwild.worker.local.courier import Courier
from hogwild.worker.local.mirror import Mirror
from hogwild.worker.local.outer import Outer, Shipment
from hogwild.worker.local.pairs import Pair, surely
from hogwild.worker.local.rounds import Rounds

_MOST_REFUSALS = 10  # in a row


def _is_finite(state: object) -> bool:
    if isinstance(state, dict | list | tuple):
        return all(map(_is_finite, state.values() if isinstance(state, dict) else state))
    if isinstance(state, Tensor) and state.is_sparse:
        state = state.coalesce().values()
    return bool(torch.as_tensor(state).isfinite().all()) if isinstance(state, Tensor | float) else True


class Exchanges:
    def __init__(
        self, mirror: Mirror, outer: Outer, courier: Courier, optimizers: Sequence[Optimizer], rounds: Rounds
    ) -> None:
        self._rounds = rounds
        self._mirror, self._outer, self._courier, self._optimizers = mirror, outer, courier, optimizers
        self._under_way: tuple[Errand, Shipment] | None = None
        self._refusals = 0

    @property
    def is_under_way(self) -> bool:
        return self._under_way is not None

    @property
    def has_reply(self) -> bool:
        return self._under_way is not None and self._under_way[0].done

    def send(self, held_back: Collection[Pair] = ()) -> None:
        mirror = self._mirror
        mirror.give(pair for pair in mirror.frozen + mirror.buffers if pair not in held_back)
        measured = {pair: pair.measure() for pair in mirror.trained if pair not in held_back}
        shipment = Shipment({pair: change for pair, (_, change) in measured.items()}, self._rounds.steps)
        errand = Errand(functools.partial(self._outer.ship, shipment))

        def dispatch() -> None:
            for pair, (now, change) in measured.items():
                pair.start_from(now, change)
            self._under_way = errand, shipment
            self._rounds.start_next()
            self._courier.send(errand)

        surely(dispatch)  # after Ctrl-C, no change may be both forgotten and unsent

    def land(self, touch_model: bool = True) -> None:
        """Waits for the reply. Trained tensors take it in when they `move`."""
        if not self._under_way:
            return
        errand, shipment = self._under_way
        is_old_news = errand.done
        self._courier.finish(errand)
        if errand.error:
            self._under_way = None
            if not shipment.weight:  # otherwise it may have been applied, and must never be twice
                for pair, change in shipment.changes.items():
                    pair.unsend(change)
                if is_old_news and isinstance(errand.error, UnreachableError):
                    return self._outer.check_in()  # the server may be back, and nothing is lost
            raise errand.error
        if not shipment.is_void:
            self._refusals = 0
            for pair, change in shipment.changes.items():
                pair.hear(change, shipment.weight)
            for pair in self._mirror.frozen + self._mirror.buffers if touch_model else ():
                pair.take_news()
        elif touch_model:
            self._start_from_shared()
        self._under_way = None
        if shipment.refusal:
            self._tell_of(shipment.refusal)

    def _start_from_shared(self) -> None:
        self._rounds.start_next()
        for pair in self._mirror.pairs:
            if pair.before_load is None:
                pair.take_all()
            else:
                pair.take_all_under_load()
        for optimizer in self._optimizers:  # or a NaN in a moment would spoil every later round
            for parameter in [parameter for parameter, state in optimizer.state.items() if not _is_finite(state)]:
                del optimizer.state[parameter]

    def _tell_of(self, refusal: RejectedError) -> None:
        self._refusals += 1
        cause = str(refusal).replace("its gradient", "its change")
        if self._refusals >= _MOST_REFUSALS:
            raise RejectedError(
                f"{cause}, for {self._refusals} rounds in a row. Lower the learning rate, or look for bad data"
            )
        warnings.warn(
            f"a round of local steps was refused: {cause}. This worker goes on from the shared weights, and any of its"
            " optimizer state that is not finite starts again",
            stacklevel=2,
        )
