"""With `share`, each batch has the rate that one process would give it."""

import contextlib
import time

import pytest
import torch
from sharing import Clerk, together
from support import Flat, wait_until
from torch.optim import lr_scheduler as torchs

import hogwild

BATCHES, EPOCHS = 24, 3


def sequence(optimizer):
    parts = [torchs.LinearLR(optimizer, 0.1, total_iters=10), torchs.CosineAnnealingLR(optimizer, 62)]
    return torchs.SequentialLR(optimizer, parts, [10])


# Each gives the schedulers for after a step, those for after an epoch, and the batches in a step.
SCHEDULES = {
    "one cycle": lambda each: ([torchs.OneCycleLR(each, 1.0, total_steps=72, cycle_momentum=False)], [], 1),
    "sequence": lambda each: ([sequence(each)], [], 1),
    "epochs": lambda each: ([], [torchs.StepLR(each, 1, 0.5)], 1),
    "both": lambda each: ([torchs.ExponentialLR(each, 0.99)], [torchs.ExponentialLR(each, 0.5)], 1),
    "accumulated": lambda each: ([torchs.LambdaLR(each, lambda step: 1 / (1 + step))], [], 4),
    "chain": lambda each: (
        [torchs.ChainedScheduler([torchs.ExponentialLR(each, 0.99), torchs.StepLR(each, 9)])],
        [],
        1,
    ),
}


def rates_of(optimizer, data, schedule, step, before=lambda epoch, batch: None):
    """By epoch and batch."""
    (for_steps, for_epochs, window), rates = SCHEDULES[schedule](optimizer), {}
    for epoch in range(EPOCHS):
        for number, batch in enumerate(data):
            before(epoch, batch)
            rates[epoch, batch] = optimizer.param_groups[0]["lr"]
            if number % window == window - 1:
                step()
                for scheduler in for_steps:
                    scheduler.step()
        for scheduler in for_epochs:
            scheduler.step()
    return rates


def one_processs(schedule):
    optimizer = torch.optim.SGD(Flat(1).parameters(), lr=1.0)
    return rates_of(optimizer, range(BATCHES), schedule, lambda: optimizer.step())


def rates_of_clerk(clerk, schedule, before=lambda epoch, batch: time.sleep(0.001)):
    with clerk.optimizer as optimizer:
        return rates_of(optimizer, optimizer.share(range(BATCHES)), schedule, lambda: clerk.enter(0), before)


def without_repeats(rates):
    """A worker that has missed an epoch has its last batch, with no effect."""
    had = {epoch for epoch, batch in rates if batch < BATCHES - 1}
    return {key: rate for key, rate in rates.items() if key[0] in had}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_batch_has_one_processs_rate(at, schedule):
    expected = one_processs(schedule)
    results = together(lambda clerk, _: rates_of_clerk(clerk, schedule), [Clerk(at) for _ in range(3)])
    assert {key for rates in results for key in rates} == expected.keys()
    for rates in map(without_repeats, results):
        if schedule == "accumulated":  # only a step uses the rate
            rates = dict(list(rates.items())[3::4])
        assert rates == pytest.approx({key: expected[key] for key in rates})


@pytest.mark.filterwarnings("ignore:.*go on from")
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("end", [(2, 0), (2, 12)])
def test_a_resumed_run_has_one_processs_rate(at, schedule, end):
    def fail(*place):
        if place == end:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rates_of_clerk(Clerk(at), schedule, fail)
    expected = {key: rate for key, rate in one_processs(schedule).items() if key >= end}
    assert without_repeats(rates_of_clerk(Clerk(at), schedule)) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:.*go on from")
def test_a_batch_that_the_script_passes_over_at_first_does_not_change_the_pace(at):
    def script(end):
        with (clerk := Clerk(at)).optimizer as optimizer:
            scheduler = torchs.ExponentialLR(optimizer, 0.99)
            for step in optimizer.share(range(100)):
                if step == end:
                    return scheduler.last_epoch
                if step != 1:
                    clerk.enter(0)
                    scheduler.step()

    assert (script(80), script(90)) == (79, 89)


