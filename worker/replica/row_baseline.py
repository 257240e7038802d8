"""The baseline of a table, whose rows arrive a few at a time, and which is too large to read in every step."""

import numpy as np
import torch
from torch import Tensor

from hogwild.engine.calls import row_prints
from hogwild.engine.calls.row_prints import DOUBTING, GLANCE_AND_FORGET, TRUSTING
from hogwild.engine.memory import use_huge_pages
from hogwild.worker.replica.baselines import Baseline, copy_like
from hogwild.worker.replica.tensors import LocalTensor, differing

_SAMPLED_ROWS = 6
NO_ROWS = np.empty(0, np.int64)


class RowBaseline(Baseline):
    """It keeps a fingerprint of each row, and compares a row before anything overwrites it."""

    def __init__(self, local: LocalTensor) -> None:
        super().__init__(local)
        self.small = False  # enough to be read whole in every step
        self.suspects: list[np.ndarray] = []  # rows to look at in the next step
        self.pushes_what_was_read = False  # in the last step, and by `forget`
        self.careful = False  # small enough for every lookup and push to read all of its rows
        self._found_in_a_push = False
        self.renormed = False  # by `max_norm`
        self.own_bumps = 0  # of torch's version, by `max_norm`, which edits only suspects
        self._prints = np.empty(local.spec.rows, np.int64)
        use_huge_pages(self._prints.ctypes.data, self._prints.nbytes)
        self._sample = np.unique(
            np.linspace(0, local.spec.rows - 1, min(_SAMPLED_ROWS, local.spec.rows), dtype=np.int64)
        )
        self.take()

    def take(self) -> None:
        self._follow_local()
        self._in_reach = self._data.is_cpu and self._data.is_contiguous()
        self._row_bytes = self.local.spec.row_length * self._data.element_size()
        self._forgotten, self._witnesses, self.suspects = NO_ROWS, NO_ROWS, []
        self._note(None)

    def _gathered(self, ids: np.ndarray | None) -> tuple[np.ndarray, Tensor]:
        """For a table that kernels cannot reach."""
        ids = np.arange(len(self._prints)) if ids is None else ids[(ids >= 0) & (ids < len(self._prints))]
        return ids, self._data[torch.from_numpy(ids)].cpu().contiguous()

    def _note(self, ids: np.ndarray | None) -> None:
        if self._in_reach:
            named = NO_ROWS if ids is None else ids
            return row_prints.note_rows(self._pointer, self._row_bytes, self._prints, named, ids is None, False)
        ids, rows = self._gathered(ids)
        prints = np.empty(len(ids), np.int64)
        row_prints.note_rows(rows.data_ptr(), self._row_bytes, prints, NO_ROWS, True, False)
        self._prints[ids] = prints

    def _compare(self, ids: np.ndarray | None, manner: int) -> np.ndarray:
        if self._in_reach:
            job = self._pointer, self._row_bytes, self._prints, NO_ROWS if ids is None else ids, ids is None, manner
        else:
            ids, rows = self._gathered(ids)
            job = rows.data_ptr(), self._row_bytes, self._prints[ids], NO_ROWS, True, manner
        if not (count := row_prints.changed_rows(*job, NO_ROWS)):
            return NO_ROWS
        row_prints.changed_rows(*job, found := np.empty(count, np.int64))
        return found if self._in_reach or ids is None else ids[found]

    def edited(self, ids: np.ndarray | None) -> np.ndarray:
        """Which of these rows, or of all, hold edits."""
        if self._data is not self.local.data:
            self._follow_move()
        if self.lost:
            return np.arange(len(self._prints)) if ids is None else ids
        return self._compare(ids, DOUBTING if self.touched else TRUSTING)

    @property
    def is_trusted(self) -> bool:
        """Whether it is large, and has given no sign of edits."""
        doubted = self.small or self.habitual or self.touched or self.lost or self.suspects
        return not doubted and self._in_reach and self.shadow is None and self._data is self.local.data

    def was_sampled(self) -> bool:
        self.check_witnesses()
        return self._forgotten is not NO_ROWS and self.is_trusted

    def forget(self, ids: np.ndarray) -> np.ndarray:
        """Before a refresh of rows that a push will replace again, and note then. Returns those that hold edits."""
        self.note_forgotten()
        self._forgotten = ids
        if len(edited := self._compare(ids, GLANCE_AND_FORGET)):
            self._forgotten = np.setdiff1d(ids, edited, assume_unique=True)
        return edited

    def note_witnesses(self) -> None:
        """After that refresh. A few of its rows will show an edit of them all, such as normalising them."""
        self._witnesses = self._forgotten[:: len(self._forgotten) // _SAMPLED_ROWS + 1].copy()
        row_prints.note_rows(self._pointer, self._row_bytes, self._prints, self._witnesses, False, False)

    def check_witnesses(self) -> None:
        if self._witnesses is not NO_ROWS and self._still_has_its_memory():
            job = self._pointer, self._row_bytes, self._prints, self._witnesses
            self.touched |= row_prints.changed_rows(*job, False, TRUSTING, NO_ROWS) > 0
            self._witnesses = NO_ROWS

    def note_forgotten(self) -> None:
        if len(self._forgotten):
            row_prints.note_rows(self._pointer, self._row_bytes, self._prints, self._forgotten, False, True)
            self._forgotten = NO_ROWS

    def takes_push(self, ids: np.ndarray) -> np.ndarray:
        """Before a push of these rows. Returns those that hold edits."""
        self.check_witnesses()
        self.pushes_what_was_read = not self.touched and ids.tobytes() == self._forgotten.tobytes()
        edited = NO_ROWS if self.pushes_what_was_read else self.edited(ids)
        self._found_in_a_push = edited is not NO_ROWS and not self.touched
        return edited

    @property
    def found_by_luck(self) -> bool:
        return self._found_in_a_push and not (self.habitual or self.careful) and self.shadow is None

    def note_push(self, ids: np.ndarray) -> None:
        if self.pushes_what_was_read:
            self._forgotten = NO_ROWS
        self.note(ids)

    def note(self, ids: np.ndarray) -> None:
        """Accepts what these rows hold."""
        self._note(ids)
        if self.shadow is not None:
            index = torch.from_numpy(ids[(ids >= 0) & (ids < len(self._prints))])
            self.shadow[index] = self._data[index]
        if self.habitual:
            self.suspect(ids)

    def suspect(self, ids: np.ndarray) -> None:
        self.suspects = merged([*self.suspects, ids])

    def changed(self, thorough: bool = True) -> bool:
        self.check_witnesses()
        first_sign = bool(self.suspects) and not (self.habitual or self.renormed)
        if thorough or first_sign or self.small or self.touched or self.moved or len(self.edited(self._sample)):
            self.ids = self.edited(None)
        else:
            self.ids = self.edited(np.unique(np.concatenate(self.suspects))) if self.suspects else NO_ROWS
        self.suspects = [self.ids] if len(self.ids) else []
        return bool(len(self.ids))

    def accept_edits(self) -> None:
        if self.lost or self.ids is None:
            return self.take()
        self.note(self.ids)
        self.touched = False

    def _follow_move(self) -> None:
        self.check_witnesses()
        old, shadow, lost = self._data, self.shadow, self.lost or not self._still_has_its_memory()
        edited = NO_ROWS if lost else self._compare(None, DOUBTING if self.touched else TRUSTING)
        self.take()
        self.lost = lost
        if not lost:
            converted = differing(self._data, old.to(self._data)).reshape(len(self._prints), self.local.spec.row_length)
            edited = np.union1d(edited, converted.any(1).nonzero().flatten().numpy(force=True))
            self._prints[edited] ^= 2
            self.touched = bool(len(edited))
            self.shadow = None if shadow is None else copy_like(self._data, shadow)


def merged(lists: list[np.ndarray]) -> list[np.ndarray]:
    """Keeps a list of lists of rows short, in a loop that never steps."""
    return lists if len(lists) <= 64 else [np.unique(np.concatenate(lists))]
