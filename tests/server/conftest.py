import contextlib
import copy

import pytest
from gates import Gate, in_servers, shorten_timers
from support import ServerProcess

import hogwild


def pytest_itemcollected(item):
    """Here one process stands for many workers, which come and go."""
    item.add_marker(pytest.mark.filterwarnings("ignore:.*an earlier optimizer"))


@pytest.fixture(autouse=True)
def _short_timers(request):
    """So that `make test` does not wait for a server's housekeeping. `long` tests have the real timers."""
    with contextlib.nullcontext() if request.node.get_closest_marker("long") else in_servers(shorten_timers):
        yield


@pytest.fixture(scope="module")
def server(_own_environment):
    """Forked, which takes a tenth of the time that a `hogwild.Server` does."""
    process = ServerProcess().start()
    yield process
    process.stop()
    process.discard()


@pytest.fixture
def gated(serve, tmp_path):
    """Starts a server with a `Gate`, and returns both. Started again, it has none."""

    def gated(owner, name, *flags, passes=0):
        gate = Gate(tmp_path, owner, name, passes)
        with in_servers(gate.install):
            return gate, serve(*flags)

    return gated


@pytest.fixture
def team():
    """Makes workers of one model, as (module, optimizer) pairs, and closes them afterwards."""
    with contextlib.ExitStack() as stack:

        def team(count, model, rule, at, **options):
            models = [copy.deepcopy(model) for _ in range(count)]
            return [(each, stack.enter_context(getattr(hogwild, rule)(each, **options, **at))) for each in models]

        yield team
