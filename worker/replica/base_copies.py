"""Base copies. A worker keeps the values that it last received or sent, and an *edit* is any element that differs.

Nothing overwrites an element before it has been compared. So a step compares all that its reply can reach. A large
table or frozen tensor, which the reply leaves alone, is compared by the rows in use or a part in each step, and whole
when there is a sign of an edit or a save is due.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from hogwild.engine.calls import bases
from hogwild.engine.memory import use_huge_pages
from hogwild.protocol.payload import memory
from hogwild.worker.replica.tensor import LocalTensor, copy_values, differing, is_one_run, lie_alike
from hogwild.worker.threads import split_updating
from hogwild.worker.torch_internals import version_of, without_subclasses

Edited = dict[LocalTensor, np.ndarray | None]  # with the rows that hold the edits, or None if any may

_ALWAYS_COMPARED_BYTES = 8 << 20  # of the smallest tensors that no reply overwrites
_SAMPLE_BYTES = 4096  # of each other one, so that an edit of all of it is shared at once
_SCAN_STEPS = 200  # in which all of those are compared, except for tables
_CHECKSUM_FROM_BYTES = 64 << 10  # a smaller base copy stays in cache
_NO_ROWS = np.empty(0, np.int64)


class _Comparison:
    """Compares tensors with their base copies: whole, or only in the elements that `parts` gives."""

    def __init__(self, tensors: Iterable[LocalTensor], parts: Mapping[LocalTensor, range] | None = None) -> None:
        self._by_kernel: list[LocalTensor] = []
        self._by_torch: list[tuple[LocalTensor, Tensor, Tensor]] = []
        self._bases: list[Tensor] = []  # that the runs point into
        self.bytes: dict[LocalTensor, tuple[memoryview, memoryview]] = {}  # of each whole run, and of its base
        runs = []
        for local in tensors:
            now, base, part = local.data, local.base, (parts or {}).get(local)
            if lie_alike(now, base):
                start, size = (0, now.nbytes) if part is None else (part.start * now.itemsize, len(part) * now.itemsize)
                runs.append((local.pointer + start, size, base.data_ptr() + start, False, 0, 0))
                self._by_kernel.append(local)
                self._bases.append(base)
                if size == now.nbytes:
                    self.bytes[local] = memory(local.pointer, size), memory(base.data_ptr(), size)
            elif part is not None:
                if now.is_contiguous() and base.is_contiguous():
                    now, base = now.view(-1), base.view(-1)
                width = local.count // len(now)
                rows = slice(part.start // width, -(-part.stop // width))
                self._by_torch.append((local, now[rows], base[rows].to(now.device)))
            else:
                self._by_torch.append((local, now, base))
        self._runs = np.array(runs, np.int64).reshape(-1, bases.COMPARE_COLUMNS)
        large = (self._runs[:, bases.SIZE] >= _CHECKSUM_FROM_BYTES).tolist()
        at = self._runs.ctypes.data + 8 * (bases.CHECKSUM + bases.COMPARE_COLUMNS * np.arange(len(runs)))
        self.checksums = dict(itertools.compress(zip(self._by_kernel, at.tolist(), strict=True), large))
        self._elements = int(self._runs[:, bases.SIZE].sum()) // 8  # an estimate of the work, to choose threads by

    def run(self, by_checksum: bool = False) -> list[LocalTensor]:
        found: list[LocalTensor] = []
        if bases.mark_changed(self._runs, by_checksum, split_updating(self._elements)):
            found += itertools.compress(self._by_kernel, self._runs[:, bases.CHANGED].tolist())
        if self._by_torch:
            flags = [differing(now, base.to(now.device)).any() for _, now, base in self._by_torch]
            differ = torch.stack([flag.to(flags[0].device) for flag in flags]).tolist()  # one wait for a GPU
            found += itertools.compress((local for local, _, _ in self._by_torch), differ)
        return found


class Bases:
    def __init__(self) -> None:
        self.tensors: list[LocalTensor] = []
        self.generation = 0  # rises whenever a tensor or a base copy moves
        self.has_unshared_a_buffer = False  # one has turned private since `track`
        self._has_checksums = False  # a push has just left them, and nothing has written to a base copy since
        self._overwritten: set[LocalTensor] = set()
        self._sampled: dict[LocalTensor, int] = {}  # each with torch's count of its edits in place
        self._suspects: set[LocalTensor] = set()  # sampled ones, to be compared whole
        self._suspect_rows: dict[LocalTensor, list[np.ndarray]] = {}
        self._written: set[LocalTensor] = set()  # sampled ones that torch has shown to be, since the last step began
        self._scanned: list[LocalTensor] = []
        self._scan: Iterator[dict[LocalTensor, range]] = iter(())
        self._rebuild()

    def track(self, tensors: Sequence[LocalTensor], overwritten: Iterable[LocalTensor]) -> None:
        """Keeps base copies of these, in place of any before. A new one is taken to hold no edits."""
        for local in set(self.tensors).difference(tensors):
            del local.base
        for local in tensors:
            local.rebind(local.tensor)
            local.base = getattr(local, "base", local.data)
        self.tensors, self._overwritten, self.has_unshared_a_buffer = list(tensors), set(overwritten), False
        self._rebuild()

    def _rebuild(self) -> None:
        self.generation, self._has_checksums = self.generation + 1, False
        self._note_versions()
        self.has_unshared_a_buffer |= any(local.unshared for local in self.tensors)
        self.tensors = [local for local in self.tensors if not local.unshared]
        self._sampled, room = {}, _ALWAYS_COMPARED_BYTES
        for local in sorted(self.tensors, key=lambda each: each.data.nbytes):
            if local not in self._overwritten and (room := room - local.data.nbytes) < 0:
                self._sampled[local] = version_of(local.tensor)
            _place_base(local, on_host=local in self._sampled and not local.by_rows)
        self._suspects &= self._sampled.keys()
        self._suspect_rows = {local: rows for local, rows in self._suspect_rows.items() if local in self._sampled}
        self._comparison = _Comparison(self.tensors, {local: _middle(local) for local in self._sampled})
        if (scanned := [local for local in self._sampled if not local.by_rows]) != self._scanned:
            self._scanned, self._scan = scanned, itertools.cycle(_scan_parts(scanned))
        self._pointers = [(local.tensor, local.pointer) for local in self.tensors]
        # Only these can change their layout and keep their address: by `.data = .data.t()`, or by `resize_()`.
        self._layouts = [
            (local.tensor, local.data.stride(), local.count)
            for local in self.tensors
            if local.spec.buffer or _has_equal_sides(local.spec.shape)
        ]

    def rebind(self) -> None:
        """Catches up with `.to()` and the like, and with a `LocalTensor.rebind` to another object."""
        moved = [local.rebind(local.tensor) or local.unshared for local in self.tensors]
        for each in (self._suspects, self._written):
            each.update(itertools.compress(self.tensors, moved))
        pairs = zip(self.tensors, self._pointers, strict=True)
        if any(moved) or any(local.tensor is not tensor for local, (tensor, _) in pairs):
            self._rebuild()

    def all_fit(self) -> bool:
        """False once the script has resized or freed a parameter, which `rebind` refuses."""
        return all(local.spec.buffer or local.fits(local.tensor) for local in self.tensors)

    def rebind_if_moved(self) -> None:
        """As `rebind`, but quicker, where no tensor has been replaced by another object."""
        for tensor, pointer in self._pointers:
            if tensor.data_ptr() != pointer:
                return self.rebind()
        for tensor, stride, count in self._layouts:
            if tensor.stride() != stride or tensor.numel() != count:
                return self.rebind()
        return None

    def _note_versions(self) -> None:
        for local, version in self._sampled.items():
            if not local.by_rows and (now := version_of(local.tensor)) != version:
                self._sampled[local] = now
                self._suspects.add(local)
                self._written.add(local)

    def scan(self) -> None:
        """Compares the next part of the large frozen tensors, for edits that neither torch nor the samples show."""
        if parts := next(self._scan, None):
            self._written.clear()
            with without_subclasses():
                self.rebind_if_moved()
            self._suspects.update(_Comparison([local for local in parts if local in self._sampled], parts).run())

    def edited(self) -> Edited:
        """Returns the edits that a step finds."""
        if self._sampled:
            return self._edited_with_samples()
        self.rebind_if_moved()
        return self._compare()

    def _compare(self) -> Edited:
        by_checksum, self._has_checksums = self._has_checksums, False
        return dict.fromkeys(self._comparison.run(by_checksum))

    @property
    def checksums(self) -> dict[LocalTensor, int]:
        """The address at which a push may leave each one's."""
        return self._comparison.checksums

    def note_push(self) -> None:
        self._has_checksums = True

    def _edited_with_samples(self) -> Edited:
        with without_subclasses():  # which a table's would make slow
            self.rebind_if_moved()
        self._note_versions()
        found = self._compare()
        if self._suspects:
            found |= dict.fromkeys(self.all_edited(list(self._suspects)))
        for local, lists in self._suspect_rows.items():
            ids = self.edited_rows(local, np.unique(np.concatenate(lists))) if lists else _NO_ROWS
            lists[:] = [ids] if len(ids) else []
            if len(ids):
                found.setdefault(local, ids)
        return found

    def all_edited(self, among: Iterable[LocalTensor] | None = None) -> list[LocalTensor]:
        """Compares each whole. The next step finds the same edits, unless they have been accepted."""
        self.rebind()
        wanted = set(self.tensors if among is None else among)
        found = set(_Comparison(local for local in self.tensors if local in wanted).run())
        self._suspects = (self._suspects - wanted) | (found & self._sampled.keys())
        return [local for local in self.tensors if local in found]

    def hidden_from_steps(self, edited: Iterable[LocalTensor]) -> list[LocalTensor]:
        """Returns those whose edits only a scan finds, and which may so be from before the last step."""
        self._note_versions()
        seen = self._written.union(self._compare())
        return [local for local in edited if local in self._scanned and local not in seen]

    def is_sampled(self, local: LocalTensor) -> bool:
        return local in self._sampled

    def suspect(self, local: LocalTensor, ids: np.ndarray | None = None) -> None:
        """Has the next step compare these rows, or all of it."""
        if local in self._sampled and ids is None:
            self._suspects.add(local)
        elif local in self._sampled and ids is not None:
            (lists := self._suspect_rows.setdefault(local, [])).append(ids)
            if len(lists) > 64:  # in a loop that never steps
                lists[:] = [np.unique(np.concatenate(lists))]

    @staticmethod
    def edited_rows(local: LocalTensor, ids: np.ndarray) -> np.ndarray:
        height, found = local.spec.rows, np.empty(len(ids), np.int64)
        if not local.staged:
            row_bytes = local.data.nbytes // max(height, 1)
            return found[: bases.changed_rows(local.pointer, local.base.data_ptr(), row_bytes, height, ids, found)]
        index = torch.from_numpy(ids := ids[(ids >= 0) & (ids < height)])
        differ = differing(local.data[index], local.base[index]).reshape(len(ids), local.spec.row_length)
        return ids[differ.any(1).numpy(force=True)]

    def accept(self, edited: Edited) -> None:
        """Makes the base copies what the tensors hold, which has just come from the servers or gone there."""
        self._has_checksums = False
        for local, ids in edited.items():
            if ids is not None:
                index = torch.from_numpy(ids[(ids >= 0) & (ids < local.spec.rows)])
                local.base[index] = local.data[index]
            elif not local.unshared:
                copy_values(local.data, local.base)
        if any(local.staged and local in self._sampled for local in edited):  # its sample may be a copy
            self._rebuild()

    def accept_step(self, tensors: Iterable[LocalTensor]) -> None:
        """As `accept`, but quicker, for those that a torch optimizer has just stepped."""
        for local in tensors:
            if views := self._comparison.bytes.get(local):
                views[1][:] = views[0]
            else:
                self.accept({local: None})


