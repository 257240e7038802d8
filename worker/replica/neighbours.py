"""The optimizers of one process, which may hold the same tensors."""

import weakref

from hogwild.protocol.entries import READ
from hogwild.protocol.outline import Trainer
from hogwild.worker.replica.baselines import fingerprint
from hogwild.worker.replica.replica import Replica
from hogwild.worker.replica.tensors import LocalTensor

_known: "weakref.WeakSet[Replica]" = weakref.WeakSet()


def _others(replica: Replica) -> list[Replica]:
    return [other for other in list(_known) if other is not replica and other.usable]


def _share_a_model(first: Replica, second: Replica) -> bool:
    return (first.client.server, first.client.name) == (second.client.server, second.client.name)


def of_the_same_model(replica: Replica) -> list[Replica]:
    return [other for other in _others(replica) if _share_a_model(replica, other)]


def meet(replica: Replica) -> None:
    """Marks what only another optimizer trains, since our servers' copy of that is old. The marks outlast it."""
    is_new, replica.neighbours_changed = replica not in _known, False
    _known.add(replica)
    own = {id(local.tensor): local for local in replica.tensors}
    for other in _others(replica):
        for theirs in other.tensors:
            if (ours := own.get(id(theirs.tensor))) is None:
                continue
            if is_new and READ not in (ours.group, theirs.group):
                other.superseded_at = other.pushes
            if _share_a_model(replica, other):
                continue
            if theirs.group == READ:
                other.neighbours_changed |= ours.group != READ and (is_new or not theirs.trainer)
            elif ours.group == READ:
                near = other.client.server == replica.client.server
                ours.trainer = Trainer(other.client.name, theirs.index) if near else Trainer()
                replica.left_by_trainers.pop(ours, None)


def leave(replica: Replica) -> None:
    trained = {id(local.tensor) for local in replica.trained if not local.remote and local.fits(local.tensor)}
    for other in _others(replica):
        if other.neighbours_changed:  # it has not stepped since this one came
            meet(other)
            other.neighbours_changed = True
        held = (local for local in other.tensors if local.trainer and id(local.tensor) in trained)
        other.left_by_trainers |= {local: fingerprint(local.tensor) for local in held}
    _known.discard(replica)


def changed_since_left(replica: Replica) -> list[LocalTensor]:
    """Tensors that have changed since their own optimizer closed, and so are nobody's."""
    left = replica.left_by_trainers.items()
    return [
        local
        for local, known in left
        if local.trainer and local.fits(local.tensor) and fingerprint(local.tensor) != known
    ]
