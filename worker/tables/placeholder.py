"""The `weight` of a table that lives on the servers. It has a shape and a gradient, but no values."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hogwild.engine.calls.faults import BAD_ROWS, refusal
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.lookups import NO_OFFSETS, Lookup, joined
from hogwild.worker.tables.rows import as_sparse, clippable, from_sparse, height_for
from hogwild.worker.tables.source import RowSource
from hogwild.worker.torch_internals import is_being_dropped, own_gradient, set_own_gradient, without_subclasses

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
        if name == "__set__" and function.__self__.__name__ == "data":
            name = "data ="
        if name == "data =" or (name not in ("data", "detach", "isnan") and reads_values(function)):
            raise HogwildError(
                f"cannot use `{name}` on the weight of a hogwild.Embedding or EmbeddingBag, keyed or not: its rows live"
                " on the servers. Call the table with the ids that you need, or use its assign(), its"
                " state_dict() or from_pretrained"
            )
        with without_subclasses():
            result = function(*args, **(keywords or {}))
            return result.as_subclass(_Valueless) if name in ("data", "detach") else result

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{list(self.shape)} values, on the servers>"

    def __format__(self, _: str) -> str:
        return repr(self)


class Placeholder(_Valueless, nn.Parameter):
    """One NaN, expanded to the table's shape. It carries the gradient, and reading it is an error.

    Backward passes leave their gradients here as lookups. Only if `grad` is read do they become a tensor. A keyed
    table has no rows in its shape, so autograd never holds its gradient, which has a row for each distinct id.
    """

    source: RowSource
    keyed: bool
    tie: list["Placeholder"]  # empty. A copy of it tells the copies of tied modules which placeholder is theirs
    unshown: list[Lookup]
    unseen: list[np.ndarray]  # the ids in its gradient whose call gave them no rows, as under `eval()`
    is_muted = False  # backward passes leave no gradient
    _shown: Tensor | None  # of a keyed table
    _shown_ids: np.ndarray

    @classmethod
    def of(cls, source: RowSource, requires_grad: bool, device: torch.device) -> "Placeholder":
        made = cls(_nans(source.shape, device), requires_grad)
        vars(made).update(source=source, keyed=source.keyed is not None, tie=[], unshown=[], unseen=[])
        vars(made).update(_shown=None, _shown_ids=NO_OFFSETS)
        return made

    def _tensor_gradient(self) -> Tensor | None:
        return self._shown if self.keyed else own_gradient(self)

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        if self.unshown and is_being_dropped():
            self.unshown, self.unseen = [], []
        elif self.unshown:
            gradient = self.gradient("weight")
            assert isinstance(gradient, Lookup)
            shown, self._shown_ids = as_sparse(gradient, None if self.keyed else self.shape[0], self.device)
            self.grad = shown
        found = self._tensor_gradient()
        return clippable(found) if type(found) is Tensor and found.is_sparse else found

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if not self.keyed:
            set_own_gradient(self, gradient)
        elif gradient is None or (
            gradient.is_sparse and gradient.shape == (height_for(self._shown_ids), self.shape[1])
        ):
            self._shown = gradient
        else:
            raise HogwildError(
                "a keyed table's grad can be set only to a sparse tensor made from the one that it last gave. This one"
                " is dense, or is for other ids"
            )
        self.unshown = []
        if gradient is None:
            self.unseen = []

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad  # type: ignore[assignment]

    def gradient(self, name: str) -> Lookup | None:
        """All of it, in the form that is pushed."""
        if (shown := self._tensor_gradient()) is None:
            return joined(self.unshown) if self.unshown else None
        if shown.layout is torch.strided and not self.keyed:
            raise HogwildError(
                f"{name!r} lives on the servers, so its gradient must be sparse, as its module's forward makes it"
            )
        if (lookup := from_sparse(shown, self._shown_ids if self.keyed else None)) is None:
            raise refusal(name, BAD_ROWS)
        return joined([lookup, *self.unshown] if len(lookup.ids) or not self.unshown else self.unshown)

    def move_to(self, device: torch.device) -> None:
        """With its gradient. `GradScaler` would unscale one on the CPU before a GPU's scale had arrived there."""
        if (values := _nans(self.shape, device)).device != self.device:
            unseen, gradient, self.grad = self.unseen, self.grad, None
            with without_subclasses():
                self.data = values
            self.grad = None if gradient is None else gradient.to(values.device)
            self.unseen = unseen


def _nans(shape: tuple[int, ...], device: torch.device) -> Tensor:
    place = device if device.type == "cuda" else "cpu"
    return torch.full((1, 1), math.nan, dtype=torch.float32, device=place).expand(shape)
