"""What the Lightning strategy and the transformers trainer share. tests/integration has them in their frameworks."""

import copy
import warnings

import numpy as np
import pytest
import torch
from support import assert_same, mlp, shared_copy, train

import hogwild
from hogwild._frameworks import bookmarks
from hogwild._frameworks.fit import Fit, Part
from hogwild._frameworks.groups import Groups
from hogwild._frameworks.options import Options
from hogwild._frameworks.own_parts import OwnParts


def parts(rule="Adam", lr=0.01):
    torch.manual_seed(0)
    optimizer = getattr(torch.optim, rule)((model := mlp()).parameters(), lr=lr)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def fit(at, until, rule="Adam", crash=False, lr=0.01):
    """A framework's loop, in miniature."""
    model, optimizer, scheduler = parts(rule, lr)
    kept = {"groups": Groups(model, [optimizer]), "scheduler": scheduler}
    holders = {name: (each.state_dict, each.load_state_dict) for name, each in kept.items()}
    part = Fit(Options(at), 1, "", 0, can_share=False, condition="")
    if part.bookmark:
        part.restore(holders)
    with warnings.catch_warnings(action="ignore"):  # that this process has trained the name before
        part.join(model, [optimizer], Part())
    (own := OwnParts(part, lambda: holders, waits=True)).begin()
    for step in range(part.bookmark.steps if part.bookmark else 0, until):
        train(model, optimizer, scheduler, steps=[step])
        own.before_batch(step + 1, {"epoch": 0, "batch": step + 1})
    if crash:
        part.abandon()
    else:
        part.finish(until, {"epoch": 1}, holders, stopped=False, last={})
    return model, optimizer, scheduler


@pytest.mark.parametrize("rule", ["SGD", "RMSprop", "Adagrad", "Adam", "AdamW"])
def test_a_torch_optimizer_steps_through_the_server_across_a_crash_and_is_handed_back_whole(rule, at):
    fit(at, 3, rule, crash=True)
    ours, theirs = fit(at, 7, rule), parts(rule)
    train(*theirs, steps=range(7))
    shared = copy.deepcopy(theirs[0])
    for each in (ours, theirs):
        train(*each)
    assert_same(ours[0], theirs[0])
    assert_same(shared_copy(mlp(), at), shared)


def test_another_number_of_workers_is_an_error(at, monkeypatch):
    fit(at, 1)
    monkeypatch.setenv("HOGWILD_WORKERS", "2")
    with pytest.raises(hogwild.MismatchError, match="trained by 1 worker"):
        fit(at, 2)


def test_a_resumed_run_says_that_a_new_rate_has_no_effect_and_that_it_has_finished(at, caplog):
    fit(at, 1)
    with pytest.warns(UserWarning, match="lr=0.5 has no effect"):
        fit(at, 1, lr=0.5)
    assert "has made no step" in caplog.text


class NeedsCode:
    pass


def test_a_bookmark_names_the_states_that_it_cannot_keep_and_runs_no_code():
    states, loaded = {"small": {"best": np.float64(2)}, "large": {"w": torch.randn(9999)}, "code": [NeedsCode()]}, []
    holders = {name: (lambda state=state: state, loaded.append) for name, state in states.items()}
    note = bookmarks.Bookmark(states=bookmarks.Packer().pack(holders)).as_note(3)
    assert bookmarks.read(note)[3].restore(holders) == ["large", "code"]
    assert loaded == [{"best": 2}]


def test_bookmarks_of_format_1_are_read_and_later_ones_refused():
    text = '{"format":1,"job":"a","workers":2,"origin":"","steps":5,"done":false,"position":{"epoch":1,"batch":2}}'
    (bookmark,) = bookmarks.read({"bookmark/0": text, "phase": "warm-up"}).values()
    assert (bookmark.steps, bookmark.position) == (5, {"epoch": 1, "batch": 2})
    with pytest.raises(hogwild.CheckpointError, match="upgrade"):
        bookmarks.read({"bookmark/0": text.replace('"format":1', '"format":3')})
