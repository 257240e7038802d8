"""What every hogwild optimizer does. `optimizers.py` gives each its hyperparameters."""

import contextlib
import inspect
import math
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from hogwild.protocol import limits
from hogwild.protocol.errors import HogwildError, RejectedError
from hogwild.protocol.messages import Progress
from hogwild.protocol.rules import RULES, Options
from hogwild.worker.client.model import ModelClient
from hogwild.worker.discovery import environment
from hogwild.worker.hooks import outside_graphs
from hogwild.worker.optim import lifetime, state
from hogwild.worker.optim.accumulation import Gradients
from hogwild.worker.optim.groups import OptionReader, check_group, torch_defaults
from hogwild.worker.optim.keywords import Keywords
from hogwild.worker.optim.schedule import Follower
from hogwild.worker.optim.tracker import Tracker
from hogwild.worker.replica.replica import Replica

Params = nn.Module | Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]

_STOP_POLL_SECONDS = 0.5
_WINDOW = "accumulation"  # its key in a state dict, which torch ignores
# Without the decorator that loads torch's compiler, which would double a worker's start-up.
_add_param_group = inspect.unwrap(Optimizer.add_param_group)
_zero_grad = inspect.unwrap(Optimizer.zero_grad)
_state_dict = inspect.unwrap(Optimizer.state_dict)
_load_state_dict = inspect.unwrap(Optimizer.load_state_dict)


