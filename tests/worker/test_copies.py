"""Pickles and copies of a model that is being trained have no trace of hogwild."""

import copy
import io
import pickle

import pytest
import torch
from support import assert_identical, batch, mlp, train, values
from torch import nn


class Recurrent(nn.Module):
    """An RNN has its own way of being pickled."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 4)

    def forward(self, x):
        return self.lstm(x)[0]


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.bag = nn.Embedding(9, 5, sparse=True), nn.EmbeddingBag(9, 5, sparse=True)
        self.head = nn.Linear(5, 1)

    def forward(self, x):
        ids = x.argsort(1)
        return self.head(self.table(ids[:, 0]) + self.bag(ids))


MODELS = {"dense": lambda: nn.Sequential(nn.BatchNorm1d(5), mlp()), "recurrent": Recurrent, "sparse": Lookup}


@pytest.fixture(params=MODELS)
def make(request):
    return MODELS[request.param]


@pytest.fixture
def worker(team, make):
    """One of three, so that it has every hook that there is."""
    workers = team(3, make, begun=False, staleness=None, lr=0.01)
    for worker in workers * 3:
        train(worker.model, worker.optimizer, steps=[0])
    return worker


def outline(model):
    """The attributes of each part and of each parameter, and the sizes of those that are dicts, as hooks are."""
    return [
        (type(each), {name: (len(value), type(value), dict(getattr(value, "__dict__", {}))) if isinstance(value, dict)
                      else None for name, value in vars(each).items()})
        for each in (*model.modules(), *model.parameters())
    ]  # fmt: skip


def test_a_saved_model_loads_safely_given_only_its_own_classes(worker, make):
    torch.save(worker.model, file := io.BytesIO())
    assert b"hogwild" not in file.getvalue()
    with torch.serialization.safe_globals([type(part) for part in make().modules()]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_identical(values(loaded), values(worker.model))
    assert_identical(loaded.eval()(batch(0)), worker.model.eval()(batch(0)))


def test_a_saved_state_dict_has_only_plain_tensors(worker):
    torch.save(worker.model.state_dict(keep_vars=True), file := io.BytesIO())
    assert_identical(dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True)), values(worker.model))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_copy_is_like_that_of_a_model_that_never_met_hogwild(worker, make, duplicate):
    made, shared = duplicate(worker.model), values(worker.shared())
    assert outline(made) == outline(duplicate(make()))
    made.load_state_dict(make().state_dict())
    train(made, torch.optim.SGD(made.parameters(), lr=1))
    assert_identical((values(worker.model), values(worker.shared())), (shared, shared))


def test_closing_leaves_nothing_in_the_model(worker, make):
    worker.session.close()
    assert outline(worker.model) == outline(make())


def note(module, *_):
    module.notes += 1


def test_a_copy_keeps_the_scripts_own_hooks(team):
    def make():
        model = mlp()
        model.notes = 0
        model.register_state_dict_pre_hook(note)
        model.register_load_state_dict_post_hook(note)
        model.register_forward_hook(note)
        return model

    for worker in team(3, make, begun=False, staleness=None, lr=0.01) * 3:
        train(worker.model, worker.optimizer, steps=[0])
    for made in (copy.deepcopy(worker.model), pickle.loads(pickle.dumps(worker.model))):
        made.notes = 0
        made.load_state_dict(made.state_dict())
        made(batch(0))
        assert made.notes == 3
