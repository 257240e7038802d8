"""An error that cannot reach the script still fails its process, with no launcher to see to that."""

import shutil
import subprocess
import sys
import textwrap

import pytest

UNSENT = {
    "a window": "optimizer = hogwild.SGD(model, accumulate=4, address=address, timeout=1)",
    "a round": "optimizer = torch.optim.SGD(model.parameters()); hogwild.LocalSteps(model, optimizer, **at)",
}
HEAD = """
import atexit, gc, multiprocessing, pathlib, shutil, sys
atexit.register(print, "cleaned up")
import hogwild, torch

def train(make):
    global optimizer, model
    model, at = torch.nn.Linear(1, 1), {"address": (address := server.address), "timeout": 1}
    exec(make, globals(), names := dict(locals()))
    optimizer = names["optimizer"]
    model(torch.ones(1)).backward()
    optimizer.step()
"""


def run(script, text):
    path = script(HEAD + textwrap.dedent(text))
    return subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=120)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "del optimizer, model; gc.collect()"], ids=["at exit", "collected"])
@pytest.mark.parametrize("unsent", UNSENT)
@pytest.mark.long
def test_steps_that_no_server_is_left_to_take(script, tmp_path, unsent, ending):
    result = run(
        script,
        f"""
        with hogwild.Server("run") as server:
            train({UNSENT[unsent]!r})
        {ending}
        (log := open("log", "w")).write("never closed")
        """,
    )
    assert (result.returncode, result.stdout) == (1, "cleaned up\n")
    assert "hogwild: error: this worker's last steps are lost. Close it before its server" in result.stderr
    assert (tmp_path / "log").read_text() == "never closed"


@pytest.mark.long
def test_the_same_in_a_forked_process(script):
    result = run(
        script,
        f"""
        def work():
            global server
            with hogwild.Server("run") as server:
                train({UNSENT["a window"]!r})
        (child := multiprocessing.get_context("fork").Process(target=work)).start()
        child.join(100)
        print(child.exitcode)
        """,
    )
    assert (result.returncode, result.stdout.split()[0]) == (0, "1")


@pytest.mark.long
def test_a_worker_that_has_sent_every_step_may_outlast_its_server(script):
    result = run(script, 'with hogwild.Server("run") as server: train("optimizer = hogwild.SGD(model, **at)")')
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.long
def test_a_last_save_that_fails(script, shm):
    result = run(
        script,
        """
        server = hogwild.Server("run")
        train("optimizer = hogwild.SGD(model, **at)")
        shutil.rmtree("run/checkpoints", ignore_errors=True)
        pathlib.Path("run/checkpoints").touch()
        """,
    )
    assert result.returncode == 1 and "hogwild: error: " in result.stderr
    for arena in shm.iterdir():  # which the server has kept for its next start
        shutil.rmtree(arena)
