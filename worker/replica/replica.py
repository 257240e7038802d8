"""A worker's copy of a shared model, and every way that values move between the two. `policy.py` says when they do."""

import contextlib
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from hogwild.engine.calls import merging
from hogwild.protocol.batches import Commit
from hogwild.protocol.edits import ASSIGN, Change
from hogwild.protocol.entries import READ, Clipping, as_array
from hogwild.protocol.errors import HogwildError, LimitError, RejectedError
from hogwild.protocol.messages import Done, Edit, Report
from hogwild.protocol.rules import WEIGHTS, Options
from hogwild.worker.client.model import ModelClient
from hogwild.worker.client.tasks import despite_interrupts
from hogwild.worker.hooks import Hook
from hogwild.worker.replica.base_copies import Bases, Edited
from hogwild.worker.replica.edits import change_of, hash_of_load
from hogwild.worker.replica.loads import Loads
from hogwild.worker.replica.look_ahead import NO_PARAMETERS, LookAhead, Parameters
from hogwild.worker.replica.owners import Owners
from hogwild.worker.replica.plan import CopiedPlan, Gradients, PushPlan
from hogwild.worker.replica.sparse import SparseTables, sparse_weights
from hogwild.worker.replica.structure import Structure
from hogwild.worker.replica.tensor import LocalTensor, check_apart, fingerprint, names
from hogwild.worker.tables.remote import RemoteTables
from hogwild.worker.torch_internals import mark_edited
from hogwild.worker.warn import failing_the_job

_Plan = TypeVar("_Plan", bound=PushPlan)


