"""Several jobs on one server, their names, and the record of them in a run's folder."""

import concurrent.futures
import contextlib
import json
import os
import secrets
import signal
import stat
import subprocess
import sys
from unittest import mock

import pytest
import torch
from commands import cli as quick_cli
from support import HOGWILD, Flat, RawClient, cli, error_line, push, torchrun, wait_until

import hogwild
from hogwild._frameworks.fits import choose_names
from hogwild.worker.a3c.settings import resolve
from hogwild.worker.client.queries import status
from hogwild.worker.optim.keywords import Keywords

TRIAL = """
    import hogwild, os, sys, time, torch
    optimizer = hogwild.SGD(torch.nn.Linear(1, 1), lr=float(sys.argv[1]))
    deadline = time.monotonic() + 120
    while "stay" in sys.argv and not os.path.exists("over") and time.monotonic() < deadline:
        time.sleep(0.05)
        if "step" in sys.argv:
            optimizer.step()
"""
LAUNCHERS = {
    "hogwild run": "HOGWILD_JOB={id} HOGWILD_RANK={rank} HOGWILD_WORKERS={workers}",
    "srun": "SLURM_JOB_ID={id} SLURM_STEP_ID=0 SLURM_PROCID={rank} SLURM_NTASKS={workers}",
    "sbatch": "SLURM_JOB_ID={id} SLURM_PROCID=0 ENVIRONMENT=BATCH",
    "mpirun": "PMIX_NAMESPACE={id} OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE={workers}",
    "a master": "MASTER_ADDR=127.0.0.1 MASTER_PORT={id} RANK={rank} WORLD_SIZE={workers}",
}


def in_job(id, rank=0, workers=1, launcher="hogwild run"):
    variables = LAUNCHERS[launcher].format(id=id, rank=rank, workers=workers)
    return mock.patch.dict(os.environ, dict(pair.split("=") for pair in variables.split()))


def refused(words=""):
    return pytest.raises(hogwild.MismatchError, match=f"{words}.*--name")


def record_of(folder):
    return [json.loads(line) for line in (folder / "record.jsonl").read_text().splitlines()]


@pytest.fixture
def keep():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_second_job_joins_only_with_the_same_hyperparameters_or_after_the_first(at, launcher):
    with in_job(1, launcher=launcher), hogwild.SGD(Flat(1), lr=0.1, **at) as first:
        first.param_groups[0]["lr"] = 0.5
        with in_job(2, launcher=launcher):
            with refused("lr is 0.1 there and 0.5 here"):
                hogwild.SGD(Flat(1), lr=0.5, **at)
            hogwild.SGD(Flat(1), lr=0.1, momentum=0.0, **at).close()
    wait_until(lambda: not status(at["address"])["models"][at["name"]]["jobs"])
    with in_job(3, launcher=launcher):
        hogwild.SGD(Flat(1), lr=0.5, **at).close()


@pytest.mark.parametrize("options", [{"momentum": 0.9}, {"fresh": True, "accumulate": 2}, {"clip_norm": 1}])
def test_a_refused_job_changes_nothing(at, keep, options):
    def state():
        model = status(at["address"])["models"][at["name"]]
        return [model[key] for key in ("version", "joins", "parameters", "bytes", "started_by", "jobs")]

    with in_job(1):
        push(keep(hogwild.SGD(Flat(1), **at)))
    before, larger = state(), Flat(1)
    larger.more = torch.nn.Linear(2, 2)
    with in_job(2), refused():
        hogwild.SGD(larger, **at, **options)
    assert state() == before


def test_the_workers_of_a_job_may_differ_and_a_second_launch_is_compared_by_rank(at, keep):
    for id in (1, 2):
        for rank in (0, 1):
            with in_job(id, rank, 2):
                keep(hogwild.SGD(Flat(1), lr=1 + rank, **at))
    with in_job(3, 0, 2), refused():
        hogwild.SGD(Flat(1), lr=2, **at)


def test_a_rank_that_comes_before_the_first_jobs_is_told_to_wait(at):
    def claim(client, job, rank):
        return client.ask("claim", model=at["name"], job=job, rank=rank, workers=2, hyperparameters={"lr": str(rank)})

    with RawClient(at["address"]) as a, RawClient(at["address"]) as b, RawClient(at["address"]) as early:
        assert claim(a, "first", 0)["type"] == "info"
        assert claim(early, "second", 1)["code"] == "busy"
        assert claim(b, "first", 1)["type"] == claim(early, "second", 1)["type"] == "info"


def test_of_jobs_that_start_at_the_same_moment_one_is_accepted(at, keep):
    def claim(number, client):
        return client.ask("claim", model=at["name"], job=str(number), hyperparameters={"lr": str(number)})["type"]

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        replies = threads.map(claim, range(4), [keep(RawClient(at["address"])) for _ in range(4)], timeout=60)
        assert sorted(replies) == ["error", "error", "error", "info"]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_local_steps_compares_the_wrapped_optimizers_as_they_were_made(at, keep):
    def wrap(steps, max_lr=0.1, **options):
        optimizer = torch.optim.AdamW((model := Flat(1)).parameters(), **options)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr, total_steps=10)
        for _ in range(steps):
            schedule.step()
        return keep(hogwild.LocalSteps(model, optimizer, **at))

    with in_job(1):
        wrap(0)
    with in_job(2):
        wrap(4)
        with refused("weight_decay"):
            wrap(0, weight_decay=0.5)
        with refused("max_lr"):
            wrap(0, max_lr=0.2)


