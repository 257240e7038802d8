"""Under torchrun, SLURM and Open MPI, where rank 0 starts the server."""

import socket
import subprocess
import sys

import pytest
import slurm
from support import HOGWILD, ROOT, Flat, cli, error_line, exported, free_port, torchrun
from test_launched_shards import LEDGER, count

import hogwild
from hogwild.worker import job

UNEVEN = ROOT / "tests/torchrun_script.py"
SRUN = "SLURM_PROCID=2 SLURM_NTASKS=4 SLURM_JOB_ID=7 SLURM_STEP_ID=0"
MPIRUN = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3"


def set_variables(monkeypatch, text):
    for pair in text.split():
        monkeypatch.setenv(*pair.split("="))


@pytest.fixture
def weights(script, tmp_path, monkeypatch):
    """Of the run that rank 0 saves."""
    monkeypatch.setenv("HOGWILD_DIR", "run")

    def read(result):
        assert result.returncode == 0, result.stderr
        return [w.item() for w in exported(tmp_path / "run").values()]

    return read


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN, (2, 4)),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=3", (2, 3)),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_ID=7 ENVIRONMENT=BATCH", (0, 1)),
        (f"{SRUN} {MPIRUN}", (1, 3)),
        (f"{SRUN} {MPIRUN} RANK=5 WORLD_SIZE=8", (5, 8)),
        (f"{SRUN} PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=2", (0, 2)),
    ],
)
def test_the_innermost_launcher_gives_the_rank(variables, expected, monkeypatch):
    set_variables(monkeypatch, variables)
    assert (hogwild.rank(), hogwild.workers()) == expected


def test_ranks_copied_into_torchs_variables_leave_the_job_its_id(monkeypatch):
    set_variables(monkeypatch, f"{SRUN} RANK=2 WORLD_SIZE=4")
    assert job.current().id == "7.0"


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (f"{MPIRUN} OMPI_COMM_WORLD_LOCAL_SIZE=1", "each would train alone.*MASTER_ADDR"),
        (
            f"{SRUN} SLURM_NNODES=2 SLURM_STEP_NODELIST=rack[2-3]n[07,09].invalid,x",
            "rack2n07.invalid needs a secret",
        ),
        (f"{SRUN} SLURM_NNODES=1", "worker 2 of 4, under srun, waited 0.1 s"),
        ("SLURM_PROCID=two", "SLURM_PROCID must be a whole number"),
    ],
)
def test_a_worker_that_cannot_find_the_others_says_so(variables, words, monkeypatch):
    set_variables(monkeypatch, variables)
    with pytest.raises(hogwild.HogwildError, match=words):
        hogwild.SGD(Flat(1), timeout=0.1)


def test_copies_of_hogwild_run_that_would_each_train_alone_are_refused(monkeypatch):
    set_variables(monkeypatch, SRUN)
    assert "each would train alone" in error_line(cli("run", UNEVEN))


@pytest.mark.long
def test_under_torchrun_rank_0_serves_until_all_are_done(weights):
    assert weights(torchrun(UNEVEN)) == [-10, -20]


@pytest.mark.launchers
def test_a_script_in_torchruns_own_interpreter(weights):
    assert weights(torchrun("--run-path", UNEVEN)) == [-10, -20]


@pytest.mark.launchers
def test_a_torchrun_restart_waits_for_the_old_server_to_save(script, weights):
    file = script("""
        import hogwild, os, signal, subprocess, time, torch
        from hogwild.worker.client.queries import status

        first_try = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        first_try or open("back", "w")
        model = torch.nn.ParameterList([torch.zeros(1)])
        optimizer = hogwild.SGD(model, lr=1, fresh=True, staleness="plain")
        for _ in range(0 if hogwild.rank() else 5):
            model[0].grad = torch.ones(1)
            optimizer.step()
        if first_try and hogwild.rank() == 0:
            pid = status(optimizer._replica.client.shards[0].connection.endpoint)["servers"][0]["pid"]
            os.kill(pid, signal.SIGSTOP)  # as slow as a long save
            wake = f"for n in $(seq 600); do [ -e back ] || sleep 0.1; done; sleep 4; kill -CONT {pid}"
            subprocess.Popen(wake, shell=True, start_new_session=True)
            os._exit(1)
        time.sleep(600 * first_try)
    """)
    assert weights(torchrun("--max-restarts=1", file)) == [-10]


