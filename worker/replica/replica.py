"""A worker's copy of a shared model, and every way that values move between the two."""

import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from hogwild.protocol.entries import READ, Clipping, as_array
from hogwild.protocol.errors import HogwildError, RejectedError
from hogwild.protocol.rules import WEIGHTS, Options
from hogwild.worker import stage
from hogwild.worker.client.model import ModelClient
from hogwild.worker.replica.baselines import fingerprint
from hogwild.worker.replica.batching import Batcher
from hogwild.worker.replica.edits import Editor
from hogwild.worker.replica.plan import Gradients, PushPlan, Rows, put_rows
from hogwild.worker.replica.row_baseline import RowBaseline
from hogwild.worker.replica.staleness import StalenessAlarm, warn_of_edits_ahead
from hogwild.worker.replica.tensors import LocalTensor, warn_of_aliases
from hogwild.worker.replica.watch import DIRECT_BUDGET, SERVED_BUDGET, Watch
from hogwild.worker.torch_internals import mark_edited

_process = os.getpid()  # kept up to date, to spare each step a system call
_ELEMENTS_A_READ = 1 << 22


def _note_fork() -> None:
    global _process
    _process = os.getpid()


os.register_at_fork(after_in_child=_note_fork)


class Replica:
    def __init__(
        self,
        client: ModelClient,
        tensors: list[LocalTensor],
        clamp: tuple[float, float] | None = None,
        clip_norm: float | None = None,
    ) -> None:
        self.client, self.tensors = client, tensors
        self._clamp, self._clip_norm = clamp, None if clip_norm is None else float(clip_norm)
        self._clips, self._sharded = clamp is not None or clip_norm is not None, len(client.shards) > 1
        self.lock = threading.RLock()  # a socket takes one thread at a time
        self.pid = _process
        self.closed = False
        self.outdated = False  # the next step must end with a full pull
        self.neighbours_changed = False  # another optimizer of this process has taken over some of its tensors
        self.has_sent_gradients = False
        self.superseded_at = -1  # its count of pushes when a newer optimizer began to train the same tensors
        self.left_by_trainers: dict[LocalTensor, int] = {}  # the fingerprint of each when its own optimizer closed
        self.watch = Watch()
        self.batcher = Batcher(client)
        self.editor = Editor(client, self.watch)
        self.alarm = StalenessAlarm(client)
        self.trained: list[LocalTensor] = []
        self.pushes, self.joined_at = 0, 0  # its own that were applied; the version that it began from
        self._followed: list[LocalTensor] = []  # the dense parameters that every step refreshes
        self._stale_tables: list[LocalTensor] = []  # to be fetched whole after the next push
        self._warned_of_rows = self._warned_of_momentum = self._stepped_since_pull = False
        self._plan: PushPlan | None = None
        self.stepping = False
        self._being_shared: Sequence[LocalTensor] = ()
        self._copying, own_copy = threading.Lock(), weakref.WeakMethod(self._own_copy)
        for shard in client.shards:
            shard.own_copy = lambda pushing: method(pushing) if (method := own_copy()) else {}

    def _own_copy(self, pushing: bool) -> dict[int, np.ndarray]:
        """For a server that has lost its weights. Outside a push, the script may have put others in their place."""
        with self._copying, contextlib.suppress(HogwildError):  # each shard asks, from a thread of its own
            edited = [] if pushing else self.watch.all_edited(self._followed)
            if all(local in self._being_shared or self.watch.baselines[local].habitual for local in edited):
                buffers = (each for each in self.watch.buffers if each.index in self.client.live)
                sound = (each for each in buffers if each.data.isfinite().all())
                return {local.index: local.values() for local in (*self._followed, *sound)}
        return {}

    def check_usable(self) -> None:
        if _process != self.pid:
            raise HogwildError(
                "a hogwild optimizer belongs to the process that made it, and this is a fork: build it in the child"
            )
        if self.closed:
            raise HogwildError("this optimizer is closed")

    @property
    def usable(self) -> bool:
        return not self.closed and _process == self.pid

    def close(self) -> None:
        if self.usable:
            self.closed = True
            self.client.close()

    @property
    def foreign_pushes(self) -> int:
        """Those of other workers since this one joined, as of the last reply."""
        return self.client.version - self.joined_at - self.pushes

    def classify(self) -> None:
        """Decides which tensors a step deals with."""
        self._plan, own = None, self.own()
        self.trained = [local for local in self.tensors if local.group != READ]
        self._followed = [
            local for local in own if local.index in self.client.live and not (local.by_rows or local.spec.buffer)
        ]
        direct = self.client.shards[0].transport.name == "direct"
        self.watch.arrange(own, self._followed, DIRECT_BUDGET if direct else SERVED_BUDGET)

    def own(self, remote: bool = False) -> list[LocalTensor]:
        """Those that are kept in step with our servers."""
        return [
            local for local in self.tensors if (remote or not local.remote) and not (local.private or local.trainer)
        ]

    def transferred(self) -> list[int]:
        return [local.index for local in self._followed + self.watch.buffers]

    def share_edits(self, tensors: Sequence[LocalTensor]) -> None:
        """Those that the watch has just found."""
        try:
            self._being_shared = tensors
            self._stale_tables += self.editor.share(tensors, self.foreign_pushes)
        except RejectedError:
            self.fetch(tensors)
            self.note_refusal()
            raise
        finally:
            self._being_shared = ()
        self.editor.warn()

    def push(self, gradients: Gradients, groups: tuple[Options, ...]) -> bool:
        """Returns whether the push was dropped as stale. The caller has dealt with what `watch.edited` found."""
        if (plan := self._plan) is None or self.watch.moved or not plan.load(gradients):
            plan = self._new_plan(gradients)
        if plan.rows or plan.woken:
            self._share_edits_in_the_way(plan)
            if self.client.spec.rule == "SGD":
                self._warn_of_momentum(plan, groups)
        clipping = self._check_first(plan) if self._clips or self._sharded else None
        rows, ahead = plan.rows, self.batcher.before_push() if self.batcher.has_work else ()
        # Even half of a reply is not the user's edit. Here and below `finally` would not do: Ctrl-C may land inside it.
        try:
            done = self.client.transfer(
                plan.entries, groups, clipping, [*plan.lookups, *ahead] if ahead else plan.lookups
            )
            dropped = done.dropped
            if ahead and not done.unread:
                self.batcher.after_push()
            plan.finish()
            self._note_reply(plan, rows, True)
        except BaseException as error:
            self._note_reply(plan, rows, False)
            if isinstance(error, RejectedError):
                self._revert_buffers()
                self.alarm.explain(error, self.pushes, self.foreign_pushes)
            raise
        self.pushes += not dropped
        self._stepped_since_pull = True
        if self.client.caught_up() or self.outdated or self._stale_tables:
            self._catch_up_with_others()
        if self.watch.looks_around:
            stage.note_step()
            self.alarm.check(self.pushes, self.foreign_pushes, groups)
        return dropped

    def _note_reply(self, plan: PushPlan, rows: list[Rows], finished: bool) -> None:
        for local, _, _, _, ids in rows:
            if table := self.table(local):
                table.note_push(ids)
        self.watch.after_step(plan if finished else None)
        if plan.woken:
            self.watch.accept(plan.woken)

    def _new_plan(self, gradients: Gradients) -> PushPlan:
        self._plan = None
        self.watch.follow_moves()
        for local, gradient in zip(self.trained, gradients, strict=True):
            if not (gradient is None or local.by_rows or local.remote) and gradient.layout is not torch.strided:
                self._refresh_by_rows(local)
        plan = PushPlan(self.trained, gradients, self._followed, self.watch.buffers, self.client.live)
        if not plan.load(gradients):
            raise HogwildError("a gradient or a buffer changed during step(), from another thread; nothing was applied")
        self._plan, self.watch.moved = plan, False
        self.has_sent_gradients |= any(gradient is not None for gradient in gradients)
        if self.watch.may_overlap:
            self.watch.may_overlap = False
            warn_of_aliases(self.tensors)
        return plan

    def _share_edits_in_the_way(self, plan: PushPlan) -> None:
        """The watch only samples what steps do not usually overwrite."""
        edited = self.watch.all_edited(plan.woken) if plan.woken else []
        for local, _, _, _, ids in plan.rows:
            if (table := self.table(local)) and len(found := table.takes_push(ids)):
                table.ids = found
                edited.append(local)
        if edited:
            self.share_edits(edited)

    def _warn_of_momentum(self, plan: PushPlan, groups: tuple[Options, ...]) -> None:
        for local, *_ in plan.rows:
            if groups[local.group].momentum and not self._warned_of_momentum:
                self._warned_of_momentum = True
                warnings.warn(
                    f"momentum moves only the rows of {local.spec.name!r} that a gradient names, where torch.optim.SGD"
                    " moves them all. For torch's result use sparse=False, or no momentum in its group",
                    stacklevel=2,
                )

    def _catch_up_with_others(self) -> None:
        tables, self._stale_tables = self._stale_tables, []
        for local in tables:
            self.refresh_table(local)
        if self.client.caught_up() or self.outdated:
            if edited := self.watch.all_edited(local for local in self.own() if not local.by_rows):
                self.share_edits(edited)
            self.pull(tables=False)

    def _refresh_by_rows(self, local: LocalTensor) -> None:
        if edited := self.watch.all_edited([local]):
            self.share_edits(edited)
        local.by_rows = True
        self.classify()
        if not self._warned_of_rows:
            self._warned_of_rows = True
            warnings.warn(
                f"parameter {local.spec.name!r} has sparse gradients, but more than an Embedding may read it, so only"
                " the rows that this worker pushes are refreshed. Pass the module to the optimizer; if you have,"
                " use sparse=False or call pull()",
                stacklevel=2,
            )

    def _check_first(self, plan: PushPlan) -> Clipping | None:
        """Clamping would hide a fault from the server, and shards must all take a push or none."""
        try:
            clipping = plan.measure(self._clamp, self._clip_norm)
            if self._sharded:
                plan.check_rows_and_buffers()
        except RejectedError as error:
            self.note_refusal()
            self.alarm.explain(error, self.pushes, self.foreign_pushes)
            raise
        return clipping if self._clips else None

    def note_refusal(self) -> None:
        """After this worker has refused a push of its own."""
        self.client.report(rejected=True)
        self._revert_buffers()

    def _revert_buffers(self) -> None:
        """The batch that made a NaN gradient has usually spoilt running statistics too."""
        self.fetch(self.watch.buffers)

    def table(self, local: LocalTensor) -> RowBaseline | None:
        baseline = self.watch.baselines.get(local)
        return baseline if isinstance(baseline, RowBaseline) else None

    def read_rows(self, local: LocalTensor, ids: Tensor) -> Tensor:
        """The current values of some rows, whose ids are on the CPU, in range and increasing."""
        values = torch.empty((len(ids), *local.spec.shape[1:]), dtype=local.stored, device="cpu")
        self._read_rows(local, ids, values)
        return values

    def refresh_rows(self, local: LocalTensor, ids: np.ndarray, pushed_next: bool = False) -> None:
        """As `read_rows`, but each goes to its own place in the worker's table. Rows that hold edits stay."""
        if not (table := self.table(local)):
            return
        if local.tensor.data_ptr() != local.pointer:
            self.watch.follow_moves()
        table.check_witnesses()
        forgets = pushed_next and table.is_trusted and self.watch.may_forget(table, len(ids))
        if not forgets:
            self.watch.note_touched()
        if len(edited := table.forget(ids) if forgets else table.edited(ids)):
            table.suspect(edited)
            ids = np.setdiff1d(ids, edited, assume_unique=True)
        index = torch.from_numpy(ids)
        try:
            if local.staged:
                put_rows(local.data, index, self.read_rows(local, index))
            else:
                self._read_rows(local, index, None)
            table.note_witnesses() if forgets else table.note(ids)
        except BaseException:
            table.note_witnesses() if forgets else table.note(ids)
            raise

    def refresh_table(self, local: LocalTensor) -> None:
        """All of its rows that hold no edits."""
        if not self.watch.all_edited([local]):
            return self.fetch([local])
        rows, step = local.spec.rows, _ELEMENTS_A_READ // max(local.spec.row_length, 1) + 1
        for start in range(0, rows, step):
            self.refresh_rows(local, np.arange(start, min(start + step, rows)))

    def _read_rows(self, local: LocalTensor, ids: Tensor, into: Tensor | None) -> None:
        with self.lock:
            self.check_usable()
            self.client.transfer(as_array([local.rows_entry(READ, ids, 0, into)]))
            self.note_lookup()

    def note_lookup(self) -> None:
        """A model of nothing but tables is as fresh as the rows that it has just read."""
        if not self._followed:
            self.client.caught_up()

    def pull(self, tables: bool = True) -> None:
        """Takes everything, over any edits. Without `tables`, it leaves those to be refreshed row by row."""
        self.outdated = self._stepped_since_pull = False
        self.watch.follow_moves()
        while True:
            # Through the transport first, which is quick, and recovers from a restore.
            self.classify()
            try:
                self.client.transfer(as_array(local.whole_entry(READ) for local in self._followed))
                for local in self._followed:
                    local.unstage()
                self.watch.accept(self._followed)
            except BaseException:
                self.watch.accept(self._followed)
                raise
            if not self.client.caught_up():
                break
            self.client.refresh()
        done = set(self._followed)
        self.fetch([local for local in self.own() if local not in done and (tables or not local.by_rows)])

    def drop_look_ahead(self, loaded: Iterable[LocalTensor]) -> None:
        """Takes the true weights, except over loads and edits."""
        if not (self._stepped_since_pull and self.client.policy.paced and 0 < self.pushes < self.client.version):
            return
        whole = [local for local in self.own() if not (local.by_rows or local.spec.buffer)]
        if self.superseded_at == self.pushes or not all(local.fits(local.tensor) for local in whole):
            return
        spared = set(loaded)
        edited = self.watch.all_edited(ahead := [local for local in self._followed if local not in spared])
        with self.marking(unedited := [local for local in ahead if local not in edited]):
            self.fetch(unedited)
        self._stepped_since_pull = False
        warn_of_edits_ahead(edited)

    def fetch(self, tensors: Sequence[LocalTensor]) -> None:
        if not tensors:
            return
        self.watch.follow_moves()
        arrays = {(local.index, WEIGHTS): local.values() for local in tensors if not local.private}
        try:
            self.client.fetch(arrays)
            for local in tensors:
                if not local.private:
                    local.assign(arrays[local.index, WEIGHTS])
            self.watch.accept(tensors)
        except BaseException:
            self.watch.accept(tensors)
            raise
        self.editor.fetched_at.update((local, self.foreign_pushes) for local in tensors if local.by_rows)

    @contextlib.contextmanager
    def marking(self, tensors: Iterable[LocalTensor]) -> Iterator[list[LocalTensor]]:
        """Fills its list with the tensors that change inside it, and has a backward pass that needs them fail."""
        self.watch.follow_moves()
        before = {local: fingerprint(local.data) for local in tensors if not local.private}
        changed: list[LocalTensor] = []
        yield changed
        changed += [local for local, known in before.items() if fingerprint(local.data) != known]
        mark_edited([local.tensor for local in changed if not local.tensor.is_inference()])
        self.watch.accept(changed)

    def accept(self, tensors: Sequence[LocalTensor]) -> None:
        """Takes what these hold for the shared values."""
        self.watch.follow_moves()
        self.watch.accept(tensors)
        for local in tensors:
            if local.spec.buffer and not local.private:
                local.take_snapshot()


def weights_of(tensors: Iterable[LocalTensor]) -> dict[tuple[int, str], np.ndarray]:
    return {(local.index, WEIGHTS): local.values() for local in tensors}