class Replica:
    def __init__(
        self, client: ModelClient, structure: Structure, locked: Callable[..., Any],
        clamp: tuple[float, float] | None, clip_norm: float | None, rounding: float,
    ) -> None:  # fmt: skip
        """`locked` is `Session.call`. `rounding` is the relative error that compression gives a reply."""
        self.client, self.structure, self.locked = client, structure, locked
        self._clamp, self._clip_norm, self._rounding = clamp, clip_norm, rounding
        self._validates_first = clamp is not None or clip_norm is not None or len(client.shards) > 1
        self.bases = Bases()
        self.look_ahead = LookAhead(self.bases)
        self.loads = Loads(structure, Hook(self._before_load))
        self.owners = Owners(client, structure, Hook(self.around_reader))
        self._received_whole: list[LocalTensor] = []  # the tensors that every reply has whole
        self.sparse = SparseTables(client, self.bases, self.loads.tensors, self._received_whole)
        self.remote = RemoteTables(client, self._received_whole)
        self.pushes = 0  # its own that were applied
        self.stepped: set[LocalTensor] = set()  # those that have had a gradient in this worker
        self.edited_in_training: set[LocalTensor] = set()
        self.edits_after_steps = False  # the script's loop edits trained weights, as by clipping them
        self.point_in_script: tuple[int, int] | None = None  # between shared loops: how many, and the barriers since
        self.is_late = False  # the job has trained far beyond that point
        self._has_sparse_gradient: dict[LocalTensor, bool] = {}  # as of the last gradient of each
        self._plan: PushPlan | None = None
        self._planned_for = 0, NO_PARAMETERS  # the bases' generation, and the parameters that are to look ahead
        self._looks_ahead = False
        self._is_outline_stale = False
        self._epoch = 0  # as of the last restructuring
        self.after_rollback: list[Hook] = []  # each forgets what it holds from the training that was undone
        self.after_pull = Hook()
        self.has_earlier_weights = False  # in place of those that it last received
        self.around_reading: Callable[[], Any] = contextlib.nullcontext  # for an owner that holds unsent steps
        client.offer_from(Hook(self.own_copy), Hook(self._pushes_rows))

    @property
    def needs_restructuring(self) -> bool:
        """Whether a tensor has changed owner, a buffer has stopped being shared, or the model has been restored."""
        return self.owners.have_changed or self._is_outline_stale or self._epoch != self.client.epoch

    def synced(self) -> list[LocalTensor]:
        """The tensors that this worker holds, and keeps in step with our servers."""
        return [local for local in self.structure.tensors if not (local.remote or local.unshared or local.trainer)]

    def transferred(self) -> list[int]:
        """The indices of those that a step may send or receive whole."""
        return [
            local.index
            for local in self.synced()
            if local.spec.buffer or (local.index in self.client.live and not local.by_rows)
        ]

    def classify(self) -> None:
        """Decides which tensors a step deals with, and how."""
        self.bases.rebind()
        own, is_sparse, structure = self.synced(), self._has_sparse_gradient, self.structure
        tables = () if structure.steps_locally else sparse_weights(structure.module)
        self.sparse.watch((each for each in own if is_sparse.get(each, id(each.tensor) in tables)), structure.module)
        self._received_whole[:] = [local for local in own if local.index in self.client.live and not local.by_rows]
        trained = structure.trained if structure.steps_locally else is_sparse
        overwritten = self._received_whole + [local for local in trained if not local.by_rows]
        self.bases.track(own + list(self.owners.released), overwritten)

    def after_restructuring(self, new: Sequence[LocalTensor]) -> None:
        taken_back, self._is_outline_stale, self._epoch = self.owners.update(), False, self.client.epoch
        self.remote.attach(self.structure.module, self.structure.tensors, taken_back)
        self.classify()
        self.fetch([local for local in new if not (local.remote or local.trainer)])
        self._count_as_loaded([local for local in taken_back if not local.remote])
        if self.look_ahead.is_hooked:
            self.look_ahead.hook(self.structure.module)

    def _count_as_loaded(self, tensors: Sequence[LocalTensor]) -> None:
        """Has the next step assign these. Another optimizer has trained them, so our servers have an old copy."""
        for local, shared in self.read(tensors).items():
            local.base.copy_(torch.from_numpy(shared).view(local.spec.shape))
            self.loads.tensors[local] = 0  # which matches no fingerprint
            self.bases.suspect(local)

    def _before_load(self, local: LocalTensor) -> None:
        if self.client.usable:
            self.look_ahead.remove()
            if local.tensor.data_ptr() != local.pointer:
                self.bases.rebind()
            if local.by_rows:  # or a row that others have changed since this worker last read it would stay changed
                with self.client.lock:
                    self.sparse.refresh(local, again=True)

    def own_copy(self) -> dict[int, np.ndarray]:
        """Returns the dense base copies, by index, for a server that has lost its weights."""
        sound = (local for local in self._received_whole if not local.spec.buffer or local.base.isfinite().all())
        return {} if self.has_earlier_weights else {local.index: local.flatten(local.base) for local in sound}

    def _pushes_rows(self) -> bool:
        return any(local.remote or local.by_rows for local in self.structure.trained)

    # Edits.

    def changes(self, edited: Edited) -> list[Change]:
        if reclaimed := [local for local in edited if local.trainer]:
            self.owners.take_back(reclaimed)
            self._count_as_loaded(reclaimed)
        return [change_of(local, ids, local in self.loads.tensors, self._rounding) for local, ids in edited.items()]

    def hash_of_load(self) -> int:
        return hash_of_load(local for local in self.loads.tensors if not local.unshared)

    def hash_of_point(self, changed: Iterable[LocalTensor], kind: str = "edit") -> int:
        """The same in every worker that changes these weights at this point between two loops. Zero elsewhere."""
        if not self.point_in_script:
            return 0
        weights = sorted(local.index for local in changed if not local.spec.buffer)
        return zlib.crc32(repr((self.point_in_script, weights, kind)).encode()) + 1 if weights else 0

    def share(self, edited: Edited, in_training: bool = True) -> None:
        """Sends edits, unless another worker has made them at this point. If one is refused, those tensors go back."""
        client, loaded = self.client, self.loads.tensors

        def queue() -> None:
            for each in edits:
                each()
            self.accept(edited)

        def prepare(changes: dict[LocalTensor, Change], point: int, otherwise: int = 0) -> Callable[[], None]:
            if point and self.is_late:
                self.check_undoes_no_training(point, [local for local in changes if changes[local].method == ASSIGN])
            return client.prepare_edit(list(changes.values()), point or otherwise, since=0 if point else None)

        try:
            own = dict(zip(edited, self.changes(edited), strict=True))
            loads = {local: own.pop(local) for local in edited if local in loaded}
            points = self.hash_of_point(own), self.hash_of_point(self.loads.since_last_loop if loads else (), "load")
            edits = [  # apart, since a load that another worker has made is skipped
                prepare(own, points[0]),
                prepare(loads, points[1], 0 if self.stepped.isdisjoint(loaded) else self.hash_of_load()),
            ]
            if in_training:
                self.edited_in_training.update(own)
                self.edits_after_steps |= not (self.point_in_script or self.stepped.isdisjoint(own))
            despite_interrupts(queue)  # or the next step would find the same edits
            client.send_edits()
            if any(points):  # the servers may have skipped them
                with marking_changes(weights := [local for local in edited if local in loads or not local.spec.buffer]):
                    self.fetch(weights)
        except (RejectedError, LimitError):
            self.fetch(list(edited))
            self.note_refusal()
            raise

    def check_undoes_no_training(self, point: int, assigned: Iterable[LocalTensor]) -> None:
        replaced = [local for local in assigned if local.tensor.requires_grad]
        if replaced and not self.client.request(Edit, edits=(), load=point, based_on=0).repeated:
            raise failing_the_job(
                f"only this worker has replaced {names(replaced)} between two loops, and the others have trained on"
                " without that, so it would undo their training. Make the change in every worker: it counts once."
                " Then start again, with a new folder or fresh=True"
            )

    def accept(self, edited: Edited) -> None:
        """Copies their values into their base copies, once the servers have the same."""
        self.bases.accept(edited)
        for local in edited:
            self.loads.tensors.pop(local, None)

    def share_before_push(self) -> list[LocalTensor]:
        """Shares every edit, except for the buffers that the push itself is to write, which it returns."""
        if self.remote.all:
            self.remote.share_loads()
        self.bases.scan()
        edited = self.bases.edited()
        if self.bases.has_unshared_a_buffer:
            self.classify()
            self._is_outline_stale = True  # so that the next step sends the outline
        if not edited:
            self.loads.tensors.clear()
            return []
        loaded = self.loads.tensors
        written = [local for local in edited if local.is_written_whole and not local.trainer and local not in loaded]
        if len(written) < len(edited):
            self.share({local: edited[local] for local in edited.keys() - written})
        loaded.clear()
        return written

    @contextlib.contextmanager
    def keeping_edits(self, among: Iterable[LocalTensor]) -> Iterator[None]:
        """Takes the edits out of these tensors, and merges them with whatever values arrive meanwhile."""
        loaded = dict(self.loads.tensors)
        changes = {
            local: change_of(local, None, local in loaded, self._rounding) for local in self.bases.all_edited(among)
        }
        try:
            for local in changes:
                local.write(local.base)
            yield
        finally:
            for local, change in changes.items():
                if self.client.is_rolled_back and local not in loaded:
                    continue
                merging.apply(change, values := local.values())
                local.assign(values)
                self.bases.suspect(local)
            self.loads.tensors.update({local: loaded[local] for local in changes.keys() & loaded.keys()})

    # Pushing.

    def push(
        self,
        gradients: Gradients,
        groups: tuple[Options, ...],
        written: list[LocalTensor],
        commit: Commit | None = None,
    ) -> tuple[bool, tuple[int, ...] | None]:
        """Follows `share_before_push`. Returns whether the push was dropped as stale, and the reply's `batches`."""
        client, plan, batcher = self.client, self._loaded_plan(PushPlan, gradients, written), self.remote.batcher
        rows = self._share_rows_in(plan) if plan.rows else {}
        clipping = self._validate(plan, len(client.shards) > 1) if self._validates_first else None
        if plan.lookups:
            self.remote.before_push(plan.lookups)
        prefetched = batcher.before_push() if batcher.has_work else ()
        try:
            lookups = [*plan.lookups, *prefetched] if prefetched else plan.lookups
            client.keep_level()
            done = client.transfer(plan.entries, groups, clipping, lookups, commit)
            dropped, batches, self._looks_ahead = done.dropped, done.batches, done.look_ahead
            if prefetched and not done.unread:
                batcher.after_push()
            plan.finish()
        except BaseException as error:
            self.bases.accept(dict.fromkeys(plan.received) | rows)  # even half of a reply is not the script's edit
            if isinstance(error, RejectedError):
                self.revert_buffers()
            raise
        self.note_push(dropped)
        self.bases.note_push()
        self._after_reply()
        if self.sparse.all or self.remote.all:
            self._after_pushing_rows(rows)
        self.look_ahead.after_step()
        return dropped, batches

    def _after_reply(self, versions: Sequence[int] = ()) -> None:
        self.client.note_weights(versions)
        if self.client.needs_pull:
            self.pull(tables=False)
            if not versions and (missed := self.bases.edited()):  # the pull has compared large frozen ones whole
                self.share(missed)
        if self._looks_ahead:
            self.hook_look_ahead()

    def copy_push(self, gradients: Gradients, written: list[LocalTensor]) -> tuple[CopiedPlan, Clipping | None]:
        """As `push`, up to the sending, which is left to another thread. It makes all of the server's checks."""
        plan = self._loaded_plan(CopiedPlan, gradients, written)
        clipping = self._validate(plan, checks_all=True)
        self.bases.accept(dict.fromkeys(written))
        self.look_ahead.after_step()
        return plan, clipping

    def take_copied_reply(self, plan: CopiedPlan, done: Done, versions: Sequence[int]) -> None:
        self.look_ahead.remove()
        self.bases.rebind()
        received = set(plan.received).intersection(self.bases.tensors)
        with self.keeping_edits(received.intersection(self.bases.edited())):
            plan.take_reply(received)
            self.bases.accept(dict.fromkeys(received))
        self._looks_ahead = done.look_ahead
        self._after_reply(versions)

    def _loaded_plan(self, kind: type[_Plan], gradients: Gradients, written: list[LocalTensor]) -> _Plan:
        plan, ahead = self._plan, self.look_ahead.ahead if self._looks_ahead else NO_PARAMETERS
        is_current = self._planned_for == (self.bases.generation, ahead)
        if isinstance(plan, kind) and is_current and plan.written == written and plan.load(gradients):
            return plan
        return self._new_plan(kind, gradients, written, ahead)

    def _new_plan(
        self, kind: type[_Plan], gradients: Gradients, written: Sequence[LocalTensor], ahead: Parameters
    ) -> _Plan:
        self._plan, trained, known = None, self.structure.trained, self._has_sparse_gradient
        pairs = zip(trained, gradients, strict=True)
        kinds = {
            local: each.layout is not torch.strided for local, each in pairs if each is not None and not local.remote
        }
        if changed := [local for local, is_sparse in kinds.items() if known.get(local) != is_sparse]:
            known.update(kinds)
            self.stepped.update(kinds)
            self.classify()
            if edited := self.bases.all_edited(local for local in changed if not local.by_rows):
                self.share(dict.fromkeys(edited))
        if self._planned_for[0] != self.bases.generation:
            check_apart(self.structure.tensors)
        self.look_ahead.use([local for local in kinds if id(local.tensor) in ahead and not local.by_rows])
        plan = kind(trained, gradients, written, self._received_whole, self.look_ahead.offsets, self.bases.checksums)
        if not plan.load(gradients):
            raise HogwildError("a gradient changed during step(), from another thread; nothing was applied")
        self._plan, self._planned_for = plan, (self.bases.generation, ahead)
        return plan

    def hook_look_ahead(self) -> None:
        """Called only once there is a look-ahead, since the hooks slow every call of a module a little."""
        if not self.look_ahead.is_hooked:
            self.look_ahead.hook(self.structure.module)

    def note_push(self, dropped: bool = False) -> None:
        self.pushes += not dropped
        self.owners.note_push()

    def _share_rows_in(self, plan: PushPlan) -> Edited:
        """Shares the edits in the rows that it pushes, and returns all of those rows."""
        rows = {each.local: each.ids.numpy() for each in plan.rows}
        found = {
            local: self.bases.edited_rows(local, ids) for local, ids in rows.items() if self.bases.is_sampled(local)
        }
        if edited := {local: ids for local, ids in found.items() if len(ids)}:
            self.share(dict(edited))
        return dict(rows)

    def _after_pushing_rows(self, rows: Edited) -> None:
        self.sparse.after_step(self.pushes, rows)
        self.remote.after_step()
        for local in rows.keys() & self.edited_in_training:  # such a loop may edit the rows that it has just trained
            self.bases.suspect(local, rows[local])

    def _validate(self, plan: PushPlan, checks_all: bool) -> Clipping | None:
        """Clamping would hide a fault from the server, and shards must all take a push or none."""
        try:
            clipping = plan.measure(self._clamp, self._clip_norm)
            if checks_all:
                plan.check_rows_and_buffers()
        except RejectedError:
            self.note_refusal()
            raise
        return None if self._clamp is None and self._clip_norm is None else clipping

    def note_refusal(self) -> None:
        """Tells the server that this worker has refused a push of its own."""
        self.client.request(Report, rejected=True)
        self.revert_buffers()

    def revert_buffers(self) -> None:
        """For a batch that is not pushed. One that made a NaN gradient has usually ruined running statistics too."""
        self.fetch(self.bases.all_edited(local for local in self.synced() if local.spec.buffer))

    # Pulling.

    def pull(self, tables: bool = True) -> None:
        """Takes the shared values, and keeps any edits. Without `tables`, those are left to be refreshed by rows."""
        client = self.client
        with self.keeping_edits(local for local in self.synced() if tables or not local.by_rows):
            while True:  # through the transport first, which is quick, and recovers from a restore
                client.note_pull()
                self.classify()
                try:
                    client.transfer(as_array(local.whole_entry(READ) for local in self._received_whole))
                    for local in self._received_whole:
                        local.copy_from_host()
                except BaseException:
                    self.bases.accept(dict.fromkeys(self._received_whole))
                    raise
                client.note_weights()
                if not client.needs_pull:
                    break
                client.refresh()
            done = set(self._received_whole)
            self.fetch([local for local in self.synced() if local not in done and (tables or not local.by_rows)])
        if client.is_rolled_back:
            self._forget_undone_training()
        if tables:
            self.sparse.after_step(self.pushes)
            self.remote.after_pull()
        self.after_pull()

    def _forget_undone_training(self) -> None:
        self.fetch([local for local in self.synced() if local.by_rows and local not in self.loads.tensors])
        self.remote.after_pull()
        for offsets in self.look_ahead.offsets.values():
            offsets.zero_()
        for forget in self.after_rollback:
            forget()
        self.client.finish_rollback()

    def read(self, tensors: Sequence[LocalTensor]) -> dict[LocalTensor, np.ndarray]:
        """Their shared values, flat."""
        arrays = {local: np.empty(local.count, local.spec.stored) for local in tensors}
        if arrays:
            self.client.fetch({(local.index, WEIGHTS): values for local, values in arrays.items()})
        return arrays

    def fetch(self, tensors: Sequence[LocalTensor]) -> None:
        """Takes the shared values, and discards any edits."""
        if tensors:
            self.bases.rebind()
            try:
                fetch_into(self.client, [local for local in tensors if not local.unshared])
            finally:
                self.accept(dict.fromkeys(tensors))

    @contextlib.contextmanager
    def around_reader(self, ids: Collection[int]) -> Iterator[None]:
        """Lets `hogwild.pull` load the same shared model into the tensors with these ids, without making an edit."""
        if not (read := [local for local in self.synced() if id(local.tensor) in ids]):
            yield
            return
        with self.around_reading(), self.locked(True):
            self.look_ahead.remove()
            self.bases.rebind()
            yield
            self.accept(dict.fromkeys(read))

    def discard_edits(self, tensors: Iterable[LocalTensor]) -> None:
        for local in tensors:
            local.write(local.base)
            self.loads.tensors.pop(local, None)

    def close(self) -> None:
        self.look_ahead.hook(None)
        self.look_ahead.use(())
        self.loads.hook(None)
        self.sparse.watch((), self.structure.module)
        self.remote.detach()
        if self.client.usable:
            self.owners.close()
        self.client.close()


def fetch_into(client: ModelClient, tensors: Sequence[LocalTensor]) -> None:
    arrays = weights_of(tensors)
    client.fetch(arrays)
    for local in tensors:
        local.assign(arrays[local.index, WEIGHTS])


def weights_of(tensors: Iterable[LocalTensor]) -> dict[tuple[int, str], np.ndarray]:
    return {(local.index, WEIGHTS): local.values() for local in tensors}


@contextlib.contextmanager
def marking_changes(tensors: Iterable[LocalTensor]) -> Iterator[list[LocalTensor]]:
    """Fills its list with the tensors that change inside it, and has a backward pass that needs them fail."""
    before = {local: fingerprint(local.data) for local in tensors}
    changed: list[LocalTensor] = []
    yield changed
    changed += [local for local, known in before.items() if fingerprint(local.data) != known]
    mark_edited([local.tensor for local in changed if not local.tensor.is_inference()])
