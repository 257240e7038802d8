"""A worker's membership of one shared model, from joining to leaving. An optimizer has one, and so has `LocalSteps`."""

import collections
import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, Self

from torch import Tensor

from hogwild.protocol.errors import HogwildError, MismatchError, UnreachableError
from hogwild.protocol.messages import Report, check_tag
from hogwild.protocol.model import ModelSpec
from hogwild.worker import exit_status, worker_status
from hogwild.worker.client import registration
from hogwild.worker.client.model import FROM_A_HANDLER, ModelClient
from hogwild.worker.discovery import environment
from hogwild.worker.hooks import Hook
from hogwild.worker.optim import lifetime
from hogwild.worker.optim.claim import ModelClaim
from hogwild.worker.optim.keywords import Keywords
from hogwild.worker.optim.overlap import Overlap, check_can_overlap
from hogwild.worker.optim.progress import Progress, checked_report
from hogwild.worker.optim.schedule import FollowedSchedules
from hogwild.worker.replica.policy import EditPolicy
from hogwild.worker.replica.replica import Replica
from hogwild.worker.replica.structure import Groups, Structure
from hogwild.worker.share.feed import Feed, Owner
from hogwild.worker.share.shared_data import SharedData
from hogwild.worker.tables import joining
from hogwild.worker.tables.source import hold_rows_from
from hogwild.worker.transports.choice import candidates
from hogwild.worker.warn import warn

STOP_POLL_SECONDS = 0.5
_BFLOAT16_ROUNDING = 2.0**-7


class CallStack(threading.local):
    """Whether this thread is in a call, and so may hold the client's lock, which a signal handler must not wait for."""

    def __init__(self) -> None:
        self.is_in_a_call, self._after = False, collections.deque[Callable[[], object]]()

    @contextlib.contextmanager
    def enter(self) -> Iterator[None]:
        if self.is_in_a_call:
            yield
            return
        try:
            self.is_in_a_call = True
            yield
        finally:
            self.is_in_a_call = False
            while self._after:
                self._after.popleft()()

    def postpones(self, call: Callable[[], object]) -> bool:
        """Whether it is in one. `call` is then made when that ends."""
        if self.is_in_a_call:
            self._after.append(call)
        return self.is_in_a_call


