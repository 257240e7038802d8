"""The progress that `hogwild run` shows."""

import contextlib
import os
import pty
import re
import select
import sys
import threading
from unittest import mock

import pytest

from hogwild._cli import progress
from hogwild._launch import terminal
from hogwild._launch.processes import launch


def model(done, epoch=0, job="ours"):
    return {
        "jobs": [job],
        "progress": {"epoch": epoch, "batches": 200, "done": done, "rate": 50.0, "seconds_left": 3.0},
    }


def screen_after(sent):
    """The lines that a terminal shows, given that the only movement is a return, and the only erasing is of a line."""
    plain = re.sub(r"\x1b\[(\?7[hl]|[\d;]*m)", "", sent)
    return [line.rpartition("\r\x1b[K")[2] for line in plain.split("\r\n")]


def test_on_a_terminal_the_bar_stays_below_whole_lines_and_is_removed_at_the_end(monkeypatch):
    screen, device = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with open(device, "w", encoding="utf-8") as file, mock.patch.multiple(sys, stdout=file, stderr=file):
        with contextlib.closing(progress.JobProgress("ours")) as bar:
            bar.show({"default": model(50)})
            terminal.write("[0] first", "stdout")
            bar.show({"done": model(200), "\x1b[2J": model(100), "theirs": model(1, job="another")})
            terminal.write("[1] second", "stderr")
        terminal.write("end")
        sent = b""
        while not sent.endswith(b"end\r\n"):
            assert select.select([screen], [], [], 30)[0]
            sent += os.read(screen, 65536)
    os.close(screen)
    assert screen_after(sent.decode()) == ["[0] first", "[1] second", "end", ""]
    _, below_first, below_second, _ = sent.decode().split("\r\n")
    assert "━" in below_first and "epoch 1, 50 of 200 batches, 50.0 a second, 3 s left" in below_first
    assert "\\x1b[2J: epoch 1, 100 of 200" in below_second


def test_elsewhere_many_short_epochs_give_one_plain_line(capsys, monkeypatch):
    epochs = iter(range(1000))
    monkeypatch.setattr(progress, "status", lambda *_: {"models": {"default": model(7, next(epochs))}})
    monkeypatch.setattr(progress, "_ASK_SECONDS", 0)
    lines = progress.JobProgress("ours")
    for _ in range(1000):
        lines("unused")
    assert capsys.readouterr().err == "hogwild: epoch 1, 7 of 200 batches, 50.0 a second, 3 s left\n"


@pytest.mark.parametrize(
    ("figures", "text"),
    [
        ({"batches": 0, "done": 0, "rate": 0.0, "seconds_left": None}, "epoch 1, 0 of 0 batches"),
        ({"batches": 9, "done": 1, "rate": 0.001, "seconds_left": 8000}, "0.001 a second, 2.2 h left"),
    ],
)
def test_an_unknown_or_a_slow_rate(figures, text):
    assert progress.describe({"epoch": 0} | figures).endswith(text)


@pytest.mark.long
def test_a_watcher_that_is_stuck_does_not_delay_a_restart(tmp_path):
    restarted, seen = tmp_path / "restarted", []

    def watch(*_):
        for _ in range(6000):
            if restarted.exists():
                break
            threading.Event().wait(0.01)
        seen.append(restarted.exists())

    command = ["sh", "-c", '[ $HOGWILD_RESTARTS = 0 ] && kill -9 $$; touch "$0"', str(restarted)]
    assert launch(command, 1, address=f"ipc://{tmp_path}/no-server", watch=watch) == 0
    assert seen and all(seen)
