"""A server that has lost its memory. With SGD at a rate of 1, a weight counts its pushes."""

import concurrent.futures
import shutil
import threading
import time
import warnings

import pytest
import support
import torch
from commands import cli, exported, refusal_to_serve
from support import Flat, free_port, push, shared_copy, wait_until
from torch import nn
from variants import long

import hogwild
from hogwild.worker.client.queries import status

pytestmark = pytest.mark.slow


def sgd(model, *servers, **options):
    address = ",".join(server.address for server in servers)
    return hogwild.SGD(model, lr=1, address=address, name="default", staleness="plain", **options)


def pushes(optimizer, count):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(count):
            push(optimizer, -1)
    return " ".join(str(each.message) for each in caught)


def counts(model, *servers):
    shared = shared_copy(model, {"address": ",".join(server.address for server in servers)})
    return [value for each in shared.state_dict().values() for value in each.unique().tolist()]


def crash(server):
    server.lose_memory()
    server.start()
    time.sleep(0.15)  # after which a worker knows that it has sent nothing to the dead one


@pytest.mark.long
@pytest.mark.parametrize("saved", [True, False])
@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.filterwarnings("ignore:model 'default' at")
def test_four_workers_lose_no_more_than_their_pushes_in_flight(serve, saved, shards):
    servers, done, finish = [serve() for _ in range(shards)], [0] * 4, threading.Event()
    models = [nn.Sequential(*(Flat(9000) for _ in range(4))) for _ in range(4)]
    transports = "wire", "shm", "journaled", "journaled"
    optimizers = [sgd(each, *servers, transport=via) for each, via in zip(models, transports, strict=True)]

    def work(rank):
        models[rank][rank].w.grad = torch.full((9000,), -1.0)
        with optimizers[rank]:
            while not finish.is_set():
                optimizers[rank].step()
                done[rank] += 1

    def wait_for_steps():
        before = torch.tensor(done)
        wait_until(lambda: (torch.tensor(done) - before).min() > 50 or any(worker.done() for worker in workers))

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        workers = [threads.submit(work, rank) for rank in range(4)]
        try:
            wait_for_steps()
            assert not saved or cli("checkpoint", "--address", ",".join(s.address for s in servers)).returncode == 0
            wait_for_steps()
            crash(servers[-1])
            wait_for_steps()
        finally:
            finish.set()
        assert [worker.result() for worker in workers] == [None] * 4
    shared = shared_copy(models[0], {"address": ",".join(server.address for server in servers)})
    for count, part in zip(done, shared, strict=True):
        assert count - 1 <= part.w.min() <= part.w.max() <= count


@pytest.mark.parametrize("transport", [*long("wire", "shm", "direct"), "journaled"])
def test_weights_buffers_and_the_version_move_forward_while_state_and_tables_go_back(serve, transport):
    server, model = serve(), nn.Sequential(Flat(3), hogwild.Embedding(1, 1, std=0.0))
    model.register_buffer("seen", torch.zeros(1))
    optimizer = hogwild.Adagrad(model, lr=1, address=server.address, transport=transport)

    def steps(count):
        for _ in range(count):
            model.zero_grad()
            (sum(part.w.sum() for part in model if isinstance(part, Flat)) + model[1](torch.tensor([0]))).backward()
            model.seen += 1
            optimizer.step()

    with optimizer:
        steps(1)
        optimizer.checkpoint()
        optimizer.add_param_group({"params": model.append(Flat(1))[2].parameters()})  # the checkpoint lacks this
        steps(5)
        held = model[0].w[0].item(), model[2].w.item()
        crash(server)
        with pytest.warns(UserWarning, match="weights are those of version 6"):
            optimizer.report(loss=1)
        shared = shared_copy(model, {"address": server.address})
        assert (shared[0].w[0].item(), shared[2].w.item(), shared.seen.item(), optimizer.version) == (*held, 6, 6)
        assert shared[1](torch.tensor([0])).item() == -1
        assert optimizer.state_dict()["state"][0]["sum"].tolist() == [1] * 3


@pytest.mark.parametrize(("missed", "since", "expected"), [(5, 99, 107), (99, 5, 107), (99, 70, 102), (70, 99, 102)])
def test_a_late_and_newer_copy_is_added_unless_both_have_come_far(serve, missed, since, expected):
    server = serve()
    with sgd(Flat(1), server) as early, sgd(Flat(1), server) as late:
        pushes(early, 1)
        early.checkpoint()
        pushes(early, 2)
        pushes(late, missed)
        crash(server)
        pushes(early, since)
        with pytest.warns(UserWarning, match="restored"):
            late.pull()
    assert counts(Flat(1), server) == [expected]


