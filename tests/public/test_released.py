"""What each release promised: its files open, and its names and flags remain. test_stored.py has more files."""

import argparse
import json
import shutil

import pytest
import torch
from commands import cli
from released import recipes, surface
from released.recipes import ADAGRAD, ADAM, LATER_STEPS, SAVED_STEPS
from support import ROOT, assert_identical
from torch.testing import assert_close

import hogwild
from hogwild.worker.client.queries import status

DATA = ROOT / "tests/data/released"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Sparse invariant checks"),  # from torch's own Adagrad
]


@pytest.fixture
def seen():
    """What the released workers held."""
    return torch.load(DATA / "seen.pt")


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """A server on the released checkpoint, and the models' status before any test has trained them."""
    with hogwild.Server(shutil.copytree(DATA / "run", tmp_path_factory.mktemp("released") / "run")) as server:
        yield server.address, json.loads(cli("status", "--address", server.address, "--json").stdout)["models"]


def state_of(optimizer):
    return optimizer.state_dict()["state"]


def test_a_checkpoint_keeps_versions_reports_and_policies(resumed):
    _, models = resumed
    assert {name: (model["version"], model["staleness"]["policy"]) for name, model in models.items()} == {
        "dense": (5, "drop:7"),
        "tables": (5, "plain"),
    }
    dense = models["dense"]
    assert [dense["metrics"]["loss"][key] for key in ("count", "last", "mean")] == [3, 0.25, 1.75]
    assert (dense["counters"], dense["notes"]) == ({"steps": 640}, {"purpose": "a fixture"})


def test_a_checkpoints_dense_model_trains_on_as_in_torch(resumed, seen):
    model, twin = recipes.dense_model(), recipes.dense_model(torch.float32)
    theirs = torch.optim.Adam(twin.parameters(), **ADAM)
    recipes.train(twin, theirs, recipes.dense_backward, [*SAVED_STEPS, *LATER_STEPS])
    with hogwild.Adam(model, **ADAM, address=resumed[0], name="dense") as ours:
        assert_identical(model.state_dict(), seen["dense"])
        assert_identical(state_of(ours), seen["dense state"])
        assert [entry["step"] for entry in state_of(ours).values()] == [5, 5, 5, 5, 4]
        recipes.train(model, ours, recipes.dense_backward, LATER_STEPS)
        assert ours.version == 9
        assert_close(state_of(ours), state_of(theirs))
    twin[3].bfloat16()
    assert_close(model.state_dict(), twin.state_dict())


def test_a_checkpoints_tables_train_on_as_in_torch(resumed, seen):
    model, twin = torch.load(DATA / "tables.pt", weights_only=False), recipes.tables_model(seen["first rows"])
    theirs = torch.optim.Adagrad(twin.parameters(), **ADAGRAD)
    recipes.train(twin, theirs, recipes.tables_backward, SAVED_STEPS)
    with hogwild.Adagrad(model, **ADAGRAD, address=resumed[0], name="tables") as ours:
        assert_identical(recipes.tables_weights(model), seen["tables"])
        assert_close(recipes.tables_output(model, 3), recipes.tables_output(twin, 3))
        for each, optimizer in ((model, ours), (twin, theirs)):
            recipes.train(each, optimizer, recipes.tables_backward, LATER_STEPS)
        assert ours.version == 9
        assert_close(recipes.tables_weights(model), recipes.tables_weights(twin))  # so the sums and counts were kept
    assert status(resumed[0])["models"]["tables"]["staleness"]["policy"] == "plain"


def test_a_checkpoint_exports(seen, tmp_path):
    folder = shutil.copytree(DATA / "run", tmp_path / "run")
    assert cli("export", folder, tmp_path / "dense.pt", "--name", "dense").returncode == 0
    assert_identical(torch.load(tmp_path / "dense.pt"), dict(seen["dense"]))


def test_a_pickled_model_with_a_sparse_embedding_computes_and_trains(at):
    assert b"hogwild.worker.hooks\nHook" in (DATA / "sparse.pt").read_bytes()
    model, twin = torch.load(DATA / "sparse.pt", weights_only=False), recipes.sparse_model()
    recipes.train(twin, torch.optim.Adagrad(twin.parameters(), **ADAGRAD), recipes.sparse_backward, SAVED_STEPS)
    every = torch.arange(recipes.ROWS)
    assert_close(model(every), twin(every))
    with hogwild.SGD(model, lr=0.1, **at) as ours:
        recipes.train(model, ours, recipes.sparse_backward, LATER_STEPS)
    recipes.train(twin, torch.optim.SGD(twin.parameters(), lr=0.1), recipes.sparse_backward, LATER_STEPS)
    assert_close(model.state_dict(), twin.state_dict())


