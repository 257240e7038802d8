"""Makes `total / len(loader)` a mean, in a worker that has had only some of the epoch's batches.

If the script divides a sum by the size of the data, the epoch's sums are all scaled up as the loop ends, so that their
ratios hold. The quotient is then the mean over this worker's batches, as it is under DDP.
"""

import ast
import inspect
import numbers
from types import FrameType
from typing import Any

import numpy as np
from torch import Tensor

from hogwild.worker.script_source import assign, innermost, nodes_around, number_of, script_frames, value_of
from hogwild.worker.share.loop import Loop
from hogwild.worker.share.loop_sums import Sum, divisors_in_caller, loop_at
from hogwild.worker.warn import failing_the_job


class EpochMeans:
    def __init__(self, loop: Loop) -> None:
        self._loop, self._positions = loop, list[int]()
        sums = _sums(len(loop.source.data))
        self._before = {each.name: _copy(_value(each, frame)) for frame, each in sums}
        self._divisors = {each.name: _divisors(each, frame) for frame, each in sums}

    def note_batch(self) -> None:
        if self._before:
            self._positions.append(self._loop.position)

    def scale_sums(self, has_stepped: bool) -> None:
        if len(self._positions) in (0, batches := len(self._loop.source.data)):
            return
        sums = [(frame, each) for frame, each in _sums(batches) if each.name in self._before]
        sizes = {each.name: size for frame, each in sums if (size := self._size_of_data(each, frame, batches))}
        if not sizes:
            return
        counts = {each.name: value for frame, each in sums if isinstance(value := _value(each, frame), int)}
        units = {name: batches for name, count in counts.items() if count == len(self._positions)} | sizes
        for frame, each in sums:
            value, size, divisors = _value(each, frame), sizes.get(each.name), _divisors(each, frame)
            if isinstance(value, Tensor) and value.requires_grad and not has_stepped:  # the job sums its gradients
                continue
            is_known = size or (each.is_of_one_epoch and all(number is not None for number, _ in divisors))
            if each.can_be_scaled and is_known and divisors == self._divisors[each.name]:
                ratios = [{other.name, *other.counts} for _, other in sums]
                related = set().union(*(names for names in ratios if each.name in names)) & units.keys()
                factor = self._factor(max([units[name] for name in related] or sizes.values()), batches)
                if (scaled := _scaled(self._before[each.name], value, factor)) is not None:
                    assign(each.name, scaled, frame)
                    continue
            if size:
                raise failing_the_job(
                    f"the script divides `{each.name}` by the size of the data, {size:g}, but it has only this"
                    " worker's batches. Divide it by its own length, or by a count from the same loop"
                )

    def _size_of_data(self, found: Sum, frame: FrameType, batches: int) -> float | None:
        """One that the loop has changed is a count of this worker's. A literal may be a unit, as in `seconds / 60`."""
        for size, is_literal in set(_divisors(found, frame)).intersection(self._divisors[found.name]):
            if size and size >= batches and (not is_literal or size in (batches, self._samples(range(batches)))):
                return size
        return None

    def _factor(self, size: float, batches: int) -> float:
        """By samples or by batches, which differ if the last batch is short."""
        if size % batches:
            return self._samples(range(batches)) / self._samples(self._positions)
        return batches / len(self._positions)

    def _samples(self, positions: list[int] | range) -> int:
        return sum(map(self._loop.samples_at, positions))


def _sums(batches: int) -> list[tuple[FrameType, Sum]]:
    """Of the loops that end with this epoch. The script may pass its batches on through generators of its own."""
    found = []
    for frame in (each for each in script_frames() if each.f_code.co_name not in ("<listcomp>", "<genexpr>")):
        nodes = nodes_around(frame)
        if (loop := loop_at(nodes)) and loop.sums and _is_one_pass(loop.iterable, frame, batches):
            found += [(frame, each) for each in loop.sums]
        loops = [each for each in nodes if isinstance(each, ast.For | ast.While)]
        if not frame.f_code.co_flags & inspect.CO_GENERATOR or loops not in ([], [innermost(nodes, ast.stmt)]):
            break
    return found


def _value(found: Sum, frame: FrameType) -> Any:
    return value_of(found.name, frame) if found.can_be_scaled else None


def _divisors(found: Sum, frame: FrameType) -> list[tuple[float | None, bool]]:
    """Each value, if it is known yet, and whether it is a literal."""
    nodes = [(each, frame) for each in found.divisors]
    if caller := frame.f_back:
        nodes += [(each, caller) for each in divisors_in_caller(nodes_around(caller), found.places)]
    return [(number_of(node, where), isinstance(node, ast.Constant)) for node, where in nodes]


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
    if isinstance(value, list):
        return list(map(_copy, value))
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def _scaled(before: Any, now: Any, factor: float) -> Any:
    """Only what this loop has added, and in the same type. None if it is no number."""
    if isinstance(now, dict):
        scaled = {key: _scaled((before or {}).get(key), each, factor) for key, each in now.items()}
        now.update({key: each for key, each in scaled.items() if each is not None})
        return now
    if isinstance(now, list):  # as in `by_epoch[epoch] += loss`
        for at, each in enumerate(now):
            if (each := _scaled(before[at] if at < len(before or ()) else None, each, factor)) is not None:
                now[at] = each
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
