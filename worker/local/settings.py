"""The arguments of `LocalSteps`, checked."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch.optim import Optimizer

from hogwild.worker.optim.base import SharedOptimizer
from hogwild.worker.optim.keywords import Keywords, ServerOptions

_NOT_HERE = {
    "groups": "the torch optimizers' own groups are used",
    "accumulate": "accumulate gradients in the loop, as with torch",
    "clamp": "use torch.nn.utils.clip_grad_value_ in the loop",
    "clip_norm": "use torch.nn.utils.clip_grad_norm_ in the loop",
    "staleness": "it weights each worker's change by itself",
}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


@dataclasses.dataclass(frozen=True)
class Settings:
    every: int = 25
    overlap: bool = False
    outer_lr: float = 1.0
    outer_momentum: float = 0.0

    def __post_init__(self) -> None:
        if isinstance(self.every, bool) or not isinstance(self.every, int) or not 1 <= self.every < 1 << 60:
            raise ValueError(f"every, or local_steps, must be a whole number of at least 1, got {self.every!r}")
        if not isinstance(self.overlap, bool):
            raise ValueError(f"overlap must be True or False, got {self.overlap!r}")
        if not (_is_number(self.outer_lr) and 0 < self.outer_lr < math.inf):
            raise ValueError(f"outer_lr must be a finite number above 0, got {self.outer_lr!r}")
        if not (_is_number(self.outer_momentum) and 0 <= self.outer_momentum < 1):
            raise ValueError(f"outer_momentum must be a number in [0, 1), got {self.outer_momentum!r}")


def checked_options(options: Mapping[str, Any]) -> Keywords:
    for name in options.keys() & _NOT_HERE.keys():
        raise ValueError(f"{name}= is not an option of LocalSteps: {_NOT_HERE[name]}")
    for name in options.keys() - {"compress", *ServerOptions.__annotations__}:
        raise TypeError(f"LocalSteps got an unexpected keyword argument {name!r}")
    if options.get("compress") == "bfloat16":
        raise ValueError("compress='bfloat16' would round away the weights that local steps go on from; use 'int8'")
    return Keywords.from_keywords({**options, "staleness": "plain"})  # so that the server leaves the weighting to it


def optimizers_in(given: Optimizer | Iterable[Optimizer]) -> tuple[list[Optimizer], list[Any]]:
    """Those that take the steps, and any wrappers that they came in."""
    found, wrappers = [], []
    for optimizer in given if isinstance(given, Iterable) and not isinstance(given, Mapping) else [given]:
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            wrappers.append(optimizer)
            optimizer = inner
        if isinstance(optimizer, SharedOptimizer):
            raise ValueError("LocalSteps wraps torch's optimizers, and a hogwild one pushes every step already")
        if not isinstance(optimizer, Optimizer):
            raise ValueError(f"LocalSteps takes a torch optimizer or a list of them, got a {type(optimizer).__name__}")
        found.append(optimizer)
    if not found or len(set(map(id, found))) < len(found):
        raise ValueError("LocalSteps takes at least one optimizer, and each only once")
    return found, wrappers
