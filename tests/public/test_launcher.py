"""`hogwild run`, the private server, the examples and torchrun, as whole processes."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import textwrap

import pytest
import safetensors.torch
from support import HOGWILD, ROOT, alive, cli, error_line, free_port, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def script(tmp_path, shm, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text):
        (tmp_path / "my script.py").write_text(textwrap.dedent(text))
        return tmp_path / "my script.py"

    yield write
    wait_until(lambda: not list(shm.iterdir()))


def exported(directory, tmp_path):
    assert cli("export", directory, tmp_path / "out.safetensors").returncode == 0
    return safetensors.torch.load_file(tmp_path / "out.safetensors")


def test_workers_get_their_environment_arguments_and_a_prefix(script, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    file = script("""
        import hogwild, json, os, sys
        print(json.dumps([hogwild.rank(), hogwild.workers(), os.environ["OMP_NUM_THREADS"], sys.argv[1:]]))
        print("[bold]", os.environ["HOGWILD_ADDRESS"][:6], file=sys.stderr, end="")
    """)
    result = cli("run", "-n", 3, file, "-n", "$(two words)", "--dir")
    threads = str(max(len(os.sched_getaffinity(0)) // 3, 1))
    expected = [f"[{rank}] {json.dumps([rank, 3, threads, ['-n', '$(two words)', '--dir']])}" for rank in range(3)]
    assert (result.returncode, sorted(result.stdout.splitlines())) == (0, expected)
    assert "[2] [bold] ipc://\n" in result.stderr


def test_a_failing_worker_is_restarted_a_few_times_and_then_ends_the_run(script):
    file = script("""
        import hogwild, time
        if hogwild.rank() == 1:
            raise RuntimeError("the cause")
        time.sleep(600)
    """)
    result = cli("run", "--restarts", 2, file)
    assert result.returncode == 1
    assert result.stderr.count("[1] RuntimeError: the cause") == result.stderr.count("[1] Traceback") == 3
    assert "no script" in error_line(cli("run", "missing.py"))


def test_a_killed_server_and_worker_are_restarted_and_the_folder_has_the_final_weights(script, tmp_path):
    file = script("""
        import hogwild, os, torch
        from hogwild.worker.client.queries import status

        model = torch.nn.ParameterList([torch.zeros(1), torch.zeros(1)])
        optimizer = hogwild.SGD(model, lr=1, accumulate=2)
        mine = model[hogwild.rank()]
        for step in range(21):  # the last window is left open
            mine.grad = torch.ones(1)
            optimizer.step()
            if step == 9 and hogwild.rank() == 0:
                os.kill(status(os.environ["HOGWILD_ADDRESS"])["servers"][0]["pid"], 9)
            if step == 9 and hogwild.rank() == 1 and os.environ["HOGWILD_RESTARTS"] == "0":
                os.kill(os.getpid(), 9)
    """)
    result = cli("run", "--dir", "my run", file)
    assert result.returncode == 0, result.stderr
    assert "server was killed by signal 9" in result.stderr
    assert "worker 1 was killed by signal 9" in result.stderr
    assert [w.item() for w in exported("my run", tmp_path).values()] == [-11, -5 - 11]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_nothing_outlives_the_launcher(script, number, code):
    file = script("""
        import os, subprocess, time
        from hogwild.worker.client.queries import status

        child = subprocess.Popen(["sleep", "600"])
        print(os.getpid(), child.pid, status(os.environ["HOGWILD_ADDRESS"])["servers"][0]["pid"])
        time.sleep(600)
    """)
    with subprocess.Popen(
        [*HOGWILD, "run", file], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as launcher:
        pids = {int(pid) for _ in range(2) for pid in launcher.stdout.readline().split()[1:]}
        assert len(pids) == 5
        launcher.send_signal(number)
        assert launcher.wait(60) == code
        wait_until(lambda: not any(map(alive, pids)))
        assert "Traceback" not in launcher.stderr.read()


def test_with_no_address_a_private_server_is_started_and_says_so(script):
    file = script("""
        import hogwild, torch

        for size in (1, 2):  # a closed optimizer's model does not get in the way of the next
            model = torch.nn.ParameterList([torch.zeros(size)])
            optimizer = hogwild.SGD(model, lr=1)
            model[0].grad = torch.ones(size)
            optimizer.step()
            hogwild.pull(copy := torch.nn.ParameterList([torch.zeros(size)]))
            print(copy[0].tolist())
            if size == 1:
                optimizer.close()
    """)
    result = subprocess.run([sys.executable, file], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "[-1.0]\n[-1.0, -1.0]\n")
    (line,) = result.stderr.splitlines()
    assert "private server" in line


def test_the_classifier_example_learns(script):
    result = cli("run", "-n", 2, ROOT / "examples/classifier.py")
    finals = re.findall(r"epoch 5: accuracy ([\d.]+) after (\d+)", result.stdout)
    assert (result.returncode, len(finals)) == (0, 2)
    assert min(float(accuracy) for accuracy, _ in finals) > 0.9
    assert max(int(pushes) for _, pushes in finals) == 2 * 5 * 157


def test_the_example_that_starts_its_own_processes_learns(script):
    result = subprocess.run(
        [sys.executable, ROOT / "examples/own_processes.py"], capture_output=True, text=True, timeout=120
    )
    assert (result.stdout, result.stderr) == ("after 600 pushes: [1.0, -2.0, 3.0]\n", "")


def test_the_recommender_example_finds_tastes(script, tmp_path):
    chance = random.Random(0)  # ten kinds of user, each of whom likes only its own hundred movies
    rows = [f"{user},{user % 10 * 100 + movie},4" for user in range(100) for movie in chance.sample(range(100), 90)]
    (tmp_path / "ratings.csv").write_text("\n".join(["userId,movieId,rating", *rows]))
    result = cli("run", "-n", 1, ROOT / "examples/bpr.py", "ratings.csv", "--pushes", 100)
    ours, popularity = map(float, re.findall(r"\d\.\d+", result.stdout))
    assert ours > 0.35 > 0.1 > popularity


def test_under_torchrun_rank_0_serves_until_all_are_done(script, tmp_path):
    file = script((ROOT / "tests/torchrun_script.py").read_text())
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"HOGWILD_DIR": "run"}
    result = subprocess.run(
        [*torchrun, f"--master-port={free_port()}", file], env=environment, capture_output=True, timeout=180
    )
    assert result.returncode == 0, result.stderr.decode()
    assert [w.item() for w in exported("run", tmp_path).values()] == [-10, -20]
