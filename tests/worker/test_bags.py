"""Tables on the servers: pooling and spreading, gradients as torch shows them, row-wise Adagrad and `topk`."""

import copy
import pickle

import pytest
import torch
from support import assert_identical, assert_same, mlp, shared_copy, train
from tables import RowWiseAdagrad, any_ids, rows_of, see, torch_twin
from torch import nn
from torch.testing import assert_close

import hogwild

ROWS = 40


@pytest.fixture(params=["wire", "shm", "direct", "journaled", "shards", "int8"])
def anyhow(request, at, shards):
    if request.param == "shards":
        return at | {"address": ",".join(shards)}
    return at | ({"compress": "int8"} if request.param == "int8" else {"transport": request.param})


def bag_arguments(table, step, weighted):
    """Ragged, with empty bags and repeated ids; every third step is a matrix."""
    if step % 3 == 0:
        ids, offsets = torch.randint(ROWS, (5, 3)), None
    else:
        ends = torch.randint(4, (6,)).cumsum(0)
        ids, offsets = torch.randint(ROWS, (int(ends[-1]),)), torch.cat([ends[:1] * 0, ends])
        offsets = offsets if table.include_last_offset else offsets[:-1]
    return ids, offsets, torch.randn(ids.shape) if weighted else None


@pytest.mark.parametrize("keyed", [False, True])
def test_bags_train_as_torchs_do(anyhow, keyed):
    kinds = [("sum", 120, True, False), ("sum", 16, False, True), ("mean", 133, False, False), ("max", 3, False, True)]
    model = nn.ModuleList(
        hogwild.KeyedEmbeddingBag(width, mode=mode, include_last_offset=last)
        if keyed
        else hogwild.EmbeddingBag(ROWS, width, mode=mode, include_last_offset=last, padding_idx=None if last else 2)
        for mode, width, _, last in kinds
    )
    names = any_ids(ROWS) if keyed else torch.arange(ROWS)
    with hogwild.SGD(model, lr=0.05, **anyhow) as ours:
        twin = nn.ModuleList(torch_twin(table, see(table, names)) for table in model)
        theirs = torch.optim.SGD(twin.parameters(), lr=0.05)
        for step in range(9):
            model.zero_grad()
            twin.zero_grad()
            for table, other, (_, _, weighted, _) in zip(model, twin, kinds, strict=True):
                for _ in range(1 + step % 2):
                    ids, *rest = bag_arguments(table, step, weighted)
                    got, expected = table(names[ids], *rest), other(ids, *rest)
                    assert_close(got, expected, rtol=1e-4, atol=1e-5)
                    (got.sin().sum() + expected.sin().sum()).backward()
            ours.step()
            theirs.step()
        for table, other in zip(model, twin, strict=True):
            assert_close(rows_of(table, names), other.weight.data, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("transport", ["journaled", "direct"])
@pytest.mark.parametrize("width", [70, 80, 128])
@pytest.mark.parametrize(("mode", "size", "weighted"), [("sum", 1, False), ("mean", 3, False), ("sum", 3, True)])
def test_a_large_batch_trains_as_in_torch_and_alike_on_any_threads(at, transport, width, mode, size, weighted):
    rows, ids, gradient = torch.randn(5000, width), torch.randint(5000, (3001, size)), torch.randn(3001, 2 * width)
    arguments = ids, None, torch.randn(ids.shape) if weighted else None

    def trained(table, optimizer):
        for part in gradient.split(width, 1):
            optimizer.zero_grad()
            table(*arguments).backward(part)
            optimizer.step()
        return rows_of(table, torch.arange(5000))

    options, results, threads = {"lr": 0.1, "initial_accumulator_value": 1}, [], torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            table = hogwild.EmbeddingBag.from_pretrained(rows, freeze=False, mode=mode)
            with hogwild.Adagrad(table, **options, **at, transport=transport, fresh=True) as optimizer:
                results.append(trained(table, optimizer))
    finally:
        torch.set_num_threads(threads)
    twin = torch_twin(table, rows, sparse=False)
    assert_identical(*results)
    assert_close(results[0], trained(twin, torch.optim.Adagrad(twin.parameters(), **options)))


@pytest.mark.parametrize("transport", ["journaled", "direct"])
def test_tables_that_share_threads_train_as_in_torch_and_take_a_push_together(at, transport):
    sizes = [(900, 1), (300, 3), (0, 1), (1, 1), (700, 1), (450, 2), (800, 1), (900, 1)]
    rows, threads = torch.randn(2000, 64), torch.get_num_threads()
    fixed = (hogwild.EmbeddingBag.from_pretrained(rows, freeze=False) for _ in range(3))
    keyed = (hogwild.KeyedEmbeddingBag.from_pretrained(torch.arange(2000), rows, freeze=False) for _ in range(5))
    ours = torch.nn.ModuleList([*fixed, *keyed])
    theirs = torch.nn.ModuleList(torch_twin(table, rows, sparse=False) for table in ours)

    def step(model, optimizer, seed, bad=()):
        torch.manual_seed(seed)
        optimizer.zero_grad()
        for number, (table, size) in enumerate(zip(model, sizes, strict=True)):
            table(torch.randint(2000, size)).backward(torch.randn(size[0], 64) / (number not in bad))
        optimizer.step()

    torch.set_num_threads(3)
    try:
        with hogwild.SGD(ours, lr=0.1, **at, transport=transport) as optimizer:
            for seed in range(3):
                step(ours, optimizer, seed)
                step(theirs, torch.optim.SGD(theirs.parameters(), lr=0.1), seed)
                with pytest.raises(hogwild.RejectedError, match=rf"'{seed + 4}\.weight'"):
                    step(ours, optimizer, seed, bad=(seed + 4, 7))
            for table, twin in zip(ours, theirs, strict=True):
                assert_close(rows_of(table, torch.arange(2000)), twin.weight.detach())
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("bag", [0, 1500, -1])
@pytest.mark.parametrize("size", [1, 2])
def test_a_bad_gradient_is_found_in_any_threads_part(at, bag, size):
    ids, gradient = torch.arange(3000 * size).view(-1, size), torch.ones(3000, 64)
    gradient[bag, -1] = torch.inf
    with hogwild.SGD(table := hogwild.EmbeddingBag(6000, 64, std=0), lr=1, **at) as optimizer:
        table(ids).backward(gradient)
        with pytest.raises(hogwild.RejectedError, match="weight"):
            optimizer.step()
        assert not table(ids).any()


@pytest.mark.parametrize(
    "view",
    [
        lambda whole: whole[1:5, 2:6],
        lambda whole: whole[:4, :4].T,
        lambda whole: whole[::2, ::2],
        lambda whole: whole[3, :4].expand(4, 4),
        lambda whole: whole.view(-1)[3:19].view(4, 4),
        lambda whole: whole.view(-1)[3:19].view(4, 4)._neg_view(),
    ],
    ids=["slice", "transposed", "spaced", "expanded", "offset", "negated"],
)
def test_ids_and_gradients_are_read_in_any_layout_and_may_then_be_overwritten(at, view):
    ids, gradient = torch.randint(ROWS, (8, 8)), torch.randn(8, 8)
    ids *= -1 if view(ids).is_neg() else 1
    expected = torch.zeros(ROWS, 4).index_add(0, view(ids).flatten(), view(gradient).repeat_interleave(4, 0), alpha=-1)
    with hogwild.SGD(table := hogwild.EmbeddingBag(ROWS, 4, mode="sum", std=0), lr=1, **at) as optimizer:
        result = table(view(ids))
        ids.zero_()
        result.backward(view(gradient))
        gradient.zero_()
        optimizer.step()
        assert_close(rows_of(table, torch.arange(ROWS)), expected)


def test_a_gradient_of_the_gradient_is_torchs(at):
    with hogwild.SGD(table := hogwild.EmbeddingBag(ROWS, 5, padding_idx=1), **at):
        rows, ids = rows_of(table, torch.arange(ROWS)).requires_grad_(), torch.tensor([[1, 2, 3], [2, 4, 4]])
        for result, weight in (
            (table(ids), table.weight),
            (torch.stack([rows[2:4].mean(0), rows[ids[1]].mean(0)]), rows),
        ):
            (gradient,) = torch.autograd.grad(result.sin().sum(), weight, create_graph=True)
            gradient.to_dense().square().sum().backward()
    assert_close(table.weight.grad.to_dense(), rows.grad)


def test_a_table_is_never_read_from_the_copy_of_an_optimizer_that_does_not_train_it(at):
    model = nn.Sequential(hogwild.KeyedEmbedding(2), nn.Linear(2, 1))
    with hogwild.SGD(model, groups=[{"params": model[1].parameters()}], **at):
        with hogwild.SGD(model[0], **at | {"name": "only-the-table"}) as trainer:
            model[0].assign([1], torch.ones(1, 2))
        assert model[0](torch.tensor([1])).tolist() == [[1, 1]]
    assert trainer.version == 0


def test_weights_that_are_learned_get_torchs_gradient(at):
    with hogwild.SGD(table := hogwild.EmbeddingBag(ROWS, 5, mode="sum", padding_idx=1), **at):
        twin, ids = torch_twin(table, rows_of(table, torch.arange(ROWS))), torch.tensor([[1, 2, 2], [1, 1, 3]])
        weights = torch.randn(2, 3, requires_grad=True)
        ours, theirs = (
            torch.autograd.grad(each(ids, None, weights).square().sum(), [weights, each.weight])
            for each in (table, twin)
        )
    assert_close([each.to_dense() for each in ours], [each.to_dense() for each in theirs])


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        (([1, 2], None), ValueError, "offsets"),
        (([[1, 2]], [0]), ValueError, "offsets"),
        (([1, 2], [1]), ValueError, "start at 0"),
        (([1, 2], [0, 3]), ValueError, "at most 2"),
        (([1, 2, 3], [0, 2, 1]), ValueError, "never fall"),
        (([1, 2], [0.0]), ValueError, "int64"),
        (([[1.0]], None), TypeError, "int64"),
        (([[1, ROWS]], None), IndexError, f"id {ROWS} is out"),
        (([[1, 2]], None, [1.0, 2.0]), ValueError, "per_sample_weights has shape"),
    ],
)
def test_bad_bags_are_named(at, arguments, error, text):
    with hogwild.SGD(table := hogwild.EmbeddingBag(ROWS, 2, mode="sum"), **at), pytest.raises(error, match=text):
        table(*(None if each is None else torch.tensor(each) for each in arguments))


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("options", [{"clip_norm": 0.5, "clamp": (-0.4, 0.3)}, {"accumulate": 2}], ids=str)
def test_the_stages_of_a_push_treat_bags_as_they_do_a_sparse_gradient(anyhow, server, keyed, options):
    table = hogwild.KeyedEmbeddingBag(120) if keyed else hogwild.EmbeddingBag(ROWS, 120)
    names = any_ids(ROWS) if keyed else torch.arange(ROWS)
    with hogwild.SGD(table, lr=1, **anyhow, **options) as ours:
        twin = torch_twin(table, see(table, names))
        with hogwild.SGD(twin, lr=1, address=server.address, name=anyhow["name"] + "-twin", **options) as theirs:
            for _ in range(4):
                ids = torch.randint(8, (5, 3))
                for each, named, optimizer in ((table, names[ids], ours), (twin, ids, theirs)):
                    optimizer.zero_grad()
                    each(named).square().sum().backward()
                    optimizer.step()
                ours.load_state_dict(pickle.loads(pickle.dumps(ours.state_dict())))
        assert_close(rows_of(table, names), twin.weight.data)


