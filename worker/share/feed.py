"""Ties the loops over shared data to one optimizer's steps."""

import contextlib
import dataclasses
import inspect
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hogwild.protocol.epochs import lineage_of
from hogwild.protocol.errors import HogwildError, RevokedError
from hogwild.protocol.messages import Looped, Loops, Shared
from hogwild.protocol.rules import Options
from hogwild.worker import job
from hogwild.worker.hooks import Hook
from hogwild.worker.replica.base_copies import Edited
from hogwild.worker.replica.plan import Gradients
from hogwild.worker.replica.policy import EditPolicy
from hogwild.worker.replica.replica import Replica
from hogwild.worker.share import gradients, loop_counts, randomness, saves
from hogwild.worker.share.edits import EditsBetweenLoops
from hogwild.worker.share.held import HeldBatches
from hogwild.worker.share.schedulers import Finder, Schedulers
from hogwild.worker.warn import failing_the_job

LOOPS = "shared_epochs"  # in an optimizer's first group, so that a script which resumes from its own file goes on

_open: "weakref.WeakSet[Feed]" = weakref.WeakSet()


@dataclasses.dataclass(frozen=True)
class Owner:
    """What a feed needs of an optimizer, or of `LocalSteps`."""

    optimizers: Callable[[], Sequence[Optimizer]]
    followed: Callable[[], Sequence[LRScheduler]]
    steps_ahead: int  # the steps that a push is to bring batches for
    flush: Callable[[], None]  # pushes any steps that have not been
    catch_up: Callable[..., None]  # takes the shared weights, unless it has every push and is not told `always`
    discard: Callable[[], None]  # drops any steps that have not been pushed
    land: Callable[[], object] = tuple  # waits for a push that is under way
    before_edit: Callable[[Edited], object] = tuple  # that is about to be shared apart from any step


