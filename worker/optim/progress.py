"""What a worker reports about its training, and what it hears back."""

import dataclasses
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from hogwild.protocol import limits
from hogwild.protocol.messages import Metric
from hogwild.worker.warn import warn


@dataclasses.dataclass(frozen=True)
class Progress:
    """What all of a model's workers have reported, together."""

    counters: dict[str, int]
    metrics: dict[str, Metric]
    notes: dict[str, str]
    stopped: bool


def checked_report(
    counts: Mapping[str, int], metrics: Mapping[str, Iterable[float | Tensor]], notes: Mapping[str, str]
) -> dict[str, Any]:
    """The fields of a `Report`."""
    for argument, given in {"counts": counts, "metrics": metrics, "notes": notes}.items():
        if not isinstance(given, Mapping):
            raise ValueError(f"{argument} must be a dict by name, got a {type(given).__name__}")
    for name in (*counts, *metrics, *notes):
        if not (isinstance(name, str) and 0 < len(name) <= limits.NAME_LENGTH):
            raise ValueError(f"a reported name must be a string of 1 to {limits.NAME_LENGTH} characters")
    for name, text in notes.items():
        if not (isinstance(text, str) and len(text) <= limits.NOTE_LENGTH):
            raise ValueError(f"note {name!r} must be a string of at most {limits.NOTE_LENGTH} characters")
    return {
        "counts": {name: _count(name, amount) for name, amount in counts.items()},
        "metrics": {name: numbers for name, values in metrics.items() if (numbers := _finite(name, values))},
        "notes": dict(notes),
    }


def _count(name: str, amount: int) -> int:
    try:
        if 0 <= (whole := operator.index(amount)) < limits.COUNT:
            return whole
    except TypeError:
        pass
    raise ValueError(f"count {name!r} must be a whole number from 0 to {limits.COUNT - 1}, got {amount!r}")


def _finite(name: str, values: Iterable[float | Tensor]) -> list[float]:
    if isinstance(values, str | bytes) or not np.iterable(values):
        raise ValueError(f"metric {name!r} must be a list of numbers, got {values!r}")
    numbers = []
    for value in values:
        try:
            number = float(value.detach() if isinstance(value, Tensor) else value)
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"a value of metric {name!r} must be one number, got {value!r}") from None
        if math.isfinite(number):
            numbers.append(number)
        else:
            warn(f"metric {name!r} is {number}, so it is not recorded")
    return numbers
