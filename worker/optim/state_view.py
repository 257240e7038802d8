"""`optimizer.state`: fetched when a script looks at it, and shared again if the script changes it."""

import collections
import functools
import math
import weakref
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.engine.keyed import IDS
from hogwild.protocol.epochs import lineage_of
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.messages import Done
from hogwild.protocol.rules import RULES, Options
from hogwild.worker.hooks import Hook
from hogwild.worker.optim import state
from hogwild.worker.replica.replica import Replica
from hogwild.worker.replica.tensor import LocalTensor, fingerprint, names
from hogwild.worker.tables.served import ServedRows
from hogwild.worker.tables.source import SMALL_BYTES
from hogwild.worker.torch_internals import version_of
from hogwild.worker.warn import warn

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


class _LeftOut(dict[str, Any]):
    """The entry of a large table, which has only its step count."""

    def __missing__(self, name: str) -> Any:
        raise HogwildError(
            f"optimizer.state has no {name!r} for a table that is over {SMALL_BYTES >> 20} MiB, or has"
            " in_state_dict=False. Change the optimizer's state_dict() and load that, or pop the entry to reset it"
        )


class StateView:
    def __init__(self, rule: str, replica: Replica, options: Callable[[], tuple[Options, ...]]) -> None:
        self._rule, self._replica = rule, replica
        self._options = Hook(options)  # weakly, or the optimizer would outlive its last reference
        self._names = {"step", *RULES[rule].state_names}
        self.dict = LazyState(Hook(self._fill))
        self.pending = False  # whether the next step has anything to do here
        self._seen_empty = self._saved = self._is_loaded = False
        self._shown: dict[LocalTensor, dict[str, object]] | None = None  # fingerprints, while `dict` is filled
        self._shown_ids: Entries = {}  # of keyed tables. A loop over their entries must not change those
        self._edited: Entries = {}  # or loaded. The next step shares it. An empty entry is a reset
        self._lent: list[tuple[weakref.ref[Tensor], int, LocalTensor]] = []  # shown before the last step
        replica.remote.after_write = Hook(self._after_table_write)

    def _after_table_write(self, local: LocalTensor, deleted: np.ndarray) -> None:
        """What is shown is for other rows now, and a deleted id's state must not reach its next row."""
        self._collect()
        if IDS in (entry := self._edited.get(local, {})):
            self._edited[local] = state.without_ids(entry, deleted)

    def _shared(self) -> Entries:
        groups = self._options()
        with self._replica.client.unless_busy() as client:
            return state.fetch(client, self._replica.structure.trained, groups)

    def for_saving(self) -> dict[Any, Any]:
        """Fresh, and on the CPU. As in torch, changing it before the next step changes the state."""
        self._collect()
        self._fill(saving=True)
        entries = (
            (local.tensor, self.dict.get(local.tensor), self._own_part(local))
            for local in self._replica.structure.trained
        )
        return {tensor: whole if whole.keys() == own.keys() else own for tensor, whole, own in entries if whole and own}

    def _fill(self, saving: bool = False) -> None:
        if self._shown is not None or not self._replica.client.usable:
            return
        with self._replica.client.lock:
            tables = {
                each: entry for each, entry in self._of_tables(SMALL_BYTES).items() if len(entry) > 1 or entry["step"]
            }
            current = self._shared() | tables | self._edited  # as torch's optimizer would have it now
            entries = {local: current[local] for local in self._replica.structure.trained if current.get(local)}
            self._shown, self.pending, self._seen_empty, self._saved = {}, True, not entries, saving
            for local, entry in entries.items():
                if local.remote and state.is_left_out(entry):
                    self.dict[local.tensor] = _LeftOut(self.dict.get(local.tensor, {}))
                stays = saving or local.remote
                self.dict[local.tensor].update(
                    {
                        name: value if stays else _beside(local, name, value)
                        for name, value in entry.items()
                        if name != IDS
                    }
                )
                self._shown_ids[local] = {IDS: entry[IDS]} if IDS in entry else {}
                self._shown[local] = _summary(self._own_part(local))

    def _own_part(self, local: LocalTensor) -> dict[str, Any]:
        """Without what other code keeps in the same dict."""
        return {name: value for name, value in self.dict.get(local.tensor, {}).items() if name in self._names}

    def replace(self, assigned: Mapping[Any, Any]) -> None:
        """Takes what the script has assigned to `optimizer.state`."""
        self.dict.clear()
        self.dict.update(assigned)

    def _collect(self) -> None:
        """Takes any changes out of `dict`, and leaves it to fill itself afresh."""
        if (shown := self._shown) is None:
            return
        for local in self._replica.structure.tensors:
            entry = self._own_part(local)
            if _summary(entry) != shown.get(local, {}) or (self.dict.cleared and local.spec.trainable and not entry):
                self._edited[local] = entry and entry | self._shown_ids.get(local, {})
            tensors = (value for value in entry.values() if isinstance(value, Tensor) and not value.is_inference())
            if not self._saved:  # scripts keep a `state_dict()` as a copy
                self._lent += [(weakref.ref(value), version_of(value), local) for value in tensors]
            others = {name: value for name, value in self.dict.pop(local.tensor, {}).items() if name not in entry}
            if others:
                self.dict[local.tensor] = others
        self._shown, self._shown_ids, self.dict.cleared, self._seen_empty = None, {}, False, False

    def initialise(self, groups: list[dict[str, Any]], options: tuple[Options, ...]) -> bool:
        """Takes the step by which torch.distributed.checkpoint has an empty optimizer make its state, if this is it.

        It has no rate, and gradients of zero. As a push it would begin the training, and the checkpoint that is loaded
        next would come too late.
        """
        if not self._seen_empty or any(each.lr for each in options):
            return False
        gradients = [local.tensor.grad for local in self._replica.structure.trained if local.tensor.grad is not None]
        if not gradients or any(each.is_sparse or each.any() for each in gradients):
            return False
        copies = {local: local.data.clone() for local in self._replica.structure.trained if not local.remote}
        small = (each for each in self._tables() if not each.spec.keyed and 4 * each.count <= SMALL_BYTES)
        copies |= {local: torch.zeros_like(local.data) for local in small}
        for local, copy in copies.items():
            copy.grad = local.tensor.grad
        copied_groups = [
            group | {"params": [copy for local, copy in copies.items() if local.group == number]}
            for number, group in enumerate(groups)
        ]
        optimizer = getattr(torch.optim, self._rule)(
            [{k: v for k, v in group.items() if k != "param_names"} for group in copied_groups]
        )
        optimizer.step()
        self._collect()
        self._edited |= {local: optimizer.state[copy] for local, copy in copies.items() if optimizer.state.get(copy)}
        return True

    def _tables(self) -> list[LocalTensor]:
        """Returns the tables on the servers that have state."""
        groups, rule = self._options(), RULES[self._rule]
        return [
            local
            for local in self._replica.structure.trained
            if local.remote and rule.states_needed(groups[local.group])
        ]

    def _of_tables(self, room: float) -> Entries:
        """Those that do not fit in so many bytes, or have `in_state_dict=False`, are left out."""
        entries, client = {}, self._replica.client
        if (tables := self._tables()) and not client.busy:
            client.fetch({})  # recovers from a restore
            client.refresh()  # for the state arrays that exist
        for local in tables:
            most = room if local.placeholder.source.in_state_dict else -1
            entries[local] = state.of_table(ServedRows(client, local.index), self._options()[local.group], most)
            room -= sum(each.nbytes for each in entries[local].values() if isinstance(each, Tensor))
        return entries

    def of_tables(self, room: float) -> Entries:
        """For saving, after `dict` has been read. Whatever that has is not fetched again."""
        shown = {local: self._own_part(local) | self._shown_ids.get(local, {}) for local in self._tables()}
        shown = {local: entry for local, entry in shown.items() if entry.keys() - {"step"}}
        return shown if len(shown) == len(self._tables()) else self._of_tables(room) | shown

    def note_on_tables(self) -> list[int] | None:
        """Stands for any state of theirs that is left out. None if they have none yet."""
        client = self._replica.client
        return [lineage_of(client.epoch), client.version] if client.version and self._tables() else None

    def load(self, entries: Entries, begun: bool, note_on_tables: list[int] | None) -> None:
        version = self._replica.client.version
        left_out = [local for local in self._tables() if not entries.get(local) or state.is_left_out(entries[local])]
        is_as_now = note_on_tables == self.note_on_tables()
        lost = [local for local in left_out if not is_as_now or (entries.get(local) and not note_on_tables)]
        if lost and (begun or not version):  # or else all of it is about to be refused
            raise HogwildError(
                f"this state_dict() has no optimizer state for {names(lost)}, which would start again. To restore it,"
                " keep the servers' folder, and use checkpoint(tag=...) with `hogwild rollback`"
            )
        # A table that had made no step is reset, unless the whole model has made none.
        new = [local for local, entry in entries.items() if local.remote and not entry.get("step", bool(entry))]
        skipped = left_out + ([] if version else new)
        entries = {
            each: {} if each in new else _copied(entry) for each, entry in entries.items() if each not in skipped
        }
        state.to_upload(self._rule, entries, self._options())  # refuses bad state before anything changes
        self._collect()
        self._edited, self.pending, self._is_loaded = entries, True, True
        is_stored = not (begun or self._replica.client.version or self._store(entries, initial=True).dropped)
        if is_stored and not any(IDS in entry for entry in entries.values()):  # whose rows may be loaded next
            self._edited = {}

    def before_step(self, begun: bool) -> None:
        self._collect()
        edited = self._take_edited()
        lent, self._lent = self._lent, []
        stale = []
        for reference, version, local in lent:
            if (value := reference()) is not None and version_of(value) == version:
                self._lent.append((reference, version, local))
            elif value is not None:
                stale.append(local)
        self.pending = bool(self._lent)
        done = self._store(edited, initial=not begun) if edited else None
        if stale:
            raise HogwildError(
                f"the optimizer state of {names(dict.fromkeys(stale))} was changed through an old copy of it,"
                " which has no effect. Read optimizer.state again after each step"
            )
        if done and done.dropped and not done.repeated:
            self._warn_of_giving_way(edited)

    def publish(self) -> None:
        self._collect()
        if edited := self._take_edited():
            self._store(edited, initial=False)

    def _take_edited(self) -> Entries:
        """Nothing, if it is the shared state from before a rollback, with changes."""
        if self._edited and not self._is_loaded:
            self._replica.client.check_in()
        edited = {} if self._replica.client.is_rolled_back and not self._is_loaded else self._edited
        self._edited, self._is_loaded = {}, False
        return edited

    def _store(self, entries: Entries, initial: bool) -> Done:
        groups = self._options()
        upload = state.to_upload(self._rule, entries, groups)
        trained = (local for local in entries if local.group >= 0)
        unbounded = [local.index for local in trained if state.is_beyond_any_run(entries[local], groups[local.group])]
        load = zlib.crc32(repr(sorted((local.index, _summary(entry)) for local, entry in entries.items())).encode()) + 1
        return self._replica.client.store(
            upload.arrays, upload.steps, initial, load if initial else 0, unbounded, upload.rows
        )

    def _warn_of_giving_way(self, entries: Entries) -> None:
        shared = self._shared() | (self._of_tables(math.inf) if any(local.remote for local in entries) else {})
        if undone := [
            local for local, entry in entries.items() if entry and _summary(entry) != _summary(shared.get(local, {}))
        ]:
            warn(
                f"training had begun before this worker's first step, so the optimizer state given to {names(undone)}"
                " gave way to the shared state. To replace that for every worker, call publish() after the load"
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
