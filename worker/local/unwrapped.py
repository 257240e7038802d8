"""Stops an optimizer that `LocalSteps` does not wrap from taking over its tensors, as one for a second phase would."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from hogwild.protocol.entries import READ
from hogwild.protocol.errors import HogwildError
from hogwild.worker.hooks import Hook
from hogwild.worker.replica.replica import Replica
from hogwild.worker.replica.structure import parameters_in
from hogwild.worker.replica.tensor import names

_handles: dict[Hook, Any] = {}  # kept here, since a handle that has been collected can remove nothing


class UnwrappedOptimizers:
    def __init__(self, replica: Replica, is_wrapped: Callable[[Optimizer], bool]) -> None:
        self._replica, self._is_wrapped = replica, is_wrapped
        self._has_stepped = False  # one of them, since the last step of a wrapped one
        self._hook = Hook(self._after_any_step)
        _handles[self._hook] = register_optimizer_step_post_hook(self._hook)

    def _after_any_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_wrapped(optimizer) or not self._replica.client.usable:
            self._has_stepped = False
            return
        found = map(self._replica.structure.find, parameters_in(optimizer.param_groups))
        stepped = [local for local in found if local and local.group != READ and local.tensor.grad is not None]
        if stepped and self._has_stepped:
            raise HogwildError(
                f"a {type(optimizer).__name__} that LocalSteps was not given is training {names(stepped)}. Its steps"
                " start no exchange, so workers would train apart. Make a new LocalSteps with it, or close this one"
            )
        self._has_stepped |= bool(stepped)

    def remove_hooks(self) -> None:
        """Removes its own, and those of any that were closed inside a step, when none could be removed."""
        for hook in list(_handles):
            if hook is self._hook or not hook.alive:
                _handles.pop(hook).remove()