def _middle(local: LocalTensor) -> range:
    length = min(local.count, _SAMPLE_BYTES // local.data.itemsize)
    return range(start := (local.count - length) // 2, start + length)


def _scan_parts(tensors: Sequence[LocalTensor]) -> Iterator[dict[LocalTensor, range]]:
    """Divides all their elements evenly among the steps of a scan."""
    starts = [0, *itertools.accumulate(local.count for local in tensors)]
    size = starts[-1] // _SCAN_STEPS + 1
    for first in range(0, starts[-1], size):
        yield {
            local: part
            for local, start in zip(tensors, starts, strict=False)
            if (part := range(max(first - start, 0), min(first + size - start, local.count)))
        }


@torch.inference_mode(False)
def _place_base(local: LocalTensor, on_host: bool) -> None:
    """Gives it the tensor's type and layout, rounded as `.to()` has rounded the tensor. So a move is no edit."""
    now, base = local.data, local.base
    device = torch.device("cpu") if on_host else now.device
    if (
        base is now
        or (base.dtype, base.device) != (now.dtype, device)
        or (is_one_run(now) and not lie_alike(now, base))
    ):
        placed = torch.empty_like(now, device=device)
        local.base = copy_values(base, placed)
        for each in (now, placed) if not (local.staged or on_host) else ():  # steps read both, at length or at random
            use_huge_pages(each.data_ptr(), each.nbytes)


def _has_equal_sides(shape: tuple[int, ...]) -> bool:
    sides = [size for size in shape if size > 1]
    return len(set(sides)) < len(sides)
