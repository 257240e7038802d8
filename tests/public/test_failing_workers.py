"""What `hogwild run` does when a worker raises or is killed."""

import subprocess
import sys

import pytest
from commands import exported
from support import HOGWILD, cli, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.long]

START = """
import os, sys, time
RANK, RESTARTS = int(os.environ["HOGWILD_RANK"]), int(os.environ["HOGWILD_RESTARTS"])
def wait_for(*files):
    deadline = time.monotonic() + 120
    while not all(map(os.path.exists, files)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
"""
JOINING = f"""{START}
import hogwild, torch
model = torch.nn.ParameterList([torch.zeros(1)])
optimizer = hogwild.SGD(model, lr=1, staleness="plain")
def step():
    model[0].grad = torch.ones(1)
    optimizer.step()
"""
ALL_RAISE = """
import atexit
atexit.register(lambda: (open(f"raised-{RANK}", "w"), wait_for("raised-0", "raised-1", "raised-2")))
"""


@pytest.mark.parametrize(
    "bug", ["{}[RANK]", "if RANK: {}[1]\nelse: {}[0]", "try: 1 / 0\nexcept Exception as e: raise KeyError from e"]
)
def test_a_bug_in_every_worker_is_shown_once_and_logged_for_each(script, tmp_path, bug):
    result = cli("run", "-n", 3, "--dir", "run", script(START + ALL_RAISE + bug))
    assert (result.returncode, result.stderr.count("] KeyError")) == (1, 1)
    assert result.stderr.count("Traceback") == 1 + ("from" in bug)
    assert "restarting" not in result.stderr
    assert "also raised; see run/logs" in result.stderr
    for rank in range(3):
        assert "KeyError" in (tmp_path / f"run/logs/worker-{rank}.log").read_text()


def test_a_syntax_error_is_shown_once(script):
    assert cli("run", "-n", 3, script("def f(:")).stderr.count("SyntaxError") == 1


def test_with_restarts_a_worker_that_raises_is_restarted_and_then_ends_the_run(script):
    result = cli("run", "--restarts", 2, script(START + "if RANK: raise RuntimeError('the cause')\nwait_for('never')"))
    assert result.returncode == 1
    assert result.stderr.count("[1] RuntimeError: the cause") == result.stderr.count("[1] Traceback") == 3


@pytest.mark.parametrize(("number", "wrapped"), [(9, False), (9, True), (11, False), (11, True)])
def test_a_worker_that_is_killed_is_restarted_three_times(script, number, wrapped):
    file = script(
        f"import os, resource\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\nos.kill(os.getpid(), {number})"
    )
    command = ["--", "sh", "-c", '"$0" "$1"; exit $?', sys.executable, file] if wrapped else [file]
    result = cli("run", "-n", 1, *command)
    assert (result.returncode, result.stderr.count("restarting it")) == (128 + number, 3)
    assert f"killed by signal {number}" in result.stderr


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("for _ in range(3): step()\nopen('no such folder/model.pt', 'w')", 1),
        ("with optimizer:\n    for _ in range(3): step()\n    sys.exit(7)", 7),
        ("for _ in range(3): step()\n{}[0]", 137),
    ],
    ids=["below the loop", "exits", "is killed on its way out"],
)
def test_an_error_does_not_train_again(script, tmp_path, ending, code):
    last_act = "import atexit, os; atexit.register(os.kill, os.getpid(), 9)" * (code == 137)
    result = cli("run", "-n", 1, "--dir", "run", script(last_act + JOINING + ending))
    assert (result.returncode, exported(tmp_path / "run")["0"].item()) == (code, -3)


def test_the_others_go_on_after_a_worker_that_has_closed_raises(script, tmp_path):
    ending = """
while RANK and "closed its optimizers" not in open("run/logs/worker-0.log").read():
    time.sleep(0.01)
step()
optimizer.close()
raise KeyError(RANK)
"""
    result = cli("run", "--restarts", 1, "--dir", "run", script(JOINING + ending))
    assert (result.returncode, exported(tmp_path / "run")["0"].item()) == (1, -2)
    assert (result.stderr.count("Traceback"), result.stderr.count("restarting")) == (1, 0)
    assert "worker 1 raised at the same line as worker 0" in result.stderr


def test_a_traceback_that_a_worker_survives_is_shown_while_it_runs(script, tmp_path):
    file = script(START + "import traceback\ntry: {}[0]\nexcept KeyError: traceback.print_exc()\nwait_for('seen')")
    with open("errors", "w") as errors, subprocess.Popen([*HOGWILD, "run", "-n", "1", file], stderr=errors) as run:
        try:
            wait_until(lambda: "[0] KeyError" in (tmp_path / "errors").read_text())
        finally:
            (tmp_path / "seen").touch()
        assert run.wait(60) == 0
