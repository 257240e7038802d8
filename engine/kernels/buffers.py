"""Finds which of a worker's buffers have changed, by comparing each with a snapshot of its bytes."""

from typing import Any

from hogwild.engine.calls.buffers import ADDRESS, CHANGED, ITEMSIZE, LIVE, REFUSES, SIZE, SNAPSHOT, TYPE
from hogwild.engine.kernels.conversion import size_as
from hogwild.engine.kernels.validation import spoils
from hogwild.engine.llvm.compiler import kernel
from hogwild.engine.llvm.intrinsics import copy, same_bytes


@kernel("b1(i8[:, ::1])")
def mark_changed(buffers: Any) -> bool:
    """Sets each one's CHANGED, and returns whether all were already right."""
    as_before = True
    for row in buffers:
        changed = not same_bytes(row[ADDRESS], row[SNAPSHOT], size_as(row[SIZE], row[TYPE]))
        as_before &= changed == row[CHANGED]
        row[CHANGED] = changed
    return as_before


@kernel("i8(i8[:, ::1])")
def first_spoilt(buffers: Any) -> int:
    """The first that a server would refuse, or -1."""
    for number in range(len(buffers)):
        row = buffers[number]
        new, old, kind, refuses = row[ADDRESS], row[SNAPSHOT], row[TYPE], row[REFUSES]
        if row[CHANGED] and refuses and spoils(new, kind, old, kind, row[SIZE], row[ITEMSIZE], refuses):
            return number
    return -1


@kernel("void(i8[:, ::1])")
def take_snapshots(buffers: Any) -> None:
    """Of those that a push has just written or read."""
    for row in buffers:
        if row[CHANGED] or row[LIVE]:
            copy(row[SNAPSHOT], row[ADDRESS], size_as(row[SIZE], row[TYPE]))
