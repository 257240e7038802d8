"""A worker's own tensors: finding them in a module, and giving each plain memory to be sent from."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, cast, get_args

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from hogwild.protocol.entries import READ
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.model import DType, TensorSpec
from hogwild.worker.transports.wire import memory


class LocalTensor:
    """One parameter or buffer, under all its names.

    The transports take contiguous CPU memory of the server's type. A tensor that is not like that (on a
    GPU, half precision, channels-last) is *staged*: copied through one that is.
    """

    def __init__(self, tensor: Tensor, spec: TensorSpec, holder: dict[str, Any] | None = None, key: str = "") -> None:
        self.spec = spec
        self.holder, self.key = holder or {}, key  # where its module keeps it
        self.stored: torch.dtype = getattr(torch, spec.stored.name)
        self.count = spec.rows * spec.row_length
        self.index = -1  # in the shared model
        self.group = READ  # its parameter group, if it is in one
        self.by_rows = False  # a table, refreshed only where it is read or pushed
        self.remote = spec.init is not None  # its values are only on the servers
        self.snapshot = b""  # a buffer's bytes when last exchanged
        self._gradient_staging: Tensor | None = None
        self.bind(tensor)

    def bind(self, tensor: Tensor) -> None:
        """Follows the tensor to wherever `.to()` or an assignment has put it."""
        if tensor.is_meta or tensor.shape != self.spec.shape:
            now = "on the meta device" if tensor.is_meta else f"of shape {list(tensor.shape)}"
            raise HogwildError(f"{self.spec.name!r} is now {now}, but is shared as {self.spec}")
        self.tensor, self.nbytes = tensor, self.count * self.stored.itemsize
        self.data = tensor.data  # keeps the memory at `pointer` from being reused; writes to it bump no version
        self.pointer, self.version = tensor.data_ptr(), tensor._version
        self.staged = not (tensor.is_cpu and tensor.dtype == self.stored and tensor.is_contiguous())
        self._staging: Tensor | None = None

    def share_as(self, shared: TensorSpec, index: int) -> None:
        """For a reader, whose type may differ from the shared one."""
        self.spec, self.index = msgspec.structs.replace(self.spec, dtype=shared.dtype), index
        self.stored = getattr(torch, shared.stored.name)
        self.bind(self.tensor)

    def _new_staging(self) -> Tensor:
        return torch.empty(self.spec.shape, dtype=self.stored, device="cpu", pin_memory=self.data.is_cuda)

    def address(self) -> int:
        if not self.staged:
            return self.pointer
        if self._staging is None:
            self._staging = self._new_staging()
        return self._staging.data_ptr()

    def outgoing(self) -> memoryview:
        """Its current values, at `address()`."""
        address = self.address()
        if self._staging is not None:
            self._staging.copy_(self.data)
        return memory(address, self.nbytes)

    def arrived(self) -> None:
        """New values have been written at `address()`."""
        if self._staging is not None:
            self._unstage(self._staging)
        if self.spec.buffer:
            self.snapshot = bytes(self.outgoing())

    def _unstage(self, values: Tensor) -> None:
        # An expanded tensor cannot be written to, but is usually a constant.
        if 0 not in self.data.stride() or not torch.equal(values.to(self.data), self.data):
            self.data.copy_(values)

    def values(self) -> np.ndarray:
        """All of it, flat: its own memory, or if staged a copy."""
        return self.data.to("cpu", self.stored).contiguous().view(-1).numpy()

    def assign(self, values: np.ndarray) -> None:
        """Takes back what `values()` returned, after it has been written to."""
        if self.staged:
            self._unstage(torch.from_numpy(values).view(self.spec.shape))
        if self.spec.buffer:
            self.snapshot = bytes(self.outgoing())

    def can_send(self, gradient: Tensor) -> bool:
        """Whether a dense gradient can be sent from where it lies."""
        return (
            gradient.dtype is self.stored
            and gradient.is_cpu
            and gradient.is_contiguous()
            and gradient.nbytes == self.nbytes
        )

    def stage_gradient(self, gradient: Tensor) -> Tensor:
        if gradient.shape != self.spec.shape:
            raise HogwildError(f"the gradient of {self.spec.name!r} has shape {list(gradient.shape)}, not {self.spec}")
        if self._gradient_staging is None:
            self._gradient_staging = self._new_staging()
        return self._gradient_staging.copy_(gradient.detach())


def describe(
    name: str, tensor: Tensor, *, buffer: bool = False, frozen: bool = False, aliases: Iterable[str] = ()
) -> TensorSpec:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(f"{name!r} has no values yet; run a forward pass or load weights before making the optimizer")
    if dtype not in get_args(DType) or tensor.layout != torch.strided or (tensor.is_complex() and tensor.requires_grad):
        raise ValueError(f"{name!r} cannot be shared: {dtype} tensors of layout {tensor.layout} are not supported")
    return TensorSpec(
        name,
        tuple(tensor.shape),
        cast(DType, dtype),
        buffer=buffer,
        frozen=not buffer and (frozen or not tensor.requires_grad),
        aliases=tuple(aliases),
        init=getattr(tensor, "_hogwild_init", None),
    )


def _members(module: nn.Module, buffers: bool) -> Iterator[tuple[str, Tensor, dict[str, Any], str]]:
    for path, owner in module.named_modules(remove_duplicate=False):
        holder: dict[str, Any] = owner._buffers if buffers else owner._parameters  # type: ignore[assignment]
        for key, tensor in holder.items():
            if tensor is not None and not (buffers and key in owner._non_persistent_buffers_set):
                # Without torch.compile's wrapper, so that compiled and plain workers agree.
                parts = [part for part in (*path.split("."), key) if part not in ("", "_orig_mod")]
                yield ".".join(parts), tensor, holder, key


def discover(module: nn.Module, trained: set[int]) -> list[LocalTensor]:
    """A module's parameters, then its persistent buffers. `trained` has the `id` of those in a group."""
    found = []
    for buffers in (False, True):
        tied: dict[int, list[tuple[str, Tensor, dict[str, Any], str]]] = {}
        for member in _members(module, buffers):
            tied.setdefault(id(member[1]), []).append(member)
        for (name, tensor, holder, key), *others in tied.values():
            if buffers and tensor.layout != torch.strided:
                warnings.warn(f"buffer {name!r} is sparse, so it is not shared", stacklevel=2)
                continue
            aliases = (other[0] for other in others)
            spec = describe(name, tensor, buffer=buffers, frozen=id(tensor) not in trained, aliases=aliases)
            found.append(LocalTensor(tensor, spec, holder, key))
    return found
