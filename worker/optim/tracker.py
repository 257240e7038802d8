"""What becomes of the changes that a script makes to its own model. docs/from-torch.md gives the rules."""

import contextlib
import logging
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hogwild.protocol.entries import READ
from hogwild.protocol.errors import HogwildError, MismatchError, UnreachableError
from hogwild.worker.optim.loads import Loads
from hogwild.worker.optim.outliner import Outliner
from hogwild.worker.optim.structure import Groups, Structure
from hogwild.worker.replica import neighbours
from hogwild.worker.replica.edits import listed
from hogwild.worker.replica.replica import Replica, weights_of
from hogwild.worker.replica.tables import Tables
from hogwild.worker.replica.tensors import LocalTensor

log = logging.getLogger("hogwild")


class Tracker:
    def __init__(self, structure: Structure, replica: Replica) -> None:
        self.structure, self._replica = structure, replica
        self._tables = Tables(replica)
        self._loads = Loads(replica, self._tables)
        self._outliner = Outliner(structure.module, replica, self._tables)
        self._groups: Groups = []
        self._refused: dict[tuple[int, str], np.ndarray] = {}  # what publish() would store, until the next step
        self.begun = False  # it has pushed
        self.works_after_push = True

    def join(self, groups: Groups, staleness: str | None, started_by: str) -> list[LocalTensor]:
        """Returns the tensors that took other values than they came with."""
        replica, self._groups = self._replica, groups
        self.structure.join(replica, self._tables, groups, started_by)
        replica.client.join(staleness, replica.transferred())
        changed = self._pull()
        replica.joined_at = replica.client.version
        self._outliner.join()
        self._loads.hook(self.structure.module, self._after_whole_load)
        return changed

    def follow(self, groups: Groups) -> None:
        """Catches up with changes to the module and the groups, other than to values."""
        self._groups = groups
        if self._replica.neighbours_changed or not self.structure.holds(groups, everywhere=True):
            self._rearrange()

    def _rearrange(self) -> None:
        known = len(self.structure.tensors)
        try:
            self.structure.follow(self._groups)
        finally:
            if self.structure.module is not None or len(self.structure.tensors) > known:
                self._loads.hook(self.structure.module, self._after_whole_load)
        self._send_outline()

    def _send_outline(self, published: bool = False) -> None:
        self._replica.watch.unshared, self.works_after_push = False, True
        self._outliner.send(initial=not (self.begun or published) and self._replica.client.version > 0)

    def before_step(self, groups: Groups) -> None:
        replica, self._groups = self._replica, groups
        watch = replica.watch
        if watch.on_gpu and torch.cuda.is_current_stream_capturing():
            raise HogwildError(
                "a CUDA graph cannot hold a step, which runs on the CPU. Capture the forward and backward passes, and"
                " call step() after graph.replay()"
            )
        if replica.neighbours_changed or not self.structure.holds(groups, watch.looks_around):
            self._rearrange()
        if not self.begun:
            self._offer(keep=False)
            self._refused = {}
        else:
            if self._loads.held:
                self._settle_loads()
            if edited := watch.edited():
                replica.share_edits(edited)
        if watch.unshared:
            self._send_outline()

    def begin(self) -> None:
        """For an optimizer whose steps begin long before its first push."""
        self.begun, self._refused = True, {}

    def after_push(self) -> None:
        replica = self._replica
        if not self.begun:  # some scripts step once with no gradients, before they set up their weights
            self.begun = replica.client.version == replica.pushes or replica.has_sent_gradients
        self.works_after_push = bool(not self.begun or self._tables.all or self._outliner.has_extras)
        if self._tables.all:
            self._tables.after_step()
        if self._outliner.has_extras and time.monotonic() > self._outliner.due_at:
            self._send_outline()

    def _pull(self) -> list[LocalTensor]:
        with self._replica.marking(self._replica.own()) as changed:
            self._replica.pull()
        self._loads.release()
        return changed

    # Before this worker's first push, every change is an offer of the model's initial state.

    def _after_whole_load(self, *_: Any) -> None:
        if self._replica.usable and (self._loads.assigned or not self.begun):
            with self._replica.lock:
                self.follow(self._groups)
                if not self.begun:
                    self._offer(keep=True)

    def _offer(self, keep: bool) -> None:
        replica, client = self._replica, self._replica.client
        changed = [local for local in {*replica.watch.all_edited(), *self._loads.held} if not local.private]
        if not changed:
            return
        weights = weights_of(changed) if keep or not client.version else {}
        if not client.version and client.store(weights, {}, initial=True):
            replica.accept(changed)
            self._loads.release()
            return
        if keep:
            self._refused |= {key: np.copy(values) for key, values in weights.items()}
        unasked = self._tables.renormed - self._loads.held.keys()
        with replica.marking(changed) as undone:
            replica.fetch(changed)
        replica.outdated = True
        self._loads.release()
        _warn_of_giving_way(sorted(set(undone) - unasked, key=lambda local: local.index))

    # After it, loads into trained tensors stay in this worker, and all else is shared.

    def _loaded_over_training(self) -> list[LocalTensor]:
        """The trained tensors that a load has left unlike the shared ones."""
        replica = self._replica
        loaded = [local for local in self._loads.held if local.group != READ and local.tensor.requires_grad]
        if not (loaded := replica.watch.all_edited(loaded) if loaded else []):
            return []
        steps = replica.client.fetch({})  # a target network is often in a group, but gets no gradient
        return [local for local in loaded if steps[local.index] and len(replica.editor.change(local).values)]

    def _settle_loads(self) -> None:
        """A load that is not shared gives way whole, since half of it would match nothing."""
        replica, held = self._replica, list(self._loads.held)
        refused = self._loaded_over_training()
        self._loads.release()
        if refused:
            replica.fetch(held)
            replica.outdated = True
            _warn_of_giving_way(refused)
        elif edited := replica.watch.all_edited(held):
            replica.share_edits(edited)

    def _is_routine(self, edited: list[LocalTensor], trust: bool) -> bool:
        """Whether the next step would surely have shared these, or `trust` covers them.

        Outside a step an edit may be part of the loop, like clipping, or meant for this worker alone, like merging an
        adapter into frozen weights before saving them. Only a habit tells the two apart.
        """
        baselines = self._replica.watch.baselines
        trust = trust or any(each.habitual and local.tensor.requires_grad for local, each in baselines.items())
        return all(
            baselines[local].habitual or local in self._loads.held or (trust and local.tensor.requires_grad)
            for local in edited
        )

    def _share_buffers(self) -> None:
        self._replica.editor.share_buffers(
            [each for each in self._replica.watch.buffers if each.differs_from_snapshot()]
        )

    def pull(self) -> None:
        replica, dropped = self._replica, []
        replica.alarm.pulls += 1
        if not self.begun:
            self._offer(keep=False)
        else:
            if self._loads.held:
                self._settle_loads()
            edited = replica.watch.all_edited()
            if not self._is_routine(dropped := [each for each in edited if each not in self._tables.renormed], False):
                edited = [local for local in edited if local not in dropped]
            else:
                dropped = []
                self._share_buffers()
            if edited:
                replica.share_edits(edited)
        changed = self._pull()
        self._tables.after_pull()
        if dropped := [local for local in dropped if local in changed]:
            warnings.warn(
                f"pull() has undone the edits of {listed(dropped)} since the last step. To keep an edit, make it after"
                " pull(), or call publish() first",
                stacklevel=2,
            )

    @contextlib.contextmanager
    def keeping_loads(self) -> Iterator[None]:
        """Around the push that closing makes. Unlike a step, it leaves loaded values where they are."""
        replica, held = self._replica, dict(self._loads.held)
        if not (self.begun and held and self._loaded_over_training()):
            self.before_step(self._groups)
            yield
            return self.after_push()
        loaded = {local: local.data.clone() for local in held}
        replica.fetch(list(held))
        try:
            yield
        finally:
            for local, values in loaded.items():
                local.data.copy_(values)
            for local in loaded.keys() & replica.watch.baselines.keys():
                replica.watch.lose(local)

    def publish(self) -> None:
        replica = self._replica
        orphans = neighbours.changed_since_left(replica)
        for local in orphans:
            local.trainer = None
            local.follow(local.tensor)
        if orphans or self.structure.differences():
            self._rearrange()
        self._refresh_tables()  # or rows that this worker has not read lately would go back in time
        replica.watch.follow_moves()
        replica.drop_look_ahead(self._loads.held)
        replica.client.store(weights_of(replica.own()) | self._refused, {}, initial=False)
        self._refused = {}
        self._pull()
        self._tables.after_pull()
        self._send_outline(published=True)

    def share_leftovers(self, asked: bool) -> None:
        """For a checkpoint or a close: brings the servers up to what has changed here since the last step.

        Unless the script has `asked` for that, it may be long done with this optimizer.
        """
        replica, client = self._replica, self._replica.client
        if replica.superseded_at == replica.pushes or (not self.begun and (client.version or not asked)):
            return
        try:
            renamed, edited = self.structure.differences(), replica.watch.all_edited()
        except HogwildError:  # a tensor has been resized or freed, so there is nothing to share
            resized = [local for local in replica.own() if not local.fits(local.tensor)]
            return self._warn_of_leftovers(listed(resized), "To share it, make a new optimizer, with a new name=")
        if not self.begun:
            self.follow(self._groups)
            return self._offer(keep=False)
        if self._loads.held and (loaded := self._loaded_over_training()):
            if not client.shards[0].temporary:
                log.warning("%s, as loaded, stay in this worker; to have them exported, call publish()", listed(loaded))
            return
        if orphans := neighbours.changed_since_left(replica):
            return self._warn_of_leftovers(listed(orphans))
        if renamed or edited:
            client.report()  # to hear of other workers
            trust = asked and replica.foreign_pushes <= 0
            edited = [local for local in edited if len(replica.editor.change(local).values)]
            if not self._is_routine(edited, trust) or (renamed and not trust):
                return self._warn_of_leftovers(listed(edited) if edited else ", ".join(map(repr, renamed[:4])))
        if renamed or replica.neighbours_changed:
            self._rearrange()
        if (renamed or edited) and (edited := replica.watch.all_edited()):
            replica.share_edits(edited)
        self._share_buffers()
        if self._outliner.has_extras or replica.watch.unshared:
            client.report()  # the extras are dated by the version
            self._send_outline()

    def _warn_of_leftovers(self, names: str, remedy: str = "To share it, call publish()") -> None:
        if not self._replica.client.shards[0].temporary:  # else nothing outlives this worker
            warnings.warn(
                f"{names} changed after the last step, in this worker only, so checkpoints and exports lack that."
                f" {remedy}",
                stacklevel=2,
            )

    def _refresh_tables(self) -> None:
        for local in self._replica.own():
            if local.by_rows and local not in self._loads.held and local.fits(local.tensor):
                self._replica.refresh_table(local)

    def finish(self, asked: bool, failed: bool) -> None:
        """After a failure the weights may be in the middle of something, so they are not shared."""
        try:
            if self._replica.pushes:
                with contextlib.suppress(MismatchError, *(() if asked else (UnreachableError,))):
                    self._replica.client.check_in()  # a model that has since been deleted needs nothing more
            if not failed:
                self.share_leftovers(asked)
            if asked:  # no hook will refresh them after this
                self._refresh_tables()
            self._replica.drop_look_ahead(self._loads.held)
        except UnreachableError as error:
            warnings.warn(
                f"closing without sharing the last changes, or taking the last weights: {error}", stacklevel=2
            )

    def close(self) -> None:
        self._loads.remove()
        self._tables.remove()
        if self._replica.usable:
            neighbours.leave(self._replica)
        self._replica.close()


def _warn_of_giving_way(tensors: list[LocalTensor]) -> None:
    if tensors:
        warnings.warn(
            f"training has begun, so the values loaded or set in {listed(tensors)} gave way to the shared ones."
            " To replace those for every worker, call publish() before the next step",
            stacklevel=2,
        )
