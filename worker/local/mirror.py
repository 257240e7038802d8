"""A module that holds the shared copies of a model's tensors, under the same names.

The outer optimizer trains it as it would any model, and so never touches the one that the user's loop is using.
"""

import operator
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from hogwild.protocol.entries import READ
from hogwild.protocol.model import TensorSpec
from hogwild.worker.local.pairs import Pair
from hogwild.worker.replica import state_dicts
from hogwild.worker.replica.edits import listed_names
from hogwild.worker.replica.members import Member, Snapshot, members
from hogwild.worker.replica.tensors import LocalTensor, describe, warn_of_aliases
from hogwild.worker.torch_internals import own_buffers, own_parameters


def names(pairs: Sequence[Pair]) -> str:
    return listed_names([pair.name for pair in pairs])


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    groups = optimizer.param_groups
    return [each for group in groups for each in group["params"] if each.requires_grad or each.grad is not None]


def _same(some: Sequence[object], others: Sequence[object]) -> bool:
    return len(some) == len(others) and all(map(operator.is_, some, others))


class _Copies(nn.Module):
    """It is flat: each key is a whole path."""

    def __init__(self) -> None:
        super().__init__()
        self.saved: dict[str, Any] = {}  # the user's `state_dict()`, with pairs in place of their tensors

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Any]:  # type: ignore[override]
        return {key: each.shared.detach() if isinstance(each, Pair) else each for key, each in self.saved.items()}


class Mirror:
    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._model, self._optimizers = model, optimizers
        self.module = _Copies()
        self.pairs: list[Pair] = []
        self._unshared: set[str] = set()
        self._outline: list[tuple[Pair, tuple[str, ...]]] = []  # as of the last `state_dict()`
        self.follow()

    def holds(self, optimizer: int) -> bool:
        """Whether the model has the same parameters, and that optimizer trains the same ones."""
        return self.is_model_alike() and _same(trained_by(self._optimizers[optimizer]), self._listed[optimizer])

    def is_model_alike(self) -> bool:
        return self._snapshot.holds()

    def follow(self) -> list[Pair]:
        """Catches up with the model and the groups, while no exchange is under way. Returns the new pairs."""
        listed = list(map(trained_by, self._optimizers))
        trained = {id(each): each for some in listed for each in some}
        found = members(self._model)
        held = {id(member.tensor) for member in found}
        found += [Member(each, (), False, None) for key, each in trained.items() if key not in held]
        specs = [(member, spec) for member in found if (spec := self._describe(member, id(member.tensor) in trained))]

        known, old = {_identity(pair.own, pair.paths, pair.is_buffer): pair for pair in self.pairs}, set(self.pairs)
        views: dict[LocalTensor, Pair] = {}
        for (tensor, paths, is_buffer, _), spec in specs:
            pair = known.get(_identity(tensor, paths, is_buffer)) or Pair(tensor, paths, is_buffer)
            pair.own, pair.paths = tensor, paths
            if id(tensor) in trained and not pair.is_trained:
                pair.start_training()
            views[view := LocalTensor(tensor, spec, paths)] = pair
            view.group = 0 if pair.is_trained else READ
        self.pairs = list(views.values())
        self.trained = [pair for pair in self.pairs if pair.is_trained]
        self.frozen = [pair for pair in self.pairs if not (pair.is_trained or pair.is_buffer)]
        self.buffers = [pair for pair in self.pairs if pair.is_buffer]
        self.by_id = {id(pair.own): pair for pair in self.pairs}
        self.of_optimizer = [[self.by_id[id(each)] for each in some] for some in listed]
        stepped = {pair for some in self.of_optimizer for pair in some}
        self.of_none = [pair for pair in self.trained if pair not in stepped]  # they have been frozen since
        self._listed, self._snapshot = listed, Snapshot(self._model, buffers=False)

        if (outline := [(pair, pair.paths) for pair in self.pairs]) != self._outline:
            keys, extras = state_dicts.sort_out(self._model, (view for view in views if view.paths))
            self.module.saved = {key: views[view] for view, some in keys.items() for key in some} | extras
            self._outline = [] if extras else outline  # those may change at any time
        self.place()
        if new := [pair for pair in self.pairs if pair not in old]:
            warn_of_aliases(list(views))
        return new

    def _describe(self, member: Member, is_trained: bool) -> TensorSpec | None:
        """None for one that stays out of it."""
        name = member.paths[0] if member.paths else "a parameter outside the model"
        try:
            spec = describe(name, member.tensor, buffer=member.buffer)
        except ValueError as error:
            if not member.buffer or nn.parameter.is_lazy(member.tensor) or member.tensor.is_meta:
                raise
            if name not in self._unshared:
                self._unshared.add(name)
                warnings.warn(f"{error}, so each worker keeps its own", stacklevel=2)
            return None
        if spec.init and is_trained:
            raise ValueError(
                f"{name!r} lives on the servers, so no torch optimizer can step it. Give it to a hogwild optimizer,"
                " with a name= of its own, and leave it out of those that LocalSteps wraps"
            )
        return None if spec.init else spec

    def place(self) -> None:
        """Again whenever a pair has a new copy, as a buffer does when it changes shape."""
        for holder, is_buffer in (own_parameters(self.module), False), (own_buffers(self.module), True):
            holder.clear()
            holder.update(_by_path(pair for pair in self.pairs if pair.is_buffer == is_buffer))

    def give(self, pairs: Iterable[Pair], always: bool = False) -> None:
        for pair in pairs:
            pair.give(always)
        self.place()


def _identity(tensor: Tensor, paths: tuple[str, ...], is_buffer: bool) -> object:
    """A forward pass often puts a new tensor in a buffer's place."""
    return paths[0] if is_buffer else id(tensor)


def _by_path(pairs: Iterable[Pair]) -> dict[str, Tensor]:
    return {path: pair.shared for pair in pairs for path in pair.paths}
