"""When a script's own changes to its model are shared. The optimizers and `LocalSteps` both follow this.

| the script edits or loads | then |
| --- | --- |
| before this worker's first step | that is an offer of the initial state, which is refused once anyone has pushed |
| between two steps | the second step shares it. For one between two shared loops, see `share/edits.py` too |
| after its last step | it is shared once no other worker trains on, unless it would replace training that came since |
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import nn

from hogwild.protocol.errors import HogwildError
from hogwild.worker import job
from hogwild.worker.client.tasks import despite_interrupts
from hogwild.worker.discovery.hosting import job_id
from hogwild.worker.replica import first_weights, pruning
from hogwild.worker.replica.edits import hash_of_load
from hogwild.worker.replica.outline import Outliner
from hogwild.worker.replica.replica import Replica, marking_changes, weights_of
from hogwild.worker.replica.structure import Groups
from hogwild.worker.replica.tensor import LocalTensor, differing, names
from hogwild.worker.tables import joining
from hogwild.worker.warn import failing_the_job, listed, warn

_TO_REPLACE = "To keep them, use torch.save. To replace what other workers have trained, call publish() in one worker"


class EditPolicy:
    def __init__(self, replica: Replica, groups: Callable[[], Groups]) -> None:
        self._replica, self._groups = replica, groups
        self._client, self._structure = replica.client, replica.structure
        self.outliner = Outliner(replica.client, replica.structure, replica.sparse)
        self.begun = False  # this worker has made its first step
        self.before_offer: Callable[[], object] = tuple  # may take edits out of it
        self._joined_at = 0
        self._leads_a_new_model = False
        self.given_weights = 0  # the hash of those that the script has made, or loaded before its first step
        self._unshared_names: list[str] = []  # that the module has gained, lost or replaced since the last step
        self._is_behind = False  # others may have made that change, and later ones
        self._pruned: list[nn.Module] = []
        self._unused_tables: list[LocalTensor] = []  # they came with rows, which the servers may not have taken

    @property
    def others_pushes(self) -> int:
        """Since this worker joined, as of the last reply."""
        return self._client.version - self._joined_at - self._replica.pushes

    def join(self, staleness: str | None) -> list[LocalTensor]:
        """Returns the tensors that took other values than they came with."""
        replica = self._replica
        self._leads_a_new_model = first_weights.leads_a_new_model(self._client)
        first_weights.note_in_spec(replica)
        self._unused_tables = joining.loaded(self._structure.tensors)
        homes = {each: each.placeholder.source.home for each in self._structure.tensors if each.first_rows}
        self._structure.register(self._client)
        joining.configure(self._structure.tensors, self._client)
        self.given_weights = self.hash_of_weights()
        replica.after_restructuring(())
        self._client.join(staleness, replica.transferred())
        joining.check_options(self._structure.tensors, self._client)
        brought = [
            each for each, table in replica.remote.all.items() if each in homes and not table.serves(homes[each])
        ]
        if gives := first_weights.wait_for_rank_0(replica):
            own = first_weights.not_as_registered(replica)
            self._give_first_weights([each for each in own if not each.remote or each in brought])
        else:  # the servers may have drawn the rows of a table that only this worker has loaded
            self._offer_first_values(
                [each for each in brought if self._client.spec.tensors[each.index].is_server_initialized]
            )
        first_weights.note_joined(self._client, gives)
        with marking_changes(replica.synced()) as changed:
            replica.pull()
        self._joined_at = self._client.version
        if resumed := self.outliner.join():
            replica.accept(dict.fromkeys(resumed))
        replica.loads.hook(self._after_load)
        self._pruned = pruning.pruned_modules(self._structure.module)
        self.new_pruning()  # any so far came before the shared masks replaced this worker's
        return changed + self._unused_tables

    def hash_of_weights(self) -> int:
        """Of the dense parameters that the model has trained from the start. Zero for none."""
        trained = {index for index, each in enumerate(self._client.spec.tensors) if each.trainable and not each.frozen}
        own = [each for each in self._structure.tensors if each.index in trained and not (each.remote or each.unshared)]
        return hash_of_load(own) if all(each.fits(each.tensor) for each in own) else 0

    def _give_first_weights(self, tensors: list[LocalTensor]) -> None:
        """In rank 0, for those in which it differs from the worker that registered the model."""
        is_late = tensors and (self._client.describe()[0].writes or not self._offer_first_values(tensors))
        if is_late and job.workers() > 1:
            raise first_weights.refusal(
                self._client,
                f"the other workers have begun to train {self._client.name!r} without rank 0, whose values of"
                f" {names(tensors)} differ from theirs. Give every worker the same weights, by one seed or one file."
                " Or, if they gave up waiting, raise timeout=",
            )

    def _offer_first_values(self, tensors: list[LocalTensor]) -> bool:
        """False if anyone has pushed."""
        remote, tables = self._replica.remote, [local for local in tensors if local.remote]
        for local in tables:
            assert local.first_rows
            local.placeholder.source.load(local.first_rows)
        if (
            tensors
            and remote.store(tables, weights_of(each for each in tensors if not each.remote), initial=True).dropped
        ):
            remote.discard(tables)
            return False
        self._unused_tables = [local for local in self._unused_tables if local not in tables]
        return True

    def is_unchanged(self, groups: Groups) -> bool:
        """Whether the module and the groups are as they were, but for their values."""
        replica, structure = self._replica, self._structure
        if replica.needs_restructuring:
            return False
        if structure.is_unchanged(groups):
            return True
        structure.rebind_buffers()
        replica.bases.rebind()
        return structure.is_unchanged(groups)

    def update_structure(self, groups: Groups) -> None:
        """Catches up with changes to the module and the groups."""
        self._replica.look_ahead.remove()
        if not self.is_unchanged(groups):
            self._restructure(groups)

    def _restructure(self, groups: Groups) -> None:
        replica, structure, is_late = self._replica, self._structure, self._client.version > 0 and not self.begun
        self._unshared_names = self.changed_names() if self.begun or is_late else []
        with replica.sparse.paused():
            replica.after_restructuring(
                structure.update(groups, self._client, () if self.begun else replica.loads.tensors)
            )
        replica.loads.hook(self._after_load)
        replica.bases.rebind()
        self._pruned = pruning.pruned_modules(structure.module)
        self._is_behind = is_late or structure.is_replay
        if not self._unshared_names:
            self.outliner.send(initial=is_late)
        elif self.begun and structure.is_replay:
            self._check_merged_once()

    def _check_merged_once(self) -> None:
        """Refuses to repeat another worker's edit of frozen weights, where that came with this same replacement."""
        replica = self._replica
        known = replica.edited_in_training | replica.loads.tensors.keys()
        frozen = (each for each in replica.synced() if each.spec.frozen and each.index in self._client.rewritten)
        if merged := replica.bases.all_edited(each for each in frozen if each not in known):
            raise HogwildError(
                f"another worker has already replaced {listed(self._unshared_names)} and changed {names(merged)}, as"
                " merging an adapter does. This worker's change would count the adapter twice. Replace it in every"
                " worker, but merge it only under `if hogwild.rank() == 0`"
            )

    def changed_names(self) -> list[str]:
        return sorted({*self._unshared_names, *self._structure.changed_names()})

    @property
    def has_unshared_names(self) -> bool:
        return bool(self._unshared_names)

    def share_names(self) -> None:
        """Like an edit, a change of names waits for a step. One that others have made before undoes none of theirs."""
        self.outliner.send(initial=self._is_behind)
        self._unshared_names, self._is_behind = [], False

    # Before the first step.

    def _after_load(self, *_: Any) -> None:
        """Offers it at once, so that it is there before another worker's first push. If refused, it stays for now.

        A load that assigns waits for the step, since the script may yet give the new parameters to the optimizer.
        """
        if not self._client.usable or self.begun or self.changed_names():
            return
        self.given_weights = self.hash_of_weights()
        if not self._client.version:
            with self._replica.locked():
                self.update_structure(self._groups())
                self.offer(revert_if_refused=False)

    def offer(self, revert_if_refused: bool = True) -> bool:
        """False if it is refused. Then, if it `revert_if_refused`, the worker takes the shared values."""
        self.before_offer()
        replica, loaded = self._replica, self._replica.loads.tensors
        edited, tables = replica.bases.all_edited(replica.synced()), replica.remote.loaded()
        if not tables and all(each.spec.buffer and each not in loaded for each in edited):  # as a forward pass may
            self._check_others_write(edited if revert_if_refused else [])
            return True
        load = hash_of_load(replica.loads.ever.intersection(self._structure.tensors))  # whatever they held before
        done = replica.remote.store(
            tables, weights_of(edited), initial=True, load=load ^ replica.remote.hash_of_loads()
        )
        if not done.dropped:
            replica.accept(dict.fromkeys(edited))
        elif revert_if_refused:
            self._check_others_made_it_too([each for each in edited if not each.spec.buffer] + tables)
            self._check_others_write([each for each in edited if each.spec.buffer])
            surprises = set() if done.repeated else set(loaded)
            with marking_changes(edited) as undone:
                replica.fetch(edited)
            undone = [local for local in undone if local in surprises]
            undone += [] if done.repeated else replica.remote.differing(tables)
            replica.remote.discard(tables)
            if undone:
                warn(
                    f"training had begun before this worker's first step, so the values loaded in {names(undone)} gave"
                    " way to the shared ones. To replace those for every worker, call publish() after the load"
                )
        return not done.dropped

    def _check_others_made_it_too(self, refused: list[LocalTensor]) -> None:
        """Scripts for DDP load in rank 0 alone. Otherwise the first worker to push has offered the same tensors."""
        if self._leads_a_new_model and (own := first_weights.offered_by_no_other(self._client, refused)):
            raise first_weights.refusal(
                self._client,
                f"only rank 0 has loaded or set {names(own)} since making its optimizer, and the other workers have"
                " begun to train without those values. Do that before making the optimizer, or in every worker",
            )

    def _check_others_write(self, buffers: list[LocalTensor]) -> None:
        """Their steps change the buffers that a forward pass does, but for a norm layer that they have not used yet."""
        if not (self._leads_a_new_model and buffers and self._client.describe()[0].version):
            return
        module = self._structure.module
        norms = (
            [each for each in module.modules() if hasattr(each, "track_running_stats")] if module is not None else []
        )
        of_norms = {id(buffer) for each in norms for buffer in each.buffers()}
        shared = self._replica.read([each for each in buffers if id(each.tensor) not in of_norms])
        self._check_others_made_it_too(
            [local for local, values in shared.items() if np.array_equal(values, local.flatten(local.base))]
        )

    def begin(self) -> None:
        self.begun = True

    # Between steps.

    def new_pruning(self) -> dict[LocalTensor, int]:
        return pruning.new_rounds(self._pruned, self._structure) if self._pruned else {}

    def share_pruning(self, rounds: dict[LocalTensor, int]) -> None:
        """The servers skip it if another worker of this job has made the same round. The masks are then that one's."""
        replica, ours = self._replica, job_id(job.current())
        key = zlib.crc32(repr((ours, sorted((local.index, number) for local, number in rounds.items()))).encode()) + 1
        replica.bases.rebind()  # each mask is a new tensor
        changes = replica.changes(dict.fromkeys(rounds)) if self.begun or not self._client.version else []
        queue = self._client.prepare_edit(changes, key, since=0 if ours else self._joined_at)

        def hand_over() -> None:
            queue()
            replica.discard_edits(rounds)

        despite_interrupts(hand_over)  # or the next step would share it as an edit like any other
        self._client.send_edits()
        replica.fetch(list(rounds))

    def pull(self) -> None:
        """Edits stay, on top of the shared values. A load into trained weights is given up, whole."""
        replica = self._replica
        if not self.begun:
            self.offer()
        elif loaded := self._trained_loads():
            warn(
                f"pull() replaced the values loaded in {names(loaded)} with the shared ones. To evaluate or save what"
                " was loaded, leave the pull() out. To give it to every worker, call publish()"
            )
            replica.discard_edits(list(replica.loads.tensors))
            replica.remote.discard(replica.remote.loaded())
        with marking_changes(replica.synced()):
            replica.pull()

    def _trained_loads(self) -> list[LocalTensor]:
        """Returns the loaded tensors that get gradients. A target network is often in a group, but gets none."""
        trained = self._replica.stepped if self.begun else self._structure.trained
        tables = [local for local in self._replica.remote.loaded() if local in self._structure.trained]
        dense = [local for local in self._replica.loads.tensors if local in trained]
        return [local for local in dense + tables if local.tensor.requires_grad]

    def publish(self) -> None:
        replica = self._replica
        if self.changed_names():
            self._restructure(self._groups())
        replica.owners.take_back(replica.bases.all_edited(replica.owners.released))
        self.refresh_tables()  # or rows that this worker has not read lately would go back in time
        replica.remote.store(replica.remote.loaded(), weights_of(replica.synced()))
        replica.accept(dict.fromkeys(replica.synced()))
        with marking_changes(replica.synced()):
            replica.pull()
        self._is_behind = False
        self.share_names()

    def refresh_tables(self, again: bool = True) -> None:
        for _, local in self._replica.sparse.all.values():
            if self._replica.bases.all_fit():
                self._replica.bases.rebind()
                if local in self._replica.loads.tensors and not self._replica.bases.all_edited([local]):
                    self._replica.loads.tensors.pop(local)  # a load that changed nothing
                self._replica.sparse.refresh(local, again)

    # After the last step, or what may be.

    @property
    def holds_the_model(self) -> bool:
        """False once a newer optimizer trains the module, or a tensor has been resized or freed."""
        return self._replica.bases.all_fit() and not self._replica.owners.is_superseded

    def share_for_checkpoint(self, tag: str | None, missed_pushes: bool = False) -> bool:
        """Returns whether the servers now have this worker's model.

        With `missed_pushes`, the worker has heard of pushes that the script's last changes were made without.
        """
        if not self.holds_the_model:
            return False
        self._pull_if_rolled_back()
        self.outliner.claim(self._replica.stepped)  # a slow worker may yet catch up
        if self._share_if_safe(missed_pushes):
            return True
        own = self._replica.synced()
        unshared = [each for each in self._edited() if each in own and not self._is_edited_by_the_loop(each)]
        if not (unshared := unshared + self._replica.remote.loaded()):
            return False
        text = (
            f"no step has shared this worker's changes to {names(unshared)}, and a checkpoint does not, since that"
            " could undo others' training. To give them to every worker, call publish() first. Or use torch.save"
        )
        if tag is not None and self.begun and self._trained_loads():  # the tag would name other weights than were meant
            raise HogwildError(text)
        warn(text)
        return False

    def share_before_leaving(self, asked: bool, missed_pushes: bool) -> bool:
        """Returns whether the servers now have this worker's model.

        Unless the script has `asked` to close, it may have gone on to experiment with the trained model. So only the
        edits that its loop makes are then shared.
        """
        replica, client = self._replica, self._client
        if not (self.holds_the_model and (self.begun or asked)):
            return False
        if asked:
            self._pull_if_rolled_back()
        if not self.begun and client.version and self.outliner.lacks_tensors:  # a replaced layer takes the run's values
            self.update_structure(self._groups())
        if replaced := self.outliner.claim(replica.stepped):
            raise failing_the_job(
                f"other workers have since replaced {listed(replaced)}, so this worker has trained a layer that the"
                " shared model no longer has. Every worker must make each replacement, in order"
            )
        edited, renamed, tables = self._edited(), self.changed_names(), replica.remote.loaded()
        if not asked and (
            unusual := renamed or [each.name for each in edited + tables if not self._is_edited_by_the_loop(each)]
        ):
            self._warn_of_unshared(unusual, _TO_REPLACE if self.others_pushes else "To share them, call close()")
            return False
        if self._share_if_safe(missed_pushes):
            return True
        loaded = [local.name for local in self._trained_loads() if local in edited] + [each.name for each in tables]
        # Any later push reaches every shard, so they all keep the edit, or all drop it. It cannot hold a table's rows.
        if edited and self.begun and not (renamed or tables) and self._has_every_push(missed_pushes):
            point = replica.hash_of_point(each for each in edited if each not in replica.loads.tensors)
            client.prepare_edit(replica.changes(dict.fromkeys(edited)), point, final=True)()
            client.send_edits()
            if loaded and not client.is_temporary:
                warn(f"the values loaded in {listed(loaded)} count only if no other worker pushes again. {_TO_REPLACE}")
        elif unshared := loaded or (self._replaced() if self.begun and (renamed or client.is_alone()) else []):
            self._warn_of_unshared(unshared, _TO_REPLACE)
        if self.begun and not (renamed or replica.loads.tensors):
            self.outliner.send_if_needed()
        return False

    def _pull_if_rolled_back(self) -> None:
        """The script may save the model next."""
        if self._client.is_rolled_back:
            with marking_changes(self._replica.synced()):
                self._replica.pull()

    def _edited(self) -> list[LocalTensor]:
        """Shares the edits that belong to the training, and returns the other edited tensors.

        Those are any of large tensors that the steps have missed, and the loop's last ones of frozen tensors.
        """
        replica = self._replica
        found_by_steps, edited = replica.bases.edited(), replica.bases.all_edited()
        hidden = replica.bases.hidden_from_steps(each for each in edited if each not in replica.loads.tensors)
        frozen = [each for each in edited if each.spec.frozen and each not in replica.stepped and not each.trainer]
        due = {*hidden, *filter(self._is_edited_by_the_loop, frozen), *set(edited).difference(found_by_steps)}
        if self.begun and due:
            replica.share(dict.fromkeys(local for local in edited if local in due), in_training=False)
        return [local for local in edited if not (self.begun and local in due)]

    def _share_if_safe(self, missed_pushes: bool) -> bool:
        replica = self._replica
        if not self.begun and not self._client.version:
            self.update_structure(self._groups())
            return self.offer(revert_if_refused=False)
        if not (self.begun and self._client.is_alone()) or (
            not self._has_every_push(missed_pushes) and self._replaced()
        ):
            return False
        if self.changed_names() or replica.needs_restructuring:
            self._restructure(self._groups())
        if pruned := self.new_pruning():
            self.share_pruning(pruned)
        replica.remote.share_loads()
        edited = replica.bases.all_edited()
        # A bad batch may have ruined a buffer, and no step has come to refuse that.
        ruined = {
            local for local in edited if local.spec.buffer and replica.changes({local: None})[0].is_invalid(local.spec)
        }
        if edited := [local for local in edited if local not in ruined]:
            replica.share(dict.fromkeys(edited), in_training=False)
        if replica.needs_restructuring:
            self._restructure(self._groups())
        if self._unshared_names:
            self.share_names()
        self.outliner.send_if_needed()
        return True

    def _has_every_push(self, missed_pushes: bool) -> bool:
        return not missed_pushes and self._client.has_every_push()

    def _replaced(self) -> list[str]:
        """What the script has changed in a way that would leave nothing of other workers' pushes, or spoil them."""
        replica = self._replica
        edited = (each for each in replica.bases.all_edited(replica.stepped) if not self._is_edited_by_the_loop(each))
        return self.changed_names() or [
            local.name
            for local in (*edited, *replica.remote.loaded())
            if local.remote
            or local in replica.loads.tensors
            or 2 * differing(local.data, local.base.to(local.data)).sum() > local.count
        ]

    def _is_edited_by_the_loop(self, local: LocalTensor) -> bool:
        return local not in self._replica.loads.tensors and (
            local.spec.buffer or local in self._replica.edited_in_training
        )

    def _warn_of_unshared(self, changed: Sequence[str], remedy: str) -> None:
        if not self._client.is_temporary:  # else nothing outlives this worker
            warn(f"no step shared the changes to {listed(changed)}, so checkpoints and exports may lack them. {remedy}")
