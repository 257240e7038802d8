"""The hyperparameters that optimizers were made with, as text, for comparing jobs and for a run's record."""

import hashlib
import json
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hogwild.protocol import limits

_WITHOUT_EFFECT = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


def as_made(optimizers: Sequence[Optimizer], options: Mapping[str, object]) -> dict[str, str]:
    """Each is JSON: one value, or a list with each group's if they differ. `options` are hogwild's own."""
    groups = [_before_schedule(group, each.defaults) for each in optimizers for group in each.param_groups]
    found = {"optimizer": _text([getattr(each, "_rule", type(each).__name__) for each in optimizers])}
    found |= {name: _text([value]) for name, value in options.items()}
    for name in sorted({name for group in groups for name in group} - found.keys())[: limits.REPORT_NAMES - len(found)]:
        found[name] = _text([group.get(name) for group in groups])
    return found


def _before_schedule(group: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A framework makes its scheduler, and may load a checkpoint, before hogwild sees the optimizer."""
    names = (name for name in defaults if isinstance(name, str) and 0 < len(name) <= limits.NAME_LENGTH)
    values: dict[str, Any] = {name: group.get(name) for name in names if name not in _WITHOUT_EFFECT}
    if "initial_lr" in group:
        values["lr"] = group["initial_lr"]
    if "max_momentum" in group:  # a cyclic schedule moves the momentum too
        if values.get("betas"):
            values["betas"] = group["max_momentum"], *values["betas"][1:]
        else:
            values["momentum"] = group["max_momentum"]
    return values | {name: group[name] for name in ("max_lr",) if name in group}


def _text(values: list[object]) -> str:
    plain = list(map(_plain, values))
    text = json.dumps(plain[0] if all(each == plain[0] for each in plain) else plain)
    if len(text) > limits.HYPERPARAMETER_LENGTH:
        return json.dumps(f"{len(plain)} value(s), with hash {hashlib.sha256(text.encode()).hexdigest()[:16]}")
    return text


def _plain(value: object) -> object:
    """The same for 1 and 1.0, and in every process, which the `repr` of a function is not."""
    if isinstance(value, Tensor):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Mapping):
        return {str(name): _plain(value[name]) for name in sorted(value, key=str)}
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        number = float(value)
        return str(number) if not math.isfinite(number) else int(number) if number.is_integer() else number
    return getattr(value, "__qualname__", type(value).__qualname__)
