"""`kernels.push`, which is compiled for one rule at a time."""

from collections.abc import Sequence

import msgspec
import numpy as np

from hogwild.engine.calls.cache import Unit
from hogwild.protocol.model import ModelSpec
from hogwild.protocol.rules import RULES, Options, Rule

APPLIED, DROPPED, REFUSED, GONE, WRONG_UNIT = range(5)
KERNELS = sorted({rule.kernel for rule in RULES.values()})  # compiled code knows each by its index here
# A group's row of scalars has the fields of `Options`, and then a bit for each state array that they need.
STATE_BITS = len(Options.__struct_fields__)


def unit_for(spec: ModelSpec, paced: bool) -> Unit:
    doubles = any(tensor.trainable and tensor.stored.itemsize == 8 for tensor in spec.tensors)
    return Unit("push", spec.rule_record.kernel, paced or doubles, doubles)


def scalars(rule: Rule, groups: Sequence[Options]) -> np.ndarray:
    """A row for each group, as the kernels read it."""
    rows = []
    for options in groups:
        needed = rule.states_needed(options)
        bits = sum(1 << position for position, state in enumerate(rule.states) if state.name in needed)
        rows.append((*msgspec.structs.astuple(options), bits))
    return np.array(rows, np.float64).reshape(len(groups), STATE_BITS + 1)