def test_a_second_crash_before_any_new_checkpoint_loses_nothing_either(serve):
    server = serve()
    with sgd(Flat(1), server) as optimizer:
        optimizer.checkpoint()
        for _ in range(2):
            pushes(optimizer, 3)
            crash(server)
        pushes(optimizer, 1)
    assert counts(Flat(1), server) == [7]


@pytest.mark.parametrize("crashes_later", [False, True])
def test_a_rollback_is_never_overridden(serve, crashes_later):
    server = serve()
    with sgd(Flat(1), server) as sleeper:
        pushes(sleeper, 2)
        sleeper.checkpoint("good")
        pushes(sleeper, 9)
        server.kill()
        assert cli("rollback", server.directory, "good").returncode == 0
        server.start()
        if crashes_later:
            assert cli("checkpoint", "--address", server.address).returncode == 0
            crash(server)
        assert "rolled back or started afresh, at version 2" in pushes(sleeper, 1)
    assert counts(Flat(1), server) == [2]


@pytest.mark.parametrize("same_folder", [True, False])
def test_a_newcomers_weights_give_way_to_a_survivors_only_in_the_same_run(serve, same_folder):
    server = serve()
    with sgd(Flat(1), server) as survivor:
        pushes(survivor, 9)
        server.lose_memory()
        if not same_folder:
            shutil.rmtree(server.directory)
        with sgd(Flat(1), server.start()) as newcomer:
            pushes(newcomer, 2)
            with pytest.warns(UserWarning, match="restored" if same_folder else "started afresh"):
                survivor.pull()
            time.sleep(0.15)
            pushes(newcomer, 2)
    assert counts(Flat(1), server) == [10 if same_folder else 4]


def test_the_base_copy_is_offered_and_not_weights_that_the_script_has_swapped_in(serve):
    server, model = serve(), Flat(1)
    with sgd(model, server) as optimizer:
        pushes(optimizer, 1)
        optimizer.checkpoint()
        pushes(optimizer, 3)
        model.load_state_dict({"w": torch.tensor([99.0])})
        crash(server)
        with pytest.warns(UserWarning, match="weights are those of version 4"):
            optimizer.report(loss=1)
        assert (counts(Flat(1), server), model.w.item()) == ([4], 99)


@pytest.mark.long
@pytest.mark.parametrize("ending", ["checkpoint", "close"])
@pytest.mark.parametrize("shards", [1, 2])
def test_a_worker_that_only_saves_or_leaves_moves_the_model_forward(serve, ending, shards):
    servers = [serve() for _ in range(shards)]
    with sgd(Flat(9000), *servers) as optimizer:
        pushes(optimizer, 9)
        crash(servers[-1])
        with pytest.warns(UserWarning, match="restored"):
            getattr(optimizer, ending)()
        assert ending == "checkpoint" or [server.stop() for server in servers] == [0] * shards
        assert exported(",".join(str(server.directory) for server in servers))["w"].eq(9).all()


@pytest.mark.parametrize("reports", [False, True])
def test_clipping_after_each_step_does_not_keep_a_copy_back(serve, reports):
    server, model = serve(), Flat(2)
    with sgd(model, server) as optimizer, warnings.catch_warnings(action="ignore"):
        for step in range(20):
            push(optimizer, -1)
            model.w.data[0].clamp_(max=0.5)
            if step == 15:
                crash(server)
            if reports:
                optimizer.report(loss=1)
    assert counts(Flat(2), server) == [0.5, 20]


@pytest.mark.long  # both workers must come back while the server waits for copies
def test_rows_that_max_norm_has_just_edited_do_not_keep_the_dense_weights_back(serve):
    server, done, finish = serve(), [0, 0], threading.Event()
    models = [nn.Sequential(Flat(1), Flat(1), nn.Embedding(50, 4, max_norm=0.5)) for _ in done]
    optimizers = [sgd(model, server, transport="wire") for model in models]

    def work(rank):
        with optimizers[rank] as optimizer:
            while not finish.is_set():
                optimizer.zero_grad()
                (models[rank][2](torch.arange(rank, 50, 2)).sum() - models[rank][rank].w.sum()).backward()
                optimizer.step()
                done[rank] += 1

    with warnings.catch_warnings(action="ignore"), concurrent.futures.ThreadPoolExecutor(2) as threads:
        workers = [threads.submit(work, rank) for rank in range(2)]
        try:
            wait_until(lambda: min(done) > 100)
            crash(server)
            least = max(done) + 20
            wait_until(lambda: min(done) > least)
        finally:
            finish.set()
        assert [worker.result() for worker in workers] == [None] * 2
    for count, kept in zip(done, counts(models[0], server), strict=False):
        assert count - 1 <= kept <= count


