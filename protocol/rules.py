"""The update rules as both sides name them: hyperparameters, state arrays, staleness policies."""

import math
import operator
import re
from typing import Literal, NamedTuple

import msgspec

Rule = Literal["SGD", "RMSprop", "Adagrad", "Adam", "AdamW", "SparseAdam"]

WEIGHTS = "weights"
_ADAM_STATES = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
# Every state array that a rule may keep, under torch's names, in the order that its kernel takes them.
STATES: dict[str, tuple[str, ...]] = {
    "SGD": ("momentum_buffer",),
    "RMSprop": ("square_avg", "grad_avg", "momentum_buffer"),
    "Adagrad": ("sum",),
    "Adam": _ADAM_STATES,
    "AdamW": _ADAM_STATES,
    "SparseAdam": _ADAM_STATES,
}
_SIZES = ("lr", "weight_decay", "eps", "momentum", "lr_decay")
_sizes_of = operator.attrgetter(*_SIZES)


class Options(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One parameter group's hyperparameters. They travel with every push."""

    lr: float
    weight_decay: float = 0.0
    eps: float = 0.0
    momentum: float = 0.0
    dampening: float = 0.0
    alpha: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0
    lr_decay: float = 0.0
    maximize: bool = False
    decoupled_weight_decay: bool = False
    eps_inside_sqrt: bool = False
    nesterov: bool = False
    centered: bool = False
    amsgrad: bool = False

    def __post_init__(self) -> None:
        for value in _sizes_of(self):
            if not 0 <= value < math.inf:
                name = next(name for name in _SIZES if getattr(self, name) is value)
                raise ValueError(f"{name} must be finite and not negative, got {value}")
        if not (0 <= self.beta1 < 1 and 0 <= self.beta2 < 1):
            raise ValueError(f"beta1 and beta2 must be in [0, 1), got {self.beta1} and {self.beta2}")
        if not 0 <= self.alpha <= 1:
            raise ValueError(f"alpha must be in [0, 1], got {self.alpha}")
        if not math.isfinite(self.dampening):
            raise ValueError(f"dampening must be finite, got {self.dampening}")


def states_needed(rule: str, options: Options) -> tuple[str, ...]:
    optional = {
        "momentum_buffer": options.momentum != 0,
        "grad_avg": options.centered,
        "max_exp_avg_sq": options.amsgrad,
    }
    return tuple(name for name in STATES[rule] if optional.get(name, True))


PLAIN, DROP, SCALE, BOUND = range(4)


class Policy(NamedTuple):
    """What a model does about stale pushes."""

    kind: int = PLAIN
    limit: int = 0

    @classmethod
    def parse(cls, text: str) -> "Policy":
        if text in ("plain", "scale"):
            return cls(PLAIN if text == "plain" else SCALE)
        if isinstance(text, str) and (found := re.fullmatch(r"(drop|bound):([0-9]{1,9})", text)):
            return cls(DROP if found[1] == "drop" else BOUND, int(found[2]))
        raise ValueError(f"staleness must be 'plain', 'scale', 'drop:N' or 'bound:N', got {text!r}")

    def __str__(self) -> str:
        return ("plain", f"drop:{self.limit}", "scale", f"bound:{self.limit}")[self.kind]
