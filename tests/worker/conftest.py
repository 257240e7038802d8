import contextlib
import tempfile

import pytest
import safetensors.torch
import torch
from support import ServerProcess
from workers import KINDS, Worker

from hogwild._saved.export import export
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
def server(_own_environment):
    """Forked, which is quicker than `hogwild.Server`. It is killed at the end, so its memory has a folder to itself."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as shm:
        server = ServerProcess(bind=f"ipc://{folder}/socket")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HOGWILD_SHM_DIR", shm)
            server.start()
        yield server
        server.discard()


@pytest.fixture
def saving_server(serve):
    """One with a folder, for this test alone, since a checkpoint takes longer the more models there are."""
    return serve()


@pytest.fixture
def at(at, request):
    """On the `saving_server`, if the test has one."""
    is_saving = "saving_server" in request.fixturenames
    return at | {"address": request.getfixturevalue("saving_server").address} if is_saving else at


@pytest.fixture
def exported(saving_server, at, tmp_path):
    """What `hogwild export` would write."""

    def exported(*names, suffix=".pt", which=None):
        queries.checkpoint(saving_server.address, 60)
        export(saving_server.directory, file := tmp_path / f"model{suffix}", names or [at["name"]], which)
        return torch.load(file) if suffix == ".pt" else safetensors.torch.load_file(file)

    return exported
