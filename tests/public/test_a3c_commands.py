"""`hogwild a3c` and `hogwild eval`, as real processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest
from a3c_worlds import Cue, Narrow

import hogwild
from hogwild import a3c
from hogwild._saved.export import state_dict
from hogwild._saved.reading import read_model
from hogwild.worker.client.queries import status

pytestmark = pytest.mark.slow

HOGWILD = str(Path(sys.executable).with_name("hogwild"))
PATIENCE = 120


@contextlib.contextmanager
def starter(folder):
    """Starts commands in `folder` as a terminal would, each in a process group of its own."""
    started = []

    def start(*command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(list(map(str, command)), cwd=folder, start_new_session=True, **pipes))
        return started[-1]

    try:
        yield start
    finally:
        for process in started:
            if process.poll() is None:
                process.terminate()
                process.communicate(timeout=PATIENCE)


@pytest.fixture
def start(tmp_path):
    with starter(tmp_path) as start:
        yield start


def result_of(process):
    output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, output + errors
    assert "\x1b" not in output  # a log gets plain lines
    return json.loads(output.splitlines()[-1])


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def processes_in(folder):
    """Every live process whose working directory is `folder`."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with contextlib.suppress(OSError):
            if link.readlink() == folder.resolve():
                found.append(link.parent.name)
    return found


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    """The result and the folder of one run."""
    place = tmp_path_factory.mktemp("cartpole")
    with starter(place) as start:
        result = result_of(start(HOGWILD, "a3c", "--env", "CartPole-v1", "--workers", 2, "--json"))
    (folder,) = (place / "runs").iterdir()
    return result, folder


@pytest.mark.long
def test_cartpole_is_solved_saved_and_played(cartpole, start):
    result, folder = cartpole
    assert result["solved"] and result["mean_return"] >= 475
    assert result["steps"] >= 475 * 100 and result["seconds"] > 0
    played = result_of(start(HOGWILD, "eval", folder, "--episodes", 20, "--json"))
    assert len(played["returns"]) == 20
    assert played["mean_return"] > 150  # an untrained agent gets about 22


def test_a_saved_agent_is_filmed(request, tmp_path):
    pytest.importorskip("pygame")
    pytest.importorskip("imageio_ffmpeg")
    imageio = pytest.importorskip("imageio.v2")
    _, folder = request.getfixturevalue("cartpole")  # only now, so that a skip trains nothing
    filmed = a3c.evaluate(folder, episodes=1, video=tmp_path / "pole.mp4")
    with imageio.get_reader(tmp_path / "pole.mp4") as video:
        assert video.count_frames() == filmed.mean_return  # a point and a frame for each step


@pytest.mark.long
def test_ctrl_c_leaves_no_process_and_the_same_folder_resumes(start, tmp_path):
    (tmp_path / "mine.toml").write_text('env = "CartPole-v1"\nhidden = 24\nsteps = 1e12\nlr = 1\n')
    run = start(HOGWILD, "a3c", "--config", "mine.toml", "--lr", "1e-3", "--dir", "run")
    wait_until((tmp_path / "run" / "progress.csv").exists)
    assert len(processes_in(tmp_path)) >= 4  # the launcher, the server and two workers
    os.killpg(run.pid, signal.SIGINT)
    output, errors = run.communicate(timeout=PATIENCE)
    assert run.returncode == 130
    assert "Traceback" not in output + errors
    assert processes_in(tmp_path) == []

    before = read_model(tmp_path / "run")
    budget = before.counters["steps"] + 2000
    result = result_of(start(HOGWILD, "a3c", "--dir", "run", "--steps", budget, "--workers", 1, "--json"))
    assert budget <= result["steps"] < budget + 1000
    assert 0 < read_model(tmp_path / "run").version - before.version < 20
    saved = tomllib.loads((tmp_path / "run" / "settings.toml").read_text())
    assert (saved["hidden"], saved["lr"], saved["steps"]) == (24, 1e-3, budget)


@pytest.mark.long
def test_one_launchers_target_stops_another_launchers_workers(start, tmp_path):
    with hogwild.Server() as server:
        join = (HOGWILD, "a3c", "--env", "CartPole-v1", "--workers", 1, "--address", server.address, "--json")
        endless = start(*join, "--steps", "1e12")
        wait_until(lambda: status(server.address)["models"].get("default", {}).get("version"))
        assert result_of(start(*join, "--steps", "1e12", "--target-return", 5))["solved"]
        assert result_of(endless)["steps"] == status(server.address)["models"]["default"]["counters"]["steps"]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.long
def test_python_classes_train_and_their_statistics_are_saved(tmp_path):
    result = a3c.train(Cue, network=Narrow, dir=tmp_path, target_return=0.9, quiet=True)
    assert result.solved
    weights = state_dict(read_model(tmp_path))
    assert weights["network.0.weight"].shape == (11, 2)
    assert weights["observation_moments.0.mean"].tolist() == pytest.approx([1000.25, 7], abs=0.1)
    assert a3c.evaluate(tmp_path, episodes=30, greedy=True).mean_return == 1  # hopeless without the statistics


def test_a_script_with_no_main_guard_is_told_so(start, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import gymnasium\nfrom hogwild import a3c\ndef make(): return gymnasium.make('CartPole-v1')\na3c.train(make)\n"
    )
    assert 'if __name__ == "__main__"' in start(sys.executable, "mine.py").communicate(timeout=PATIENCE)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a3c", "--env", "Nonsense-v0"], "unknown environment 'Nonsense-v0'"),
        (["a3c", "--env", "CartPole-v1", "--steps", "many"], "steps = 'many'"),
        (["eval", "nowhere"], "nowhere"),
    ],
)
def test_a_mistake_gets_one_line(start, tmp_path, arguments, message):
    run = start(HOGWILD, *arguments)
    output, errors = run.communicate(timeout=PATIENCE)
    (line,) = (output + errors).splitlines()
    assert run.returncode != 0 and message in line
    assert list(tmp_path.iterdir()) == []
