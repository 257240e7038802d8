"""A tensor of the user's model, beside a copy that holds its shared values.

The courier may be writing to that copy at any time in an exchange. Only the user's thread touches the rest.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from hogwild.protocol.errors import HogwildError
from hogwild.worker.replica.baselines import fingerprint
from hogwild.worker.torch_internals import mark_edited, version_of

_KEPT = 0.25  # of the part of its change that the server did not take. The others are about to push much the same


def _on_cpu(values: Tensor) -> Tensor:
    return values.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _wide_type(values: Tensor) -> torch.dtype:
    return torch.promote_types(values.dtype, torch.float32)


def _wide(values: Tensor) -> Tensor:
    return values.to(_wide_type(values))


def _digest(values: Tensor) -> int:
    if values.is_cpu:
        return fingerprint(values)
    bits = values.detach().contiguous().view(-1).view(torch.int16 if values.element_size() > 1 else torch.int8)
    return int(bits.sum())


def surely(change: Callable[[], None]) -> None:
    """For one that may be repeated, and must not be left half made by Ctrl-C."""
    try:
        change()
    except BaseException:
        change()
        raise


class Pair:
    """A trained tensor's *change* is pushed. Any other is copied whole when it changes, and the last writer wins."""

    def __init__(self, own: Tensor, paths: tuple[str, ...], is_buffer: bool) -> None:
        self.own, self.paths, self.is_buffer = own, paths, is_buffer
        self.shared: Tensor = _on_cpu(own) if is_buffer else nn.Parameter(_on_cpu(own), requires_grad=False)
        self.habitual = False  # the loop edits it between steps
        self.before_load: Tensor | None = None  # what it held, while it holds loaded values
        self._start: Tensor | None = None  # of a trained one: what its change is measured from
        self._target: Tensor | None = None  # what that is about to become
        self._differs_by_rounding, self._sent_print = False, 0  # whether its start does, from the values last sent
        self._agreed = _digest(own), fingerprint(self.shared)
        self.note_values()

    @property
    def is_trained(self) -> bool:
        return self._start is not None

    def start_training(self) -> None:
        self.give()
        self._start = _on_cpu(self.own)
        self.shared.requires_grad_().grad_dtype = None  # a half-precision tensor's change is sent in float32

    # Edits between steps.

    def note_values(self) -> None:
        if not self.is_buffer:
            self._noted = version_of(self.own), fingerprint(self.own) if self.own.is_cpu else None

    def is_edited(self, thorough: bool = True) -> bool:
        """Since `note_values`. Only a `thorough` look sees an edit through `.data`, and on a GPU it would stall."""
        version, digest = self._noted
        is_touched = version_of(self.own) != version
        if (is_touched or thorough) and digest is not None and self.own.is_cpu:
            return fingerprint(self.own) != digest
        return is_touched

    def note_load(self) -> None:
        if self.before_load is None:
            self.before_load = _on_cpu(self.own)

    def forget_load_if_undone(self) -> None:
        """As when weights are swapped out for an evaluation, and back."""
        if self.before_load is not None and torch.equal(self.before_load, self.own.detach().to(self.before_load)):
            self.before_load = None
            self.note_values()

    def undo_load(self) -> None:
        if self.before_load is not None:
            self._write(self.before_load)
            self.before_load = None

    # Whole values.

    @property
    def has_news(self) -> bool:
        """For one that is not trained, or not yet."""
        return _digest(self.own) != self._agreed[0]

    @property
    def fits(self) -> bool:
        return self.own.shape == self.shared.shape

    def _check_shape(self) -> None:
        if not self.fits:
            raise HogwildError(
                f"{self.name!r} is now of shape {list(self.own.shape)}, but is shared as {list(self.shared.shape)}."
                " Make that change before making LocalSteps, or close this one and make another, with a new name="
            )

    @property
    def name(self) -> str:
        return self.paths[0] if self.paths else "a parameter outside the model"

    def give(self, always: bool = False) -> None:
        if (digest := _digest(self.own)) == self._agreed[0] and not always:
            return
        if self.is_buffer and (self.own.shape, self.own.dtype) != (self.shared.shape, self.shared.dtype):
            self.shared = _on_cpu(self.own)
        else:
            self._check_shape()
            self.shared.detach().copy_(self.own.detach())
        self._agreed = digest, fingerprint(self.shared)

    def take_news(self) -> None:
        """Unless it has changed here too."""
        if fingerprint(self.shared) != self._agreed[1] and not self.has_news:
            self.take_all()

    def take_all(self) -> None:
        """Drops whatever has not been sent."""
        shared = self.shared.detach()

        def take() -> None:
            if self.fits:
                self._write(shared)
            if self.is_trained:
                self._start, self._target = shared.to(self.own.dtype, copy=True), None
            self._agreed = _digest(self.own), fingerprint(shared)
            self.before_load, self._differs_by_rounding = None, False

        surely(take)

    def take_all_under_load(self) -> None:
        """The loaded values stay."""
        self.before_load = self.shared.detach().to(self.own.dtype, copy=True)
        self._start, self._target = self.before_load.clone(), None

    def _write(self, values: Tensor) -> None:
        own = self.own.data
        if not torch.equal(values := values.to(own), own):
            with torch.inference_mode(own.is_inference()):
                own.copy_(values)
            if self.is_trained:  # as torch's optimizers do, so that a backward pass through old weights fails
                mark_edited([self.own])
        self.note_values()

    # Changes.

    @property
    def is_unsent(self) -> bool:
        """Whether it has any change, beyond a rounding that the server made."""
        now, change = self.measure()
        return bool(change.any()) and (not self._differs_by_rounding or fingerprint(now) != self._sent_print)

    def measure(self) -> tuple[Tensor, Tensor]:
        """Its values, and its change with a gradient's sign."""
        assert self._start is not None
        self._check_shape()
        now = _on_cpu(self.own) if self.before_load is None else self.before_load.clone()
        return now, (_wide(self._start.to(now.dtype)) - now).to(_wide_type(self.shared))

    def start_from(self, now: Tensor, change: Tensor) -> None:
        """Once what `measure` gave is on its way. Safe to repeat."""
        if self._start is not now:
            target = None if self._target is None else self._target - change
            self._start, self._target, self._differs_by_rounding = now, target, False

    def unsend(self, change: Tensor) -> None:
        assert self._start is not None
        self._start = (self._start + change).to(self._start.dtype)
        self._target = None if self._target is None else self._target + change

    def hear(self, change: Tensor, weight: float) -> None:
        """After `change` has been applied with that weight. The model stays as it is until `move`."""
        assert self._start is not None
        shared = self.shared.detach()
        if weight == 1 and self._is_only_rounded(shared, change):
            # So a lone worker's steps stay torch's, bit for bit. The rounding is sent with its next change.
            self._sent_print = self._sent_print if self._differs_by_rounding else fingerprint(self._start)
            self._start, self._target, self._differs_by_rounding = shared.to(self._start.dtype, copy=True), None, True
        else:
            self._target = torch.add(_wide(shared), change, alpha=-_KEPT * (1 - weight))

    def _is_only_rounded(self, shared: Tensor, change: Tensor) -> bool:
        assert self._start is not None
        kind = torch.finfo(change.dtype)
        return bool(((shared - self._start).abs() <= kind.eps * (change.abs() + shared.abs()) + kind.tiny).all())

    def move(self) -> None:
        """To where the last reply says, with the steps made since on top."""
        if self._target is None or self._start is None or self.before_load is not None:
            return
        start, own = self._target.to(self.own.dtype), self.own.detach()
        values = _wide(own) - self._start.to(own) + start.to(own.device)

        def move() -> None:
            self._write(values)
            self._start, self._target = start, None

        surely(move)

    @property
    def is_rounded_on_the_server(self) -> bool:
        return (
            self._differs_by_rounding and self.before_load is None and not torch.equal(_on_cpu(self.own), self.shared)
        )

    def take_pulled(self) -> None:
        """When all its steps have been sent."""
        assert self._start is not None
        if not (self._differs_by_rounding and torch.equal(self._start.to(self.shared.dtype), self.shared.detach())):
            self.take_all()
