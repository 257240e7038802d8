"""`hogwild` commands with no new interpreter, which would take longer to start than most of them take to run."""

import contextlib
import io
import logging
import subprocess
import tempfile
import threading
from pathlib import Path
from unittest import mock

import safetensors.torch
from forked import Forked

from hogwild._cli import main


class _OwnOutput(io.StringIO):
    """Leaves out other threads', such as the log of a `hogwild.Server`."""

    def __init__(self):
        super().__init__()
        self._thread = threading.current_thread()

    def write(self, text):
        return super().write(text) if threading.current_thread() is self._thread else len(text)


def cli(*arguments):
    """In this process. For the commands that only ask a server, or work on a run's folder."""
    log, output, errors = logging.getLogger("hogwild"), _OwnOutput(), _OwnOutput()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(log, handlers=[], propagate=False))
        stack.callback(log.setLevel, log.level)
        stack.enter_context(contextlib.redirect_stdout(output))
        stack.enter_context(contextlib.redirect_stderr(errors))
        code = main(list(map(str, arguments)))
    return subprocess.CompletedProcess(arguments, code, output.getvalue(), errors.getvalue())


def exported(directory, *flags):
    with tempfile.TemporaryDirectory() as folder:
        result = cli("export", directory, file := Path(folder, "out.safetensors"), *flags)
        assert result.returncode == 0, result.stderr
        return dict(sorted(safetensors.torch.load(file.read_bytes()).items()))


def refusal_to_serve(*flags):
    """The one line that `hogwild serve` prints as it fails to start."""
    with tempfile.NamedTemporaryFile("r") as log:
        server = Forked(["serve", *map(str, flags)], log.name)
        try:
            assert server.wait(60) != 0
        finally:
            server.kill()
        (line,) = log.read().splitlines()
    return line
