import collections
import gc
import itertools
import os
import secrets
import shutil
import signal
import tempfile
import textwrap
import zlib
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import ServerProcess, wait_until

import hogwild
from hogwild.engine.calls import cpu, everything
from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.push import KERNELS
from hogwild.worker.optim import lifetime

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_numbers = itertools.count()
TRANSPORTS = ["wire", "shm", "direct", "journaled"]
NOT_SAMPLED = "every_transport", "long", "integration", "launchers", "ray", "network"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out slow tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "every_transport: `make test` runs it on all four transports, not just on two")
    config.addinivalue_line("filterwarnings", "error::hogwild.HogwildWarning")
    config.addinivalue_line("filterwarnings", "error:(?s).*HogwildWarning:pytest.PytestUnraisableExceptionWarning")


def pytest_sessionstart(session):
    """Compiling would show in what commands print, and in how long they take."""
    flags = (True, True), (True, False), (False, False)
    pushes = [Unit("push", rule, *pair) for pair in flags for rule in KERNELS]
    everything.compile_all([*pushes, *everything.BESIDE_PUSH], [cpu.level()])


def _is_slow(item):
    return bool(item.get_closest_marker("slow")) or "serve" in item.fixturenames


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    """`make test` runs two cases of each test, or one if it is slow, and `make test-long` runs the rest."""
    cases = collections.defaultdict(list)
    for item in items:
        if not any(map(item.get_closest_marker, NOT_SAMPLED)):
            cases[item.nodeid.partition("[")[0]].append(item)
    for own in cases.values():
        for item in sorted(own, key=lambda item: zlib.crc32(item.name.encode()))[1 if _is_slow(own[0]) else 2 :]:
            item.add_marker(pytest.mark.long)
    if config.getoption("--quick"):
        slow = {item for item in items if _is_slow(item)}
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(scope="session", autouse=True)
def _own_environment():
    """Keeps the tests off any real run's server, secret and shared memory."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        for name in [name for name in os.environ if name.startswith("HOGWILD_")]:
            patch.delenv(name)
        patch.setenv("HOGWILD_SHM_DIR", folder)
        # A shell ignores Ctrl-C in background jobs, and the commands that tests interrupt would inherit that.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        torch.set_num_threads(2)  # so that large pushes are split into lanes on any machine
        yield


@pytest.fixture(autouse=True)
def _quick_collections():
    """Workers call the collector, and search its objects. With all of torch among those, that takes 0.3 s a time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def server(_own_environment):
    with hogwild.Server() as server:
        yield server


@pytest.fixture
def at(server):
    """Keywords for a model of this test's own on the shared server."""
    return {"address": server.address, "name": f"model-{next(_numbers)}"}


@pytest.fixture(params=TRANSPORTS)
def via(request, at):
    """The same, over each transport."""
    return at | {"transport": request.param}


@pytest.fixture(params=["plain", "secret"])
def any_socket(request, monkeypatch):
    """For the servers that this test starts: plain sockets, then encrypted ones."""
    if request.param == "secret":
        monkeypatch.setenv("HOGWILD_SECRET", secrets.token_hex(32))


@pytest.fixture
def shm(monkeypatch):
    """An empty folder of shared memory for the servers that this test starts."""
    folder = Path(tempfile.mkdtemp(dir="/dev/shm"))
    monkeypatch.setenv("HOGWILD_SHM_DIR", str(folder))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def script(tmp_path, shm, monkeypatch):
    """Writes one, in the current folder. Afterwards, checks that its servers have freed their memory."""
    monkeypatch.chdir(tmp_path)

    def write(text):
        (tmp_path / "my script.py").write_text(textwrap.dedent(text))
        return tmp_path / "my script.py"

    yield write
    wait_until(lambda: not list(shm.iterdir()))


@pytest.fixture
def serve(tmp_path, shm):
    """Starts `hogwild serve` processes, and ends them afterwards."""
    started = []

    def serve(*flags, **options):
        options.setdefault("directory", tmp_path / f"run-{len(started)}")
        started.append(ServerProcess(*flags, **options))
        return started[-1].start()

    yield serve
    try:
        # An optimizer left open would close during a later test, and might find that test's server on its port.
        lifetime.close_all(failed=True)
    finally:
        for process in started:
            process.discard()


@pytest.fixture(scope="session")
def shards(_own_environment):
    with hogwild.Server() as first, hogwild.Server() as second, hogwild.Server() as third:
        yield [first.address, second.address, third.address]