@pytest.mark.parametrize("bad", [torch.nan, 1.5e19])
def test_a_bad_gradient_of_one_bag_applies_nothing(anyhow, bad):
    """The second can be squared, but the sum of two cannot."""
    model = nn.ModuleList([hogwild.EmbeddingBag(ROWS, 120, mode="sum"), hogwild.KeyedEmbeddingBag(4, mode="sum")])
    ids = torch.tensor([[1, 30], [1, 39]])
    with hogwild.SGD(model, lr=1, **anyhow) as optimizer:
        before = [each(ids) for each in model]
        torch.autograd.backward(before, [torch.ones(2, 120), torch.full((2, 4), bad)])
        with pytest.raises(hogwild.RejectedError, match=r"'1\.weight'"):
            optimizer.step()
        assert_identical([each(ids) for each in model], before)


@pytest.mark.parametrize("keyed", [False, True])
def test_the_gradient_can_be_read_scaled_and_zeroed_as_in_torch(at, keyed):
    table = hogwild.KeyedEmbedding(3, std=0) if keyed else hogwild.Embedding(ROWS, 3, std=0)
    ids, gradient, scaler = torch.tensor([7, 2, 7]), torch.ones(3, 3), torch.amp.GradScaler("cpu")
    with hogwild.SGD(table, lr=1, **at) as optimizer:
        for clear in (optimizer.zero_grad, table.zero_grad, lambda: optimizer.zero_grad(set_to_none=False)):
            table(ids).sum().backward()
            clear()
        table(ids).backward(gradient)
        gradient.zero_(), ids.fill_(5)  # the script's own, to do with as it likes
        assert table.weight.grad.values().tolist() == [[1] * 3, [2] * 3]
        table.weight.grad.mul_(2)
        table(ids[:1]).sum().backward(inputs=[table.weight])
        optimizer.step()
        assert rows_of(table, torch.tensor([2, 5, 7]))[:, 0].tolist() == [-2, -1, -4]
        optimizer.zero_grad()
        scaler.scale(table(ids).sum()).backward()
        scaler.step(optimizer)
        assert rows_of(table, torch.tensor([2, 5, 7]))[:, 0].tolist() == [-2, -4, -4]


