"""Edits, stores and leaves, good and bad, against a real server."""

import itertools

import numpy as np
import pytest
from edits import ADD, ASSIGN, MERGE, Change, assert_weights, edit, floats, padded, register, request
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import RawClient, model_status

_numbers = itertools.count()
GOOD = Change(floats(9, 2, 3, 4), floats(1, 2, 3, 4))


def four_kinds(client):
    rows = np.arange(6, dtype="<f8").reshape(3, 2)
    return register(client, w=floats(1, 2, 3, 4), rows=rows, count=np.array([5, 6], "<i8"), empty=floats())


@pytest.fixture
def client(at):
    """Afterwards nothing may have changed, even once it has left."""
    with RawClient(at["address"], at["name"]) as client:
        weights = four_kinds(client)
        before = request(client.join(), "fetch", arrays=[])
        yield client
        assert request(client, "leave")["revision"] == before["revision"]
        assert_weights(client, weights)


@pytest.mark.parametrize(
    ("method", "expected"), [(ASSIGN, [3, 3, 3, -3, 3, 7]), (MERGE, [3, 5, 2, -5, 3, 7]), (ADD, [4, 8, 2, -8, 3, 7])]
)
def test_an_edit_meets_others_changes_by_its_method_once_and_is_no_push(at, method, expected):
    """Its worker had zeros. The others have done less, more, the opposite, more, nothing, and what it leaves alone."""
    with RawClient(at["address"], at["name"]) as client:
        register(client, w=floats(1, 5, -1, -5, 0, 7))
        client.join()
        for new in (floats(3, 3, 3, -3, 3, 0), floats(*[99] * 6)):
            assert "version" not in edit(client, Change(new, 0 * new, method), seq=1)
            assert client.weights().tolist() == expected


def test_a_change_within_the_workers_rounding_is_not_taken_for_anothers(at):
    with RawClient(at["address"], at["name"]) as client:
        register(client, w=floats(1025, 1040))
        change = Change(floats(0, 0), floats(1024, 1024))
        edit(client.join(), change, edits=[change.header() | {"rounding": 2**-8}])
        assert client.weights().tolist() == [0, 16]


def piece(mask, values, ids=()):
    return padded(np.array(ids, "<i8")) + bytes([mask]).ljust(8, b"\0") + padded(floats(*values))


@pytest.mark.parametrize("final", [False, True])
@pytest.mark.parametrize(
    ("fields", "payload", "words"),
    [
        ({"tensor": 4}, piece(1, [1]), "no tensor 4"),
        ({}, piece(1, [np.inf]), "'w': an edit"),
        ({"method": MERGE}, piece(1, [np.nan, 0, 1]), "'w': an edit"),
        ({}, piece(3, [1]), "1 bits set"),
        ({}, piece(1, []), "'size'"),
        ({}, piece(1, [1, 2, 3]), "'size'"),
        ({"method": MERGE}, piece(1, [1]), "'size'"),
        ({"method": ADD, "tensor": 2}, piece(1, [1, 1, 1, 1]), "'count': only a floating-point"),
        ({"method": 3}, piece(1, [1, 0, 1]), "method"),
        ({"rounding": 2.0}, piece(1, [1]), "rounding"),
        ({"rounding": float("nan")}, piece(1, [1]), "rounding"),
        ({"elements": 2**59}, piece(1, [1]), "bits set"),
        ({"rows": -2}, piece(1, [1]), "rows"),
        ({"rows": 2**59}, piece(1, [1]), "'size'"),
        ({"rows": 1}, piece(1, [1], [4]), "row ids"),
        ({"rows": 1}, piece(1, [1], [-1]), "row ids"),
        ({"rows": 2}, piece(1, [1], [2, 2]), "row ids"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_a_bad_edit_is_refused_whole(client, fields, payload, words, final):
    edits = [GOOD.header(), {"tensor": 0, "rows": -1, "elements": 1} | fields]
    assert words in request(client, "edit", GOOD.payload() + payload, edits=edits, final=final)["message"]


@pytest.mark.parametrize("initial", [False, True])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"arrays": [[0, "weights"], [4, "weights"]]}, "no tensor 4"),
        ({"arrays": [[0, "weights"], [1, "weights"]]}, "'size'"),
        ({"steps": [[0, 5], [4, 5]]}, "no tensor 4"),
        ({"unbounded": [-1]}, "unbounded"),
        ({"load": -1}, "load"),
        ({"load": 2**60}, "load"),
    ],
    ids=str,
)
def test_a_bad_store_is_refused_whole(client, fields, words, initial):
    fields = {"arrays": [[0, "weights"]], "initial": initial} | fields
    assert words in request(client, "store", floats(9, 9, 9, 9).tobytes(), **fields)["message"]
    assert request(client, "fetch", arrays=[])["steps"] == [0] * 4


