"""What commit b4c6283 stored opens whole, exports, and trains on as it would have in torch."""

import contextlib
import copy
import io
import json

import pytest
import torch
from commands import cli, exported
from released import recipes
from released.recipes import ADAGRAD, ADAM, KEYS, LATER_STEPS, ROW_WISE, ROWS, SAVED_STEPS, SGD, dense_backward, train
from released.stored import Stored
from support import RawClient, assert_identical, assert_same
from tables import RowWiseAdagrad, rows_of
from torch.testing import assert_close

import hogwild
from hogwild import a3c
from hogwild._frameworks import bookmarks
from hogwild.protocol.epochs import new_epoch
from hogwild.worker.client.queries import status

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Sparse invariant checks"),  # from torch's own Adagrad
    pytest.mark.filterwarnings("ignore:.*an earlier optimizer"),  # another test's, on another copy of the run
]
ALL_STEPS = [*SAVED_STEPS, *LATER_STEPS]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """No test changes it."""
    return Stored(tmp_path_factory.mktemp("stored"))


@pytest.fixture(scope="module")
def resumed(tmp_path_factory, _own_environment):
    """A server on the run, and the models' status at its start. Each model is trained by one test at most."""
    with hogwild.Server(Stored(tmp_path_factory.mktemp("resumed")).run) as server:
        yield server.address, status(server.address)["models"]


def state_of(optimizer):
    return optimizer.state_dict()["state"]


def assert_as_seen(model, optimizer, seen):
    assert_identical({"weights": dict(model.state_dict()), "state": state_of(optimizer)}, seen)


def trained_twin(model, rule, backward, steps=ALL_STEPS, **options):
    train(model, optimizer := getattr(torch.optim, rule)(model.parameters(), **options), backward, steps)
    return model, optimizer


# Runs.


def test_versions_policies_reports_and_tags_are_kept(resumed, stored):
    _, models = resumed
    versions = dict.fromkeys(["auto", "plain", "bare", "body", "head", "keyed"], 5)
    versions |= {"local": 3, "outer": 3, "lightning": 6, "transformers": 6}
    assert {name: model["version"] for name, model in models.items()} == versions
    policies = dict.fromkeys(models, "plain") | dict.fromkeys(["auto", "lightning", "transformers"], "auto")
    assert {name: model["staleness"]["policy"] for name, model in models.items()} == policies
    auto = models["auto"]
    assert (auto["counters"], auto["notes"], auto["metrics"]["score"]["mean"]) == ({"games": 3}, {"phase": "one"}, 2.5)
    listed = json.loads(cli("checkpoints", stored.run, "--json").stdout)
    assert [(each["number"], each["tag"]) for each in listed] == [
        (1, "best"),
        (6, "best"),
        (7, None),
        (8, None),
        (9, None),
    ]


def test_a_model_under_auto_trains_on(resumed, stored):
    twin, theirs = trained_twin(recipes.float32_model(), "Adam", dense_backward, **ADAM)
    with hogwild.Adam(model := recipes.dense_model(), **ADAM, address=resumed[0], name="auto") as ours:
        assert_as_seen(model, ours, stored.seen["auto"])
        train(model, ours, dense_backward, LATER_STEPS)
        assert_close(state_of(ours), state_of(theirs))
        assert status(resumed[0])["models"]["auto"]["staleness"]["policy"] == "auto"
    twin[3].bfloat16()
    assert_same(model, twin)


def test_a_plain_model_with_a_frozen_layer_a_renamed_one_and_extra_state_trains_on(stored, serve, tmp_path):
    twin, theirs = trained_twin(recipes.varied_model(), "SGD", recipes.varied_backward, SAVED_STEPS[:2], **SGD)
    train(recipes.prune_first_row(twin), theirs, recipes.varied_backward, ALL_STEPS[2:])
    server, model, reader = serve(directory=Stored(tmp_path).run), recipes.varied_model(), recipes.varied_model()
    hogwild.pull(recipes.prune_first_row(reader), server.address, "plain")
    assert_identical(dict(reader.state_dict()), stored.seen["plain"]["weights"])
    model[2].calls = reader[2].calls
    with pytest.warns(hogwild.HogwildWarning, match="renamed '2.weight'"):
        ours = hogwild.SGD(model, **SGD, address=server.address, name="plain")
    with ours:
        train(recipes.prune_first_row(model), ours, recipes.varied_backward, LATER_STEPS)
    assert server.model("plain")["staleness"]["policy"] == "plain"
    assert server.stop() == 0
    assert cli("export", server.directory, tmp_path / "model.pt", "--name=plain").returncode == 0
    for weights in (model.state_dict(), torch.load(tmp_path / "model.pt")):
        assert_close(dict(weights), dict(twin.state_dict()))


