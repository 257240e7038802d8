"""Looking after runs: `fresh=True`, `delete`, tags, rollbacks and chosen exports."""

import copy
import json
import re
import shutil
import warnings

import pytest
import torch
from commands import cli, exported
from support import (
    Flat,
    RawClient,
    assert_identical,
    assert_same,
    error_line,
    mlp,
    model_status,
    push,
    shared_copy,
    train,
    wait_until,
)
from torch import nn

import hogwild
from hogwild.worker.client.queries import status


def test_fresh_closes_the_earlier_optimizer_and_trains_as_torch_would(via):
    push(earlier := hogwild.SGD(Flat(3), **via))
    earlier.stop()
    twin = copy.deepcopy(model := mlp())
    with warnings.catch_warnings(action="error"), hogwild.Adam(model, fresh=True, **via) as optimizer:
        assert (optimizer.version, optimizer.stopped) == (0, False)
        train(model, optimizer)
    train(twin, torch.optim.Adam(twin.parameters()))
    assert_same(shared_copy(model, via), twin)
    with pytest.raises(hogwild.HogwildError, match="closed"):
        push(earlier)


def test_fresh_starts_every_shard_again(shards):
    at = {"address": ",".join(shards), "name": "fresh on shards"}
    for _ in range(2):
        with hogwild.SGD(Flat(9000), lr=1, fresh=True, **at) as optimizer:
            push(optimizer)
    assert shared_copy(Flat(9000), at).w.tolist() == [-1] * 9000
    with pytest.raises(hogwild.MismatchError, match="list every shard"):
        hogwild.SGD(Flat(1), fresh=True, **at | {"address": shards[0]})


def test_a_cell_run_again_keeps_the_names_of_its_two_optimizers(shards):
    for _ in range(2):
        pair = [hogwild.SGD(Flat(size), fresh=True, address=shards[1]) for size in (1, 2)]
        for optimizer in pair:
            push(optimizer)
    versions = status(shards[1])["servers"][0]["versions"]
    assert [versions.get(name) for name in ("default", "default-2", "default-3")] == [1, 1, None]


def test_fresh_does_nothing_in_a_restarted_worker(at, monkeypatch):
    with hogwild.SGD(Flat(1), **at) as optimizer:
        push(optimizer)
    monkeypatch.setenv("HOGWILD_RESTARTS", "1")
    with warnings.catch_warnings(action="ignore"), hogwild.SGD(Flat(1), fresh=True, **at) as optimizer:
        assert optimizer.version == 1


def test_a_model_in_use_is_neither_started_again_nor_deleted(at):
    with RawClient(at["address"], at["name"]) as other:
        other.register(1)
        other.join().push([1])
        with pytest.raises(hogwild.HogwildError, match=r"in use by 1 worker.* another name="):
            hogwild.SGD(Flat(1), fresh=True, **at)
        assert "in use" in error_line(cli("delete", at["name"], "--address", at["address"]))
        assert model_status(at)["version"] == 1


def test_a_deleted_model_frees_its_memory_and_stays_deleted(serve, shm):
    def memory():
        return sum(file.stat().st_size for file in shm.rglob("*") if file.is_file())

    server = serve()
    for name, size in (("kept", 1), ("large", 1 << 22)):
        with hogwild.SGD(Flat(size), address=server.address, name=name) as optimizer:
            push(optimizer)
            optimizer.checkpoint()
    before = memory()
    assert "'large' at version 1" in cli("delete", "large", "--address", server.address).stdout
    wait_until(lambda: memory() <= before - (1 << 24))
    assert "it has ['kept']" in error_line(cli("delete", "large", "--address", server.address))
    for crash in (server.kill, server.lose_memory):
        crash()
        assert list(status(server.start().address)["models"]) == ["kept"]


def listed(directory):
    return json.loads(cli("checkpoints", directory, "--json").stdout)


