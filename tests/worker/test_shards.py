"""One model over several servers, and bfloat16 on the wire."""

import copy

import pytest
import safetensors.torch
import torch
from commands import cli
from faults import kills, step_through
from support import Flat, assert_identical, error_line, give_gradients, push, shared_copy
from torch import nn

import hogwild
from hogwild.worker.client.queries import status


def make():
    torch.manual_seed(0)
    tables = nn.ModuleList(
        [hogwild.Embedding(300_001, 8), nn.Embedding(1001, 8, sparse=True), nn.Embedding(3, 8, sparse=True)]
    )
    return nn.ModuleDict(
        {"tables": tables, "rest": nn.Sequential(nn.Linear(8, 701), nn.BatchNorm1d(701), nn.Linear(701, 1))}
    )


def train(address, steps, **options):
    model = make()
    with hogwild.Adam(model, lr=0.01, clip_norm=0.5, address=address, **options) as optimizer:
        for step in steps:
            torch.manual_seed(step)
            optimizer.zero_grad()
            rows = sum(table(torch.randint(table.num_embeddings // (1 + step % 3), (16,))) for table in model["tables"])
            model["rest"](rows).square().sum().backward()
            optimizer.step()
        return model.state_dict(), optimizer.state_dict()["state"], model["tables"][0](torch.arange(300_001))


def test_shards_equal_a_single_server(via, shards):
    options = {"name": via["name"], "transport": via["transport"]}
    assert_identical(train(",".join(shards), range(12), **options), train(via["address"], range(12), **options))
    sizes = [status(address)["models"][via["name"]]["bytes"] for address in shards]
    assert max(sizes) < 1.01 * min(sizes)
    whole, single = (status(address)["models"][via["name"]] for address in (",".join(shards), via["address"]))
    assert [whole[key] for key in ("version", "parameters", "bytes")] == [
        single[key] for key in ("version", "parameters", "bytes")
    ]
    assert status(shards[1])["models"][via["name"]]["missing_shards"] == [0, 2]


def test_loading_publishing_and_adding_groups_reach_every_shard(at, shards):
    at, model = at | {"address": ",".join(shards)}, nn.Sequential(Flat(30_000))
    with hogwild.SGD(model, lr=1, **at) as optimizer:
        model.load_state_dict({"0.w": torch.arange(30_000.0)})
        model.append(Flat(20_000))
        optimizer.add_param_group({"params": model[1].parameters()})
        push(optimizer)
        model[1].w.data *= 2
        optimizer.publish()
    assert_identical(
        list(shared_copy(model, at).parameters()), [torch.arange(30_000.0) - 1, torch.full((20_000,), -2.0)]
    )


@pytest.mark.parametrize("bad", ["gradient", "buffer"])
def test_an_invalid_push_reaches_no_shard(at, shards, bad):
    at, model = at | {"address": ",".join(shards)}, Flat(30_000)
    model.register_buffer("mean", torch.zeros(1))
    with hogwild.SGD(model, **at) as optimizer:
        model.w.grad = torch.ones(30_000)
        (model.w.grad if bad == "gradient" else model.mean)[-1] = torch.nan
        with pytest.raises(hogwild.RejectedError, match="'w'" if bad == "gradient" else "'mean'"):
            optimizer.step()
    assert [status(address)["models"][at["name"]]["version"] for address in shards] == [0, 0, 0]


def test_a_wrong_missing_or_reordered_list_is_caught(at, shards):
    a, b, c = shards
    hogwild.SGD(Flat(3), address=f"{a},{b}", name=at["name"]).close()
    for address, words in (
        (f"{b},{a}", f"wrong order; it is {a},{b}"),
        (a, "2 shard.*lists 1"),
        (f"{a},{b},{c}", "2 shard.*lists 3"),
        (f"{c},{b}", f"{c} is not one of them"),
        (f"{a},{a}", "same server twice"),
    ):
        with pytest.raises(hogwild.MismatchError, match=words):
            hogwild.SGD(Flat(3), address=address, name=at["name"])
        with pytest.raises(hogwild.MismatchError, match=words):
            hogwild.pull(Flat(3), address=address, name=at["name"])
    assert at["name"] not in status(c)["models"]


@pytest.mark.long
@pytest.mark.parametrize("transport", ["wire", "shm"])
def test_each_shard_survives_kills(serve, transport):
    servers, model = [serve(), serve()], Flat(3_000_000)
    address = ",".join(server.address for server in servers)
    with hogwild.SGD(model, lr=1, address=address, transport=transport) as optimizer:
        steps = step_through(lambda took: [kills(s, 6, blocks=1)(took) for s in servers], lambda _: push(optimizer))
    assert shared_copy(model, {"address": address}).w.eq(-steps).all()


@pytest.mark.long
def test_export_covers_the_set_and_a_checkpoint_moves_to_another_number_of_shards(serve, at, tmp_path):
    servers = [serve(), serve()]
    state, _, table = train(",".join(server.address for server in servers), range(5))
    for server in servers:
        server.stop()
    folders = ",".join(str(server.directory) for server in servers)
    assert cli("export", folders, tmp_path / "all.safetensors").returncode == 0
    assert_identical(
        safetensors.torch.load_file(tmp_path / "all.safetensors"), dict(state) | {"tables.0.weight": table}
    )
    assert "2 shard(s)" in error_line(cli("export", servers[0].directory, tmp_path / "half.pt"))
    assert "not an empty folder" in error_line(cli("reshard", folders, servers[0].directory))
    undisturbed = train(at["address"], range(10), name=at["name"])
    for count in (1, 3):
        targets = [tmp_path / f"{count}-{number}" for number in range(count)]
        assert cli("reshard", folders, *targets).returncode == 0
        resumed = train(",".join(serve(directory=target).address for target in targets), range(5, 10))
        assert_identical(resumed, undisturbed)


@pytest.mark.parametrize("sharded", [False, True])
def test_bfloat16_rounds_what_is_sent_and_keeps_float32_on_the_server(at, shards, sharded):
    at = at | {"address": ",".join(shards)} if sharded else at
    model = nn.Sequential(nn.Linear(801, 801), Flat(3, dtype=torch.float64), nn.Embedding(5, 3, sparse=True))
    twin = copy.deepcopy(model)
    theirs = torch.optim.SGD(twin.parameters(), lr=2**-10)
    with hogwild.SGD(model, lr=2**-10, compress="bfloat16", **at) as ours:
        for _ in range(3):
            give_gradients(model, twin)
            model[2].weight.grad = model[2].weight.grad.to_sparse(1)
            for parameter in (twin[0].weight, twin[0].bias, twin[2].weight):
                parameter.grad = parameter.grad.bfloat16().float()
            ours.step()
            theirs.step()
        assert ours.transport == "wire"
        assert torch.equal(model[0].weight, twin[0].weight.bfloat16().float())
        assert torch.equal(model[2](torch.tensor([1])), twin[2].weight[1:2].bfloat16().float())
        ours.pull()
        assert_identical(model.state_dict(), twin.state_dict())
        with pytest.raises(hogwild.RejectedError):
            push(ours, torch.nan)