def test_autograd_has_a_fixed_tables_gradient_and_says_why_not_a_keyed_ones(at):
    model = nn.ModuleList([hogwild.Embedding(ROWS, 1, std=0), hogwild.KeyedEmbedding(1), nn.Linear(1, 1)])
    (fixed, keyed, head), ids = model, torch.tensor([3])
    with hogwild.SGD(model, lr=1, **at):
        head(fixed(ids) + keyed(ids)).sum().backward(inputs=[head.weight])
        assert fixed.weight.grad is None and keyed.weight.grad is None
        with pytest.raises(hogwild.HogwildError, match="autograd"):
            torch.autograd.grad(keyed(ids).sum(), keyed.weight)
        for each in (fixed, keyed):
            each.weight.register_hook(lambda gradient: 3 * gradient)
        fixed(ids).sum().backward()
        assert fixed.weight.grad.to_dense()[3] == 3
        with pytest.raises(hogwild.HogwildError, match="hooks"):
            keyed(ids).sum().backward()


@pytest.mark.parametrize(
    "options", [{}, {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.3, "maximize": True}], ids=len
)
def test_row_wise_adagrad_is_its_equation(anyhow, options):
    """On rows of whole lines, of several blocks, and of one element. The largest layer is split into lanes."""
    tables = [hogwild.EmbeddingBag(ROWS, 128), hogwild.KeyedEmbedding(300), nn.Embedding(ROWS, 5, sparse=True)]
    dense = [] if "compress" in anyhow else [nn.Linear(433, 331), nn.Linear(331, 1).double()]
    model, names = nn.ModuleList(tables + dense), torch.arange(ROWS)
    with hogwild.Adagrad(model, lr=0.01, row_wise=True, **options, **anyhow) as ours:
        twin = nn.ModuleList([*(torch_twin(each, see(each, names)) for each in model[:2]), *copy.deepcopy(model[2:])])
        theirs = RowWiseAdagrad(twin.parameters(), lr=0.01, **options)
        for _ in range(5):
            ids = torch.randint(ROWS, (6, 3))
            for each, optimizer in ((model, ours), (twin, theirs)):
                optimizer.zero_grad()
                x = torch.cat([each[0](ids), each[1](ids[:, 0]), each[2](ids[:, 1])], 1)
                (each[4](each[3](x).tanh().double()) if dense else x).sin().sum().backward()
                optimizer.step()
        for table, other in zip(model[:2], twin, strict=False):
            assert_close(rows_of(table, names), other.weight.data, rtol=1e-4, atol=1e-5)
        assert_same(model[2:], twin[2:], rtol=1e-3, atol=1e-4)
        for parameter, other in zip(model[2:].parameters(), twin[2:].parameters(), strict=True):
            assert_close(ours.state[parameter]["sum"], theirs.state[other]["sum"], rtol=1e-3, atol=1e-6)