class SharedOptimizer(Optimizer):
    _rule: ClassVar[str]  # a key of RULES, and the name of its twin in torch.optim

    def __init__(
        self, params: Params, hyperparameters: Mapping[str, Any], options: Mapping[str, Any], **extras: Any
    ) -> None:
        keywords = Keywords.from_keywords(options)
        self._shaper = keywords.shaper()
        module = params if isinstance(params, nn.Module) else None
        if module is None and keywords.groups is not None:
            raise ValueError("groups= goes with a module; with none, pass the groups as the first argument")
        defaults = torch_defaults(self._rule, hyperparameters) | extras
        self._reader = OptionReader(RULES[self._rule])
        self._tracker: Tracker | None = None
        self._followers: list[Follower] = []
        self._dropped = 0
        self._heard_at = time.monotonic()
        chosen: Any = params if module is None else module.parameters() if keywords.groups is None else keywords.groups
        super().__init__(chosen, defaults)
        states = {name for options in self._options() for name in RULES[self._rule].states_needed(options)}
        tracker = Tracker(module, self.param_groups, self._rule, states, defaults.get("initial_accumulator_value", 0))

        endpoints = environment.endpoints(keywords.address, start=True)
        keywords.check_shards(len(endpoints))
        client = ModelClient(endpoints, keywords.name or lifetime.default_name(endpoints), keywords.timeout)
        client.shards[0].temporary = environment.is_private(endpoints)
        self._replica = Replica(client, tracker.tensors)
        self._leave = weakref.finalize(self, tracker.close)
        self._leave.atexit = False
        try:
            tracker.join(self._replica, keywords)
        except BaseException:
            self._leave()
            raise
        self._tracker = tracker
        self._shaping = self._shaper.active or len(endpoints) > 1
        lifetime.opened(self, endpoints, client.name)

    @contextlib.contextmanager
    def _session(self) -> Iterator[Tracker]:
        assert self._tracker
        self._replica.check_usable()
        with self._replica.lock:
            yield self._tracker
            self._after_reply()

    def _after_reply(self) -> None:
        self._heard_at = time.monotonic()
        for follower in self._followers:
            follower.advance(self.version)

    def _options(self) -> tuple[Options, ...]:
        return self._reader.read_all(self.param_groups)

    def step(self, closure: Callable[[], Any] | None = None, *, lr: float | None = None) -> Any:  # type: ignore[override]
        """Pushes the gradients, then takes the shared weights. `lr` is for every group, for this push only."""
        if torch.compiler.is_compiling():
            return outside_graphs(lambda: self._step_with_hooks(closure, lr=lr))
        # torch's wrapper costs as much as a small update, so it is used only when something is watching.
        if (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        ):
            given: dict[str, Any] = {"closure": closure, "lr": lr}
            return self._step_with_hooks(**{name: value for name, value in given.items() if value is not None})
        return self._step(closure, lr=lr)

    step.hooked = True  # type: ignore[attr-defined]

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
            options = self._reader.read_all(self.param_groups, lr)
            routine = None if self._shaping or self._shaper.calls else replica.routine
            if routine and tracker.is_settled() and routine.collect():
                if replica.push_routine(routine, options):
                    self._note_drop()
                self._after_reply()
            else:
                tracker.catch_up()
                gradients = {local: grad for local in replica.trained if (grad := local.tensor.grad) is not None}
                self._push(gradients, options)
        return loss

    _step_with_hooks = Optimizer.profile_hook_step(_step)

    def _push(self, gradients: Gradients | None, options: tuple[Options, ...]) -> None:
        """With no gradients, pushes the open window."""
        replica, refused_here = self._replica, True
        try:
            if gradients is None:
                gradients = self._shaper.close_window()
            elif (self._shaping or self._shaper.calls) and (gradients := self._shaper.shape(gradients)) is None:
                return
            refused_here = False
            dropped = replica.push(gradients, options)
        except RejectedError:
            if refused_here:
                replica.client.report(rejected=True)
            replica.revert_buffers()
            raise
        if dropped:
            self._note_drop()
        self._after_reply()

    def _note_drop(self) -> None:
        self._dropped += 1
        if self._dropped == 1:
            warnings.warn("a push was dropped as too stale; the optimizer's `dropped` counts them", stacklevel=4)

    def zero_grad(self, set_to_none: bool = True) -> None:
        _zero_grad(self, set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _add_param_group(self, param_group)
        try:
            check_group(param_group)
            self._reader.read(param_group)
            if self._tracker:
                with self._session() as tracker:
                    tracker.regroup()
        except BaseException:
            self.param_groups.pop()
            raise

    def pull(self) -> None:
        """Takes the shared weights."""
        with self._session() as tracker:
            tracker.pull()

    def publish(self) -> None:
        """Replaces the shared weights with this worker's, or with what it last loaded and was refused."""
        with self._session() as tracker:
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
        return str(self._replica.client.shards[0].transport.name)

    @property
    def _joins(self) -> int:
        return self._replica.client.shards[0].number

    def follow(self, scheduler: LRScheduler) -> LRScheduler:
        """From now on, steps `scheduler` once per global version. Do not step it yourself."""
        if getattr(scheduler, "optimizer", None) is not self:
            raise ValueError("follow() takes a torch scheduler made for this optimizer")
        with self._session():
            self._followers.append(Follower(scheduler))
            self._opt_called = True  # or torch warns that the schedule is ahead of the optimizer
        return scheduler

    def report(self, **values: float | Tensor) -> None:
        """Sends metrics, for `hogwild status`, Prometheus and TensorBoard."""
        metrics = {}
        for name, value in values.items():
            try:
                number = float(value.detach() if isinstance(value, Tensor) else value)
            except (TypeError, ValueError, RuntimeError):
                raise ValueError(f"metric {name!r} must be one number, got {value!r}") from None
            if not 0 < len(name) <= limits.NAME_LENGTH:
                raise ValueError(f"a metric's name must have 1 to {limits.NAME_LENGTH} characters")
            if math.isfinite(number):
                metrics[name] = [number]
            else:
                warnings.warn(f"metric {name!r} is {number}, so it is not recorded", stacklevel=2)
        self._report(metrics=metrics)

    def _report(self, **fields: Any) -> Progress:
        with self._session():
            return self._replica.client.report(**fields)

    def stop(self) -> None:
        """Ends the run: `stopped` becomes true for every worker of this model."""
        self._report(stop=True)

    @property
    def stopped(self) -> bool:
        """Whether any worker has called `stop()`. Asks the server if it has not just heard from it."""
        client = self._replica.client
        if not (client.stopped or self._replica.closed) and time.monotonic() - self._heard_at > _STOP_POLL_SECONDS:
            self._report()
        return client.stopped

    def checkpoint(self) -> None:
        """Has the server save now, and returns once that is on disk."""
        with self._session():
            self._replica.client.checkpoint()

    def state_dict(self) -> dict[str, Any]:
        """The shared optimizer state, in torch's format."""
        with self._session() as tracker:
            tracker.catch_up()
            fetched = state.fetch(self._replica.client, self._replica.trained, self._options())
            self._replica.outdated = True  # the refresh in there has used up the news of any change
            self.state.update({local.tensor: entry for local, entry in fetched.items()})
            try:
                saved: dict[str, Any] = _state_dict(self)
            finally:
                self.state.clear()
            if self._shaper.calls:
                numbers = tracker.numbered(saved["param_groups"])
                sums = {
                    n: self._shaper.sums[local].clone() for n, local in numbers.items() if local in self._shaper.sums
                }
                saved[_WINDOW] = {"calls": self._shaper.calls, "sums": sums}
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
            tracker.catch_up()
            groups, before = self.param_groups, [dict(group) for group in self.param_groups]
            try:
                with self.register_load_state_dict_pre_hook(set_state_aside):
                    _load_state_dict(self, state_dict)
                self._options()
                numbers = tracker.numbered(loaded["param_groups"])
                tracker.offer_state({local: loaded["state"].get(n, {}) for n, local in numbers.items()})
                before = self.param_groups
            finally:
                groups[:], self.param_groups = before, groups  # the tracker holds on to this list
            window = loaded.get(_WINDOW, {"calls": 0, "sums": {}})
            self._shaper.calls = window["calls"]
            self._shaper.sums = {numbers[n]: total.clone() for n, total in window["sums"].items()}

    def close(self) -> None:
        """Pushes any open accumulation window, refreshes embedding tables, and leaves."""
        self._close(hurry=False)

    def _close(self, hurry: bool) -> None:
        try:
            self._replica.check_usable()
        except HogwildError:
            return
        try:
            with self._session() as tracker:
                if hurry:
                    self._replica.client.hurry()
                if self._shaper.calls:
                    tracker.catch_up()
                    self._push(None, self._options())
                if not hurry:
                    tracker.refresh_tables()
        finally:
            lifetime.closed(self)
            self._leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with contextlib.suppress(HogwildError) if kind else contextlib.nullcontext():
            self._close(hurry=kind is not None)

    def __getstate__(self) -> NoReturn:
        raise HogwildError(
            "a hogwild optimizer belongs to the process that made it, and cannot be pickled or copied: build it in"
            " the child, with the server's address. To save its state, use state_dict()"
        )
