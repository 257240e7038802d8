"""An edit or load that a script makes between two loops counts once, though a restarted worker makes them all again.

Rank 0 records how far it has shared its own. After a restart it drops those, and makes up for the ones that it has
missed. Each edit also bears its point in the script, so the servers skip one that another worker has made.
"""

import json
import math
from collections.abc import Callable, Iterable

from hogwild.protocol import limits
from hogwild.protocol.messages import Looped, Loops, Report
from hogwild.worker import job
from hogwild.worker.hooks import Hook
from hogwild.worker.replica.base_copies import Edited
from hogwild.worker.replica.policy import EditPolicy
from hogwild.worker.replica.replica import Replica, marking_changes
from hogwild.worker.replica.tensor import LocalTensor

_EDITS_SHARED = 1  # in `made_by_weights`, in place of a hash: the fewest loops after which rank 0 may have an edit left
_LAST_EDITS = "last_edits"  # a note: after how many loops rank 0 closed, and the tensors whose edits that shared
_USUAL_LEAD = 8  # batches of each worker's


class EditsBetweenLoops:
    """Callers hold the client's lock, except to say where the script is, and for those that take it."""

    def __init__(self, replica: Replica, policy: EditPolicy, before_sharing: Callable[[Edited], object]) -> None:
        self._replica, self._policy, self._client = replica, policy, replica.client
        self._before_sharing, policy.before_offer = before_sharing, Hook(self.share)
        self._loops: int | None = None  # that the script has made. None from its first step after those
        self._shared_at_barriers: set[LocalTensor] = set()
        self._has_joined_own_job = job.current().restarted or not self._client.version
        self._last_edits: list[LocalTensor] = []
        self._unshared_from: float | None = None

    def before_first_loop(self, loops: int) -> None:
        """What the script has done so far only offers first weights."""
        self._loops = loops

    def after_loop(self, loops: int) -> None:
        self._loops, self._replica.point_in_script, self._replica.is_late = loops, (loops, 0), False
        self._replica.loads.since_last_loop.clear()

    def note_missed(self, batches: int, length: int) -> None:
        """As the script gets its first batch of a loop, or finds none: so many were trained on without it."""
        self._replica.is_late = batches > max(length // 2, _USUAL_LEAD * job.workers())

    def drop_repeated_buffers(self) -> None:
        """Or its first push would write them, with the edits that a restarted worker has made again."""
        replica, loops = self._replica, self._loops
        if loops is not None and self._client.version and not self._policy.begun and self._policy.holds_the_model:
            buffers = [each for each in replica.bases.all_edited(replica.synced()) if each.spec.buffer]
            if repeated := buffers and list(set(buffers).difference(self._not_yet_shared(buffers, loops))):
                with marking_changes(repeated):
                    replica.fetch(repeated)

    def were_shared(self, loops: int) -> bool:
        """Whether this is rank 0, and has been past the code after so many loops, as before a restart."""
        if self._unshared_from is None and not job.rank():
            with self._client.lock:
                reply: Looped = self._client.request(Loops)
            # An older hogwild kept no record, so its run may have had any of them.
            self._unshared_from = reply.made_by_weights.get(_EDITS_SHARED, 0 if self._has_joined_own_job else math.inf)
        return loops < (self._unshared_from or 0)

    @property
    def are_due(self) -> bool:
        """Whether the script has made no step since it left a loop, in a run that has begun."""
        return bool(self._replica.point_in_script and self._client.version)

    def share(self) -> None:
        if self.are_due:
            self._share(self._edited())

    @property
    def has_due_loads(self) -> bool:
        return bool(self._replica.loads.since_last_loop) and self.are_due

    def share_loads(self) -> None:
        """Once the script trains on, since until then it may only be evaluating them."""
        replica, policy, point = self._replica, self._policy, self._replica.point_in_script
        if not (point and self.has_due_loads and policy.holds_the_model) or policy.changed_names():
            return
        if not policy.begun and (job.rank() or self.were_shared(point[0])):
            return
        recent = replica.loads.since_last_loop
        replica.look_ahead.remove()
        replica.bases.rebind()
        due = recent & replica.loads.tensors.keys()
        if loaded := dict.fromkeys(local for local in replica.synced() if local in due):
            self._before_sharing(loaded)
            replica.share(loaded)
        if tables := [local for local in replica.remote.loaded() if local in recent]:
            key = replica.hash_of_point(recent, "tables")
            replica.check_undoes_no_training(key, tables if replica.is_late else ())
            replica.remote.share_loads(key)

    def note_step(self) -> None:
        """Once that has shared the edits."""
        if self._loops is not None:
            self._replica.edited_in_training |= self._shared_at_barriers
            self._record()

    def share_in_loop(self) -> None:
        """The others take their weights as soon as the epoch ends, so a clip after its last step must be there."""
        if self._replica.edits_after_steps and not self._replica.point_in_script:
            with self._replica.locked():
                self._share(self._edited())

    def have_been_made(self) -> bool:
        """Whether the script has edited weights since its last loop."""
        with self._replica.locked():
            return self.are_due and bool(self._edited())

    def share_at_end_of_loop(self) -> None:
        """Or the loop's own last edits, such as a clip, would pass for those that follow it."""
        self.drop_repeated_buffers()
        self._share(self._edited())
        self.note_step()

    def share_at_barrier(self) -> None:
        """Frozen weights wait for a step unless the training edits them, since scripts merge adapters when it ends."""
        replica = self._replica
        usual = replica.edited_in_training.union(replica.structure.trained)
        edited = {
            local: rows
            for local, rows in self._edited().items()
            if local in usual and (local.tensor.requires_grad or local in replica.edited_in_training)
        }
        self._share(edited, in_training=False)
        self._shared_at_barriers.update(edited)
        if replica.point_in_script:
            loops, barriers = replica.point_in_script
            replica.point_in_script = loops, barriers + 1

    def before_leaving(self) -> None:
        """Only for the edits that the script makes after other loops too. `EditPolicy` shares a begun worker's."""
        self.drop_repeated_buffers()
        edited = self._edited() if self._replica.point_in_script else {}
        if self._replica.point_in_script and self._policy.holds_the_model:
            self._last_edits = self._replica.bases.all_edited()
        if edited and edited.keys() <= self._replica.edited_in_training:
            if not self._policy.begun:
                self.share()
            point = self._replica.point_in_script
            self._record()
            self._replica.point_in_script = point  # by which the servers know this edit, if rank 0 makes it again

    def after_leaving(self) -> None:
        """Once a close has shared them. A script that trains for longer may edit other tensors there too."""
        if self._last_edits and self._loops is not None and not job.rank():
            indices = [local.index for local in self._last_edits]
            if len(text := json.dumps([self._loops, indices], separators=(",", ":"))) <= limits.NOTE_LENGTH:
                self._client.request(Report, notes={_LAST_EDITS: text})

    def _not_yet_shared(self, edited: Iterable[LocalTensor], loops: int) -> list[LocalTensor]:
        """Of those that a worker with no step yet has edited after so many loops."""
        if job.rank() or self.were_shared(loops):
            return []
        closed_after, indices = json.loads(self._client.request(Report).notes.get(_LAST_EDITS, "[-1,[]]"))
        return [local for local in edited if not (closed_after == loops and local.index in indices)]

    def _edited(self) -> Edited:
        """Loads and buffers are left to the next step, and so is all of a module that has other tensors now."""
        replica = self._replica
        if not self._policy.holds_the_model or (self._policy.begun and self._policy.changed_names()):
            return {}
        replica.look_ahead.remove()
        found = replica.bases.edited() if self._policy.begun else dict.fromkeys(replica.bases.all_edited())
        own = set(replica.synced()).difference(replica.loads.tensors)
        return {local: rows for local, rows in found.items() if local in own and not local.spec.buffer}

    def _share(self, edited: Edited, in_training: bool = True) -> None:
        replica, point = self._replica, self._replica.point_in_script
        if not edited:
            return
        self._before_sharing(edited)
        if self._policy.begun:
            replica.share(edited, in_training)
        elif not (point and self._client.version):
            self._policy.offer()
        else:
            if due := self._not_yet_shared(edited, point[0]):
                replica.share({local: edited[local] for local in due}, in_training)
            replica.edited_in_training.update(edited if in_training else ())
            with marking_changes(edited):
                replica.fetch(list(edited))

    def _record(self) -> None:
        loops, self._loops, self._replica.point_in_script = self._loops, None, None
        if loops is not None and not job.rank() and (self._policy.begun or not self.were_shared(loops)):
            self._client.request(Loops, made=loops + 1, weights=_EDITS_SHARED)
