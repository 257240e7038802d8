"""Fingerprints change with any bit of what they cover, and with nothing beyond it."""

import numpy as np
import pytest

from hogwild.engine.calls import fingerprints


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
