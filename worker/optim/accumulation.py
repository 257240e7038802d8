"""`accumulate=n`: the gradients of n steps are summed, and their mean is pushed."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hogwild.engine.calls.faults import BAD_GRADIENT, refusal
from hogwild.worker.replica.plan import Gradients
from hogwild.worker.replica.tensors import LocalTensor
from hogwild.worker.sparse.rows import ids_and_values, sparse


class Window:
    """The sums so far. They stay on the gradients' own device until they are pushed."""

    def __init__(self, size: int) -> None:
        self.size, self.calls = size, 0
        self.sums: dict[LocalTensor, Tensor] = {}

    def add(self, trained: Sequence[LocalTensor], gradients: Gradients) -> None:
        """Adds all of the gradients, or refuses them all."""
        pairs = zip(trained, gradients, strict=True)
        for local, gradient in [(local, _checked(local, each)) for local, each in pairs if each is not None]:
            total = self.sums.get(local)
            if total is None:
                self.sums[local] = gradient.clone()
            elif total.is_sparse:
                self.sums[local] = gradient + total.to(gradient.device)
            else:
                total.add_(gradient.to(total.device))
        self.calls += 1

    def close(self, trained: Sequence[LocalTensor]) -> Gradients:
        """Returns the means, and starts again."""
        sums, calls, self.sums, self.calls = self.sums, self.calls, {}, 0
        return [sums[local] / calls if local in sums else None for local in trained]


def _checked(local: LocalTensor, gradient: Tensor) -> Tensor:
    """The gradient in the server's type. A bad one is refused now, before it can spoil the rest of the window."""
    if gradient.layout is torch.strided:
        gradient = values = gradient.detach().to(local.stored)
    else:
        ids, values = ids_and_values(gradient, local.stored)
        gradient = sparse(ids, values, gradient.shape, True)
    if not (math.isfinite(torch.linalg.vector_norm(values)) or math.isfinite(values.abs().max().square())):
        raise refusal(local.spec.name, BAD_GRADIENT)
    return gradient
