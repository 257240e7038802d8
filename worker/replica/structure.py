"""Keeps a user's module and parameter groups tied to the shared model, whatever is added, renamed or replaced."""

import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import msgspec
from torch import Tensor, nn

from hogwild.protocol import limits
from hogwild.protocol.entries import READ
from hogwild.protocol.errors import HogwildError, LimitError, MismatchError
from hogwild.protocol.model import ModelSpec, differences
from hogwild.protocol.outline import successor_name
from hogwild.worker.client import registration
from hogwild.worker.client.model import ModelClient
from hogwild.worker.replica.members import Member, Snapshot, members, shareable
from hogwild.worker.replica.tensor import LocalTensor, check_apart, describe, names
from hogwild.worker.tables import joining
from hogwild.worker.tables.placeholder import Placeholder
from hogwild.worker.warn import warn

Groups = list[dict[str, Any]]
MakeSpec = Callable[..., ModelSpec]  # given `tensors` and `positional`


def parameters_in(groups: Groups) -> list[Tensor]:
    return [parameter for group in groups for parameter in group["params"]]


class Structure:
    """A tensor is known by its identity, so it keeps its values and state under any name."""

    def __init__(
        self, module: nn.Module | None, groups: Groups, make_spec: MakeSpec, steps_locally: bool = False
    ) -> None:
        """If it `steps_locally`, the groups are not ours to change, and tables on the servers stay out."""
        self.module, self.steps_locally = module, steps_locally
        self.is_replay = False  # whether another worker had already added all that the last change did
        self._found = self._members()
        self.tensors = list(shareable(self._found, set(map(id, parameters_in(groups)))))
        self.tensors += _loose(groups, self.tensors)
        if not self.tensors:
            raise ValueError("optimizer got an empty parameter list")
        _check_count(self.tensors)
        self.spec = make_spec(tensors=tuple(local.spec for local in self.tensors), positional=module is None)
        self._note(groups)
        check_apart(self.tensors)
        if shared := [each for each in self.trained if not each.remote and each.data.is_cpu and each.data.is_shared()]:
            raise HogwildError(
                f"{names(shared)} is in shared memory, where other processes' steps would pass for this one's edits."
                " Build the model in each worker. If others only read it, call share_memory() after the optimizer is"
                " made"
            )

    @classmethod
    def matching(
        cls, stored: ModelSpec | None, modules: Sequence[nn.Module], groups: Groups, make_spec: MakeSpec
    ) -> "Structure":
        """Chooses the module that bare parameters are from: the one that matches the stored model, if any does."""
        candidates = []
        for module in () if stored and stored.positional else modules:
            try:
                candidates.append(cls(module, groups, make_spec))
            except ValueError:  # it has a part that cannot be shared, which this optimizer was not given
                continue
            if stored is None or not differences(stored, candidates[-1].spec):
                return candidates[-1]
        by_position = cls(None, groups, make_spec)
        return candidates[0] if candidates and stored and differences(stored, by_position.spec) else by_position

    def started_by(self, job: str) -> None:
        self.spec = msgspec.structs.replace(self.spec, started_by=job)

    def _members(self) -> list[Member]:
        found = [] if self.module is None else members(self.module)
        return [each for each in found if not (self.steps_locally and isinstance(each.tensor, Placeholder))]

    def _note(self, groups: Groups) -> None:
        """Takes the module and the groups as they are now."""
        numbers = {id(parameter): number for number, group in enumerate(groups) for parameter in group["params"]}
        for local in self.tensors:
            local.group = numbers.get(id(local.tensor), READ)
        self.trained = [local for local in self.tensors if local.group != READ]
        self._by_id = {id(local.tensor): local for local in self.tensors}
        if len(numbers) < len(every := list(map(id, parameters_in(groups)))):
            twice = [local for local in self.trained if every.count(id(local.tensor)) > 1]
            raise ValueError(f"the groups list {names(twice)} more than once. List each parameter once")
        self._grouped = [list(group["params"]) for group in groups]
        self._snapshot = Snapshot(self.module)
        self._buffer_slots = self._snapshot.buffer_slots()

    def is_unchanged(self, groups: Groups) -> bool:
        if len(groups) != len(self._grouped):
            return False
        for group, known in zip(groups, self._grouped):  # noqa: B905 (the keyword shows in a small model's step)
            now = group["params"]
            if type(now) is not list or len(now) != len(known) or not all(map(operator.is_, now, known)):
                return False
        return self._snapshot.holds()

    def rebind_buffers(self) -> None:
        """Finds buffers that were assigned to, as a forward pass often does. It is much quicker than `update`."""
        for number, (holder, key, old) in enumerate(self._buffer_slots):
            new = holder.get(key)
            if new is not old and new is not None and id(new) not in self._by_id and self._snapshot.note(old, new):
                self._buffer_slots[number] = holder, key, new
                if local := self._by_id.pop(id(old), None):
                    self._by_id[id(new)] = local
                    local.rebind(new)

    def changed_names(self) -> list[str]:
        """Returns those of the parameters and buffers that the module has gained, lost or replaced."""
        self.rebind_buffers()
        before, now = (
            {(path, each.buffer or id(each.tensor)) for each in found for path in each.paths}
            for found in (self._found, self._members())
        )
        return sorted({path for path, _ in before ^ now})

    def find(self, tensor: object) -> LocalTensor | None:
        return self._by_id.get(id(tensor))

    def update(self, groups: Groups, client: ModelClient, offered: Collection[LocalTensor]) -> list[LocalTensor]:
        """Catches up with any change. Returns the tensors that are new, which have been registered.

        Those that are `offered` have been loaded before the first step, so one that replaces them is only new values.
        """
        for group in groups:
            if type(group["params"]) is not list:  # as `add_param_group` would have made it
                group["params"] = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        found = self._members()
        replaced = {id(each.tensor) for each in self._found} - {id(each.tensor) for each in found}
        unknown, assigned = self._match(found, groups, offered)
        new = self._admit(unknown, set(map(id, parameters_in(groups))), client)
        for local in (loose := _loose(groups, self.tensors + new)):
            local.loose = id(local.tensor) not in replaced  # one that the module has dropped stays out of exports
        shared = {each.name for each in client.spec.tensors}
        self.is_replay = bool(new) and all(local.spec.name in shared for local in new)
        if new := new + loose:
            self._copy_dropped(new)
            joining.bring_rows(new, groups, client, client.spec)
            self.register(client, new)
            joining.check_options(new, client)
        self._found = found
        self._note(groups)
        if assigned:
            warn(
                f"a new Parameter was assigned to {names(assigned)}, and is trained in place of the old one."
                " torch.optim would leave it untrained. To be alike under both, copy the values into the old one"
            )
        return new

    def _match(
        self, found: list[Member], groups: Groups, offered: Collection[LocalTensor]
    ) -> tuple[list[Member], list[LocalTensor]]:
        """Gives known tensors their paths. Returns the members that are new, and the trained tensors assigned to."""
        by_id = {id(local.tensor): local for local in self.tensors}
        held, trained = {id(each.tensor) for each in found}, set(map(id, parameters_in(groups)))
        gone = [local for local in self.tensors if id(local.tensor) not in held and not local.loose]
        vacant = {local.spec.name: local for local in gone} | {path: local for local in gone for path in local.paths}
        holders = {id(each.tensor): each.holder for each in self._found}
        paths, unknown, assigned = {}, [], []
        for member in found:
            local = by_id.get(id(member.tensor))
            if local is None and (old := vacant.get(member.paths[0])) and old not in paths:
                was_trained, same_module = id(old.tensor) in trained, holders.get(id(old.tensor)) is member.holder
                takes_its_place = (
                    was_trained and same_module and not self.steps_locally and id(member.tensor) not in trained
                )
                is_untrained = not was_trained and id(member.tensor) not in trained
                if _can_succeed(member, old) and (takes_its_place or old in offered or is_untrained):
                    if takes_its_place:
                        _substitute(groups, old.tensor, member.tensor)
                        assigned += [old] if member.tensor.requires_grad else []
                    (local := old).rebind(member.tensor)
            if local is None:
                unknown.append(member)
            else:
                paths[local] = member.paths
        for local in self.tensors:
            local.paths = paths.get(local, ())
        return unknown, assigned

    def _copy_dropped(self, new: list[LocalTensor]) -> None:
        """A new tensor may be in the memory of one that the module has dropped, as under `weight_norm`."""
        taken = {local.pointer for local in new}
        for local in self.tensors:
            if local.pointer in taken and not (local.paths or local.loose or local.remote):
                local.tensor.data = local.data.clone()

    def _admit(self, unknown: list[Member], trained: set[int], client: ModelClient) -> list[LocalTensor]:
        """One that nobody trains, and that the servers cannot take, stays this worker's own."""
        if not unknown:
            return []
        client.refresh()
        shared, taken, new = {spec.name: spec for spec in client.spec.tensors}, _names(self.tensors), []
        for tensor, paths, buffer, _ in unknown:
            name, needed = _unused(paths[0], taken), id(tensor) in trained
            aliases = [path for path in paths[1:] if path not in taken]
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

    def register(self, client: ModelClient, new: Sequence[LocalTensor] = ()) -> None:
        """Gives the servers what they lack, and each tensor its index there."""
        _check_count(tensors := [*self.tensors, *new])
        specs = tuple(local.spec for local in tensors)
        spec = msgspec.structs.replace(self.spec, tensors=specs, added=self.spec.added + len(new))
        indices = registration.register(client, spec, lambda position: tensors[position].values())
        self.spec, self.tensors = spec, tensors
        for local, index in zip(tensors, indices, strict=True):
            local.index = index
        given = (local for local in new or tensors if local.remote and not local.spec.is_server_initialized)
        unused = [local for local in given if client.spec.tensors[local.index].is_server_initialized]
        # One that is trained or written is being resumed. Before the first push, the rows are offered instead.
        is_drawn = unused and not any(client.fetch({})[local.index] for local in unused)
        if is_drawn and client.version and not client.describe()[0].writes:
            raise MismatchError(
                f"the server has drawn the rows of {names(unused)}, so this worker's own would not be used. Give"
                " every worker the same table, and use a new name= or fresh=True"
            )

    def numbered(self, saved_groups: Groups) -> dict[int, LocalTensor]:
        """The tensors by their numbers in an optimizer's state dict."""
        numbers = (number for group in saved_groups for number in group["params"])
        parameters = itertools.chain.from_iterable(self._grouped)
        return {number: self._by_id[id(parameter)] for number, parameter in zip(numbers, parameters, strict=True)}


