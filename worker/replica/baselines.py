"""What a parameter held when it last agreed with the servers. Whatever differs from that is the user's edit.

Most tensors are never edited, so for them a baseline is only fingerprints. A *shadow*, which is a copy, also tells
which elements changed.
"""

import numpy as np
import torch
from torch import Tensor

from hogwild.engine.kernels import fingerprints
from hogwild.engine.kernels.fingerprints import (
    ALWAYS_WHOLE,
    AT_REST,
    DOUBTING,
    GLANCE_AND_FORGET,
    STRIDE,
    TRUSTING,
    WHOLE,
    WHOLE_IS_KNOWN,
)
from hogwild.engine.memory import use_huge_pages
from hogwild.worker.replica.tensors import LocalTensor, differing

_LINE = 64
_SAMPLE_STRIDE = 131 * _LINE  # a prime number of lines, so that a sample crosses every column
_LINES_AT_REST = 4
_SAMPLED_ROWS = 6
NO_ROWS = np.empty(0, np.int64)


def _is_one_run(tensor: Tensor) -> bool:
    """Whether kernels can read it as a run of bytes, in whatever order its dimensions lie."""
    if not tensor.is_cpu or tensor.is_neg():
        return False
    return tensor.is_contiguous() or tensor.permute(np.argsort(tensor.stride())[::-1].tolist()).is_contiguous()


def fingerprint(tensor: Tensor) -> int:
    values = tensor if _is_one_run(tensor) else tensor.detach().cpu().resolve_neg().contiguous()
    return int(fingerprints.of_memory(values.data_ptr(), values.nbytes))


@torch.inference_mode(False)
def _copy_like(tensor: Tensor, values: Tensor) -> Tensor:
    return torch.empty_like(tensor).copy_(values)


class Baseline:
    def __init__(self, local: LocalTensor) -> None:
        self.local = local
        self.shadow: Tensor | None = None
        self.touched = False  # torch has counted an edit in place
        self.lost = False  # it has changed, and what it held is not known
        self.habitual = False  # a step has shared an edit of it
        self.followed = AT_REST
        self.ids: np.ndarray | None = None  # the rows in which `changed` found edits, or None for any
        self._data, self._pointer = local.data, local.pointer

    @property
    def moved(self) -> bool:
        return self._data is not self.local.data

    def take(self) -> None:
        """Accepts all that the tensor holds now."""
        raise NotImplementedError

    def changed(self, thorough: bool = True) -> bool:
        """It may be wrongly true if the tensor has no shadow."""
        raise NotImplementedError

    def accept_edits(self) -> None:
        """Those that `changed` found."""
        self.take()

    def keep_shadow(self, wanted: bool) -> None:
        """Starts or stops. A tensor that holds edits stays as it is."""
        if wanted != (self.shadow is not None) and not self.changed():
            self.shadow = _copy_like(self._data, self._data) if wanted else None
            self.take()

    def _follow_local(self) -> None:
        moved = self.moved
        self._data, self._pointer = self.local.data, self.local.pointer
        if self.shadow is not None:
            self.shadow = _copy_like(self._data, self._data) if moved else self.shadow.copy_(self._data)
        self.touched = self.lost = False

    def _still_has_its_memory(self) -> bool:
        return self._data.data_ptr() == self._pointer


