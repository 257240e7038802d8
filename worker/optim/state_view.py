"""`optimizer.state`: fetched when a script looks at it, and shared again if the script changes it."""

import collections
import functools
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from hogwild.protocol.epochs import lineage_of
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.rules import RULES, Options
from hogwild.worker.hooks import Hook
from hogwild.worker.optim import state
from hogwild.worker.replica.baselines import fingerprint
from hogwild.worker.replica.edits import listed
from hogwild.worker.replica.replica import Replica
from hogwild.worker.replica.tensors import LocalTensor
from hogwild.worker.torch_internals import version_of

Entries = dict[LocalTensor, dict[str, Any]]


class LazyState(collections.defaultdict[Any, Any]):
    """Fills itself when first used."""

    def __init__(self, fill: Callable[[], None]) -> None:
        super().__init__(dict)
        self.fill, self.cleared = fill, False

    def clear(self) -> None:
        self.fill()
        self.cleared = True
        super().clear()

    def copy(self) -> Any:
        return collections.defaultdict(dict, self.items())

    __copy__ = copy

    def __reduce__(self) -> Any:
        return self.copy().__reduce__()


def _filling(name: str) -> Callable[..., Any]:
    @functools.wraps(method := getattr(collections.defaultdict, name))
    def filled(self: LazyState, *args: Any, **keywords: Any) -> Any:
        self.fill()
        return method(self, *args, **keywords)

    return filled


for _name in (
    "__contains__", "__delitem__", "__eq__", "__getitem__", "__iter__", "__len__", "__ne__", "__repr__", "__setitem__",
    "get", "items", "keys", "pop", "popitem", "setdefault", "update", "values",
):  # fmt: skip
    setattr(LazyState, _name, _filling(_name))


