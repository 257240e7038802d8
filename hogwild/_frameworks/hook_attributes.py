"""What a script's hooks have set, such as a loss's weight, for a restarted worker, which does not run those again."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import nn

from hogwild._frameworks.step_conditions import Hooks
from hogwild.worker.warn import warn

ATTRIBUTES = "the attributes that hooks have set"  # their name in bookmarks
_PLAIN = bool, int, float, str, type(None), np.float32, np.float64, np.int64
_ABSENT = object()


class HookAttributes:
    def __init__(
        self, module: nn.Module, others: Iterable[object], step_hooks: Iterable[str], epoch_hooks: Iterable[str]
    ) -> None:
        """`others` have hooks too, as callbacks do."""
        owners: dict[str, object] = {f"model.{name}".rstrip("."): each for name, each in module.named_modules()}
        owners |= {type(each).__name__: each for each in others}
        hooks = Hooks(owners.values())
        self.step_condition = hooks.first_change_at_a_step(step_hooks)
        # What the others of a step's hooks set is worked out afresh, or is this worker's own.
        self._at_times = hooks.changed_at_times([*step_hooks, *epoch_hooks])
        self._names = sorted(self._at_times | hooks.changed(epoch_hooks) - {"training"})
        self._owners = owners if self._names else {}
        self._at_start = self._values()

    def _values(self) -> dict[tuple[str, str], Any]:
        return {
            (path, name): getattr(owner, name)
            for path, owner in self._owners.items()
            for name in self._names
            if name in vars(owner) or name in getattr(owner, "_modules", ())
        }

    def state_dict(self) -> dict[str, Any]:
        changed = {key: now for key, now in self._values().items() if now is not self._at_start.get(key, _ABSENT)}
        plain = {key: now for key, now in changed.items() if type(now) in _PLAIN}
        lost = [".".join(key) for key in changed if key not in plain and key[1] in self._at_times]
        return {"plain": plain, "lost": lost} if plain or lost else {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for (path, name), value in saved["plain"].items():
            if path in self._owners:
                setattr(self._owners[path], name, value)
        if lost := [name for name in saved["lost"] if name not in self.state_dict().get("lost", ())]:
            warn(
                f"a hook had set {', '.join(lost)}, which is not a number or a text, and so starts again in this"
                " worker. Set it wherever it is due, as under `if current_epoch >= 5`, rather than once"
            )
