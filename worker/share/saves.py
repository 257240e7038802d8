"""Keeps right what a script saves between loops, whichever of its workers is slow or restarted.

The job waits for a worker that saves, and otherwise stays within an epoch of rank 0. A worker that passes through
epochs which are done overwrites none of the files from then. After each of those its model has the weights that rank 0
had, so that the script works out its best score again, and a later epoch that is worse does not replace the best one.
For any other save of a best model, `BestScores` remembers the score.
"""

import collections
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from hogwild.protocol.messages import Rank
from hogwild.worker import job
from hogwild.worker.hooks import CallWrapper, CopyHook, Hook
from hogwild.worker.replica.policy import EditPolicy
from hogwild.worker.replica.replica import Replica, marking_changes
from hogwild.worker.replica.tensor import LocalTensor
from hogwild.worker.share.best_guard import score_of_this_save
from hogwild.worker.share.best_scores import BestScores
from hogwild.worker.share.epoch_files import EpochFiles
from hogwild.worker.share.save_sites import current_site, watch_writers
from hogwild.worker.share.saved_weights import SavedWeights
from hogwild.worker.share.waiting import Waiting
from hogwild.worker.torch_internals import own_parameters, save_hooks
from hogwild.worker.warn import failing_the_job

_watching: "weakref.WeakSet[SavesBetweenLoops]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_watching.clear)

_BEST_IN_THE_LOOP = (
    "the script keeps its best model inside a shared loop, but each step runs in only one worker, so none of them sees"
    " every score. Evaluate between loops, as in"
    " `for start in range(0, 5000, 500): for step in opt.share(range(start, start + 500))`"
)


def is_repeated(name: str = "") -> bool:
    """As the script saves anything, under that name: whether the job has made that save before, or a better one."""
    return any([each.note_save(name) for each in _of_this_thread()])  # noqa: C419 (each of them must hear of it)


def is_catching_up() -> bool:
    """Whether the script has come through epochs that were done, and has made no step yet."""
    return any(each.is_catching_up for each in _of_this_thread())


def _keeps(path: str, exists: bool) -> bool:
    ours = _of_this_thread() if path else []
    is_kept = (is_repeated(path) or any(each.has_finished(path) for each in ours)) and exists
    if is_kept and not any(each.is_rewriting(path) for each in ours):
        return True
    for each in ours:
        each.note_file(path)
    return False


def _is_from_a_better_score(path: str, is_a_removal: bool) -> bool:
    return any(each.keeps_best(path, is_a_removal) for each in _of_this_thread())


