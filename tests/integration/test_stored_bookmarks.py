"""Runs that commit b4c6283 stored in the middle of an epoch go on to where the framework alone ends."""

import pytest
from released import frameworks
from released.stored import Stored
from support import assert_same

from hogwild.lightning import HogwildStrategy
from hogwild.transformers import Trainer

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("name", ["lightning", "transformers"])
def test_it_resumes_from_its_bookmark(name, serve, tmp_path):
    server = serve(directory=Stored(tmp_path).run)
    at = {"address": server.address, "name": name}
    if name == "lightning":
        ours, theirs = frameworks.with_lightning(tmp_path, HogwildStrategy(**at)), frameworks.with_lightning(tmp_path)
    else:
        ours, theirs = frameworks.with_transformers(tmp_path, Trainer, **at), frameworks.with_transformers(tmp_path)
    assert_same(ours, theirs, rtol=1e-4, atol=1e-5)
    assert server.model(name)["version"] == 12
