"""The kernels that convert, clip and measure, against torch."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hogwild.engine.calls import clipping, copies, cpu
from hogwild.engine.calls.splits import ALONE, Split
from hogwild.protocol.entries import BFLOAT16, FLOAT16, NO_CLIPPING, STORED, WHOLE, Entry, as_array

TYPES = {torch.float32: STORED, torch.float64: STORED, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
TYPES = {dtype: code for dtype, code in TYPES.items() if code != FLOAT16 or cpu.converts_float16(cpu.level())}
HALVES = [dtype for dtype in TYPES if dtype.itemsize == 2]


def entry_for(values):
    itemsize, address, code = max(values.itemsize, 4), values.data_ptr(), TYPES[values.dtype]
    return Entry(0, 0, WHOLE, values.numel(), 0, address, address, 0, itemsize, code, code)


def convert(values, dtype, lanes=1):
    """Also checks that nothing past the end is written."""
    result = torch.full((len(values) + 40,), 7, dtype=dtype)
    own, sent = as_array([entry_for(values)]), as_array([entry_for(result[: len(values)])])
    copies.write_request(own=own, sent=sent, payload_at=0, clipping=NO_CLIPPING, split=Split(lanes, lanes, 0))
    assert result[len(values) :].eq(7).all()
    return result[: len(values)]


def assert_same_bits(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(ours.signbit() | ours.isnan(), theirs.signbit() | theirs.isnan())


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_precision_value_widens_as_in_torch(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    assert_same_bits(convert(values, torch.float32, lanes=3), values.float())


@pytest.mark.parametrize("dtype", HALVES)
def test_floats_round_as_in_torch_at_and_beside_every_tie(dtype):
    step = 1 << (15 if dtype == torch.bfloat16 else 12)
    bits = (np.arange(0, 2**32, step)[:, None] + [-1, 0, 1]).astype(np.uint32).ravel()
    values = torch.from_numpy(bits.view(np.float32))
    assert_same_bits(convert(values, dtype), values.to(dtype))


@pytest.mark.parametrize("dtype", HALVES)
def test_every_short_length_converts(dtype):
    for length in range(1, 70):
        values = torch.randn(length)
        assert_same_bits(convert(values, dtype), values.to(dtype))
        assert_same_bits(convert(values.to(dtype), torch.float32), values.to(dtype).float())


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1, 15, 17, 300, 20_001]), st.sampled_from(list(TYPES))), min_size=1, max_size=5
    ),
    st.sampled_from([(-math.inf, math.inf), (-0.5, 0.25), (0.5, math.inf)]),
    st.integers(1, 4),
)
def test_the_norm_is_that_of_the_clamped_gradients(tensors, bounds, lanes):
    gradients = [torch.randn(length).to(dtype) for length, dtype in tensors]
    fault, norm = clipping.measure(
        as_array(map(entry_for, gradients)), *bounds, np.empty(lanes), Split(lanes, lanes, 0)
    )
    assert fault == -1
    assert norm == pytest.approx(
        torch.cat([each.double() for each in gradients]).clamp(*bounds).norm().item(), rel=1e-6
    )


@pytest.mark.parametrize(("dtype", "value"), [(torch.float32, 1.1), (torch.float32, 1.8e19), (torch.float64, 1.3e154)])
def test_the_norm_of_a_long_gradient_neither_drifts_nor_overflows(dtype, value):
    gradient = torch.full((9_000_000,), value, dtype=dtype)
    fault, norm = clipping.measure(as_array([entry_for(gradient)]), -math.inf, math.inf, np.empty(1), ALONE)
    assert (fault, norm) == (-1, pytest.approx(3000 * value, rel=1e-5))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("bounds", [(-math.inf, math.inf), (-1.0, 1.0)])
def test_a_bad_value_is_seen_anywhere_even_if_clamping_would_hide_it(dtype, bounds):
    gradient = torch.ones(151, dtype=dtype)
    gradient[-1] = math.nan  # just past the end
    entries = as_array([entry_for(gradient[:2]), entry_for(gradient[2:-1])])
    for position in range(2, 150):
        gradient[position] = (math.nan, -math.inf)[position % 2]
        assert clipping.measure(entries, *bounds, np.empty(1), ALONE)[0] == 4
        gradient[position] = 1
    assert clipping.measure(entries, *bounds, np.empty(1), ALONE)[0] == -1
