"""The look-ahead of `staleness="auto"`: gradients are taken where the weights are expected to be when they arrive.

A push's reply has the true weights, and an offset for each element. The parameters point at the sums of the two only
during a module's forward pass for training, and during the backward pass through it. A tensor that no such call has
used gets no offsets, and the server takes a Nesterov step for it instead.

Between two steps, a parameter's first call decides where all its gradients are taken. So a policy that has acted on the
true weights is differentiated there too, without which it collapses.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hogwild.engine.calls import bases as kernels
from hogwild.worker import torch_internals
from hogwild.worker.hooks import CallWrapper, HiddenHook, Hook
from hogwild.worker.replica.base_copies import Bases
from hogwild.worker.replica.tensor import LocalTensor, differing, look_ahead_values
from hogwild.worker.threads import split_updating
from hogwild.worker.torch_internals import runs_eagerly, save_hooks

Parameters = frozenset[int]  # by `id`
NO_PARAMETERS = Parameters()


class _Sums:
    """The look-ahead values of some parameters, and the swapping of those in and out."""

    def __init__(self, tensors: Sequence[tuple[LocalTensor, Tensor, Tensor]]) -> None:
        """Each comes with its offsets, and with room for its sums."""
        self.tensors = tensors
        self._swaps = [(local.tensor, local.data, local.pointer, sums, sums.data_ptr()) for local, _, sums in tensors]
        self.staged = [each for each in tensors if each[0].staged]
        rows = [
            (each.pointer, sums.nbytes, offsets.data_ptr(), sums.data_ptr(), each.stored.itemsize, each.value_type, 0)
            for each, offsets, sums in tensors
            if not each.staged
        ]
        self._rows = np.array(rows, np.int64).reshape(-1, kernels.LOOK_AHEAD_COLUMNS)
        self.elements = sum(local.count for local, _, _ in tensors)

    def compute(self) -> None:
        self._split = split_updating(self.elements // 2)
        kernels.add_offsets(self._rows, self._split)
        for local, offsets, sums in self.staged:
            sums.copy_(_added(local.data, offsets))

    def swap_in(self) -> None:
        for parameter, _, _, sums, _ in self._swaps:
            parameter.data = sums

    def swap_out(self) -> bool:
        """Edits that the pass has made, as `max_norm` does, go to the true weights. Returns whether there were any."""
        for parameter, true, pointer, sums, sums_at in self._swaps:
            if (now := parameter.data_ptr()) not in (sums_at, pointer) and _is_alike(parameter, sums):
                sums.copy_(parameter.data)
                now = sums_at
            if now == sums_at:
                parameter.data = true
        intact = kernels.are_sums_intact(self._rows, self._split)
        for local, offsets, sums in self.staged if intact else self.tensors:
            given, true = _added(local.data, offsets), local.data
            true.copy_(torch.where(differing(sums, given), true + (sums - given), true))
        return not intact or bool(self.staged)

    def have_moved(self) -> bool:
        for parameter, _, pointer, _, _ in self._swaps:  # noqa: SIM110 (a generator shows in a small model's step)
            if parameter.data_ptr() != pointer:
                return True
        return False


def _is_alike(some: Tensor, others: Tensor) -> bool:
    return (some.shape, some.dtype, some.device) == (others.shape, others.dtype, others.device)


def _added(values: Tensor, offsets: Tensor) -> Tensor:
    wide = torch.promote_types(values.dtype, torch.float32)
    return (values.to(wide) + offsets.to(values.device, wide)).to(values.dtype)


class _AfterBackward:
    """If a backward pass fails, torch drops its callbacks without calling them."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callbacks = [callback]

    def __call__(self) -> None:
        while self._callbacks:
            self._callbacks.pop()()

    __del__ = __call__