def test_a_tag_is_kept_until_its_own_model_uses_it_again(serve):
    server = serve("--keep", 1)
    first, second = (hogwild.SGD(Flat(1), lr=1, address=server.address, name=name) for name in "ab")
    with first, second:
        for optimizer, tag in ((first, "best"), (first, "best"), (second, "best"), (first, None), (second, None)):
            push(optimizer)
            optimizer.checkpoint(tag)
        for bad in ("", "7", " best", "x" * 65, 3):
            with pytest.raises(ValueError, match="a tag must be"):
                first.checkpoint(bad)
    assert [(each["number"], each["tag"]) for each in listed(server.directory)] == [(2, "best"), (3, "best"), (5, None)]
    assert cli("checkpoint", "--address", server.address, "--tag", "../by hand").returncode == 0
    assert "tagged '../by hand'" in cli("checkpoints", server.directory).stdout
    for name, which, expected in (("a", "best", -2), ("b", "best", -1), ("b", 2, 0)):
        assert exported(server.directory, "--name", name, "--checkpoint", which)["w"].item() == expected
    assert "'b' (checkpoint 3), 'a' (checkpoint 2)" in error_line(cli("rollback", server.directory, "best"))
    assert "has no checkpoint '1'; it has 2, 3, 6" in error_line(cli("rollback", server.directory, 1))
    server.stop()
    assert "from checkpoint 2" in cli("rollback", server.directory, "best", "--name", "a").stdout


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_rollback_brings_back_weights_and_state_on_every_shard_and_can_be_undone(serve, ending):
    servers, twin = [serve(), serve()], copy.deepcopy(model := nn.Sequential(nn.Linear(5, 2000), nn.Linear(2000, 3)))
    at = {"address": ",".join(each.address for each in servers)}
    folders = ",".join(str(each.directory) for each in servers)
    with hogwild.Adam(model, **at) as optimizer:
        train(model, optimizer)
        optimizer.checkpoint("best")
        train(model, optimizer, steps=range(10, 15))
    last = copy.deepcopy(model.state_dict())
    assert "stop it, then roll back" in error_line(cli("rollback", folders, "best"))
    for server in servers:
        getattr(server, ending)()
    (undo,) = set(re.findall(r"roll back to (\d+)", cli("rollback", folders, "best").stdout))
    assert_identical(exported(folders, "--checkpoint", undo), dict(last))
    for server in servers:
        server.start()
    with warnings.catch_warnings(action="ignore"), hogwild.Adam(model, **at) as optimizer:
        assert optimizer.version == 3
        train(model, optimizer, steps=range(3, 6))
    train(twin, torch.optim.Adam(twin.parameters()), steps=range(6))
    assert_same(model, twin)


def test_the_trained_tensors_and_the_first_model_make_the_whole(serve):
    server, model = serve(), nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 3))
    model[0].requires_grad_(False)
    first = copy.deepcopy(model)
    with hogwild.SGD(model, lr=0.1, address=server.address) as optimizer:
        train(model, optimizer)
        model[2].requires_grad_(False)  # it has been trained, so it is still needed
        train(model, optimizer)
        optimizer.checkpoint()
    missing = first.load_state_dict(exported(server.directory, "--trained-only"), strict=False).missing_keys
    assert missing == ["0.weight", "0.bias"]
    assert_same(first, model, rtol=0, atol=0)


def test_leaving_out_what_an_earlier_stage_trained_is_warned_of(serve, tmp_path):
    server, model = serve(), mlp()
    for name in ("whole", "head"):
        with hogwild.SGD(model, lr=0.1, address=server.address, name=name) as optimizer:
            train(model, optimizer)
        model[0].requires_grad_(False)
    server.stop()
    result = cli("export", server.directory, tmp_path / "head.pt", "--name=head", "--trained-only")
    assert "leaves out '0.bias', '0.weight', which model 'whole' trained" in result.stderr
    assert list(torch.load(tmp_path / "head.pt")) == ["2.weight", "2.bias"]


@pytest.mark.parametrize("change", ["edit", "load", "publish", "replace"])
def test_a_frozen_tensor_that_was_changed_counts_as_trained(serve, change):
    server, model = serve(), mlp()
    model[0].requires_grad_(False)
    first = copy.deepcopy(model)
    with hogwild.SGD(model, lr=0.1, address=server.address) as optimizer:
        train(model, optimizer)
        if change == "edit":
            model[0].weight[0] = 0
        elif change == "replace":
            model[0].weight = nn.Parameter(torch.randn(37, 5), requires_grad=False)
        else:
            model.load_state_dict({"0.weight": torch.randn(37, 5)}, strict=False)
        if change == "publish":
            optimizer.publish()
        train(model, optimizer)
    server.stop()
    server.start().stop()
    assert first.load_state_dict(exported(server.directory, "--trained-only"), strict=False).missing_keys == ["0.bias"]
    assert_same(first, model, rtol=0, atol=0)


@pytest.mark.parametrize(("state", "remedy"), [("dead", "hogwild clean"), ("idle", "hogwild checkpoint")])
def test_an_export_never_passes_off_an_old_checkpoint_as_the_end_of_training(serve, tmp_path, state, remedy):
    server, model = serve(), mlp()
    with hogwild.SGD(model, lr=0.1, address=server.address) as optimizer:
        train(model, optimizer)
        optimizer.checkpoint("early")
        early = copy.deepcopy(model.state_dict())
        train(model, optimizer)
        torch.testing.assert_close(exported(server.directory), early, rtol=0, atol=0)  # training goes on
    if state == "dead":
        server.kill()
    refused = cli("export", server.directory, tmp_path / "model.pt")
    assert refused.returncode and remedy in refused.stderr and not (tmp_path / "model.pt").exists()
    torch.testing.assert_close(exported(server.directory, "--checkpoint=early"), early, rtol=0, atol=0)
    done = cli("clean") if state == "dead" else cli("checkpoint", "--address", server.address)
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(exported(server.directory), model.state_dict(), rtol=0, atol=0)


