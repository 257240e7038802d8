"""What the framework tests' workers do to themselves and their server."""

import json
import os
import signal
from pathlib import Path

from support import wait_until

import hogwild
from hogwild.worker.client.queries import status


class Crash(Exception):
    pass


def first_time(folder, event):
    try:
        Path(folder, event).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def kill_at(step, folder, worker, worker_step, server_step):
    """Once each in a run. The files that it leaves show that both happened."""
    if hogwild.rank() == worker and step >= worker_step and first_time(folder, "killed-worker"):
        os.kill(os.getpid(), signal.SIGKILL)
    if hogwild.rank() != worker and step >= server_step and first_time(folder, "killed-server"):
        os.kill(status(os.environ["HOGWILD_ADDRESS"], 30)["servers"][0]["pid"], signal.SIGKILL)


def line_up(folder):
    """Waits until every worker has called it, so that a slow start leaves none without batches."""
    Path(folder, f"ready-{hogwild.rank()}").touch()
    wait_until(lambda: len(list(Path(folder).glob("ready-*"))) == hogwild.workers(), 120)


def record(folder, value):
    """Outlives a kill."""
    with Path(folder, f"seen-{hogwild.rank()}").open("a") as file:
        print(json.dumps(value), file=file)


def recorded(folder, rank):
    file = Path(folder, f"seen-{rank}")
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