def _note_renamed(path: str) -> None:
    for each in _of_this_thread():
        each.files.forget(path)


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
        """`has_passed` says whether this is rank 0, and has been past the code after so many loops."""
        self._replica, self._policy, self._client = replica, policy, replica.client
        self._has_passed, self._pull, self._is_in_a_call = has_passed, pull, is_in_a_call
        replica.after_pull = Hook(self._show)
        self.thread, self._is_rank_0, self._saved = threading.get_ident(), not job.rank(), SavedWeights(self._client)
        self._point, self._is_behind = 0, False  # the second, if the job has gone on to a later epoch
        self._was_overtaken = False  # before this worker had the weights of that point
        self._hooks: list[CopyHook | CallWrapper] = []  # between loops
        self._hook_on_model: CopyHook | None = None
        self._is_watching = self._is_between_loops = self._has_saved = self._has_copied = False
        self.is_in_shared_loop = False  # that the script has written, and not a framework
        self.files, self._best, self.waiting = EpochFiles(self._client), BestScores(self._client), Waiting(replica)
        self.repeats_batch_before: int | None = None  # this point, while the script has a batch that is done
        self.has_wrong_copies = False  # this is not rank 0, and has copied or saved other weights than that did
        self._file_sites: set[str] = set()
        self._new_sites: set[str] = set()  # they wait for the next loop, so that a script's last save costs nothing
        self._shown: int | None = None  # the point whose weights the model has, in place of the shared ones
        self._passed_through: set[int] = set()
        self._reached: dict[str, set[int]] = collections.defaultdict(set)  # each site's points, of those
        self._as_last_time: set[str] = set()  # reached with the very weights that they last saved

    @property
    def is_usable(self) -> bool:
        return self._client.usable and not self._replica.owners.is_superseded

    @property
    def has_saves_to_repeat(self) -> bool:
        """Then a run that has stopped does not seem so yet."""
        if self._policy.begun or self._client.is_temporary:
            return False
        return self._point <= self._saved.last_point_at_start

    def watch(self) -> None:
        if not (self._is_watching or self._client.is_temporary):
            self._is_watching, self.thread = True, threading.get_ident()
            _watching.add(self)
            watch_writers(_keeps, _is_from_a_better_score, _note_renamed)
            if (module := self._replica.structure.module) is not None:  # a compiled one has no truth value
                self._hook_on_model = CopyHook(save_hooks(module), self._before_copy)

    def reach(self, point: int, is_behind: bool, was_overtaken: bool) -> None:
        self._point, self._is_behind, self._was_overtaken, self._has_copied = point, is_behind, was_overtaken, False
        if not self._is_rank_0:
            self._saved.refresh()

    def after_loop(self) -> None:
        self._is_between_loops = bool(self._point or self._client.stopped)
        if (module := self._replica.structure.module) is not None and self._is_between_loops and not self._hooks:
            parts = [part for part in module.modules() if len(own_parameters(part))]
            self._hooks = [CopyHook(save_hooks(part), self._before_copy) for part in parts]
            self._hooks += [CallWrapper(part, self._call) for part in parts if self.waiting.has_yet_to_ask]
        if self._is_behind and self._policy.holds_the_model and (self._has_saved or not self._policy.begun):
            self._pass_through()

    def _pass_through(self) -> None:
        if self._is_rank_0 and not (
            self._has_passed(self._point) or any(self._point in each for each in self._saved.sites.values())
        ):
            return
        self._passed_through.add(self._point)
        if self._changing() and (shown := self._saved.standing_for(self._point)):
            with self._replica.locked():
                self._replica.discard_edits(list(self._replica.loads.tensors))
            self._shown, self._replica.has_earlier_weights = shown, True
            self._pull()

    def before_loop(self) -> None:
        self._is_between_loops = False
        self._unhook()
        self.files.before_loop(records=self._is_rank_0 or self._saves_alone())
        if self._new_sites:
            with self._replica.locked():
                self._keep(self._new_sites)
            self._new_sites = set()
        self.show_latest()
        for site in [each for each in self._reached if self._point >= self._saved.sites.get(each, [0])[-1]]:
            self._check_knows_its_best(site, self._reached.pop(site))

    def show_latest(self) -> None:
        if self._shown is not None:
            self._shown = None
            self._pull()
            self._replica.has_earlier_weights = False

    def note_step(self) -> None:
        """For one outside a shared loop. Its reply has the shared weights, and the script may copy them every time."""
        self._shown, self._replica.has_earlier_weights = None, False
        self._unhook()
        self.watch()

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def close(self) -> None:
        self._unhook()
        if self._hook_on_model:
            self._hook_on_model.remove()

    def before_leaving(self) -> None:
        self.show_latest()
        if self._is_rank_0:
            self._saved.remove_if_temporary()

    def check_results(self) -> None:
        """As the script ends."""
        self._best.check_has_its_best()
        self.files.check()

    def note_save(self, name: str = "") -> bool:
        """Returns whether it is a repeat."""
        if self._is_in_a_call():  # so it is hogwild's own, or a signal handler's
            return False
        if self.repeats_batch_before is not None:
            return not self._policy.begun and (not self._is_rank_0 or self._has_passed(self.repeats_batch_before))
        if not self._is_between_loops:
            return self._is_beaten(name)
        self._has_saved = True
        self.waiting.ask_job_to_wait()
        with self._replica.locked():
            is_repeat = self._note_site(site := current_site())
        return is_repeat or (not (self._is_rank_0 or site in self._saved.sites) and self._is_beaten(name))

    def keeps_best(self, path: str, is_a_removal: bool) -> bool:
        """As the script replaces or removes a file, other than by saving a model to it."""
        if self._is_in_a_call() or not (score := score_of_this_save()):
            return False
        if self._is_between_loops and self._is_rank_0:  # it finds its score again, but not all that it wrote with it
            return not is_a_removal and self._point in self._passed_through and self._has_passed(self._point)
        with self._replica.locked():
            return self._best.keeps(score, path, even_if_no_model=not is_a_removal)

    def _is_beaten(self, name: str) -> bool:
        if not (score := score_of_this_save()):
            return False
        if self.is_in_shared_loop and job.workers() > 1:
            raise failing_the_job(_BEST_IN_THE_LOOP)
        with self._replica.locked():
            return self._best.is_beaten(score, name)

    @property
    def is_catching_up(self) -> bool:
        return self._is_between_loops and bool(self._point) and not self._policy.begun

    def has_finished(self, path: str) -> bool:
        """That file, before a restart. `SavedWeights` knows that for the saves that rank 0 makes."""
        is_passing = self._is_saving() and self._was_overtaken and not self._is_rank_0
        return is_passing and not score_of_this_save() and self.files.was_written_by(path, self._point)

    def is_rewriting(self, path: str) -> bool:
        """The file had been removed, so what it has now is from an earlier epoch that this worker passed through."""
        return self._is_saving() and self._shown is not None and self.is_catching_up and self.files.has_written(path)

    def _is_saving(self) -> bool:
        return self._is_between_loops and not self._is_in_a_call()

    def _saves_alone(self) -> bool:
        """Whether this worker writes files at a line that rank 0 does not."""
        rank_0s = (each._saved.sites for each in _of_this_thread())  # noqa: SLF001 (its own class)
        return bool(self._file_sites and self._file_sites.difference(*rank_0s))

    def note_file(self, path: str) -> None:
        if self._is_saving():
            self._file_sites.add(current_site())
            is_its_own = not (self._was_overtaken and self._has_copied) or (
                self._shown is None and score_of_this_save()
            )
            self.files.note(path, self._point, self._point if is_its_own else self._shown)

    def _before_copy(self, *_: object) -> None:
        if self in _of_this_thread():
            self._has_copied |= not self._is_in_a_call()
            self.note_save()

    def _call(self, _: nn.Module, forward: Callable[..., Any], args: Any, keywords: Any) -> Any:
        if self.waiting.has_yet_to_ask and self in (ours := _of_this_thread()) and not self._is_in_a_call():
            for each in ours:
                each.waiting.ask_job_to_wait()
        return forward(*args, **keywords)

    def rank(self) -> Rank | None:
        ours = [self, *_of_this_thread()]
        has_saved, saves_alone = any(each._has_saved for each in ours), any(each._saves_alone() for each in ours)  # noqa: SLF001 (its own class)
        return self.waiting.rank(self._point, has_saved, saves_alone)

    def _note_site(self, site: str) -> bool:
        if not (points := self._saved.sites.get(site)):  # as for a last save, below the loop over the epochs
            self.show_latest()
            self._new_sites.update([site] if self._is_rank_0 and not self._client.stopped else ())
            return False
        if is_passing := self._point in self._passed_through:
            self._reached[site].add(self._point)
            if self._shown == points[-1] and self._saved.has_all(points[-1], self._changing()):
                self._as_last_time.add(site)
        elif self._point == points[-1] and not self._is_behind:
            self._as_last_time.add(site)
        if not self._is_rank_0:
            self.has_wrong_copies |= self._is_behind and self._shown is None
            return self._is_behind or self.has_wrong_copies
        if is_passing and self._has_passed(self._point):
            return True
        if self._point not in points:
            self._keep({site})
        return False

    def _check_knows_its_best(self, site: str, reached: set[int]) -> None:
        """A save that has come after other epochs than at first depends on a score."""
        points = self._saved.sites.get(site, [0])
        is_as_before = {each for each in reached if each >= points[0]} == self._passed_through.intersection(points)
        if is_as_before or site in self._as_last_time or not self._passed_through.intersection(points):
            return
        if self._is_rank_0:
            raise failing_the_job(
                f"the script saved its best model after epoch {points[-1]}, but has not found that score again since"
                " its restart, and so could replace it with a worse one. That happens if the score depends on tables,"
                " sparse gradients, the training loss or a copy of the model, or if this machine lacks the run's"
                " folder. Keep the best score in a file, read that at the start, and save only `if not loader.was_done`"
            )
        self.has_wrong_copies = True

    def _changing(self) -> dict[int, LocalTensor]:
        """By index. Empty if some rows are read from the servers as they are used, since those cannot be put back."""
        if any(each.remote or each.by_rows for each in self._replica.structure.trained):
            return {}
        live = set(self._replica.transferred())
        return {local.index: local for local in self._replica.synced() if local.index in live}

    def _keep(self, sites: set[str]) -> None:
        """The base copies, since the script will make its edits again."""
        self._saved.add(sites, self._point, {index: local.base for index, local in self._changing().items()})

    def _show(self) -> None:
        """After each pull, as if the servers had sent them, so that they are no edit."""
        if self._shown is None:
            return
        replica, weights = self._replica, self._saved.read(self._shown)
        found = [local for index, local in self._changing().items() if index in weights]
        replica.look_ahead.remove()
        with marking_changes(found), replica.keeping_edits(found):
            for local in found:
                local.write(weights[local.index])
            replica.bases.accept(dict.fromkeys(found))
