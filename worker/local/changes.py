"""What becomes of the changes that a script makes to its model between steps. docs/local-steps.md gives the rules."""

import logging
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from hogwild.worker.hooks import Hook, KeepingHook
from hogwild.worker.local.exchanges import Exchanges
from hogwild.worker.local.mirror import Mirror, names
from hogwild.worker.local.outer import Outer
from hogwild.worker.local.pairs import Pair
from hogwild.worker.torch_internals import hook_loads, own_buffers, own_parameters

log = logging.getLogger("hogwild")

_WARM_UP_STEPS = 8  # in which every tensor is read whole, since most loops that edit do so by then
_WHOLE_EVERY = 7  # steps, for trained ones after that; a prime, so that it meets edits of most periods


class Changes:
    def __init__(
        self, model: nn.Module, mirror: Mirror, outer: Outer, exchanges: Exchanges, after_load: Callable[..., None]
    ) -> None:
        self._model, self._mirror, self._outer, self._exchanges = model, mirror, outer, exchanges
        self._after_whole_load = KeepingHook(after_load)  # so its owner lasts as long as the model
        self.begun = False  # it has made a step
        self.steps = 0  # by any of the optimizers
        self._loading: set[Pair] = set()  # the trained ones that may hold loaded values
        self._loaded_buffers: set[Pair] = set()  # before its first step
        self._handles: list[Any] = []
        self._hook_loads()

    def _hook_loads(self) -> None:
        self.remove_hooks()
        for part in self._model.modules():
            if len(own_parameters(part)) or len(own_buffers(part)):
                self._handles += hook_loads(part, Hook(self._before_load), Hook(self._after_load))
        self._handles += hook_loads(self._model, None, self._after_whole_load)

    def remove_hooks(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []

    def _pairs_of(self, tensors: Iterable[object]) -> list[Pair]:
        return [pair for tensor in tensors if (pair := self._mirror.by_id.get(id(tensor)))]

    def _before_load(self, module: nn.Module, saved: Mapping[str, Any], prefix: str, *_: Any) -> None:
        if not self.begun:
            self._loaded_buffers.update(self._pairs_of(own_buffers(module).values()))
            return
        for pair in self._pairs_of(each for key, each in own_parameters(module).items() if prefix + key in saved):
            if pair.is_trained:
                pair.note_load()
                self._loading.add(pair)
            else:
                pair.habitual = True  # so it is shared, even if no step follows

    def _after_load(self, module: nn.Module, *_: Any) -> None:
        for pair in self._pairs_of(own_parameters(module).values()):
            pair.forget_load_if_undone()

    def _held(self) -> list[Pair]:
        for pair in self._loading:
            pair.forget_load_if_undone()
        self._loading = {pair for pair in self._loading if pair.before_load is not None}
        return [pair for pair in self._mirror.trained if pair in self._loading] if self._loading else []

    def follow(self) -> None:
        """Catches up with tensors that were added, renamed, replaced or unfrozen."""
        self._exchanges.land()
        new = self._mirror.follow()
        if new or not self._outer.trains(self._mirror.trained):
            self._outer.regroup(self._mirror.trained)
        for pair in new:
            pair.take_all()
        if new:
            self._hook_loads()

    def offer(self) -> None:
        """Before this worker's first step, whatever has changed is an offer of the model's initial state."""
        self.follow()
        mirror = self._mirror
        parameters = [pair for pair in mirror.trained + mirror.frozen if pair.has_news]
        buffers = [pair for pair in self._loaded_buffers if pair.has_news and pair.fits]
        self._loaded_buffers = set()
        if parameters or buffers:
            mirror.give(parameters)
            mirror.module.load_state_dict({pair.name: pair.own for pair in buffers}, strict=False)  # which offers them
            for pair in parameters + buffers:
                pair.take_all()

    def before_step(self, optimizer: int) -> None:
        mirror = self._mirror
        if not self.begun:
            self.offer()
            if self._outer.begin():
                self._outer.pull()
                self.take_shared()
            self.begun = True
        elif not mirror.holds(optimizer):
            self.follow()
        self.settle_loads()
        self.steps += 1
        is_early = self.steps <= _WARM_UP_STEPS
        for pair in mirror.of_optimizer[optimizer]:
            pair.habitual = pair.habitual or pair.is_edited(thorough=is_early or self.steps % _WHOLE_EVERY == 0)
        for pair in mirror.frozen + mirror.of_none:
            if not pair.habitual and pair.is_edited(thorough=is_early):
                pair.habitual = True
                if not pair.is_trained and pair.own.grad is not None:
                    warnings.warn(
                        f"{pair.name!r} is trained by an optimizer that LocalSteps was not given, so each worker's"
                        " values overwrite the others'. Put that optimizer in its list",
                        stacklevel=2,
                    )

    def settle_loads(self) -> None:
        """A lone worker goes on from what it has loaded, as torch would. One of several must not rewind the rest."""
        if not (held := self._held()):
            return
        self._exchanges.land()
        if self._outer.is_alone():
            return self.publish()
        for pair in held:
            pair.undo_load()
        warnings.warn(
            f"training has begun, so the values loaded in {names(held)} gave way to the shared ones. To replace those"
            " for every worker, call publish() before the next step",
            stacklevel=2,
        )
        return None

    def take_shared(self, spared: Iterable[Pair] = ()) -> None:
        """As of the last reply, when there are no steps left to send."""
        left_alone = {*spared, *self._held()}
        for pair in self._mirror.pairs:
            if pair not in left_alone:
                pair.take_pulled() if pair.is_trained else pair.take_news()

    def make_exact(self, spared: Iterable[Pair]) -> None:
        """As a lone worker leaves. The outer optimizer takes it for an edit, of the few elements that were rounded."""
        rounded = {pair for pair in self._mirror.trained if pair.is_rounded_on_the_server}.difference(spared)
        if rounded and self._outer.is_alone():
            self._mirror.give(rounded, always=True)

    def publish(self) -> None:
        self.follow()
        self._mirror.give(self._mirror.pairs, always=True)
        self._outer.publish()
        for pair in self._mirror.pairs:
            pair.take_all()

    def leftovers(self, asked: bool, in_mid_step: Iterable[int]) -> list[Pair]:
        """For a checkpoint or a close: the tensors to hold back, since they were edited after the last step.

        Such an edit may be meant for this worker alone, like merging an adapter. Only a habit says otherwise.
        """
        mirror = self._mirror
        self._exchanges.land()
        stepping = {pair for optimizer in in_mid_step for pair in mirror.of_optimizer[optimizer]}
        loaded = self._held()
        edited = [pair for pair in mirror.trained if pair not in stepping and pair not in loaded and pair.is_edited()]
        edited += [pair for pair in mirror.frozen if pair.has_news]
        strays = [pair for pair in edited if not (pair.habitual and pair.fits)]
        is_alike = mirror.is_model_alike()
        trust = asked and bool(strays or not is_alike) and self._outer.is_alone()
        if trust:
            strays = [pair for pair in strays if not (pair.is_trained and pair.fits)]
        if is_alike or trust:
            self.follow()
        if self._outer.is_private:
            return strays
        if loaded:
            log.warning("%s, as loaded, stay in this worker; to have them exported, call publish()", names(loaded))
        if strays or not (is_alike or trust):
            steps = ", and this worker's last steps there" if any(pair.is_trained for pair in strays) else ""
            warnings.warn(
                f"{names(strays) or 'the structure of the model'} changed after the last step, in this worker only, so"
                f" checkpoints and exports lack that{steps}. Call pull() before such an edit, and publish() after",
                stacklevel=2,
            )
        return strays

    def warn_if_stepped_by_another(self) -> None:
        if moved := [pair for pair in self._mirror.trained if pair.own.grad is not None and pair.has_news]:
            warnings.warn(
                f"{names(moved)} changed, but the optimizers that LocalSteps wraps made no step, so no round was sent."
                " If one of them leaves its steps to another, wrap that one",
                stacklevel=2,
            )