def _loose(groups: Groups, tensors: Sequence[LocalTensor]) -> list[LocalTensor]:
    """Describes the parameters that are in a group but not in the module."""
    known, taken, new = {id(local.tensor) for local in tensors}, _names(tensors), []
    for position, parameter in enumerate(parameters_in(groups)):
        if id(parameter) not in known:
            known.add(id(parameter))
            new.append(LocalTensor(parameter, describe(_unused(f"param{position}", taken), parameter)))
    return new


def _can_succeed(member: Member, old: LocalTensor) -> bool:
    """Whether it can be shared as new values of the tensor whose name it has taken."""
    if member.buffer or old.spec.buffer:
        return member.buffer and old.spec.buffer
    return not (old.remote or old.trainer) and old.fits(member.tensor)


def _substitute(groups: Groups, old: Tensor, new: Tensor) -> None:
    for group in groups:
        group["params"][:] = [new if parameter is old else parameter for parameter in group["params"]]


def _names(tensors: Iterable[LocalTensor]) -> set[str]:
    return {name for local in tensors for name in (local.spec.name, *local.spec.aliases)}


def _unused(name: str, taken: set[str]) -> str:
    candidates = itertools.chain([name], (successor_name(name, number) for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def _check_count(tensors: list[LocalTensor]) -> None:
    if len(tensors) > limits.TENSORS:
        raise LimitError(f"a model is limited to {limits.TENSORS} tensors; this has {len(tensors)}")
