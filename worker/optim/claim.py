"""A launched worker's claim on its model, which keeps out jobs with other hyperparameters. See `server/claims.py`."""

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from hogwild.protocol import run_record
from hogwild.protocol.errors import HogwildError, MismatchError
from hogwild.protocol.messages import Claim
from hogwild.worker import job
from hogwild.worker.client.connection import Connection
from hogwild.worker.client.model import ModelClient
from hogwild.worker.discovery import hosting
from hogwild.worker.warn import failing_the_job

_REPEAT_SECONDS = 1.0


def _versions() -> dict[str, str]:
    cuda = {"cuda": torch.version.cuda} if torch.version.cuda else {}
    return run_record.own_versions() | {"torch": str(torch.__version__), "numpy": np.__version__} | cuda


class ModelClaim:
    def __init__(self, client: ModelClient, hyperparameters: Callable[[], dict[str, str]]) -> None:
        """Raises if another job has the model. It has its own connection, since a worker's may be idle for hours."""
        self._client = client
        self._thread: threading.Thread | None = None
        if not (id_ := hosting.id_on_server(here := job.current())):
            return
        self._message = Claim(
            model=client.name, job=id_, rank=here.rank, workers=here.workers,
            hyperparameters=hyperparameters(), versions=_versions(),
        )  # fmt: skip
        self._connection, self._released = Connection(client.endpoints[0], client.timeout), threading.Event()
        with contextlib.ExitStack() as undo:
            undo.callback(self._connection.close)
            self._connection.call(self._message)
            if folder := os.environ.get(run_record.VARIABLE):
                run_record.add_optimizer(Path(folder), self._message)
            self._thread = threading.Thread(target=self._repeat, name="hogwild-claim", daemon=True)
            self._thread.start()
            undo.pop_all()

    def _repeat(self) -> None:
        self._message.repeated = True
        with contextlib.closing(self._connection):
            while not self._released.wait(_REPEAT_SECONDS):
                try:
                    self._connection.call(self._message)
                except MismatchError as error:
                    self._client.failure = failing_the_job(f"while this worker was out of touch, {error}")
                    return
                except HogwildError:  # the worker's own requests report a lost server
                    continue

    def close(self) -> None:
        if self._thread:
            self._connection.cancelled = True
            self._released.set()
            if self._thread is not threading.current_thread():  # the collector may close an optimizer in any thread
                self._thread.join(_REPEAT_SECONDS)
