"""The shared loops that this process has made over each model. They outlast an optimizer, for the script's next one."""

import os
import weakref
from typing import NamedTuple

from torch import Tensor


class LoopCount(NamedTuple):
    made: int
    lineage: int
    parameter: "weakref.ref[Tensor]"  # one that they trained
    has_skipped: bool  # the script began at a later one, from its own file


by_model: dict[tuple[str, str], LoopCount | None] = {}  # each that it has joined, by server and name
os.register_at_fork(after_in_child=by_model.clear)


def loops_made() -> int:
    """Over all of the models, with any that the script has skipped."""
    return sum(each.made for each in by_model.values() if each)


def has_skipped_loops() -> bool:
    return any(each.has_skipped for each in by_model.values() if each)
