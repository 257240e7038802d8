"""`hogwild.Reader`."""

import time
import weakref
from typing import Any, Self

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from hogwild.protocol.errors import AbsentError, HogwildError
from hogwild.protocol.messages import check_tag
from hogwild.worker.discovery import environment
from hogwild.worker.optim import lifetime
from hogwild.worker.serving.follower import Follower
from hogwild.worker.serving.loan import Loan
from hogwild.worker.serving.matching import UNNAMED
from hogwild.worker.serving.refresher import SAME_PIN, Refresher


def _checked_pin(checkpoint: str | int | None) -> str | None:
    if checkpoint is not None and not str(checkpoint).isdecimal():
        check_tag(checkpoint)
    return None if checkpoint is None else str(checkpoint)


class Reader:
    """Keeps `model` up to date with a shared model, for serving. See docs/serving.md.

    It holds all of the weights, so a call makes no request. Any number of threads may call it.
    """

    def __init__(
        self, model: nn.Module, address: str | None = None, name: str = UNNAMED, *, every: float = 1.0,
        checkpoint: str | int | None = None, timeout: float = 60.0, strict: bool = True,
    ) -> None:  # fmt: skip
        if not isinstance(model, nn.Module):
            raise ValueError(f"Reader takes an nn.Module, not a {type(model).__name__}")
        if not (every > 0 and timeout > 0):
            raise ValueError(f"every and timeout must be numbers of seconds above 0, got {every} and {timeout}")
        _check_unused(model)
        pin, deadline, self._model = _checked_pin(checkpoint), time.monotonic() + timeout, model
        self._follower = Follower(model, environment.endpoints(address, timeout, start=False), name, strict)
        self._refresher = Refresher(self._follower, every, timeout)
        self._close, self._trainable = weakref.finalize(self, self._refresher.close), list[nn.Parameter]()
        try:
            self._load_first(pin, deadline)
        except BaseException:
            self.close()
            raise
        self._trainable = [each for each in model.parameters() if each.requires_grad]
        model.eval().requires_grad_(False)
        _readers.add(self)

    def _load_first(self, pin: str | None, deadline: float) -> None:
        """A service may start before the first worker does."""
        while True:
            try:
                return self._refresher.ask(pin)
            except AbsentError:
                if pin is not None or time.monotonic() > deadline:
                    raise
            time.sleep(0.1)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        with self.model() as model, torch.inference_mode():
            result, held = model(*args, **keywords), self._follower.held
            if any(map(held.is_in_the_weights, tree_leaves(result))):  # which the next refresh would change
                return tree_map_only(held.is_in_the_weights, torch.clone, result)
            return result

    def model(self) -> Loan:
        """For `with` or `async with`: lends the module, frozen and in eval mode. It is not refreshed meanwhile."""
        self._refresher.check_open()
        return Loan(self._model, self._follower.gate)

    @property
    def version(self) -> int:
        """The weights have every push up to this one. Inside `with reader.model()` it does not change."""
        return self._follower.held.version

    @property
    def age(self) -> float:
        """The seconds since the weights were last known to be the newest, or still those of the pin."""
        return time.monotonic() - self._follower.held.as_of

    def refresh(self) -> int:
        """Refreshes now, and returns the version."""
        self._refresher.ask(SAME_PIN)
        return self.version

    def pin(self, checkpoint: str | int | None) -> None:
        """Moves to a checkpoint, by tag or number, or with None to the running model. A failure moves nothing."""
        self._refresher.ask(_checked_pin(checkpoint))

    def close(self) -> None:
        """The module keeps the weights that it has."""
        _readers.discard(self)
        self._close()
        while self._trainable:
            self._trainable.pop().requires_grad_(True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Reader cannot be copied or pickled. Make one in each process, or before a fork")


_readers: "weakref.WeakSet[Reader]" = weakref.WeakSet()


def _check_unused(model: nn.Module) -> None:
    parameters = {id(each): each for each in model.parameters()}
    trained = (each._replica.structure for each in lifetime.open_optimizers())  # noqa: SLF001 (ours, but hidden)
    is_read = any(id(each) in parameters for reader in _readers for each in reader._model.parameters())  # noqa: SLF001
    if is_read or any(structure.find(each) for structure in trained for each in parameters.values()):
        whose = "another reader refreshes" if is_read else "an optimizer trains"
        raise HogwildError(f"{whose} this module, and each would overwrite the other. Give Reader a module of its own")