class StateView:
    def __init__(self, rule: str, replica: Replica, options: Callable[[], tuple[Options, ...]]) -> None:
        self._rule, self._replica = rule, replica
        self._options = Hook(options)  # weakly, or the optimizer would outlive its last reference
        self._names = {"step", *RULES[rule].state_names}
        self.dict = LazyState(Hook(self._fill))
        self.pending = False  # whether the next step has anything to do here
        self._seen_empty = self._saved = False
        self._shown: dict[LocalTensor, dict[str, object]] | None = None  # fingerprints, while `dict` is filled
        self._edited: Entries = {}  # shared by the next step. An empty entry is a reset
        self._loaded: Entries = {}  # given up by the next step
        self._refused: Entries = {}  # given up already, but kept for publish() until the next step
        self._lent: list[tuple[weakref.ref[Tensor], int, LocalTensor]] = []  # shown before the last step

    def _current(self) -> Entries:
        """As torch's optimizer would have it now."""
        self._collect()
        entries = state.fetch(self._replica, self._options()) | self._edited | self._loaded
        return {local: entries[local] for local in self._replica.trained if entries.get(local)}

    def for_saving(self) -> dict[Any, Any]:
        """Fresh, and on the CPU. As in torch, changing it before the next step changes the state."""
        self._collect()
        self._fill(saving=True)
        entries = (
            (local.tensor, self.dict.get(local.tensor), self._own_part(local)) for local in self._replica.trained
        )
        return {tensor: whole if whole.keys() == own.keys() else own for tensor, whole, own in entries if whole and own}

    def _fill(self, saving: bool = False) -> None:
        if self._shown is not None or not self._replica.usable:
            return
        with self._replica.lock:
            entries = self._current()
            self._shown, self.pending, self._seen_empty, self._saved = {}, True, not entries, saving
            for local, entry in entries.items():
                self.dict[local.tensor].update(
                    {name: value if saving else _beside(local, name, value) for name, value in entry.items()}
                )
                self._shown[local] = _summary(self._own_part(local))

    def _own_part(self, local: LocalTensor) -> dict[str, Any]:
        """Without what other code keeps in the same dict."""
        return {name: value for name, value in self.dict.get(local.tensor, {}).items() if name in self._names}

    def replace(self, assigned: Mapping[Any, Any]) -> None:
        """After `optimizer.state = ...`."""
        self.dict.clear()
        self.dict.update(assigned)

    def _collect(self) -> None:
        """Takes any changes out of `dict`, and leaves it to fill itself afresh."""
        if (shown := self._shown) is None:
            return
        for local in self._replica.tensors:
            entry = self._own_part(local)
            if _summary(entry) != shown.get(local, {}) or (self.dict.cleared and local.spec.trainable and not entry):
                self._edited[local] = entry
                self._loaded.pop(local, None)
            tensors = (value for value in entry.values() if isinstance(value, Tensor) and not value.is_inference())
            if not self._saved:  # scripts keep a `state_dict()` as a copy
                self._lent += [(weakref.ref(value), version_of(value), local) for value in tensors]
            others = {name: value for name, value in self.dict.pop(local.tensor, {}).items() if name not in entry}
            if others:
                self.dict[local.tensor] = others
        self._shown, self.dict.cleared, self._seen_empty = None, False, False

    def initialise(self, groups: list[dict[str, Any]], options: tuple[Options, ...]) -> bool:
        """Takes the step by which torch.distributed.checkpoint has an empty optimizer make its state, if this is it.

        It has no rate, and gradients of zero. As a push it would begin the training, and the checkpoint that is loaded
        next would come too late.
        """
        if not self._seen_empty or any(each.lr for each in options):
            return False
        gradients = [local.tensor.grad for local in self._replica.trained if local.tensor.grad is not None]
        if not gradients or any(each.is_sparse or each.any() for each in gradients):
            return False
        twins = {local: local.data.clone() for local in self._replica.trained if not local.remote}
        for local, twin in twins.items():
            twin.grad = local.tensor.grad
        twin_groups = [
            group | {"params": [twin for local, twin in twins.items() if local.group == number]}
            for number, group in enumerate(groups)
        ]
        optimizer = getattr(torch.optim, self._rule)(
            [{k: v for k, v in group.items() if k != "param_names"} for group in twin_groups]
        )
        optimizer.step()
        self._collect()
        self._edited |= {local: optimizer.state[twin] for local, twin in twins.items() if optimizer.state.get(twin)}
        return True

    def _tables(self) -> list[LocalTensor]:
        """Those on the servers that have state."""
        groups, rule = self._options(), RULES[self._rule]
        return [local for local in self._replica.trained if local.remote and rule.states_needed(groups[local.group])]

    def note_on_tables(self) -> list[int] | None:
        """Stands for their state, which is not saved. None if they have none yet."""
        client = self._replica.client
        return [lineage_of(client.epoch), client.version] if client.version and self._tables() else None

    def load(self, entries: Entries, begun: bool, note_on_tables: list[int] | None) -> None:
        unused = [local for local, entry in entries.items() if local.remote and entry.get("step")]
        if unused := unused or (self._tables() if note_on_tables != self.note_on_tables() else []):
            warnings.warn(
                f"the loaded optimizer state of {listed(unused)} is not used: a table on the servers keeps its own."
                " To restore that, keep the servers' folder, and use checkpoint(tag=...) with `hogwild rollback`",
                stacklevel=2,
            )
        entries = {local: _copied(entry) for local, entry in entries.items() if not local.remote}
        state.to_upload(self._rule, entries, self._options())  # refuses bad state before anything changes
        self._collect()
        self._edited, self.pending = {}, True
        if begun:
            self._loaded = entries
        elif not self._store(entries, initial=True):
            self._refused = entries
            self._warn_of_giving_way(entries)

    def before_step(self, begun: bool) -> None:
        self._collect()
        edited, loaded = self._edited, self._loaded
        self._edited, self._loaded, self._refused = {}, {}, {}
        lent, self._lent = self._lent, []
        stale = []
        for reference, version, local in lent:
            if (value := reference()) is not None and version_of(value) == version:
                self._lent.append((reference, version, local))
            elif value is not None:
                stale.append(local)
        self.pending = bool(self._lent)
        if edited and not self._store(edited, initial=not begun):
            loaded |= edited
        if stale:
            raise HogwildError(
                f"the optimizer state of {listed(list(dict.fromkeys(stale)))} was changed through an old copy of it,"
                " which has no effect. Read optimizer.state again after each step"
            )
        self._warn_of_giving_way(loaded)

    def publish(self) -> None:
        self._collect()
        if entries := self._refused | self._edited | self._loaded:
            self._store(entries, initial=False)
        self._refused, self._edited, self._loaded = {}, {}, {}

    def _store(self, entries: Entries, initial: bool) -> bool:
        client, groups = self._replica.client, self._options()
        upload = state.to_upload(self._rule, entries, groups)
        if (initial and client.version) or not client.store(upload.arrays, upload.steps, initial):
            return False
        trained = (local for local in entries if local.group >= 0)
        if capped := [local for local in trained if state.would_be_capped(entries[local], groups[local.group])]:
            warnings.warn(
                f"exp_avg_sq is too small for exp_avg in the state given to {listed(capped)}, so its steps are capped"
                " where torch's would be huge. Reset or scale both together",
                stacklevel=2,
            )
        return True

    def _warn_of_giving_way(self, entries: Entries) -> None:
        shared = state.fetch(self._replica, self._options()) if entries else {}
        if undone := [local for local, entry in entries.items() if _summary(entry) != _summary(shared.get(local, {}))]:
            warnings.warn(
                f"training has begun, so the optimizer state loaded or set for {listed(undone)} gave way to the shared"
                " state. To replace that for every worker, call publish() before the next step",
                stacklevel=2,
            )


def _beside(local: LocalTensor, name: str, value: Any) -> Any:
    """As in torch, all but the count is on its parameter's device."""
    return value.to(local.data.device) if isinstance(value, Tensor) and name != "step" else value


def _copied(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.detach().clone() if isinstance(value, Tensor) else value for name, value in entry.items()}


def _summary(entry: Mapping[str, Any]) -> dict[str, object]:
    return {
        name: float(value) if name == "step" else (value.shape, fingerprint(value.to_dense().contiguous()))
        for name, value in entry.items()
        if value is not None
    }
