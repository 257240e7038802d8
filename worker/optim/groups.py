"""Between torch's parameter groups and the options that travel with a push."""

import inspect
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from hogwild.protocol.rules import Options, Rule

_CANNOT_HONOUR = ("capturable", "differentiable")
_NOT_PER_GROUP = ("accumulate", "clamp", "clip_norm")
_CONSTANTS = {float, int, bool, type(None)}
_TYPES: dict[str, type] = dict(Options.__annotations__)


def torch_defaults(rule: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Has torch's own optimizer validate those that are its hyperparameters, and fill in the rest."""
    kind = getattr(torch.optim, rule)
    names = inspect.signature(kind).parameters.keys() & given.keys() - {"params", "foreach", "fused"}
    # Adding a group would load torch's compiler, which takes seconds.
    probe = type("Probe", (kind,), {"add_param_group": lambda self, group: None})
    defaults: dict[str, Any] = probe([{}], **{name: given[name] for name in names}).defaults
    check_group(defaults)
    return defaults


def check_group(group: Mapping[str, Any]) -> None:
    for name in _CANNOT_HONOUR:
        if group.get(name):
            raise ValueError(f"{name}=True is not supported: the update happens in shared memory, outside torch")
    for name in _NOT_PER_GROUP:
        if name in group:
            raise ValueError(f"{name} applies to a whole optimizer, and cannot be set for one group")


class OptionReader:
    def __init__(self, rule: Rule) -> None:
        self._names = tuple(name for name in rule.hyperparameters if name not in ("beta1", "beta2"))
        self._has_betas = "beta1" in rule.hyperparameters  # torch keeps the two in one entry
        self._values_of = operator.itemgetter("lr", *self._names, *(["betas"] if self._has_betas else []))
        self._last_values: object = None
        self._last: tuple[Options, ...] = ()

    def read_all(self, groups: list[dict[str, Any]], lr: float | None = None) -> tuple[Options, ...]:
        """Returns the same tuple object while nothing changes, so that later code can compare by identity."""
        try:
            values: list[object] = [lr]
            for group in groups:
                values.append(self._values_of(group))
            if values == self._last_values:
                return self._last
        except (KeyError, ValueError, RuntimeError):  # a value is missing, or is an array
            return tuple(self.read(group, lr) for group in groups)
        self._last = tuple([self.read(group, lr) for group in groups])
        self._last_values = values if _is_constant(values) else None
        return self._last

    def read(self, group: Mapping[str, Any], lr: float | None = None) -> Options:
        beta1, beta2 = group["betas"] if self._has_betas else (0.0, 0.0)
        lr = float(group["lr"] if lr is None else lr)
        rest = {name: _TYPES[name](group.get(name) or 0) for name in self._names}
        return Options(lr=lr, beta1=float(beta1), beta2=float(beta2), **rest)


def _is_constant(values: Iterable[Any]) -> bool:
    """A tensor or a list could change in place, unseen."""
    return all(type(each) in _CONSTANTS or (type(each) is tuple and _is_constant(each)) for each in values)
