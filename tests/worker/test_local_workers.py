"""`LocalSteps` beside other workers and faults. With SGD at a rate of 1, each step moves a weight by exactly 1."""

import contextlib
import copy
import gc
import os
import re
import signal
import threading
import time

import commands
import pytest
import torch
from faults import kills, step_through
from support import (
    Flat,
    assert_identical,
    batch,
    cli,
    mlp,
    model_status,
    push,
    shared_copy,
    train,
    wait_until,
)
from torch import nn
from variants import long

import hogwild
from hogwild.protocol.messages import Tally
from hogwild.worker.local.exchanges import Exchanges
from hogwild.worker.local.peers import Peers
from hogwild.worker.local.rounds import Rounds

pytestmark = pytest.mark.filterwarnings("ignore:.*go on from the shared weights")  # its workers share a process


class Worker:
    def __init__(self, at, size=1, **options):
        self.model = Flat(size)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1)
        self.local = hogwild.LocalSteps(self.model, self.optimizer, **{"every": 2} | options | at)

    def step(self, count=2, gradient=-1.0):
        for _ in range(count):
            push(self.optimizer, gradient)

    @property
    def w(self):
        return self.model.w[0].item()


@pytest.fixture
def worker():
    with contextlib.ExitStack() as stack:

        def make(at, **options):
            stack.enter_context((made := Worker(at, **options)).local)
            return made

        yield make


def shared(at, size=1):
    return shared_copy(Flat(size), at).w[0].item()


@pytest.mark.parametrize("count", [2, 4])
def test_equal_workers_are_averaged(count, via, worker):
    workers = [worker(via) for _ in range(count)]
    for turn in range(1, 5):
        for rank, each in enumerate(workers):
            each.step(gradient=-rank)
        assert shared(via) == pytest.approx(turn * (count - 1))
    for each in workers:
        each.local.pull()
        assert each.w == shared(via)
    assert workers[0].local.version == 4 * count


def test_a_slow_workers_steps_count_as_much_as_a_fast_ones(at, worker):
    *fast, slow = (worker(at) for _ in range(4))
    gains = {each: [] for each in (*fast, slow)}
    for turn in range(40):
        for each in (*fast, slow) if turn % 4 == 3 else fast:
            before = shared(at)
            each.step()
            gains[each].append(shared(at) - before)
    for each in gains.values():
        assert sum(each[-4:]) / 4 == pytest.approx(2 / 3.25, rel=0.02)


def test_a_worker_that_exchanges_more_often_is_not_taken_for_a_faster_one(at, worker):
    workers = [worker(at, size=4, every=every) for every in (20, 20, 2, 5)]
    for step in range(1, 61):
        for rank, each in enumerate(workers):
            each.model.w.grad = -torch.eye(4)[rank]
            each.optimizer.step()
        if not step % 3:
            workers[0].local.pull()
    assert shared_copy(Flat(4), at).w.tolist() == pytest.approx([15] * 4, rel=0.1)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("steps", [3, 13])
def test_the_last_rounds_are_averaged_though_workers_leave_one_by_one(steps, overlap, at, worker):
    workers = [worker(at, every=5, overlap=overlap) for _ in range(4)]
    for _ in range(steps):
        for each in workers:
            each.step(1)
            exchanges = each.local._exchanges  # its thread must not fall behind, or the worker would seem slow
            wait_until(lambda: exchanges.has_reply or not exchanges.is_under_way)  # noqa: B023 (it is called at once)
    for each in workers:
        each.local.close()
    assert shared(at) == pytest.approx(steps, rel=0.1 if overlap else 0.05)


def test_clipping_after_the_last_round_is_averaged_too(at, worker):
    workers = [worker(at) for _ in range(4)]
    for _ in range(120):
        for each in workers:
            each.step(1)
            each.model.w.data.clamp_(max=1)
    for each in workers:
        each.local.close()
    assert shared(at) == pytest.approx(1, abs=0.1)


def test_workers_come_go_idle_and_return(at, worker):
    def gain(each):
        before = shared(at)
        each.step()
        return shared(at) - before

    first = worker(at)
    assert gain(first) == 2
    second = worker(at)
    assert second.w == 2
    gains = [gain(first) for _ in range(60)]  # the second does nothing, and fades
    assert (gains[0], gains[-1]) == (1, pytest.approx(2))
    assert gains == pytest.approx(sorted(gains), abs=1e-4)
    assert gain(second) == pytest.approx(2 * 4 / 61, rel=1e-3)
    second.local.close()
    gain(first)
    assert gain(first) == pytest.approx(2)
    assert first.w == shared(at)