class Feed:
    def __init__(self, replica: Replica, policy: EditPolicy, owner: Owner, reseeds: bool, is_in_a_call: Hook) -> None:
        self._replica, self._policy, self.client, self._owner = replica, policy, replica.client, owner
        self.held, self._finder = HeldBatches(self.client, owner.steps_ahead), Finder()
        self.edits = EditsBetweenLoops(replica, policy, owner.before_edit)
        self.saves = saves.SavesBetweenLoops(replica, policy, self.edits.were_shared, Hook(self._pull), is_in_a_call)
        self.loops = self.steps = 0  # that the script has made
        self.version_after_loop = 0
        self.knows_the_step = False  # the script has asked how far the job is, so it need not count for itself
        self.is_used = self.has_called_stop = False
        self.steps_on_leftovers = False  # the script is known to step on an epoch's last batches, however few
        self._thread, self._is_rolled_back = threading.get_ident(), False
        self.last_loop: Any = None
        self._reached_epoch: int | None = None  # a later epoch that the job had reached when the last loop ended
        self._has_job_gone_on = False  # likewise, even if it did so only as that loop was ending
        self.is_inside = self._has_stepped = False  # the last loop, and in it
        self._uncounted: list[tuple[CodeType, int]] = []  # the stack of the last loop, if that did not count
        self._is_repeating = False  # the script has a batch that another worker has pushed
        self._is_padding = False
        self.steps_to_drop = 0  # they repeat some that the job has had
        self._gradient_before: gradients.Mark = ()  # as the script got its last batch
        self._with_gradients = 0  # how many of the batches that it has used since its last step have had one, at least
        self._broken_off: list[int] = []  # given back, though a step below the loop would push their gradients
        model, self._join_number = (self.client.server, self.client.name), self.client.shards[0].number
        self._is_first_here, self._has_skipped = model not in loop_counts.by_model, False
        self.is_to_reseed = reseeds and self._join_number > 0 and self._is_first_here
        earlier = loop_counts.by_model.setdefault(model, None)
        if earlier and earlier.lineage == lineage_of(self.client.epoch) and replica.structure.find(earlier.parameter()):
            self.loops, self._has_skipped = earlier.made, earlier.has_skipped  # this is the script's next phase
        replica.after_rollback.append(Hook(self._after_rollback))
        _open.add(self)

    def reseed(self) -> None:
        """Every worker but a run's first does that, once, as it begins to train."""
        if self.is_to_reseed:
            self.is_to_reseed = False
            randomness.reseed(self.client.name, self._join_number)

    def note_loaded_state(self) -> None:
        """A lone worker that resumes from the script's own file may have restored its generators too."""
        here = job.current()
        if self.is_to_reseed and here.workers == 1 and not here.restarted and self.client.is_alone():
            self.is_to_reseed = False

    @property
    def is_stopped(self) -> bool:
        """As the script is to see it."""
        return self.client.stopped and (
            self.has_called_stop or not (self.client.usable and self.saves.has_saves_to_repeat)
        )

    @property
    def is_new_to_rank_0(self) -> bool:
        """Whether this is rank 0 of several, and has not been to the end of this loop before a restart."""
        return self.saves.waiting.may_be_awaited and not self.edits.were_shared(self.loops + 1)

    @property
    def pushes(self) -> int:
        return self._replica.pushes

    # For the owner.

    def note_step(self) -> bool:
        """Returns whether this step is to be applied."""
        held, self._has_stepped = self.held, True
        self.steps += 1
        self.saves.note_step()
        if held.take_loss() or self._is_repeating or self.steps_to_drop:
            held.give_back(held.used)
            self.steps_to_drop = max(self.steps_to_drop - 1, 0)
            return False
        if self._broken_off:
            held.used += self._broken_off
            self._broken_off = []
            self._owner.land()
            with self.client.lock:
                held.ask()  # which takes them again, unless another worker has
            if held.take_loss():
                return False
        if held.used:
            is_usual = self.is_inside and not self._is_padding
            held.note_step(is_usual and bool(held.epoch and held.epoch.has(held.used[0])))
        self._with_gradients = 0
        return True

    def push(self, gradients: Gradients, options: tuple[Options, ...], written: list[Any]) -> bool:
        """As `Replica.push`, with the batches that have been stepped on. Returns whether it was dropped as stale."""
        replica, held = self._replica, self.held
        held.start_push()
        while held.sending:
            if not self.keeps_batches():
                return False
            try:
                dropped, batches = replica.push(gradients, options, written, held.commit())
            except RevokedError:
                held.note_revoked()
            else:
                held.after_push(batches)
                return dropped
        return replica.push(gradients, options, written)[0]

    def keeps_batches(self) -> bool:
        """Those that it is about to push. If another worker has had them, this one takes the shared weights."""
        if self.held.must_ask:
            self.held.ask()
        if has_lost := self.held.take_loss():
            self._replica.revert_buffers()
            self._replica.pull()
        return not has_lost

    def before_leaving(self, failed: bool) -> None:
        """With the client's lock. As in one process, the batches since the script's last step are never applied."""
        if not failed:
            self.check_has_lost_nothing()
        if failed or self.is_inside:
            return
        self.saves.before_leaving()
        self.drop_wrong_loads()
        if self.is_used:
            self.held.finish(self.held.used)
            if self.held.finished:
                self.held.ask()
            self.check_has_caught_up()
        self.edits.before_leaving()

    def check_has_lost_nothing(self) -> None:
        """Before the weights are taken as a result."""
        if self.is_used and self.client.lost:
            raise HogwildError(
                f"the tables of model {self.client.name!r} went back with a lost machine, after this worker's last"
                " batch. Start the worker again, to repeat the batches that they lack"
            )

    def _check_can_repeat(self) -> None:
        """Or a framework would go on to evaluate, save and bookmark tables that lack batches."""
        try:
            if not self.is_inside:
                self.check_has_lost_nothing()
        except HogwildError as error:
            self.client.failure = error
            raise error from None

    def check_has_caught_up(self) -> None:
        """For a script that is ending, and may save its model as the result."""
        if self._reached_epoch is not None and not (self._replica.pushes or self.client.stopped or self.is_inside):
            ahead, self._reached_epoch = self._reached_epoch, None
            if self.loops in self._record().phases:  # the script is about to make its next optimizer
                return
            raise failing_the_job(
                f"the run has reached epoch {ahead}, but this worker is ending after {self.loops} loops over epochs"
                " that were done already. If it stops early when a score stands still, count no epoch with"
                " `loader.was_done`. If it starts from an epoch in its own file, load the optimizer's state_dict() too."
                " If it has a budget, test that before each epoch: `while opt.version < budget`"
            )

    def _record(self, **fields: Any) -> Looped:
        with self._replica.locked():
            reply: Looped = self.client.request(Loops, **fields)
        return reply

    def _after_rollback(self) -> None:
        self._is_rolled_back, self._broken_off = self.is_used, []
        self.held.lose_all()
        self.held.take_loss()  # the owner drops those itself
        self.held.finished, self.held.may_take = [], False

    # For the loop.

    @contextlib.contextmanager
    def in_loop(self) -> Iterator[None]:
        """A loop that is left before any step has only looked at a batch. It counts if the next is at the same line."""
        self.client.check_usable()
        if self.steps and self._replica.owners.is_superseded:
            raise HogwildError(
                "a newer optimizer trains this model. Share the data again: `loader = new.share(loader)`"
            )
        held = self.held
        self.before_loop()
        self._share_edits_before_epoch()
        self._count_earlier_loops()
        stack = [(frame.f_code, line) for frame, line in traceback.walk_stack(inspect.currentframe())]
        self.loops += stack == self._uncounted and not self._has_stepped
        for each in () if self.is_used else self._companions():
            each.edits.before_first_loop(self.loops)
        for each in self._companions():
            with each._replica.locked():  # noqa: SLF001 (its own class)
                each.edits.drop_repeated_buffers()
        self.is_used, self._broken_off, self.steps_to_drop, self._reached_epoch = True, [], 0, None
        self.catch_up()
        if not self.gradient():  # so no step can push the batches that the last loop left
            held.finish(held.used)
        states, was_to_reseed = randomness.states_of(randomness.GLOBAL), self.is_to_reseed
        self.reseed()
        self.is_inside, self._has_stepped, is_whole = True, False, False
        self.saves.is_in_shared_loop = True
        try:
            yield
            for each in self._companions():
                each.share_last_edits()
            is_whole = True
        finally:
            was_inside, self.is_inside = held.place.pop("is_inside", False), False
            self.saves.is_in_shared_loop = False
            counts = not self.is_stopped if is_whole else self._has_stepped
            self._uncounted = [] if counts or is_whole else stack
            if counts:
                self.loops += 1
                for optimizer in self._owner.optimizers() or ():  # at exit, a loop may outlive them
                    optimizer.param_groups[0][LOOPS] = self.loops
                for local in self._replica.structure.trained[:1]:
                    made = loop_counts.LoopCount(
                        self.loops, lineage_of(self.client.epoch), weakref.ref(local.tensor), self._has_skipped
                    )
                    loop_counts.by_model[self.client.server, self.client.name] = made
            elif not (is_whole or self.steps) and (was_to_reseed or job.workers() > 1):
                randomness.set_states(randomness.GLOBAL, states)
                self.is_to_reseed = was_to_reseed
            if was_inside and not is_whole and self.client.usable:
                self._break_off()
            if counts:
                self._has_job_gone_on = self.last_loop.last_reply.reached_epoch is not None
                self.reach_point(bool(self.last_loop.reached_epoch), self.last_loop.was_overtaken)
            saves.after_any_loop()

    def before_loop(self) -> None:
        saves.before_any_loop()
        for each in self._companions():
            each.saves.watch()

    def _share_edits_before_epoch(self) -> None:
        """Rank 0's, which would otherwise change this epoch's training too. A late one waits for a step's check."""
        waiting = self.saves.waiting
        for each in self._companions() if waiting.may_be_awaited else ():
            if each.edits.have_been_made():
                waiting.note_edits()
                with each._replica.locked():  # noqa: SLF001 (its own class)
                    if not self._has_job_gone_on and each.client.has_every_push():
                        each.edits.share()

    def share_edits_in_loop(self) -> None:
        for each in self._companions():
            each.edits.share_in_loop()

    def reach_point(self, is_behind: bool, was_overtaken: bool) -> None:
        """After a loop that counts. It `is_behind` if the job has gone on to a later one."""
        for each in self._companions():
            each.edits.after_loop(self.loops)
            each.version_after_loop = each.client.version
            each.saves.reach(self.loops, is_behind, was_overtaken)

    @contextlib.contextmanager
    def in_framework_loop(self) -> Iterator[None]:
        """A framework numbers its own epochs, and steps on every batch that it takes."""
        saves.before_any_loop()
        held, self.is_used, self.is_inside = self.held, True, True
        self.client.has_like_data = True
        for shard in self.client.shards:
            shard.after_losing_rows = Hook(self._check_can_repeat)
        try:
            yield
        finally:
            self.is_inside = held.place["is_inside"] = False
            held.give_back(held.used, held.loading, held.granted)

    def _count_earlier_loops(self) -> None:
        """A script that has loaded its own file goes on from that file's epoch, as it would in one process."""
        if self.loops and not self.is_used:
            self._record(made=self.loops, is_new_phase=True)
        made = self.loops
        self.loops = self.loops or max(each.param_groups[0].get(LOOPS, 0) for each in self._owner.optimizers())
        if self._is_first_here and self.client.version and not (self.loops or self.is_used):
            self.loops = self._record().made_by_weights.get(self._policy.given_weights, 0)
        self._has_skipped |= self.loops > made

    def after_loop(self, reached_epoch: int | None) -> None:
        """For one that has run to its end. Scripts save there, in rank 0."""
        self._reached_epoch = reached_epoch
        weights = 0 if job.rank() or self.client.stopped else self._policy.hash_of_weights()
        if weights not in (0, self._policy.given_weights):
            self._record(made=self.loops, weights=weights)

    def _break_off(self) -> None:
        """If the server cannot be told now, it finds out from the next request, or when this worker has gone."""
        held = self.held
        self.after_batch()
        with contextlib.suppress(HogwildError), self.client.briefly():
            self._owner.land()
            self._broken_off = list(held.used)[: self._with_gradients]
            held.give_back(held.used, held.loading, held.granted)
            self.ask()
            if held.stepped:
                self.flush()

    def _companions(self) -> list["Feed"]:
        """This one, and the script's other optimizers that have no shared data of their own."""
        others = (each for each in _open if each.client.usable and not each.is_used)
        model = self.client.server, self.client.name
        own = (each for each in others if each._thread == self._thread)  # noqa: SLF001 (its own class)
        return [self, *(each for each in own if (each.client.server, each.client.name) != model)]

    def schedulers(self) -> Schedulers:
        owners = {each.client.name: each._owner for each in self._companions()}  # noqa: SLF001 (its own class)
        optimizers = {
            f"{name} {n}": each for name, owner in owners.items() for n, each in enumerate(owner.optimizers())
        }
        followed = [scheduler for owner in owners.values() for scheduler in owner.followed()]
        return Schedulers(self._finder.find(optimizers, followed), self._finder.first_rates)

    def use(self, batch: int) -> None:
        self.held.used.append(batch)
        self._gradient_before = self.gradient()

    def after_batch(self) -> bool:
        """Returns whether the script has made a gradient that no step has had yet."""
        is_new = bool(now := self.gradient()) and not gradients.is_same(now, self._gradient_before)
        if is_new and self.held.used:
            self._with_gradients = len(self.held.used)
        return is_new

    @property
    def has_part_of_a_step(self) -> bool:
        return bool(self._with_gradients and self.held.used)

    def own_groups(self) -> list[dict[str, Any]]:
        """Those with a rate, unless hogwild sets it."""
        optimizers = () if self._owner.followed() else self._owner.optimizers()
        return [group for each in optimizers for group in each.param_groups if group.get("lr") is not None]

    def frozen(self) -> list[Tensor]:
        """The parameters that have been frozen from the start."""
        untrained = (each for each in self._replica.structure.tensors if each not in self._replica.stepped)
        return [
            each.tensor for each in untrained if each.spec.frozen and not (each.trainer or each.tensor.requires_grad)
        ]

    def gradient(self) -> gradients.Mark:
        return gradients.mark_of_first(self._replica.structure.trained)

    def take(self) -> bool:
        self._owner.land()
        with self.client.lock:
            self.client.check_usable()
            return bool(self.held.granted) or self.held.take()

    def ask(self, **fields: Any) -> Shared:
        self._owner.land()
        with self._replica.locked():
            is_rolled_back = self._is_rolled_back or self.client.is_rolled_back
            reply = self.held.ask(is_rolled_back=is_rolled_back, **fields)
            self._is_rolled_back = is_rolled_back and not reply.is_known
        if self.held.take_loss():
            self._clear_gradients()
            self._owner.discard()
        return reply

    def flush(self) -> None:
        self._owner.flush()
        self.held.finish(self.held.stepped)  # any that are left had no gradients

    def catch_up(self) -> None:
        for each in self._companions():
            each._owner.catch_up()  # noqa: SLF001 (its own class)

    def catch_up_with_stop(self) -> None:
        """The script is about to take its model as the result."""
        self.saves.show_latest()
        is_due = self._replica.point_in_script and not (self.has_called_stop or self.is_inside)
        if is_due and self._policy.holds_the_model:
            self._owner.catch_up()

    def _pull(self) -> None:
        self._owner.catch_up(not self._policy.changed_names())

    def note_missed(self, batches: int, length: int) -> None:
        for each in self._companions():
            each.edits.note_missed(batches, length)

    def drop_wrong_loads(self) -> None:
        """With the client's lock. The script may have loaded one of those copies, and rank 0 loads the right one."""
        if self.saves.has_wrong_copies and self.edits.has_due_loads and self._policy.holds_the_model:
            self._replica.discard_edits(self._replica.loads.since_last_loop.intersection(self._replica.loads.tensors))
            self._replica.remote.discard(self._replica.remote.loaded())

    def share_loads(self) -> None:
        """With the client's lock."""
        if self.edits.has_due_loads:
            self.drop_wrong_loads()
            self.edits.share_loads()

    def share_last_edits(self) -> None:
        with self._replica.locked():
            self.share_loads()
            self.edits.share_at_end_of_loop()

    def share_at_barrier(self) -> None:
        if self._is_in_step_with_the_job:
            with self._replica.locked():
                self.edits.share_at_barrier()

    def pull_after_barrier(self) -> None:
        if self._is_in_step_with_the_job and self._policy.holds_the_model:
            self._pull()

    @property
    def _is_in_step_with_the_job(self) -> bool:
        """False if it has just joined a run that has begun. Its first step then settles what it has loaded."""
        return bool(self.steps or self.is_used or not self.client.version)

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        feeds, had_stepped, self._has_stepped = self._companions(), self._has_stepped, False
        self._gradient_before = self.gradient()
        try:
            self.saves.repeats_batch_before = self.loops + 1
            for each in feeds:
                each._is_repeating = True  # noqa: SLF001 (its own class)
            yield
        finally:
            self.saves.repeats_batch_before = None
            for each in feeds:
                each._is_repeating = False  # noqa: SLF001
                each._clear_gradients()  # noqa: SLF001
            self.steps_to_drop = int(not self._has_stepped)  # the script's step may come below its loop
            self._has_stepped |= had_stepped

    @contextlib.contextmanager
    def padding(self) -> Iterator[None]:
        """Inside it, backward passes add nothing to the gradients."""
        trained = [local for each in self._companions() for local in each._replica.structure.trained]  # noqa: SLF001
        try:
            self._is_padding = True
            with gradients.muted(trained):
                yield
        finally:
            self._is_padding = False

    def _clear_gradients(self) -> None:
        self._with_gradients, self._broken_off = 0, []
        gradients.clear(self._replica.structure.trained)
