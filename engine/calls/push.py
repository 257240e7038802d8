"""The arguments and results of `kernels.push`, which is compiled for one rule at a time."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from hogwild.engine.calls.arguments import Array, Entries
from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.splits import ALONE, Split
from hogwild.protocol.entries import NO_TARGET
from hogwild.protocol.model import ModelSpec
from hogwild.protocol.rules import RULES, Options, Rule

# The outcomes of a push.
APPLIED, DROPPED = 0, 1
REFUSED = 2  # it has an invalid value or row id
LOCKED_OUT = 3  # the server has closed or is holding the arena, or has given the slot to another worker
WRONG_UNIT = 4  # it needs float64 or pacing, and this unit was compiled without

KERNELS = sorted({rule.kernel for rule in RULES.values()})  # compiled code knows each by its index here
# A group's row of scalars has the fields of `Options`, and then a bit for each state array that they need.
STATE_BITS = len(Options.__struct_fields__)
Groups = Annotated[np.ndarray, Array("float64", (None, STATE_BITS + 1))]


class SlotArgs(NamedTuple):
    """Whose push it is, and where that worker's shared words lie in this process."""

    number: int  # of the slot
    worker: int  # the id that the slot must still have
    rule: int  # an index into `KERNELS`
    control_at: int
    journal_at: int  # zero for no journal
    claims_at: int  # a word for each tensor, which gets the step count of this push
    claim_lock_at: int  # a word that is private to this process
    pacing_at: int  # zero if the model has never been paced


class PushArgs(NamedTuple):
    """What a push applies, and where its reply goes. A training loop uses the same one for step after step."""

    entries: Entries
    groups: Groups  # from `scalars`
    source: int  # the address that the entries' IDS and SOURCE are relative to
    target: int  # likewise for TARGET, or NO_TARGET for no reply
    look_ahead: int = NO_TARGET  # likewise for LOOK_AHEAD. Only the elements that this call updates get offsets
    is_checked: bool = False  # the caller has validated the gradients
    by_worker: bool = False  # the worker applies it itself, or began to
    streams_reply: bool = False  # the reply's stores bypass the cache
    split: Split = ALONE


def unit_for(spec: ModelSpec, paced: bool) -> Unit:
    doubles = any(tensor.trainable and tensor.stored.itemsize == 8 for tensor in spec.tensors)
    return Unit("push", spec.rule_record.kernel, paced or doubles, doubles)


def scalars(rule: Rule, groups: Sequence[Options]) -> np.ndarray:
    """Returns the groups' hyperparameters as the kernels read them, with a row for each group."""
    rows = []
    for options in groups:
        needed = rule.states_needed(options)
        bits = sum(1 << position for position, state in enumerate(rule.states) if state.name in needed)
        rows.append((*msgspec.structs.astuple(options), bits))
    return np.array(rows, np.float64).reshape(len(groups), STATE_BITS + 1)
