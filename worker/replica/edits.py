"""Sends the user's edits to the servers, as the elements that changed."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hogwild.protocol.edits import Change
from hogwild.protocol.entries import READ, as_array
from hogwild.protocol.rules import WEIGHTS
from hogwild.worker.client.model import ModelClient
from hogwild.worker.replica.baselines import Baseline, DenseBaseline
from hogwild.worker.replica.tensors import LocalTensor, differing
from hogwild.worker.replica.watch import Watch

_LONG_ABSENCE = 100  # pushes by others: more than a step's usual staleness, and too many to lose on a guess


def listed(tensors: Sequence[LocalTensor]) -> str:
    return listed_names([(local.paths or (local.spec.name,))[0] for local in tensors])


def listed_names(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:4])) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


class Editor:
    def __init__(self, client: ModelClient, watch: Watch) -> None:
        self._client, self._watch = client, watch
        self._said: set[str] = set()
        self._to_say: dict[str, list[LocalTensor]] = {}
        self.fetched_at: dict[LocalTensor, int] = {}  # others' pushes, when a table was last fetched whole

    def change(self, local: LocalTensor) -> Change:
        """What the watch has just found in it. With no shadow, that is whatever differs from the servers' values."""
        baseline = self._watch.baselines[local]
        index = None if baseline.ids is None else torch.from_numpy(baseline.ids)
        now = local.data if index is None else local.data[index]
        if baseline.shadow is None or baseline.lost:
            before = self._shared(local, index).to(now)  # rounded, so that float32 masters keep their other elements
        else:
            before = baseline.shadow if index is None else baseline.shadow[index]
        rows = local.spec.rows if index is None else len(index)
        mask = differing(now, before).reshape(rows, local.spec.row_length).contiguous().numpy(force=True)
        values = now.to("cpu", local.stored).reshape(-1).numpy()[mask.reshape(-1)]
        return Change(local.index, baseline.ids, mask, values, baseline.habitual)

    def _shared(self, local: LocalTensor, ids: Tensor | None) -> Tensor:
        if ids is not None and 2 * len(ids) < local.spec.rows:
            rows = torch.empty((len(ids), *local.spec.shape[1:]), dtype=local.stored, device="cpu")
            self._client.transfer(as_array([local.rows_entry(READ, ids, 0, rows)]))
            return rows
        whole = torch.empty(local.spec.shape, dtype=local.stored, device="cpu")
        self._client.fetch({(local.index, WEIGHTS): whole.view(-1).numpy()})
        return whole if ids is None else whole[ids]

    def share(self, tensors: Sequence[LocalTensor], foreign: int) -> list[LocalTensor]:
        """`foreign` counts others' pushes since this worker joined. Returns the tensors to fetch after the step."""
        changes, outdated, rebuild = {}, [], False
        for local in tensors:
            baseline, change = self._watch.baselines[local], self.change(local)
            if not len(change.values):
                continue
            if self._is_too_uncertain(baseline):
                self._say(_GAVE_WAY, local)
                continue
            changes[local] = change
            if self._watch.has_sampled and baseline.found_by_luck:
                self._say(_FOUND_LATE, local)
            if 2 * len(change.values) > local.count > 1 and baseline.habitual and foreign > 0 and _is_trained(local):
                self._say(_OVERWRITES, local)
            if change.ids is not None and 2 * len(change.ids) > local.spec.rows and foreign > 0:
                outdated.append(local)  # so that the next such edit starts from fresh rows
                if foreign + self._client.missed - self.fetched_at.get(local, 0) > _LONG_ABSENCE:
                    self._say(_STALE_ROWS, local)
        if changes:
            self._client.edit(list(changes.values()))
        for local in tensors:
            baseline = self._watch.baselines[local]
            baseline.accept_edits()
            rebuild |= not baseline.habitual or (baseline.shadow is None and not local.by_rows)
            baseline.habitual = True
        if rebuild:
            self._watch.rebuild()
        return outdated

    def _is_too_uncertain(self, baseline: Baseline) -> bool:
        """Weights swapped out for a long evaluation, and back, look like a small edit. Sent, they would rewind."""
        if not isinstance(baseline, DenseBaseline) or baseline.shadow is not None or not baseline.followed:
            return False
        return self._client.missed > _LONG_ABSENCE and not (baseline.lost or baseline.sample_differs())

    def share_buffers(self, buffers: Sequence[LocalTensor]) -> None:
        """Outside a step. One that a bad batch has spoilt is not sent."""
        changes = {}
        for local in buffers:
            mask = np.ones((local.spec.rows, local.spec.row_length), bool)
            if not (change := Change(local.index, None, mask, local.values(), True)).spoils(local.spec):
                changes[local] = change
        if changes:
            self._client.edit(list(changes.values()))
        for local in changes:
            local.take_snapshot()

    def _say(self, text: str, local: LocalTensor) -> None:
        if text is not _OVERWRITES or text not in self._said:
            self._to_say.setdefault(text, []).append(local)

    def warn(self) -> None:
        """Apart from `share`, so that a warning turned into an error leaves nothing half done."""
        to_say, self._to_say = self._to_say, {}
        self._said.update(to_say)
        for text, tensors in to_say.items():
            warnings.warn(text.format(listed(tensors)), stacklevel=2)


def _is_trained(local: LocalTensor) -> bool:
    return local.tensor.grad is not None


_GAVE_WAY = (
    "{} changed in place in a few elements or none, while other workers pushed many times. Which elements is not known,"
    " so the shared values were kept. Make the edit again if it was meant: later ones are shared exactly"
)
_FOUND_LATE = (
    "an edit through .data changed so few elements of {} that earlier ones may have been missed, and undone. Later ones"
    " will be seen. Edit the parameter itself, under torch.no_grad(), to have all of them seen"
)
_OVERWRITES = (
    "edits keep changing most of {}, and each overwrites what other workers have just learned there. If a second"
    " optimizer trains it, give it to one hogwild optimizer alone, or wrap torch's in hogwild.LocalSteps. For weight"
    " decay, use weight_decay="
)
_STALE_ROWS = (
    "an edit of most rows of {} overwrote other workers' updates, since this worker's copy of those rows was old. Call"
    " pull() just before editing a whole table"
)