def test_workers_that_return_under_new_ids_are_not_taken_for_fast_ones():
    peers = Peers(5, [])
    for turn in range(1, 9):
        peers.note([Tally(worker + 10 * (turn > 3), 1000 + 5 * turn, 5, True) for worker in (1, 2)], 5 * turn)
        assert peers.workers == pytest.approx(5 if turn == 4 else 3, rel=0.2)
        peers.note_fresh_weights()


@pytest.mark.long
@pytest.mark.parametrize("end", ["stop", "kill"])
@pytest.mark.parametrize("rounds", [0, 2])
def test_workers_are_averaged_across_a_restart_of_the_server(rounds, end, serve, worker):
    server = serve()
    workers = [worker(at := {"address": server.address, "name": "default"}, every=4) for _ in range(6)]
    for turn in range(2 * rounds + 1):
        for each in workers:
            each.step(3 if turn == 2 * rounds else 4)
        if turn == max(rounds - 1, 0):
            getattr(server, end)()
            server.start()
    for each in workers:
        each.local.close()
    assert shared(at) == pytest.approx(8 * rounds + 3, rel=0.15)


@pytest.mark.parametrize("kept", [False, True])
def test_the_one_from_a_cells_last_run_is_no_worker(kept, at):
    last = None
    gc.disable()
    try:
        for _ in range(3):
            last = last if kept else None
            last = Worker(at, every=5)
            last.step(13)
    finally:
        gc.enable()
    last.local.close()
    assert shared(at) == (36 if kept else 39)  # one that outlasts the next one's joining shares its last round with it


@pytest.mark.parametrize("moment", ["pre", "post"])
def test_a_close_in_the_middle_of_a_step_comes_after_it(moment, at, worker):
    ours = worker(at, every=9)
    ours.step(2)
    register = getattr(ours.optimizer, f"register_step_{moment}_hook")
    register(lambda *_: ours.local.close())  # as a signal handler may
    register(lambda *_: None)
    ours.step(1)
    assert (ours.w, shared(at), model_status(at)["workers"]) == (3, 3, [])


@pytest.mark.parametrize(
    ("order", "every", "ends"),
    [("abababab", 2, [3, 7]), ("aabaabaab", 2, [2, 5, 8]), ("aaaaaaa", 2, [2, 4, 6]), ("abbbbbb", 1, [1, 3, 4, 5, 6])],
)
def test_a_round_ends_when_every_optimizer_has_made_its_step(order, every, ends):
    rounds, found = Rounds(every, 2), []
    for position, name in enumerate(order):
        if rounds.note("ab".index(name)):
            found.append(position)
            rounds.start_next()
    assert found == ends


def test_delayed_nesterov_adds_its_momentum_once_a_round(via, worker):
    workers = [worker(via, outer_lr=0.5, outer_momentum=0.75) for _ in range(3)]
    oracle = torch.optim.SGD((expected := Flat(1)).parameters(), lr=0.5, momentum=0.75, nesterov=True)
    for turn in range(5):
        before = shared(via)
        for rank, each in enumerate(workers):
            each.step(gradient=float(turn - rank))
            if not rank:
                assert shared(via) - before == pytest.approx(-0.5 * 2 * turn / 3, abs=1e-5)
        push(oracle, 2.0 * (turn - 1))
        assert shared(via) == pytest.approx(expected.w.item(), abs=1e-4)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_gan_whose_graph_outlives_a_step(overlap, at):
    def make():
        model = nn.ModuleDict({"maker": mlp(), "judge": nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))})
        optimizers = [torch.optim.Adam(model[part].parameters()) for part in ("judge", "maker")]
        return model, optimizers, hogwild.LocalSteps(model, optimizers, every=2, overlap=overlap, **at)

    workers = [make(), make()]
    for step in range(25):
        for model, (judges, makes), _ in workers:
            fake = model.maker(batch(step))
            for _ in range(3):
                judges.zero_grad()
                model.judge(fake.detach()).mean().backward()
                judges.step()
            makes.zero_grad()
            (-model.judge(fake)).mean().backward()
            makes.step()
    for *_, local in workers:
        local.close()
    assert model_status(at)["version"] >= 50
    assert_identical(model.state_dict(), shared_copy(model, at).state_dict())