def test_a_run_of_bare_parameters_trains_on_and_exports_by_position(stored, serve, tmp_path):
    server, model, twin = serve(directory=Stored(tmp_path).run), recipes.float32_model(), recipes.float32_model()
    train(twin, theirs := torch.optim.Adam(recipes.two_groups(twin), **ADAM), dense_backward, ALL_STEPS)
    with hogwild.Adam(recipes.two_groups(model), **ADAM, address=server.address, name="bare") as ours:
        assert_identical(state_of(ours), stored.seen["bare"]["state"])
        train(model, ours, dense_backward, LATER_STEPS)
        assert_close(state_of(ours), state_of(theirs))
    assert_close(list(model.parameters()), list(twin.parameters()))
    assert server.stop() == 0
    expected = {f"param{n}": each.data for n, each in enumerate(p for g in theirs.param_groups for p in g["params"])}
    assert_close(exported(server.directory, "--name=bare"), expected)


def test_two_optimizers_that_split_a_module_train_on(resumed, stored):
    def train_both(model, first, second, steps):
        for step in steps:
            model.zero_grad()
            dense_backward(model, step)
            first.step()
            second.step()

    model, twin = recipes.float32_model(), recipes.float32_model()
    head, body = recipes.two_groups(twin)
    train_both(twin, torch.optim.Adam([body], **ADAM), torch.optim.SGD([head], **SGD), ALL_STEPS)
    head, body = recipes.two_groups(model)
    with (
        hogwild.Adam(model, groups=[body], **ADAM, address=resumed[0], name="body") as first,
        hogwild.SGD(model, groups=[head], **SGD, address=resumed[0], name="head") as second,
    ):
        assert_as_seen(model, first, stored.seen["split"])
        train_both(model, first, second, LATER_STEPS)
    hogwild.pull(reader := recipes.float32_model(), resumed[0], "head")
    for each in (model, reader):
        assert_same(each, twin)


@pytest.mark.parametrize(("name", "outer"), [("local", {}), ("outer", {"outer_lr": 0.7, "outer_momentum": 0.5})])
def test_a_run_of_local_steps_trains_on(resumed, stored, name, outer):
    """For outer momentum, which torch lacks, the oracle is what the stored version went on to."""
    twin, _ = trained_twin(recipes.float32_model(), "SGD", dense_backward, lr=0.05)
    optimizer = torch.optim.SGD((model := recipes.float32_model()).parameters(), lr=0.05)
    with hogwild.LocalSteps(model, optimizer, every=2, **outer, address=resumed[0], name=name):
        assert_identical(dict(model.state_dict()), stored.seen[name]["weights"])
        train(model, optimizer, dense_backward, LATER_STEPS)
    hogwild.pull(reader := recipes.float32_model(), resumed[0], name)
    for each in (model, reader):
        assert_close(
            dict(each.state_dict()), stored.seen["outer, later"]["weights"] if outer else dict(twin.state_dict())
        )


def assert_tables_train_on(model, address, stored, saved_steps, seen):
    twin, later = recipes.Keyed(stored.seen["first rows"]), ALL_STEPS[saved_steps:]
    train(twin, RowWiseAdagrad(twin.parameters(), **ROW_WISE), recipes.keyed_backward, ALL_STEPS)
    with hogwild.Adagrad(model, **ROW_WISE, row_wise=True, address=address, name="keyed") as ours:
        assert ours.version == saved_steps
        assert_identical(model.eval().rows(), seen)
        train(model.train(), ours, recipes.keyed_backward, later)
        assert_close(model.rows(), twin.rows())  # so the sums, the step counts and the seeds were kept
        assert not rows_of(model.users, recipes.SEEN_ONCE).any()
        assert model.users(recipes.SEEN_ONCE).all() and not model.users(recipes.SEEN_ONCE + 1).any()


