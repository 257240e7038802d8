"""What a server remembers of edits: final ones, loads that several workers make, and edits of frozen tensors."""

import contextlib

import numpy as np
import pytest
import torch
from commands import exported
from edits import ADD, ASSIGN, Change, edit, floats, register, request
from support import Flat, RawClient, push, shared_copy, wait_until
from torch import nn

import hogwild
from hogwild import HogwildWarning
from hogwild._saved.reading import read_model
from hogwild._saved.reshard import reshard
from hogwild.protocol.errors import CheckpointError
from hogwild.server import history
from hogwild.server.storage import checkpoint
from hogwild.worker.client import queries

SIZE = 9000  # so that it is split among shards


@pytest.fixture
def raw(at):
    """Joins workers to a plain model of two zeros."""
    with contextlib.ExitStack() as stack:

        def raw(count, address=at["address"]):
            clients = [stack.enter_context(RawClient(address, at["name"])) for _ in range(count)]
            register(clients[0], w=floats(0, 0))
            for client in clients:
                joined = client.ask("join", model=at["name"], token=id(client), staleness="plain")
                client.member = {"model": at["name"], "worker": joined["worker"], "epoch": joined["epoch"]}
            return clients

        yield raw


def adding(value):
    return Change(floats(value, 0), floats(0, 0), ADD)


def assigning(value):
    return Change(floats(value, value), floats(np.nan, np.nan), ASSIGN)


# Final edits.


def test_it_waits_for_the_last_worker_and_is_applied_once(raw):
    author, second, last = raw(3)
    second.push([0, -1])
    assert not edit(author, adding(5), final=True, based_on=1).get("dropped")
    edit(author, adding(5), final=True, based_on=1, seq=author.seq)
    for client in (author, second):
        request(client, "leave")
        assert last.weights().tolist() == [0, 1]
    request(last, "leave")
    assert last.weights().tolist() == [5, 1]
    request(raw(1)[0], "leave")
    assert last.weights().tolist() == [5, 1]


@pytest.mark.parametrize("pushed", ["before", "after", "by a newcomer"])
def test_any_push_that_its_worker_has_not_seen_drops_it(raw, pushed):
    author, other = raw(2)
    if pushed == "before":
        other.push([0, -1])
    assert edit(author, adding(5), final=True).get("dropped", False) == (pushed == "before")
    request(author, "leave")
    if pushed == "by a newcomer":
        (newcomer,) = raw(1)
        request(other, "leave")
        other = newcomer
    if pushed != "before":
        other.push([0, -1])
    request(other, "leave")
    assert other.weights().tolist() == [0, 1]


def test_the_same_final_edit_from_every_worker_counts_once(raw):
    clients = raw(3)
    for client in clients:
        edit(client, adding(5), final=True)
    for client in clients:
        request(client, "leave")
    assert client.weights().tolist() == [5, 0]


@pytest.mark.parametrize("dies", ["its author", "another"])
def test_a_dead_worker_is_not_waited_for(raw, at, dies):
    author, other = raw(2)
    edit(author, adding(5), final=True)
    dead, last = (author, other) if dies == "its author" else (other, author)
    dead.socket.close()
    wait_until(lambda: request(last, "census").get("alone"))
    request(last, "leave")
    assert last.weights().tolist() == [5, 0]


def test_a_silent_worker_whose_lease_has_ended_is_waited_for(raw, at, serve):
    server = serve("--lease", 0.1)
    author, silent = raw(2, server.address)
    wait_until(lambda: not server.model(at["name"])["workers"])
    edit(author, adding(5), final=True)
    request(author, "leave")
    silent.push([0, -1])
    request(silent, "leave")
    assert silent.weights().tolist() == [0, 1]


def plain(team, count, at, model=None):
    """The first worker has made the last push, and every weight is -`count`."""
    workers = team(count, model or Flat(SIZE), "SGD", at, lr=1, staleness="plain")
    for _, optimizer in reversed(workers):
        push(optimizer)
    return workers


def values(at):
    return shared_copy(Flat(SIZE), at).w.unique().tolist()


def clip_and_close(model, optimizer):
    model.w.data.clamp_(min=-0.5)
    optimizer.close()