class DenseBaseline(Baseline):
    def __init__(self, local: LocalTensor) -> None:
        super().__init__(local)
        self._prints = np.zeros(4, np.int64)
        self.take()

    @property
    def in_reach(self) -> bool:
        return _is_one_run(self._data)

    def row(self) -> tuple[int, ...]:
        """For the kernels, if it is in their reach."""
        size, shadow = self._data.nbytes, 0 if self.shadow is None else self.shadow.data_ptr()
        return self._pointer, size, shadow, self._prints.ctypes.data, self.followed, False

    def take(self) -> None:
        self._follow_local()
        spread = (self._data.nbytes // _LINES_AT_REST // _LINE | 1) * _LINE
        self._prints[STRIDE] = min(_SAMPLE_STRIDE, spread) if self.followed else spread
        if self.shadow is not None:
            return
        if self.in_reach:
            row = np.array(self.row(), np.int64)
            fingerprints.take(row.ctypes.data, 1, True, True)
        else:
            self._prints[WHOLE], self._prints[WHOLE_IS_KNOWN] = fingerprint(self._data), True

    def changed(self, thorough: bool = True) -> bool:
        if self.moved:
            self._follow_move()
        return self._differs()

    def _differs(self) -> bool:
        if self.lost:
            return True
        if self.shadow is not None:
            return bool(differing(self._data, self.shadow).any())
        if self._prints[WHOLE_IS_KNOWN]:
            return fingerprint(self._data) != int(self._prints[WHOLE])
        return self.touched or self.sample_differs()

    def sample_differs(self) -> bool:
        if not self.in_reach:
            return True
        row = np.array(self.row(), np.int64)
        row[fingerprints.FOLLOWED] = AT_REST
        return bool(fingerprints.mark_changed(row.ctypes.data, 1))

    @property
    def found_by_luck(self) -> bool:
        """Whether only an occasional look at the whole could have found its edit."""
        unaided = not (self.touched or self.lost) and self.shadow is None
        return unaided and self.followed not in (AT_REST, ALWAYS_WHOLE) and not self.sample_differs()

    def _follow_move(self) -> None:
        """The old memory, converted as `.to()` would have, is what the new should hold."""
        old, had_shadow = self.shadow, self.shadow is not None
        if old is None and self._still_has_its_memory() and not self._differs():
            old = self._data
        lost, self.shadow = self.lost or old is None, None
        self.take()
        self.lost = lost
        if old is not None and not lost:
            self.shadow = _copy_like(self._data, old)
            if not (had_shadow or self._differs()):
                self.shadow = None


class RowBaseline(Baseline):
    """For a table, whose rows arrive a few at a time. It keeps a fingerprint of each."""

    def __init__(self, local: LocalTensor) -> None:
        super().__init__(local)
        self.small = False  # enough to be read whole in every step
        self.suspects: list[np.ndarray] = []  # rows to look at in the next step
        self.pushes_what_was_read = False  # in the last step, and by `forget`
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
        self._forgotten, self.suspects = NO_ROWS, []
        self._note(None)

    def _gathered(self, ids: np.ndarray | None) -> tuple[np.ndarray, Tensor]:
        """For a table that kernels cannot reach."""
        ids = np.arange(len(self._prints)) if ids is None else ids[(ids >= 0) & (ids < len(self._prints))]
        return ids, self._data[torch.from_numpy(ids)].cpu().contiguous()

    def _note(self, ids: np.ndarray | None) -> None:
        if self._in_reach:
            named = NO_ROWS if ids is None else ids
            return fingerprints.note_rows(self._pointer, self._row_bytes, self._prints, named, ids is None, False)
        ids, rows = self._gathered(ids)
        prints = np.empty(len(ids), np.int64)
        fingerprints.note_rows(rows.data_ptr(), self._row_bytes, prints, NO_ROWS, True, False)
        self._prints[ids] = prints

    def _compare(self, ids: np.ndarray | None, manner: int) -> np.ndarray:
        if self._in_reach:
            job = self._pointer, self._row_bytes, self._prints, NO_ROWS if ids is None else ids, ids is None, manner
        else:
            ids, rows = self._gathered(ids)
            job = rows.data_ptr(), self._row_bytes, self._prints[ids], NO_ROWS, True, manner
        if not (count := fingerprints.changed_rows(*job, NO_ROWS)):
            return NO_ROWS
        fingerprints.changed_rows(*job, found := np.empty(count, np.int64))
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

    @property
    def was_read(self) -> bool:
        """Since the last step. The lookup has then sampled it."""
        return self._forgotten is not NO_ROWS

    def forget(self, ids: np.ndarray) -> np.ndarray:
        """Before a refresh of rows that a push will replace again, and note then. Returns those that hold edits."""
        self.note_forgotten()
        self._forgotten = ids
        if len(edited := self._compare(ids, GLANCE_AND_FORGET)):
            self._forgotten = np.setdiff1d(ids, edited, assume_unique=True)
        return edited

    def note_forgotten(self) -> None:
        if len(self._forgotten):
            fingerprints.note_rows(self._pointer, self._row_bytes, self._prints, self._forgotten, False, True)
            self._forgotten = NO_ROWS

    def takes_push(self, ids: np.ndarray) -> np.ndarray:
        """Before a push of these rows. Returns those that hold edits."""
        self.pushes_what_was_read = not self.touched and ids.tobytes() == self._forgotten.tobytes()
        return NO_ROWS if self.pushes_what_was_read else self.edited(ids)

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
        old, shadow, lost = self._data, self.shadow, self.lost or not self._still_has_its_memory()
        edited = NO_ROWS if lost else self._compare(None, DOUBTING if self.touched else TRUSTING)
        self.take()
        self.lost = lost
        if not lost:
            converted = differing(self._data, old.to(self._data)).reshape(len(self._prints), self.local.spec.row_length)
            edited = np.union1d(edited, converted.any(1).nonzero().flatten().numpy(force=True))
            self._prints[edited] ^= 2
            self.touched = bool(len(edited))
            self.shadow = None if shadow is None else _copy_like(self._data, shadow)


def merged(lists: list[np.ndarray]) -> list[np.ndarray]:
    """Keeps a list of lists of rows short, in a loop that never steps."""
    return lists if len(lists) <= 64 else [np.unique(np.concatenate(lists))]
