"""A kernel's arguments are named and checked, so that a wrong call is an error and writes nothing."""

import itertools
import sys

import numpy as np
import pytest

from hogwild.engine import layout as at
from hogwild.engine.calls import bags, bases, copies, loader, table_init
from hogwild.engine.calls.push import PushArgs
from hogwild.engine.calls.splits import ALONE
from hogwild.engine.memory import Allocator
from hogwild.engine.model import SharedModel
from hogwild.protocol.entries import NO_CLIPPING, NO_TARGET, WHOLE, Entry, as_array
from hogwild.protocol.model import ModelSpec, TensorSpec
from hogwild.protocol.rules import Options
from hogwild.server import arrays
from hogwild.server.workers import Workers


def rows_made(*positional, **keywords):
    table_init.init_rows(rows := np.zeros((2, 5), np.float32), *positional, **keywords)
    return rows.tolist()


def test_keywords_may_come_in_any_order_and_stand_for_positional_arguments():
    keywords = {"seed": 1, "std": 2.0, "first_id": 3}
    expected = rows_made(**keywords)
    assert expected != rows_made(seed=3, std=2.0, first_id=1)
    for order in itertools.permutations(keywords):
        assert rows_made(**{"".join(list(name)): keywords[name] for name in order}) == expected  # not interned
    table_init.init_rows(std=2, rows=(rows := np.zeros((2, 5), np.float32)), first_id=np.int64(3), seed=1)
    assert rows.tolist() == expected


@pytest.mark.parametrize(
    ("positional", "keywords", "problem"),
    [
        ((1, 2.0, 3), {}, "takes at most 1 positional"),
        ((), {}, "seed is missing"),
        ((), {"seed": 1, "std": 2.0}, "first_id is missing"),
        ((), {"seed": 1, "std": 2.0, "first": 3}, "first_id is missing"),
        ((), {"seed": 1, "std": 2.0, "rows": None}, "first_id is missing"),
        ((), {"seed": 1, "std": 2.0, "first_id": 3, "mean": 0}, "takes only these arguments"),
        ((), {"seed": 2.0, "std": 1, "first_id": 3}, "seed must be a 64-bit integer"),
        ((), {"seed": 1 << 63, "std": 1, "first_id": 3}, "seed must be a 64-bit integer"),
        ((), {"seed": 1, "std": None, "first_id": 3}, "std must be a float"),
    ],
)
def test_a_missing_unknown_or_mistyped_argument_is_named(positional, keywords, problem):
    with pytest.raises(TypeError, match=rf"^init_rows\(\): {problem}"):
        rows_made(*positional, **keywords)


def test_minus_one_is_not_taken_for_a_failed_conversion():
    assert rows_made(seed=-1, std=-1.0, first_id=-1) == (-np.array(rows_made(seed=-1, std=1.0, first_id=-1))).tolist()


@pytest.mark.parametrize(
    "rows",
    [
        np.zeros((4, 4), np.float64), np.zeros((4, 4), np.int32), np.zeros((4, 4), ">f4"), np.zeros(16, np.float32),
        np.zeros((2, 2, 4), np.float32), np.zeros((), np.float32), np.zeros((4, 4), np.float32).T,
        np.zeros((4, 8), np.float32)[:, :4], np.zeros((4, 4), np.float32)[::-1], np.zeros((4, 4), np.float32).data,
        [[0.0]], 0, None,
    ],
    ids=lambda _: "",
)  # fmt: skip
def test_an_array_of_another_type_shape_or_layout_is_refused(rows):
    with pytest.raises(TypeError, match=r"rows must be a C-contiguous float32 array of shape \[any, any\]"):
        table_init.init_rows(rows, seed=1, std=1.0, first_id=0)
    assert not np.any(rows)


def test_any_contiguous_array_of_the_right_type_is_taken():
    class Subclass(np.ndarray):
        pass

    ids, none = np.array([3, 9]), np.zeros(0, np.int64)
    for same in (ids.astype(np.longlong), ids.view(Subclass), np.frombuffer(ids.tobytes(), "<i8"), np.r_[0, ids][1:]):
        assert bags.check(same, none, 0, 5) == 1


def test_a_flag_must_be_a_bool_and_a_tuple_must_have_its_length():
    runs, entries = np.zeros((0, bases.COMPARE_COLUMNS), np.int64), as_array([])
    assert not bases.mark_changed(runs, np.True_, ALONE)
    with pytest.raises(TypeError, match="by_checksum must be a bool"):
        bases.mark_changed(runs, 1, ALONE)
    for clipping in (NO_CLIPPING[:2], (*NO_CLIPPING, 1.0), list(NO_CLIPPING), ALONE):
        with pytest.raises(TypeError, match="clipping must be a tuple of 3 items"):
            copies.write_request(own=entries, sent=entries, payload_at=0, clipping=clipping, split=ALONE)


def test_a_push_checks_its_records_and_their_fields_before_it_changes_anything(tmp_path):
    spec, allocator, gradient = ModelSpec("SGD", (TensorSpec("w", (4,)),)), Allocator(tmp_path), np.ones(4, np.float32)
    model = SharedModel.create(allocator, tmp_path / "model", "m", spec, 0)
    arrays.append(allocator, model, spec, 0, np.zeros(16, np.uint8))
    slot, kernel = Workers(model, 60, 10).join(1, "").slot, loader.load(model.unit)["push"]
    entries, groups = as_array([Entry(0, 0, WHOLE, 4, source=gradient.ctypes.data)]), slot.scalars((Options(1.0),))
    addresses, whose, push = model.addresses, slot.args(1), PushArgs(entries, groups, source=0, target=NO_TARGET)
    for arguments, problem in [
        ((addresses, push, whose), "slot must be a SlotArgs"),
        ((addresses, tuple(whose), push), "slot must be a SlotArgs"),
        ((entries, whose, push), rf"addresses must be .* \[any, {at.ADDRESS_COLUMNS}\]"),
        ((addresses, whose._replace(journal_at=None), push), "slot.journal_at must be"),
        ((addresses, whose, push._replace(entries=addresses)), "push.entries must be"),
        ((addresses, whose, push._replace(entries=groups, groups=entries)), "push.entries must be"),
        ((addresses, whose, push._replace(groups=groups[:, 1:].copy())), "push.groups must be"),
        ((addresses, whose, push._replace(by_worker=0)), "push.by_worker must be a bool"),
        ((addresses, whose, push._replace(split=NO_CLIPPING)), "push.split must be a Split"),
        ((addresses, whose, push, 1), "at most 4 positional"),
    ]:
        with pytest.raises(TypeError, match=problem):
            kernel(*arguments, NO_CLIPPING, seq=1, based_on=0)
    assert (model.version, model.arrays[0, "weights"].any()) == (0, False)
    kernel(addresses, whose, push, NO_CLIPPING, seq=1, based_on=0)
    assert (model.version, model.arrays[0, "weights"].tolist()) == (1, [-1] * 4)


def test_calls_leave_their_arguments_reference_counts_alone():
    ids, work = np.zeros(1, np.int64), np.zeros(14, np.int64)
    before = sys.getrefcount(ids), sys.getrefcount(work)
    for _ in range(10):
        bags.group(ids, work=work)
        with pytest.raises(TypeError):
            bags.group(ids, work=work.view(np.uint8))
    assert (sys.getrefcount(ids), sys.getrefcount(work)) == before