def test_tables_train_on_in_their_pickled_model(resumed, stored):
    assert_tables_train_on(stored.load("trained-tables"), resumed[0], stored, 5, stored.seen["keyed"])


@pytest.mark.parametrize("start", ["a tag", "layers", "two shards"])
def test_tables_train_on_from(start, stored, serve, tmp_path):
    folders, steps, seen = [run := Stored(tmp_path).run], 5, stored.seen["keyed"]
    assert list(run.glob("checkpoints/000008/*.changes-4.*"))
    if start == "a tag":
        result, steps, seen = cli("rollback", run, "best", "--name=keyed"), 3, stored.seen["keyed at best"]
    else:
        result = (
            cli("rollback", run, 8) if start == "layers" else cli("reshard", run, *(folders := [run / "a", run / "b"]))
        )
    assert result.returncode == 0, result.stderr
    assert_tables_train_on(
        recipes.Keyed(), ",".join(serve(directory=each).address for each in folders), stored, steps, seen
    )


def test_a_sharded_run_exports_and_trains_on(stored, serve, tmp_path):
    folders = [Stored(tmp_path).folder / "shard-0", tmp_path / "shard-1"]
    assert_identical(exported(",".join(map(str, folders))), stored.seen["sharded"]["weights"])
    twin, _ = trained_twin(recipes.wide_model(), "Adam", recipes.wide_backward, **ADAM)
    address = ",".join(serve(directory=folder).address for folder in folders)
    with hogwild.Adam(model := recipes.wide_model(), **ADAM, address=address) as ours:
        assert_as_seen(model, ours, stored.seen["sharded"])
        train(model, ours, recipes.wide_backward, LATER_STEPS)
    assert_same(model, twin, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("seen", "flags"),
    [
        ("auto", ["--name=auto"]),
        ("auto at best", ["--name=auto", "--checkpoint=best"]),
        ("plain", ["--name=plain"]),
        ("split", ["--name=head"]),
        ("split", ["--name=body", "--name=head"]),
        ("local", ["--name=local"]),
        ("outer", ["--name=outer"]),
    ],
)
def test_dense_models_export(stored, tmp_path, seen, flags):
    assert cli("export", stored.run, tmp_path / "model.pt", *flags).returncode == 0
    assert_identical(torch.load(tmp_path / "model.pt"), stored.seen[seen]["weights"])


@pytest.mark.parametrize(("checkpoint", "steps"), [("best", 3), (8, 5), (9, 5)])
def test_tables_export(stored, checkpoint, steps):
    saved = exported(stored.run, "--name=keyed", "--checkpoint", checkpoint)
    seen, used = (
        stored.seen["keyed at best" if steps == 3 else "keyed"],
        torch.cat([*map(recipes.ids, range(steps))]).unique(),
    )
    used = used[KEYS[used].argsort()]
    for name in ("users", "tags"):
        assert_identical([saved[f"{name}.ids"], saved[f"{name}.weight"]], [KEYS[used], seen[name][used]])
    assert_identical(
        [saved["items.weight"][:ROWS], saved["bags.weight"], saved["head.weight"]],
        [seen["items"], seen["bags"], seen["head"]],
    )
    assert len(saved["items.weight"]) == recipes.LARGE and not saved["items.weight"][ROWS:].any()


def test_a_worker_cannot_bring_a_deleted_model_back(resumed, stored):
    lineages = json.loads((stored.run / "deleted.json").read_text())["lineages"]
    spec = {"rule": "SGD", "tensors": [{"name": "w", "shape": [2]}]}
    with RawClient(resumed[0]) as client:
        replies = [
            client.ask("register", bytes(8), model="gone", spec=spec, heir_of=new_epoch(each)) for each in lineages
        ]
    assert ["was deleted" in reply["message"] for reply in replies] == [True, True]


