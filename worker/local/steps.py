"""`LocalSteps`, and when its exchanges happen."""

import collections
import contextlib
import functools
import gc
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NoReturn, Unpack

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hogwild.protocol.errors import HogwildError, UnreachableError
from hogwild.protocol.messages import check_tag
from hogwild.worker import stage
from hogwild.worker.client.model import FROM_A_HANDLER
from hogwild.worker.local.changes import Changes
from hogwild.worker.local.courier import Courier
from hogwild.worker.local.dispatches import Dispatches
from hogwild.worker.local.exchanges import Exchanges
from hogwild.worker.local.mirror import Mirror, trained_by
from hogwild.worker.local.outer import Outer
from hogwild.worker.local.pairs import Pair
from hogwild.worker.local.rounds import Rounds
from hogwild.worker.local.settings import ServerOptions, Settings, check_model, check_options, optimizers_in
from hogwild.worker.local.strangers import Strangers
from hogwild.worker.optim import lifetime
from hogwild.worker.optim.progress import checked_report
from hogwild.worker.torch_internals import call_uncompiled, is_inside_a_step

_STOP_POLL_SECONDS, _STOP_PATIENCE_SECONDS = 0.5, 0.01

_open: "weakref.WeakSet[LocalSteps]" = weakref.WeakSet()


def _collect_abandoned(besides: int) -> bool:
    """One from a cell's last run would go on counting as a worker. Returns whether there was one."""
    if (before := len(_open)) > besides:
        gc.collect()
    return len(_open) < before


