"""Optimizers such as Lookahead and MADGRAD rebuild the weights from a copy in their state, and so do master weights.

Other workers' progress is added to those copies too, or the next step would undo it.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from hogwild.worker.replica.tensor import LocalTensor

_NEAR = 0.5  # of the weights' norm. A new copy equals them, and one loaded from a file lags; no moment comes near


class WeightCopies:
    def __init__(self, optimizers: Sequence[Any]) -> None:
        """They include any wrappers. None of torch's own keeps such a copy."""
        self._optimizers = [each for each in optimizers if not type(each).__module__.startswith("torch.optim.")]
        self._is_copy: dict[tuple[int, str], bool] = {}  # by optimizer and key of its state

    def _entries(self, tensors: Sequence[LocalTensor]) -> Iterator[tuple[tuple[int, str], LocalTensor, Tensor]]:
        seen = {local.pointer for local in tensors}  # and a wrapper may show the state of the optimizer inside it
        for (number, optimizer), local in itertools.product(enumerate(self._optimizers), tensors):
            for key, value in getattr(optimizer, "state", {}).get(local.tensor, {}).items():
                if _is_dense(value) and value.shape == local.spec.shape and value.data_ptr() not in seen:
                    seen.add(value.data_ptr())
                    yield (number, key), local, value

    def note_step(self, tensors: Sequence[LocalTensor]) -> None:
        """Looks at any new kind of state, while the base copies are still from before the step."""
        if not self._optimizers:
            return
        entries = list(self._entries(tensors))
        for kind in {kind for kind, _, _ in entries} - self._is_copy.keys():
            ours = [(value, local) for each, local, value in entries if each == kind]
            before, after = [(value, each.base) for value, each in ours], [(value, each.data) for value, each in ours]
            self._is_copy[kind] = _are_near(before) or _are_near(after)

    @contextlib.contextmanager
    def following(self, tensors: Sequence[LocalTensor]) -> Iterator[None]:
        """Adds to the copies whatever is added inside it to these tensors' base copies."""
        self.note_step(tensors)
        before = [
            (each, value, each.base.clone()) for kind, each, value in self._entries(tensors) if self._is_copy[kind]
        ]
        yield
        for local, value, old in before:
            value.data += local.base.to(value) - old.to(value)


def _is_dense(value: object) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.is_floating_point() and not value.is_sparse  # type: ignore[attr-defined]


def _are_near(pairs: Sequence[tuple[Tensor, Tensor]]) -> bool:
    distance = sum(float((value.data.to(weights) - weights).float().square().sum()) for value, weights in pairs)
    return distance <= _NEAR**2 * sum(float(weights.float().square().sum()) for _, weights in pairs)
