"""What a parameter held when it last agreed with the servers. Whatever differs from that is the user's edit.

Most tensors are never edited, so for them a baseline is only fingerprints. A *shadow*, which is a copy, also tells
which elements changed.
"""

import numpy as np
import torch
from torch import Tensor

from hogwild.engine.calls import fingerprints
from hogwild.engine.calls.fingerprints import (
    ALWAYS_WHOLE,
    AT_REST,
    STRIDE,
    WHOLE,
    WHOLE_IS_KNOWN,
)
from hogwild.protocol.payload import memory
from hogwild.worker.replica.tensors import LocalTensor, differing, is_one_run

_LINE = 64
_LINES_AT_REST = 4


def fingerprint(tensor: Tensor) -> int:
    values = tensor if is_one_run(tensor) else tensor.detach().cpu().resolve_neg().contiguous()
    return int(fingerprints.of_memory(values.data_ptr(), values.nbytes))


def _lie_alike(some: Tensor, others: Tensor) -> bool:
    """If so they are handled as bytes, without torch, whose threads hang in a forked worker."""
    same = (some.dtype, some.stride()) == (others.dtype, others.stride())
    return same and is_one_run(some) and is_one_run(others)


def _bytes_of(tensor: Tensor) -> np.ndarray:
    return np.frombuffer(memory(tensor.data_ptr(), tensor.nbytes), np.uint8)


def _copy(values: Tensor, into: Tensor) -> Tensor:
    if not _lie_alike(values, into):
        return into.copy_(values)
    np.copyto(_bytes_of(into), _bytes_of(values))
    return into


def _same(some: Tensor, others: Tensor) -> bool:
    if _lie_alike(some, others):
        return np.array_equal(_bytes_of(some), _bytes_of(others))
    return not differing(some, others).any()


@torch.inference_mode(False)
def copy_like(tensor: Tensor, values: Tensor) -> Tensor:
    return _copy(values, torch.empty_like(tensor))


class Baseline:
    def __init__(self, local: LocalTensor) -> None:
        self.local = local
        self.shadow: Tensor | None = None
        self.touched = False  # torch has counted an edit in place
        self.lost = False  # it has changed, and what it held is not known
        self.habitual = False  # a step has shared an edit of it
        self.restless = False  # torch has counted an edit that changed nothing, as clipping often does
        self.followed, self.spacing = AT_REST, 1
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

    @property
    def found_by_luck(self) -> bool:
        """Whether only an occasional closer look could have found its edit."""
        raise NotImplementedError

    def was_sampled(self) -> bool:
        """By a lookup since the last step, which found nothing."""
        return False

    def accept_edits(self) -> None:
        """Those that `changed` found."""
        self.take()

    def keep_shadow(self, wanted: bool) -> None:
        """Starts or stops. A tensor that holds edits stays as it is."""
        if wanted != (self.shadow is not None) and not self.changed():
            self.shadow = copy_like(self._data, self._data) if wanted else None
            self.take()

    def _follow_local(self) -> None:
        moved = self.moved
        self._data, self._pointer = self.local.data, self.local.pointer
        if self.shadow is not None:
            self.shadow = copy_like(self._data, self._data) if moved else _copy(self._data, self.shadow)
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
        return is_one_run(self._data)

    def row(self) -> tuple[int, ...]:
        """For the kernels, if it is in their reach."""
        size, shadow = self._data.nbytes, 0 if self.shadow is None else self.shadow.data_ptr()
        return self._pointer, size, shadow, self._prints.ctypes.data, self.followed, False

    def take(self) -> None:
        self._follow_local()
        spread = (self._data.nbytes // _LINES_AT_REST // _LINE | 1) * _LINE
        self._prints[STRIDE] = min(self.spacing * _LINE, spread) if self.followed else spread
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
            return not _same(self._data, self.shadow)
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
            self.shadow = copy_like(self._data, old)
            if not (had_shadow or self._differs()):
                self.shadow = None
