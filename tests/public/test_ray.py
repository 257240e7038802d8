"""On a real Ray cluster of two local nodes. `make test-ray` runs these."""

import concurrent.futures
import gc
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from support import cli, exported, wait_until

import hogwild

pytestmark = [pytest.mark.ray, pytest.mark.timeout(600)]


@pytest.fixture(scope="module", autouse=True)
def cluster(_own_environment):
    import ray
    from ray.cluster_utils import Cluster

    small = {"num_cpus": 1, "object_store_memory": 100 << 20}
    cluster = Cluster(initialize_head=True, head_node_args={**small, "include_dashboard": False})
    cluster.add_node(**small)
    ray.init(address=cluster.address)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


def test_ray_spreads_and_restarts_shards_and_workers_and_nothing_is_lost(tmp_path):
    def train(marks):
        import ray

        from hogwild.worker.client.queries import status

        def parent_of(pid):
            return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])

        def servers():
            return [server["pid"] for server in status(os.environ["HOGWILD_ADDRESS"], 120)["servers"]]

        model = torch.nn.ParameterList([torch.zeros(10_000), torch.zeros(10_000)])
        optimizer = hogwild.SGD(model, lr=1, timeout=120, staleness="plain")
        before = [parent_of(parent_of(pid)) for pid in servers()]  # each shard's raylet
        for step in range(20):
            model[hogwild.rank()].grad = torch.ones(10_000)
            optimizer.step()
            mark = marks / str(hogwild.rank())
            if step == 9 and not mark.exists():
                mark.touch()
                if hogwild.rank() == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                first, second = servers()
                for pid in (parent_of(first), first, second):  # one shard's actor and server, the other's server
                    os.kill(pid, signal.SIGKILL)
        return ray.get_runtime_context().get_node_id(), before, [parent_of(parent_of(pid)) for pid in servers()]

    def result():
        assert cli("export", tmp_path / "run", tmp_path / "model.pt").returncode == 0
        return [weights.unique().tolist() for weights in torch.load(tmp_path / "model.pt").values()]

    (_, before, after), _ = hogwild.ray.run(train, tmp_path, workers=2, shards=2, dir=tmp_path / "run")
    assert before == after
    assert len(set(before)) == 2
    assert result() == [[-20], [-30]]
    results = hogwild.ray.run(train, tmp_path, workers=2, shards=2, dir=tmp_path / "run")
    assert len({node for node, _, _ in results}) == 2
    assert result() == [[-40], [-50]]
    with pytest.raises(hogwild.HogwildError, match="reshard"):
        hogwild.ray.run(train, tmp_path, shards=3, dir=tmp_path / "run")


def test_a_failing_function_ends_the_run_and_leaves_no_memory():
    def fail():
        if hogwild.rank() == 1:
            raise RuntimeError("the cause")
        signal.pause()

    with pytest.raises(RuntimeError, match="the cause"):
        hogwild.ray.run(fail)
    assert not os.listdir(os.environ["HOGWILD_SHM_DIR"])


def test_a3c():
    result = hogwild.ray.a3c("CartPole-v1", workers=2, shards=2)
    assert result.solved
    assert "HOGWILD_SECRET" not in os.environ


def test_a_shard_whose_node_is_lost_comes_back_on_another_with_the_newest_weights(cluster, tmp_path):
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def train():
        from hogwild.worker.client.queries import status

        model = torch.nn.ParameterList([torch.zeros(10_000)])
        optimizer = hogwild.SGD(model, lr=1, timeout=180, staleness="plain")
        for step in range(20):
            model[0].grad = torch.ones(10_000)
            optimizer.step()
            if step == 4:
                optimizer.checkpoint()
            if step == 9:
                (tmp_path / "draft").write_text(json.dumps(status(os.environ["HOGWILD_ADDRESS"], 120)["servers"]))
                (tmp_path / "draft").rename(tmp_path / "servers")
                while not (tmp_path / "lost").exists():
                    time.sleep(0.1)

    doomed = cluster.add_node(num_cpus=0, object_store_memory=100 << 20)
    raylet = doomed.all_processes["raylet"][0].process.pid
    on_head = {"scheduling_strategy": NodeAffinitySchedulingStrategy(cluster.head_node.node_id, soft=False)}
    shards = sum(node["Alive"] for node in ray.nodes())
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        run = thread.submit(hogwild.ray.run, train, workers=1, shards=shards, dir=tmp_path / "run", options=on_head)
        wait_until(lambda: (tmp_path / "servers").exists() or run.done(), 180)
        servers = json.loads((tmp_path / "servers").read_text())
        (server,) = (each for each in servers if parent_of(parent_of(each["pid"])) == raylet)
        actor = parent_of(server["pid"])
        for pid, number in ((raylet, signal.SIGSTOP), (actor, signal.SIGKILL), (server["pid"], signal.SIGKILL)):
            os.kill(pid, number)
        shutil.rmtree(server["shared_memory"])
        cluster.remove_node(doomed, allow_graceful=False)
        (tmp_path / "lost").touch()
        run.result(400)
    assert set(exported(tmp_path / "run")["0"].tolist()) <= {-19, -20}  # the pending push may be dropped there


def test_a_bug_in_every_worker_is_raised_once_and_the_run_has_its_name_and_record(tmp_path, monkeypatch, capfd):
    def train():
        hogwild.SGD(torch.nn.Linear(1, 1), lr=0.25)
        with open(tmp_path / "starts", "a") as starts:
            starts.write(".")
        deadline = time.monotonic() + 180
        while len((tmp_path / "starts").read_text()) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        raise KeyError("the cause")

    monkeypatch.setenv("HOGWILD_NAME", "trial")
    with pytest.raises(KeyError, match="the cause"):
        hogwild.ray.run(train, dir=tmp_path / "run")
    gc.collect()  # Ray reports a failure that nobody fetched when its reference goes
    assert (tmp_path / "starts").read_text() == ".."
    assert "Unhandled error" not in capfd.readouterr().err
    start, made = map(json.loads, (tmp_path / "run/shard-0/record.jsonl").read_text().splitlines())
    assert (start["command"], made["model"], made["hyperparameters"]["lr"]) == (sys.orig_argv, "trial", 0.25)


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