def test_pickled_tables_draw_the_same_rows_on_a_new_server_and_train(at, seen):
    model, twin = torch.load(DATA / "tables.pt", weights_only=False), recipes.tables_model(seen["first rows"])
    twin["head"].load_state_dict({name: seen["tables"][name] for name in ("weight", "bias")})
    with hogwild.SGD(model, lr=0.1, **at) as ours:
        assert_close(recipes.tables_weights(model), recipes.tables_weights(twin))
        for each, optimizer in ((model, ours), (twin, torch.optim.SGD(twin.parameters(), lr=0.1))):
            recipes.train(each, optimizer, recipes.tables_backward, LATER_STEPS)
        assert_close(recipes.tables_weights(model), recipes.tables_weights(twin))


@pytest.mark.parametrize("folder", [DATA, ROOT / "tests/data/b4c6283"], ids=lambda folder: folder.name)
def test_every_released_name_signature_and_flag_remains(folder):
    broken = surface.broken_promises(json.loads((folder / "surface.json").read_text()), surface.describe())
    assert broken == ["hogwild serve --checkpoint-every: default was 60, and is None"]  # the changelog has its step


def test_every_optimizer_accepts_the_options_that_it_declared(at):
    """The snapshot reads them from an annotation, which could outlive an option."""
    values = {
        "transport": "wire", "timeout": 30, "groups": None, "accumulate": 2, "clamp": (-1, 1), "clip_norm": 1,
        "staleness": "scale", "compress": "bfloat16", **at,
    }  # fmt: skip
    released = json.loads((DATA / "surface.json").read_text())
    for rule in ("SGD", "RMSprop", "Adagrad", "Adam", "AdamW", "SparseAdam"):
        assert {name for name, kind, *_ in released[f"hogwild.{rule}"]["parameters"] if kind == "OPTION"} == set(values)
        with getattr(hogwild, rule)(torch.nn.Linear(1, 1), **values | {"name": at["name"] + rule}) as optimizer:
            assert optimizer.transport == "wire"


@pytest.mark.parametrize(
    ("present", "complaint"),
    [
        (lambda a, b=1, c=2, new=0, *, d=3, newer=0: 0, None),
        (lambda a, b=1, *, d=3: 0, "c is gone"),
        (lambda a, b=1, c=2: 0, "d is gone"),
        (lambda a, c=2, b=1, *, d=3: 0, "b has moved"),
        (lambda a, new=0, b=1, c=2, *, d=3: 0, "b has moved"),
        (lambda a, b=1, *, c=2, d=3: 0, "c was POSITIONAL_OR_KEYWORD, and is KEYWORD_ONLY"),
        (lambda a, b=1, c=2, *, d=4: 0, "the default of d was 3"),
        (lambda a, b=1, c=2, *, d=3, new: 0, "new is now required"),
    ],
)
def test_the_comparison_lets_a_signature_only_grow(present, complaint):
    released = surface.describe_object("f", lambda a, b=1, c=2, *, d=3: 0)
    broken = surface.broken_promises(released, surface.describe_object("f", present))
    assert broken[:1] == ([f"f: {complaint}"] if complaint else [])


@pytest.mark.parametrize(
    ("present", "complaint"),
    [
        ({"a": {}, "b": {}, "c": {"nargs": "?"}, "--n": {"default": 1}, "--new": {}}, None),
        ({"a": {}, "b": {}}, "run --n is gone"),
        ({"b": {}, "a": {}, "--n": {"default": 1}}, "run: a has moved"),
        ({"a": {}, "b": {}, "--n": {"default": 2}}, "run --n: default was 1, and is 2"),
        ({"a": {}, "b": {}, "--n": {"default": 1, "required": True}}, "run: --n is now required"),
    ],
)
def test_the_comparison_lets_a_command_only_grow(present, complaint):
    def described(arguments):
        parser = argparse.ArgumentParser()
        for name, options in arguments.items():
            parser.add_argument(name, **options)
        return surface.describe_command("run", parser)

    broken = surface.broken_promises(described({"a": {}, "b": {}, "--n": {"default": 1}}), described(present))
    assert broken[:1] == ([complaint] if complaint else [])
