"""Builds the compose cluster, trains, scales up, kills the server and a worker, and checks the outcome.

`make test-compose` runs this. It needs only Docker and the standard library.
"""

import json
import os
import subprocess
import tempfile
import time
import zipfile
from pathlib import Path

COMPOSE = ["docker", "compose", "--project-name", f"hogwild-test-{os.getpid()}"]
STEPS = 1_500_000  # long enough to interfere with


def run(*command, check=True):
    result = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True, timeout=1800)
    assert not (check and result.returncode), f"{command}: {result.stdout}{result.stderr}"
    return result.stdout


def wait_until(condition, seconds=900):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out waiting"
        time.sleep(1)
    return result


def containers(service):
    return json.loads(run("docker", "inspect", *run(*COMPOSE, "ps", "--all", "--quiet", service).split()))


def model_with(workers, version=0):
    output = run(*COMPOSE, "exec", "-T", "server", "hogwild", "status", "--json", check=False)
    model = json.loads(output)["models"].get("default") if output else None
    training = [worker for worker in model["workers"] if worker["pushes"]] if model else []
    return model if len(training) == workers and model["version"] > version else None


def kill_main_process(container):
    """From inside, since `docker kill` tells Docker not to restart it."""
    run("docker", "exec", container["Id"], "sh", "-c", "kill -9 $(cat /proc/1/task/1/children)", check=False)


def wait_for_the_end():
    wait_until(lambda: containers("server")[0]["State"]["Status"] == "exited")
    (server,), workers = containers("server"), containers("worker")
    assert [(each["State"]["Status"], each["State"]["ExitCode"]) for each in (server, *workers)] == [("exited", 0)] * (
        1 + len(workers)
    )
    assert all(worker["State"]["FinishedAt"] < server["State"]["FinishedAt"] for worker in workers)
    return server, workers


def on_the_result(*command):
    return run(*COMPOSE, "run", "--rm", "--no-deps", "-T", "server", *command)


def check_the_defaults():
    run(*COMPOSE, "up", "--build", "--detach")
    assert len(wait_for_the_end()[1]) == 2
    assert "Solved" in run(*COMPOSE, "logs", "worker")
    assert "compiling" not in run(*COMPOSE, "logs")
    assert on_the_result("python", "-c", "import os, torch; print(os.getuid(), torch.version.cuda)").split() == [
        "1000",
        "None",
    ]
    print("the default task was solved, and every container exited 0, the server last")


def check_faults():
    os.environ["HOGWILD_FLAGS"] = (
        f"--steps {STEPS} --lr 1e-3"  # at the preset's rate it may collapse, long after solving
    )
    run(*COMPOSE, "up", "--detach")
    wait_until(lambda: model_with(2))
    run(*COMPOSE, "up", "--detach", "--no-recreate", "--scale", "worker=3")
    before = wait_until(lambda: model_with(3))
    assert {worker["transport"] for worker in before["workers"]} == {"journaled"}
    assert len({worker["number"] for worker in before["workers"]}) == 3  # which their seeds come from
    kill_main_process(containers("server")[0])
    wait_until(lambda: containers("server")[0]["RestartCount"] == 1)
    wait_until(lambda: model_with(3, before["version"]))
    kill_main_process(containers("worker")[0])
    server, workers = wait_for_the_end()
    assert sorted(worker["RestartCount"] for worker in workers) == [0, 0, 1]
    assert not server["NetworkSettings"]["Ports"]
    logs = run(*COMPOSE, "logs")
    assert "reattached model" in logs
    assert "were lost" not in logs
    played = json.loads(on_the_result("hogwild", "eval", "/data", "--episodes", "20", "--json").splitlines()[-1])
    assert played["mean_return"] > 200
    on_the_result("hogwild", "export", "/data", "/data/model.pt")
    with tempfile.TemporaryDirectory() as folder:
        run(*COMPOSE, "cp", "server:/data/model.pt", folder)
        assert zipfile.is_zipfile(Path(folder) / "model.pt")
    print(f"scaled to 3 workers, survived both kills with nothing lost, and scores {played['mean_return']:.0f}")


def check_own_script():
    os.environ["HOGWILD_COMMAND"] = "python /scripts/classifier.py"
    run(*COMPOSE, "up", "--detach")
    wait_until(lambda: all(worker["State"]["Status"] == "exited" for worker in containers("worker")))
    assert (
        run(*COMPOSE, "logs", "worker").count("epoch 5: accuracy 0.9")
        + run(*COMPOSE, "logs", "worker").count("epoch 5: accuracy 1.0")
        == 2
    )
    run(*COMPOSE, "stop")
    assert containers("server")[0]["State"]["ExitCode"] == 0
    print("a script of one's own trained")


if __name__ == "__main__":
    for check in (check_the_defaults, check_faults, check_own_script):
        try:
            check()
        except BaseException:
            print(run(*COMPOSE, "logs", "--tail", "30", check=False))
            raise
        finally:
            run(*COMPOSE, "down", "--volumes", check=False)
