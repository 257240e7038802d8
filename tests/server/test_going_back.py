"""Tags, spares and rollbacks, when files are damaged or a shard fails, and what workers keep of an undone history."""

import shutil

import pytest
import torch
from commands import cli, exported, refusal_to_serve
from support import Flat, error_line, push, shared_copy
from torch import nn
from variants import long

import hogwild
from hogwild.server import history
from hogwild.server.storage import checkpoint, saving
from hogwild.worker.client import queries

pytestmark = pytest.mark.filterwarnings("ignore:.*has been rolled back")

SMALL, LARGE = 9000, 1 << 20  # elements: enough to be split among shards, and to be saved in layers


def on(*servers, name="default"):
    return {"address": ",".join(each.address for each in servers), "name": name}


def folders(*servers):
    return ",".join(str(each.directory) for each in servers)


def sgd(model, *servers, name="default", **options):
    return hogwild.SGD(model, **{"lr": 1, "staleness": "plain"} | options, **on(*servers, name=name))


def add(optimizer, times=1):
    for _ in range(times):
        push(optimizer, -1)


def saved(directory, *options):
    return exported(directory, *options)["w"].unique().tolist()


def live(*servers, size=SMALL):
    return shared_copy(Flat(size), on(*servers)).w.unique().tolist()


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def refused_export(directory, *options):
    return error_line(cli("export", directory, "/dev/null/model.pt", *options))


# Spares.


def add_to_one_element(model, optimizer):
    model.w.grad = torch.zeros(LARGE)
    model.w.grad[0] = -1
    optimizer.step()


@pytest.mark.parametrize("start", ["new", "resumed", "rolled back"])
@pytest.mark.parametrize("saves", [2, 6])
def test_no_one_file_is_in_every_checkpoint(serve, start, saves):
    server, least = serve(), 1
    if start != "new":
        with sgd(Flat(LARGE), server) as optimizer:
            add(optimizer, least := 5)
            optimizer.checkpoint("good")
            add(optimizer, 100 * (start == "rolled back"))
        assert server.stop() == 0
        if start == "rolled back":
            assert cli("rollback", server.directory, "good").returncode == 0
        queries.checkpoint(server.start().address, 30)
    with sgd(model := Flat(LARGE), server) as optimizer:
        for _ in range(saves):
            add_to_one_element(model, optimizer)
            optimizer.checkpoint("good")
    server.lose_memory()
    flip_a_byte(max(checkpoint.existing(server.directory)[0].iterdir(), key=lambda path: path.stat().st_size))
    assert least <= max(live(server.start(), size=LARGE)) < least + saves


def test_damage_to_a_rollback_does_not_undo_it(serve):
    with sgd(Flat(SMALL), server := serve()) as optimizer:
        optimizer.checkpoint("good")
        add(optimizer)
    assert server.stop() == cli("rollback", server.directory, "good").returncode == 0
    flip_a_byte(checkpoint.existing(server.directory)[0] / "manifest.json")
    assert "rollback` again" in refusal_to_serve("--bind", server.address, "--dir", server.directory)
    assert cli("rollback", server.directory, "good").returncode == 0
    assert live(server.start()) == [0]


def test_damage_does_not_bring_a_deleted_model_back(serve):
    with sgd(Flat(SMALL), server := serve()) as optimizer:
        optimizer.checkpoint()
    queries.delete(server.address, "default", 30)
    server.lose_memory()
    flip_a_byte(checkpoint.existing(server.directory)[0] / "manifest.json")
    assert queries.status(server.start().address, 30)["models"] == {}


# Tags.


@pytest.mark.parametrize(
    "files", [["manifest.json"], ["manifest.json", "label.json"], ["model-0.safetensors"]], ids=str
)
@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_tag_whose_checkpoint_is_damaged_is_an_error(serve, files, is_resumed):
    with sgd(Flat(SMALL), server := serve()) as optimizer:
        for tag in ("first", "best", "best"):
            add(optimizer)
            optimizer.checkpoint(tag)
    server.lose_memory()
    for name in files:
        (checkpoint.existing(server.directory)[0] / name).write_text("{")
    if is_resumed:
        server.start()
        for _ in range(4):
            queries.checkpoint(server.address, 30)
        assert server.stop() == 0
    assert "is damaged" in refused_export(server.directory, "--checkpoint=best")
    assert "is damaged" in error_line(cli("rollback", server.directory, "best"))
    if "label.json" not in files:
        assert saved(server.directory, "--checkpoint=first") == [1]


