"""Fingerprints change with any bit of what they cover, and with nothing beyond it."""

import numpy as np
import pytest

NO_IDS = np.empty(0, np.int64)


def of(array):
    return fingerprints.of_memory(array.ctypes.data, array.nbytes)


@pytest.mark.parametrize("size", [1, 7, 8, 13, 63, 64, 65, 127, 200])
def test_every_bit_counts_and_no_neighbour_does(size):
    memory = np.zeros(size + 64, np.uint8)
    seen = {of(memory[:size])}
    for bit in range(8 * len(memory)):
        memory[bit // 8] ^= 1 << bit % 8
        seen.add(of(memory[:size]))
        memory[bit // 8] = 0
    assert len(seen) == 8 * size + 1


def test_orderly_edits_do_not_cancel_out():
    values = np.random.default_rng(0).standard_normal((64, 512), np.float32)
    column = values.copy()
    column[:, 3] *= -1
    variants = [values, -values, 2 * values, values[::-1], np.roll(values, 16, 1), np.roll(values, 1, 0), column]
    assert len({of(np.ascontiguousarray(each)) for each in variants}) == len(variants)


@pytest.mark.parametrize("width", [1, 3, 16, 17, 100])
def test_changed_rows_are_listed_and_ids_out_of_range_are_passed_over(width):
    table, prints, found = np.ones((9, width), np.float32), np.zeros(9, np.int64), np.zeros(9, np.int64)
    where = table.ctypes.data, 4 * width, prints
    table[2, 0] = table[7, -1] = 5
    assert found[:count].tolist() == [2, 7]
    assert found[:count].tolist() == [7]