def test_pull_claims_no_newer_version_than_the_weights_that_it_loaded(serve):
    server, reader, finish = serve(), Flat(1), threading.Event()
    with sgd(Flat(1), server, transport="wire") as optimizer, concurrent.futures.ThreadPoolExecutor(1) as thread:
        writer = thread.submit(lambda: [push(optimizer, -1) for _ in iter(finish.is_set, True)])
        try:
            for _ in range(100):
                assert hogwild.pull(reader, server.address) <= reader.w.item()
        finally:
            finish.set()
        assert writer.result()


@pytest.mark.parametrize("when", ["before", "after"])
def test_what_is_published_before_or_after_a_crash_stays(serve, when):
    server, model = serve(), Flat(1)
    with sgd(model, server) as publisher, sgd(Flat(1), server) as other:
        pushes(publisher, 2)
        publisher.checkpoint()
        if when == "after":
            pushes(other, 5)
            crash(server)
            pushes(publisher, 1)
        model.load_state_dict({"w": torch.tensor([100.0])})
        publisher.publish()
        if when == "before":
            crash(server)
        for each in (publisher, other):
            pushes(each, 1)
    assert counts(Flat(1), server) == [102]


@pytest.mark.parametrize("crashes", [False, True])
def test_a_worker_that_was_away_does_not_bring_a_deleted_model_back(serve, crashes):
    server = serve()
    with sgd(Flat(1), server) as sleeper:
        pushes(sleeper, 9)
        server.stop()
        assert cli("delete", "default", "--address", server.start().address).returncode == 0
        if crashes:
            crash(server)
        with pytest.raises(hogwild.MismatchError, match="deleted"):
            push(sleeper)
    assert not status(server.address)["models"]


@pytest.mark.parametrize("transport", [*long("wire", "shm", "direct"), "journaled"])
def test_a_server_whose_memory_is_wiped_under_it_saves_and_starts_again(serve, shm, transport):
    server = serve("--metrics", free_port())
    with sgd(Flat(1), server, transport=transport) as optimizer:
        pushes(optimizer, 3)
        shutil.rmtree(next(shm.iterdir()))
        wait_until(lambda: server.log.count("ready at") == 2)
        assert pushes(optimizer, 1) == ""
    with sgd(Flat(1), server) as newcomer:
        pushes(newcomer, 1)
    assert server.stop() == 0
    assert exported(server.directory)["w"].item() == 5


@pytest.mark.parametrize("emptied", [0, 1])
def test_a_new_worker_does_not_fill_an_emptied_shard(serve, emptied):
    servers = serve(), serve()
    with sgd(Flat(9000), *servers) as optimizer:
        pushes(optimizer, 1)
    crash(servers[emptied])
    assert "its memory is gone; starting from nothing" in servers[emptied].log
    with pytest.raises(hogwild.MismatchError, match=f"shard {emptied}, at {servers[emptied].address}, has lost"):
        sgd(Flat(9000), *servers)
    sgd(Flat(9000), *servers, fresh=True).close()


# Its folder.


@pytest.mark.parametrize("removed", ["the lock", "the folder"])
def test_a_server_that_lingers_keeps_its_folder(serve, removed):
    server = serve()
    with sgd(Flat(1), server) as optimizer:
        pushes(optimizer, 2)
    shutil.rmtree(server.directory) if removed == "the folder" else (server.directory / "server.lock").unlink()
    assert "already using" in refusal_to_serve("--dir", server.directory, "--bind", "127.0.0.1:0")
    assert server.stop() == 0
    assert counts(Flat(1), server.start()) == [2]
    assert "is gone" not in server.log


def test_a_run_whose_folder_was_deleted_is_not_silently_replaced(serve, tmp_path):
    server = serve()
    with sgd(Flat(1), server) as optimizer:
        pushes(optimizer, 2)
    server.kill()
    shutil.rmtree(server.directory)
    assert "hogwild clean" in refusal_to_serve("--dir", server.directory, "--bind", "127.0.0.1:0")
    assert "saved as" in support.cli("clean", cwd=tmp_path).stdout
    assert counts(Flat(1), serve(directory=next(tmp_path.glob("runs/*")))) == [2]
    server.start()


def test_a_launchers_server_comes_back_though_its_folder_was_deleted(shm, tmp_path):
    with hogwild.Server(tmp_path / "run") as server, sgd(Flat(1), server) as optimizer:
        pushes(optimizer, 2)
        shutil.rmtree(tmp_path / "run")
        server._serving.kill()
        assert pushes(optimizer, 1) == ""
        assert counts(Flat(1), server) == [3]


def test_a_server_saves_nothing_in_a_folder_that_another_machine_has_taken_over(serve):
    server = serve()
    with sgd(Flat(1), server) as optimizer:
        pointer = server.directory / "server.json"
        pointer.write_text(pointer.read_text().replace("/dev/shm", "/elsewhere"))
        with pytest.raises(hogwild.CheckpointError, match="taken over"):
            optimizer.checkpoint()