def test_buffers_and_frozen_tensors_go_to_the_others(at):
    first = nn.Sequential(nn.BatchNorm1d(5), mlp())
    first[0].requires_grad_(False)
    second = copy.deepcopy(first).eval()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (first, second)]
    with hogwild.LocalSteps(first, optimizers[0], 3, **at), hogwild.LocalSteps(second, optimizers[1], 3, **at):
        train(second, optimizers[1], steps=[0])
        train(first, optimizers[0], steps=[0])
        first[0].bias.data.fill_(7)
        train(first, optimizers[0], steps=[1, 2])
        train(second, optimizers[1], steps=[1, 2])
        assert (second[0].bias[0], second[0].num_batches_tracked) == (7, 3)
        assert_identical(first[0].state_dict(), second[0].state_dict())


def test_loads_before_in_the_middle_of_and_after_a_round(at, worker):
    first, second = worker(at), worker(at)
    first.model.load_state_dict({"w": torch.tensor([10.0])})  # before any step, so it is the initial state
    second.step()
    assert shared(at) == 11
    late = worker(at)
    late.model.load_state_dict({"w": torch.zeros(1)})
    with pytest.warns(hogwild.HogwildWarning, match="'w' gave way.*publish"):
        late.step(1, gradient=0.0)
    late.local.close()
    assert late.w == shared(at) == 11
    second.step(1)
    second.model.load_state_dict({"w": torch.zeros(1)})
    second.step(1)
    assert 0 < shared(at) <= 1  # the step before the load is gone, and the one after it has its share
    second.model.load_state_dict({"w": torch.tensor([-5.0])})
    second.local.publish()
    first.local.pull()
    assert first.w == second.w == shared(at) == -5


def test_beside_others_the_last_steps_are_averaged_in_and_an_edit_after_them_is_not(at, worker):
    first, _ = worker(at), worker(at)
    first.step(3)
    first.model.w.data.fill_(1000)
    first.local.close()
    assert (first.w, shared(at)) == (pytest.approx(1000, abs=1), pytest.approx(1.5, abs=0.2))


def test_one_workers_nan_reaches_nobody(at, worker):
    sound, spoilt = worker(at), worker(at)
    sound.step()
    with pytest.warns(hogwild.HogwildWarning, match="refused: tensor 'w'"):
        spoilt.step(gradient=torch.inf)
    assert spoilt.w == shared(at) == 1
    spoilt.step()
    assert 2 <= shared(at) < 3


@pytest.mark.parametrize("compress", [None, "int8"])
def test_with_overlap_a_paused_server_holds_up_nothing_for_a_round(compress, serve, worker, any_socket):
    server = serve()
    ours = worker(at := {"address": server.address, "name": "default"}, every=5, overlap=True, compress=compress)
    ours.step(4)
    server.process.send_signal(signal.SIGSTOP)
    try:
        for step in range(5):
            ours.step(1)
            ours.local.report(loss=step)
            assert not ours.local.stopped
        assert ours.w == 9
    finally:
        server.process.send_signal(signal.SIGCONT)
    ours.local.sync()
    assert (shared(at), ours.local.version) == (pytest.approx(9), 2)
    assert server.model()["metrics"]["loss"] == {"last": 4, "mean": 2, "count": 5}
    worker(at).local.stop()
    wait_until(lambda: ours.local.stopped)


@pytest.mark.parametrize("options", [{"transport": "auto"}, {"transport": "wire"}, {"compress": "int8"}], ids=str)
@pytest.mark.parametrize("overlap", [False, True])
def test_every_step_counts_once_through_kills_of_the_server(overlap, options, serve, worker):
    server = serve()
    at = {"address": server.address, "name": "default"}
    ours = worker(at, size=400_000, overlap=overlap, **options)
    steps = step_through(kills(server, at_random=3, blocks=0), lambda _: ours.step(1))
    ours.local.close()
    torch.testing.assert_close(shared_copy(ours.model, at).w.data, torch.full((400_000,), float(steps)))
    assert server.model()["version"] == (steps + 1) // 2


@pytest.mark.long
def test_a_wiped_server_is_moved_forward_and_a_rollback_is_followed(serve, worker):
    server = serve()
    ours = worker(at := {"address": server.address, "name": "default"})
    ours.step()
    ours.local.checkpoint("early")
    ours.step(5)
    server.lose_memory()
    server.start()
    with pytest.warns(hogwild.HogwildWarning, match="restored"):
        ours.step(1)
    assert ours.w == shared(at) == 8
    ours.step(1)
    server.stop()
    assert commands.cli("rollback", server.directory, "early").returncode == 0
    server.start()
    with pytest.warns(hogwild.HogwildWarning, match="rolled back"):
        ours.step(1)
    assert ours.w == shared(at) == 2


