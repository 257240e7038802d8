"""`share` refuses what a script would do wrongly with only some of the batches, and nothing else."""

import contextlib
import itertools

import pytest
import torch
from sharing import Clerk
from torch.optim.lr_scheduler import ReduceLROnPlateau

import hogwild

pytestmark = pytest.mark.filterwarnings("ignore:.*go on from")


def set_rate(clerk, rate):
    clerk.optimizer.param_groups[0]["lr"] = rate


def guarded_warm_up(clerk, step):
    if step < 10:
        set_rate(clerk, (step + 1) / 10)
    clerk.enter(step)


def one_cut(clerk, step):
    if step == 9:
        clerk.optimizer.param_groups[0]["lr"] *= 0.1
    clerk.enter(step)


def plateau(clerk, step):
    clerk.enter(step)
    if step % 10 == 9:
        clerk.plateau.step(1.0)


def unfreezing(clerk, step):
    if not hasattr(clerk.model, "later"):
        clerk.model.later = torch.nn.Parameter(torch.ones(1), requires_grad=False)
    if step == 9:
        clerk.model.later.requires_grad_(True)
    clerk.enter(step)


def clearing_first(clerk, step):
    if step % 4 == 0:
        clerk.optimizer.zero_grad()
    clerk.backward(step)
    if step % 2 == 1:
        clerk.optimizer.step()


def warm_up(clerk, step):
    set_rate(clerk, min(1.0, (step + 1) / 10))
    clerk.enter(step)


def accumulated_warm_up(clerk, step):
    clerk.backward(step)
    if step % 4 == 3:
        set_rate(clerk, min(1.0, (step + 1) / 16))
        clerk.step()


def clearing_in_place(clerk, step):
    clerk.backward(step)
    if step % 4 == 3:
        clerk.optimizer.step()
        clerk.optimizer.zero_grad(set_to_none=False)


SCRIPTS = {
    guarded_warm_up: "at only some steps",
    one_cut: "at only some steps",
    plateau: "ReduceLROnPlateau inside a shared loop",
    unfreezing: "unfreezes weights at a batch",
    clearing_first: "zero_grad\\(\\) straight after step",
    warm_up: None,
    accumulated_warm_up: None,
    clearing_in_place: None,
}


def after_another(at, steps):
    """A worker that comes after another has made the first steps."""
    with (first := Clerk(at)).optimizer:
        for step in first.optimizer.share(range(40)):
            if step == steps:
                break
            first.enter(step)
    return Clerk(at)


@pytest.mark.parametrize("is_alone", [True, False])
@pytest.mark.parametrize("body", SCRIPTS, ids=lambda body: body.__name__)
def test_only_a_worker_that_lacks_some_steps_is_refused(at, body, is_alone):
    clerk, problem = Clerk(at) if is_alone else after_another(at, 4), None if is_alone else SCRIPTS[body]
    clerk.plateau, steps = ReduceLROnPlateau(clerk.optimizer), []
    with pytest.raises(hogwild.HogwildError, match=problem) if problem else contextlib.nullcontext(), clerk.optimizer:
        for step in clerk.optimizer.share(range(40)):
            body(clerk, step)
            steps.append(step)
    assert problem or steps == list(range(0 if is_alone else 4, 40))


def test_a_rate_that_each_worker_sets_at_its_first_batch_is_allowed(at):
    with (clerk := after_another(at, 4)).optimizer:
        for count, step in enumerate(clerk.optimizer.share(range(40))):
            if count == 0:
                set_rate(clerk, 0.5)
            clerk.enter(step)
    assert clerk.ledger(40) == [1] * 4 + [0.5] * 36


def passed_on(data):
    for each in data:
        yield int(each)


WRAPPERS = {"bare": iter, "map": lambda data: map(int, data), "expression": lambda data: (int(each) for each in data)}


@pytest.mark.parametrize("wrap", [*WRAPPERS.values(), passed_on], ids=[*WRAPPERS, "generator"])
def test_cycle_is_refused_and_its_remedy_gives_whole_epochs(at, wrap):
    with (clerk := after_another(at, 4)).optimizer:
        with pytest.raises(hogwild.HogwildError, match=r"itertools\.cycle"):
            for step in itertools.islice(itertools.cycle(wrap(clerk.optimizer.share(range(40)))), 100):
                clerk.enter(step)
        for step in itertools.islice(
            itertools.chain.from_iterable(itertools.repeat(clerk.optimizer.share(range(40)))), 80
        ):
            clerk.enter(step)
    assert clerk.ledger(40) == [3] * 40


def test_a_cycle_over_other_data_is_allowed(at):
    with (clerk := after_another(at, 4)).optimizer:
        for step, _ in zip(clerk.optimizer.share(range(40)), itertools.cycle(range(3))):
            clerk.enter(step)
    assert clerk.ledger(40) == [1] * 40
