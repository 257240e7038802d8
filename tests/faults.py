"""Killing a server while a worker steps."""

import concurrent.futures
import contextlib
import os
import random
import re
import signal
import threading
import time
import warnings

from support import process_state, wait_until

from hogwild.engine import layout
from hogwild.engine.memory import Mapping


def repaired_blocks(server):
    return sum(map(int, re.findall(r"repaired blocks: (\d+)", server.log)))


def step_through(faults, step):
    """Calls `step(n)` over and over while `faults(took)` runs, where `took()` waits for a step. Returns the count."""
    steps = 0

    def took():
        before = steps
        wait_until(lambda: steps > before or failed.is_set())
        assert not failed.is_set()

    failed = threading.Event()
    with concurrent.futures.ThreadPoolExecutor(1) as thread, warnings.catch_warnings():
        warnings.simplefilter("error")  # nothing may be reported lost
        fault = thread.submit(faults, took)
        try:
            while not fault.done():
                step(steps)
                steps += 1
        except BaseException:
            failed.set()
            raise
        fault.result()
    return steps


def _pause_when(condition, pid, seconds):
    """False, with the process running, if the time is up first."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if condition():
            os.kill(pid, signal.SIGSTOP)
            while process_state(pid) != "T":
                assert time.monotonic() < deadline + 60
                time.sleep(0.0002)
            if condition():
                return True
            os.kill(pid, signal.SIGCONT)
        time.sleep(0.0001)  # spinning would keep the interpreter from the thread that steps
    return False


def _stop_in(lanes, pid, seconds):
    return _pause_when(lambda: any(lane[layout.POSITION] & 1 for lane in lanes), pid, seconds)


def pause_server_in_an_edit(server, seconds):
    folders = list(server.arena.glob("model-*"))
    return _pause_when(
        lambda: any("redo-" in " ".join(os.listdir(each)) for each in folders), server.process.pid, seconds
    )


def pause_server_in_a_block(server):
    journals = wait_until(lambda: list(server.arena.glob("*/journal-*")))
    assert _stop_in([Mapping(min(journals)).bytes.data.cast("q")], server.process.pid, 60)


def pause_server_in_any_block(server, seconds):
    lanes = []
    for journal in server.arena.glob("*/journal-*"):
        with contextlib.suppress(OSError):  # it is just coming or going
            lanes.append(Mapping(journal).bytes.data.cast("q"))
    return _stop_in(lanes, server.process.pid, seconds)


def stop_in_a_block(server, pid, seconds=60):
    """Pauses a `journaled` worker in the middle of a block. False, with it running, if the time is up first."""
    arena, lanes = server.arena, []
    for control in arena.glob("*/control"):
        labels = Mapping(control).bytes[8 * layout.LABELS :].reshape(-1, 8 * layout.LABEL_WORDS)
        for journal in control.parent.glob("journal-*"):
            if bytes(labels[int(journal.name.split("-")[1])]).rstrip(b"\0").endswith(b":%d" % pid):
                with contextlib.suppress(OSError):  # it is just coming or going
                    lanes.append(Mapping(journal).bytes.data.cast("q"))
    return _stop_in(lanes, pid, seconds)


def kills(server, at_random, blocks):
    """After the random kills come aimed ones, if too few have landed inside a block."""

    def faults(took):
        chance, count = random.Random(0), 0
        while count < at_random or repaired_blocks(server) < blocks:
            if count % 4 or count >= at_random:  # else the kill may land in the retry
                took()
            if count < at_random:
                time.sleep(chance.uniform(0, 0.03))
            else:
                pause_server_in_a_block(server)
            server.kill()
            server.start()
            count += 1

    return faults
