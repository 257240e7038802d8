"""`hogwild run`, the private server and the examples, as whole processes."""

import json
import os
import random
import re
import signal
import subprocess
import sys

import pytest
from commands import exported
from support import HOGWILD, ROOT, alive, cli, error_line, wait_until
from variants import long

pytestmark = pytest.mark.slow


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


@pytest.mark.long
def test_a_killed_server_and_worker_are_restarted_and_the_folder_has_the_final_weights(script, tmp_path):
    file = script("""
        import hogwild, os, torch
        from hogwild.worker.client.queries import status

        model = torch.nn.ParameterList([torch.zeros(1), torch.zeros(1)])
        optimizer = hogwild.SGD(model, lr=1, accumulate=2, staleness="plain")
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
    assert [w.item() for w in exported(tmp_path / "my run").values()] == [-11, -5 - 11]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), *long((signal.SIGTERM, 143), (signal.SIGKILL, -9))])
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


@pytest.mark.long
def test_the_server_takes_its_address_and_its_checkpoints_from_the_flags(script, tmp_path):
    file = script("""
        import glob, hogwild, os, time, torch
        print(os.environ["HOGWILD_ADDRESS"])
        optimizer, deadline = hogwild.SGD(torch.nn.Linear(1, 1)), time.monotonic() + 50
        while not glob.glob("run/checkpoints/*[3-9]"):
            assert time.monotonic() < deadline
            optimizer.step()
    """)
    flags = "--bind", f"ipc://{tmp_path}/s", "--keep", 1, "--checkpoint-every", 0.05
    result = cli("run", "-n", 1, "--dir", "run", *flags, file)
    assert (result.returncode, f"ipc://{tmp_path}/s" in result.stdout) == (0, True), result.stderr
    assert len(list(tmp_path.glob("run/checkpoints/*"))) == 1


def test_with_no_address_a_private_server_is_started_and_says_so(script):
    file = script("""
        import hogwild, sys, torch

        for size in (1, 2):  # a closed optimizer's model does not get in the way of the next
            model = torch.nn.ParameterList([torch.zeros(size)])
            optimizer = hogwild.SGD(model, lr=1)
            model[0].grad = torch.ones(size)
            optimizer.step()
            hogwild.pull(copy := torch.nn.ParameterList([torch.zeros(size)]))
            print(copy[0].tolist())
            if size == 1:
                optimizer.close()
        sys.kept = optimizer, hogwild.worker.optim.session  # so that it outlives its module's names
    """)
    result = subprocess.run([sys.executable, file], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "[-1.0]\n[-1.0, -1.0]\n")
    (line,) = result.stderr.splitlines()
    assert "private server" in line


@pytest.mark.long
def test_the_classifier_example_learns(script):
    result = cli("run", "-n", 2, ROOT / "examples/classifier.py")
    finals = re.findall(r"epoch 5: accuracy ([\d.]+) after (\d+)", result.stdout)
    assert (result.returncode, len(finals)) == (0, 2)
    assert min(float(accuracy) for accuracy, _ in finals) > 0.9
    assert max(int(pushes) for _, pushes in finals) == 5 * 313


@pytest.mark.long
def test_the_gpt_example_learns(script, tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 200)
    flags = "--steps", 120, "--optimizer", "adamw", "--overlap", "--compress", "int8"
    result = cli("run", "-n", 2, ROOT / "examples/gpt.py", "text.txt", *flags)
    finals = re.findall(r"held-out loss ([\d.]+) after (\d+)", result.stdout)
    assert (result.returncode, len(finals)) == (0, 2)
    assert min(float(loss) for loss, _ in finals) < 1  # from 3.3
    assert len(set(finals)) == 1


@pytest.mark.long
def test_the_example_that_starts_its_own_processes_learns(script):
    result = subprocess.run(
        [sys.executable, ROOT / "examples/own_processes.py"], capture_output=True, text=True, timeout=120
    )
    assert (result.stdout, result.stderr) == ("after 600 pushes: [1.0, -2.0, 3.0]\n", "")


@pytest.mark.long
def test_the_recommender_example_finds_tastes(script, tmp_path):
    chance = random.Random(0)  # ten kinds of user, each of whom likes only its own hundred movies
    rows = [f"{user},{user % 10 * 100 + movie},4" for user in range(100) for movie in chance.sample(range(100), 90)]
    (tmp_path / "ratings.csv").write_text("\n".join(["userId,movieId,rating", *rows]))
    result = cli("run", "-n", 1, ROOT / "examples/bpr.py", "ratings.csv", "--pushes", 100)
    ours, popularity = map(float, re.findall(r"\d\.\d+", result.stdout))
    assert ours > 0.35 > 0.1 > popularity


@pytest.mark.long
def test_the_knowledge_graph_example_infers_the_reverse_of_a_link(script, tmp_path):
    there, back = ([f"Q{n + side}\tspouse\tQ{n + 1 - side}" for n in range(0, 120, 2)] for side in (0, 1))
    for name, lines in {"train": there + back[20:], "valid": back[:10], "test": back[10:20]}.items():
        (tmp_path / f"{name}.txt").write_text("\r\n".join([*lines, "", ""]), encoding="utf-8-sig")
    result = cli("run", "-n", 1, ROOT / "examples/knowledge_graph.py", ".", "--pushes", 60)
    assert float(result.stdout.split("MRR:")[1]) > 0.5


JOINING = """
import hogwild, sys, torch
model = torch.nn.ParameterList([torch.zeros(1)])
def step():
    model[0].grad = torch.ones(1)
    optimizer.step()
optimizer = hogwild.SGD(model, lr=1)
"""


def test_a_module_gets_its_arguments_and_each_worker_has_a_log(script, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/beside.py").write_text("WORD = 'found'")
    (tmp_path / "project/train.py").write_text(
        "import hogwild, sys\nfrom .beside import WORD\nprint(WORD, hogwild.rank(), sys.argv[1:])\n"
        "for n in range(999): print(f'\\r{n}', end='', file=sys.stderr)"
    )
    result = cli("run", "--dir", "run", "-m", "project.train", "-m", "x")
    assert result.returncode == 0, result.stderr
    assert "no worker joined the server" in result.stderr
    for rank in (0, 1):
        lines = (tmp_path / f"run/logs/worker-{rank}.log").read_text().splitlines()
        assert {f"found {rank} ['-m', 'x']", "998"} <= set(lines)
        assert len(lines) < 20  # a progress bar's other drawings are left out
    assert "no module 'missing.train'" in error_line(cli("run", "-m", "missing.train"))


@pytest.mark.long
def test_a_command_is_run_as_typed_and_a_worker_that_never_joins_is_named(script, tmp_path):
    line = f'echo "$1"; [ $HOGWILD_RANK = 1 ] || exec "{sys.executable}" "$0"'
    result = cli("run", "--dir", "run", "--", "sh", "-c", line, script(JOINING + "step()"), "$(two words)")
    assert sorted(result.stdout.splitlines()) == ["[0] $(two words)", "[1] $(two words)"]
    assert "worker(s) 1 made no hogwild optimizer" in result.stderr
    assert exported(tmp_path / "run")["0"].item() == -1
    assert "no script" in error_line(cli("run", "missing.py"))
    assert "put -- before it" in error_line(cli("run", "sh"))
    assert "no command or script" in error_line(cli("run", "--", "no-such-command"))


@pytest.mark.long
def test_fresh_starts_a_job_again_once_and_a_run_without_it_says_that_it_resumes(script, tmp_path):
    file = script("""
        import hogwild, os, sys, time, torch
        from hogwild.worker.client.queries import status

        def model_now():
            return status(os.environ["HOGWILD_ADDRESS"])["models"].get("default", {})

        fresh = len(sys.argv) > 1
        while fresh and hogwild.rank() == 1 and not (model_now().get("started_by") and model_now()["version"]):
            time.sleep(0.05)  # so that it comes after the other's first steps
        model = torch.nn.ParameterList([torch.zeros(1), torch.zeros(1)])
        optimizer = hogwild.SGD(model, lr=1, fresh=fresh, staleness="plain")
        for step in range(3):
            model[hogwild.rank()].grad = torch.ones(1)
            optimizer.step()
            if fresh and hogwild.rank() == 1 and os.environ["HOGWILD_RESTARTS"] == "0":
                os.kill(os.getpid(), 9)
    """)
    assert "resuming" not in cli("run", "-n", 1, "--dir", "run", file).stderr
    assert "resuming 'default' from version 3" in cli("run", "-n", 1, "--dir", "run", file).stderr
    result = cli("run", "--dir", "run", file, "fresh")
    assert result.stderr.count("afresh, in place of the model at version 6") == 1
    assert [w.item() for w in exported(tmp_path / "run").values()] == [-3, -1 - 3]


FOLDS = """
    import hogwild, os, sys, torch

    for name in "ab":
        model = torch.nn.ParameterList([torch.tensor(float(sys.argv[1]))])
        with hogwild.SGD(model, lr=1, name=name, fresh=True) as optimizer:
            while optimizer.version < 2:
                model[0].grad = torch.tensor(1.0)
                optimizer.step()
                if "crash" in sys.argv and os.environ["HOGWILD_RESTARTS"] == "0":
                    os.kill(os.getpid(), 9)
"""


@pytest.mark.launchers
def test_fresh_holds_in_a_second_program_of_a_job_and_for_names_first_met_after_a_restart(script, tmp_path):
    def weights(*command):
        assert cli("run", "-n", 1, "--dir", "run", *command).returncode == 0
        return [exported(tmp_path / "run", "--name", name)["0"].item() for name in "ab"]

    program = f"{sys.executable} '{script(FOLDS)}'"
    assert weights("--", "sh", "-c", f"{program} 200; {program} 100") == [98, 98]
    assert weights(script(FOLDS), 0, "crash") == [-2, -2]


@pytest.mark.long
def test_a_worker_that_is_merely_late_is_not_said_to_resume(script):
    file = script("""
        import hogwild, os, time, torch

        while hogwild.rank() and not os.path.exists("gone"):
            time.sleep(0.05)
        with hogwild.SGD(torch.nn.Linear(1, 1)) as optimizer:
            optimizer.step()
        open("gone", "w")
    """)
    assert "resuming" not in cli("run", "--dir", "run", file).stderr
    assert "resuming" in cli("run", "--dir", "run", file).stderr


@pytest.mark.long
def test_the_recommender_example_names_a_file_with_too_little_in_it(script, tmp_path):
    (tmp_path / "few.csv").write_text("userId,movieId\n")
    result = cli("run", "-n", 1, ROOT / "examples/bpr.py", "few.csv")
    assert (result.returncode, "few.csv needs" in result.stdout) == (2, True)
