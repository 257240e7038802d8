"""One tensor of a worker's model: what it is shared as, its base copy, and the memory that it is sent from."""

import weakref
from collections.abc import Iterable, Sequence
from typing import cast, get_args

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from hogwild.engine.calls import cpu, fingerprints
from hogwild.protocol.entries import BFLOAT16, FLOAT16, NO_TARGET, READ, STORED, WHOLE, Entry
from hogwild.protocol.errors import HogwildError, MismatchError
from hogwild.protocol.model import DType, TensorSpec
from hogwild.protocol.outline import Trainer
from hogwild.protocol.payload import memory
from hogwild.worker.tables.given import GivenRows
from hogwild.worker.tables.placeholder import Placeholder
from hogwild.worker.torch_internals import has_lost_its_memory, without_subclasses
from hogwild.worker.warn import listed

_HALVES = {torch.bfloat16: BFLOAT16} | ({torch.float16: FLOAT16} if cpu.converts_float16(cpu.level()) else {})
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# By a parameter's `id`: the memory that it points at during a forward or backward pass. See `look_ahead.py`.
look_ahead_values: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


class LocalTensor:
    """One parameter or buffer, under all its names.

    Kernels reach contiguous CPU memory, in the server's type or in half precision. Any other tensor, such as one on
    a GPU or channels-last, is *staged*: torch copies it to and from memory that they can reach.
    """

    tensor: Tensor
    base: Tensor  # its values as they were last received or sent. `Bases` makes it, and keeps it up to date

    def __init__(self, tensor: Tensor, spec: TensorSpec, paths: tuple[str, ...] = ()) -> None:
        self.spec = spec
        self.stored: torch.dtype = getattr(torch, spec.stored.name)
        self.count = spec.rows * spec.row_length
        self.remote = spec.init is not None  # its values are only on the servers
        self.is_written_whole = spec.is_written_whole
        # Set by `Structure`.
        self.paths = paths  # where the module holds it now
        self.loose = not paths  # it came in a group, from outside the module
        self.index = -1  # in the shared model
        self.group = READ  # its parameter group, if it is in one
        # Set by `Owners`.
        self.trainer: Trainer | None = None  # another optimizer's model, if ours has only an old copy
        # Set by `SparseTables`.
        self.by_rows = False  # it is refreshed only where it is read or pushed
        self.unshared = False  # a buffer that no longer fits its spec, and so is this worker's own
        self.first_rows: GivenRows | None = None  # of a table on the servers, unless those are to draw them
        self._gradient_staging: Tensor | None = None
        self._bind(tensor)

    @property
    def name(self) -> str:
        return self.paths[0] if self.paths else self.spec.name

    @property
    def placeholder(self) -> Placeholder:
        """The weight of a table on the servers."""
        return self.tensor  # type: ignore[return-value]

    def rebind(self, tensor: Tensor) -> bool:
        """Catches up with `.to()`, `resize_()` or an assignment. Returns whether there was one."""
        if tensor is self.tensor and (tensor.data_ptr(), tensor.shape, tensor.stride()) == self._place:
            return False
        ahead = look_ahead_values.get(id(tensor)) if tensor is self.tensor else None
        if ahead is not None and ahead.data_ptr() == tensor.data_ptr():
            return False
        if self.fits(tensor) and not self.unshared:
            self._bind(tensor)
        elif self.spec.buffer:
            self.unshared, self.tensor = True, tensor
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

    def _bind(self, tensor: Tensor) -> None:
        with without_subclasses():
            data = tensor.data  # keeps the memory at `pointer` from being reused; writes to it bump no version
        self.tensor, self.data, self.pointer = tensor, data, data.data_ptr()
        self._place = self.pointer, data.shape, data.stride()
        value_type = self.value_type_of(data)
        self.staged, self.value_type = value_type is None, value_type or STORED
        self._staging: Tensor | None = None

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
        """Takes the shared tensor's type and index, since a reader's own type may differ."""
        self.spec, self.index = msgspec.structs.replace(self.spec, dtype=shared.dtype), index
        self.stored = getattr(torch, shared.stored.name)
        self._bind(self.tensor)

    @torch.inference_mode(False)
    def new_staging(self) -> Tensor:
        return torch.empty(self.spec.shape, dtype=self.stored, device="cpu", pin_memory=self.data.is_cuda)

    @property
    def reachable(self) -> Tensor:
        """Where kernels find it."""
        if not self.staged:
            return self.data
        if self._staging is None:
            self._staging = self.new_staging()
        return self._staging

    @property
    def _base_shift(self) -> int:
        return 0 if self.staged else self.base.data_ptr() - self.pointer

    def whole_entry(self, action: int, source: int = 0, source_type: int = STORED, offsets: int = NO_TARGET) -> Entry:
        """Returns its entry in a push or pull that returns all of it."""
        return Entry(
            self.index, action, WHOLE, self.count, source=source, target=self.reachable.data_ptr(),
            itemsize=self.stored.itemsize, source_type=source_type, target_type=self.value_type,
            base_shift=self._base_shift, look_ahead=offsets,
        )  # fmt: skip

    def rows_entry(self, action: int, ids: Tensor, source: int, into: Tensor | None) -> Entry:
        """Returns an entry for some rows. They arrive in `into`, one after another, or else in their own places."""
        rows, spec, itemsize = ids.numel(), self.spec, self.stored.itemsize
        start = self.index, action, rows, rows * spec.row_length, ids.data_ptr(), source
        if into is not None:
            return Entry(*start, into.data_ptr(), 0, itemsize)
        return Entry(*start, self.pointer, spec.rows, itemsize, STORED, self.value_type, self._base_shift)

    def copy_to_host(self) -> None:
        """Brings its current values to where kernels find it."""
        if self.staged:
            self.reachable.copy_(self.data)

    def copy_from_host(self) -> None:
        """Copies a staged reply into the tensor and its base copy. If it is not staged, a kernel has written both."""
        if self.staged:
            self.write(self.reachable)
            copy_values(self.data, self.base)

    def copy_rows_from_host(self, ids: Tensor, rows: Tensor) -> None:
        for table in (self.data, self.base):
            table.index_copy_(0, ids.to(table.device), rows.to(table))

    def write(self, values: Tensor) -> None:
        # An expanded tensor cannot be written to, but is usually a constant.
        if 0 not in self.data.stride() or not torch.equal(values.to(self.data), self.data):
            with torch.inference_mode(self.data.is_inference()):  # the only way to write to one that was made there
                copy_values(values, self.data)

    def flatten(self, values: Tensor) -> np.ndarray:
        """Its values or its base copy, in the server's type. That is their own memory if it can be."""
        # Memory that numpy has seen can never be resized, as quantization's observers resize their buffers.
        return values.to("cpu", self.stored, copy=self.spec.buffer).contiguous().view(-1).numpy()

    def values(self) -> np.ndarray:
        if not self.remote:
            return self.flatten(self.data)
        if self.first_rows is None:
            raise MismatchError(f"a server lacks {self.spec.name!r}, whose first rows only another worker had")
        return self.first_rows.values()

    def assign(self, values: np.ndarray) -> None:
        """Takes back what `values()` returned, after it has been written to."""
        if values.ctypes.data != self.pointer:
            self.write(torch.from_numpy(values).view(self.spec.shape))

    def wrong_shape(self, gradient: Tensor) -> HogwildError:
        return HogwildError(f"the gradient of {self.spec.name!r} has shape {list(gradient.shape)}, not {self.spec}")

    def copy_gradient_to_host(self, gradient: Tensor) -> int:
        """Copies a dense gradient to where kernels can reach it, and returns that address."""
        if gradient.shape != self.spec.shape:
            raise self.wrong_shape(gradient)
        if has_lost_its_memory(gradient):
            raise HogwildError(f"the gradient of {self.spec.name!r} has no memory behind it; nothing was applied")
        if self._gradient_staging is None:
            self._gradient_staging = self.new_staging()
        return self._gradient_staging.copy_(gradient.detach()).data_ptr()