def test_a_rollback_counts_even_if_a_killed_servers_memory_is_on_another_machine(serve, shm):
    server = serve()
    with hogwild.SGD(Flat(1), lr=1, **(at := {"address": server.address, "name": "default"})) as optimizer:
        push(optimizer)
        optimizer.checkpoint("best")
        push(optimizer)
    server.kill()
    hidden = (arena := server.arena).rename(shm / "elsewhere")
    assert "its last checkpoint" in cli("export", server.directory, server.directory / "model.pt").stderr
    assert cli("rollback", server.directory, "best").returncode == 0
    hidden.rename(arena)
    server.start()
    assert shared_copy(Flat(1), at).w.item() == -1
    shutil.rmtree(arena)


def test_a_waiting_worker_does_not_bring_back_a_model_that_a_rollback_removed(serve):
    server = serve()
    with hogwild.SGD(Flat(1), lr=1, address=server.address) as optimizer:
        optimizer.checkpoint("best")
    with hogwild.SGD(Flat(1), lr=1, address=server.address, name="later") as optimizer:
        push(optimizer)
        server.stop()
        (undo,) = re.findall(r"roll back to (\d+)", cli("rollback", server.directory, "best").stdout)
        server.start()
        with pytest.raises(hogwild.MismatchError, match="while this worker was away"):
            push(optimizer)
    assert list(status(server.address)["models"]) == ["default"]
    server.stop()
    assert cli("rollback", server.directory, undo).returncode == 0
    assert shared_copy(Flat(1), {"address": server.start().address, "name": "later"}).w.item() == -1


def test_a_tag_from_the_command_line_replaces_a_scripts_for_an_export_too(serve):
    server = serve()
    with hogwild.SGD(Flat(1), lr=1, address=server.address) as optimizer:
        optimizer.checkpoint("best")
        push(optimizer)
    assert cli("checkpoint", "--address", server.address, "--tag", "best").returncode == 0
    assert exported(server.directory, "--checkpoint", "best")["w"].item() == -1


def test_fresh_replaces_a_model_that_has_overflowed_and_never_offers_it_as_a_sound_copy(serve):
    server = serve()
    for lr in (1, 1e30, 1e30):
        with hogwild.SGD(Flat(1), lr=lr, fresh=True, address=server.address) as optimizer:
            assert optimizer.version == 0
            push(optimizer, 1e10)
    server.stop()
    assert "No checkpoint of it is sound" in error_line(cli("export", server.directory, server.directory / "model.pt"))
    assert "Checkpoint 1 is sound" not in server.log


@pytest.mark.parametrize("phases", [("frozen", "whole"), ("head", "whole"), ("whole", "head")])
def test_after_a_second_phase_the_first_ones_weights_are_not_given_unasked(serve, tmp_path, phases):
    server, model = serve(), mlp()
    for phase in phases:
        model[0].requires_grad_(phase != "frozen")
        optimizer = hogwild.SGD((model[2] if phase == "head" else model).parameters(), lr=0.1, address=server.address)
        train(model, optimizer)
    optimizer.checkpoint()
    last = model[2] if phases[1] == "head" else model
    refused = cli("export", server.directory, tmp_path / "model.pt")
    assert refused.returncode and "--name default-2" in refused.stderr and not (tmp_path / "model.pt").exists()
    torch.testing.assert_close(exported(server.directory, "--name=default-2"), last.state_dict(), rtol=0, atol=0)
    with pytest.raises(hogwild.HogwildError, match="name='default-2'"):
        hogwild.pull(mlp(), server.address)
    optimizer.close()


def test_a_second_optimizer_of_another_module_leaves_no_doubt(serve):
    server, actor, critic = serve(), mlp(), mlp()
    critic[2] = nn.Linear(critic[2].in_features, 1)
    with (
        hogwild.SGD(actor, lr=0.1, address=server.address) as first,
        hogwild.SGD(critic, address=server.address) as second,
    ):
        train(actor, first)
        train(critic, second)
        first.checkpoint()
    hogwild.pull(pulled := mlp(), server.address)
    assert_identical(pulled.state_dict(), actor.state_dict())
    torch.testing.assert_close(exported(server.directory), actor.state_dict(), rtol=0, atol=0)


def test_an_export_on_another_machine_refuses_a_checkpoint_that_lacks_the_end(serve, shm):
    server = serve()
    with hogwild.SGD(Flat(1), lr=1, address=server.address) as optimizer:
        optimizer.checkpoint()
        push(optimizer)
    server.kill()
    server.arena.rename(shm / "elsewhere")
    refused = cli("export", server.directory, server.directory / "model.pt")
    assert "ended at version 1" in error_line(refused) and "--checkpoint 1" in refused.stderr
