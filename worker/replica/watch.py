"""Finds the tensors that have moved or been edited since the last step, at little cost while none has."""

import itertools
import operator
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hogwild.engine.calls import fingerprints
from hogwild.engine.calls.fingerprints import ALWAYS_WHOLE, AT_REST, SAMPLED
from hogwild.worker.replica.baselines import Baseline, DenseBaseline
from hogwild.worker.replica.row_baseline import RowBaseline
from hogwild.worker.replica.tensors import LocalTensor
from hogwild.worker.torch_internals import sum_of_versions, version_of


class Budget(NamedTuple):
    shadows: int  # bytes of the smallest tensors, that every step compares with a shadow
    whole: int  # and that it reads whole
    spacing: int  # lines from one to the next of a sample: a prime, so that it crosses every column


# Each costs a few percent of a step, which is much shorter without a server in it.
DIRECT_BUDGET, SERVED_BUDGET = Budget(2 << 10, 0, 131), Budget(16 << 10, 512 << 10, 23)
_WARM_UP_STEPS = 8  # in which most loops that edit do so, and every followed tensor is read whole
_COPIED_BYTES = 64 << 20  # shadowed in those steps; also the largest table that ever is
_WHOLE_EVERY = 61  # steps; a prime, so that it meets edits of any period
# A loop that takes this long for each byte or row can afford to have them all read: it costs about a fortieth.
_SECONDS_A_BYTE, _SECONDS_A_ROW, _SECONDS_A_LOOKUP = 4e-9, 3e-6, 1e-3
_LOOK_AROUND_EVERY = 8  # steps, for what no step overwrites
_FEW_AT_REST = 16  # up to this many such tensors are looked at in every step


class _Group:
    """Tensors that are checked together."""

    def __init__(self, baselines: Sequence[Baseline], buffers: Sequence[LocalTensor]) -> None:
        self.baselines = baselines
        self.tables = [each for each in baselines if isinstance(each, RowBaseline)]
        dense = [each for each in baselines if isinstance(each, DenseBaseline)]
        self.in_reach = [each for each in dense if each.in_reach]
        self.out_of_reach = [each for each in dense if not each.in_reach and each.shadow is not None]
        self.others = self.out_of_reach + self.tables
        self.rows = np.array([each.row() for each in self.in_reach], np.int64).reshape(-1, fingerprints.COLUMNS)
        self.rows_at, self.row_count = self.rows.ctypes.data, len(self.rows)
        self.locals = [each.local for each in baselines] + list(buffers)
        self._parameters = [(each.local.tensor, each.local.pointer) for each in baselines]
        self._buffers = buffers
        self._in_use = [(each.local.data, each.shadow) for each in self.in_reach]  # what the rows point to
        # Only with two sides alike can `.data = .data.t()` keep both a tensor's address and its shape.
        squares = [local for local in self.locals if _has_equal_sides(local.spec.shape)]
        self._squares = [local for local in squares if local.data.is_contiguous()]
        self._strided = [local for local in squares if not local.data.is_contiguous()]
        self.positions = {baseline: position for position, baseline in enumerate(baselines)}
        self._read_versions()

    def _read_versions(self) -> None:
        self._versions = [version_of(tensor) for tensor, _ in self._parameters]
        self.total, self.steps = sum(self._versions), 0
        self.plan: object = None
        self._rises, self.rise = [0] * len(self._versions), 0

    def expected_version(self, position: int) -> int:
        return self._versions[position] + self.steps * self._rises[position]

    def learn_rises(self, plan: object) -> None:
        """Under one plan, each step raises the versions alike. Counting steps is quicker than reading them."""
        before = [self.expected_version(position) for position in range(len(self._versions))]
        self._read_versions()
        self.plan, self._rises = plan, list(map(operator.sub, self._versions, before))
        self.rise = sum(self._rises)

    def is_undisturbed(self) -> bool:
        """Whether all are where they were, with the versions that they had."""
        for local in self._buffers:
            if local.tensor.data_ptr() != local.pointer or local.tensor.numel() != local.count:
                return False
        for local in self._squares:
            if not local.tensor.is_contiguous():
                return False
        for local in self._strided:
            if local.tensor.stride() != local.data.stride():
                return False
        return sum_of_versions(self._parameters) == self.total

    def touched(self) -> list[Baseline]:
        """Those whose version has risen, each told so."""
        if sum([version_of(tensor) for tensor, _ in self._parameters]) == self.total:
            return []
        before, found = [self.expected_version(position) for position in range(len(self._versions))], []
        self._read_versions()
        for baseline, old, new in zip(self.baselines, before, self._versions, strict=True):
            if isinstance(baseline, RowBaseline):
                old, baseline.own_bumps = old + baseline.own_bumps, 0
            if new != old:
                baseline.touched = True
                found.append(baseline)
        return found


