"""Notices when an optimizer that `LocalSteps` does not wrap steps its tensors, as one made for a second phase does."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from hogwild.worker.hooks import Hook
from hogwild.worker.local.mirror import Mirror, names

_handles: dict[Hook, Any] = {}  # kept here, since a handle that the collector has been to can remove nothing


class Strangers:
    def __init__(self, mirror: Mirror, is_excused: Callable[[Optimizer], bool]) -> None:
        self._mirror, self._is_excused = mirror, is_excused
        self._named = weakref.WeakSet[Optimizer]()
        self._hook, self._has_stopped = Hook(self._after_any_step), False
        _handles[self._hook] = register_optimizer_step_post_hook(self._hook)

    def _after_any_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._has_stopped or optimizer in self._named or self._is_excused(optimizer):
            return
        pairs = (self._mirror.by_id.get(id(each)) for group in optimizer.param_groups for each in group["params"])
        if stepped := [pair for pair in pairs if pair and pair.is_trained and pair.is_edited()]:
            self._named.add(optimizer)
            warnings.warn(
                f"a {type(optimizer).__name__} that LocalSteps was not given has stepped {names(stepped)}. Its steps"
                " start no exchange, so workers may train apart. Make a new LocalSteps with it, which takes over",
                stacklevel=2,
            )

    def stop(self) -> None:
        self._has_stopped = True

    def remove_spent_hooks(self) -> None:
        """Its own, and any of those that were closed when none could be removed."""
        for hook in list(_handles):
            if hook is self._hook or not hook.alive:
                _handles.pop(hook).remove()
