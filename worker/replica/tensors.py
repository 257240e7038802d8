"""A worker's own tensors: what each is shared as, and the plain memory that it is sent from."""

import warnings
from collections.abc import Iterable
from typing import cast, get_args

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from hogwild.engine.calls import cpu
from hogwild.protocol.entries import BFLOAT16, FLOAT16, READ, STORED, WHOLE, Entry
from hogwild.protocol.errors import HogwildError, MismatchError
from hogwild.protocol.model import DType, TensorSpec
from hogwild.protocol.outline import Trainer
from hogwild.worker.sparse.placeholder import Placeholder
from hogwild.worker.torch_internals import has_lost_its_memory

_HALVES = {torch.bfloat16: BFLOAT16} | ({torch.float16: FLOAT16} if cpu.converts_float16(cpu.level()) else {})
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class LocalTensor:
    """One parameter or buffer, under all its names.

    Kernels reach contiguous CPU memory, in the server's type or in half precision. Any other tensor, such as one on
    a GPU or channels-last, is *staged*: torch copies it to and from memory that they can reach.
    """

    tensor: Tensor
    pointer: int
    _layout: tuple[torch.Size, tuple[int, ...]]

    def __init__(self, tensor: Tensor, spec: TensorSpec, paths: tuple[str, ...] = ()) -> None:
        self.spec = spec
        self.paths = paths  # where the module holds it now
        self.loose = not paths  # it came in a group, from outside the module
        self.stored: torch.dtype = getattr(torch, spec.stored.name)
        self.count = spec.rows * spec.row_length
        self.index = -1  # in the shared model
        self.group = READ  # its parameter group, if it is in one
        self.by_rows = False  # a table, refreshed only where it is read or pushed
        self.remote = spec.init is not None  # its values are only on the servers
        self.private = False  # a buffer that no longer fits its spec, and so is this worker's own
        self.home: object = None  # of a table on the servers: the `home` that our model would be
        self.trainer: Trainer | None = None  # another optimizer's model, if ours has only an old copy
        self._snapshot: Tensor | None = None
        self._gradient_staging: Tensor | None = None
        self.bind(tensor)

    @property
    def placeholder(self) -> Placeholder:
        """Of one that is remote."""
        return self.tensor  # type: ignore[return-value]

    def follow(self, tensor: Tensor) -> bool:
        """Catches up with `.to()`, `resize_()` or an assignment. Returns whether there was one."""
        if tensor is self.tensor and (tensor.data_ptr(), tensor.shape, tensor.stride()) == (
            self.pointer,
            *self._layout,
        ):
            return False
        if self.fits(tensor):
            self.bind(tensor)
        elif self.spec.buffer:
            self.private, self.tensor = True, tensor
        else:
            now = "without memory" if has_lost_its_memory(tensor) else f"of shape {list(tensor.shape)}, {tensor.dtype}"
            raise HogwildError(
                f"{self.spec.name!r} is now {now}, but is shared as {self.spec}. Make that change before making"
                " the optimizer, or close this one and make another, with a new name="
            )
        return True

    def fits(self, tensor: Tensor) -> bool:
        if tensor.layout is not torch.strided or tensor.shape != self.spec.shape or has_lost_its_memory(tensor):
            return False
        return tensor.dtype is self.stored or (tensor.is_floating_point() and self.stored.is_floating_point)

    def bind(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.data = tensor.data  # keeps the memory at `pointer` from being reused; writes to it bump no version
        self.pointer, self._layout = tensor.data_ptr(), (tensor.shape, tensor.stride())
        value_type = self.value_type_of(tensor)
        self.staged, self.value_type = value_type is None, value_type or STORED
        self._staging: Tensor | None = None
        self._table_shape = self.spec.rows, self.spec.row_length
        if self._snapshot is not None:
            # Rounded as the buffer has been, so that a change of type alone is not taken for new values.
            self._snapshot = self._snapshot.to(tensor.dtype).to(self.stored if self.staged else tensor.dtype)

    def value_type_of(self, values: Tensor) -> int | None:
        """How a kernel would read a dense tensor of this one's values or gradient. None if it cannot."""
        if not (values.is_cpu and values.is_contiguous()):
            return None
        if values.is_neg() or (not values.data_ptr() and values.numel()):  # torch negates and makes zeros lazily
            return None
        if values.dtype is self.stored:
            return STORED
        return _HALVES.get(values.dtype) if self.stored is torch.float32 else None

    def share_as(self, shared: TensorSpec, index: int) -> None:
        """For a reader, whose type may differ from the shared one."""
        self.spec, self.index = msgspec.structs.replace(self.spec, dtype=shared.dtype), index
        self.stored = getattr(torch, shared.stored.name)
        self.bind(self.tensor)

    @torch.inference_mode(False)
    def _new_staging(self) -> Tensor:
        return torch.empty(self.spec.shape, dtype=self.stored, device="cpu", pin_memory=self.data.is_cuda)

    def _reachable(self) -> Tensor:
        if not self.staged:
            return self.data
        if self._staging is None:
            self._staging = self._new_staging()
        return self._staging

    @property
    def address(self) -> int:
        """Where kernels find it."""
        return self._reachable().data_ptr()

    def whole_entry(self, action: int, source: int = 0, source_type: int = STORED) -> Entry:
        """For a push or pull that returns all of it, to `address`."""
        itemsize, own_type = self.stored.itemsize, self.value_type
        return Entry(self.index, action, WHOLE, self.count, 0, source, self.address, 0, itemsize, source_type, own_type)

    def rows_entry(self, action: int, ids: Tensor, source: int, into: Tensor | None) -> Entry:
        """For some rows. They return to `into`, one after another, or else to their own places in the tensor."""
        (height, row_length), target, own_type = self._table_shape, self.pointer, self.value_type
        if into is not None:
            target, height, own_type = into.data_ptr(), 0, STORED
        rows, itemsize = ids.numel(), self.stored.itemsize
        elements = rows * row_length
        return Entry(
            self.index, action, rows, elements, ids.data_ptr(), source, target, height, itemsize, STORED, own_type
        )

    def stage(self) -> None:
        """Brings its current values to `address`."""
        if self.staged:
            self._reachable().copy_(self.data)

    def unstage(self) -> None:
        """Takes the values that have arrived at `address`."""
        if self.staged:
            self._overwrite(self._reachable())
            if self.spec.buffer:
                self.stage()  # as rounded to its own type, which is what its snapshot must hold

    def _overwrite(self, values: Tensor) -> None:
        # An expanded tensor cannot be written to, but is usually a constant.
        if 0 not in self.data.stride() or not torch.equal(values.to(self.data), self.data):
            with torch.inference_mode(self.data.is_inference()):  # the only way to write to one that was made there
                self.data.copy_(values)

    def values(self) -> np.ndarray:
        """All of it, flat and in the server's type: its own memory if that is so already, or else a copy."""
        if self.remote:
            if self.placeholder.given is None:
                raise MismatchError(f"a server lacks {self.spec.name!r}, whose first rows only another worker had")
            return self.placeholder.given.values()
        # Memory that numpy has seen can never be resized, as quantization's observers resize their buffers.
        return self.data.to("cpu", self.stored, copy=self.spec.buffer).contiguous().view(-1).numpy()

    def assign(self, values: np.ndarray) -> None:
        """Takes back what `values()` returned, after it has been written to."""
        if self.staged or self.value_type != STORED or self.spec.buffer:
            self._overwrite(torch.from_numpy(values).view(self.spec.shape))
        if self.spec.buffer:
            self.take_snapshot()

    def take_snapshot(self) -> None:
        self.stage()
        self.snapshot().copy_(self._reachable())

    def differs_from_snapshot(self) -> bool:
        self.stage()
        return bool(differing(self._reachable(), self.snapshot()).any())

    def snapshot(self) -> Tensor:
        """Where a buffer's values are kept, as they were when it was last pushed or pulled."""
        if self._snapshot is None:
            with torch.inference_mode(False):
                self._snapshot = torch.zeros_like(self._reachable())
        return self._snapshot

    def wrong_shape(self, gradient: Tensor) -> HogwildError:
        return HogwildError(f"the gradient of {self.spec.name!r} has shape {list(gradient.shape)}, not {self.spec}")

    def stage_gradient(self, gradient: Tensor) -> int:
        """Copies a dense gradient to where kernels can reach it, and returns that address."""
        if gradient.shape != self.spec.shape:
            raise self.wrong_shape(gradient)
        if has_lost_its_memory(gradient):
            raise HogwildError(f"the gradient of {self.spec.name!r} has no memory behind it; nothing was applied")
        if self._gradient_staging is None:
            self._gradient_staging = self._new_staging()
        return self._gradient_staging.copy_(gradient.detach()).data_ptr()


def is_one_run(tensor: Tensor) -> bool:
    """Whether it is a run of bytes on the CPU, in whatever order its dimensions lie."""
    if not tensor.is_cpu or tensor.is_neg():
        return False
    return tensor.is_contiguous() or tensor.permute(np.argsort(tensor.stride())[::-1].tolist()).is_contiguous()


def differing(some: Tensor, others: Tensor) -> Tensor:
    """Bit for bit, so that a NaN equals itself."""
    bits = _BITS[some.element_size()]
    return some.view(bits) != others.view(bits)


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
        init=tensor.init if isinstance(tensor, Placeholder) else None,
        keyed=tensor.keyed if isinstance(tensor, Placeholder) else None,
    )