@pytest.mark.parametrize("moment", ["after the census", *long("before a checkpoint")])
def test_training_goes_on_after_a_rollback_whenever_that_is_noticed(serve, worker, monkeypatch, moment):
    def roll_back():
        server.stop()
        assert commands.cli("rollback", server.directory, "early").returncode == 0
        server.start()

    def push_after_a_rollback(*arguments):
        monkeypatch.undo()
        roll_back()
        Exchanges._push(*arguments)

    server = serve()
    ours = worker(at := {"address": server.address, "name": "default"})
    ours.step()
    ours.local.checkpoint("early")
    ours.step(4)
    with pytest.warns(hogwild.HogwildWarning, match="rolled back"):
        if moment == "after the census":
            monkeypatch.setattr(Exchanges, "_push", push_after_a_rollback)
            ours.step()
        else:
            roll_back()
            ours.local.checkpoint()
    assert ours.w == shared(at) == 2
    ours.step(4)
    assert ours.w == shared(at) == 6


@pytest.mark.timeout(60, method="thread")
@pytest.mark.parametrize("call", ["report", "stop"])
def test_a_signal_handler_may_close_during_any_request(serve, worker, call):
    def handler(*_):
        server.process.send_signal(signal.SIGCONT)
        ours.local.close()

    server = serve()
    ours = worker(at := {"address": server.address, "name": "default"})
    ours.step(3)
    before = signal.signal(signal.SIGALRM, handler)
    try:
        server.process.send_signal(signal.SIGSTOP)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        getattr(ours.local, call)()
    finally:
        signal.signal(signal.SIGALRM, before)
    assert (shared(at), server.model()["workers"]) == (3, [])


def test_a_tensor_may_be_frozen_in_mid_round_beside_others(at, worker):
    workers = [worker(at), worker(at)]
    for each in workers:
        each.step(1)
        each.model.requires_grad_(False).zero_grad()
    for each in workers * 3:
        each.optimizer.step()
    assert shared(at) == 1


def test_a_reader_of_the_model_itself_loses_no_unsent_step(at, worker):
    ours = worker(at)
    ours.step(3)
    hogwild.pull(ours.model, **at)
    assert ours.w == shared(at) == 3
    ours.step(2)
    assert ours.w == shared(at) == 5


def test_steps_that_could_not_be_sent_are_sent_later(serve, worker):
    server = serve()
    ours = worker(at := {"address": server.address, "name": "default"}, timeout=0.5)
    ours.step(3)
    server.kill()
    with pytest.raises(hogwild.UnreachableError):
        ours.step(1)
    server.start()
    ours.local.close()
    assert ours.w == shared(at) == 4


def test_an_exchange_under_way_when_the_model_is_collected_is_applied_once(serve):
    server = serve()
    ours = Worker(at := {"address": server.address, "name": "default"}, overlap=True)
    ours.step(1)
    server.process.send_signal(signal.SIGSTOP)
    (waking := threading.Timer(0.3, server.process.send_signal, [signal.SIGCONT])).start()
    ours.step(2)
    del ours
    wait_until(lambda: (gc.collect(), server.model()["workers"])[1] == [])
    waking.join(30)
    assert (shared(at), server.model()["version"]) == (3, 2)
    Worker(at).local.close()  # which removes the global hook that the collector could not


def test_with_overlap_an_absence_that_is_over_raises_nothing(serve, worker):
    server = serve()
    ours = worker(at := {"address": server.address, "name": "default"}, timeout=0.3, overlap=True)
    ours.step(1)
    server.kill()
    ours.step(1)
    wait_until(lambda: ours.local._exchanges.has_reply)
    server.start()
    ours.step(1)
    ours.local.close()
    assert ours.w == shared(at) == 3


@pytest.mark.long
def test_a_round_may_outlast_the_lease(serve, worker):
    server = serve("--lease", 3)
    ours = worker({"address": server.address}, every=1000)
    for _ in range(45):
        ours.step(1)
        time.sleep(0.1)
    assert "lost contact" not in server.log
    assert len(server.model()["workers"]) == 1


@pytest.mark.parametrize("overlap", [False, True])
def test_a_signal_handler_may_save_at_any_moment(overlap, serve, worker):
    ours = worker(at := {"address": serve().address, "name": "default"}, overlap=overlap)
    saves, steps, ready = [], 0, threading.Semaphore(0)

    def handler(*_):
        saves.append(ours.local.checkpoint())
        ready.release()

    def signal_often():
        for _ in range(15):
            time.sleep(0.011)
            os.kill(os.getpid(), signal.SIGUSR1)
            assert ready.acquire(timeout=60)

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        (thread := threading.Thread(target=signal_often)).start()
        while thread.is_alive():
            ours.step(1)
            steps += 1
    finally:
        thread.join(90)
        signal.signal(signal.SIGUSR1, before)
    ours.local.close()
    assert (ours.w, shared(at), len(saves)) == (steps, steps, 15)


