import pytest
import torch

from hogwild.worker.a3c.settings import resolve
from hogwild.worker.a3c.training import work


@pytest.fixture(autouse=True)
def threads_restored():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def address(server):
    return server.address


@pytest.fixture
def trained(address, request):
    """Trains one worker in this process. With one worker and a step budget, the outcome is reproducible."""

    def train(env, **given):
        settings = resolve({"env": env, "name": f"m{abs(hash(request.node.name))}", "envs": 16} | given)
        work(settings, address)
        return settings

    return train
