"""Which of a process's optimizers trains each tensor, where several hold the same ones."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from hogwild.protocol.entries import READ
from hogwild.protocol.outline import Trainer
from hogwild.worker.client.model import ModelClient
from hogwild.worker.replica.structure import Structure
from hogwild.worker.replica.tensor import LocalTensor

_open: "weakref.WeakSet[Owners]" = weakref.WeakSet()


class Owners:
    """One optimizer's view. It stops syncing a tensor that only another trains, even after that one closes."""

    def __init__(self, client: ModelClient, structure: Structure, around_reader: Callable[..., Any]) -> None:
        self.client, self.structure, self.around_reader = client, structure, around_reader
        self.have_changed = False  # so `update` is due
        self.is_superseded = False  # since its last push, a newer optimizer has begun to train the same tensors
        self.released: set[LocalTensor] = set()  # by a trainer that has closed. An edit makes one ours again

    def _others(self) -> list["Owners"]:
        return [other for other in list(_open) if other is not self and other.client.usable]

    def is_of(self, client: ModelClient) -> bool:
        return (client.server, client.name) == (self.client.server, self.client.name)

    def as_trainer(self, local: LocalTensor, seen_from: "Owners") -> Trainer:
        return Trainer(self.client.name, local.index) if self.client.server == seen_from.client.server else Trainer()

    def update(self) -> list[LocalTensor]:
        """Returns the tensors that another has been training, and that are now in this one's groups."""
        self.take_back(taken_back := [local for local in self.structure.trained if local.trainer])
        is_new, self.have_changed = self not in _open, False
        _open.add(self)
        for other in self._others():
            for theirs in other.structure.tensors:
                if (ours := self.structure.find(theirs.tensor)) is None:
                    continue
                if READ not in (ours.group, theirs.group):  # both train it
                    other.is_superseded |= is_new
                elif other.is_of(self.client):  # both have the same shared copy
                    continue
                elif ours.group != READ:  # only this one trains it, so the other must stop syncing it
                    other.have_changed |= is_new or not theirs.trainer or theirs in other.released
                elif theirs.group != READ:  # only the other trains it
                    ours.trainer = other.as_trainer(theirs, self)
                    self.released.discard(ours)
        return taken_back

    def take_back(self, tensors: list[LocalTensor]) -> None:
        for local in tensors:
            local.trainer, self.have_changed = None, True
        self.released.difference_update(tensors)

    def note_push(self) -> None:
        self.is_superseded = False

    @torch.inference_mode(False)
    def close(self) -> None:
        for other in self._others():
            for ours in self.structure.trained:
                theirs = other.structure.find(ours.tensor)
                other.have_changed |= theirs is not None
                if theirs and theirs.group == READ and not other.is_of(self.client):
                    theirs.trainer = self.as_trainer(ours, other)
                    if not ours.remote:
                        theirs.base = ours.base.clone()
                        other.released.add(theirs)
        _open.discard(self)


def of_model(client: ModelClient) -> list[Owners]:
    """Those of the other open optimizers that train the same shared model."""
    return [each for each in list(_open) if each.client is not client and each.client.usable and each.is_of(client)]