@pytest.mark.launchers
def test_two_torchrun_nodes_meet_though_the_usual_port_is_taken(weights):
    port = free_port()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    first, second = ([*launcher, f"--master-port={port}", f"--node-rank={rank}", UNEVEN] for rank in (0, 1))
    with socket.create_server(("127.0.0.1", port + 1)), subprocess.Popen(second) as other:
        assert weights(run(*first)) == [-10, -20]
        assert other.wait(60) == 0


@pytest.mark.launchers
def test_torchrun_restarts_a_job_with_a_shard_on_each_node(script, tmp_path, monkeypatch):
    set_variables(monkeypatch, "HOGWILD_SHARDS=nodes HOGWILD_DIR=run")
    meeting = "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1", *meeting]
    with subprocess.Popen(command := [*launcher, script(LEDGER), "4", "fails"]) as other:
        assert (result := run(*command)).returncode == other.wait(60) == 0, result.stderr
    assert (tmp_path / "failed").exists() and (tmp_path / "run/shard-1").exists()
    assert count(tmp_path) == [4] * 8


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=180)


@pytest.mark.launchers
def test_open_mpi(weights):
    flags = ["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]
    assert weights(run("mpirun", *flags, "-n", 2, sys.executable, UNEVEN)) == [-10, -20]


@pytest.fixture(scope="module")
def cluster():
    with slurm.two_nodes() as settings, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(settings))
        yield


@pytest.mark.launchers
@pytest.mark.usefixtures("cluster")
class TestSlurm:
    def test_one_node(self, weights):
        assert weights(run("srun", "--nodes=1", "--ntasks=2", sys.executable, UNEVEN)) == [-10, -20]

    def test_two_nodes(self, weights):
        assert weights(run("srun", "--nodes=2", "--ntasks=2", sys.executable, UNEVEN)) == [-10, -20]

    def test_a_shard_on_each_node(self, weights, monkeypatch, tmp_path):
        monkeypatch.setenv("HOGWILD_SHARDS", "nodes")
        assert weights(run("srun", "--nodes=2", "--ntasks=3", sys.executable, UNEVEN)) == [-10, -20, -30]
        assert sorted(each.name for each in tmp_path.glob("run/shard-*")) == ["shard-0", "shard-1"]

    def test_a_batch_script_may_be_one_worker_or_start_its_own(self, weights):
        ask = f"{sys.executable} -c 'import hogwild; assert hogwild.workers() == 1'"
        start = f"{' '.join(HOGWILD)} run --dir run {UNEVEN}"
        assert weights(run("sbatch", "--wait", "--ntasks=2", f"--wrap={ask} && {start}")) == [-10, -20]

    def test_copies_of_hogwild_run_share_one_range_of_ranks(self, script, server):
        file = script("import hogwild; print(hogwild.rank(), hogwild.workers())")
        result = run("srun", "--nodes=2", *HOGWILD, "run", "-n", 2, "--address", server.address, file)
        assert sorted(result.stdout.splitlines()) == [f"[{rank}] {rank} 4" for rank in range(4)]

    def test_a_requeued_job_resumes_though_it_asks_to_be_fresh(self, script, weights, tmp_path):
        file = script("""
            import hogwild, os, subprocess, time, torch

            model = torch.nn.ParameterList([torch.zeros(1)])
            optimizer = hogwild.SGD(model, lr=1, fresh=True, staleness="plain")
            if hogwild.rank() == 0:
                model[0].grad = torch.ones(1)
                optimizer.step()
            if "SLURM_RESTART_COUNT" not in os.environ:
                if hogwild.rank() == 0:
                    subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]])
                time.sleep(600)
        """)
        sent = run("sbatch", "--parsable", "--nodes=1", "--ntasks=2", f"--wrap=srun {sys.executable} '{file}'")
        slurm.see_through(sent.stdout.strip())
        assert weights(sent) == [-2]
