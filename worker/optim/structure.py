"""Keeps a user's module and parameter groups tied to the shared model, whatever is added, renamed or replaced."""

import itertools
import warnings
from collections.abc import Iterable
from typing import Any

import msgspec
from torch import Tensor, nn

from hogwild.protocol import limits
from hogwild.protocol.entries import READ
from hogwild.protocol.errors import HogwildError, LimitError
from hogwild.protocol.model import ModelSpec
from hogwild.protocol.outline import successor_name
from hogwild.worker.replica import homes, neighbours
from hogwild.worker.replica.edits import listed
from hogwild.worker.replica.members import Member, Slot, Snapshot, members, shareable
from hogwild.worker.replica.replica import Replica
from hogwild.worker.replica.tables import Tables
from hogwild.worker.replica.tensors import LocalTensor, describe, warn_of_aliases

Groups = list[dict[str, Any]]


def _parameters(groups: Groups) -> list[Tensor]:
    return [parameter for group in groups for parameter in group["params"]]


class Structure:
    """A tensor is known by its identity, so it keeps its values and state under any name."""

    def __init__(
        self, module: nn.Module | None, groups: Groups, rule: str, states: Iterable[str], accumulator: float
    ) -> None:
        self.module = module
        self._snapshot = Snapshot(module) if module is not None else None
        self._found = members(module) if module is not None else []
        self.tensors = list(shareable(self._found, set(map(id, _parameters(groups)))))
        self.tensors += self._loose(groups, self.tensors)
        if not self.tensors:
            raise ValueError("optimizer got an empty parameter list")
        _check_count(self.tensors)
        specs = tuple(local.spec for local in self.tensors)
        self._spec = ModelSpec(rule, specs, tuple(sorted(states)), float(accumulator), positional=module is None)
        self._grouped: list[list[Tensor]] = []
        self._singles: list[tuple[int, int, Tensor]] = []
        self._slots: list[Slot] = []  # of the parameters with one element, then of the buffers
        self._holders: list[dict[str, Any]] = []  # of the trained tensors
        self._held: list[dict[str, Any]] = []  # copies of those

    def join(self, replica: Replica, tables: Tables, groups: Groups, started_by: str) -> None:
        self._replica, self._tables = replica, tables
        self._spec = msgspec.structs.replace(self._spec, started_by=started_by)
        self._share([])
        self._assign_groups(groups)
        warn_of_aliases(self.tensors)

    def holds(self, groups: Groups, everywhere: bool) -> bool:
        """Whether nothing has changed but the objects in buffers, which it follows.

        Unless `everywhere`, it looks only at the groups, and at where the module keeps its buffers and trained tensors.
        """
        try:  # quick, since lists and dicts try identity first
            grouped = []
            for group in groups:
                grouped.append(group["params"])
            if grouped != self._grouped or self._holders != self._held:
                return False
        except (RuntimeError, HogwildError):  # it went on to compare two tensors
            return False
        for number, position, single in self._singles:  # for which that comparison goes by value
            if grouped[number][position] is not single:
                return False
        for holder, key, tensor in self._slots:
            if holder.get(key) is not tensor:
                return self._follow_buffers() and self.holds(groups, everywhere)
        return not everywhere or self._snapshot is None or self._snapshot.holds()

    def _follow_buffers(self) -> bool:
        """Those that were assigned to, as a forward pass often does. False if more has changed than that."""
        for number, (holder, key, old) in enumerate(self._slots):
            if (new := holder.get(key)) is old:
                continue
            local = self._by_id.get(id(old))
            is_buffer = number >= self._parameter_slots
            if (
                not is_buffer
                or new is None
                or id(new) in self._by_id
                or not (self._snapshot and self._snapshot.note(old, new))
            ):
                return False
            self._slots[number] = holder, key, new
            if local:
                self._by_id[id(new)] = self._by_id.pop(id(old))
                self._replica.watch.assign(local, new)
        return True

    def _find_slots(self) -> None:
        self._by_id = {id(local.tensor): local for local in self.tensors}
        every = self._snapshot.slots() if self._snapshot else []
        parameters = [slot for slot in every if isinstance(slot[2], nn.Parameter)]
        trained = (
            slot
            for slot in parameters
            if slot[2].requires_grad and (local := self._by_id.get(id(slot[2]))) and local.group != READ
        )
        self._holders = list({id(holder): holder for holder, _, _ in trained}.values())
        self._held = [holder.copy() for holder in self._holders]
        self._slots = [slot for slot in parameters if (local := self._by_id.get(id(slot[2]))) and local.count == 1]
        self._parameter_slots = len(self._slots)
        self._slots += [slot for slot in every if not isinstance(slot[2], nn.Parameter)]

    def differences(self) -> list[str]:
        """The names of the parameters and buffers that the module has gained, lost or replaced."""
        if self.module is None:
            return []
        self._follow_buffers()
        before, now = (
            {(path, each.buffer or id(each.tensor)) for each in found for path in each.paths}
            for found in (self._found, members(self.module))
        )
        return sorted({path for path, _ in before ^ now})

    def follow(self, groups: Groups) -> None:
        """Catches up with any change."""
        for group in groups:
            if type(group["params"]) is not list:  # as `add_param_group` would have made it
                group["params"] = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        snapshot = Snapshot(self.module) if self.module is not None else None
        found = members(self.module) if self.module is not None else []
        strangers, assigned = self._match(found, groups)
        new = self._admit(strangers, set(map(id, _parameters(groups))))
        new += self._loose(groups, self.tensors + new)
        if new:
            shared = {each.name for each in self._replica.client.spec.tensors}
            homes.take_along(new, groups, lambda local: local.spec.name in shared)
            self._share(new)
            self._replica.outdated = True
        self._snapshot, self._found = snapshot, found
        self._assign_groups(groups)
        self._replica.fetch([local for local in new if not local.remote])
        if new:
            warn_of_aliases(self.tensors)
        if assigned:
            warnings.warn(
                f"a new Parameter was assigned to {listed(assigned)}, and is trained in place of the old one."
                " torch.optim would leave it untrained. To be alike under both, copy the values into the old one",
                stacklevel=2,
            )

    def _match(self, found: list[Member], groups: Groups) -> tuple[list[Member], list[LocalTensor]]:
        """Gives known tensors their paths. Returns the members that are new, and the trained tensors assigned to."""
        by_id = {id(local.tensor): local for local in self.tensors}
        held, trained = {id(each.tensor) for each in found}, set(map(id, _parameters(groups)))
        gone = [local for local in self.tensors if id(local.tensor) not in held and not local.loose]
        vacant = {local.spec.name: local for local in gone} | {path: local for local in gone for path in local.paths}
        holders = {id(each.tensor): each.holder for each in self._found}
        paths, strangers, assigned = {}, [], []
        for member in found:
            local = by_id.get(id(member.tensor))
            if local is None and (old := vacant.get(member.paths[0])) and old not in paths:
                was_trained, same_module = id(old.tensor) in trained, holders.get(id(old.tensor)) is member.holder
                if _can_succeed(member, old, trained) and (same_module or not was_trained):
                    if was_trained:
                        _substitute(groups, old.tensor, member.tensor)
                        assigned += [old] if member.tensor.requires_grad else []
                    self._replica.watch.assign(local := old, member.tensor)
            if local is None:
                strangers.append(member)
            else:
                paths[local] = member.paths
        for local in self.tensors:
            local.paths = paths.get(local, ())
        return strangers, assigned

    def _admit(self, strangers: list[Member], trained: set[int]) -> list[LocalTensor]:
        """One that nobody trains, and that the servers cannot take, stays this worker's own."""
        if not strangers:
            return []
        client, taken, new = self._replica.client, _names(self.tensors), []
        self._replica.outdated |= client.refresh()
        shared = {spec.name: spec for spec in client.spec.tensors}
        for tensor, paths, buffer, _ in strangers:
            name, aliases, needed = (
                _unused(paths[0], taken),
                [path for path in paths[1:] if path not in taken],
                id(tensor) in trained,
            )
            try:
                spec = describe(name, tensor, buffer=buffer, frozen=not needed, aliases=aliases)
            except ValueError:
                if needed:
                    raise
                continue
            if needed or not (client.spec.positional or str(shared.get(name, spec)) != str(spec)):
                new.append(LocalTensor(tensor, spec, paths))
                taken.update((name, *aliases))
        return new

    @staticmethod
    def _loose(groups: Groups, tensors: list[LocalTensor]) -> list[LocalTensor]:
        """For the parameters that are in a group but not in the module."""
        known, taken, new = {id(local.tensor) for local in tensors}, _names(tensors), []
        for position, parameter in enumerate(_parameters(groups)):
            if id(parameter) not in known:
                known.add(id(parameter))
                new.append(LocalTensor(parameter, describe(_unused(f"param{position}", taken), parameter)))
        return new

    def _share(self, new: list[LocalTensor]) -> None:
        tensors = self.tensors + new
        _check_count(tensors)
        specs = tuple(local.spec for local in tensors)
        spec = msgspec.structs.replace(self._spec, tensors=specs, added=self._spec.added + len(new))
        indices = self._replica.client.agree(spec, lambda position: tensors[position].values())
        self._spec = spec
        self.tensors += new
        for local, index in zip(tensors, indices, strict=True):
            local.index = index
        given = (local for local in new or tensors if local.remote and not local.spec.is_drawn)
        if unused := [local for local in given if self._replica.client.spec.tensors[local.index].is_drawn]:
            warnings.warn(
                f"the server already has {listed(unused)}, with rows that it drew, so those from an earlier optimizer"
                " or from_pretrained are not used. Give every worker the same table, and use a new name= or fresh=True",
                stacklevel=2,
            )

    def _assign_groups(self, groups: Groups) -> None:
        replica = self._replica
        numbers = {id(parameter): number for number, group in enumerate(groups) for parameter in group["params"]}
        taken_back = []
        for local in self.tensors:
            local.group = numbers.get(id(local.tensor), READ)
            if local.trainer and local.group != READ:
                local.trainer = None
                taken_back.append(local)
        self._grouped = [list(group["params"]) for group in groups]
        self._singles = [
            (number, position, parameter)
            for number, group in enumerate(self._grouped)
            for position, parameter in enumerate(group)
            if parameter.numel() == 1
        ]
        self._find_slots()
        neighbours.meet(replica)
        self._tables.find(self.module, replica.own(remote=True))
        replica.classify()
        for local in taken_back:
            if local.remote:
                warnings.warn(
                    f"{local.spec.name!r} goes on from this optimizer's own copy of its rows, which lacks what another"
                    " optimizer has taught it. To keep that, make a new optimizer in place of add_param_group",
                    stacklevel=2,
                )
            else:
                replica.watch.lose(local)
        if len(numbers) < len(listed_ids := list(map(id, _parameters(groups)))):
            twice = [local for local in replica.trained if listed_ids.count(id(local.tensor)) > 1]
            warnings.warn(
                f"the groups list {listed(twice)} more than once. torch.optim would step it each time, and hogwild"
                " steps it once: list each parameter once",
                stacklevel=2,
            )

    def numbered(self, saved_groups: Groups) -> dict[int, LocalTensor]:
        """The tensors by their numbers in a state dict."""
        numbers = (number for group in saved_groups for number in group["params"])
        parameters = itertools.chain.from_iterable(self._grouped)
        return {number: self._by_id[id(parameter)] for number, parameter in zip(numbers, parameters, strict=True)}


def _can_succeed(member: Member, old: LocalTensor, trained: set[int]) -> bool:
    """Whether it can be shared as new values of the tensor whose name it has taken."""
    if member.buffer or old.spec.buffer:
        return member.buffer and old.spec.buffer
    return id(member.tensor) not in trained and not (old.remote or old.trainer) and old.fits(member.tensor)


def _substitute(groups: Groups, old: Tensor, new: Tensor) -> None:
    for group in groups:
        group["params"][:] = [new if parameter is old else parameter for parameter in group["params"]]


def _names(tensors: list[LocalTensor]) -> set[str]:
    return {name for local in tensors for name in (local.spec.name, *local.spec.aliases)}


def _unused(name: str, taken: set[str]) -> str:
    candidates = itertools.chain([name], (successor_name(name, number) for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def _check_count(tensors: list[LocalTensor]) -> None:
    if len(tensors) > limits.TENSORS:
        raise LimitError(f"a model is limited to {limits.TENSORS} tensors; this has {len(tensors)}")
