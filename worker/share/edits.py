"""An edit that a script makes between two loops counts once, though a restarted worker makes them all again.

Rank 0 records how far it has shared its own. After a restart it drops those, and makes up for the ones that it has
missed. Each edit also bears its point in the script, so the servers skip a late one that another worker has made.
"""

import math
from collections.abc import Callable

from hogwild.protocol.messages import Looped, Loops
from hogwild.worker import job
from hogwild.worker.hooks import Hook
from hogwild.worker.replica.base_copies import Edited
from hogwild.worker.replica.policy import EditPolicy
from hogwild.worker.replica.replica import Replica, marking_changes
from hogwild.worker.replica.tensor import LocalTensor

_EDITS_SHARED = 1  # in `made_by_weights`, in place of a hash: the fewest loops after which rank 0 may have an edit left


class EditsBetweenLoops:
    """Callers hold the client's lock, except to say where the script is, and for `were_shared`."""

    def __init__(self, replica: Replica, policy: EditPolicy, before_sharing: Callable[[Edited], object]) -> None:
        self._replica, self._policy, self._client = replica, policy, replica.client
        self._before_sharing, policy.before_offer = before_sharing, Hook(self.share)
        self._loops: int | None = None  # that the script has made. None from its first step after those
        self._shared_at_barriers: set[LocalTensor] = set()
        self._has_joined_own_job = job.current().restarted or not self._client.version
        self._unshared_from: float | None = None

    def before_first_loop(self, loops: int) -> None:
        """What the script has done so far only offers first weights."""
        self._loops = loops

    def after_loop(self, loops: int) -> None:
        self._loops, self._replica.point_in_script = loops, (loops, 0)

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

    def note_step(self) -> None:
        """Once that has shared the edits."""
        if self._loops is not None:
            self._replica.edited_in_training |= self._shared_at_barriers
            self._record()

    def share_at_end_of_loop(self) -> None:
        """Or the loop's own last edits, such as a clip, would pass for those that follow it."""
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
        edited = self._edited() if self._replica.point_in_script else {}
        if edited and edited.keys() <= self._replica.edited_in_training:
            if not self._policy.begun:
                self.share()
            self._record()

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
            if not (job.rank() or self.were_shared(point[0])):
                replica.share(edited, in_training, unless_made=True)
            replica.edited_in_training.update(edited if in_training else ())
            with marking_changes(edited):
                replica.fetch(list(edited))

    def _record(self) -> None:
        loops, self._loops, self._replica.point_in_script = self._loops, None, None
        if loops is not None and not job.rank() and (self._policy.begun or not self.were_shared(loops)):
            self._client.request(Loops, made=loops + 1, weights=_EDITS_SHARED)
