import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import ServerProcess
from workers import KINDS, Worker

from hogwild import _export
from hogwild.worker.client import queries


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def team(kind, at):
    """Makes workers of one shared model, each with a module from `make`, and closes them afterwards."""
    with contextlib.ExitStack() as stack:

        def team(count, make, at=at, begun=True, **options):
            """If they have `begun`, each has made a step with gradients of zero."""
            workers = []
            for _ in range(count):
                workers.append(Worker(kind, make(), at, **options))
                stack.enter_context(workers[-1].session)
            for worker in workers if begun else ():
                worker.step()
            return workers

        yield team


@pytest.fixture(params=["one server", "shards"])
def anywhere(request, at):
    return at if request.param == "one server" else at | {"address": ",".join(request.getfixturevalue("shards"))}


@pytest.fixture(scope="module")
def start_server(_own_environment):
    """Forks one that lasts as long as its file's tests, which is quicker than `hogwild.Server`."""
    with contextlib.ExitStack() as stack:

        def start(saves=False):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            server = ServerProcess(directory=folder / "run" if saves else None, bind=f"ipc://{folder}/socket")
            stack.callback(discard, server, shm := tempfile.mkdtemp(dir=os.environ["HOGWILD_SHM_DIR"]))
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("HOGWILD_SHM_DIR", shm)
                return server.start()

        def discard(server, shm):
            server.discard()
            shutil.rmtree(shm)

        yield start


@pytest.fixture(scope="module")
def server(start_server):
    return start_server()


@pytest.fixture
def exported(server, at, tmp_path):
    """What `hogwild export` would write, for a file whose `server` saves."""

    def exported(*names, suffix=".pt", which=None):
        queries.checkpoint(server.address, 60)
        _export.export(server.directory, file := tmp_path / f"model{suffix}", names or [at["name"]], which)
        return torch.load(file) if suffix == ".pt" else safetensors.torch.load_file(file)

    return exported
