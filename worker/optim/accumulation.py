"""`accumulate=n`: the gradients of n steps are summed, and their mean is pushed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hogwild.engine.calls.faults import BAD_GRADIENT, refusal
from hogwild.engine.lookups import summed
from hogwild.protocol.lookups import GRADIENT, Lookup, joined
from hogwild.worker.replica.plan import Gradients
from hogwild.worker.replica.tensor import LocalTensor
from hogwild.worker.tables.rows import as_sparse, from_sparse, ids_and_values, sparse


class Window:
    """The sums so far. They stay on the gradients' own device until they are pushed."""

    def __init__(self, size: int) -> None:
        self.size, self.calls = size, 0
        self.sums: dict[LocalTensor, Any] = {}  # tensors, or for tables on the servers, lookups

    def add(self, trained: Sequence[LocalTensor], gradients: Gradients) -> None:
        """Adds all of the gradients, or refuses them all."""
        pairs = zip(trained, gradients, strict=True)
        for local, gradient in [(local, _checked(local, each)) for local, each in pairs if each is not None]:
            total = self.sums.get(local)
            if local.remote:
                self.sums[local] = gradient if total is None else summed(joined([total, gradient]))
            elif total is None:
                self.sums[local] = gradient.clone()
            elif total.is_sparse:
                self.sums[local] = gradient + total.to(gradient.device)
            else:
                total.add_(gradient.to(total.device))
        self.calls += 1

    def close(self, trained: Sequence[LocalTensor], as_if_full: bool = False) -> Gradients:
        """Returns the means, and starts again. With `as_if_full`, each gradient has its usual weight, however few."""
        sums, calls, self.sums, self.calls = self.sums, max(self.calls, self.size * as_if_full), {}, 0
        return [_divided(sums[local], calls) if local in sums else None for local in trained]

    def saved(self, numbers: Mapping[int, LocalTensor]) -> dict[str, Any]:
        sums = {n: _saved(local, self.sums[local]) for n, local in numbers.items() if local in self.sums}
        return {"calls": self.calls, "sums": sums}

    def load(self, saved: Mapping[str, Any], numbers: Mapping[int, LocalTensor]) -> None:
        self.calls = saved["calls"]
        self.sums = {numbers[n]: _loaded(numbers[n], total) for n, total in saved["sums"].items()}


def _divided(total: Tensor | Lookup, calls: int) -> Tensor | Lookup:
    return Lookup(0, GRADIENT, total.ids, values=total.values / calls) if isinstance(total, Lookup) else total / calls


def _saved(local: LocalTensor, total: Tensor | Lookup) -> Any:
    """A keyed table's is a pair: its sum, and the ids of that one's rows."""
    if not isinstance(total, Lookup):
        return total.clone()
    shown, ids = as_sparse(total, None if local.spec.keyed else local.spec.rows, torch.device("cpu"))
    return (shown, torch.from_numpy(ids)) if local.spec.keyed else shown


def _loaded(local: LocalTensor, total: Any) -> Tensor | Lookup | None:
    if local.spec.keyed:
        return from_sparse(total[0].clone(), total[1].cpu().numpy())
    return from_sparse(total.clone()) if local.remote else total.clone()


def _checked(local: LocalTensor, gradient: Any) -> Any:
    """The gradient in the server's type. A bad one is refused now, before it can spoil the rest of the window."""
    if local.remote:
        gradient = summed(gradient)
        values = torch.from_numpy(gradient.values)
    elif gradient.layout is torch.strided:
        gradient = values = gradient.detach().to(local.stored)
    else:
        ids, values = ids_and_values(gradient, local.stored)
        gradient = sparse(ids, values, gradient.shape, True)
    if not (math.isfinite(torch.linalg.vector_norm(values)) or math.isfinite(values.abs().max().square())):
        raise refusal(local.spec.name, BAD_GRADIENT)
    return gradient
