"""Tells the servers how the module's names and `state_dict()` differ from the spec, for readers and exports."""

import math
import time
import warnings

from torch import nn

from hogwild.protocol import limits
from hogwild.protocol.entries import READ
from hogwild.protocol.outline import Outline, Place, usual_place
from hogwild.worker.replica import state_dicts
from hogwild.worker.replica.edits import listed
from hogwild.worker.replica.replica import Replica
from hogwild.worker.replica.tables import Tables
from hogwild.worker.replica.tensors import LocalTensor

_EXTRAS_SECONDS = 10.0


class Outliner:
    def __init__(self, module: nn.Module | None, replica: Replica, tables: Tables) -> None:
        self._module, self._replica, self._tables = module, replica, tables
        self._sent: dict[LocalTensor, Place] = {}
        self.has_extras = False
        self.due_at = math.inf  # when to send the extras again

    def join(self) -> None:
        """A worker that starts from the top of its script must not undo what the run has become since."""
        places, tensors = self._replica.client.outline().places, self._replica.tensors
        self.send(initial=True)
        theirs = {local: places[local.index] for local in tensors if local.index in places and not local.spec.buffer}
        if moved := [local for local, place in theirs.items() if local.paths and set(place.paths) != set(local.paths)]:
            warnings.warn(
                f"this run has since replaced or renamed {listed(moved)}, and this worker has the original. Make the"
                " same change to the module here, and it will take the shared values",
                stacklevel=2,
            )
        if taken := [local for local, place in theirs.items() if place.trainer and local.group != READ]:
            self._sent |= {local: theirs[local] for local in taken}
            self.send()
            warnings.warn(
                f"another optimizer has been training {listed(taken)}, so this one starts from an old copy. To go on"
                " from the trained values, load them and call publish()",
                stacklevel=2,
            )

    def send(self, initial: bool = False) -> None:
        """Sends only what has changed here. With `initial`, the servers keep whatever they have already."""
        client, tensors = self._replica.client, self._replica.tensors
        keys: dict[LocalTensor, list[str]] = {}
        entries: dict[str, object] = {}
        if self._module is not None:
            self._replica.watch.follow_moves()
            with self._tables.paused():
                keys, entries = state_dicts.sort_out(self._module, (local for local in tensors if not local.private))
        extras = state_dicts.pack(entries, client.version) if entries or self.has_extras else None
        # What was left out may hold weights in another form, which must then be exported as they are.
        keep_all = bool(extras and extras.left_out)
        changed = {}
        for local in tensors:
            place = _place(local, keys.get(local), keep_all)
            if place != (self._sent.get(local) or usual_place(local.spec)):
                changed[local] = place
        if changed or extras:
            client.arrange(Outline({local.index: place for local, place in changed.items()}, extras), initial)
        self._sent |= changed
        self.has_extras |= bool(entries)
        self.due_at = time.monotonic() + _EXTRAS_SECONDS


def _place(local: LocalTensor, keys: list[str] | None, keep_all: bool) -> Place:
    paths = () if local.private else local.paths or ((local.spec.name,) if local.loose else ())
    if not keys and (keys is None or keep_all or not local.paths):
        keys = list(paths)
    return Place(_fitting(paths), _fitting(tuple(keys)), local.trainer)


def _fitting(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if 0 < len(name) <= limits.NAME_LENGTH)
