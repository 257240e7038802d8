"""The kernels that find a script's edits and add the look-ahead, against numpy and torch."""

import numpy as np
import pytest
import torch

from hogwild.engine.calls import bases, cpu
from hogwild.engine.calls.push import PushArgs
from hogwild.engine.calls.splits import ALONE, Split
from hogwild.engine.memory import Allocator
from hogwild.engine.model import SharedModel
from hogwild.protocol.entries import BFLOAT16, FLOAT16, STORED, WHOLE, Entry, as_array
from hogwild.protocol.model import ModelSpec, TensorSpec
from hogwild.protocol.rules import Options
from hogwild.server import arrays
from hogwild.server.workers import Workers
from hogwild.worker.threads import openmp_pool

SPLITS = {"alone": (1, 1, False), "threads": (3, 3, False), "pool": (4, 2, True)}
# In elements: around a register, a cache line, a journal block, and a piece of `add_offsets`.
LENGTHS = [1, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 127, 129, 2047, 2048, 2049, 4097]


@pytest.fixture(params=SPLITS)
def split(request):
    lanes, threads, has_pool = SPLITS[request.param]
    return Split(lanes, threads, openmp_pool() if has_pool else 0)


def aligned(length, dtype, skew=0):
    """Zeros that begin `skew` bytes into a cache line."""
    size = length * np.dtype(dtype).itemsize
    memory = np.zeros(size + 128, np.uint8)
    return memory[-memory.ctypes.data % 64 + skew :][:size].view(dtype)


def runs_of(pairs):
    runs = np.zeros((len(pairs), bases.COMPARE_COLUMNS), np.int64)
    for run, (now, base) in zip(runs, pairs, strict=True):
        run[[bases.ADDRESS, bases.SIZE, bases.BASE]] = now.ctypes.data, now.nbytes, base.ctypes.data
    return runs


def changed(runs, split, by_checksum=False):
    found = bases.mark_changed(runs, by_checksum, split)
    assert found == runs[:, bases.CHANGED].any()
    return np.flatnonzero(runs[:, bases.CHANGED]).tolist()


def test_a_change_to_any_byte_marks_its_run_and_no_other(split):
    sizes = [0, 1, 2, 63, 64, 65, 191, 257]
    memory = np.random.default_rng(0).integers(0, 256, (len(sizes), 260), np.uint8)
    pairs = [(row[1:][:size], row[1:][:size].copy()) for row, size in zip(memory, sizes, strict=True)]
    runs = runs_of(pairs)
    for number, size in enumerate(sizes):
        for position in range(size + 2):  # the first and the last lie just outside it
            memory[number, position] ^= 1
            assert changed(runs, split) == [number] * (0 < position <= size)
            memory[number, position] ^= 1
    assert changed(runs_of([]), split) == []