@pytest.mark.parametrize("name", ["lightning", "transformers"])
def test_a_frameworks_bookmark_has_its_place_and_its_states(resumed, name):
    """tests/integration resumes from it."""
    (bookmark,), states = bookmarks.read(resumed[1][name]["notes"]).values(), []
    assert (bookmark.steps, bookmark.done, bool(bookmark.position)) == (6, False, True)
    assert bookmark.restore(dict.fromkeys(bookmark.states, (None, states.append))) == []
    assert [state["last_epoch"] for state in states if "last_epoch" in state] == [6]


def test_an_agent_plays_as_it_did(stored):
    *_, evaluation, _ = stored.load("results")
    assert a3c.evaluate(stored.folder / "a3c", episodes=3, greedy=True) == evaluation


@pytest.mark.long
def test_an_agent_trains_on_with_its_settings(stored, tmp_path):
    folder, before = Stored(tmp_path).folder / "a3c", stored.load("results")[1]
    assert before.steps + 500 <= a3c.train(dir=folder, steps=before.steps + 500, quiet=True).steps < before.steps + 1000
    assert {name: each.shape for name, each in exported(folder).items()} == {
        name: each.shape for name, each in exported(stored.folder / "a3c").items()
    }


# Pickles.


def pickled_again(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("under", ["an-optimizer", "local-steps"])
def test_a_model_pickled_with_its_hooks_loads_copies_and_trains(stored, at, under):
    if under == "an-optimizer":
        model, expected = stored.load("under-an-optimizer").float(), stored.seen["auto"]["weights"]
    else:
        (model, optimizer), expected = stored.load("under-local-steps"), stored.seen["local"]["weights"]
        assert optimizer.param_groups[0]["params"][0] is model[0].weight
    assert model[2].weight is model[0].weight and model[0]._load_state_dict_post_hooks
    (twin := recipes.float32_model()).load_state_dict(expected)
    for each in (model, copy.deepcopy(model), pickled_again(model)):
        assert_same(each, twin)
    model.load_state_dict(expected)
    with hogwild.SGD(model.parameters(), **SGD, **at) as ours:
        train(model, ours, dense_backward, LATER_STEPS)
    assert_same(model, trained_twin(twin, "SGD", dense_backward, LATER_STEPS, **SGD)[0])


@pytest.mark.parametrize(("name", "make"), [("embedding", recipes.sparse_model), ("bag", recipes.bags_model)])
@pytest.mark.parametrize("library", [hogwild, torch.optim], ids=["hogwild", "torch"])
def test_a_pickled_sparse_table_and_its_optimizers_state_train_on(stored, at, name, make, library):
    model = stored.load(f"sparse-{name}")
    with contextlib.ExitStack() as stack:
        optimizer = library.Adagrad(model.parameters(), **at if library is hogwild else {})
        if library is hogwild:
            stack.enter_context(optimizer)
        optimizer.load_state_dict(stored.load(f"sparse-{name}-state", weights_only=True))
        train(model, optimizer, recipes.sparse_backward, LATER_STEPS)
    assert_same(pickled_again(model), trained_twin(make(), "Adagrad", recipes.sparse_backward, **ADAGRAD)[0])


def test_saved_state_dicts_train_on(stored, at):
    saved, model = stored.load("state-dicts", weights_only=True), recipes.dense_model()
    twin, theirs = trained_twin(recipes.float32_model(), "Adam", dense_backward, **ADAM)
    with hogwild.Adam(model, **at) as ours:
        model.load_state_dict(saved["model"])
        ours.load_state_dict(saved["optimizer"])
        assert_as_seen(model, ours, stored.seen["auto"])
        train(model, ours, dense_backward, LATER_STEPS)
        assert_close(state_of(ours), state_of(theirs), rtol=0, atol=1e-3)  # the bfloat16 weights were saved rounded
    assert_same(model[:3], twin[:3])


def test_an_open_accumulation_window_is_finished(stored, at):
    saved, model, twin = stored.load("open-window", weights_only=True), recipes.float32_model(), recipes.float32_model()
    theirs = torch.optim.Adam(twin.parameters(), **ADAM)
    for first in (0, 3, 6):
        theirs.zero_grad()
        total = 0
        for step in range(first, first + 3):
            twin[3].weight.grad = None
            dense_backward(twin, step)
            total = total + (0 if twin[3].weight.grad is None else twin[3].weight.grad)
        twin[3].weight.grad = total
        for parameter in twin.parameters():
            parameter.grad /= 3
        theirs.step()
    with hogwild.Adam(model, accumulate=3, **at) as ours:
        model.load_state_dict(saved["model"])
        ours.load_state_dict(saved["optimizer"])
        train(model, ours, dense_backward, LATER_STEPS)
    assert_same(model, twin, rtol=1e-4, atol=1e-4)


def test_state_dicts_load_beside_the_run_that_has_their_tables(stored, serve, tmp_path):
    saved, model = stored.load("tables-state-dicts", weights_only=True), recipes.Keyed()
    twin, address = recipes.Keyed(stored.seen["first rows"]), serve(directory=Stored(tmp_path).run).address
    train(twin, RowWiseAdagrad(twin.parameters(), **ROW_WISE), recipes.keyed_backward, ALL_STEPS)
    with hogwild.Adagrad(model, row_wise=True, address=address, name="keyed") as ours:
        model.load_state_dict(saved["model"])
        ours.load_state_dict(saved["optimizer"])
        train(model, ours, recipes.keyed_backward, LATER_STEPS)
        assert_close(model.rows(), twin.rows())


@pytest.mark.parametrize("name", ["untrained-tables", "tables-after-close"])
def test_pickled_tables_start_from_their_seeds_or_their_rows(stored, at, name):
    model, twin = pickled_again(stored.load(name)), recipes.Keyed(stored.seen["first rows"])
    theirs = torch.optim.SGD(twin.parameters(), lr=0.1)
    if name == "tables-after-close":
        assert_identical(model.eval().rows(), stored.seen["kept rows"])
        train(twin, theirs, recipes.keyed_backward, SAVED_STEPS)
    with hogwild.SGD(model.train(), lr=0.1, **at) as ours:
        for each, optimizer in ((model, ours), (twin, theirs)):
            train(each, optimizer, recipes.keyed_backward, LATER_STEPS)
        for table in (model.users, model.tags):  # gives a row to each id that no batch had
            table(KEYS.repeat(2)[:, None])
        assert_close(model.rows(), twin.rows())


def test_pickled_tables_keep_their_given_rows_their_ties_and_what_is_frozen(stored, at):
    model, every = stored.load("given-tables"), torch.arange(ROWS)
    inputs = {"users": KEYS, "words": every, "frozen": every[:, None], "bags": every[:, None]}
    expected = {name: recipes.wave((ROWS, 4), phase) for name, phase in zip(inputs, (0, 1, 2, 1), strict=True)}
    assert_identical({name: model[name](ids) for name, ids in inputs.items()}, expected)
    with hogwild.SGD(model, lr=1, **at) as optimizer:
        sum(model[name](ids).sum() for name, ids in inputs.items()).backward()
        optimizer.step()
        moved = {name: expected[name] - by for name, by in zip(inputs, (1, 2, 0, 2), strict=True)}
        assert_close({name: model[name](ids) for name, ids in inputs.items()}, moved)


@pytest.mark.long
def test_pickled_tables_whose_run_is_not_there_do_not_start_again_unnoticed(stored, at):
    with pytest.raises(hogwild.HogwildError, match=r"out of reach.*hogwild export"):
        hogwild.SGD(stored.load("trained-tables"), **at)


def test_pickled_results_and_errors_open(stored):
    progress, result, evaluation, errors = stored.load("results")
    assert (progress.counters, progress.metrics["score"].last, progress.notes) == ({"games": 3}, 2, {"phase": "one"})
    assert type(result) is a3c.Result and result.steps >= 2000 and len(evaluation.returns) == 3
    assert [type(error) is getattr(hogwild, type(error).__name__) for error in errors] == [True] * 7
