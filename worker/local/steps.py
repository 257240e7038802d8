"""`LocalSteps`, and when its exchanges happen."""

import contextlib
import functools
import gc
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, Unpack

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hogwild.protocol.entries import READ
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.messages import check_tag
from hogwild.protocol.model import ModelSpec
from hogwild.protocol.rules import OUTER_RULE, RULES, Options
from hogwild.worker import job
from hogwild.worker.client.model import FROM_A_HANDLER
from hogwild.worker.client.tasks import TaskThread
from hogwild.worker.hooks import Hook, KeepingHook
from hogwild.worker.local.exchanges import Exchanges
from hogwild.worker.local.reports import Reports
from hogwild.worker.local.settings import Settings, checked_options, optimizers_in
from hogwild.worker.local.termination import before_termination
from hogwild.worker.local.unwrapped import UnwrappedOptimizers
from hogwild.worker.optim import lifetime
from hogwild.worker.optim.hyperparameters import as_made
from hogwild.worker.optim.keywords import Keywords, ServerOptions
from hogwild.worker.optim.progress import checked_report
from hogwild.worker.optim.session import STOP_POLL_SECONDS, Session, SessionOwner
from hogwild.worker.replica.base_copies import Edited
from hogwild.worker.replica.structure import Groups, Structure, parameters_in
from hogwild.worker.replica.tensor import LocalTensor
from hogwild.worker.share import saves
from hogwild.worker.share.feed import Owner
from hogwild.worker.tables.placeholder import Placeholder
from hogwild.worker.torch_internals import call_uncompiled, is_inside_a_step

_STOP_PATIENCE_SECONDS = 0.01

_open: "weakref.WeakSet[LocalSteps]" = weakref.WeakSet()


def _collect_abandoned(besides: int) -> bool:
    """Closes any `LocalSteps` from a cell's last run, which would count as a worker. Returns whether there was one."""
    if (before := len(_open)) > besides:
        gc.collect()
    return len(_open) < before


def _close_all(then: Callable[[], None]) -> None:
    """Closes every `LocalSteps`, for a signal handler. One that is in the middle of a call finishes that first."""
    again = functools.partial(_close_all, then)
    if any(each._session.calls.postpones(again) for each in list(_open)):  # noqa: SLF001 (ours)
        return
    try:
        for each in list(_open):
            lifetime.close(each, asked=False, failed=True)
    finally:
        then()


def _trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [each for each in parameters_in(optimizer.param_groups) if each.requires_grad or each.grad is not None]


def _has_gradients(optimizer: Optimizer) -> bool:
    """Some scripts step with none before they load weights. torch.distributed.checkpoint gives zeros, and no rate."""
    pairs = ((group, each.grad) for group in optimizer.param_groups for each in group["params"])
    return any(gradient is not None and (group.get("lr", 1) != 0 or gradient.any()) for group, gradient in pairs)


