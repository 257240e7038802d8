"""Merging an edit with what other workers have done, against the rule written out in numpy."""

import numpy as np
import pytest

from hogwild.engine.calls import merging
from hogwild.engine.calls.merging import OLD_VALUE, POSITION, PROGRESS_WORDS
from hogwild.protocol.edits import ADD, ASSIGN, MERGE, Change

DTYPES = [np.float32, np.float64]


def merged(current, old, new, method, dtype=np.float64, rounding=0.0):
    weights, old, new = (np.array([value], dtype) for value in (current, old, new))
    merging.apply(Change(0, None, np.ones((1, 1), bool), new, old, method, rounding), weights)
    return weights


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("current", "new", "by_merge", "by_add"),
    [
        (10, 13, 13, 13),  # nobody else has moved it from 10
        (11, 13, 13, 14),  # the same direction, and the edit is larger
        (15, 13, 15, 18),  # the same direction, and the edit is smaller
        (13, 13, 13, 16),  # the same edit, made by another worker
        (9, 7, 7, 6),
        (5, 7, 5, 2),
        (8, 13, 11, 11),  # opposite directions
        (15, 7, 12, 12),
        (15, 10, 15, 15),  # an edit that changes nothing
        (5, 10, 5, 5),
    ],
)
def test_the_rule(dtype, current, new, by_merge, by_add):
    assert [merged(current, 10, new, method, dtype).item() for method in (MERGE, ADD, ASSIGN)] == [
        by_merge,
        by_add,
        new,
    ]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("method", [MERGE, ADD])
@pytest.mark.parametrize(
    ("current", "old", "new"),
    [
        (0.0, 0.0, -0.0), (1e30, 1e30, 1e-30), (0.1, 0.1, 0.3),  # alone, where `old + (new - old)` would round
        (2.0, 1.0, -np.inf), (np.inf, np.inf, 1.0), (1.0, -np.inf, 2.0), (np.nan, 1.0, 2.0), (1.0, np.nan, 2.0),
        (2.0, 1.0, np.nan),
    ],
)  # fmt: skip
def test_an_edit_is_written_exactly_if_it_is_alone_or_anything_is_not_finite(dtype, method, current, old, new):
    assert merged(current, old, new, method, dtype).tobytes() == dtype(new).tobytes()


def test_the_rounding_of_a_half_precision_copy_is_not_another_workers_change():
    assert merged(1.003, 1.0, 0.5, MERGE, rounding=2**-8) == 0.5
    assert merged(1.004, 1.0, 0.5, MERGE, rounding=2**-8) == 1.004 - 0.5


def random_case(dtype, method, by_rows, width=17):
    """An edit of a table, the table as others have left it, where the edit's elements are, and their merged values."""
    random = np.random.default_rng(width)
    base = random.standard_normal((9, width)).astype(dtype)
    weights = (base + random.standard_normal(base.shape) * (random.random(base.shape) < 0.7)).astype(dtype).ravel()
    ids = np.array([0, 3, 4, 8]) if by_rows else np.arange(9)
    mask = random.random((len(ids), width)) < 0.6
    places = (ids[:, None] * width + np.arange(width))[mask]
    old = base.ravel()[places]
    new = (old + random.standard_normal(len(old))).astype(dtype)
    current = weights[places].astype(np.float64)
    others, edit = current - old, new.astype(np.float64) - old
    larger = np.where(abs(edit) >= abs(others), new, current)
    result = np.where((method == ADD) | (others * edit < 0), current + edit, larger)
    result = np.where((method == ASSIGN) | (others == 0), new, result).astype(dtype)
    return Change(0, ids if by_rows else None, mask, new, old, method), weights, places, result


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("method", [ASSIGN, MERGE, ADD])
@pytest.mark.parametrize("by_rows", [False, True])
def test_only_the_masked_elements_change(dtype, method, by_rows):
    for width in (1, 7, 8, 9, 15, 16, 17, 129):
        change, weights, places, result = random_case(dtype, method, by_rows, width)
        weights[np.setdiff1d(np.arange(len(weights)), places)[:2]] = np.nan, -0.0
        expected = weights.copy()
        expected[places] = result
        merging.apply(change, weights)
        assert weights.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("killed", ["between two elements", "before the write", "after the write"])
def test_a_merge_resumes_from_wherever_a_kill_left_it(dtype, killed):
    """With ADD, an element that was merged twice or not at all would show."""
    change, before, places, result = random_case(dtype, ADD, by_rows=True)
    expected, start = before.copy(), 5
    expected[places] = result
    for done in range(len(places)):
        weights, progress, written = (
            before.copy(),
            np.zeros(PROGRESS_WORDS, np.int64),
            done + (killed == "after the write"),
        )
        weights[places[:written]] = result[:written]
        progress[POSITION] = 2 * (start + done) + (killed != "between two elements")
        progress.view(np.float64)[OLD_VALUE] = before[places[done - (killed == "between two elements")]]
        merging.apply(change, weights, progress, start)
        assert weights.tobytes() == expected.tobytes()
        assert progress[POSITION] == 2 * (start + len(places))


def test_the_changes_of_one_edit_share_their_progress_and_are_safe_to_repeat():
    cases = [random_case(np.float32, ADD, False), random_case(np.float64, ADD, True)]
    progress = np.zeros(PROGRESS_WORDS, np.int64)
    for count in (1, 2, 2):
        start = 0
        for change, weights, places, result in cases[:count]:
            merging.apply(change, weights, progress, start)
            assert weights[places].tobytes() == result.tobytes()
            start += len(places)


def test_weights_of_another_type_or_layout_are_an_error():
    change, weights, _, _ = random_case(np.float32, MERGE, by_rows=False)
    with pytest.raises(TypeError, match="all float32"):
        merging.apply(change, weights.astype(np.float64))
    with pytest.raises(TypeError, match=r"edit\.ids"):
        merging.apply(change._replace(ids=np.arange(9, dtype=np.int32)), weights)
    with pytest.raises(ValueError, match="contiguous"):
        merging.apply(change, weights.repeat(2)[::2])