class Session:
    def __init__(
        self, describe: Callable[[ModelSpec | None], Structure], groups: Callable[[], Groups], keywords: Keywords,
        hyperparameters: Callable[[], dict[str, str]], owner: Owner,
    ) -> None:  # fmt: skip
        """`describe` is given the spec of the stored model that this worker is about to join, if there is one."""
        self._is_stepping, self.calls = False, CallStack()
        self._postponed = collections.deque[Callable[[], object]]()  # what signal handlers have asked for
        self.overlap: Overlap | None = None
        self.heard_at = time.monotonic()
        self.followed = FollowedSchedules()
        endpoints = environment.endpoints(keywords.address, keywords.timeout, start=True)
        keywords.check_shards(len(endpoints))
        name = keywords.name or lifetime.default_name(endpoints, keywords.fresh)
        transports = functools.partial(candidates, keywords.transport, keywords.compress)
        self.client = client = ModelClient(
            endpoints, name, keywords.timeout, transports, environment.is_private(endpoints)
        )
        with contextlib.ExitStack() as undo:
            undo.callback(client.close)
            self._claim = ModelClaim(client, hyperparameters)  # before anything changes
            undo.callback(self._claim.close)
            if stored := None if keywords.fresh else client.describe()[0].spec:
                registration.check_versions(client, even_in_use=False)
            structure = describe(stored)
            if keywords.overlap:
                check_can_overlap(structure)
            if keywords.fresh:
                hold_rows_from(endpoints[0], name)
            undo.callback(joining.restorer(structure.tensors))
            joining.bring_rows(structure.tensors, groups(), client, stored, replaces=keywords.fresh)
            left_behind = joining.left_behind(structure.tensors, client, stored)
            structure.started_by(
                lifetime.start_again(endpoints, name, keywords.timeout) if keywords.fresh else keywords.started_by
            )
            if keywords.fresh:
                undo.push(lifetime.tell_of_replaced)
            rounding = _BFLOAT16_ROUNDING if keywords.compress == "bfloat16" else 0.0
            self.replica = Replica(
                client, structure, Hook(self.call), keywords.clamp_bounds, keywords.clip_norm, rounding
            )
            undo.callback(self.replica.close)
            self.replica.after_rollback.append(Hook(self.followed.rewind))
            self.policy = EditPolicy(self.replica, groups)
            adopted = self.policy.join(keywords.staleness)
            lifetime.tell_of_resuming(self.replica, self.policy.given_weights, adopted, left_behind, keywords)
            self.feed = Feed(self.replica, self.policy, owner, keywords.reseed, Hook(self.is_in_a_call))
            self.overlap = Overlap(self.replica, self.feed.held) if keywords.overlap else None
            undo.pop_all()
        for shard in client.shards if len(endpoints) > 1 else ():
            shard.add_fallback(*candidates("wire"))

    @property
    def interrupts(self) -> bool:
        """With the lock held: whether this call has come in the middle of another, as a signal handler's does."""
        if self.overlap:
            self.overlap.wait()
        return self._is_stepping or self.client.busy

    @property
    def version(self) -> int:
        return (self.overlap or self.client).version

    def is_in_a_call(self) -> bool:
        return self.calls.is_in_a_call or self._is_stepping

    @contextlib.contextmanager
    def call(self, may_interrupt: bool = False) -> Iterator[None]:
        """Holds the client's lock, for anything but a step that the script asks for."""
        self.client.check_usable()
        with self.calls.enter(), self.client.lock:
            if self.interrupts:
                if not may_interrupt:
                    raise HogwildError(FROM_A_HANDLER)
                yield
                return
            if self.overlap:  # a call that may interrupt leaves the model alone, since it may be in use
                self.overlap.land() if may_interrupt else self.overlap.finish()
            self._run_postponed()
            self.client.check_usable()
            yield
            self._after_reply()
            self._run_postponed()

    def step(self, take: Callable[[float | None], bool], lr: float | None) -> None:
        """As `call`, but quicker. `take` returns whether it has pushed."""
        with self.client.lock:
            if self.interrupts:
                raise HogwildError(FROM_A_HANDLER)
            self._is_stepping = True
            try:
                if take(lr):
                    self._after_reply()
                    if self.heard_at > self.policy.outliner.due_at:
                        self.policy.outliner.send()
            finally:
                self._is_stepping = False
                if self._postponed:
                    self._run_postponed()

    def _after_reply(self) -> None:
        self.heard_at = time.monotonic()
        if self.followed.schedulers:
            self.followed.advance(self.version)

    def may_close(self, close: Callable[[], None]) -> bool:
        """False if it is closed, or in the middle of another call. `close` is then called after that one."""
        with self.client.lock:
            if self.interrupts:
                self._postponed.append(close)
                return False
            with contextlib.suppress(HogwildError):
                self._run_postponed()
            return self.client.usable

    def _run_postponed(self) -> None:
        while self._postponed and self.client.usable:
            (first, *rest), self._postponed = self._postponed, collections.deque()  # or `first` would run the rest
            try:
                first()
            finally:
                self._postponed.extendleft(reversed(rest))

    def report_progress(
        self, counts: Mapping[str, int], metrics: Mapping[str, Iterable[float | Tensor]], notes: Mapping[str, str]
    ) -> Progress:
        fields = checked_report(counts, metrics, notes)
        send = functools.partial(self.client.request, Report, **fields)
        with self.call(may_interrupt=True):
            if self.client.busy and any(fields.values()):  # only this worker's own connection can report exactly once
                self._postponed.append(send)
            reply = self.client.progress() if self.client.busy else send()
        return Progress(reply.counters, reply.metrics, reply.notes, reply.stopped)

    def checkpoint(self, tag: str | None, share: Callable[[str | None], object]) -> None:
        """`share` sends what has changed here since the last step."""
        if tag is not None:
            check_tag(tag)
        with self.call(may_interrupt=True), self.client.unless_busy() as client:
            if client is self.client:
                client.check_in()
            elif [each.epoch for each in client.describe()] != [each.epoch for each in self.client.shards]:
                return self._postponed.append(functools.partial(self.checkpoint, tag, share))  # it has old weights
            if tag is not None:
                self.feed.check_has_lost_nothing()
            if not self.interrupts:
                if self.overlap:
                    self.overlap.finish()
                self.replica.look_ahead.remove()
                share(tag)
            return client.checkpoint(tag)

    def share_before_leaving(self, asked: bool, failed: bool, missed_pushes: bool = False) -> bool:
        """As in `EditPolicy`. After a failure the weights may be half changed, so they are not shared."""
        replica, is_shared = self.replica, False
        replica.look_ahead.remove()
        self.client.shorten_timeout()
        try:
            with contextlib.suppress(MismatchError):  # a model that has since been deleted needs nothing more
                if replica.pushes:
                    self.client.check_in()
                self.feed.before_leaving(failed)
                is_shared = not failed and self.policy.share_before_leaving(asked, missed_pushes)
                if is_shared:
                    self.feed.edits.after_leaving()
                if threading.main_thread().is_alive():  # the script may yet read its tables
                    self.policy.refresh_tables(again=asked)
                    replica.remote.before_closing()
        except UnreachableError as error:
            if asked and replica.bases.all_edited():
                raise
            if asked:
                warn(f"closing without word from the server: {error}")
        if not failed:
            self.feed.saves.check_results()
        return is_shared

    def close(self, owner: object, asked: bool) -> None:
        with contextlib.closing(self._claim), contextlib.closing(self.replica):
            self.feed.saves.close()
            if self.overlap:
                self.overlap.thread.close()
            bases = self.replica.bases
            is_shared = self.replica.pushes and bases.all_fit() and not bases.all_edited(self.replica.stepped)
            weights = self.policy.hash_of_weights() if is_shared else 0
            lifetime.closed(owner, self.replica, asked and sys.exc_info()[0] is None, weights)