@pytest.mark.parametrize("pushes", [False, True])
def test_a_workers_last_clip_is_shared_unless_another_trains_on(team, at, pushes):
    first, (_, second), (_, last) = plain(team, 3, at)
    clip_and_close(*first)
    second.close()
    assert values(at) == [-3]
    if pushes:
        push(last)
    last.close()
    assert values(at) == [-4 if pushes else -0.5]


def test_no_shard_takes_it_if_a_later_push_has_reached_any(team, at, shards):
    """As when two workers' last pushes reach the shards in different orders."""
    at |= {"address": ",".join(shards)}
    first, (_, other) = plain(team, 2, at)
    with RawClient(shards[-1], at["name"]) as client:
        client.join().push(np.zeros(len(client.weights())))
    clip_and_close(*first)
    other.close()
    assert values(at) == [-2]


@pytest.mark.parametrize("how", ["publish", "close"])
def test_it_does_not_undo_what_the_last_worker_shares_afterwards(team, at, how):
    first, (model, last) = plain(team, 2, at)
    clip_and_close(*first)
    last.pull()
    model.load_state_dict({"w": torch.full((SIZE,), -7.0)})
    getattr(last, how)()
    last.close()
    assert values(at) == [-7]


def on(servers):
    return {"address": ",".join(each.address for each in servers), "name": "default"}


def saved(servers, *options):
    return exported(",".join(str(each.directory) for each in servers), *options)["w"].unique().tolist()


@pytest.mark.parametrize("count", [1, 2], ids=["one server", "shards"])
def test_an_export_has_it_if_the_server_stops_before_the_last_worker_leaves(team, serve, count):
    servers = [serve() for _ in range(count)]
    first, (_, last) = plain(team, 2, on(servers))
    clip_and_close(*first)
    last.checkpoint("mine")
    assert [each.stop() for each in servers] == [0] * count
    assert (saved(servers), saved(servers, "--checkpoint=mine")) == ([-0.5], [-2])
    for each in servers:
        each.start()
    last.close()
    assert values(on(servers)) == [-0.5]


def test_a_rollback_or_a_reshard_of_that_checkpoint_has_it_too(team, serve, tmp_path):
    server = serve()
    first, (_, last) = plain(team, 2, on([server]))
    clip_and_close(*first)
    assert server.stop() == 0
    reshard(server.directory, [tmp_path / "a", tmp_path / "b"])
    assert exported(f"{tmp_path / 'a'},{tmp_path / 'b'}")["w"].unique().tolist() == [-0.5]
    history.roll_back([server.directory], checkpoint.existing(server.directory)[0].name)
    assert values(on([server.start()])) == [-0.5]
    with pytest.warns(HogwildWarning, match="rolled back"):
        last.close()


def test_damage_to_it_is_damage_to_the_checkpoint(team, serve):
    server = serve()
    first, (_, last) = plain(team, 2, on([server]))
    clip_and_close(*first)
    assert server.stop() == 0
    (path,) = checkpoint.existing(server.directory)
    content = (file := path / "model-0.final-edit").read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(CheckpointError, match=r"final-edit does not match"):
        checkpoint.Checkpoint(path)
    file.write_bytes(content)
    server.start()
    last.close()


@pytest.mark.parametrize("pushes", [False, True])
@pytest.mark.parametrize("ending", ["kill", "stop"])
@pytest.mark.parametrize("count", [1, 2], ids=["one server", "shards"])
def test_a_restart_changes_nothing_for_it(team, serve, count, ending, pushes):
    servers = [serve() for _ in range(count)]
    first, (_, last) = plain(team, 2, at := on(servers))
    clip_and_close(*first)
    getattr(servers[-1], ending)()
    servers[-1].start()
    if pushes:
        push(last)
    last.close()
    assert values(at) == [-3 if pushes else -0.5]


def test_readers_see_it_if_the_last_worker_dies(raw, serve):
    server = serve()
    author, other = raw(2, server.address)
    edit(author, adding(5), final=True)
    request(author, "leave")
    at = {"address": server.address, "name": author.model}
    assert shared_copy(Flat(2), at).w.tolist() == [0, 0]
    other.socket.close()
    wait_until(lambda: not server.model(author.model)["workers"])
    queries.checkpoint(server.address, 30)
    assert shared_copy(Flat(2), at).w.tolist() == exported(server.directory)["w"].tolist() == [5, 0]