@pytest.mark.parametrize(
    ("fields", "code"),
    [({"worker": -1}, "malformed"), ({"final": True}, "malformed"), ({"epoch": 0}, "restored"),
     ({"worker": 5}, "expired"), ({"seq": 0}, "malformed"), ({"size": 8}, "malformed")],
    ids=str,
)  # fmt: skip
def test_a_bad_leave_neither_leaves_nor_applies_a_final_edit(at, fields, code):
    with RawClient(at["address"], at["name"]) as client:
        register(client, w=GOOD.old)
        edit(client.join(), GOOD, final=True)
        assert request(client, "leave", **fields)["code"] == code
        assert (len(model_status(at)["workers"]), client.weights()[0]) == (1, 1)
        assert request(client, "leave")["type"] == "done"
        assert client.weights()[0] == 9


def test_a_load_that_was_refused_does_not_make_anothers_a_repeat(at):
    with RawClient(at["address"], at["name"]) as first, RawClient(at["address"], at["name"]) as second:
        register(first, w=GOOD.old)
        assert "no tensor 1" in edit(first.join(), GOOD._replace(tensor=1), load=5)["message"]
        edit(second.join(), GOOD, load=5)
        assert first.weights()[0] == 9


@st.composite
def changes_to(draw, weights):
    tensor = draw(st.integers(0, len(weights) - 1))
    whole = weights[tensor]
    ids = draw(st.none() | st.sets(st.integers(0, len(whole) - 1)).map(sorted)) if len(whole) else None
    values = arrays(whole.dtype, (whole if ids is None else whole[ids]).shape, elements=st.integers(-3, 3))
    method = draw(st.integers(0, 2)) if whole.dtype.kind == "f" else ASSIGN
    return Change(draw(values), draw(values), method, tensor, ids)


@pytest.fixture
def fresh(at):
    """Gives each example a model of its own, which goes when its worker leaves."""
    with RawClient(at["address"]) as client:

        def fresh():
            if client.member:
                request(client, "leave")
                client.ask("delete", model=client.model)
            client.model = f"{at['name']}-{next(_numbers)}"
            weights = four_kinds(client)
            return client.join(), weights

        yield fresh


@settings(max_examples=40)
@given(data=st.data())
def test_any_edits_give_what_the_rule_gives(fresh, data):
    client, weights = fresh()
    changes = data.draw(st.lists(changes_to(weights), max_size=4))
    assert edit(client, *changes)["type"] == "done"
    for change in changes:
        weights[change.tensor] = change.applied_to(weights[change.tensor])
    assert_weights(client, weights)


NUMBERS = st.integers(-2, 9) | st.sampled_from([2**31, 2**32, 2**59, 2**60 - 1, 2**63])


@settings(max_examples=80)
@given(data=st.data())
def test_a_damaged_edit_or_store_is_taken_or_changes_nothing(fresh, data):
    client, weights = fresh()
    if (kind := data.draw(st.sampled_from(["edit", "edit", "store"]))) == "edit":
        changes = data.draw(st.lists(changes_to(weights), min_size=1, max_size=2))
        fields, payload = {"edits": [each.header() for each in changes]}, b"".join(each.payload() for each in changes)
        fields["final"] = data.draw(st.booleans())
        damaged, names = fields["edits"][-1], ["tensor", "rows", "elements", "method", "rounding"]
    else:
        fields = {"arrays": [[0, "weights"], [1, "weights"]], "steps": [[0, 3]], "unbounded": [0]}
        payload = padded(weights[0] + 1) + padded(weights[1] + 1)
        damaged, names = data.draw(st.sampled_from([fields["arrays"][1], fields["steps"][0], fields["unbounded"]])), [0]
    if data.draw(st.booleans()):
        damaged[data.draw(st.sampled_from(names))] = data.draw(NUMBERS)
    else:
        at, inserted = data.draw(st.integers(0, len(payload))), data.draw(st.binary(max_size=8))
        payload = payload[:at] + inserted + payload[at + data.draw(st.sampled_from([len(inserted), 0, 8])) :]
    reply = request(client, kind, payload, **fields)
    if reply["type"] == "error":
        assert reply["code"] in ("malformed", "rejected"), reply
        request(client, "leave")
        assert_weights(client.join(), weights)
    assert np.isfinite(client.weights()).all()
