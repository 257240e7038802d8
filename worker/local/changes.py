"""What local steps have done to one trained tensor since it was last sent.

Its base copy holds it as of the last step, so an edit that has been made since is no part of the change.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hogwild.engine.calls import merging
from hogwild.protocol.edits import MERGE, Change
from hogwild.worker.client.tasks import despite_interrupts
from hogwild.worker.replica.edits import change_between, is_weight_decay
from hogwild.worker.replica.tensor import LocalTensor, differing
from hogwild.worker.torch_internals import mark_edited


def _on_cpu(values: Tensor) -> Tensor:
    return values.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _wide(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


class Measured(NamedTuple):
    now: Tensor
    change: Tensor  # with a gradient's sign
    edited: Tensor | None  # the elements whose change is merged as an edit, and not averaged
    edit: Change | None

    @property
    def gradient(self) -> Tensor:
        return self.change if self.edited is None else self.change.masked_fill(self.edited, 0)

    def without_edit(self) -> "Measured":
        return Measured(self.now, self.gradient, None, None)


class LocalChange:
    def __init__(self, local: LocalTensor) -> None:
        self.local = local
        self.reset()

    def reset(self) -> None:
        """Starts again from the base copy, which must hold the shared values."""
        self._start = _on_cpu(self.local.base)  # what the change is measured from
        self.shared = self._start.to(self.local.stored, copy=True)  # as last received. An exchange writes to it
        self._target: Tensor | None = None  # what the start is about to become
        self._edited: Tensor | None = None
        self.is_rounded = False  # the server has all of its steps, but for rounding

    def note_edit(self) -> None:
        """Marks the edited elements, before the base copy takes them. Weight decay counts as a part of the step."""
        now, base = self.local.data, self.local.base
        if not is_weight_decay(base, now):
            edited = differing(now, base).cpu()
            self._edited = edited if self._edited is None else edited | self._edited

    def note_load(self) -> None:
        """Drops what the steps had done to the loaded elements. Called before the load is sent."""
        loaded, now = differing(self.local.data, self.local.base).cpu(), self.local.data.cpu()
        for values in (self._start, self.shared, self._target):
            if values is not None:
                values.copy_(torch.where(loaded, now.to(values.dtype), values))
        self._edited = None if self._edited is None else self._edited & ~loaded

    @property
    def is_unsent(self) -> bool:
        return not self.is_rounded and not torch.equal(self._start, self.local.base.to(self._start))

    def measure(self, as_edit: bool = False) -> Measured:
        now, edit = _on_cpu(self.local.base), None
        start, edited = self._start.to(now.dtype), self._edited
        if as_edit or edited is not None:
            edited = differing(now, start) if as_edit or edited is None else differing(now, start) & edited
            edit = change_between(self.local, start, now, edited, MERGE)
        return Measured(now, (_wide(start) - now).to(self.local.stored), edited, edit)

    def start_from(self, sent: Measured) -> None:
        """Measures the next change from the end of the one that has been sent. Safe to repeat."""
        if self._start is not sent.now:
            target = None if self._target is None else self._target - sent.change
            self._start, self._target, self._edited, self.is_rounded = sent.now, target, None, False

    def unsend(self, sent: Measured) -> None:
        self._start = (self._start + sent.change).to(self._start.dtype)
        self._target = None if self._target is None else self._target + sent.change
        if sent.edited is not None:
            self._edited = sent.edited if self._edited is None else self._edited | sent.edited

    def take_reply(self, sent: Measured, weight: float, is_latest: bool) -> None:
        """Notes that `sent` has been applied with that weight. The model stays as it is until `move`."""
        kind, shared = torch.finfo(sent.change.dtype), self.shared
        if (
            weight == 1
            and ((shared - self._start).abs() <= kind.eps * (sent.change.abs() + shared.abs()) + kind.tiny).all()
        ):
            # So a lone worker's steps stay torch's, bit for bit. The rounding is sent with its next change.
            self._start, self._target, self.is_rounded = shared.to(self._start.dtype, copy=True), None, is_latest
        else:
            self._target = shared.clone()

    @property
    def has_reply(self) -> bool:
        return self._target is not None

    def move(self) -> None:
        """Gives the tensor the reply's values, plus the steps and edits made since."""
        assert self._target is not None
        local, start = self.local, self._target.to(self.local.data.dtype)
        old, new = self._start.to(local.data), start.to(local.data.device)
        data, base = (self._on_top(values, old, new) for values in (local.data, local.base))

        def move() -> None:
            local.write(data)
            local.base.copy_(base)
            mark_edited([local.tensor])  # as torch's optimizers do, so that a backward pass through old weights fails
            self._start, self._target = start, None

        despite_interrupts(move)

    def _on_top(self, values: Tensor, old: Tensor, new: Tensor) -> Tensor:
        """Edits are merged as a server would merge them, since `new` may have the same ones from another worker."""
        moved = _wide(values) - old + new
        if self._edited is None:
            return moved
        edited, merged = self._edited.to(values.device) & differing(values, old), self.local.flatten(new).copy()
        merging.apply(change_between(self.local, old, values, edited, MERGE), merged)
        return torch.where(edited, torch.from_numpy(merged).view(values.shape).to(moved), moved)
