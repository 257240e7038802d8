"""Keeps a user's model and parameter groups tied to the shared model, whatever the user does to them."""

import contextlib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
from torch import Tensor, nn

from hogwild.protocol import limits
from hogwild.protocol.entries import READ
from hogwild.protocol.errors import LimitError, UnreachableError
from hogwild.protocol.model import ModelSpec
from hogwild.worker.optim import state
from hogwild.worker.replica.module_hooks import ModuleHooks
from hogwild.worker.replica.replica import Edit, Replica
from hogwild.worker.replica.tensors import LocalTensor, describe, discover, warn_of_overlaps

Groups = list[dict[str, Any]]


class Tracker:
    def __init__(
        self, module: nn.Module | None, groups: Groups, rule: str, states: Iterable[str], accumulator: float
    ) -> None:
        self._module, self._groups = module, groups
        self._hooks = ModuleHooks()
        self._replica: Replica
        self.tensors: list[LocalTensor] = []
        self.tensors += self._new_tensors()
        if not self.tensors:
            raise ValueError("optimizer got an empty parameter list")
        specs = tuple(local.spec for local in self.tensors)
        self._spec = ModelSpec(rule, specs, tuple(sorted(states)), float(accumulator), positional=module is None)
        self._sizes: list[int] = []
        self._part_loaded = False
        self._refused = state.Upload({}, {})  # what publish() would store, until the next step

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self._groups for parameter in group["params"]]

    def _new_tensors(self) -> list[LocalTensor]:
        known = {id(local.tensor) for local in self.tensors}
        names = {local.spec.name for local in self.tensors}
        trained = set(map(id, self._parameters()))
        in_module = discover(self._module, trained) if self._module is not None else []
        new = [local for local in in_module if id(local.tensor) not in known and local.spec.name not in names]
        known |= {id(local.tensor) for local in new}
        for position, parameter in enumerate(self._parameters()):
            if id(parameter) not in known:
                known.add(id(parameter))
                new.append(LocalTensor(parameter, describe(f"param{position}", parameter)))
        if len(self.tensors) + len(new) > limits.TENSORS:
            raise LimitError(f"a model is limited to {limits.TENSORS} tensors; this has {len(self.tensors) + len(new)}")
        return new

    def join(self, replica: Replica, staleness: str | None) -> None:
        self._replica = replica
        self._share([])
        replica.client.join(staleness, replica.transferred())
        replica.pull()
        if self._module is not None:
            self._hooks.watch_loads(self._module, self._on_load)

    def _share(self, new: list[LocalTensor]) -> None:
        replica, tensors = self._replica, self.tensors + new
        specs = tuple(local.spec for local in tensors)
        spec = msgspec.structs.replace(self._spec, tensors=specs, added=self._spec.added + len(new))
        indices = replica.client.agree(spec, lambda position: tensors[position].values())
        self._spec = spec
        self.tensors += new
        for local, index in zip(tensors, indices, strict=True):
            local.index = index
        self._assign_groups()
        warn_of_overlaps(tensors)

    def _assign_groups(self) -> None:
        numbers = {id(parameter): number for number, group in enumerate(self._groups) for parameter in group["params"]}
        for local in self.tensors:
            local.group = numbers.get(id(local.tensor), READ)
        self._sizes = [len(group["params"]) for group in self._groups]
        self._replica.classify()
        self._hooks.watch_tables(self._replica, self._module, self._replica.own(remote=True))
        self._replica.classify()  # again, now that the tables are known

    def regroup(self) -> None:
        """After the parameter groups have changed."""
        self._follow(self._replica.trained)
        if new := self._new_tensors():
            self._share(new)
            self._replica.outdated = True
            self._replica.fetch([local for local in new if not local.remote])
        else:
            self._assign_groups()

    def numbered(self, saved_groups: Groups) -> dict[int, LocalTensor]:
        """The tensors by their numbers in a state dict."""
        by_id = {id(local.tensor): local for local in self.tensors}
        numbers = (number for group in saved_groups for number in group["params"])
        return {number: by_id[id(parameter)] for number, parameter in zip(numbers, self._parameters(), strict=True)}

    def _follow(self, tensors: list[LocalTensor]) -> bool:
        return self._take_in(self._replica.follow_moves(tensors))

    def _take_in(self, edits: list[Edit]) -> bool:
        """Puts assigned parameters in their groups. Returns whether any values of this worker's own have changed."""
        if replaced := {id(before): local.tensor for local, before in edits if before is not local.tensor}:
            for group in self._groups:
                group["params"][:] = [replaced.get(id(parameter), parameter) for parameter in group["params"]]
        return any(not local.remote for local, _ in edits)

    def catch_up(self) -> None:
        """Before a step: notices new groups, moved tensors and loaded weights."""
        sizes = []
        for group in self._groups:  # quicker than a comprehension, for the usual one or two
            sizes.append(len(group["params"]))
        if sizes != self._sizes:
            self.regroup()
        edits = self._replica.follow_moves(self._replica.trained)
        if (edits and self._take_in(edits)) or self._part_loaded:
            self._offer_weights(keep=False)
        if self._refused.arrays or self._refused.steps:
            self._refused = state.Upload({}, {})

    def _on_load(self, module: nn.Module, _: Any) -> None:
        # This runs for each part of the model, and last for the whole if that is what was loaded.
        self._part_loaded = True
        if module is self._module:
            self._replica.check_usable()
            with self._replica.lock:
                self._offer_weights(keep=True)

    def _offer_weights(self, keep: bool) -> None:
        replica, client = self._replica, self._replica.client
        self._part_loaded = False
        self._follow(self.tensors)
        weights = replica.weights() if keep or not client.version else {}
        if client.version or not client.store(weights, {}, initial=True):
            if keep:
                self._refused.arrays.update({key: np.copy(values) for key, values in weights.items()})
            replica.pull()
            _warn_refused("weights loaded or changed after the optimizer was made")

    def offer_state(self, saved: Mapping[LocalTensor, Mapping[str, Any]]) -> None:
        client, upload = self._replica.client, state.to_upload(self._spec.rule, saved)
        if client.version or not client.store(upload.arrays, upload.steps, initial=True):
            self._refused.arrays.update({key: np.copy(values) for key, values in upload.arrays.items()})
            self._refused.steps.update(upload.steps)
            _warn_refused("the optimizer state just loaded")

    def pull(self) -> None:
        # With bare parameters, a load looks like any other edit.
        if (
            self._follow(self.tensors) and self._module is None and not self._replica.client.version
        ) or self._part_loaded:
            self._offer_weights(keep=False)
        self._replica.pull()

    def publish(self) -> None:
        self._part_loaded = False
        self._follow(self.tensors)
        self._replica.client.store(self._replica.weights() | self._refused.arrays, self._refused.steps, initial=False)
        self._refused = state.Upload({}, {})
        self._replica.pull()

    def refresh_tables(self) -> None:
        """For closing. After that no hook will refresh the rows that other workers changed."""
        tables = [local for local in self._replica.own() if local.by_rows]
        self._follow(tables)
        self._replica.client.hurry()
        try:
            self._replica.fetch(tables)
        except UnreachableError as error:
            warnings.warn(f"embedding rows that other workers changed may be out of date: {error}", stacklevel=2)

    def close(self) -> None:
        self._hooks.remove()
        with contextlib.suppress(AttributeError):  # it never got as far as joining
            self._replica.close()


def _warn_refused(what: str) -> None:
    warnings.warn(
        f"training has begun, so {what} gave way to the shared state. To replace that for every worker, call"
        " publish() before the next step",
        stacklevel=2,
    )