class LocalSteps(lifetime.Closable):
    """Lets torch optimizers step in this worker, and exchanges the change in the weights after every `every` steps.

    It hooks the optimizers, so the loop stays as it is. See docs/local-steps.md.
    """

    _started_by = ""  # from `start_again`, if the caller has done that itself
    _is_quiet = False  # about resuming

    def __init__(
        self, model: nn.Module, optimizers: Optimizer | Iterable[Optimizer], every: int = 25, overlap: bool = False,
        compress: Literal["int8"] | None = None, *, outer_lr: float = 1.0, outer_momentum: float = 0.0,
        **options: Unpack[ServerOptions],
    ) -> None:  # fmt: skip
        self._is_open = False
        if not isinstance(model, nn.Module):
            kind = type(model).__name__
            raise ValueError(f"LocalSteps takes an nn.Module, not a {kind}; put several in an nn.ModuleDict")
        self._settings = Settings(every, overlap, outer_lr, outer_momentum)
        check_options(sharing := {**options, "compress": compress})
        self._optimizers = optimizers_in(optimizers)
        self._take_over(options.get("fresh", False))
        self._lock, self._is_busy = threading.RLock(), False
        self._postponed = collections.deque[Callable[[], object]]()  # what signal handlers have asked for
        self._rounds = Rounds(every, len(self._optimizers))
        self._in_mid_step: set[int] = set()
        self._waited, self._closes_after_step = 0.0, False
        with torch.inference_mode(False):
            self._mirror = mirror = Mirror(model, self._optimizers)
            check_model(mirror.trained)
            outer = Outer(mirror.module, mirror.trained, self._settings, sharing, self._started_by, self._is_quiet)
            self._outer = outer
            self._courier = Courier()
            self._dispatches = Dispatches(outer, self._courier)
            self._exchanges = Exchanges(mirror, outer, self._courier, self._optimizers, self._rounds)
            self._changes = Changes(model, mirror, outer, self._exchanges, self._after_load)
            for pair in mirror.pairs:
                pair.take_all()
        self._handles = []
        for number, optimizer in enumerate(self._optimizers):
            self._handles += [
                optimizer.register_step_pre_hook(functools.partial(self._hook, self._before_step, number)),
                optimizer.register_step_post_hook(functools.partial(self._hook, self._after_step, number)),
            ]
        self._strangers = Strangers(mirror, self._is_wrapped_or_inside)
        _open.add(self)
        self._is_open = True
        lifetime.hand_over(outer, self)

    def _is_wrapped_or_inside(self, optimizer: Optimizer) -> bool:
        return bool(self._in_mid_step) or any(optimizer is each for each in self._optimizers)

    def _take_over(self, fresh: bool) -> None:
        """From any other that trains the same tensors, as when a cell is run again."""
        _collect_abandoned(besides=0)
        ours = {id(each) for optimizer in self._optimizers for each in trained_by(optimizer)}
        for earlier in list(_open):
            if any(id(pair.own) in ours for pair in earlier._mirror.trained):  # noqa: SLF001 (its own class)
                with contextlib.suppress(HogwildError) if fresh else contextlib.nullcontext():
                    if not fresh and earlier._outer.usable:  # noqa: SLF001
                        earlier._changes.settle_loads()  # noqa: SLF001
                    earlier._close(asked=not fresh, failed=fresh)  # noqa: SLF001

    @contextlib.contextmanager
    def _session(self) -> Iterator[None]:
        self._outer.check_usable()
        with self._lock, torch.inference_mode(False):
            if self._is_busy:
                raise HogwildError(FROM_A_HANDLER)
            try:
                self._is_busy = True
                yield
            finally:
                self._is_busy = False
                while self._postponed:
                    self._postponed.popleft()()

    def _postpones(self, call: Callable[[], object]) -> bool:
        """Whether this has come in the middle of another call, as a signal handler's does. It then runs after that."""
        with self._lock:
            if self._is_busy:
                self._postponed.append(call)
            return self._is_busy

    # The hooks.

    def _hook(self, method: Callable[[int], None], optimizer: int, *_: Any) -> None:
        if self._is_open:
            began = time.monotonic()
            call_uncompiled(method, optimizer)
            self._waited += time.monotonic() - began

    def _before_step(self, optimizer: int) -> None:
        with self._session():
            if not self._changes.begun and _collect_abandoned(besides=1):  # this one has since taken its variable
                self._changes.offer()
                self._outer.pull()
                self._changes.take_shared()
            self._changes.before_step(optimizer)
            self._in_mid_step.add(optimizer)

    def _after_step(self, optimizer: int) -> None:
        """A tensor moves only just after its own optimizer's step, when no backward pass can still need it."""
        if optimizer not in self._in_mid_step:  # a subclass has called its parent's step(), which was counted
            return
        with self._session():
            for pair in self._mirror.of_optimizer[optimizer]:
                pair.note_values()
            self._in_mid_step.discard(optimizer)
            if (is_due := self._rounds.note(optimizer)) or self._exchanges.has_reply:
                self._exchanges.land()
                self._move(optimizer)
            if is_due and self._rounds.steps:  # a refusal may just have undone them
                stage.note_step()
                self._changes.follow()
                self._exchanges.send()
                if not self._settings.overlap:
                    self._exchanges.land()
            self._move(optimizer)
            if not self._exchanges.is_under_way:
                self._dispatches.keep_in_touch()
        if self._closes_after_step:
            self.close()

    def _move(self, optimizer: int) -> None:
        for pair in self._mirror.of_optimizer[optimizer] + self._mirror.of_none:
            pair.move()

    def _after_load(self, *_: Any) -> None:
        if self._outer.usable and not self._changes.begun:
            with self._session():
                self._changes.offer()

    def _send_the_rest(self, held_back: Iterable[Pair] = (), touch_model: bool = True) -> bool:
        """With no exchange under way. Returns whether there was anything to push."""
        mirror, spared = self._mirror, set(held_back)
        parameters = (pair for pair in mirror.trained + mirror.frozen if pair not in spared)
        edits = (pair.is_unsent if pair.is_trained else pair.has_news for pair in parameters)
        if pushes := self._rounds.steps > 0 or any(edits):
            self._exchanges.send(spared)
            self._exchanges.land(touch_model)
        else:
            mirror.give(mirror.buffers)
        self._dispatches.flush()
        return pushes

    # What the script calls.

    def sync(self) -> None:
        """Exchanges now, waits for the reply, and starts a new round."""
        self._catch_up(exactly=False)

    def pull(self) -> None:
        """Sends the steps made since the last exchange, and takes the exact shared weights."""
        self._catch_up(exactly=True)

    def _catch_up(self, exactly: bool) -> None:
        with self._session():
            if not self._changes.begun:
                self._changes.offer()
                self._dispatches.flush()
                self._outer.pull()
                return self._changes.take_shared()
            self._changes.follow()
            self._changes.settle_loads()
            if not self._send_the_rest() or exactly:
                self._outer.pull()
            return self._changes.take_shared()

    def publish(self) -> None:
        """Replaces the shared weights with this worker's."""
        with self._session():
            self._changes.publish()
            self._rounds.start_next()

    @property
    def version(self) -> int:
        """Changes applied to this model by all workers, as of the last reply."""
        return self._outer.version

    @property
    def transport(self) -> str:
        """The transport in use, to the first shard."""
        return self._outer.transport

    @property
    def waited(self) -> float:
        """The seconds that it has added to this worker's steps, mostly in exchanges."""
        return self._waited

    def report(self, **values: float | Tensor) -> None:
        """Sends metrics, for `hogwild status`, Prometheus and TensorBoard. With `overlap` it does not wait."""
        if not self._settings.overlap:
            return self._outer.report(**values)
        self._outer.check_usable()
        return self._dispatches.post(checked_report({}, {name: [value] for name, value in values.items()}, {}))

    def stop(self) -> None:
        """Ends the run: `stopped` becomes true for every worker of this model."""
        self._outer.stop()

    @property
    def stopped(self) -> bool:
        """Whether any worker has called `stop()`. With `overlap` it waits only a moment for the server's answer."""
        if not (self._settings.overlap and self._outer.usable):
            return self._outer.stopped
        if not self._outer.has_heard_of_stop:
            self._dispatches.keep_in_touch(_STOP_POLL_SECONDS, _STOP_PATIENCE_SECONDS)
        return self._outer.has_heard_of_stop

    def checkpoint(self, tag: str | None = None) -> None:
        """Sends the steps made since the last exchange, and returns once the server has them on disk."""
        if tag is not None:
            check_tag(tag)
        if not self._postpones(functools.partial(self.checkpoint, tag)):
            with self._session():
                self._send_leftovers(asked=True)
                self._outer.checkpoint(tag)

    def _send_leftovers(self, asked: bool, touch_model: bool = True) -> list[Pair]:
        """Returns the tensors that it has held back."""
        if self._changes.begun:
            self._exchanges.land(touch_model)
            held_back = self._changes.leftovers(asked, self._in_mid_step)
            self._send_the_rest(held_back, touch_model)
            return held_back
        self._changes.warn_if_stepped_by_another()
        if asked and not self.version:
            self._changes.offer()
        self._dispatches.flush()
        return [pair for pair in self._mirror.pairs if pair.has_news]

    def close(self) -> None:
        """Sends the last steps, takes the exact shared weights, and leaves. The optimizers are then plain again."""
        if not self._postpones(self.close):
            # A signal handler's call may come inside a step.
            self._closes_after_step = bool(self._in_mid_step) and is_inside_a_step()
            if not self._closes_after_step:
                self._close(asked=True, failed=False)

    def _close(self, asked: bool, failed: bool) -> None:
        """Unless it is `asked` to, it leaves the model as it is: the script may be long done with this object."""
        if not (self._is_open and self._outer.usable):
            return
        if self._postpones(functools.partial(self._close, asked, failed)):
            return
        with self._session():
            try:
                if not asked:
                    self._outer.hurry()
                held_back = self._send_leftovers(asked, touch_model=asked)
                if asked:
                    self._outer.pull()
                    self._changes.take_shared(held_back)
                    self._changes.make_exact(held_back)
            except UnreachableError as error:
                if asked:
                    raise
                warnings.warn(f"closing without sending the last steps: {error}", stacklevel=2)
            finally:
                self._leave(asked, failed)

    def _leave(self, asked: bool, failed: bool) -> None:
        self._is_open = False
        self._postponed.clear()
        _open.discard(self)
        self._strangers.stop()
        if not is_inside_a_step():  # torch fails if its hooks change while it calls them. Until then they do nothing
            self._strangers.remove_spent_hooks()
            for handle in self._handles:
                handle.remove()
        self._changes.remove_hooks()
        try:
            self._outer.hurry()
            self._outer.leave(self, asked, failed)
        finally:
            self._courier.close()

    def __del__(self) -> None:
        if not getattr(self, "_is_open", False) or sys.is_finalizing():
            return
        if self._courier.is_calling:  # the collector may run anywhere, and closing waits for that thread
            return threading.Thread(target=self.__del__).start()
        with contextlib.suppress(HogwildError):
            return self._close(asked=False, failed=False)

    def __getstate__(self) -> NoReturn:
        raise HogwildError(
            "LocalSteps belongs to the process that made it, and cannot be pickled or copied: build it in the child,"
            " with the server's address. It has no state to save beyond the model's and the optimizers'"
        )
