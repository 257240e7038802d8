"""A table's rows are saved, loaded, copied and exported as any weight is."""

import copy
import functools
import io
import pickle

import pytest
import safetensors.torch
import torch
from support import assert_identical
from tables import any_ids, rows_of, table_status
from torch import nn
from torch.testing import assert_close

import hogwild
from hogwild.worker.tables import given

KEYS = any_ids(30).sort().values


class Model(nn.Module):
    """With `rows`, it is torch's twin."""

    def __init__(self, rows=None, **options):
        super().__init__()
        self.keys = KEYS if rows is None else torch.arange(30)
        if rows is None:
            self.users, self.items = hogwild.KeyedEmbedding(3, **options), hogwild.Embedding(30, 3, **options)
        else:
            self.users, self.items = (nn.Embedding(30, 3, sparse=True) for _ in range(2))
        self.head = nn.Linear(3, 1)
        if rows is not None:
            self.load_state_dict(without_ids(rows))

    def forward(self, places):
        return self.head(self.users(self.keys[places]) * self.items(places))


def without_ids(saved):
    return {name: value for name, value in saved.items() if not name.endswith("ids")}


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(torch.randint(30, (12,), generator=torch.Generator().manual_seed(step))).sin().sum().backward()
        optimizer.step()


def through_a_file(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def start(model):
    """Gives every id its row, and returns torch's twin."""
    model(torch.arange(30))
    return Model(model.state_dict())


def test_a_state_dict_is_the_export_and_loads_with_no_server(at, exported):
    with hogwild.Adagrad(model := Model(), lr=0.1, **at) as optimizer:
        train(model, optimizer, range(2))
        saved, expected = model.state_dict(), model.eval()(torch.arange(30))
        assert_identical(dict(saved), exported())
    assert len(saved["users.ids"]) < 30
    for each in (through_a_file(saved), safetensors.torch.load(safetensors.torch.save(saved))):
        (loaded := Model()).load_state_dict(each)
        assert_identical(loaded(torch.arange(30)), expected)


def test_loading_earlier_weights_and_state_goes_on_as_in_torch(anywhere):
    with hogwild.Adagrad(model := Model(), lr=0.1, **anywhere) as ours:
        theirs = torch.optim.Adagrad((twin := start(model)).parameters(), lr=0.1)
        for each, optimizer in ((model, ours), (twin, theirs)):
            train(each, optimizer, range(3))
            best = copy.deepcopy((each.state_dict(), optimizer.state_dict()))
            train(each, optimizer, range(3, 6))
            each.load_state_dict(best[0])
            train(each, optimizer, range(6, 8))
            optimizer.load_state_dict(best[1])
            each.load_state_dict(best[0])
            train(each, optimizer, range(8, 10))
        assert_close(without_ids(model.state_dict()), twin.state_dict())


@pytest.mark.parametrize("order", ["before the optimizer", "model first", "state first"])
@pytest.mark.parametrize("rule", ["Adagrad", "SparseAdam", "row_wise"])
def test_a_scripts_own_checkpoint_resumes_on_a_new_server(at, shards, order, rule):
    def optimizer_of(model, at):
        options = {"row_wise": True} if rule == "row_wise" else {}
        return getattr(hogwild, "Adagrad" if options else rule)(
            nn.ModuleList([model.users, model.items]) if rule == "SparseAdam" else model, lr=0.1, **options, **at
        )

    with optimizer_of(model := Model(), at) as optimizer:
        model(torch.arange(30))
        train(model, optimizer, range(4))
        saved = through_a_file({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
        train(model, optimizer, range(4, 8))
    resumed = Model()
    if order == "before the optimizer":
        resumed.load_state_dict(saved["model"])
    with optimizer_of(resumed, at | {"address": ",".join(shards)}) as optimizer:
        if order == "model first":
            resumed.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        if order == "state first":
            resumed.load_state_dict(saved["model"])
        train(resumed, optimizer, range(4, 8))
    assert_close(resumed.state_dict(), model.state_dict())


def test_a_load_removes_the_rows_that_it_lacks_and_counts_once(anywhere):
    tables = [hogwild.KeyedEmbedding(1, std=0) for _ in range(2)]

    def step(table, optimizer, ids):
        optimizer.zero_grad()
        table(torch.tensor(ids)).sum().backward()
        optimizer.step()

    with (
        hogwild.SGD(tables[0], lr=1, staleness="plain", **anywhere) as first,
        hogwild.SGD(tables[1], lr=1, **anywhere) as second,
    ):
        step(tables[0], first, [1, 2])
        step(tables[1], second, [3])
        for table in tables:
            table.load_state_dict({"ids": torch.tensor([2, 1]), "weight": torch.tensor([[20.0], [10]])})
        step(tables[0], first, [1, 4])
        step(tables[1], second, [1])
        saved = tables[0].state_dict()
    assert (saved["ids"].tolist(), saved["weight"].flatten().tolist()) == ([1, 2, 4], [8, 20, -1])


def test_rows_that_are_swapped_out_and_back_and_a_late_load_rewind_nobody(at):
    mine, theirs, late = (hogwild.KeyedEmbedding(1, std=0) for _ in range(3))
    other_rows, one = {"ids": torch.tensor([1]), "weight": torch.tensor([[50.0]])}, torch.tensor([1])

    def step(table, optimizer):
        optimizer.zero_grad()
        table(one).sum().backward()
        optimizer.step()

    with hogwild.SGD(mine, lr=1, staleness="plain", **at) as first, hogwild.SGD(theirs, lr=1, **at) as second:
        step(mine, first)
        own = copy.deepcopy(mine.state_dict())
        mine.load_state_dict(other_rows)
        step(theirs, second)
        assert (mine(one).item(), theirs(one).item()) == (50, -2)
        mine.load_state_dict(own)
        step(mine, first)
        with hogwild.SGD(late, lr=1, **at) as third:
            late.load_state_dict(other_rows)
            with pytest.warns(hogwild.HogwildWarning, match="'weight' gave way"):
                step(late, third)
        assert mine(one).item() == -4


@pytest.mark.parametrize("is_alone", [True, False])
def test_best_weights_that_are_loaded_at_the_end_are_exported_whole_or_not_at_all(at, exported, is_alone):
    other = None if is_alone else hogwild.SGD(Model(), **at)
    optimizer = hogwild.SGD(model := Model(), lr=0.1, **at)
    train(model, optimizer, range(1))
    best = copy.deepcopy(model.state_dict())
    train(model, optimizer, range(1, 4))
    last = copy.deepcopy(model.state_dict())
    model.load_state_dict(best)
    if is_alone:
        optimizer.close()
    else:
        with pytest.warns(hogwild.HogwildWarning, match="no step shared"):
            optimizer.close()
        other.close()
    assert_identical(exported(), dict(best if is_alone else last))
    assert_identical(model.state_dict(), best)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_a_snapshot(at, duplicate):
    with hogwild.SGD(model := Model(), lr=0.1, **at) as optimizer:
        train(model, optimizer, range(2))
        best, expected = duplicate(model), copy.deepcopy(model.state_dict())
        train(model, optimizer, range(2, 4))
        assert copy.copy(model.users).weight is model.users.weight
    duplicate(best).state_dict()["items.weight"].zero_()
    assert_identical(best.state_dict(), expected)


def test_a_new_table_saves_the_rows_that_the_servers_would_draw(at):
    for rows in (50, 3_000_000):
        saved = (table := hogwild.Embedding(rows, 2, padding_idx=1)).state_dict()
        with hogwild.SGD(table, **at | {"name": f"{at['name']}-{rows}"}):
            assert_identical(table(torch.arange(0, rows, 7)), saved["weight"][::7])


def test_changing_a_state_dict_in_place_changes_the_table(at):
    (table := hogwild.Embedding(3, 1)).state_dict()["weight"].fill_(5)
    with hogwild.SGD(table, lr=1, **at) as optimizer:
        for _ in range(2):
            optimizer.zero_grad()
            table(torch.tensor([0])).sum().backward()
            optimizer.step()
            table.state_dict()["weight"].mul_(2)
        assert table(torch.arange(3)).flatten().tolist() == [14, 20, 20]


def test_tied_tables_are_saved_once(at):
    model = nn.ModuleList([hogwild.KeyedEmbedding(2), hogwild.KeyedEmbeddingBag(2)])
    model[1].weight = model[0].weight
    with hogwild.SGD(model, **at):
        model[0](KEYS)
        saved = model.state_dict()
    assert saved["0.weight"] is saved["1.weight"] and saved["1.ids"].tolist() == KEYS.tolist()


def test_rows_that_do_not_fit_in_memory_are_an_error_and_nothing_else_fetches_them(at, monkeypatch):
    monkeypatch.setattr(given, "available_memory", lambda: 100)
    with hogwild.Adam(model := Model(), **at) as optimizer:
        train(model, optimizer, range(2))
        optimizer.pull()
        optimizer.publish()
        hogwild.pull(Model(), **at)
        assert len(model.users)
        for save in (model.state_dict, optimizer.state_dict, lambda: copy.deepcopy(model), Model().state_dict):
            with pytest.raises(hogwild.LimitError, match=r"checkpoint\(\).*export.*in_state_dict=False"):
                save()
    with hogwild.Adam(model := Model(in_state_dict=False), **at | {"name": "left out"}) as optimizer:
        train(model, optimizer, range(2))
        assert list(copy.deepcopy(model).state_dict()) == ["head.weight", "head.bias"]
        assert list(optimizer.state_dict()["state"][0]) == ["step"]


def test_a_table_of_a_terabyte_is_refused_at_once():
    with pytest.raises(hogwild.LimitError, match="in_state_dict=False"):
        hogwild.Embedding(1 << 32, 64).state_dict()


@pytest.mark.parametrize(
    ("saved", "text"),
    [
        ({"weight": torch.ones(2, 3)}, "one for each row"),
        ({"ids": torch.arange(2)}, "floating-point"),
        ({"ids": torch.arange(2), "weight": torch.ones(2, 4)}, "size mismatch"),
        ({"ids": torch.ones(2).long(), "weight": torch.ones(2, 3)}, "distinct"),
        ({"ids": torch.arange(9), "weight": torch.ones(9, 3)}, "max_rows=5"),
        ({"ids": torch.arange(2), "weight": torch.ones(2, 3), "more": torch.ones(1)}, "Unexpected"),
    ],
)
def test_rows_that_cannot_be_loaded_are_named(saved, text):
    with pytest.raises(RuntimeError, match=text):
        hogwild.KeyedEmbedding(3, max_rows=5).load_state_dict(saved)


def test_loaded_rows_with_a_nan_are_refused_and_given_up(at):
    with hogwild.SGD(model := Model(), lr=0.1, **at) as optimizer:
        train(model, optimizer, range(1))
        before = copy.deepcopy(model.users.state_dict())
        model.users.load_state_dict(before | {"weight": before["weight"] / 0})
        with pytest.raises(hogwild.RejectedError, match="NaN"):
            optimizer.step()
        assert_identical(model.users.state_dict(), before)


@pytest.mark.parametrize("mode", ["sum", "mean", "max", None])
def test_torch_exports_a_table_that_holds_its_rows(mode):
    kind, options = (hogwild.KeyedEmbeddingBag, {"mode": mode}) if mode else (hogwild.KeyedEmbedding, {})
    table = kind.from_pretrained(KEYS[:20], torch.randn(20, 3), padding_idx=int(KEYS[2]), **options)
    ids = torch.cat([KEYS, KEYS[[2, 2, 2]]]).view(-1, 3)
    program = torch.export.export(table, (ids[:2],), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.export.save(program, file := io.BytesIO())
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(ids), table(ids))


def test_torch_exports_bags_with_offsets_and_weights():
    options = {"mode": "sum", "include_last_offset": True, "padding_idx": 1}
    table, twin = (
        each.EmbeddingBag.from_pretrained(torch.arange(12.0).view(6, 2), **options) for each in (hogwild, nn)
    )
    arguments = torch.tensor([0, 1, 5, 5, 2]), torch.tensor([0, 0, 3, 5]), torch.rand(5)
    assert_close(torch.export.export(table, arguments).module()(*arguments), twin(*arguments))


def test_new_rows_start_at_the_scale_of_the_given_ones_and_unknown_ids_are_counted(via):
    table = hogwild.KeyedEmbedding.from_pretrained(torch.arange(300), 0.01 * torch.randn(300, 16), freeze=False)
    with hogwild.SGD(table, **via):
        assert 0.009 < table(torch.arange(300, 400)).std() < 0.011
        rows_of(table, torch.tensor([1] * 200 + [-1] * 100))
        assert table_status(via)["unknown"] == pytest.approx(0.5, abs=0.01)


def test_a_load_counts_once_though_a_lookup_has_come_since_the_others(at):
    tables, zeros = [hogwild.Embedding(2, 1, std=0) for _ in range(2)], {"weight": torch.zeros(2, 1)}

    def step(number):
        optimizers[number].zero_grad()
        tables[number](torch.tensor([number])).sum().backward()
        optimizers[number].step()

    optimizers = [hogwild.SGD(table, lr=1, staleness="plain", **at) for table in tables]
    with optimizers[0], optimizers[1]:
        for _ in range(2):
            step(0), step(1)
            tables[0].load_state_dict(zeros)
            step(0), step(0)
            tables[1](torch.tensor([0]))
            tables[1].load_state_dict(zeros)
            step(1)
            assert tables[0].state_dict()["weight"].flatten().tolist() == [-2, -1]


def test_loaded_state_brings_no_deleted_id_back(at):
    with hogwild.Adagrad(model := Model(), **at) as optimizer:
        start(model)
        train(model, optimizer, range(1))
        saved = optimizer.state_dict()
        model.users.delete(KEYS[:3])
        optimizer.load_state_dict(saved)
        optimizer.publish()
        assert model.users.ids().tolist() == KEYS[3:].tolist()


def step_on(table, optimizer, ids):
    optimizer.zero_grad()
    table(torch.tensor(ids)).sum().backward()
    optimizer.step()


def test_a_deleted_id_returns_without_state_that_was_waiting_for_the_next_step(at):
    with hogwild.SGD(table := hogwild.KeyedEmbedding(1, std=0), lr=1, momentum=0.5, **at) as optimizer:
        step_on(table, optimizer, [1, 2])
        optimizer.state[table.weight]["momentum_buffer"].mul_(4)
        table.delete([1])
        assert optimizer.state[table.weight]["momentum_buffer"].tolist() == [[4]]
        step_on(table, optimizer, [1, 2])
        assert table.state_dict()["weight"].flatten().tolist() == [-1, -4]
        assert len(optimizer.state[table.weight]["momentum_buffer"]) == 2
        table.assign([0], torch.ones(1, 1))
        assert optimizer.state[table.weight]["momentum_buffer"].flatten().tolist() == [0, 1, 3]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_gradient_from_before_a_deletion_brings_no_id_back(at, accumulate):
    with hogwild.SGD(table := hogwild.KeyedEmbedding(1).eval(), accumulate=accumulate, **at) as optimizer:
        table.assign([1], torch.ones(1, 1))
        for _ in range(accumulate - 1):
            step_on(table, optimizer, [1, 3])
        table(torch.tensor([1, 2, 3])).sum().backward()
        table.delete([1, 3])
        optimizer.step()
        assert table.ids().tolist() == [2]


def test_a_saved_window_keeps_the_gradients_of_ids_that_have_no_row_yet(at):
    with hogwild.SGD(table := hogwild.KeyedEmbedding(1, std=0).eval(), lr=1, accumulate=2, **at) as optimizer:
        step_on(table, optimizer, [1])
        saved = through_a_file(optimizer.state_dict())
    table = hogwild.KeyedEmbedding(1, std=0).eval()
    with hogwild.SGD(table, lr=1, accumulate=2, **at | {"name": "resumed"}) as optimizer:
        optimizer.load_state_dict(saved)
        step_on(table, optimizer, [2])
        assert table.state_dict()["weight"].flatten().tolist() == [-0.5, -0.5]


def test_joining_again_before_any_push_undoes_no_change_that_others_made(at):
    with hogwild.SGD(first := hogwild.KeyedEmbedding(1), **at):
        first.assign([1, 2], torch.ones(2, 1))
    with hogwild.SGD(other := hogwild.KeyedEmbedding(1), **at):
        other.delete([1])
        other.assign([3], torch.ones(1, 1))
    with hogwild.SGD(first, **at):
        assert first.ids().tolist() == [2, 3]


@pytest.mark.parametrize("state", ["closed", "loaded", "pulled and loaded", "copied"])
def test_a_deletion_reaches_the_run_unless_it_is_a_copys(at, state):
    with hogwild.SGD(trained := Model(), **at) as optimizer:
        start(trained)
        train(trained, optimizer, range(1))
        other = hogwild.SGD(model := Model(), **at)
        if state == "pulled and loaded":
            hogwild.pull(model := Model(), **at)
        elif state == "copied":
            model = copy.deepcopy(model)
        other.close() if state == "closed" else model.load_state_dict(trained.state_dict())
        model.users.delete(KEYS[:1])
        assert (len(model.users), len(trained.users)) == (29, 30 if state == "copied" else 29)
        if state != "closed":
            other.pull()
            other.close()


def test_trained_layers_are_not_put_on_the_rows_that_a_table_began_from(at):
    def pretrained(rows):
        return hogwild.Embedding.from_pretrained(rows, freeze=False, in_state_dict=False)

    with hogwild.SGD(table := pretrained(torch.ones(3, 1)), lr=1, **at) as optimizer:
        table(torch.arange(3)).sum().backward()
        optimizer.step()
    first, latest = pretrained(torch.ones(3, 1)), pretrained(torch.zeros(3, 1))
    for each in (first, latest):
        each.load_state_dict(table.state_dict())
    assert not latest(torch.arange(3)).any()
    with pytest.raises(hogwild.HogwildError, match="had no rows"):
        first(torch.arange(3))
    hogwild.pull(first, **at)
    assert not first(torch.arange(3)).any()


def test_changes_to_the_optimizers_state_and_clipping_reach_tables_as_in_torch(at):
    with hogwild.Adagrad(model := Model(), lr=0.1, **at) as ours:
        twin = start(model)
        twin.users.sparse = twin.items.sparse = False
        for each, optimizer in ((model, ours), (twin, torch.optim.Adagrad(twin.parameters(), lr=0.1))):
            for step in range(4):
                optimizer.zero_grad()
                each(torch.arange(step, 20)).square().sum().backward()
                nn.utils.clip_grad_value_(each.parameters(), 1.0)
                assert nn.utils.clip_grad_norm_(each.parameters(), 0.5) > 0.5
                optimizer.step()
                for value in (
                    value for entry in optimizer.state.values() for name, value in entry.items() if name != "step"
                ):
                    value.mul_(0.5)
        assert_close(without_ids(model.state_dict()), twin.state_dict())


def test_state_that_is_left_out_says_so_and_can_be_reset(at):
    with hogwild.Adagrad(table := hogwild.Embedding(1, 1, std=0, in_state_dict=False), lr=1, **at) as optimizer:
        table(torch.tensor([0])).sum().backward()
        optimizer.step()
        with pytest.raises(hogwild.HogwildError, match="has no 'sum'"):
            optimizer.state[table.weight]["sum"].zero_()
        optimizer.state.pop(table.weight)
        optimizer.step()
        assert table(torch.tensor([0])).item() == -2


def test_a_model_that_was_built_on_meta_takes_its_rows():
    with torch.device("meta"):
        model = Model()
    model.load_state_dict(saved := Model().state_dict(), assign=True)
    assert_identical(model.items(torch.arange(30)), saved["items.weight"])


@pytest.mark.slow
@pytest.mark.long
def test_launch_returns_the_rows_and_its_workers_resume_together_with_more(tmp_path, shm):
    def work(names, **options):
        model = nn.ModuleDict({name: hogwild.KeyedEmbedding(1, std=0, **options) for name in names})
        optimizer = hogwild.SGD(model, lr=1, staleness="plain")
        for first in range(0, 30 * len(names), 30):  # each is an epoch, and a run that resumes has had the first
            for number in optimizer.share(range(first, first + 30)):
                optimizer.zero_grad()
                sum(table(torch.tensor([number])).sum() for table in model.values()).backward()
                optimizer.step()
        return model

    hogwild.launch(work, "a", workers=1, dir=tmp_path)
    for model in hogwild.launch(functools.partial(work, max_rows=100), "ab", workers=3, dir=tmp_path):
        rows = [model[name](torch.arange(60)).flatten().tolist() for name in "ab"]
        assert rows == [[-1] * 60, [0] * 30 + [-1] * 30]
