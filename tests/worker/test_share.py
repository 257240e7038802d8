"""`share`: which worker gets which batch, and what the script sees."""

import contextlib
import copy
import random
import threading
import time

import numpy as np
import pytest
import torch
from sharing import Clerk, one_at_a_time, together
from support import Flat, assert_identical, assert_same, mlp, model_status, shared_copy, values, wait_until
from torch import nn
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
)
from variants import long
from workers import Worker

import hogwild
from hogwild.worker.client.connection import Connection
from hogwild.worker.client.model import ModelClient


@pytest.fixture
def clerks():
    with contextlib.ExitStack() as stack:

        def clerks(count, at, **options):
            made = [Clerk(at, **options) for _ in range(count)]
            for clerk in made:
                stack.enter_context(clerk.optimizer)
            return made

        yield clerks


class NumpyShuffle:
    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 22

    def __iter__(self):
        yield from self.generator.permutation(22).tolist()


class Lazy:
    def __len__(self):
        return 12

    def __iter__(self):
        return (random.randrange(22) for _ in range(12))


LOADERS = {
    "in order": lambda data: DataLoader(data, 4),
    "shuffled": lambda data: DataLoader(data, 4, shuffle=True, drop_last=True),
    "own generator": lambda data: DataLoader(data, 4, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "weighted": lambda data: DataLoader(data, 4, sampler=WeightedRandomSampler(torch.arange(22) + 1, 30)),
    "numpy": lambda data: DataLoader(data, 4, sampler=NumpyShuffle(np.random.default_rng(1))),
    "lazy": lambda data: DataLoader(data, 4, sampler=Lazy()),
    "unbatched": lambda data: DataLoader(data, None, shuffle=True),
    "list": lambda data: [data[start : start + 4] for start in range(0, 22, 4)],
    "processes": lambda data: DataLoader(data, 4, shuffle=True, num_workers=1),
    "persistent": lambda data: DataLoader(data, 4, shuffle=True, num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize("loader", [*list(LOADERS)[:-2], *long("processes", "persistent")])
def test_a_lone_worker_gets_torchs_batches_and_result(kind, at, loader):
    def script(make):
        torch.manual_seed(0)
        random.seed(0)
        data = LOADERS[loader](TensorDataset(torch.randn(22, 5), torch.randn(22, 3)))
        model, seen = nn.Sequential(mlp(), nn.Dropout()), []
        optimizer, data = make(model, data)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
        if loader != "lazy":  # whose whole epoch is drawn at once
            seen.append(next(iter(data))[0])
        for epoch in range(3):
            for number, (x, y) in enumerate(data):
                (model(x) - y).square().mean().backward()
                seen.append(x)
                if number % 2 == 0:  # which carries a gradient into the next epoch
                    optimizer.step()
                    optimizer.zero_grad()
                    scheduler.step() if number or epoch else None
                if (epoch, number) == (1, 2):
                    break
        return seen, values(model), torch.rand(1), len(data)

    with contextlib.ExitStack() as stack:

        def ours(model, data):
            worker = Worker(kind, model, at, staleness="auto", lr=0.1)
            return worker.optimizer, stack.enter_context(worker.session).share(data)

        got = script(ours)
    torch.testing.assert_close(got, script(lambda model, data: (torch.optim.SGD(model.parameters(), lr=0.1), data)))


def three_epochs(clerk, rank, window=1, **loading):
    own = torch.Generator().manual_seed(rank)  # threads would race for the global one
    loader = clerk.optimizer.share(DataLoader(range(60), 2, shuffle=True, generator=own, **loading))
    for epoch in range(3):
        for number, batch in enumerate(loader):
            time.sleep(0.001 * rank)
            clerk.backward(60 * epoch + batch)
            if number % window == window - 1:
                clerk.step()
    return clerk.model.w.tolist()


@pytest.mark.every_transport
def test_each_sample_counts_once_an_epoch_and_every_worker_ends_with_all(via, clerks):
    assert together(three_epochs, clerks(3, via)) == [[1] * 180 + [0] * 20] * 3


def test_each_sample_counts_once_on_shards(via, shards, clerks):
    at = via | {"address": ",".join(shards)}
    assert together(three_epochs, clerks(3, at, entries=5000))[0][:181] == [1] * 180 + [0]


@pytest.mark.long
def test_each_sample_counts_once_with_loading_processes(at, clerks):
    results = together(lambda *each: three_epochs(*each, num_workers=1), clerks(2, at))
    assert results == [[1] * 180 + [0] * 20] * 2


@pytest.mark.parametrize("window", [2, 4, 1000])
def test_each_sample_counts_once_with_accumulation_by_hand(via, clerks, window):
    def script(clerk, rank):
        three_epochs(clerk, rank, window)
        clerk.step()

    together(script, workers := clerks(3, via))
    assert workers[0].ledger(181) == [1] * 180 + [0]


@pytest.mark.parametrize("is_due", ["own count", "own count or last", "job's count"])
@pytest.mark.parametrize("table", [Flat, hogwild.Embedding, hogwild.KeyedEmbedding])
def test_part_of_a_step_is_pushed_before_the_loop_ends(at, is_due, table):
    def script(_, rank):
        model = Flat(23, 1) if table is Flat else table(*[23] * (table is hogwild.Embedding), 1, std=0.0)
        read = model.w.__getitem__ if table is Flat else model
        with hogwild.SGD(model, lr=1, staleness="plain", **at) as optimizer:
            for count, step in enumerate(loader := optimizer.share(range(23)), 1):
                if count == 1:
                    begun.wait(60)
                time.sleep(0.002 * rank)
                (-read(torch.tensor([step])).sum()).backward()
                own = count % 5 == 0 or (count == len(loader) and "last" in is_due)
                if step % 5 == 4 if is_due == "job's count" else own:
                    with one_at_a_time:
                        optimizer.step()
                    optimizer.zero_grad()
            with torch.no_grad():
                return read(torch.arange(23)).flatten().tolist()

    begun = threading.Barrier(3)
    assert together(script, range(3)) == [[1] * 23] * 3


def test_an_open_window_of_accumulate_is_pushed_as_the_loop_ends(via, clerks):
    for weights in together(three_epochs, clerks(2, via, accumulate=4)):
        assert all(0 < weight <= 1 for weight in weights[:180])


@pytest.mark.parametrize("overlap", [False, True])
def test_local_steps_send_each_batch_once(via, overlap):
    def script(model, rank):
        optimizer, seen = torch.optim.SGD(model.parameters(), lr=1), []
        with hogwild.LocalSteps(model, optimizer, every=4, overlap=overlap, **via) as local:
            for step in local.share(range(90)):
                time.sleep(0.001)
                optimizer.zero_grad()
                (-model.w[step]).backward()
                optimizer.step()
                seen.append(step)
            return seen, model.w.detach().clone()

    (seen, weights), (other_seen, other_weights) = together(script, [Flat(90), Flat(90)])
    assert sorted(seen + other_seen) in (list(range(90)), [*range(90), 89])  # the second, if one came too late
    assert torch.equal(weights, other_weights) and weights.min() > 0 and weights.max() <= 1


@pytest.mark.every_transport
def test_a_batch_costs_no_request_of_its_own(via, clerks, monkeypatch):
    ((clerk,), sent, call) = clerks(1, via), [], Connection.call

    def noted(self, message, *rest):
        sent.append(message)
        return call(self, message, *rest)

    monkeypatch.setattr(Connection, "call", noted)
    for step in clerk.optimizer.share(range(200)):
        clerk.enter(step)
    assert sum(type(each).__name__ != "Push" for each in sent) < 20 and clerk.ledger(200) == [1] * 200


@pytest.mark.parametrize("has_gradient", [False, True])
def test_break_gives_back_the_batch_in_hand(via, clerks, has_gradient):
    first, second = clerks(2, via)
    for step in first.optimizer.share(range(9)):
        if has_gradient or step < 4:
            first.backward(step)
        if step == 4:
            break
        first.step()
    for step in second.optimizer.share(range(9)):
        second.enter(step)
    first.step()
    assert first.ledger(10) == [1] * 9 + [0]


@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_step_below_a_broken_loop_commits_only_the_batches_that_it_has(via, clerks, has_gradient):
    first, second = clerks(2, via)
    for step in first.optimizer.share(range(9)):
        if has_gradient or step < 2:
            first.backward(step)
        if step == 2:
            break
    first.step()
    for step in second.optimizer.share(range(9)):
        second.enter(step)
    assert first.ledger(10) == [1] * 9 + [0]


def test_an_epoch_that_every_worker_has_broken_out_of_is_over(at, clerks):
    def script(clerk):
        for epoch in range(2):
            for number, step in enumerate(clerk.optimizer.share(range(9))):
                clerk.enter(10 * epoch + step)
                if number == 2 and not epoch:
                    break

    script(first := clerks(1, at)[0])
    script(clerks(1, at)[0])
    assert first.ledger(20) == [1] * 3 + [0] * 7 + [1] * 9 + [0]


@pytest.mark.parametrize("steps_in_the_loop", [True, False])
def test_a_worker_that_comes_too_late_has_one_batch_that_changes_nothing(kind, at, steps_in_the_loop):
    def script(worker):
        for _ in range(2):
            for x in (loader := worker.session.share(torch.arange(24.0).view(4, 3, 2))):
                (loss := worker.model(x).square().mean()).backward()
                if steps_in_the_loop:
                    worker.optimizer.step()
                    worker.optimizer.zero_grad()
            assert loader.was_done == (worker is late)
            if not steps_in_the_loop:
                worker.optimizer.step()
                worker.optimizer.zero_grad()
        return loss.item(), values(worker.model), worker.session.version

    first, late = (
        Worker(kind, nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), at, lr=0.1, momentum=0.5) for _ in range(2)
    )
    with first.session, late.session:
        _, weights, version = script(first)
        loss, late_weights, late_version = script(late)
    assert loss > 0 and late_version == version and (kind == "optimizer" or not late.optimizer.state)
    assert_identical(late_weights, weights)
    assert_identical(values(first.shared()), weights)


def test_a_late_workers_other_optimizer_changes_nothing_either(at):
    def script():
        model = mlp()
        with (
            hogwild.SGD(model[0], lr=0.1, **at) as first,
            hogwild.SGD(model[2], lr=0.1, **at | {"name": f"{at['name']}-2"}) as second,
        ):
            for x in first.share(torch.ones(3, 5)):
                model.zero_grad()
                model(x).sum().backward()
                first.step()
                second.step()
            return values(model), second.version

    weights, version = script()
    with pytest.warns(hogwild.HogwildWarning, match="go on from"):
        assert_identical(script(), (weights, version))


def test_a_look_at_a_batch_in_one_worker_is_no_epoch(at, clerks):
    first, second = clerks(2, at)
    next(iter(first.optimizer.share(DataLoader(range(7)))))
    assert together(three_epochs, [first, second])[0] == [1] * 180 + [0] * 20


@pytest.mark.filterwarnings("ignore:.*go on from")
def test_a_resumed_script_that_breaks_at_a_shared_step_reaches_the_runs_epoch(at):
    for epochs in (2, 4):
        with (clerk := Clerk(at)).optimizer:
            for epoch in range(epochs):
                for step in clerk.optimizer.share(range(20)):
                    if step >= 5:
                        break
                    clerk.enter(5 * epoch + step)
    assert clerk.ledger(21) == [1] * 20 + [0]


@pytest.mark.parametrize("has_pushed", [False, True])
def test_an_interrupted_step_counts_its_batch_once(via, clerks, monkeypatch, has_pushed):
    (first, second), transfer = clerks(2, via), ModelClient.transfer

    def interrupted(*arguments):
        monkeypatch.undo()
        if has_pushed:
            transfer(*arguments)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        for step in first.optimizer.share(range(8)):
            if step == 3:
                monkeypatch.setattr(ModelClient, "transfer", interrupted)
            first.enter(step)
    first.optimizer.close()
    for step in second.optimizer.share(range(8)):
        second.enter(step)
    assert second.ledger(8) == [1] * 8


def test_workers_that_all_need_the_last_batches_for_their_first_steps_end(at, clerks):
    def script(clerk, rank):
        for number, step in enumerate(clerk.optimizer.share(range(8))):
            if not number:
                begun.wait(60)
            if rank:
                wait_until(lambda: model_status(at)["version"])
            clerk.backward(step)
            if number % 4 == 3:
                clerk.step()
        clerk.step()

    begun = threading.Barrier(3)
    together(script, workers := clerks(3, at))
    assert workers[0].ledger(8) == [1] * 8


def test_a_loop_under_no_grad_has_every_batch_and_is_no_epoch(at, clerks):
    first, second = clerks(2, at)
    with torch.no_grad():
        assert torch.cat(list(first.optimizer.share(DataLoader(range(7), 2)))).tolist() == list(range(7))
        assert [loader.position for loader in [first.optimizer.share("abc")] for _ in loader] == [0, 1, 2]
        with pytest.raises(hogwild.HogwildError, match="must not step"):
            for _ in first.optimizer.share(range(2)):
                first.step()
    assert together(three_epochs, [first, second])[0] == [1] * 180 + [0] * 20


def test_a_loop_that_only_reads_and_has_missed_batches_is_an_error(at, clerks):
    first, second = (each.optimizer.share(DataLoader(range(7))) for each in clerks(2, at))
    next(begun := iter(first))
    theirs = iter(second)
    next(theirs)
    assert together(lambda batches, _: len(list(batches)), [begun, theirs]) in ([n, 5 - n] for n in range(6))
    with pytest.raises(hogwild.HogwildError, match="only its own part"):
        next(iter(second))
    assert len(list(clerks(1, at)[0].optimizer.share(DataLoader(range(7))))) == 7


@pytest.mark.filterwarnings("ignore:.*go on from")
def test_a_second_phase_under_the_same_name_has_epochs_of_its_own(kind, at):
    model = Flat(1)
    for _ in range(2):
        with (worker := Worker(kind, model, at)).session:
            for _ in worker.session.share(range(3)):
                worker.step(1.0)
    assert worker.shared().w.item() == -6


def test_a_loader_that_an_earlier_optimizer_shares_is_refused(at, clerks):
    (clerk,) = clerks(1, at)
    for step in (loader := clerk.optimizer.share(range(3))):
        clerk.enter(step)
    with (
        hogwild.SGD(clerk.model, **at | {"name": f"{at['name']}-2"}),
        pytest.raises(hogwild.HogwildError, match="again"),
    ):
        next(iter(loader))


def test_a_look_at_a_batch_for_each_step_draws_new_ones(at, clerks, monkeypatch):
    monkeypatch.setenv("HOGWILD_WORKERS", "2")
    (clerk,), seen = clerks(1, at), set()
    loader = clerk.optimizer.share(DataLoader(range(200), shuffle=True))
    for _ in range(20):
        clerk.enter(batch := next(iter(loader)))
        seen.add(batch.item())
    assert len(seen) > 15


@pytest.mark.parametrize("asks", [False, True])
def test_a_rate_from_the_scripts_own_count_is_an_error_beside_other_workers(at, clerks, asks):
    loaders = {clerk: clerk.optimizer.share(DataLoader(range(20))) for clerk in clerks(2, at)}
    loops = {clerk: enumerate(loader) for clerk, loader in loaders.items()}
    with contextlib.nullcontext() if asks else pytest.raises(hogwild.HogwildError, match=r"loader\.position"):
        for clerk in [*loops] * 10:
            count, batch = next(loops[clerk])
            clerk.optimizer.param_groups[0]["lr"] = 1 + (loaders[clerk].position if asks else count)
            clerk.enter(batch)
        assert clerk.ledger(20) == list(range(1, 21))


def test_a_script_that_resumes_with_the_rest_of_a_range_goes_on_with_the_whole(at, clerks):
    first, second = clerks(2, at)
    for step in first.optimizer.share(range(9)):
        if step == 5:
            break
        first.enter(step)
    for step in second.optimizer.share(range(3, 9)):
        second.enter(step)
    assert first.ledger(10) == [1] * 9 + [0]


def test_stop_ends_every_loop(at, clerks):
    def script(clerk, _):
        for step in clerk.optimizer.share(range(10**12)):
            clerk.enter(step % 200)
            if step == 20:
                clerk.optimizer.stop()

    together(script, workers := clerks(2, at))
    assert set(workers[0].ledger(21)) != {0}


def test_a_batch_whose_gradient_is_refused_is_passed_over(via, clerks):
    (clerk,) = clerks(1, via)
    for step in clerk.optimizer.share(range(6)):
        clerk.backward(step)
        if step in (2, 5):
            clerk.model.w.grad[0] = torch.nan
            with pytest.raises(hogwild.RejectedError):
                clerk.step()
            clerk.optimizer.zero_grad()
        else:
            clerk.step()
    assert clerk.ledger(6) == [1, 1, 0, 1, 1, 0]


def test_a_batch_whose_push_is_too_stale_is_handed_out_again(via):
    first, second = (Flat(9), Flat(9))
    with (
        hogwild.SGD(first, lr=1, staleness="drop:0", **via) as ours,
        hogwild.SGD(second, lr=1, **via) as theirs,
        pytest.warns(hogwild.HogwildWarning, match="too stale"),
    ):
        for number, step in enumerate(ours.share(range(9))):
            if number == 3:
                theirs.step()
            ours.zero_grad()
            (-first.w[step]).backward()
            ours.step()
    assert first.w.tolist() == [1] * 9


def test_status_has_the_progress(at, clerks):
    (clerk,) = clerks(1, at)
    assert model_status(at)["progress"] is None
    for epoch in range(2):
        for step in clerk.optimizer.share(range(5)):
            progress = model_status(at)["progress"]
            assert (progress["epoch"], progress["done"], progress["batches"]) == (epoch, step, 5)
            clerk.enter(step)


def test_a_script_that_resumes_from_its_own_file_goes_on_at_that_epoch(kind, at):
    def script(saved, epochs):
        worker = Worker(kind, Flat(1), at)
        with worker.session:
            if saved:
                worker.optimizer.load_state_dict(saved)
            for _ in epochs:
                for _ in worker.session.share(range(3)):
                    worker.step(1.0)
            return copy.deepcopy(worker.optimizer.state_dict())

    saved = script(None, range(2))
    with pytest.warns(hogwild.HogwildWarning, match="go on from"):
        script(saved, range(2, 5))
    assert shared_copy(Flat(1), at).w.item() == -15


def test_a_script_that_ends_before_it_has_reached_the_runs_epoch_is_told(at):
    with (clerk := Clerk(at)).optimizer:
        for epoch in range(3):
            for step in clerk.optimizer.share(range(3)):
                clerk.enter(step)
                if epoch == 2:
                    break
    with pytest.warns(hogwild.HogwildWarning, match="go on from"):
        clerk = Clerk(at)
    for step in clerk.optimizer.share(range(3)):
        clerk.enter(step)
    with pytest.raises(hogwild.HogwildError, match="reached epoch 2"):
        clerk.optimizer.close()


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda rank: range(9 + rank), "has 10 batches, but the job's epoch 0 has 9"),
        (lambda rank: range(rank, 18, 2), r"shares range\(1, 18, 2\), but"),
        (lambda rank: DataLoader(Subset(range(18), range(rank, 18, 2))), "do not divide the data by rank"),
        (lambda rank: DataLoader(range(19 + rank), 4, drop_last=False), "samples, or their order, differ"),
        (lambda rank: random.Random(rank).sample(range(99), 9), "leave shuffling to the DataLoader"),
        (lambda rank: torch.rand(40, 2, generator=torch.manual_seed(rank)).split(8), "or their order, differ"),
    ],
)
def test_workers_whose_data_differ_get_an_error(at, clerks, make, problem):
    first, second = clerks(2, at)
    next(batches := iter(first.optimizer.share(make(0))))
    with pytest.raises(hogwild.MismatchError, match=problem):
        next(iter(second.optimizer.share(make(1))))
    batches.close()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))


