"""With no options, a run is private to its user, is saved, and runs no code that a stranger has named."""

import contextlib
import os
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from commands import exported
from support import HOGWILD, Flat, cli, free_port, push, torchrun, wait_until

import hogwild
from hogwild.engine.calls import cache
from hogwild.server.net.peer_user import open_diagnostics, peer_user
from hogwild.worker.a3c import references
from hogwild.worker.a3c.settings import UsageError
from hogwild.worker.discovery import run_folders

pytestmark = pytest.mark.slow

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@contextlib.contextmanager
def as_nobody():
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


@as_root
@pytest.mark.parametrize(("flags", "is_greeted"), [((), False), (("--insecure",), True)])
def test_another_user_gets_in_only_if_the_server_is_insecure(serve, flags, is_greeted):
    server = serve(*flags)
    with as_nobody():
        theirs = socket.socket()
    with theirs:
        theirs.settimeout(30)
        theirs.connect(("127.0.0.1", int(server.address.rpartition(":")[2])))
        assert bool(theirs.recv(1)) == is_greeted
    hogwild.SGD(Flat(1), address=server.address).close()


def test_a_connection_that_has_been_closed_is_nobodys():
    """The kernel calls it root's, and a request may be waiting in it."""
    with socket.create_server(("127.0.0.1", 0)) as listening, open_diagnostics() as kernel:
        client = socket.create_connection(listening.getsockname())
        with listening.accept()[0] as accepted:
            assert peer_user(accepted, kernel) == os.geteuid()
            client.close()
            assert peer_user(accepted, kernel) is None


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.usefixtures("usual_umask")
@pytest.mark.long
def test_a_run_is_private_even_in_a_folder_that_was_open(script, tmp_path):
    for folder in ("run/logs", "run/checkpoints"):
        (tmp_path / folder).mkdir(parents=True)
    file = script("""
        import hogwild, torch
        with hogwild.SGD(torch.nn.Linear(2, 2)) as optimizer:
            optimizer.report(loss=1)
    """)
    assert cli("run", "-n", 1, "--dir", "run", file).returncode == 0
    assert cli("rollback", "run", 1).returncode == 0
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "run").rglob("*")}
    assert {"worker-0.log", "manifest.json", "tensorboard"} <= modes.keys()
    assert {name for name, mode in modes.items() if mode & 0o077} == set()


@pytest.mark.usefixtures("usual_umask")
def test_keygen_leaves_a_private_file_and_a_server_tells_of_an_open_one(serve, tmp_path, monkeypatch):
    with (file := tmp_path / "secret").open("w") as output:
        subprocess.run([*HOGWILD, "keygen"], stdout=output, check=True, timeout=60)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    monkeypatch.setenv("HOGWILD_SECRET_FILE", str(file))
    assert "any user can read" not in serve().log
    file.chmod(0o644)
    assert "any user can read" in serve().log


@pytest.mark.filterwarnings("ignore:.*an earlier optimizer")
@pytest.mark.long
def test_a_server_with_no_folder_saves_and_comes_back_after_a_kill(script, tmp_path):
    address = f"127.0.0.1:{free_port()}"

    @contextlib.contextmanager
    def serving(ending):
        with subprocess.Popen([*HOGWILD, "serve", "--bind", address], stdout=subprocess.PIPE) as server:
            try:
                server.stdout.readline()
                yield
            finally:
                server.send_signal(ending)

    with serving(signal.SIGTERM):
        pass
    assert not (tmp_path / "runs").exists()
    for ending in (signal.SIGKILL, signal.SIGTERM, signal.SIGTERM):
        with serving(ending), hogwild.SGD(Flat(1), lr=1, address=address) as optimizer:
            push(optimizer, -1)
    assert sorted(exported(folder)["w"].item() for folder in tmp_path.glob("runs/*")) == [1, 2]
    with serving(signal.SIGTERM):
        push(optimizer := hogwild.SGD(model := Flat(1), lr=1, momentum=0.5, address=address), -1)
    with serving(signal.SIGTERM), optimizer:  # which was waiting
        push(optimizer, -1)
    assert model.w.item() == 2.5


ADDS_ONE = """
    import hogwild, os, torch
    with hogwild.SGD(model := torch.nn.ParameterList([torch.zeros(1)]), lr=1, staleness="plain") as optimizer:
        model[0].grad = -torch.ones(1) * (hogwild.rank() == 0)
        optimizer.step()
    raise SystemExit(os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0" and hogwild.rank() == 0)
"""


@pytest.mark.long
def test_a_torchrun_job_saves_and_finds_its_folder_after_a_restart(script, tmp_path):
    assert torchrun("--max-restarts=1", script(ADDS_ONE)).returncode == 0
    (folder,) = tmp_path.glob("runs/*")
    assert exported(folder)["0"].item() == 2