class LookAhead:
    def __init__(self, bases: Bases) -> None:
        self._bases, self._generation = bases, -1
        self.offsets: dict[LocalTensor, Tensor] = {}
        self._sums: dict[LocalTensor, Tensor] = {}
        self._by_parameters: dict[Parameters, _Sums] = {}
        self._held: dict[int, Parameters] = {}  # by each module's `id`
        self._hooks: list[Any] = []
        self._backward_hook = Hook(self._before_backward)
        self.ahead = NO_PARAMETERS  # those whose first call since the last step was for training
        self._evaluated: set[int] = set()  # those whose first call was not
        self._computed: _Sums | None = None  # by the last call
        self._swapped: _Sums | None = None  # while set, the parameters do not hold the true weights
        self._in_forward = False

    @property
    def is_hooked(self) -> bool:
        return bool(self._hooks)

    def hook(self, module: nn.Module | None) -> None:
        """Removes any earlier hooks, and hooks every part of `module` that has parameters."""
        self.remove()
        while self._hooks:
            self._hooks.pop().remove()
        self._held, self._by_parameters = {}, {}
        for part in () if module is None else module.modules():
            if held := frozenset(map(id, part.parameters())):
                self._held[id(part)] = held
                # A backward pass that fails, or a signal handler, may come before a save.
                self._hooks += [CallWrapper(part, self._call), HiddenHook(save_hooks(part), self.remove)]

    @torch.inference_mode(False)
    def use(self, tensors: Collection[LocalTensor]) -> None:
        """Makes room for the offsets of just these, as they lie now. It leaves out any that another optimizer has."""
        ours = set(map(id, self._sums.values()))
        theirs = {key for key, sums in look_ahead_values.items() if id(sums) not in ours}
        tensors = [local for local in tensors if id(local.tensor) not in theirs]
        if self._generation == self._bases.generation and self.offsets.keys() == set(tensors):
            return
        for key in set(look_ahead_values) - theirs:
            look_ahead_values.pop(key, None)
        old, self.offsets, self._by_parameters, self._computed = self.offsets, {}, {}, None
        self._generation = self._bases.generation
        for local in tensors:
            kind = torch.bfloat16 if local.stored is torch.float32 else local.stored
            self.offsets[local] = (
                old[local] if local in old else torch.zeros(local.spec.shape, dtype=kind, device="cpu")
            )
        kept = ((local, sums) for local, sums in self._sums.items() if local in self.offsets)
        self._sums = {local: sums for local, sums in kept if _lie_the_same(sums, local.data)}
        storages: dict[int, Tensor] = {}  # weights that share a storage, as cuDNN wants an RNN's to, go on doing so
        for local in self.offsets.keys() - self._sums.keys():
            data, storage = local.data, local.data.untyped_storage()
            if storage.data_ptr() not in storages:
                storages[storage.data_ptr()] = data.new_empty(storage.nbytes() // data.element_size())
            room = storages[storage.data_ptr()].view(data.dtype)
            self._sums[local] = room.as_strided(data.shape, data.stride(), data.storage_offset())
        look_ahead_values.update({id(local.tensor): sums for local, sums in self._sums.items()})

    def _sums_of(self, parameters: Parameters) -> _Sums:
        if parameters not in self._by_parameters:
            tensors = (each for each in self.offsets if id(each.tensor) in parameters)
            self._by_parameters[parameters] = _Sums([(each, self.offsets[each], self._sums[each]) for each in tensors])
        return self._by_parameters[parameters]

    @runs_eagerly
    def _call(self, module: nn.Module, forward: Callable[..., Any], args: Any, keywords: Any) -> Any:
        if self._in_forward or not torch_internals.call_eagerly(self._before_forward, module):
            return forward(*args, **keywords)
        try:
            result = forward(*args, **keywords)
        finally:
            torch_internals.call_eagerly(self.remove)
        torch_internals.call_eagerly(self._hook_backward, result)
        return result

    def _before_forward(self, module: nn.Module) -> bool:
        """Returns whether this call has the look-ahead until it ends."""
        if self._swapped:
            if torch_internals.in_backward():  # it is being recomputed
                return False
            self.remove()
        held = self._held[id(module)]
        if not (module.training and (torch.is_grad_enabled() or torch_internals.may_be_recomputed())):
            self._evaluated |= held - self.ahead
            return False
        if self._evaluated and not self._evaluated.isdisjoint(held):
            held &= self.ahead
        if not held or torch_internals.in_transform() or torch_internals.is_recording():
            return False
        self.ahead = self.ahead | held if self.ahead else held  # the same object is quicker to compare
        self._computed = None  # the script may have edited the weights since the last call
        self._swap_in(held)
        self._in_forward = True
        return True

    def _swap_in(self, parameters: Parameters) -> None:
        sums = self._sums_of(parameters)
        if sums.have_moved() or self._generation != self._bases.generation:  # as by `p.data = p.data.clamp(...)`
            self._bases.rebind()
            self.use(list(self.offsets))
            sums = self._sums_of(parameters)
        if sums is not self._computed:
            sums.compute()
        self._computed = self._swapped = sums
        sums.swap_in()

    def _hook_backward(self, result: object) -> None:
        for each in (result,) if type(result) is Tensor else torch_internals.leaves(result):
            if isinstance(each, Tensor) and (node := each.grad_fn):
                node.register_prehook(self._backward_hook)

    def _before_backward(self, _: object) -> None:
        if self.ahead and not self._swapped:
            torch_internals.after_backward(_AfterBackward(self.remove))
            self._swap_in(self.ahead)

    def remove(self, *_: object) -> None:
        """Gives the parameters their true weights back."""
        self._in_forward = False
        if sums := self._swapped:
            self._computed = None if sums.swap_out() else sums
            self._swapped = None

    def after_step(self) -> None:
        self.ahead, self._computed = NO_PARAMETERS, None
        self._evaluated.clear()


def _lie_the_same(some: Tensor, others: Tensor) -> bool:
    return _is_alike(some, others) and some.stride() == others.stride()
