"""What every hogwild optimizer does. `algorithms.py` gives each its hyperparameters."""

import collections
import contextlib
import functools
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hogwild.protocol.errors import HogwildError, RejectedError
from hogwild.protocol.messages import check_tag
from hogwild.protocol.rules import RULES, Options
from hogwild.worker import torch_internals
from hogwild.worker.client.model import FROM_A_HANDLER, ModelClient
from hogwild.worker.discovery import environment
from hogwild.worker.optim import afresh, lifetime
from hogwild.worker.optim.accumulation import Window
from hogwild.worker.optim.groups import OptionReader, check_group, torch_defaults
from hogwild.worker.optim.keywords import Keywords
from hogwild.worker.optim.progress import Progress, checked_report
from hogwild.worker.optim.schedule import ScheduleFollower
from hogwild.worker.optim.state_view import StateView
from hogwild.worker.optim.structure import Structure
from hogwild.worker.optim.tracker import Tracker
from hogwild.worker.replica import homes
from hogwild.worker.replica.plan import Gradients
from hogwild.worker.replica.replica import Replica
from hogwild.worker.transports.choice import candidates

Params = nn.Module | Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]

_STOP_POLL_SECONDS = 0.5
_WINDOW, _TABLES = "accumulation", "tables"  # keys in a state dict, which torch ignores