class SessionOwner:
    """What a script can do alike with an optimizer and with `LocalSteps`."""

    _session: Session

    @property
    def version(self) -> int:
        """Pushes applied by all workers, as of the last reply. Between shared loops, those that the weights have."""
        session, feed = self._session, self._session.feed
        feed.knows_the_step = True
        if session.replica.point_in_script and not feed.is_inside:  # or a budget could end the script with old weights
            return min(max(feed.version_after_loop, session.client.based_on[0]), session.version)
        return session.version

    @property
    def transport(self) -> str:
        """The transport in use, to the first shard."""
        return self._session.client.shards[0].transport.name

    def share(self, data: Any) -> SharedData:
        """Divides a `DataLoader` or a sequence among the workers. Each loop over the result is the job's next epoch."""
        self._session.client.check_usable()
        worker_status.note_sharing()
        return SharedData(data, self._session.feed, self)

    @property
    def has_like_data(self) -> bool:
        """Set it if this worker draws from the same data as the others. It then never waits to be kept level."""
        return self._session.client.has_like_data

    @has_like_data.setter
    def has_like_data(self, is_alike: bool) -> None:
        self._session.client.has_like_data = bool(is_alike)

    def stop(self) -> None:
        """Ends the run: `stopped` becomes true for every worker of this model."""
        with self._session.call(may_interrupt=True):
            self._session.feed.check_has_caught_up()
            self._session.client.stop()
            self._session.feed.has_called_stop = True

    @property
    def stopped(self) -> bool:
        """Whether any worker has called `stop()`. Asks the server if it has not just heard from it."""
        session, client = self._session, self._session.client
        if not (client.stopped or client.closed) and time.monotonic() - session.heard_at > STOP_POLL_SECONDS:
            session.report_progress({}, {}, {})
        if (is_stopped := session.feed.is_stopped) and client.usable and not session.is_in_a_call():
            session.feed.catch_up_with_stop()
        return is_stopped

    def _close(self, asked: bool, failed: bool) -> None:
        """It is not `asked` at exit or when collected, and has `failed` if an exception is on its way."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        lifetime.close(self, asked=kind is None, failed=kind is not None)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then this module's names may be gone, as they are if dill is installed
            with exit_status.failing_on_error():
                lifetime.close(self, asked=False, failed=False)

    def __getstate__(self) -> NoReturn:
        raise HogwildError(
            f"a hogwild.{type(self).__name__} belongs to the process that made it, and cannot be pickled or copied:"
            " build it in the child, with the server's address. To save an optimizer's state, use state_dict()"
        )