def test_steps_on_leftover_batches_do_not_take_a_cycle_past_its_end(at):
    def script(clerk, _):
        with clerk.optimizer as optimizer:
            scheduler = torchs.OneCycleLR(optimizer, 1.0, total_steps=3 * (23 // 4), cycle_momentum=False)
            for _ in range(3):
                for count, step in enumerate(optimizer.share(range(23)), 1):
                    time.sleep(0.002)
                    clerk.backward(step)
                    if count % 4 == 0:
                        clerk.step()
                        scheduler.step()
            return scheduler.last_epoch

    assert together(script, [Clerk(at) for _ in range(3)]) == [15] * 3


@pytest.mark.filterwarnings("ignore:.*go on from")
@pytest.mark.parametrize("how", ["looks at a batch", "loads its scheduler"])
def test_a_scheduler_that_is_already_part_of_the_way_is_not_moved_twice(at, how):
    def script(start, end):
        with (clerk := Clerk(at)).optimizer as optimizer:
            scheduler = torchs.ExponentialLR(optimizer, 0.99)
            if how == "looks at a batch":
                next(iter(optimizer.share(range(start := 0, 100))))
            scheduler.load_state_dict({"last_epoch": max(start, scheduler.last_epoch)})
            for step in optimizer.share(range(start, 100)):
                if step == end:
                    return scheduler.last_epoch
                clerk.enter(0)
                scheduler.step()

    assert (script(0, 30), script(20, 50)) == (30, 50)


@pytest.mark.filterwarnings("ignore:.*go on from")
def test_a_resumed_workers_last_step_has_room_in_a_cycle(at):
    def script(end):
        with (clerk := Clerk(at)).optimizer as optimizer:
            scheduler = torchs.OneCycleLR(optimizer, 1.0, total_steps=23 // 4, cycle_momentum=False)
            for count, step in enumerate(optimizer.share(range(23)), 1):
                if step == end:
                    return
                clerk.backward(step)
                if count % 4 == 0:
                    clerk.step()
                    scheduler.step()

    script(16)
    script(None)
    assert min(Clerk(at).ledger(23)) > 0


def test_a_batch_that_is_given_back_has_its_own_rate(at):
    expected, (first, second), holding = one_processs("sequence"), (Clerk(at), Clerk(at)), []

    def script(clerk, rank):
        def hold(epoch, batch):
            time.sleep(0.002)
            if rank and 2 < batch < 12 and not epoch:
                holding.append(batch)
                wait_until(lambda: first.optimizer.version > 15)
                raise KeyboardInterrupt
            if batch > 2 and not rank:
                wait_until(lambda: holding)

        with contextlib.suppress(KeyboardInterrupt):
            return rates_of_clerk(clerk, "sequence", hold)

    rates, _ = together(script, [first, second])
    assert (0, holding[0]) in rates and rates == pytest.approx({key: expected[key] for key in rates})


@pytest.mark.filterwarnings("ignore:.*go on from")
def test_a_resumed_worker_does_not_take_the_epochs_that_it_skips_for_a_plateau(at):
    def script(epochs):
        with (clerk := Clerk(at)).optimizer as optimizer:
            scheduler = torchs.ReduceLROnPlateau(optimizer, "max", patience=0)
            for _ in range(epochs):
                for _ in optimizer.share(range(2)):
                    clerk.enter(0)
                scheduler.step(clerk.model.w[0].item())

    script(6)
    script(8)
    assert Clerk(at).ledger(1) == [16]


def test_a_scheduler_that_is_stepped_now_and_then_is_refused_beside_other_workers(at):
    first, second = Clerk(at), Clerk(at)
    with first.optimizer, second.optimizer:
        schedulers = {each: torchs.StepLR(each.optimizer, 1) for each in (first, second)}
        loops = {each: iter(each.optimizer.share(range(30))) for each in schedulers}
        with pytest.raises(hogwild.HogwildError, match="StepLR neither after each batch nor after each epoch"):
            for clerk in [first, first, *[second, first] * 9]:
                clerk.enter(step := next(loops[clerk]))
                if step % 5 == 4:
                    schedulers[clerk].step()


def test_local_steps_follow_the_steps_of_all_workers(at):
    def worker():
        optimizer = torch.optim.SGD((model := Flat(1)).parameters(), lr=1.0)
        local = hogwild.LocalSteps(model, optimizer, every=3, **at)
        return model, optimizer, local, local.follow(torchs.ExponentialLR(optimizer, 0.5))

    def step(model, optimizer, *_):
        model.w.grad = torch.ones(1)
        optimizer.step()

    first, second = worker(), worker()
    with first[2], second[2]:
        for _ in range(4):
            step(*first)
        assert first[3].last_epoch == 4
        first[2].sync()
        for _ in range(3):
            step(*second)
        assert (first[3].last_epoch, second[3].last_epoch) == (4, 7)
        with pytest.raises(ValueError, match="one of the wrapped optimizers"):
            first[2].follow(second[3])
