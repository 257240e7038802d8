"""The `weight` of a table that lives on the servers. It has a shape and a gradient, but no values."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hogwild.protocol.errors import HogwildError
from hogwild.worker.torch_internals import without_subclasses

_VIEWS = {"T", "mT", "H", "mH", "real", "data"}  # the attributes that give a tensor's values
_BLIND = {
    "size", "dim", "ndimension", "numel", "nelement", "element_size", "stride", "storage_offset", "data_ptr",
    "untyped_storage", "get_device", "requires_grad_", "retain_grad", "register_hook",
    "register_post_accumulate_grad_hook", "grad", "backward", "__len__", "__hash__", "__dir__", "__set__", "__delete__",
    "_has_compatible_shallow_copy_type",
}  # fmt: skip
_BLIND_PREFIXES = ("is_", "_is_", "new_")


def _name(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name  # type: ignore[attr-defined]


def reads_values(function: Callable[..., Any]) -> bool:
    """For a function that torch passes to `__torch_function__`."""
    name = _name(function)
    if getattr(function, "__name__", "") == "__get__":
        return name in _VIEWS
    return not (name in _BLIND or name.startswith(_BLIND_PREFIXES) or name.endswith("_like"))


class _Valueless(Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        name = _name(function)
        # Code that walks over all parameters takes `.data` to ask its size, and tells a placeholder by its NaN.
        if name not in ("data", "detach", "isnan") and reads_values(function):
            raise HogwildError(
                f"cannot use `{name}` on the weight of a hogwild.Embedding or EmbeddingBag: its rows live on the"
                " servers. Call the table with the ids that you need, or use nn.Embedding(sparse=True)"
            )
        with without_subclasses():
            result = function(*args, **(keywords or {}))
            return result.as_subclass(_Valueless) if name in ("data", "detach") else result

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{list(self.shape)} values, on the servers>"

    def __format__(self, _: str) -> str:
        return repr(self)


class Placeholder(_Valueless, nn.Parameter):
    """One NaN, expanded to the table's shape. It carries the gradient, and reading it is an error."""

    @classmethod
    def of_shape(cls, rows: int, columns: int, requires_grad: bool, device: torch.device) -> "Placeholder":
        return cls(_nans((rows, columns), device), requires_grad)

    def move_to(self, device: torch.device) -> None:
        """With its gradient. `GradScaler` would unscale one on the CPU before a GPU's scale had arrived there."""
        if (values := _nans(self.shape, device)).device != self.device:
            gradient, self.grad = self.grad, None
            self.data = values
            self.grad = None if gradient is None else gradient.to(values.device)


def _nans(shape: tuple[int, ...], device: torch.device) -> Tensor:
    place = device if device.type == "cuda" else "cpu"
    return torch.full((1, 1), math.nan, dtype=torch.float32, device=place).expand(shape)
