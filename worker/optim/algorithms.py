"""The optimizers. Each takes the arguments of its namesake in `torch.optim`, and those of `SharingOptions`."""

from typing import Unpack

from torch import Tensor

from hogwild.worker.optim.base import Params, SharedOptimizer
from hogwild.worker.optim.keywords import SharingOptions

_Betas = tuple[float | Tensor, float | Tensor]


class SGD(SharedOptimizer):
    """Stochastic gradient descent, with shared momentum."""

    _rule = "SGD"

    def __init__(
        self, params: Params, lr: float | Tensor = 1e-3, momentum: float = 0, dampening: float = 0,
        weight_decay: float | Tensor = 0, nesterov: bool = False, *, maximize: bool = False,
        foreach: bool | None = None, differentiable: bool = False, fused: bool | None = None,
        **sharing: Unpack[SharingOptions],
    ) -> None:  # fmt: skip
        super().__init__(params, locals(), sharing)


class RMSprop(SharedOptimizer):
    """RMSprop with shared statistics, as in A3C. `eps_inside_sqrt` divides by √(v + ε), as TensorFlow does."""

    _rule = "RMSprop"

    def __init__(
        self, params: Params, lr: float | Tensor = 1e-2, alpha: float = 0.99, eps: float = 1e-8,
        weight_decay: float = 0, momentum: float = 0, centered: bool = False, capturable: bool = False,
        foreach: bool | None = None, maximize: bool = False, differentiable: bool = False, *,
        eps_inside_sqrt: bool = False, **sharing: Unpack[SharingOptions],
    ) -> None:  # fmt: skip
        super().__init__(params, locals(), sharing, eps_inside_sqrt=eps_inside_sqrt)


class Adagrad(SharedOptimizer):
    """Adagrad with shared sums. `eps_inside_sqrt` divides by √(s + ε).

    With `row_wise`, a tensor has one sum a row, which gains the mean of that row's squared gradient.
    """

    _rule = "Adagrad"

    def __init__(
        self, params: Params, lr: float | Tensor = 1e-2, lr_decay: float = 0, weight_decay: float = 0,
        initial_accumulator_value: float = 0, eps: float = 1e-10, foreach: bool | None = None, *,
        maximize: bool = False, differentiable: bool = False, fused: bool | None = None,
        eps_inside_sqrt: bool = False, row_wise: bool = False, **sharing: Unpack[SharingOptions],
    ) -> None:  # fmt: skip
        super().__init__(params, locals(), sharing, eps_inside_sqrt=eps_inside_sqrt, row_wise=row_wise)


class Adam(SharedOptimizer):
    """Adam with shared moments and step counts."""

    _rule = "Adam"

    def __init__(
        self, params: Params, lr: float | Tensor = 1e-3, betas: _Betas = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, amsgrad: bool = False, *, foreach: bool | None = None, maximize: bool = False,
        capturable: bool = False, differentiable: bool = False, fused: bool | None = None,
        decoupled_weight_decay: bool = False, **sharing: Unpack[SharingOptions],
    ) -> None:  # fmt: skip
        super().__init__(params, locals(), sharing)


class AdamW(SharedOptimizer):
    """Adam with decoupled weight decay."""

    _rule = "AdamW"

    def __init__(
        self, params: Params, lr: float | Tensor = 1e-3, betas: _Betas = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 1e-2, amsgrad: bool = False, *, maximize: bool = False, foreach: bool | None = None,
        capturable: bool = False, differentiable: bool = False, fused: bool | None = None,
        **sharing: Unpack[SharingOptions],
    ) -> None:  # fmt: skip
        super().__init__(params, locals(), sharing)


class SparseAdam(SharedOptimizer):
    """Adam with ε added before the bias correction. Unlike torch's, it takes dense gradients and weight decay too."""

    _rule = "SparseAdam"

    def __init__(
        self, params: Params, lr: float | Tensor = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, maximize: bool = False, *, weight_decay: float = 0, **sharing: Unpack[SharingOptions],
    ) -> None:  # fmt: skip
        super().__init__(params, locals(), sharing, weight_decay=weight_decay)
