"""What every hogwild optimizer does. `algorithms.py` gives each its hyperparameters."""

import collections
import functools
import math
import threading
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hogwild.protocol.errors import HogwildError, RejectedError
from hogwild.protocol.model import ModelSpec
from hogwild.protocol.rules import RULES, Options
from hogwild.protocol.staleness import PLAIN
from hogwild.worker import job, torch_internals
from hogwild.worker.hooks import Hook
from hogwild.worker.optim import lifetime
from hogwild.worker.optim.accumulation import Window
from hogwild.worker.optim.groups import OptionReader, check_group, torch_defaults
from hogwild.worker.optim.hyperparameters import as_made
from hogwild.worker.optim.keywords import Keywords
from hogwild.worker.optim.progress import Progress, checked_report
from hogwild.worker.optim.session import Session, SessionOwner
from hogwild.worker.optim.state import is_left_out
from hogwild.worker.optim.state_view import StateView
from hogwild.worker.replica.members import modules_around, modules_holding
from hogwild.worker.replica.plan import Gradients
from hogwild.worker.replica.replica import marking_changes
from hogwild.worker.replica.structure import Groups, Structure, parameters_in
from hogwild.worker.share import saves
from hogwild.worker.share.feed import Owner
from hogwild.worker.warn import warn

Params = nn.Module | Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]

_WINDOW, _TABLES = "accumulation", "tables"  # keys in a state dict, which torch ignores


def _module_of(params: Params) -> nn.Module | None:
    """Returns the module, if they are `module.parameters()` or the like."""
    frame = params.gi_frame if isinstance(params, types.GeneratorType) else None
    module = frame.f_locals.get("self") if frame and frame.f_code.co_name.endswith("parameters") else None
    return module if isinstance(module, nn.Module) else None