def warn_of_aliases(tensors: list[LocalTensor]) -> None:
    """Of tensors whose memory something else writes to."""
    _warn_of_overlaps(tensors)
    _warn_of_shared_memory(tensors)


def _warn_of_shared_memory(tensors: Iterable[LocalTensor]) -> None:
    for local in tensors:
        if local.group != READ and not local.remote and local.data.is_cpu and local.data.is_shared():
            warnings.warn(
                f"{local.spec.name!r} is in shared memory. Other processes' steps would look like edits of it here, and"
                " overwrite newer weights. Remove share_memory(), and build the model in each worker",
                stacklevel=2,
            )
            return


def _warn_of_overlaps(tensors: Iterable[LocalTensor]) -> None:
    """torch would add up the updates of two tensors in the same memory. Our replies would overwrite each other."""
    reach, furthest = 0, None
    for local in sorted((each for each in tensors if not each.private), key=lambda each: each.pointer):
        if not local.count or local.remote or not (local.data.is_contiguous() or is_one_run(local.data)):
            continue
        if furthest and local.pointer < reach and (local.group, furthest.group) != (READ, READ):
            warnings.warn(
                f"{furthest.spec.name!r} and {local.spec.name!r} lie in the same memory but are shared as two tensors,"
                " so one's updates overwrite the other's. Tie them by using one Parameter object, or clone() one",
                stacklevel=2,
            )
            return
        if (end := local.pointer + local.data.nbytes) > reach:
            reach, furthest = end, local