def test_row_wise_state_loads_from_itself_and_from_plain_adagrad_and_is_for_each_group(at):
    def groups(model):
        return [{"params": model[0].parameters(), "row_wise": True}, {"params": model[2].parameters()}]

    model = mlp()
    train(model, plain := torch.optim.Adagrad([{"params": each["params"]} for each in groups(model)]))
    with hogwild.Adagrad(model, groups=groups(model), **at) as first:
        saved = plain.state_dict()
        saved["param_groups"][0]["row_wise"] = True
        first.load_state_dict(saved)
        assert_close(first.state[model[0].weight]["sum"], plain.state[model[0].weight]["sum"].mean(1))
        assert_close(first.state[model[2].weight]["sum"], plain.state[model[2].weight]["sum"])
        with hogwild.Adagrad(twin := copy.deepcopy(model), groups=groups(twin), **at | {"name": "row-wise"}) as second:
            second.load_state_dict(first.state_dict())
            train(model, first)
            train(twin, second)
            assert_identical(model.state_dict(), twin.state_dict())
        with pytest.raises(hogwild.MismatchError, match="row_wise decides"):
            hogwild.Adagrad(mlp(), **at)


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("count", [1, 3])
def test_topk_is_torchs(at, shards, keyed, count):
    rows, names = torch.randn(40_000, 6), any_ids(40_000) if keyed else torch.arange(40_000)
    table = hogwild.KeyedEmbedding.from_pretrained(names, rows) if keyed else hogwild.Embedding.from_pretrained(rows)
    with hogwild.SGD(table, **(at := at | {"address": ",".join(shards[:count])})):
        assert len(table) == 40_000
        for shape, k in (((6,), 1), ((2, 150, 6), 7), ((0, 6), 3), ((1, 6), 0), ((2, 6), 10**12)):
            queries = torch.randn(shape)
            scores, ids = table.topk(queries, k)
            expected = (queries @ rows.T).topk(min(k, 40_000))
            assert_close(scores, expected.values)
            assert_identical(ids[..., :7], names[expected.indices[..., :7]])
        with pytest.raises(ValueError, match="6 columns"):
            table.topk(torch.ones(5), 1)
        with pytest.raises(ValueError, match="NaN"):
            table.topk(torch.full((6,), torch.nan), 1)
    assert shared_copy(table, at).topk(rows[:1] * 0 + 1, 1)[1] == names[rows.sum(1).argmax()]


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_from_pretrained_is_torchs(at, kind):
    rows, ids = torch.randn(ROWS, 4), torch.tensor([[1, 2], [0, 2]])
    assert not getattr(hogwild, kind).from_pretrained(rows).weight.requires_grad
    table, twin = (
        getattr(each, kind).from_pretrained(rows.clone(), freeze=False, padding_idx=1) for each in (hogwild, nn)
    )
    with hogwild.SGD(table := pickle.loads(pickle.dumps(table)), lr=1, **at) as ours:
        for each, optimizer in ((table, ours), (twin, torch.optim.SGD(twin.parameters(), lr=1))):
            each(ids).square().sum().backward()
            optimizer.step()
        assert_same(shared_copy(twin, at), twin)
        with hogwild.SGD(late := getattr(hogwild, kind).from_pretrained(rows, freeze=False, padding_idx=1), **at):
            assert_close(late(ids), twin(ids))  # it rewinds nobody
    with hogwild.SGD(drawn := hogwild.Embedding(ROWS, 4), **(at := at | {"name": f"drawn-{kind}"})):
        hogwild.SGD(hogwild.Embedding.from_pretrained(rows, freeze=False), **at).close()
        assert_identical(drawn(torch.arange(ROWS)), rows)
    with hogwild.SGD(hogwild.Embedding(ROWS, 4), **(at := at | {"name": f"unused-{kind}"})) as optimizer:
        optimizer.step()
        with pytest.raises(hogwild.MismatchError, match="'weight', so this worker's own would not be used"):
            hogwild.SGD(hogwild.Embedding.from_pretrained(rows), **at)
    with pytest.raises(hogwild.RejectedError, match="NaN"):
        hogwild.SGD(hogwild.Embedding.from_pretrained(rows / 0, freeze=False), **at | {"name": "spoilt"})


def test_first_values_are_normal_and_unrelated(at):
    model = nn.ModuleList([hogwild.Embedding(20_000, 40, std=2), hogwild.KeyedEmbedding(40, std=2)])
    with hogwild.SGD(model, **at):
        rows = torch.cat([see(table, torch.arange(20_000)) for table in model], 1).double() / 2
    shares = torch.linspace(0.001, 0.999, 50, dtype=torch.float64)
    assert (torch.special.ndtr(rows.flatten().quantile(shares)) - shares).abs().max() < 0.002
    assert rows.abs().max() > 4.3
    assert (torch.cat([rows[1:], rows[:-1]], 1).T.corrcoef() - torch.eye(160)).abs().max() < 0.04