@pytest.mark.parametrize("count", [1, 2], ids=["one server", "shards"])
def test_fresh_keeps_the_last_trained_model_under_a_tag(serve, count):
    servers = [serve() for _ in range(count)]
    with sgd(Flat(SMALL), *servers) as optimizer:
        add(optimizer, 7)
    sgd(Flat(1), *servers, fresh=True).close()
    with sgd(Flat(2), *servers, fresh=True) as optimizer:
        for _ in range(4):
            add(optimizer)
            optimizer.checkpoint()
    assert saved(folders(*servers), "--checkpoint=replaced") == [7]


def test_fresh_keeps_a_model_that_was_only_loaded_unless_it_has_kept_another(serve):
    server = serve()
    for value in (3.0, 4.0, 5.0):
        with sgd(model := Flat(1), server, fresh=True):
            model.load_state_dict({"w": torch.tensor([value])})
    assert saved(server.directory, "--checkpoint=replaced") == [3]


# Shards.


@pytest.fixture
def shards_at_7(serve):
    """With the tag `best` at 2."""
    servers = serve(), serve()
    with sgd(Flat(SMALL), *servers) as optimizer:
        add(optimizer, 2)
        optimizer.checkpoint("best")
        add(optimizer, 5)
    return servers


@pytest.mark.parametrize("failing", [0, 1])
def test_a_tag_that_one_shard_cannot_save_stays_where_it_was(shards_at_7, failing):
    servers, draft = shards_at_7, shards_at_7[failing].directory / "checkpoints/unfinished"
    with sgd(Flat(SMALL), *servers) as optimizer:
        draft.write_text("in the way")
        for _ in range(4):
            with pytest.raises(hogwild.CheckpointError):
                optimizer.checkpoint("best")
        draft.unlink()
        assert saved(folders(*servers), "--checkpoint=best") == [2]
        for _ in range(4):
            optimizer.checkpoint()
        assert saved(folders(*servers), "--checkpoint=best") == [2]
        assert [len(checkpoint.existing(each.directory)) for each in servers] == [4, 4]
        for tag in ("best", None, None, None):
            optimizer.checkpoint(tag)
    assert saved(folders(*servers), "--checkpoint=best") == [7]
    assert [len(checkpoint.existing(each.directory)) for each in servers] == [4, 4]


@pytest.mark.parametrize("fault", ["its draft", "its commit", "it is left out"])
def test_a_rollback_that_fails_on_one_shard_changes_none(shards_at_7, monkeypatch, fault):
    servers, sync = shards_at_7, saving.sync_folder
    assert [each.stop() for each in servers] == [0, 0]

    def failing(path):
        if path == servers[1].directory / ("checkpoints/unfinished" if fault == "its draft" else "checkpoints"):
            raise OSError(28, "No space left on device")
        sync(path)

    monkeypatch.setattr(saving, "sync_folder", failing)
    with pytest.raises(hogwild.CheckpointError):
        history.roll_back([each.directory for each in servers[: 1 if fault == "it is left out" else 2]], "best")
    assert live(*(each.start() for each in servers)) == [7]


@pytest.mark.parametrize("cause", ["half a rollback", "a lost machine"])
def test_shards_that_do_not_match_are_refused_until_they_are_rolled_back(shards_at_7, cause):
    servers = shards_at_7
    if cause == "a lost machine":
        servers[1].lose_memory()
        servers[1].start()
    assert [each.stop() for each in servers] == [0, 0]
    if cause == "half a rollback":
        assert cli("rollback", folders(*servers), "best").returncode == 0
        shutil.rmtree(checkpoint.existing(servers[0].directory)[0])
    assert "do not match" in refused_export(folders(*servers))
    assert "do not match" in error_line(cli("reshard", folders(*servers), servers[0].directory.with_name("new")))
    for each in servers:
        each.start()
    for use in (lambda: live(*servers), lambda: sgd(Flat(SMALL), *servers)):
        with pytest.raises(hogwild.MismatchError, match=r"do not match.*hogwild rollback"):
            use()
    assert [each.stop() for each in servers] == [0, 0]
    numbers = ",".join(checkpoint.existing(each.directory)[0].name for each in servers)
    for which, expected in ((numbers, [2, 7]), ("best", [2])):
        assert cli("rollback", folders(*servers), which).returncode == 0
        assert saved(folders(*servers)) == live(*(each.start() for each in servers)) == expected
        assert [each.stop() for each in servers] == [0, 0]


