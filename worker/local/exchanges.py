"""Sends a round's changes as a push, and takes in the reply. At most one exchange is under way."""

import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from hogwild.engine.calls import faults
from hogwild.protocol.edits import Change
from hogwild.protocol.entries import READ, WHOLE, Entry, as_array
from hogwild.protocol.errors import RejectedError, RevokedError, UnreachableError
from hogwild.protocol.messages import Census, Counted, Report
from hogwild.protocol.rules import Options
from hogwild.worker.client.tasks import Task, TaskThread, despite_interrupts
from hogwild.worker.hooks import Hook
from hogwild.worker.local.changes import LocalChange, Measured
from hogwild.worker.local.copies import WeightCopies
from hogwild.worker.local.peers import Peers
from hogwild.worker.local.rounds import Rounds
from hogwild.worker.local.schedule import JobSchedule
from hogwild.worker.local.settings import Settings
from hogwild.worker.optim.session import Session
from hogwild.worker.replica.edits import change_of, is_weight_decay
from hogwild.worker.replica.tensor import LocalTensor
from hogwild.worker.warn import warn

_MOST_REFUSALS = 10  # in a row
_LOOK_AHEAD = 0.25  # of the part of its change that the server did not take. The others are about to push much the same


@dataclasses.dataclass
class _Exchange:
    """The thread reads and writes only this, and each change's `shared`."""

    steps: int
    measured: dict[LocalChange, Measured]
    edits: list[Change]  # of the tensors that are not trained
    untrained: list[LocalTensor]
    received: dict[LocalTensor, np.ndarray] = dataclasses.field(default_factory=dict)  # of those
    statistics: dict[int, LocalTensor] = dataclasses.field(default_factory=dict)  # by index, among the edited ones
    weight: float = 0.0  # until it is about to be pushed
    refusal: RejectedError | None = None
    is_void: bool = False  # it was refused, or its model has been rolled back
    thread: int = dataclasses.field(default_factory=threading.get_ident)  # the script's
    is_level: bool = False  # its worker waited for the others' rounds, so its reply has them


def _is_finite(state: object) -> bool:
    if isinstance(state, dict | list | tuple):
        return all(map(_is_finite, state.values() if isinstance(state, dict) else state))
    if isinstance(state, Tensor) and state.is_sparse:
        state = state.coalesce().values()
    return bool(torch.as_tensor(state).isfinite().all()) if isinstance(state, Tensor | float) else True


def _is_averaged(local: LocalTensor) -> bool:
    return local.spec.buffer and local.spec.is_statistic and local.stored.is_floating_point


def _entry(local: LocalTensor, action: int, source: int, target: int) -> Entry:
    return Entry(local.index, action, WHOLE, local.count, source=source, target=target, itemsize=local.stored.itemsize)