def names(tensors: Iterable[LocalTensor]) -> str:
    return listed([local.name for local in tensors])


def is_one_run(tensor: Tensor) -> bool:
    """Whether it is a run of bytes on the CPU, in whatever order its dimensions lie."""
    if not tensor.is_cpu or tensor.is_neg():
        return False
    return tensor.is_contiguous() or tensor.permute(np.argsort(tensor.stride())[::-1].tolist()).is_contiguous()


def lie_alike(some: Tensor, others: Tensor) -> bool:
    """Whether both can be handled as bytes, without torch, whose threads hang in a forked worker."""
    if some.dtype is not others.dtype or not (is_one_run(some) and is_one_run(others)):
        return False
    return some.stride() == others.stride() or (some.is_contiguous() and others.is_contiguous())


def copy_values(values: Tensor, into: Tensor) -> Tensor:
    if not lie_alike(values, into):
        return into.copy_(values)
    memory(into.data_ptr(), into.nbytes)[:] = memory(values.data_ptr(), values.nbytes)
    return into


def differing(some: Tensor, others: Tensor) -> Tensor:
    """Bit for bit, so that a NaN equals itself."""
    bits = _BITS[some.element_size()]
    return some.resolve_neg().view(bits) != others.resolve_neg().view(bits)


def fingerprint(tensor: Tensor) -> int:
    """A hash of its values, below 2**59 and never zero."""
    values = tensor if is_one_run(tensor) else tensor.detach().cpu().resolve_neg().contiguous()
    return int(fingerprints.of_memory(values.data_ptr(), values.nbytes)) % ((1 << 59) - 1) + 1


def describe(
    name: str, tensor: Tensor, *, buffer: bool = False, frozen: bool = False, aliases: Iterable[str] = ()
) -> TensorSpec:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(
            f"{name!r} has no values yet; run a forward pass or load weights before giving the module to hogwild"
        )
    if dtype not in get_args(DType) or tensor.layout != torch.strided or (tensor.is_complex() and tensor.requires_grad):
        raise ValueError(f"{name!r} cannot be shared: {dtype} tensors of layout {tensor.layout} are not supported")
    return TensorSpec(
        name,
        tuple(tensor.shape),
        cast(DType, dtype),
        buffer=buffer,
        frozen=not buffer and (frozen or not tensor.requires_grad),
        aliases=tuple(aliases),
        init=tensor.source.init if isinstance(tensor, Placeholder) else None,
        keyed=tensor.source.keyed if isinstance(tensor, Placeholder) else None,
    )


def check_apart(tensors: Sequence[LocalTensor]) -> None:
    """torch would add up the updates of two tensors in the same memory. Our replies would overwrite each other."""
    reach, furthest = 0, None
    for local in sorted(tensors, key=lambda each: each.pointer):
        if (
            not local.count
            or local.remote
            or local.unshared
            or not (local.data.is_contiguous() or is_one_run(local.data))
        ):
            continue
        if furthest and local.pointer < reach and (local.group, furthest.group) != (READ, READ):
            raise HogwildError(
                f"{furthest.spec.name!r} and {local.spec.name!r} lie in the same memory but are two tensors, so one's"
                " updates would overwrite the other's. Tie them by using one Parameter object, or clone() one"
            )
        if (end := local.pointer + local.data.nbytes) > reach:
            reach, furthest = end, local
