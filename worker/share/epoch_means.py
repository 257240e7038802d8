"""Makes `total / len(loader)` a mean, in a worker that has had only some of the epoch's batches.

Each sum that the script divides by the size of the data is scaled up to the epoch as the loop ends. The quotient is
then the mean over this worker's batches, as it is under DDP. Scaling the sum serves for any way of writing the size.
"""

import ast
import copy
import inspect
import numbers
from types import FrameType
from typing import Any

import numpy as np
from torch import Tensor

from hogwild.worker.script_source import assign, innermost, nodes_around, number_of, script_frames, value_of
from hogwild.worker.share.loop import Loop
from hogwild.worker.share.loop_sums import Sum, sums_of
from hogwild.worker.warn import failing_the_job


class EpochMeans:
    def __init__(self, loop: Loop) -> None:
        self._loop, self._positions = loop, list[int]()
        sums = _sums(len(loop.source.data))
        self._before = {each.name: _copy(value_of(each.name, frame)) for frame, each in sums}

    def note_batch(self) -> None:
        if self._before:
            self._positions.append(self._loop.position)

    def scale_sums(self, has_stepped: bool) -> None:
        batches = len(self._loop.source.data)
        for frame, each in _sums(batches) if len(self._positions) not in (0, batches) else ():
            if not (size := self._size_of_data(each, frame, batches)):
                continue
            value = value_of(each.name, frame)
            if isinstance(value, Tensor) and value.requires_grad and not has_stepped:  # the job sums its gradients
                continue
            factor = self._samples(range(batches)) / self._samples(self._positions) if size % batches else None
            scaled = _scaled(self._before.get(each.name), value, factor or batches / len(self._positions))
            if each.is_a_list or each.has_own_count or scaled is None:
                raise failing_the_job(
                    f"the script divides `{each.name}` by the size of the data, {size:g}, but it has only this"
                    " worker's batches. Count the batches or samples in the loop, and divide by that"
                )
            assign(each.name, scaled, frame)

    def _size_of_data(self, found: Sum, frame: FrameType, batches: int) -> float | None:
        """A literal may be a unit, as in `seconds / 60`."""
        for divisor in found.divisors:
            if (size := number_of(divisor, frame) or 0) >= batches and (
                not isinstance(divisor, ast.Constant) or size in (batches, self._samples(range(batches)))
            ):
                return size
        return None

    def _samples(self, positions: list[int] | range) -> int:
        return sum(map(self._loop.samples_at, positions))


def _sums(batches: int) -> list[tuple[FrameType, Sum]]:
    """Of the loops that end with this epoch. The script may pass its batches on through generators of its own."""
    found = []
    for frame in script_frames():
        nodes = nodes_around(frame)
        if (sums := sums_of(nodes)) and _is_one_pass(vars(innermost(nodes, ast.For))["iter"], frame, batches):
            found += [(frame, each) for each in sums]
        loops = [each for each in nodes if isinstance(each, ast.For | ast.While)]
        if not frame.f_code.co_flags & inspect.CO_GENERATOR or loops not in ([], [innermost(nodes, ast.stmt)]):
            break
    return found


def _is_one_pass(iterable: ast.expr, frame: FrameType, batches: int) -> bool:
    if not isinstance(iterable, ast.Call):
        is_pure = not any(isinstance(each, ast.Call) for each in ast.walk(iterable))
        return is_pure and value_of(f"len({ast.unparse(iterable)})", frame) == batches
    call = ast.unparse(iterable.func).rpartition(".")[2]
    is_passed_on = call not in ("chain", "repeat") and any(_is_one_pass(each, frame, batches) for each in iterable.args)
    return call == "share" or is_passed_on


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy(each) for key, each in value.items()}
    return value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)


def _scaled(before: Any, now: Any, factor: float) -> Any:
    """Only what this loop has added, and in the same type. None if it is no number."""
    if isinstance(now, dict):
        scaled = {key: _scaled((before or {}).get(key), each, factor) for key, each in now.items()}
        now.update({key: each for key, each in scaled.items() if each is not None})
        return now
    if not isinstance(now, numbers.Real | Tensor | np.ndarray):
        return None
    added: Any = now if before is None else now - before
    total = now + added * (factor - 1)
    if isinstance(now, Tensor):
        return (total if now.is_floating_point() else total.round()).to(now.dtype)
    if isinstance(now, np.ndarray | np.generic):
        return (total if now.dtype.kind == "f" else np.round(total)).astype(now.dtype)
    return round(total) if isinstance(now, int) else total