@pytest.mark.long
def test_a_slurm_task_saves_and_finds_its_folder_after_a_requeue(script, tmp_path):
    slurm = {"SLURM_PROCID": "0", "SLURM_NTASKS": "1", "SLURM_NNODES": "1", "SLURM_JOB_ID": str(os.getpid())}
    for count in "01":
        variables = os.environ | slurm | {"SLURM_STEP_ID": count, "SLURM_RESTART_COUNT": count}
        subprocess.run([sys.executable, script(ADDS_ONE)], env=variables, check=True, timeout=120)
    (folder,) = tmp_path.glob("runs/*")
    assert exported(folder)["0"].item() == 2


def test_each_command_of_a_requeued_job_gets_its_own_folder_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(job, requeues):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", requeues)
        return [run_folders.of_job("a b", command) for command in (["a"], ["b"], ["a"])]

    first, other = run("1", "0"), run("2", "0")
    assert len({*first, *other}) == 6
    assert run("1", "1") == run("1", "2") == first


@pytest.mark.parametrize(
    ("number", "overlap"), [(signal.SIGINT, False), (signal.SIGTERM, True), (signal.SIGHUP, False)]
)
@pytest.mark.long
def test_stopping_a_run_sends_every_local_step(script, tmp_path, number, overlap):
    file = script(f"""
        import hogwild, itertools, os, torch
        optimizer = torch.optim.SGD((model := torch.nn.ParameterList([torch.zeros(1)])).parameters(), lr=1)
        hogwild.LocalSteps(model, optimizer, every=1000, overlap={overlap})
        log = os.open("steps", os.O_WRONLY | os.O_CREAT)
        for _ in itertools.count():
            model[0].grad = -torch.ones(1)
            optimizer.step()
            os.write(log, b".")
    """)
    command = [*HOGWILD, "run", "-n", "1", "--dir", "run", file]
    # Under nohup, the run would inherit an ignored SIGHUP.
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)) as run:
        try:
            wait_until(lambda: Path("steps").exists() and Path("steps").stat().st_size > 1300)
        finally:
            run.send_signal(number)
        assert run.wait(60) == 128 + number
    steps = Path("steps").stat().st_size
    assert exported(tmp_path / "run")["0"].item() in (steps, steps + 1)


@pytest.mark.long
def test_stopping_a_run_sends_the_local_steps_of_another_thread(script, tmp_path):
    file = script("""
        import hogwild, multiprocessing, threading, time, torch

        def train():
            optimizer = torch.optim.SGD((model := torch.nn.ParameterList([torch.zeros(1)])).parameters(), lr=1)
            hogwild.LocalSteps(model, optimizer)
            (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))).start()
            time.sleep(0.1)
            child.terminate()  # which must not end its parent
            child.join(60)
            for _ in range(37):
                model[0].grad = -torch.ones(1)
                optimizer.step()
            open("stepped", "w")
            time.sleep(600)

        (thread := threading.Thread(target=train)).start()
        thread.join(600)
    """)
    with subprocess.Popen([*HOGWILD, "run", "-n", "1", "--restarts", "0", "--dir", "run", file]) as run:
        try:
            wait_until(Path("stepped").exists)
        finally:
            run.send_signal(signal.SIGINT)
        assert run.wait(60) == 128 + signal.SIGINT
    assert exported(tmp_path / "run")["0"].item() == 37


@pytest.mark.parametrize("variables", [{"HOME": "~"}, {"HOME": "home"}, {"HOME": "~", "XDG_CACHE_HOME": "cache"}])
def test_no_kernel_is_looked_for_in_the_working_directory(monkeypatch, variables):
    for name in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert [path.is_absolute() for path in cache._places(cache.Unit("bases"), "level")] == [True]


@pytest.mark.parametrize(
    "reference", ["os:system", "x.py:Env", "hogwild:launch", "gymnasium:make", "gymnasium.envs.registration:make"]
)
def test_a_stored_run_may_name_only_known_classes(reference):
    references.check_trusted(["CartPole-v1", "ale_py:ALE/Pong-v5", "gymnasium.envs.classic_control:CartPoleEnv", None])
    with pytest.raises(UsageError, match="--trust"):
        references.check_trusted(["CartPole-v1", reference])


@pytest.mark.long
def test_neither_eval_nor_a_resume_imports_a_stored_runs_code_without_the_users_word(script, tmp_path):
    file = script("""
        import gymnasium
        open("imported", "w")
        def make():
            return gymnasium.make("CartPole-v1")
    """)
    assert cli("a3c", "--env", f"{file}:make", "--steps", 1, "--workers", 1, "--dir", "run").returncode == 0
    for command in (("eval", "run", "--episodes", 1), ("a3c", "--dir", "run")):
        (tmp_path / "imported").unlink()
        assert "--trust" in cli(*command).stderr
        assert not (tmp_path / "imported").exists()
        assert cli(*command, "--trust").returncode == 0