@pytest.mark.parametrize("overlap", [False, True])
def test_ctrl_c_at_any_moment_neither_loses_nor_repeats_a_step(overlap, at, worker):
    ours, stepped = worker(at, overlap=overlap), []
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for number in range(150):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.001 + number % 37 * 0.0001)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    ours.step(1)
                time.sleep(0.001)
            stepped.append(ours.w)
    finally:
        signal.signal(signal.SIGALRM, before)
        torch.set_grad_enabled(True)  # torch's own step leaves it off, if it is interrupted as it ends
    ours.local.close()
    assert stepped == sorted(stepped)
    assert shared(at) == ours.w == stepped[-1] > 20


@pytest.mark.long
def test_a_job_with_a_killed_worker_learns_and_nobody_closes(script):
    path = script(
        """
        import os, torch, hogwild
        torch.manual_seed(hogwild.rank())
        model = torch.nn.Linear(8, 1, bias=False)
        optimizer = torch.optim.NAdam(model.parameters(), lr=0.05)
        hogwild.LocalSteps(model, optimizer, every=10, overlap=True, compress="int8")
        for step in range(805):
            if step == 55 and hogwild.rank() and os.environ["HOGWILD_RESTARTS"] == "0":
                os.kill(os.getpid(), 9)
            optimizer.zero_grad()
            x = torch.randn(32, 8)
            (model(x)[:, 0] - x @ torch.arange(8.0)).square().mean().backward()
            optimizer.step()
        """
    )
    result = cli("run", "-n", 2, "--dir", "run", path)
    assert result.returncode == 0, result.stderr
    torch.testing.assert_close(commands.exported("run")["weight"][0], torch.arange(8.0), rtol=0, atol=0.3)
    printed = commands.cli("export", "run", "model.pt").stdout
    assert re.search(r"version 16[67]\b", printed)  # a push was under way at the kill


class Lookahead(torch.optim.SGD):
    """Keeps its own copy of the weights, and rebuilds them from that in every step."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state.setdefault("squares", torch.zeros_like(parameter)).addcmul_(parameter.grad, parameter.grad)
            parameter.copy_(state.setdefault("slow", parameter.clone()).sub_(parameter.grad))


@pytest.mark.parametrize("overlap", [False, True])
def test_an_optimizers_own_copy_of_the_weights_takes_in_the_others_progress(overlap, at, worker):
    (model := Flat(1)).w.data.fill_(100)
    with hogwild.LocalSteps(model, optimizer := Lookahead(model.parameters()), 2, overlap, **at) as local:
        other = worker(at)
        for _ in range(10):
            other.step()
            push(optimizer, 0.125), push(optimizer, -0.125)
        local.sync()
        push(optimizer, 0.0)
        assert model.w.item() == pytest.approx(shared(at)) and shared(at) > 108
        assert optimizer.state[model.w]["squares"].item() == 20 * 0.125**2


def test_with_overlap_a_clip_that_a_reply_already_holds_is_not_added_to_it(at, worker):
    ours, theirs = worker(at, every=4, overlap=True), worker(at, every=4)
    ours.step(1, 0.0)
    theirs.model.w.data.fill_(8)
    theirs.local.publish()
    ours.local.pull()
    theirs.step(1, 0.0)
    theirs.model.w.data.clamp_(max=2)
    theirs.step(3, 0.0)
    assert (ours.w, shared(at)) == (8, 2)
    with ours.local._session.client.lock:  # so that the reply comes after the clip
        ours.step(4, 0.0)
        ours.model.w.data.clamp_(max=2)
        ours.step(1, 0.0)
    ours.step(3, 0.0)
    ours.local.sync()
    assert ours.w == shared(at) == 2


def test_running_statistics_are_averaged(at):
    def worker():
        model = nn.Sequential(nn.BatchNorm1d(1, momentum=1), nn.Linear(1, 1))
        return model, (optimizer := torch.optim.SGD(model.parameters())), hogwild.LocalSteps(model, optimizer, 2, **at)

    workers = worker(), worker()
    with workers[0][2], workers[1][2]:
        for _ in range(40):
            for (model, optimizer, _), mean, spread in zip(workers, (-3, 3), (0.01, 10), strict=True):
                model(torch.tensor([[mean - spread], [mean + spread]]).float()).sum().backward()
                optimizer.step()
    shared = shared_copy(model, at)[0]
    assert shared.running_mean.abs() < 1.1 and 60 < shared.running_var < 140