def test_an_export_refuses_a_checkpoint_that_lacks_a_last_edit(team, serve):
    server = serve()
    ((model, optimizer),) = plain(team, 1, on([server]))
    optimizer.checkpoint()
    clip_and_close(model, optimizer)
    with pytest.raises(CheckpointError, match="hogwild checkpoint"):
        read_model(server.directory)
    queries.checkpoint(server.address, 30)
    assert saved([server]) == [-0.5]


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_a_worker_that_has_yet_to_return_after_a_restart_is_waited_for(team, serve, ending):
    server = serve()
    first, (_, other) = plain(team, 2, at := {"address": server.address, "name": "default"})
    getattr(server, ending)()
    server.start()
    clip_and_close(*first)
    push(other)
    other.close()
    assert values(at) == [-3]


@pytest.mark.parametrize("ending", ["kill", "stop"])
@pytest.mark.parametrize("count", [1, 2], ids=["one server", "shards"])
def test_neither_silence_nor_a_visitor_after_a_restart_applies_it(team, serve, count, ending):
    servers = [serve("--lease", 0.1) for _ in range(count)]
    first, (_, idle) = plain(team, 2, at := on(servers))
    clip_and_close(*first)
    getattr(servers[-1], ending)()
    servers[-1].start()
    wait_until(lambda: not servers[-1].model()["workers"])
    hogwild.SGD(Flat(SIZE), **at).close()
    push(idle)
    idle.close()
    assert values(at) == [-3]


def test_an_export_leaves_it_out_while_another_worker_may_train_on(team, serve):
    server = serve()
    first, (_, other) = plain(team, 2, on([server]))
    clip_and_close(*first)
    other.checkpoint()
    assert saved([server]) == [-2]
    other.close()


# Loads.


def test_the_same_load_counts_once_until_a_worker_has_seen_what_came_of_it(raw):
    first, second, third = raw(3)
    edit(first, assigning(7), load=1)
    first.push([-1, -1])
    edit(second, assigning(7), load=1)
    second.push([-1, -1])
    assert first.weights().tolist() == [9, 9]
    for client, value, fields in [
        (third, 3, {"load": 2}),  # another load
        (third, 3, {"load": 2}),  # the same worker's again
        (second, 7, {"load": 1, "based_on": 2}),
    ]:
        first.push([-1, -1])
        edit(client, assigning(value), **fields)
        assert first.weights().tolist() == [value] * 2


def load_and_push(workers):
    for model, optimizer in workers:
        model.load_state_dict({"w": torch.full((SIZE,), 100.0)})
        push(optimizer)


@pytest.mark.parametrize("sharded", [False, True])
def test_workers_that_all_go_back_to_the_same_weights_keep_each_others_steps(team, via, shards, sharded):
    via |= {"address": ",".join(shards)} if sharded else {}
    workers = plain(team, 4, via)
    for _ in range(2):
        load_and_push(workers)
        assert values(via) == [96]
        for _, optimizer in workers:
            push(optimizer)


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_a_load_counts_once_across_a_restart(team, serve, ending):
    server = serve()
    first, second = plain(team, 2, at := on([server]))
    load_and_push([first])
    getattr(server, ending)()
    server.start()
    load_and_push([second])
    for _, optimizer in (first, second):
        optimizer.close()
    assert values(at) == [98]


def test_workers_that_all_begin_from_one_load_keep_each_others_steps_with_no_warning(team, via):
    load_and_push(team(4, Flat(SIZE), "SGD", via, lr=1, staleness="plain"))
    assert values(via) == [96]


# Frozen tensors.


@pytest.mark.parametrize("size", [3, 3_000_000])
def test_every_edit_of_a_frozen_tensor_reaches_the_others_at_their_next_step(team, via, size):
    start = nn.Sequential(Flat(1), Flat(size).requires_grad_(False))
    (model, optimizer), (others, other) = team(2, start, "SGD", via)
    revisions = []
    with RawClient(via["address"]) as client:
        for number in range(5):
            with torch.no_grad():
                model[1].w[-1], others[1].w[0] = number, -number
            for each, stepper in [(model, optimizer), (others, other), (model, optimizer)]:
                each[0].w.grad = torch.ones(1)
                stepper.step()
            assert [each[1].w[[0, 1, -1]].tolist() for each in (model, others)] == [[-number, 0, number]] * 2
            found = client.ask("describe", model=via["name"])
            revisions.append(found["revision"])
    assert found["live"] == [0, 1] and revisions[-1] == revisions[-3]  # it comes in each reply, with no pull
