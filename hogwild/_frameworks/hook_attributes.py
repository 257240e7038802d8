"""What a script's hooks have set, such as a loss's weight, for a restarted worker, which does not run those again."""

import argparse
import contextlib
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import nn

from hogwild._frameworks import attribute_values
from hogwild._frameworks.script_code import is_scripts
from hogwild._frameworks.step_conditions import Hooks
from hogwild.worker import job
from hogwild.worker.warn import failing_the_job, warn

ATTRIBUTES = "the attributes that hooks have set"  # their name in bookmarks
_SETTINGS = {"_hparams", "config", "args"}  # attributes that hold more of them
_DATA, _PARTS_OF_DATA = "loader ", ("dataset", "sampler", "collate_fn", "transform", "transforms")
_ABSENT = object()
_Key = tuple[str, str]  # the path of an owner, and the name of its attribute


class HookAttributes:
    def __init__(
        self, module: nn.Module, others: Iterable[object], loaders: Iterable[object], step_hooks: Iterable[str],
        epoch_hooks: Iterable[str],
    ) -> None:  # fmt: skip
        """`others` have hooks too, as callbacks do."""
        owners: dict[str, object] = {f"model.{name}".rstrip("."): each for name, each in module.named_modules()}
        owners |= {type(each).__name__: each for each in others}
        owners |= {path: each for n, loader in enumerate(loaders) for path, each in _parts_of(f"{_DATA}{n}", loader)}
        self._hooks = hooks = Hooks(owners.values(), step_hooks, epoch_hooks)
        # A lone worker sees every step, but after a restart only a bookmark for each batch has its count.
        self.step_condition = hooks.first_counter() or (hooks.first_change_at_a_step() if job.workers() > 1 else "")
        self._at_times = hooks.changed_at_times()
        self._names = sorted(self._at_times | hooks.carried_over() | hooks.changed_between_steps() - {"training"})
        owners |= {f"the globals of {each.defined.__module__}": each.defined.__globals__ for each in hooks.functions}
        self._owners = owners | dict(_held_by(owners, hooks.read_in_steps)) if self._names else {}
        self._modules = dict(module.named_modules())
        self._at_start = {key: (now, self._encoded(now)) for key, now in self._values().items()}
        self._lost: list[str] = []

    def _values(self) -> dict[_Key, Any]:
        found = ((path, _attributes_of(owner)) for path, owner in self._owners.items())
        return {(path, name): own[name] for path, own in found for name in self._names if name in own}

    def _encoded(self, value: object) -> Any:
        with contextlib.suppress(attribute_values.UnkeptError):
            return attribute_values.encode(value, self._modules)
        return _ABSENT

    def state_dict(self) -> dict[str, Any]:
        kept, lost = {}, []
        for key, now in self._values().items():
            (first, first_encoded), encoded = self._at_start.get(key, (_ABSENT, _ABSENT)), self._encoded(now)
            if now is first and encoded == first_encoded:
                continue
            # Anything else that an epoch's hook sets is for that epoch's own use, as a list for its outputs is.
            if encoded is not _ABSENT and (key[1] in self._at_times or self._is_read(key) or encoded is now):
                kept[key] = encoded
            elif key[1] in self._at_times:
                lost.append(".".join(key))
        return {"plain": kept, "lost": lost} if kept or lost else {}

    def _is_read(self, key: _Key) -> bool:
        """By the training steps. A library's code may read any of its own."""
        owner = self._owners.get(key[0])
        is_library = not (isinstance(owner, dict) or is_scripts(type(owner)))
        return key[1] in self._hooks.read_in_steps or key[0].startswith(_DATA) or is_library

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._lost = list(saved["lost"])
        for (path, name), encoded in saved["plain"].items():
            if (owner := self._owners.get(path)) is not None:
                try:
                    _set(owner, name, attribute_values.decode(encoded, self._modules))
                except attribute_values.UnkeptError:
                    self._lost.append(f"{path}.{name}")

    def check_restored(self) -> None:
        """Before a step, since a hook for the start of the epoch may have set them again."""
        if not self._lost:
            return
        now = self.state_dict()
        again = {*now.get("lost", ()), *map(".".join, now.get("plain", ()))}
        lost = [name.rpartition(".")[::2] for name in self._lost if name not in again]
        self._lost, lost = [], [key for key in lost if key[1] in self._at_times]
        text = (
            f"a hook had set {', '.join(map('.'.join, lost))}, which cannot be kept for a restart. Set it wherever it"
            " is due, as under `if current_epoch >= 5`, rather than once"
        )
        if any(map(self._is_read, lost)):
            raise failing_the_job(f"{text}, and start the job again to resume it")
        if lost:
            warn(text)


def _parts_of(path: str, data: object, depth: int = 4) -> Iterator[tuple[str, object]]:
    """Such as the dataset inside a `Subset`. The framework itself sets a library sampler's epoch."""
    for name in _PARTS_OF_DATA if depth else ():
        part = getattr(data, "__dict__", {}).get(name)
        for number, each in enumerate(part if isinstance(part, list) and name == "transforms" else [part]):
            if hasattr(each, "__dict__") and (name != "sampler" or is_scripts(type(each))):
                yield (own := f"{path}.{name}{number or ''}"), each
                yield from _parts_of(own, each, depth - 1)


def _held_by(owners: Mapping[str, object], read: set[str]) -> Iterator[tuple[str, object]]:
    """The helpers and the settings that they have."""
    for path, owner in owners.items():
        for name, each in _attributes_of(owner).items():
            is_helper = is_scripts(type(each)) or isinstance(each, argparse.Namespace | SimpleNamespace)
            is_wanted = name in read if isinstance(owner, dict) else not isinstance(each, nn.Module)
            if is_wanted and (is_helper or name in _SETTINGS) and hasattr(each, "__dict__"):
                yield f"{path}.{name}", each


def _attributes_of(owner: object) -> Mapping[str, Any]:
    if isinstance(owner, Mapping):
        return owner
    own = vars(owner)
    return own | own["_modules"] if isinstance(owner, nn.Module) else own


def _set(owner: object, name: str, value: object) -> None:
    if isinstance(owner, MutableMapping):
        owner[name] = value
    else:
        setattr(owner, name, value)