@pytest.mark.long
@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_an_idle_job_keeps_its_model_through_a_restart_of_the_server(any_socket, serve, ending):
    server = serve()
    with in_job(1), hogwild.SGD(Flat(1), lr=1, address=server.address):
        getattr(server, ending)()
        server.start()
        with in_job(2), refused():
            hogwild.SGD(Flat(1), lr=2, address=server.address, name="default")


@pytest.mark.long
def test_a_job_that_died_with_its_server_keeps_nobody_out(serve, script):
    server, command = serve(), [sys.executable, script(TRIAL), "1", "stay"]
    with in_job(1), subprocess.Popen(command, env=os.environ | {"HOGWILD_ADDRESS": server.address}) as first:
        try:
            wait_until(lambda: status(server.address, 30)["models"].get("default", {}).get("workers"))
            server.kill()
        finally:
            first.kill()
    with in_job(2):
        hogwild.SGD(torch.nn.Linear(1, 1), lr=2, address=server.start().address).close()
    server.stop()


@pytest.mark.long
def test_a_job_that_returns_to_find_its_model_taken_stops_training(serve, script, tmp_path):
    server, errors = serve(), tmp_path / "errors"
    command = [*HOGWILD, "run", "-n", "1", "--address", server.address, script(TRIAL), "1", "stay", "step"]
    with open(errors, "w") as file, subprocess.Popen(command, stderr=file) as first:
        try:
            (worker,) = wait_until(lambda: status(server.address, 30)["models"].get("default", {}).get("workers"))
            os.kill(pid := int(worker["label"].partition(":")[2].split()[0]), signal.SIGSTOP)
            server.kill()
            with in_job(2), hogwild.SGD(torch.nn.Linear(1, 1), lr=2, address=server.start().address):
                os.kill(pid, signal.SIGCONT)
                assert first.wait(60) == 1
            assert "out of touch, another job" in errors.read_text()
        finally:
            first.kill()
    server.stop()


@pytest.mark.long
def test_launched_trials_need_names_and_each_folder_records_them(serve, script, tmp_path):
    server, file = serve(), script(TRIAL)
    run = ["run", "-n", "1", "--address", server.address]
    with subprocess.Popen([*HOGWILD, *run, file, "0.1", "stay"]) as first:
        try:
            wait_until(lambda: status(server.address, 30)["models"])
            second = torchrun(file, 0.5, env=os.environ | {"HOGWILD_ADDRESS": server.address})
            assert second.returncode and "--name" in second.stderr
            assert cli(*run, "--name", "b", "--dir", "own", file, 0.5).returncode == 0
        finally:
            (tmp_path / "over").touch()
        assert first.wait(60) == 0
    server.stop()
    for folder, expected in ((server.directory, {"default": 0.1, "b": 0.5}), (tmp_path / "own", {"b": 0.5})):
        start, *optimizers = record_of(folder)
        assert start["event"] == "start"
        assert {each["model"]: each["hyperparameters"]["lr"] for each in optimizers} == expected


def test_the_jobs_name_takes_the_place_of_default(serve, monkeypatch, tmp_path):
    server = serve()
    monkeypatch.setenv("HOGWILD_NAME", "trial 7")
    monkeypatch.setenv("HOGWILD_ADDRESS", server.address)
    with hogwild.SGD(Flat(1), lr=1) as first, hogwild.SGD(Flat(2)), hogwild.SGD(Flat(3), name="own"):
        push(first)
        first.checkpoint()
        assert (hogwild.pull(copy := Flat(1)), copy.w.item()) == (1, -1)
        assert sorted(status(server.address)["models"]) == ["own", "trial 7", "trial 7-2"]
        assert "'trial 7' at version 1" in quick_cli("export", server.directory, tmp_path / "model.pt").stdout
    assert [choose_names([server.address], Keywords(), 1) for _ in range(2)] == [["trial 7"], ["trial 7-2"]]
    assert resolve({"env": "CartPole-v1"}).name == "trial 7"


def test_a_bad_name_is_an_error_that_says_where_it_is(monkeypatch, at):
    assert "--name must be 1 to" in error_line(quick_cli("run", "--name", "", __file__))
    monkeypatch.setenv("HOGWILD_NAME", "x" * 600)
    with pytest.raises(ValueError, match="HOGWILD_NAME must be 1 to"):
        hogwild.SGD(Flat(1), address=at["address"])


@pytest.mark.long
def test_a_folder_records_each_start_privately_and_without_the_secret(script, tmp_path, monkeypatch):
    monkeypatch.setenv("HOGWILD_SECRET", secret := secrets.token_hex(16))
    file, record = script(TRIAL), tmp_path / "run/record.jsonl"
    assert cli("run", "--dir", "run", file, 0.1, f"--key={secret}", "HOGWILD_SECRET=another").returncode == 0
    assert stat.S_IMODE(record.stat().st_mode) == 0o600
    record.chmod(0o644)
    assert torchrun(file, 0.2, env=os.environ | {"HOGWILD_DIR": "run"}).returncode == 0
    first, made, second, made_again = record_of(tmp_path / "run")
    assert first["command"][-4:] == [str(file), "0.1", "--key=<secret>", "HOGWILD_SECRET=<secret>"]
    assert (first["format"], first["job"], first["workers"], second["launcher"]) == (1, made["job"], 2, "torchrun")
    assert [each["hyperparameters"]["lr"] for each in (made, made_again)] == [0.1, 0.2]
    assert (made["versions"]["torch"], made["versions"]["hogwild"]) == (torch.__version__, hogwild.__version__)
    assert (stat.S_IMODE(record.stat().st_mode), secret in record.read_text()) == (0o600, False)