@pytest.mark.parametrize("change", ["load", "publish", "one push"])
def test_a_shard_that_has_lost_only_the_last_change_is_refused(serve, change):
    servers = serve(), serve()
    with sgd(model := Flat(SMALL), *servers) as optimizer:
        add(optimizer, 2)
        optimizer.checkpoint()
        add(optimizer) if change == "one push" else model.load_state_dict({"w": torch.full((SMALL,), 7.0)})
        optimizer.publish() if change == "publish" else None
    servers[1].lose_memory()
    with pytest.raises(hogwild.MismatchError, match="do not match"):
        live(servers[0], servers[1].start())
    assert [each.stop() for each in servers] == [0, 0]
    assert "do not match" in refused_export(folders(*servers))


# What workers hold.


@pytest.mark.parametrize("then", ["checkpoint", "close"])
def test_a_model_that_may_be_saved_next_goes_back_too(serve, then):
    with sgd(model := Flat(1), server := serve()) as optimizer:
        add(optimizer)
        optimizer.checkpoint("good")
        add(optimizer, 5)
        roll_back(server)
        getattr(optimizer, then)()
        assert model.w.item() == 1


def spike(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = 1e8 * torch.randn(parameter.shape)
    optimizer.step()


def roll_back(server):
    assert server.stop() == cli("rollback", server.directory, "good").returncode == 0
    server.start()


@pytest.mark.parametrize("undo", ["rollback", "publish", "load", "another's publish"])
def test_int8_rounding_does_not_bring_a_blow_up_back(serve, undo):
    server, model = serve(), Flat(1024)
    with sgd(model, server, compress="int8") as optimizer:
        optimizer.checkpoint("good")
        spike(model, optimizer)
        if undo == "rollback":
            roll_back(server)
            optimizer.pull()
        elif undo == "another's publish":
            with sgd(other := Flat(1024), server) as publisher:
                other.w.data.zero_()
                publisher.publish()
        else:
            model.load_state_dict({"w": torch.zeros(1024)})
            optimizer.publish() if undo == "publish" else None
        add(optimizer)
        assert model.w.unique().tolist() == pytest.approx([1])
        add(optimizer, 2)
    assert live(server, size=1024) == pytest.approx([3])


@pytest.mark.parametrize("hears_by", ["step", "report", "pull"])
@pytest.mark.parametrize("transport", ["journaled", *long("wire")])
def test_gradients_edits_and_statistics_from_before_a_rollback_are_dropped(serve, hears_by, transport):
    server, model = serve(), nn.Sequential(Flat(4), nn.BatchNorm1d(2, affine=False))
    with sgd(model, server, accumulate=2, transport=transport) as optimizer:
        add(optimizer, 2)
        optimizer.checkpoint("good")
        for _ in range(3):  # which leaves one in the window
            spike(model, optimizer)
        model[0].w.data.mul_(0.5)
        model[1](torch.full((2, 2), 1e8))
        roll_back(server)
        {"step": lambda: None, "report": lambda: optimizer.report(loss=1), "pull": optimizer.pull}[hears_by]()
        push(optimizer, 0)
        push(optimizer, 0)
    for each in (model, shared_copy(model, on(server))):
        assert (each[0].w.tolist(), each[1].running_mean.tolist()) == ([1] * 4, [0, 0])


def test_a_followed_schedule_goes_back_with_the_version(serve):
    with sgd(Flat(1), server := serve()) as optimizer:
        optimizer.follow(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
        add(optimizer, 2)
        optimizer.checkpoint("good")
        add(optimizer, 5)
        roll_back(server)
        optimizer.pull()
        assert optimizer.param_groups[0]["lr"] == 0.25


@pytest.mark.parametrize("compress", [None, "int8"])
def test_a_local_optimizers_momentum_does_not_bring_a_blow_up_back(serve, compress):
    server, model = serve(), Flat(1024)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
    with hogwild.LocalSteps(model, optimizer, every=1, compress=compress, **on(server)) as local:
        add(optimizer)
        local.checkpoint("good")
        spike(model, optimizer)
        roll_back(server)
        add(optimizer, 3)  # the first only hears of it
    assert live(server, size=1024) == pytest.approx([1 + 1 + 1.9], abs=0.05)