def _has_equal_sides(shape: tuple[int, ...]) -> bool:
    sides = [size for size in shape if size > 1]
    return len(set(sides)) < len(sides)


class Watch:
    def __init__(self) -> None:
        self.baselines: dict[LocalTensor, Baseline] = {}
        self.buffers: list[LocalTensor] = []
        self.moved = False  # set here when a tensor moves; for the owner to clear
        self.unshared = False  # likewise, when a buffer becomes private
        self.may_overlap = False  # likewise, when one may have moved into another's memory
        self.on_gpu = False  # some parameter is
        self.has_sampled = False  # some step has read less than all
        self.stepped_at = self._period = self._affordable_period = 0.0
        self._storages: set[int] = set()  # of the parameters
        self.steps = 0
        self.looks_around = True  # the next step is to look at what it does not overwrite, too
        self._budget = SERVED_BUDGET
        self._regroup = False
        self._suspects: set[Baseline] = set()  # until their edits are accepted
        self._busy = self._at_rest = _Group((), ())

    def arrange(self, tensors: Iterable[LocalTensor], followed: Iterable[LocalTensor], budget: Budget) -> None:
        """Watches these from now on. A parameter that is new here is taken to agree with the servers."""
        self.note_touched()
        old, overwritten, self._budget = self.baselines, set(followed), budget
        self.baselines, self.buffers = {}, []
        for local in tensors:
            if local.spec.buffer:
                self.buffers.append(local)
                continue
            kind, known = RowBaseline if local.by_rows else DenseBaseline, old.get(local)
            baseline = self.baselines[local] = known if isinstance(known, kind) else kind(local)
            if (local in overwritten) != bool(baseline.followed):
                baseline.spacing = budget.spacing
                baseline.followed = SAMPLED if local in overwritten else AT_REST
                if not baseline.changed():
                    baseline.take()  # with the sample that suits it
        self._suspects &= set(self.baselines.values())
        self.rebuild()

    def rebuild(self) -> None:
        """After a tensor has moved, or a baseline has changed its kind."""
        self.note_touched()
        self.buffers = [local for local in self.buffers if not local.private]
        self._regroup, self.on_gpu = False, any(local.data.is_cuda for local in self.baselines)
        shadows = _COPIED_BYTES if self.steps < _WARM_UP_STEPS else self._budget.shadows
        spent = spent_on_whole = 0
        for baseline in sorted(self.baselines.values(), key=lambda each: each.local.data.nbytes):
            size = baseline.local.data.nbytes
            spent += size
            if isinstance(baseline, RowBaseline):
                baseline.small, baseline.careful = spent <= shadows, spent <= self._budget.whole
                baseline.keep_shadow(baseline.small or (baseline.habitual and size <= _COPIED_BYTES))
            elif isinstance(baseline, DenseBaseline):
                if baseline.moved and baseline.changed():
                    self._suspects.add(baseline)
                # With no kernel to take a sample, there is only a shadow.
                needs_one = not baseline.in_reach and (baseline.followed or spent <= _COPIED_BYTES)
                baseline.keep_shadow(bool(spent <= shadows or baseline.habitual or baseline.restless or needs_one))
                if baseline.followed:
                    spent_on_whole += size
                    baseline.followed = ALWAYS_WHOLE if spent_on_whole <= self._budget.whole else SAMPLED
        sampled = (each for each in self.baselines.values() if each.followed == SAMPLED and each.shadow is None)
        self._affordable_period = _SECONDS_A_BYTE * sum(each.local.data.nbytes for each in sampled)
        self._storages = {local.data.untyped_storage().data_ptr() for local in self.baselines}
        resting = [each for each in self.baselines.values() if not (each.followed or each.local.by_rows)]
        if len(resting) <= _FEW_AT_REST:
            resting = []
        apart = set(resting)
        busy = [each for each in self.baselines.values() if each not in apart]
        self._busy, self._at_rest = _Group(busy, self.buffers), _Group(resting, ())

    def note_touched(self) -> None:
        self._suspects.update(self._busy.touched(), self._at_rest.touched())

    def assign(self, local: LocalTensor, tensor: Tensor) -> None:
        """Follows it to another object, or to other memory."""
        if local.private:
            local.tensor = tensor
        elif local.follow(tensor):
            self.moved = True
            self.unshared |= local.private
            self.may_overlap |= not local.spec.buffer or local.data.untyped_storage().data_ptr() in self._storages
            self._regroup |= local.private or local.staged or not local.spec.buffer

    def follow_moves(self) -> None:
        """Catches up with `.to()` and the like."""
        for local in self._busy.locals + self._at_rest.locals:
            self.assign(local, local.tensor)
        if self._regroup:
            self.rebuild()

    def edited(self) -> list[LocalTensor]:
        """For a step: those in which torch's versions, the shadows or the samples show an edit."""
        if self._at_rest.baselines and self.looks_around and not self._is_clear(self._at_rest):
            self._look_at(self._at_rest)
        group = self._busy
        if self._regroup or not group.is_undisturbed() or fingerprints.mark_changed(group.rows_at, group.row_count):
            self._look_at(group)
        for baseline in self._busy.others:
            if (self.looks_around or not baseline.was_sampled()) and baseline.changed(thorough=False):
                self._suspects.add(baseline)
        return self._confirmed(False) if self._suspects else []

    @staticmethod
    def _is_clear(group: _Group) -> bool:
        return (
            not group.others
            and group.is_undisturbed()
            and not fingerprints.mark_changed(group.rows_at, group.row_count)
        )

    def _look_at(self, group: _Group) -> None:
        busy = group is self._busy
        self.follow_moves()
        self.note_touched()
        group = self._busy if busy else self._at_rest
        fingerprints.mark_changed(group.rows_at, group.row_count)
        self._suspects.update(itertools.compress(group.in_reach, group.rows[:, fingerprints.CHANGED]))
        self._suspects.update(() if busy else group.others)

    def is_untouched(self, baseline: Baseline) -> bool:
        group = self._busy if baseline in self._busy.positions else self._at_rest
        return group.expected_version(group.positions[baseline]) == version_of(baseline.local.tensor)

    def may_forget(self, table: RowBaseline, rows: int) -> bool:
        """Whether a lookup must make do with a sample of its rows, for lack of time."""
        affordable = self._period > _SECONDS_A_LOOKUP + _SECONDS_A_ROW * rows
        if table.careful or affordable or not self.steps % _WHOLE_EVERY or not self.is_untouched(table):
            return False
        self.has_sampled = True
        return True

    def all_edited(self, among: Iterable[LocalTensor] | None = None) -> list[LocalTensor]:
        """Reads each tensor whole, where there is a fingerprint of the whole to compare with."""
        self.follow_moves()
        self.note_touched()
        wanted = self.baselines.keys() if among is None else set(among) & self.baselines.keys()
        self._suspects.update(self.baselines[local] for local in wanted)
        return [local for local in self._confirmed(True) if local in wanted]

    def _confirmed(self, thorough: bool) -> list[LocalTensor]:
        for baseline in list(self._suspects):
            if not baseline.changed(thorough):
                baseline.restless |= baseline.touched and bool(baseline.followed and self.steps)
                baseline.touched = False
                self._suspects.discard(baseline)
        return sorted((baseline.local for baseline in self._suspects), key=lambda local: local.index)

    def look_closer(self, local: LocalTensor) -> None:
        """Before a change that is known to be coming: notes the whole tensor, if it is still as it was."""
        baseline = self.baselines.get(local)
        if not isinstance(baseline, DenseBaseline) or baseline.shadow is not None or self._regroup:
            return
        if local.tensor.data_ptr() == local.pointer and self.is_untouched(baseline) and not baseline.changed():
            baseline.take()

    def is_as_it_was(self, local: LocalTensor) -> bool:
        """Whether that is certain, by its values."""
        baseline = self.baselines.get(local)
        if baseline is None or local.tensor.data_ptr() != local.pointer:
            return False
        baseline.touched = True
        self._suspects.add(baseline)
        return not baseline.changed()

    def lose(self, local: LocalTensor) -> None:
        """Takes it for edited, whatever it holds."""
        self.baselines[local].lost = True
        self._suspects.add(self.baselines[local])

    def accept(self, tensors: Iterable[LocalTensor]) -> None:
        """After their values have come from the servers, or gone there whole."""
        self.note_touched()
        for local in tensors:
            if baseline := self.baselines.get(local):
                baseline.take()
                self._suspects.discard(baseline)

    def after_step(self, plan: object) -> None:
        """Accepts what the followed tensors hold, and the versions that the step gave them. No plan if it failed."""
        group = self._busy
        steps = self.steps = self.steps + 1
        if plan is group.plan is not None:
            group.total += group.rise
            group.steps += 1
        else:
            group.learn_rises(plan)
        now = time.monotonic()
        self._period, self.stepped_at = now - self.stepped_at, now
        whole = self._period >= self._affordable_period or steps <= _WARM_UP_STEPS or not steps % _WHOLE_EVERY
        if not whole:
            self.has_sampled = True
        fingerprints.take(group.rows_at, group.row_count, False, whole)
        self.looks_around = steps < _WARM_UP_STEPS or not steps % _LOOK_AROUND_EVERY
        for baseline in group.others:
            if isinstance(baseline, RowBaseline):
                baseline.note_forgotten()
            elif baseline.followed:
                baseline.take()
        if steps == _WARM_UP_STEPS:
            self.rebuild()