@pytest.mark.parametrize(
    ("data", "remedy"),
    [
        (Stream(), r"IterableDataset.*hogwild.rank\(\)"),
        (DataLoader(Stream()), r"IterableDataset.*hogwild.rank\(\)"),
        (enumerate(range(3)), "around share"),
        (5, r"such as range\(5000\)"),
        (DataLoader(range(4), sampler=DistributedSampler(range(4), 2, 0)), "Remove the DistributedSampler"),
    ],
)
def test_what_cannot_be_shared_is_refused_with_the_remedy(at, clerks, data, remedy):
    with pytest.raises(ValueError, match=remedy):
        clerks(1, at)[0].optimizer.share(data)


def test_one_loop_inside_another_is_refused(at, clerks):
    optimizer = clerks(1, at)[0].optimizer
    with pytest.raises(hogwild.HogwildError, match="only one epoch at a time"):
        list(zip(optimizer.share(range(3)), optimizer.share(range(3)), strict=False))


def test_it_has_the_loaders_attributes_and_may_be_empty(at):
    with hogwild.SGD(model := mlp(), **at) as optimizer:
        loader = optimizer.share(DataLoader(range(7), 2))
        assert (len(loader), len(loader.dataset), loader.batch_size) == (4, 7, 2)
        assert list(optimizer.share([])) == []
        assert [len(each) for each in loader] == [2, 2, 2, 1]
    assert_same(shared_copy(model, at), model)