def test_runs_too_large_for_the_cache_are_compared_up_to_where_lanes_meet(split):
    """Past that size each lane has one long part of all the runs together."""
    pairs = [(np.zeros(size, np.uint8), np.zeros(size, np.uint8)) for size in (70, 5 << 20, 3, (2 << 20) + 1)]
    runs, starts = runs_of(pairs), np.cumsum([0, *(-(-len(now) // 64) * 64 for now, _ in pairs)])
    meetings = [starts[-1] * lane // split.lanes // 64 * 64 for lane in range(1, split.lanes)]
    around = [at + 64 * line + byte for at in meetings for line in range(5) for byte in (-1, 0)]
    for number, (now, _) in enumerate(pairs):
        for position in [0, len(now) - 1, *(at - starts[number] for at in around)]:
            if 0 <= position < len(now):
                now[position] = 1
                assert changed(runs, split) == [number]
                now[position] = 0
    assert changed(runs, split) == []


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_values_are_compared_by_their_bits(dtype):
    values = [np.nan, -np.nan, 0.0, -0.0]
    pairs = [(np.full(33, now, dtype), np.full(33, base, dtype)) for now in values for base in values]
    expected = [number for number, (now, base) in enumerate(pairs) if now.tobytes() != base.tobytes()]
    assert len(expected) == 12
    assert changed(runs_of(pairs), ALONE) == expected


class Pushed:
    """A tensor and its base copy, which a real push fills. It leaves their checksum in `runs`."""

    def __init__(self, folder, length, dtype, skew=0):
        spec, allocator = ModelSpec("SGD", (TensorSpec("w", (length,), dtype),)), Allocator(folder.parent)
        model = SharedModel.create(allocator, folder, "m", spec, 0)
        arrays.append(allocator, model, spec, 0, np.zeros(-(-model.shard_spec.nbytes[0] // 8) * 8, np.uint8))
        self.slot = Workers(model, 60, 10).join(1, "").slot
        self.slot.open_journal(allocator)
        self.now, self.base = aligned(length, dtype, skew), aligned(length, dtype)
        self.gradient = np.random.default_rng(length).standard_normal(length).astype(dtype)
        self.runs = runs_of([(self.now, self.base)])

    def push(self, split):
        entry = Entry(
            0, 0, WHOLE, len(self.now), source=self.gradient.ctypes.data, target=self.now.ctypes.data,
            itemsize=self.now.itemsize, base_shift=self.base.ctypes.data - self.now.ctypes.data,
            checksum=self.runs[0, bases.CHECKSUM :].ctypes.data,
        )  # fmt: skip
        args = PushArgs(as_array([entry]), self.slot.scalars((Options(1.0),)), source=0, target=0, split=split)
        self.slot.push(args, seq=self.slot.seq + 1, based_on=0)
        assert self.runs[0, bases.CHECKSUM] != 0
        assert self.now.tobytes() == self.base.tobytes() == self.slot.model.arrays[0, "weights"].tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_pushs_checksum_stands_in_for_the_base_copy_once(tmp_path, dtype, split):
    for length in LENGTHS:
        pushed = Pushed(tmp_path / str(length), length, dtype)
        for push_split in (ALONE, Split(3, 2, 0)):
            pushed.push(push_split)
            pushed.base[-1] += 1  # which only reading the base copy can show
            assert changed(pushed.runs, split, by_checksum=True) == []
            assert changed(pushed.runs, split, by_checksum=True) == [0]
        pushed.push(ALONE)
        pushed.base[-1] += 1
        assert changed(pushed.runs, split, by_checksum=False) == [0]


@pytest.mark.parametrize("skew", [0, 8, 60])
def test_the_checksum_finds_an_edit_of_any_element_and_invents_none(tmp_path, skew, split):
    pushed = Pushed(tmp_path / "model", 301, "float32", skew)
    for position in range(301):
        pushed.push(ALONE)
        pushed.now.view(np.uint32)[position] ^= 1 << position % 32
        assert changed(pushed.runs, split, by_checksum=True) == [0]
    pushed.push(ALONE)
    assert changed(pushed.runs, split, by_checksum=True) == []
    pushed.push(ALONE)
    pushed.now[:32] = np.roll(pushed.now[:32], 16)  # two cache lines change places
    assert changed(pushed.runs, split, by_checksum=True) == [0]


@pytest.mark.parametrize("width", [1, 15, 16, 17, 129])
def test_changed_rows_are_those_whose_bits_differ_among_the_ids_in_range(width):
    random = np.random.default_rng(width)
    memory = random.choice(np.array([np.nan, 0.0, 1.0], np.float32), (42, width))
    base = memory.copy()
    edited = np.r_[0, 41, random.choice(42, 15)]  # with the rows before and after the table
    memory[edited, random.choice([0, width - 1], len(edited))] *= -1
    memory.view(np.uint32)[edited[:5], -1] ^= 1
    table, base, ids = memory[1:-1], base[1:-1], np.r_[-1, 40, 1 << 40, random.integers(0, 40, 100)]
    expected = [row for row in ids if 0 <= row < 40 and table[row].tobytes() != base[row].tobytes()]
    found = np.empty(len(ids), np.int64)
    count = bases.changed_rows(table.ctypes.data, base.ctypes.data, 4 * width, 40, ids, found)
    assert 0 < count < 100
    assert found[:count].tolist() == expected


TYPES = {torch.float32: STORED, torch.float64: STORED, torch.bfloat16: BFLOAT16}
TYPES |= {torch.float16: FLOAT16} if cpu.converts_float16(cpu.level()) else {}


def look_ahead(dtype, lengths):
    """The rows for `add_offsets`, and for each its values, offsets and sums. The sums have 40 elements to spare."""
    rows, tensors = np.zeros((len(lengths), bases.LOOK_AHEAD_COLUMNS), np.int64), []
    for row, length in zip(rows, lengths, strict=True):
        values, sums = torch.randn(length).to(dtype), torch.full((length + 40,), 7, dtype=dtype)
        offsets = torch.randn(length).to(dtype if dtype == torch.float64 else torch.bfloat16)
        values[::5], offsets[::10] = -0.0, -0.0
        row[[bases.ADDRESS, bases.OFFSETS, bases.SUMS]] = values.data_ptr(), offsets.data_ptr(), sums.data_ptr()
        row[[bases.SIZE, bases.ITEMSIZE, bases.VALUE_TYPE]] = values.nbytes, max(dtype.itemsize, 4), TYPES[dtype]
        tensors.append((values, offsets, sums))
    return rows, tensors


@pytest.mark.parametrize("dtype", TYPES)
def test_offsets_are_added_as_torch_would_and_nothing_else_is_written(dtype, split):
    rows, tensors = look_ahead(dtype, [0, *LENGTHS])
    before = [values.clone() for values, _, _ in tensors]
    bases.add_offsets(rows, split)
    wide = torch.promote_types(dtype, torch.float32)
    for (values, offsets, sums), original in zip(tensors, before, strict=True):
        expected = torch.cat([(original.to(wide) + offsets.to(wide)).to(dtype), torch.full((40,), 7, dtype=dtype)])
        assert torch.equal(sums.view(torch.uint8), expected.view(torch.uint8))
        assert torch.equal(values, original)
    assert bases.are_sums_intact(rows, split)


@pytest.mark.parametrize("dtype", TYPES)
def test_a_write_to_the_sums_is_noticed_and_one_beside_them_is_not(dtype, split):
    rows, tensors = look_ahead(dtype, [1, 33, 4097])
    tensors[1][0][3] = torch.nan
    bases.add_offsets(rows, split)
    for values, _, sums in tensors:
        content, size = sums.view(torch.uint8).numpy(), values.nbytes
        for position in [*range(min(size, 140)), *range(max(size - 70, 0), size + 8)]:
            content[position] ^= 0x80
            assert bases.are_sums_intact(rows, split) == (position >= size)
            content[position] ^= 0x80