class SharedOptimizer(SessionOwner, Optimizer):
    _rule: str  # a key of RULES, and the name of the same optimizer in torch.optim
    _has_joined = False

    def __init__(
        self, params: Params, hyperparameters: Mapping[str, Any], options: Mapping[str, Any] | Keywords, **extras: Any
    ) -> None:
        """Of `hyperparameters` it takes those that torch's class has. `extras` are those that it lacks."""
        keywords = Keywords.from_keywords(options)
        self._window = Window(keywords.accumulate)
        module, given_by = params if isinstance(params, nn.Module) else None, _module_of(params)
        if module is None and keywords.groups is not None:
            raise ValueError("groups= goes with a module; with none, pass the groups as the first argument")
        defaults = torch_defaults(self._rule, hyperparameters) | extras
        self._reader = OptionReader(RULES[self._rule])
        self._dropped, self._is_compressed = 0, bool(keywords.compress)
        chosen: Any = params if module is None else module.parameters() if keywords.groups is None else keywords.groups
        super().__init__(chosen, defaults)
        states = {name for options in self._options() for name in RULES[self._rule].states_needed(options)}
        accumulator = float(defaults.get("initial_accumulator_value", 0))
        make_spec = functools.partial(
            ModelSpec, self._rule, states=tuple(sorted(states)), initial_accumulator=accumulator
        )

        def describe(stored: ModelSpec | None) -> Structure:
            if module is not None:
                return Structure(module, self.param_groups, make_spec)
            parameters = parameters_in(self.param_groups)
            modules = modules_holding(parameters) if given_by is None else modules_around(given_by, parameters)
            return Structure.matching(stored, modules, self.param_groups, make_spec)

        own = {"accumulate": keywords.accumulate, "clamp": keywords.clamp, "clip_norm": keywords.clip_norm}
        owner = Owner(
            optimizers=Hook(self._as_list), followed=Hook(self._followed),
            steps_ahead=keywords.accumulate * (1 + keywords.overlap),
            land=Hook(self._land), flush=Hook(self._flush), catch_up=Hook(self._catch_up_with_others),
            discard=Hook(self._window.close, ()),
        )  # fmt: skip
        self._session = session = Session(describe, Hook(self._groups), keywords, lambda: as_made([self], own), owner)
        self._replica, self._policy, self._feed = session.replica, session.policy, session.feed
        self._replica.after_rollback.append(Hook(self._window.close, ()))
        self._state = StateView(self._rule, self._replica, self._current_options)
        self._has_joined, self.state = True, self._state.dict
        lifetime.opened(self, self._replica)

    def _groups(self) -> Groups:
        return self.param_groups

    def _as_list(self) -> list[Optimizer]:
        return [self]

    def _followed(self) -> list[LRScheduler]:
        return self._session.followed.schedulers

    def _options(self) -> tuple[Options, ...]:
        return self._reader.read_all(self.param_groups)

    def _current_options(self) -> tuple[Options, ...]:
        self._update_structure()
        return self._options()

    def _update_structure(self) -> None:
        """Catches up with what has been assigned to the optimizer, its groups or its module."""
        self._policy.update_structure(self.param_groups)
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
        loss = None
        self._replica.client.check_usable()
        if closure is not None:
            if not callable(closure):
                raise ValueError(f"step() takes a closure, not {closure!r}; for a learning rate, write step(lr=...)")
            with torch.enable_grad():
                loss = closure()
        self._session.step(self._take_step, lr)
        return loss

    _step_with_hooks = torch_internals.with_step_hooks(_step)

    def _take_step(self, lr: float | None) -> bool:
        replica, policy = self._replica, self._policy
        if torch_internals.is_capturing():
            raise HogwildError(
                "a CUDA graph cannot hold a step, which runs on the CPU. Capture the forward and backward passes, and"
                " call step() after graph.replay()"
            )
        options = self._reader.read_all(self.param_groups, lr)
        if (overlap := self._session.overlap) and not overlap.finish(is_in_step=True):
            return False
        self._feed.share_loads()
        if self._state.pending or self.state is not self._state.dict:
            self._update_structure()
            if self._state.initialise(self.param_groups, options):
                return False
            if replica.remote.loaded():  # first, since only a row that exists can take its state
                replica.remote.share_loads() if policy.begun else policy.offer()
            self._state.before_step(policy.begun)
        policy.update_structure(self.param_groups)
        if not policy.begun:
            policy.offer()
        if policy.has_unshared_names:
            policy.share_names()
        if pruned := policy.new_pruning():
            policy.share_pruning(pruned)
        written = replica.share_before_push()
        self._feed.edits.note_step()
        if not self._feed.note_step():
            replica.revert_buffers()
            return False
        try:
            return self._push_gradients(options, written)
        except BaseException as error:
            if not self._window.calls:  # or its push is still to come
                self._feed.held.after_failed_push(isinstance(error, RejectedError), self._window.size == 1)
            raise

    def _push_gradients(self, options: tuple[Options, ...], written: list[Any]) -> bool:
        replica, policy, window, gradients = self._replica, self._policy, self._window, []
        for local in replica.structure.trained:  # quicker than a comprehension, which shows in a small model's step
            gradients.append(local.placeholder.gradient(local.spec.name) if local.remote else local.tensor.grad)
        # Some scripts step once with no gradients, before they set up their weights.
        if not policy.begun and (not replica.client.version or any(each is not None for each in gradients)):
            policy.begin()
            self._feed.reseed()
        if replica.remote.all:
            replica.remote.take_unseen()
        if (window.size > 1 or window.calls) and not self._accumulate(gradients):
            return False
        self._push(window.close(replica.structure.trained) if window.calls else gradients, options, written)
        return True

    def _push(self, gradients: Gradients, options: tuple[Options, ...], written: list[Any]) -> None:
        replica = self._replica
        if self._rule == "SGD" and any(each.momentum for each in options):  # torch's momentum moves every row
            pairs = zip(replica.structure.trained, gradients, strict=True)
            gradients = [
                each.to_dense()
                if isinstance(each, Tensor) and each.layout is not torch.strided and options[local.group].momentum
                else each
                for local, each in pairs
            ]
        if overlap := self._session.overlap:
            self._feed.held.start_push()
            if not self._feed.held.sending or self._feed.keeps_batches():
                overlap.start(gradients, options, written)
            return
        try:
            if self._feed.is_used:
                dropped = self._feed.push(gradients, options, written)
            else:
                dropped, _ = replica.push(gradients, options, written)
        except RejectedError as error:
            if replica.client.staleness == PLAIN and self._policy.others_pushes > replica.pushes // 2 > 0:
                error.add_note('If this loop is stable with one worker, give the optimizer staleness="auto".')
            raise
        self._dropped += dropped
        if dropped and self._dropped == 1:
            warn("a push was dropped as too stale; the optimizer's `dropped` counts them")

    def _flush(self) -> None:
        if self._window.calls or self._session.overlap:
            with self._session.call():
                self._push_window(as_if_full=True)

    def _land(self) -> None:
        if self._session.overlap:
            with self._session.call(may_interrupt=True):
                pass

    def _catch_up_with_others(self, always: bool = False) -> None:
        with self._session.call():
            if always or self._has_rounded_weights() or self._replica.client.is_behind():
                self._update_structure()
                with marking_changes(self._replica.synced()):
                    self._replica.pull()

    def _has_rounded_weights(self) -> bool:
        return self._is_compressed and bool(self._replica.pushes) and self._feed.is_inside

    def _accumulate(self, gradients: Gradients) -> bool:
        """Returns whether the window is full."""
        try:
            self._window.add(self._replica.structure.trained, gradients)
        except RejectedError:
            self._replica.note_refusal()
            raise
        return self._window.calls >= self._window.size

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            with self._replica.client.lock:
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
            if self._has_joined:
                with self._session.call():
                    self._update_structure()
        except BaseException:
            self.param_groups.pop()
            raise

    def pull(self) -> None:
        """Takes the shared weights."""
        with self._session.call():
            self._update_structure()
            self._policy.pull()

    def publish(self) -> None:
        """Replaces the shared weights with this worker's, and the shared state with any that it has just loaded."""
        with self._session.call():
            self._update_structure()
            self._policy.publish()
            self._state.publish()

    @property
    def dropped(self) -> int:
        """How many of this worker's pushes were dropped as too stale."""
        return self._session.overlap.dropped if self._session.overlap else self._dropped

    @property
    def join_number(self) -> int:
        """How many workers joined this model before this one. A restarted worker gets a new one, so it suits a seed."""
        return self._replica.client.shards[0].number

    def follow(self, scheduler: LRScheduler) -> LRScheduler:
        """From now on, steps `scheduler` once per global version. Do not step it yourself."""
        if getattr(scheduler, "optimizer", None) is not self:
            raise ValueError("follow() takes a torch scheduler made for this optimizer")
        with self._session.call():
            self._session.followed.add(scheduler)
        return scheduler

    def report(self, **values: float | Tensor) -> None:
        """Sends metrics, for `hogwild status`, Prometheus and TensorBoard."""
        metrics = {name: [value] for name, value in values.items()}
        if overlap := self._session.overlap:
            self._replica.client.check_usable()
            with self._replica.client.lock:
                overlap.report(checked_report({}, metrics, {})["metrics"])
        else:
            self.report_progress(metrics=metrics)

    def report_progress(
        self,
        *,
        counts: Mapping[str, int] | None = None,
        metrics: Mapping[str, Iterable[float | Tensor]] | None = None,
        notes: Mapping[str, str] | None = None,
    ) -> Progress:
        """Adds to counters, appends to metrics and replaces notes, exactly once. Returns all workers' together."""
        return self._session.report_progress(counts or {}, metrics or {}, notes or {})

    def checkpoint(self, tag: str | None = None) -> None:
        """Has the server save now, and returns once that is on disk. A tagged one is kept until its tag is reused."""
        if tag is None or not saves.is_repeated(f"the tag {tag!r}"):
            self._session.checkpoint(tag, self._share_before_checkpoint)

    def _share_before_checkpoint(self, tag: str | None) -> None:
        if self._policy.share_for_checkpoint(tag) and self._policy.begun:
            self._state.publish()

    def state_dict(self) -> dict[str, Any]:
        """The shared optimizer state, in torch's format."""
        return self._state_dict()

    def _add_tables(self, saved: dict[str, Any], most_bytes: float = math.inf) -> None:
        """`state` has only those that are small, since frameworks walk over it."""
        if tables := self._state.of_tables(most_bytes):
            numbers = self._replica.structure.numbered(saved["param_groups"])
            saved["state"] = saved["state"] | {n: tables[local] for n, local in numbers.items() if local in tables}
            if any(is_left_out(entry) for entry in tables.values()):
                saved[_TABLES] = self._state.note_on_tables()

    def _state_dict(self, most_bytes: float = math.inf) -> dict[str, Any]:
        with self._session.call(may_interrupt=True):
            if not self._session.interrupts:
                self._update_structure()
            self.state = collections.defaultdict(dict, self._state.for_saving())
            try:
                saved: dict[str, Any] = torch_internals.state_dict(self)
            finally:
                self.state = self._state.dict
            if self._window.calls:
                numbers = self._replica.structure.numbered(saved["param_groups"])
                saved[_WINDOW] = self._window.saved(numbers) | {"unseen": self._replica.remote.saved_unseen(numbers)}
            self._add_tables(saved, most_bytes)
            return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the hyperparameters, and the rest as a load of the weights is taken."""
        loaded: dict[str, Any] = {}

        def set_state_aside(_: Optimizer, final: dict[str, Any]) -> dict[str, Any]:
            for group in final["param_groups"]:
                check_group(group)
            loaded.update(final)
            # torch would round float32 state to a half-precision parameter's type.
            return {"state": {}, "param_groups": [self.defaults | group for group in final["param_groups"]]}

        with self._session.call():
            self._update_structure()
            before = self.param_groups
            try:
                with self.register_load_state_dict_pre_hook(set_state_aside):
                    torch_internals.load_state_dict(self, state_dict)
                self.state = self._state.dict  # torch has put an empty one there
                self._options()
                numbers = self._replica.structure.numbered(loaded["param_groups"])
                entries = {local: loaded["state"].get(n, {}) for n, local in numbers.items()}
                self._state.load(entries, self._policy.begun, loaded.get(_TABLES))
            except BaseException:
                self.param_groups, self.state = before, self._state.dict
                raise
            self._update_structure()
            self._window.load(window := loaded.get(_WINDOW, {"calls": 0, "sums": {}}), numbers)
            self._replica.remote.load_unseen(window.get("unseen", {}), numbers)
            self._feed.note_loaded_state()

    def close(self) -> None:
        """Pushes any open accumulation window, shares the last edits if no other worker trains on, and leaves."""
        self._close(asked=True, failed=False)

    def _close(self, asked: bool, failed: bool) -> None:
        if not (self._has_joined and self._replica.client.usable):
            return
        session, client = self._session, self._replica.client
        if failed and session.overlap:  # before it waits for the push
            client.shorten_timeout()
        if not session.may_close(functools.partial(self._close, asked, failed)):
            return
        try:
            with session.call():
                if failed or not (asked or job.current().launcher):  # a launcher restarts its server
                    client.shorten_timeout()
                self._push_window()
                if session.share_before_leaving(asked, failed) and asked and self._policy.begun:
                    self._state.publish()
        finally:
            session.close(self, asked)

    def _push_window(self, as_if_full: bool = False) -> None:
        """Unlike a step, it shares no edit that has been made since the last gradient."""
        if not self._window.calls:
            return
        self._update_structure()
        with self._replica.keeping_edits(self._replica.synced()):
            self._push(self._window.close(self._replica.structure.trained, as_if_full), self._options(), [])
        if self._session.overlap:
            self._session.overlap.finish()

    def __del__(self, *_: object) -> None:
        overlap = self._session.overlap if self._has_joined and not self._replica.client.closed else None
        if overlap and overlap.thread.is_calling:  # the collector may run anywhere, and closing waits for that thread
            threading.Thread(target=self.__del__).start()
        else:
            super().__del__()