class LocalSteps(SessionOwner):
    """Lets torch optimizers step in this worker, and exchanges the change in the weights after every `every` steps.

    It hooks the optimizers, so the loop stays as it is. See docs/local-steps.md.
    """

    _is_open = False

    def __init__(
        self, model: nn.Module, optimizers: Optimizer | Iterable[Optimizer], every: int = 25, overlap: bool = False,
        compress: Literal["int8"] | None = None, *, outer_lr: float = 1.0, outer_momentum: float = 0.0,
        **options: Unpack[ServerOptions],
    ) -> None:  # fmt: skip
        settings = Settings(every, overlap, outer_lr, outer_momentum)
        self._open(model, optimizers, settings, checked_options({**options, "compress": compress}))

    def _open(
        self, model: nn.Module, optimizers: Optimizer | Iterable[Optimizer], settings: Settings, keywords: Keywords
    ) -> None:
        if not isinstance(model, nn.Module):
            kind = type(model).__name__
            raise ValueError(f"LocalSteps takes an nn.Module, not a {kind}; put several in an nn.ModuleDict")
        self._settings, (self._optimizers, wrappers) = settings, optimizers_in(optimizers)
        self._take_over(keywords.fresh)
        self._lock = threading.RLock()
        self._in_mid_step: set[int] = set()
        self._hidden: list[tuple[Tensor, Tensor | None]] = []  # gradients, during a step that is to be dropped
        self._waited, self._closes_after_step, self._is_dropping = 0.0, False, False
        outer = {"outer_lr": settings.outer_lr, "outer_momentum": settings.outer_momentum}
        describe, made_with = functools.partial(self._describe, model), lambda: as_made(self._optimizers, outer)
        with torch.inference_mode(False):
            self._session = session = Session(describe, Hook(self._groups), keywords, made_with, self._as_owner())
            self._replica, self._policy, self._thread = session.replica, session.policy, TaskThread("hogwild-exchange")
            self._exchanges = Exchanges(session, settings, self._thread, self._optimizers, wrappers)
        self._reports = Reports(session, self._thread, self._exchanges.check_in)
        self._replica.around_reading = Hook(self._around_reading)
        self._keeper, self._handles = KeepingHook(model, self), []
        for number, optimizer in enumerate(self._optimizers):
            self._handles += [
                optimizer.register_step_pre_hook(functools.partial(self._hook, self._before_step, number)),
                optimizer.register_step_post_hook(functools.partial(self._hook, self._after_step, number)),
            ]
        self._unwrapped = UnwrappedOptimizers(self._replica, self._is_wrapped_or_inside)
        _open.add(self)
        before_termination(_close_all)
        self._is_open = True
        lifetime.opened(self, self._replica)

    def _as_owner(self) -> Owner:
        return Owner(
            optimizers=self._optimizers.copy, followed=Hook(self._followed), flush=Hook(self._flush),
            steps_ahead=self._settings.every * (1 + self._settings.overlap), catch_up=Hook(self._catch_up_with_others),
            discard=Hook(self._discard), land=Hook(self._land), before_edit=Hook(self._before_edit),
        )  # fmt: skip

    def _groups(self) -> Groups:
        """One group, of all that the optimizers train."""
        trained = {id(each): each for optimizer in self._optimizers for each in _trained_by(optimizer)}
        return [{"params": list(trained.values())}]

    def _describe(self, model: nn.Module, _: ModelSpec | None) -> Structure:
        groups, outer = self._groups(), Options(lr=1.0, momentum=self._settings.outer_momentum)
        held = {id(parameter): name for name, parameter in model.named_parameters()}
        for parameter in (trained := parameters_in(groups)):
            if isinstance(parameter, Placeholder):
                raise ValueError(
                    f"{held.get(id(parameter), 'a table')!r} lives on the servers, so no torch optimizer can step it."
                    " Give it to a hogwild optimizer, with a name= of its own, and leave it out of those that"
                    " LocalSteps wraps"
                )
        if trained and held.keys().isdisjoint(map(id, trained)):
            raise ValueError(
                "none of the optimizers' parameters is in this model; give LocalSteps the one that they train"
            )
        states = tuple(sorted(RULES[OUTER_RULE].states_needed(outer)))
        return Structure(model, groups, functools.partial(ModelSpec, OUTER_RULE, states=states), steps_locally=True)

    def _is_wrapped_or_inside(self, optimizer: Optimizer) -> bool:
        return bool(self._in_mid_step) or any(optimizer is each for each in self._optimizers)

    def _take_over(self, fresh: bool) -> None:
        """Closes any other that trains the same tensors, as when a cell is run again."""
        _collect_abandoned(besides=0)
        ours = set(map(id, parameters_in(self._groups())))
        for earlier in list(_open):
            if any(id(local.tensor) in ours for local in earlier._exchanges.changes):  # noqa: SLF001 (its own class)
                lifetime.close(earlier, asked=not fresh, failed=fresh)

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        """The session's own lock would not do, since the thread holds that during an exchange."""
        self._session.client.check_usable()
        if self._session.calls.is_in_a_call:
            raise HogwildError(FROM_A_HANDLER)
        with self._session.calls.enter(), self._lock, torch.inference_mode(False):
            self._replica.look_ahead.remove()
            yield

    # The hooks.

    def _hook(self, method: Callable[[int], None], optimizer: int, *_: Any) -> None:
        if self._is_open:
            began = time.monotonic()
            call_uncompiled(method, optimizer)
            self._waited += time.monotonic() - began

    def _before_step(self, optimizer: int) -> None:
        with self._call():
            self._update_structure()
            if self._policy.has_unshared_names:
                with self._session.call():
                    self._policy.share_names()
            self._share_pruning()
            if self._session.feed.edits.has_due_loads:
                self._exchanges.land()
                with self._session.call():
                    self._session.feed.share_loads()
            if not self._policy.begun:
                self._offer()
            self._share_edits_between_loops()
            self._is_dropping = not self._session.feed.note_step()
            if self._is_dropping:  # so that the optimizer's state does not have them
                self._hidden = [(each, each.grad) for each in _trained_by(self._optimizers[optimizer])]
                for parameter, _ in self._hidden:
                    parameter.grad = None
            self._exchanges.note_edits()
            self._session.feed.edits.note_step()
            self._in_mid_step.add(optimizer)

    def _share_edits_between_loops(self) -> None:
        """At once, since a worker that died with one in its change would not make it again."""
        if (edits := self._session.feed.edits).are_due and self._policy.begun:
            self._exchanges.land()
            with self._session.call():
                edits.share()

    def _before_edit(self, edited: Edited) -> None:
        for local in edited.keys() & self._exchanges.changes.keys():
            self._exchanges.changes[local].note_load()

    def _share_pruning(self) -> None:
        if pruned := self._policy.new_pruning():
            self._exchanges.land()
            with self._session.call():
                self._policy.share_pruning(pruned)

    def _update_structure(self) -> None:
        """Catches up with tensors that were added, renamed, replaced or unfrozen."""
        if not self._policy.is_unchanged(groups := self._groups()):
            self._exchanges.land()
            with self._session.call():
                self._policy.update_structure(groups)
        self._exchanges.track_trained()

    def _offer(self) -> None:
        has_collected = _collect_abandoned(besides=1)  # this one has since taken its variable
        self._exchanges.check_in()
        with self._session.call():
            self._policy.offer()
        first = self._session.client.shards[0]
        if has_collected or first.revision != first.known_revision:  # so the weights that it joined are old
            self._exchanges.pull(self._replica.pull)
        self._exchanges.reset()

    def _after_step(self, optimizer: int) -> None:
        """A tensor moves only just after its own optimizer's step, when no backward pass can still need it."""
        if optimizer not in self._in_mid_step:  # a subclass has called its parent's step(), which was counted
            return
        with self._call():
            exchanges, stepped = self._exchanges, self._tensors_of(optimizer)
            if not (self._policy.begun or self._is_dropping) and (
                _has_gradients(self._optimizers[optimizer]) or self._replica.bases.all_edited(stepped)
            ):
                self._policy.begin()
                self._session.feed.reseed()
            exchanges.after_step(stepped)
            self._in_mid_step.discard(optimizer)
            if self._is_dropping:
                while self._hidden:
                    parameter, gradient = self._hidden.pop()
                    parameter.grad = gradient
                exchanges.discard()
            elif self._policy.begun:
                self._count_step(optimizer, stepped)
        if self._closes_after_step:
            self.close()

    def _count_step(self, optimizer: int, stepped: list[LocalTensor]) -> None:
        exchanges = self._exchanges
        movable = {*stepped, *(local for local in exchanges.changes if local.group == READ)}  # or frozen since
        if (is_due := exchanges.rounds.note(optimizer)) or exchanges.has_reply:
            exchanges.land()
        if is_due and exchanges.rounds.steps:  # a refusal may just have undone them
            exchanges.move(movable)
            self._send()
            if not self._settings.overlap:
                exchanges.land()
        exchanges.move(movable)
        exchanges.schedule.advance(exchanges.rounds.steps)
        self._replica.look_ahead.after_step()
        if not exchanges.is_under_way:
            self._reports.keep_in_touch()

    def _tensors_of(self, optimizer: int) -> list[LocalTensor]:
        self._replica.bases.rebind_if_moved()  # its step may have replaced their `.data`
        found = map(self._replica.structure.find, parameters_in(self._optimizers[optimizer].param_groups))
        return [local for local in found if local in self._exchanges.changes]

    def _send(self) -> None:
        self._update_structure()
        if time.monotonic() > self._policy.outliner.due_at or self._replica.bases.has_unshared_a_buffer:
            with self._session.call():
                self._policy.outliner.send()
        self._exchanges.send()

    # For `share`.

    def _followed(self) -> list[LRScheduler]:
        return self._exchanges.schedule.followed.schedulers

    def _land(self) -> None:
        if self._exchanges.is_under_way:
            with self._lock, torch.inference_mode(False):
                self._exchanges.land()

    def _flush(self) -> None:
        if self._exchanges.rounds.steps or self._exchanges.is_under_way:
            self.sync()

    def _catch_up_with_others(self, always: bool = False) -> None:
        self._flush()
        with self._call(), self._session.call():
            is_behind = always or self._session.client.is_behind()
        if is_behind or any(change.has_reply for change in self._exchanges.changes.values()):
            self._catch_up(self._replica.pull, always=True)

    def _discard(self) -> None:
        with self._call():
            self._exchanges.discard()

    # What the script calls.

    def follow(self, scheduler: LRScheduler) -> LRScheduler:
        """From now on, steps `scheduler` once for each step of any worker. Do not step it yourself."""
        if not any(getattr(scheduler, "optimizer", None) is each for each in self._optimizers):
            raise ValueError("follow() takes a torch scheduler made for one of the wrapped optimizers")
        with self._call():
            self._exchanges.land()
            self._exchanges.schedule.follow(scheduler)
            self._exchanges.schedule.advance(self._exchanges.rounds.steps)
        return scheduler

    def sync(self) -> None:
        """Exchanges now, waits for the reply, and starts a new round."""
        self._catch_up(self._replica.pull, always=False)

    def pull(self) -> None:
        """Sends the steps made since the last exchange, and takes the exact shared weights."""
        self._catch_up(self._policy.pull, always=True)

    def _catch_up(self, pull: Callable[[], None], always: bool) -> None:
        with self._call():
            self._update_structure()
            if self._policy.begun:
                self._share_edits_between_loops()
                self._exchanges.catch_up(pull, always)
            else:
                self._exchanges.pull(self._policy.pull)
            self._exchanges.schedule.advance(self._exchanges.rounds.steps)
            self._reports.flush()

    @contextlib.contextmanager
    def _around_reading(self) -> Iterator[None]:
        """`hogwild.pull` is about to overwrite the model, so its steps are sent first."""
        self._catch_up(self._replica.pull, always=True)
        with self._call():
            yield
            self._exchanges.reset()

    def publish(self) -> None:
        """Replaces the shared weights with this worker's, and clears the outer momentum."""
        with self._call():
            self._exchanges.land()
            self._update_structure()
            self._exchanges.pull(self._policy.publish)
            if self._settings.outer_momentum:
                with self._session.call():
                    self._session.client.store({}, {local.index: 0 for local in self._exchanges.changes})

    @property
    def waited(self) -> float:
        """The seconds that it has added to this worker's steps, mostly in exchanges."""
        return self._waited

    def report(self, **values: float | Tensor) -> None:
        """Sends metrics, for `hogwild status`, Prometheus and TensorBoard. With `overlap` it does not wait."""
        metrics = {name: [value] for name, value in values.items()}
        if self._settings.overlap:
            self._session.client.check_usable()
            self._reports.post(checked_report({}, metrics, {}))
        else:
            self._session.report_progress({}, metrics, {})

    @property
    def stopped(self) -> bool:
        """Whether any worker has called `stop()`. With `overlap` it waits only a moment for the server's answer."""
        client = self._session.client
        if not (self._settings.overlap and client.usable):
            return super().stopped
        if not client.stopped:
            self._reports.keep_in_touch(STOP_POLL_SECONDS, _STOP_PATIENCE_SECONDS)
        return client.stopped

    def checkpoint(self, tag: str | None = None) -> None:
        """Sends the steps made since the last exchange, and returns once the server has them on disk."""
        if tag is not None:
            check_tag(tag)
            if saves.is_repeated(f"the tag {tag!r}"):
                return
        if not self._session.calls.postpones(lambda: self.checkpoint(tag) if self._is_open else None):
            with self._call():
                self._send_the_rest(touch_model=True)
                self._session.checkpoint(tag, self._share_before_checkpoint)

    def _send_the_rest(self, touch_model: bool) -> None:
        if self._policy.begun:
            self._exchanges.send_last_steps(touch_model)
        self._reports.flush()

    def _share_before_checkpoint(self, tag: str | None) -> None:
        if self._policy.share_for_checkpoint(tag, self._exchanges.missed_pushes):
            self._exchanges.note_shared()

    def close(self) -> None:
        """Sends the last steps, takes the shared weights unless the model has been edited since, and leaves."""
        if not self._session.calls.postpones(self.close):
            # A signal handler's call may come inside a step.
            self._closes_after_step = bool(self._in_mid_step) and is_inside_a_step()
            if not self._closes_after_step:
                self._close(asked=True, failed=False)

    def _close(self, asked: bool, failed: bool) -> None:
        """Unless it is `asked` to, it leaves the model as it is: the script may be long done with this object."""
        if not (self._is_open and self._session.client.usable):
            return
        if self._session.calls.postpones(functools.partial(self._close, asked, failed)):
            return
        with self._call():
            if not self._is_open:  # another thread has closed it meanwhile
                return
            try:
                if failed or not (asked or job.current().launcher):  # a launcher restarts its server
                    self._session.client.shorten_timeout()
                self._send_the_rest(touch_model=asked)
                if asked and self._policy.begun and self._is_as_stepped():
                    self._exchanges.pull(self._replica.pull)
                with self._session.call():
                    self._session.share_before_leaving(asked, failed, self._exchanges.missed_pushes)
            finally:
                self._leave(asked)

    def _is_as_stepped(self) -> bool:
        """A model that the script has changed since its last step stays as the script made it."""
        bases = self._replica.bases
        return (
            bases.all_fit()
            and not self._policy.changed_names()
            and all(each.spec.buffer for each in bases.all_edited())
        )

    def _leave(self, asked: bool) -> None:
        self._is_open = False
        _open.discard(self)
        self._keeper.remove()
        if not is_inside_a_step():  # torch fails if its hooks change while it calls them. Until then they do nothing
            self._unwrapped.remove_hooks()
            for handle in self._handles:
                handle.remove()
        try:
            with self._session.client.lock:
                self._session.close(self, asked)
        finally:
            self._thread.close()

    def __del__(self, *_: object) -> None:
        if self._is_open and self._thread.is_calling:  # the collector may run anywhere, and closing waits for it
            threading.Thread(target=self.__del__).start()
        else:
            super().__del__()