class Exchanges:
    def __init__(
        self, session: Session, settings: Settings, thread: TaskThread, optimizers: Sequence[Optimizer],
        wrappers: Sequence[object],
    ) -> None:  # fmt: skip
        self._session, self._replica, self._client = session, session.replica, session.client
        self._settings, self._thread, self._optimizers = settings, thread, optimizers
        self._wrappers, self._copies = wrappers, WeightCopies([*optimizers, *wrappers])
        self._held, self.schedule = session.feed.held, JobSchedule(session)
        self.rounds = Rounds(settings.every, len(optimizers))
        self.changes: dict[LocalTensor, LocalChange] = {}  # of every tensor that has been trained
        self._edited: dict[LocalTensor, bool] = {}  # untrained ones that a step has found so; whether by a load
        self._unsent_edits: list[Change] = []
        self._has_fallen_behind = False  # an exchange since the last step has found others far ahead
        self.missed_pushes = False  # and their pushes came after the script could have changed the model
        self._under_way: tuple[Task, _Exchange] | None = None
        self._refusals = self._steps_sent = self._counted_at = 0  # the last is by the server's clock
        counted = self._census()
        self._peers, self._counted_at = Peers(settings.every, counted.others), counted.clock
        self._client.offer_from(Hook(self._own_copy))
        self._replica.after_rollback.append(Hook(self._after_rollback))
        self.track_trained()

    def _after_rollback(self) -> None:
        """An optimizer's moments have the gradients that were undone."""
        for optimizer, local in itertools.product((*self._optimizers, *self._wrappers), self.changes):
            getattr(optimizer, "state", {}).pop(local.tensor, None)
        self.schedule.rewind()
        self.reset()

    def _own_copy(self) -> dict[int, np.ndarray]:
        trained = {local.index: each.shared.view(-1).numpy() for local, each in self.changes.items()}
        return self._replica.own_copy() | trained

    def track_trained(self) -> None:
        """Adds any tensors that are newly trained. An edit that one holds becomes part of its change."""
        for local in self._replica.structure.trained:
            if local not in self.changes:
                self.changes[local] = LocalChange(local)
                self._edited.pop(local, None)

    # In the script's thread.

    @property
    def is_under_way(self) -> bool:
        return self._under_way is not None

    @property
    def has_reply(self) -> bool:
        return self._under_way is not None and self._under_way[0].done

    def note_edits(self) -> None:
        """A load into trained weights is shared now, and any other edit with the next exchange."""
        replica, loaded = self._replica, self._replica.loads.tensors
        replica.bases.scan()
        edited = replica.bases.edited()
        if any(
            local in self.changes and local in edited and not is_weight_decay(local.base, local.data)
            for local in loaded
        ):
            self.land()
            load = dict.fromkeys(local for local in loaded if local in edited)
            for local in load.keys() & self.changes.keys():
                self.changes[local].note_load()
            with self._session.call():
                replica.share(load)
            edited = replica.bases.edited()
        for local in edited:
            if change := self.changes.get(local):
                change.note_edit()
                replica.bases.accept({local: None})
            else:
                self._edited[local] = self._edited.get(local, False) or local in loaded
        replica.edited_in_training.update(edited.keys() - loaded.keys())
        loaded.clear()
        self.missed_pushes = self._has_fallen_behind = False

    def after_step(self, stepped: Sequence[LocalTensor]) -> None:
        self._copies.note_step(stepped)
        self._replica.bases.accept_step(stepped)
        for local in stepped:
            self.changes[local].is_rounded = False
        known = self._replica.stepped
        known.update(local for local in stepped if local not in known and local.tensor.grad is not None)

    def send(self) -> None:
        """Untrained tensors go as they are now, unless they have been loaded since the last step."""
        replica, held = self._replica, self._held
        if held.stepped and held.must_ask:
            with self._session.call():
                held.ask()
            if held.take_loss():
                self.discard()
        untrained = [local for local in replica.synced() if local not in self.changes]
        due = (local for local in untrained if local.spec.buffer or local in self._edited)
        edited = replica.bases.all_edited(local for local in due if local not in replica.loads.tensors)
        edits = self._unsent_edits + [change_of(local, None, self._edited.get(local, False)) for local in edited]
        measured = {each: each.measure() for each in self.changes.values()}
        exchange = _Exchange(self.rounds.steps, measured, edits, untrained)
        exchange.statistics = {each.index: each for each in edited if _is_averaged(each) and not self._edited.get(each)}
        task = Task(functools.partial(self._exchange, exchange))

        def dispatch() -> None:
            for change, measured in exchange.measured.items():
                change.start_from(measured)
            replica.bases.accept(dict.fromkeys(edited))
            self._under_way, self._edited, self._unsent_edits = (task, exchange), {}, []
            self.schedule.note_sent(exchange.steps)
            self._held.start_push()
            self.rounds.start_next()
            self._thread.send(task)

        despite_interrupts(dispatch)  # no change may be both forgotten and unsent

    def land(self, touch_model: bool = True) -> None:
        """Waits for the reply. Trained tensors take it in when they `move`."""
        if not self._under_way:
            return None
        task, exchange = self._under_way
        had_ended = task.done
        self._thread.finish(task)
        if task.error:
            self._under_way = None
            if not exchange.weight:  # otherwise it may have been applied, and must never be twice
                self._unsent_edits = exchange.edits
                for change, measured in exchange.measured.items():
                    change.unsend(measured)
                if had_ended and isinstance(task.error, UnreachableError):
                    return self.check_in()  # the server may be back, and nothing is lost
            else:
                self._held.give_back(self._held.sending)
            raise task.error
        if not exchange.is_void:
            self._refusals = 0
            for change, measured in exchange.measured.items():
                change.take_reply(measured, exchange.weight, is_latest=not self.rounds.steps)
            looks_ahead = touch_model and exchange.weight < 1 and not exchange.is_level
            self._look_ahead(exchange.measured if looks_ahead else {}, exchange.weight)
            if touch_model and exchange.received:
                self._take_untrained(exchange.received)
        else:
            self.schedule.forget_sent()
            if exchange.refusal:  # they would only be refused again
                self._held.finish(self._held.sending)
            self._held.give_back(self._held.sending, self._held.stepped)
            if not exchange.refusal:
                self._held.lose_all()
            if touch_model:
                self._start_from_shared()
        self._under_way = None
        return self._tell_of(exchange.refusal) if exchange.refusal else None

    def discard(self) -> None:
        """Undoes the steps that have not been sent."""
        self.land()
        self._held.give_back(self._held.sending, self._held.stepped)
        self._start_from_shared()

    def _take_untrained(self, received: dict[LocalTensor, np.ndarray]) -> None:
        own = set(self._replica.synced())
        news = [
            local
            for local, values in received.items()
            if local in own and values.tobytes() != local.flatten(local.base).tobytes()
        ]
        found = self._replica.bases.edited() if news else {}
        missed = [local for local in self._replica.bases.all_edited(news) if local not in found]
        self._edited = dict.fromkeys(missed, False) | self._edited  # in a large frozen tensor, and from before a step
        with self._replica.keeping_edits(news):
            for local in news:
                local.assign(received[local])
                self._replica.bases.accept({local: None})

    def move(self, tensors: Collection[LocalTensor]) -> None:
        """Gives these the last reply."""
        loaded = self._replica.loads.tensors
        if due := [local for local in tensors if self.changes[local].has_reply and local not in loaded]:
            with self._copies.following(due):
                for local in due:
                    self.changes[local].move()

    def _look_ahead(self, sent: dict[LocalChange, Measured], weight: float) -> None:
        if sent:
            self._replica.hook_look_ahead()
        self._replica.look_ahead.use([change.local for change in sent])
        for local, offsets in self._replica.look_ahead.offsets.items():
            offsets.copy_(-_LOOK_AHEAD * (1 - weight) * sent[self.changes[local]].gradient)

    def _start_from_shared(self) -> None:
        replica = self._replica
        replica.discard_edits(
            [local for local in replica.bases.all_edited(replica.synced()) if local not in replica.loads.tensors]
        )
        self.pull(replica.pull)
        for optimizer in self._optimizers:  # or a NaN in a moment would ruin every later round
            for parameter in [parameter for parameter, state in optimizer.state.items() if not _is_finite(state)]:
                del optimizer.state[parameter]

    def _tell_of(self, refusal: RejectedError) -> None:
        self._refusals += 1
        cause = str(refusal).replace("its gradient", "its change")
        if self._refusals >= _MOST_REFUSALS:
            raise RejectedError(
                f"{cause}, for {self._refusals} rounds in a row. Lower the learning rate, or look for bad data"
            )
        warn(
            f"a round of local steps was refused: {cause}. This worker goes on from the shared weights, and any of its"
            " optimizer state that is not finite starts again"
        )

    def catch_up(self, pull: Callable[[], None], always: bool) -> None:
        """Sends every step. Unless `always`, it needs no `pull` if that has brought a reply."""
        if self._send_the_rest(touch_model=True) and not always:
            self.move(self.changes)
        else:
            self.pull(pull)
        self.missed_pushes = False

    def send_last_steps(self, touch_model: bool) -> None:
        others_pushes = self._session.policy.others_pushes
        self._send_the_rest(touch_model)
        self.missed_pushes |= self._has_fallen_behind and self._session.policy.others_pushes > others_pushes

    def _send_the_rest(self, touch_model: bool) -> bool:
        """Leaves the servers with every step. Returns whether that took an exchange."""
        self.land(touch_model)
        is_unsent = any(each.is_unsent for each in self.changes.values())
        if pushes := bool(self.rounds.steps or self._edited or self._unsent_edits or is_unsent):
            self.send()
            self.land(touch_model)
        rounded = {each: each.measure(as_edit=True) for each in self.changes.values() if each.is_rounded}
        with self._session.call():
            self._client.prepare_edit([each.edit for each in rounded.values() if each.edit and len(each.edit.values)])()
            self._note_sent(rounded)
            self._client.send_edits()
        return pushes

    def note_shared(self) -> None:
        """Notes that the replica has shared the edits by itself. Every step must have been sent."""
        self._note_sent({each: each.measure() for each in self.changes.values()})

    @staticmethod
    def _note_sent(sent: dict[LocalChange, Measured]) -> None:
        for change, measured in sent.items():
            change.start_from(measured)
            change.shared -= measured.change

    def pull(self, take: Callable[[], object]) -> None:
        """`take` leaves the shared values in the base copies. Whatever has not been sent is dropped."""
        with self._session.call(), self._copies.following(list(self.changes)):
            self._count_the_others()
            take()
            self._peers.note_fresh_weights()
        self.reset()

    def reset(self) -> None:
        self.rounds.start_next()
        self._edited, self._unsent_edits = {}, []
        for change in self.changes.values():
            change.reset()
        self._look_ahead({}, 1.0)

    # In either thread.

    def _census(self) -> Counted:
        with self._session.call():
            return self._client.request(
                Census, made=self._steps_sent, every=self._settings.every, since=self._counted_at
            )

    def _count_the_others(self) -> None:
        counted = self._census()
        self._peers.note(counted.others, self._steps_sent)
        self._counted_at = counted.clock

    def check_in(self) -> None:
        with self._session.call():
            self._peers.meet(self._census().others)

    def _exchange(self, exchange: _Exchange) -> None:
        with self._session.call():
            self._steps_sent += max(exchange.steps, 1)  # so that the others hear of one that holds only an edit
            self._count_the_others()
            try:
                if not self._client.is_rolled_back:
                    self._push(exchange)
                exchange.is_void = self._client.is_rolled_back
            except RevokedError:
                exchange.is_void = True
            except RejectedError as error:
                exchange.refusal, exchange.is_void = RejectedError(str(error)), True  # without its traceback's tensors
                self._client.request(Report, rejected=True)

    def _averaged(self, exchange: _Exchange, weight: float) -> list[Change]:
        """Moves running statistics, such as BatchNorm's, only part of the way from the shared ones to this worker's."""
        if weight == 1 or not exchange.statistics:
            return exchange.edits
        shared = self._replica.read(list(exchange.statistics.values()))

        def averaged(edit: Change) -> Change:
            if (local := exchange.statistics.get(edit.tensor)) is None:
                return edit
            old = shared[local][edit.mask.reshape(-1)]
            return edit._replace(values=np.where(np.isfinite(old), old + weight * (edit.values - old), edit.values))

        return list(map(averaged, exchange.edits))

    def _push(self, exchange: _Exchange) -> None:
        client, weight = self._client, self._peers.weight
        # A worker that ends together with this one can have sent its last whole round, and the rest.
        self._has_fallen_behind |= max(self._peers.rounds_missed, default=0) > 2
        gradients = {change: measured.gradient * weight for change, measured in exchange.measured.items()}
        for change, gradient in gradients.items():  # before any edit is sent, or any shard takes its part
            if gradient.numel() and not math.isfinite(gradient.abs().max().square()):
                raise faults.refusal(change.local.spec.name, faults.BAD_GRADIENT)
        edits = self._averaged(exchange, weight) + [each.edit for each in exchange.measured.values() if each.edit]
        if edits := [each for each in edits if len(each.values)]:
            client.prepare_edit(edits)()
            exchange.edits = []  # the client now sees to them, whatever fails
            exchange.measured = {change: each.without_edit() for change, each in exchange.measured.items()}
            client.send_edits()
        live = (local for local in exchange.untrained if local.index in client.live)
        received = {local: np.empty(local.count, local.spec.stored) for local in live}
        entries = [
            _entry(each.local, 0, values.data_ptr(), each.shared.data_ptr()) for each, values in gradients.items()
        ]
        entries += [_entry(local, READ, 0, values.ctypes.data) for local, values in received.items()]
        settings = self._settings
        options = Options(lr=settings.outer_lr, momentum=settings.outer_momentum, delay=round(self._peers.workers))
        exchange.weight = weight
        done = client.transfer(as_array(entries), (options,), commit=(commit := self._held.commit()))
        if commit:
            self._held.after_push(done.batches)
        exchange.is_level = client.keep_level(self._steps_sent, exchange.thread)
        if exchange.is_level:
            client.transfer(as_array(entry._replace(action=READ) for entry in entries))
            self._count_the_others()
        if client.is_rolled_back:  # so it has not been applied
            return
        self._replica.note_push()
        client.note_weights()
        self.schedule.count_sent()
        if client.needs_pull:
            client.refresh()
            client.note_pull()
            received = self._replica.read(exchange.untrained)
        exchange.received = received
        self._peers.note_fresh_weights()
