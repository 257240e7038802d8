"""A restarted rank 0 passes through epochs that are done. That must not spoil what its script saved after them.

So it overwrites none of those files. And after each such epoch its model has the weights that it had then, so that the
script works out its best score again, and a later epoch that is worse does not replace the best one.
"""

import collections
import os
import threading
import weakref
from collections.abc import Callable

from hogwild.worker import job
from hogwild.worker.hooks import CopyHook, HiddenHook, Hook
from hogwild.worker.replica.policy import EditPolicy
from hogwild.worker.replica.replica import Replica, marking_changes
from hogwild.worker.replica.tensor import LocalTensor
from hogwild.worker.share.save_sites import current_site, watch_writers
from hogwild.worker.share.saved_weights import SavedWeights
from hogwild.worker.torch_internals import own_parameters, save_hooks
from hogwild.worker.warn import failing_the_job

_watching: "weakref.WeakSet[SavesBetweenLoops]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_watching.clear)


def is_repeated() -> bool:
    """As the script saves anything: whether it made that save before a restart."""
    return any([each.note_save() for each in _of_this_thread()])  # noqa: C419 (each of them must hear of it)


def before_any_loop() -> None:
    for each in _of_this_thread():
        each.before_loop()


def after_any_loop() -> None:
    for each in _of_this_thread():
        each.after_loop()


def _of_this_thread() -> list["SavesBetweenLoops"]:
    return [each for each in _watching if each.thread == threading.get_ident() and each.is_usable]


class SavesBetweenLoops:
    def __init__(
        self, replica: Replica, policy: EditPolicy, has_passed: Callable[[int], bool], pull: Callable[[], object],
        is_in_a_call: Callable[[], bool],
    ) -> None:  # fmt: skip
        """`has_passed` says whether rank 0 has been past the code after so many loops."""
        self._replica, self._policy, self._client = replica, policy, replica.client
        self._has_passed, self._pull, self._is_in_a_call = has_passed, pull, is_in_a_call
        replica.after_pull = Hook(self._show)
        self.thread = threading.get_ident()
        self._saved: SavedWeights | None = None
        self._point, self._is_behind = 0, False  # the second, if the job has gone on to a later epoch
        self._hooks: list[HiddenHook] = []
        self._is_between_loops = False
        self.repeats_batch_before: int | None = None  # this point, while the script has a batch that is done
        self._new_sites: set[str] = set()  # they wait for the next loop, so that a script's last save costs nothing
        self._shown: int | None = None  # the point whose weights the model has, in place of the shared ones
        self._shown_whole: set[int] = set()
        self._repeated: dict[str, set[int]] = collections.defaultdict(set)  # the points of each site

    @property
    def is_usable(self) -> bool:
        return self._client.usable and not self._replica.owners.is_superseded

    def watch(self) -> None:
        if not (job.rank() or self._client.is_temporary or self in _watching):
            _watching.add(self)
            watch_writers(is_repeated)

    def reach(self, point: int, is_behind: bool) -> None:
        self._point, self._is_behind = point, is_behind

    def after_loop(self) -> None:
        self._is_between_loops = bool(self._point or self._client.stopped)
        if module := self._replica.structure.module if self._is_between_loops and not self._hooks else None:
            parts = (part for part in module.modules() if len(own_parameters(part)))
            self._hooks = [CopyHook(save_hooks(part), self._before_copy) for part in parts]
        if self._is_behind and not (self._policy.begun or self._client.stopped) and self._policy.holds_the_model:
            with self._replica.locked():
                if self._has_passed(self._point) or any(self._point in each for each in self._sites().values()):
                    self._shown = self._weights().standing_for(self._point)
                    earlier = self._replica.loads.tensors.keys() - self._replica.loads.since_last_loop
                    self._replica.discard_edits(earlier if self._shown else ())
                    self._show()

    def before_loop(self) -> None:
        self._is_between_loops = False
        self.unhook()
        if self._new_sites:
            with self._replica.locked():
                self._keep(self._new_sites)
            self._new_sites = set()
        self.show_latest()

    def show_latest(self) -> None:
        if self._shown is not None:
            self._shown = None
            self._pull()

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def before_leaving(self) -> None:
        self.show_latest()
        if self._saved:
            self._saved.remove_if_temporary()

    def note_save(self) -> bool:
        """Returns whether it is a repeat."""
        if self._is_in_a_call():  # so it is hogwild's own, or a signal handler's
            return False
        if self.repeats_batch_before is not None:
            return not self._policy.begun and self._has_passed(self.repeats_batch_before)
        if not self._is_between_loops:
            return False
        with self._replica.locked():
            return self._note_site(current_site())

    def _before_copy(self, *_: object) -> None:
        if self in _of_this_thread():
            self.note_save()

    def _note_site(self, site: str) -> bool:
        points, is_stopped = self._sites().get(site), self._client.stopped
        if points and not self._policy.begun and (is_stopped or (self._is_behind and self._has_passed(self._point))):
            self._repeated[site].add(self._point)
            return True
        if not points:  # as for a last save, by a script that has left its loop over the epochs
            self._shown_whole.discard(self._shown or 0)
            self.show_latest()
            self._new_sites.update(() if is_stopped else [site])
        elif self._point not in points:
            self._check_knows_its_best(site, points)
            self._keep({site})
        return False

    def _check_knows_its_best(self, site: str, points: list[int]) -> None:
        """A save that has come after other epochs than at first depends on a score."""
        repeated = self._repeated.pop(site, set())
        is_as_before = {each for each in repeated if each >= points[0]} == set(filter(self._has_passed, points))
        if repeated and not is_as_before and points[-1] not in self._shown_whole:
            raise failing_the_job(
                f"this save may replace a better model. The script last made it after epoch {points[-1]}, and has been"
                " restarted since. It cannot work out that epoch's score again, as its model has tables or sparse"
                " gradients, or this machine lacks the weights. Keep the best score in a file, read that at the start,"
                " and save only `if not loader.was_done`"
            )

    def _weights(self) -> SavedWeights:
        self._saved = self._saved or SavedWeights(self._client)
        return self._saved

    def _sites(self) -> dict[str, list[int]]:
        return self._weights().sites

    def _changing(self) -> list[LocalTensor]:
        """Empty if some rows are read from the servers as they are used, since those cannot be put back."""
        if any(each.remote or each.by_rows for each in self._replica.structure.trained):
            return []
        live = set(self._replica.transferred())
        return [local for local in self._replica.synced() if local.index in live]

    def _keep(self, sites: set[str]) -> None:
        """The base copies, since the script will make its edits again."""
        self._weights().add(sites, self._point, {local.index: local.base for local in self._changing()})

    def _show(self) -> None:
        """As if the servers had sent them, so that they are no edit."""
        if self._shown is None or self._policy.begun or not (changing := self._changing()):
            return
        replica, weights = self._replica, self._weights().read(self._shown)
        found = [local for local in changing if local.index in weights]
        replica.look_ahead.remove()
        with marking_changes(found), replica.keeping_edits(found):
            for local in found:
                local.write(weights[local.index])
            replica.bases.accept(dict.fromkeys(found))
        if len(found) == len(changing):
            self._shown_whole.add(self._shown)