class SharedOptimizer(Optimizer, lifetime.Closable):
    _rule: str  # a key of RULES, and the name of its twin in torch.optim
    _started_by = ""  # from `start_again`, if the caller has done that itself
    _tells_of_resuming = True

    def __init__(
        self, params: Params, hyperparameters: Mapping[str, Any], options: Mapping[str, Any], **extras: Any
    ) -> None:
        self._tracker: Tracker | None = None  # until it has joined
        keywords = Keywords.from_keywords(options)
        self._window = Window(keywords.accumulate)
        module = params if isinstance(params, nn.Module) else None
        if module is None and keywords.groups is not None:
            raise ValueError("groups= goes with a module; with none, pass the groups as the first argument")
        defaults = self._defaults(hyperparameters) | extras
        self._reader = OptionReader(RULES[self._rule])
        self._followers: list[ScheduleFollower] = []
        self._dropped = 0
        self._postponed = collections.deque[Callable[[], object]]()  # what signal handlers have asked for
        self._heard_at = time.monotonic()
        chosen: Any = params if module is None else module.parameters() if keywords.groups is None else keywords.groups
        super().__init__(chosen, defaults)
        states = {name for options in self._options() for name in RULES[self._rule].states_needed(options)}
        accumulator = defaults.get("initial_accumulator_value", 0)
        structure = Structure(module, self.param_groups, self._rule, states, accumulator)

        endpoints = environment.endpoints(keywords.address, keywords.timeout, start=True)
        keywords.check_shards(len(endpoints))
        transports = functools.partial(candidates, keywords.transport, keywords.compress)
        name = keywords.name or lifetime.default_name(endpoints, keywords.fresh)
        homes.take_along(
            structure.tensors,
            self.param_groups,
            lambda _: not keywords.fresh and homes.exists(endpoints, name, keywords.timeout),
            replaced=name if keywords.fresh else None,
        )
        left_behind = homes.learned_elsewhere(structure.tensors, endpoints, name)
        started_by = afresh.start_again(endpoints, name, keywords.timeout) if keywords.fresh else self._started_by
        client = ModelClient(endpoints, name, keywords.timeout, transports)
        client.shards[0].temporary = environment.is_private(endpoints)
        self._replica = Replica(client, structure.tensors, keywords.clamp_bounds, keywords.clip_norm)
        self._state = StateView(self._rule, self._replica, self._current_options)
        tracker = Tracker(structure, self._replica)
        try:
            adopted = tracker.join(self.param_groups, keywords.staleness, started_by)
            warned = lifetime.warn_of_inheriting(
                self._replica, adopted + left_behind, bool(states), bool(keywords.name)
            )
            if self._tells_of_resuming and not warned:
                lifetime.tell_of_resuming(client, adopted)
        except BaseException:
            tracker.close()
            raise
        for shard in client.shards if len(endpoints) > 1 else ():
            shard.keep_in_reserve(*candidates("wire"))
        self._tracker, self.state = tracker, self._state.dict
        lifetime.opened(self, endpoints, self._replica)

    def _defaults(self, hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
        return torch_defaults(self._rule, hyperparameters)

    @contextlib.contextmanager
    def _session(self, may_interrupt: bool = False) -> Iterator[Tracker]:
        assert self._tracker
        self._replica.check_usable()
        with self._replica.lock:
            if self._interrupts:
                if not may_interrupt:
                    raise HogwildError(FROM_A_HANDLER)
                yield self._tracker
                return
            self._run_postponed()
            self._replica.check_usable()
            yield self._tracker
            self._after_reply()
            self._run_postponed()

    @property
    def _interrupts(self) -> bool:
        """With the lock held: whether this call has come in the middle of another, as a signal handler's does."""
        return self._replica.stepping or self._replica.client.busy

    def _run_postponed(self) -> None:
        while self._postponed and self._replica.usable:
            (first, *rest), self._postponed = self._postponed, collections.deque()  # or `first` would run the rest
            try:
                first()
            finally:
                self._postponed.extendleft(reversed(rest))

    def _after_reply(self) -> None:
        self._heard_at = time.monotonic()
        for follower in self._followers:
            follower.advance(self.version)

    def _options(self) -> tuple[Options, ...]:
        return self._reader.read_all(self.param_groups)

    def _current_options(self) -> tuple[Options, ...]:
        self._follow()
        return self._options()

    def _follow(self) -> None:
        """Catches up with what has been assigned to the optimizer, its groups or its module."""
        assert self._tracker
        self._tracker.follow(self.param_groups)
        if self.state is not self._state.dict:
            assigned, self.state = self.state, self._state.dict
            self._state.replace(assigned)

    def step(self, closure: Callable[[], Any] | None = None, *, lr: float | None = None) -> Any:  # type: ignore[override]
        """Pushes the gradients, then takes the shared weights. `lr` is for every group, for this push only."""
        if is_dynamo_compiling() or torch_internals.compiler_callback():
            return torch_internals.call_uncompiled(self._step_with_hooks, closure, lr=lr)
        # torch's wrapper costs as much as a small update, so it is used only when something is watching.
        if torch_internals.step_is_watched(self):
            given: dict[str, Any] = {"closure": closure, "lr": lr}
            return self._step_with_hooks(**{name: value for name, value in given.items() if value is not None})
        return self._step(closure, lr=lr)

    torch_internals.leave_unwrapped(step)

    def _step(self, closure: Callable[[], Any] | None = None, *, lr: float | None = None) -> Any:
        replica, tracker, loss = self._replica, self._tracker, None
        assert tracker
        replica.check_usable()
        if closure is not None:
            if not callable(closure):
                raise ValueError(f"step() takes a closure, not {closure!r}; for a learning rate, write step(lr=...)")
            with torch.enable_grad():
                loss = closure()
        with replica.lock:
            if replica.stepping or replica.client.busy:
                raise HogwildError(FROM_A_HANDLER)
            replica.stepping = True
            try:
                self._push(replica, tracker, lr)
            finally:
                replica.stepping = False
                if self._postponed:
                    self._run_postponed()
        return loss

    def _push(self, replica: Replica, tracker: Tracker, lr: float | None) -> None:
        options = self._reader.read_all(self.param_groups, lr)
        if self._state.pending or self.state is not self._state.dict:
            self._follow()
            if self._state.initialise(self.param_groups, options):
                return
            self._state.before_step(tracker.begun)
        tracker.before_step(self.param_groups)
        gradients, window = [], self._window
        for local in replica.trained:  # quicker than a comprehension, which shows in a small model's step
            gradients.append(local.placeholder.gradient(local.spec.name) if local.remote else local.tensor.grad)
        if (window.size > 1 or window.calls) and not self._accumulate(gradients):
            return
        if replica.push(window.close(replica.trained) if window.calls else gradients, options):
            self._note_drop()
        if tracker.works_after_push:
            tracker.after_push()
        self._heard_at = replica.watch.stepped_at  # spares reading the clock again
        if self._followers:
            self._after_reply()

    _step_with_hooks = torch_internals.with_step_hooks(_step)

    def _accumulate(self, gradients: Gradients) -> bool:
        """Returns whether the window is full."""
        try:
            self._window.add(self._replica.trained, gradients)
        except RejectedError:
            self._replica.note_refusal()
            raise
        return self._window.calls >= self._window.size

    def _note_drop(self) -> None:
        self._dropped += 1
        if self._dropped == 1:
            warnings.warn("a push was dropped as too stale; the optimizer's `dropped` counts them", stacklevel=5)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            with self._replica.lock:
                return torch_internals.zero_grad(self, False)
        # With no lock, since a step in another thread keeps the gradients that it is sending. torch's own loop would
        # spend 40 µs on telling the profiler.
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        torch_internals.add_param_group(self, param_group)
        try:
            check_group(param_group)
            self._reader.read(param_group)
            if self._tracker:
                with self._session():
                    self._follow()
        except BaseException:
            self.param_groups.pop()
            raise

    def pull(self) -> None:
        """Takes the shared weights."""
        with self._session() as tracker:
            self._follow()
            tracker.pull()

    def publish(self) -> None:
        """Replaces the shared weights with this worker's, and the shared state with any that it has just loaded."""
        with self._session() as tracker:
            self._follow()
            self._state.publish()
            tracker.publish()

    @property
    def version(self) -> int:
        """Pushes applied to this model by all workers, as of the last reply."""
        return self._replica.client.version

    @property
    def dropped(self) -> int:
        """How many of this worker's pushes were dropped as too stale."""
        return self._dropped

    @property
    def transport(self) -> str:
        """The transport in use, to the first shard."""
        return self._replica.client.shards[0].transport.name

    @property
    def join_number(self) -> int:
        """How many workers joined this model before this one. A restarted worker gets a new one, so it suits a seed."""
        return self._replica.client.shards[0].number

    def follow(self, scheduler: LRScheduler) -> LRScheduler:
        """From now on, steps `scheduler` once per global version. Do not step it yourself."""
        if getattr(scheduler, "optimizer", None) is not self:
            raise ValueError("follow() takes a torch scheduler made for this optimizer")
        with self._session():
            self._followers.append(ScheduleFollower(scheduler))
            torch_internals.mark_stepped(self)
        return scheduler

    def report(self, **values: float | Tensor) -> None:
        """Sends metrics, for `hogwild status`, Prometheus and TensorBoard."""
        self.report_progress(metrics={name: [value] for name, value in values.items()})

    def report_progress(
        self,
        *,
        counts: Mapping[str, int] | None = None,
        metrics: Mapping[str, Iterable[float | Tensor]] | None = None,
        notes: Mapping[str, str] | None = None,
    ) -> Progress:
        """Adds to counters, appends to metrics and replaces notes, exactly once. Returns all workers' together."""
        fields = checked_report(counts or {}, metrics or {}, notes or {})
        client = self._replica.client
        with self._session(may_interrupt=True):
            if client.busy:  # only this worker's own connection can report exactly once
                self._postponed += [functools.partial(client.report, **fields)] if any(fields.values()) else []
            reply = client.progress_aside() if client.busy else client.report(**fields)
        return Progress(reply.counters, reply.metrics, reply.notes, reply.stopped)

    def stop(self) -> None:
        """Ends the run: `stopped` becomes true for every worker of this model."""
        with self._session(may_interrupt=True):
            self._replica.client.stop()

    @property
    def stopped(self) -> bool:
        """Whether any worker has called `stop()`. Asks the server if it has not just heard from it."""
        client = self._replica.client
        if not (client.stopped or self._replica.closed) and time.monotonic() - self._heard_at > _STOP_POLL_SECONDS:
            self.report_progress()
        return client.stopped

    def checkpoint(self, tag: str | None = None) -> None:
        """Has the server save now, and returns once that is on disk. A tagged one is kept until its tag is reused."""
        if tag is not None:
            check_tag(tag)
        with self._session(may_interrupt=True) as tracker:
            client = self._replica.client
            if not client.busy:
                client.check_in()
            elif client.is_restored_aside():  # it would save old weights
                return self._postponed.append(functools.partial(self.checkpoint, tag))
            if not self._interrupts:
                tracker.share_leftovers(asked=True)
            return client.checkpoint(tag)

    def state_dict(self) -> dict[str, Any]:
        """The shared optimizer state, in torch's format."""
        with self._session(may_interrupt=True) as tracker:
            if not self._interrupts:
                self._follow()
            self.state = collections.defaultdict(dict, self._state.for_saving())
            try:
                saved: dict[str, Any] = torch_internals.state_dict(self)
            finally:
                self.state = self._state.dict
            if self._window.calls:
                numbers = tracker.structure.numbered(saved["param_groups"])
                saved[_WINDOW] = self._window.saved(numbers)
            if note := self._state.note_on_tables():
                saved[_TABLES] = note
            return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the hyperparameters, and offers the rest as the shared model's initial state."""
        loaded: dict[str, Any] = {}

        def set_state_aside(_: Optimizer, final: dict[str, Any]) -> dict[str, Any]:
            for group in final["param_groups"]:
                check_group(group)
            loaded.update(final)
            # torch would round float32 state to a half-precision parameter's type.
            return {"state": {}, "param_groups": [self.defaults | group for group in final["param_groups"]]}

        with self._session() as tracker:
            self._follow()
            before = self.param_groups
            try:
                with self.register_load_state_dict_pre_hook(set_state_aside):
                    torch_internals.load_state_dict(self, state_dict)
                self.state = self._state.dict  # torch has put an empty one there
                self._options()
                numbers = tracker.structure.numbered(loaded["param_groups"])
                entries = {local: loaded["state"].get(n, {}) for n, local in numbers.items()}
                self._state.load(entries, tracker.begun, loaded.get(_TABLES))
            except BaseException:
                self.param_groups, self.state = before, self._state.dict
                raise
            self._follow()
            self._window.load(loaded.get(_WINDOW, {"calls": 0, "sums": {}}), numbers)

    def close(self) -> None:
        """Pushes any open accumulation window, takes the true weights and fresh embedding rows, and leaves."""
        self._close(asked=True, failed=False)

    def _close(self, asked: bool, failed: bool) -> None:
        replica, tracker = self._replica, self._tracker
        if tracker is None or not replica.usable:
            return
        with replica.lock:
            if self._interrupts:
                return self._postponed.append(functools.partial(self._close, asked, failed))
            with contextlib.suppress(HogwildError):
                self._run_postponed()
            if not replica.usable:
                return
        try:
            with self._session():
                if not asked:
                    replica.client.hurry()
                if self._window.calls:
                    self._push_window(tracker)
                replica.client.hurry()
                tracker.finish(asked, failed)
                homes.take_before_closing(replica.client, replica.tensors)
        finally:
            lifetime.closed(self, replica, done=asked and sys.exc_info()[0] is None)
            tracker.close()

    def _push_window(self, tracker: Tracker) -> None:
        self._follow()
        with tracker.keeping_loads():
            if self._replica.push(self._window.close(self._replica.trained), self._options()):
                self._note_drop()

    def __del__(self) -> None:
        if getattr(self, "_tracker", None) is not None and not sys.is_finalizing():
            with contextlib.suppress(HogwildError):
                self._close(asked=False, failed=False)

    def __getstate__(self) -> NoReturn:
        raise HogwildError(
            "a hogwild optimizer belongs to the process that made it, and cannot be pickled or copied: build it in"
            " the child, with the server's address. To save its state, use state_dict()"
        )
