"""The look-ahead of `staleness="auto"`: gradients are taken where the weights are expected to be when they arrive.

A push's reply has the true weights, and an offset for each element. The parameters point at the sums of the two only
during a module's forward pass for training, and during the backward pass through it. A tensor that no such call has
used gets no offsets, and the server takes a Nesterov step for it instead.

Between two steps, a parameter's first call decides where all its gradients are taken. So a policy that has acted on the
true weights is differentiated there too, without which it collapses.

A parameter never looks ahead if forward passes edit it, as BinaryConnect's do, or if another thread evaluates it.
Either would take the sums for the weights. Its first pass has offsets of zero, so that finding an edit does no harm.
"""

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hogwild.engine.calls import bases as kernels
from hogwild.protocol.entries import READ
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

    def swap_out(self, may_wait: bool) -> dict[LocalTensor, tuple[Tensor, Tensor]]:
        """Edits that the pass has made, as `max_norm` does, go to the true weights.

        Returns the edited ones, each with its sums and its true weights from before. It asks a GPU which those are only
        if it `may_wait`.
        """
        assigned = {}
        for parameter, true, pointer, sums, sums_at in self._swaps:
            if (now := parameter.data_ptr()) not in (sums_at, pointer) and _is_alike(parameter, sums):
                assigned[id(parameter)], now = parameter.data, sums_at
            if now == sums_at:
                parameter.data = true
        torch.clear_autocast_cache()  # which has copies of the sums
        intact, edited = kernels.are_sums_intact(self._rows, self._split) and not assigned, {}
        for local, offsets, sums in self.staged if intact else self.tensors:
            given, true, left = _added(local.data, offsets), local.data, assigned.get(id(local.tensor), sums)
            changed = differing(left, given)
            values = torch.where(changed, true + (left - given), true)
            if left is not sums or ((may_wait or changed.is_cpu) and changed.any()):
                sums.copy_(true)  # the script may have kept this tensor, to put it back
                edited[local] = given, true.clone()
            true.copy_(values)
        return edited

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
        self._tried: set[int] = set()  # those that have had their first pass
        self._excluded = NO_PARAMETERS  # those that never look ahead
        self._is_first_pass = False
        self._edited: dict[LocalTensor, tuple[Tensor, Tensor]] = {}  # by a pass since the last step
        self._lock, self._training_thread = threading.RLock(), 0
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
                self._held[id(part)] = held - self._excluded
                # A backward pass that fails, or a signal handler, may come before a save.
                self._hooks += [CallWrapper(part, self._call), HiddenHook(save_hooks(part), self.remove)]

    @torch.inference_mode(False)
    def use(self, tensors: Collection[LocalTensor]) -> None:
        """Makes room for the offsets of just these, as they lie now. It leaves out any that another optimizer has."""
        ours = set(map(id, self._sums.values()))
        theirs = {key for key, sums in look_ahead_values.items() if id(sums) not in ours}
        tensors = [
            local for local in tensors if id(local.tensor) not in theirs and id(local.tensor) not in self._excluded
        ]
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
        is_nested = self._in_forward and self._training_thread == threading.get_ident()
        if is_nested or not torch_internals.call_eagerly(self._before_forward, module):
            return forward(*args, **keywords)
        try:
            result = forward(*args, **keywords)
        finally:
            torch_internals.call_eagerly(self.remove)
        torch_internals.call_eagerly(self._hook_backward, result)
        return result

    def _before_forward(self, module: nn.Module) -> bool:
        """Returns whether this call is a training pass, which `remove` must end."""
        if self._swapped and torch_internals.in_backward():  # it is being recomputed
            return False
        with self._lock:
            if module.training and (torch.is_grad_enabled() or torch_internals.may_be_recomputed()):
                return not self._in_forward and self._before_training(self._held[id(module)])
            self.remove()
            if self._training_thread not in (0, threading.get_ident()):
                self._exclude(self._held[id(module)])
            self._evaluated |= self._held[id(module)] - self.ahead
            return False

    def _before_training(self, held: Parameters) -> bool:
        if self._swapped:
            self.remove()
        if torch_internals.in_transform() or torch_internals.is_recording():
            return False
        if untried := held - self._tried:
            self._tried, self._is_first_pass = self._tried | untried, True
            self._bases.rebind()
            dense = (local for local in self._bases.tensors if local.group != READ and not local.by_rows)
            self.use({*self.offsets, *(local for local in dense if id(local.tensor) in untried)})
            for local in (local for local in self.offsets if id(local.tensor) in untried):
                self.offsets[local].zero_()
        if self._evaluated and not self._evaluated.isdisjoint(held):
            held &= self.ahead
        if not held:
            return False
        self.ahead = self.ahead | held if self.ahead else held  # the same object is quicker to compare
        self._computed = None  # the script may have edited the weights since the last call
        self._swap_in(held)
        self._in_forward, self._training_thread = True, threading.get_ident()
        return True

    def _exclude(self, parameters: Parameters) -> None:
        if parameters:
            self._excluded, self.ahead = self._excluded | parameters, self.ahead - parameters
            self._held = {module: held - parameters for module, held in self._held.items()}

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
        with self._lock:
            if self.ahead and not self._swapped:
                torch_internals.after_backward(_AfterBackward(self.remove))
                self._swap_in(self.ahead)

    def remove(self, *_: object) -> None:
        """Gives the parameters their true weights back."""
        self._in_forward = False
        with self._lock:
            if sums := self._swapped:
                edited = sums.swap_out(may_wait=self._is_first_pass)
                self._computed, self._swapped, self._is_first_pass = None if sums.staged else sums, None, False
                if edited:
                    self._exclude(frozenset(id(local.tensor) for local in edited))
                    self.use(list(self.offsets))  # which leaves their sums to the script
                    self._edited |= edited
            elif self._edited:  # the script may have kept a copy of the sums, and put that back
                for local, (sums_then, true) in self._edited.items():
                    if _is_alike(now := local.tensor.data, true):
                        now.copy_(torch.where(differing(now, sums_then), now, true))

    def after_step(self) -> None:
        self.ahead, self._computed = NO_PARAMETERS, None
        self._evaluated.clear()
        self._edited.clear()


def _lie_the_same(some: Tensor, others: Tensor) -> bool:
    return _is_alike(some, others) and some.stride() == others.stride()
