"""Saves that write only changes, and saves that go wrong."""

import json
import resource
import shutil

import pytest
import torch
from commands import cli, exported
from safetensors.torch import load_file
from support import ROOT, Flat, RawClient, assert_identical, error_line, push, resident_bytes, wait_until
from torch import nn

import hogwild
from hogwild.server.storage import checkpoint
from hogwild.server.storage.catalog import Catalog, unpruned
from hogwild.server.storage.manifest import Manifest, write_manifest
from hogwild.worker.client.queries import status

pytestmark = pytest.mark.slow
ROWS, WIDTH = 50_001, 25  # so that neither rows nor the table end with a stretch


def recommender():
    return nn.Sequential(hogwild.Embedding(ROWS, WIDTH), nn.Linear(WIDTH, 1))


def step(model, optimizer, ids):
    optimizer.zero_grad()
    model(ids).square().mean().backward()
    optimizer.step()


def newest(server):
    return checkpoint.existing(server.directory)[0]


def format_of(folder):
    return json.loads((folder / "manifest.json").read_text())["format"]


def errors(server):
    return " ".join(status(server.address, 30)["servers"][0]["errors"])


@pytest.mark.parametrize("transport", ["wire", "direct"])
def test_a_table_is_saved_by_its_changes_and_every_checkpoint_is_whole(serve, transport, tmp_path):
    server, model, sizes = serve("--keep", 1), recommender(), []
    with hogwild.Adagrad(model, address=server.address, transport=transport) as optimizer:
        for number in range(6):
            step(model, optimizer, torch.cat([torch.randint(ROWS, (50,)), torch.tensor([0, ROWS - number % 2 - 1])]))
            optimizer.checkpoint("early" if number == 2 else None)
            sizes.append(max(newest(server).glob("model*")).stat().st_size)
            with torch.no_grad():
                table = model[0](torch.arange(ROWS))
            if number == 2:
                early = table
    assert sizes[0] > 8 * ROWS * WIDTH > 100 * max(sizes[1:])
    assert format_of(newest(server)) == 7
    assert_identical(exported(server.directory, "--checkpoint=early")["0.weight"], early)
    shutil.copytree(newest(server), tmp_path / "copy/checkpoints/1")
    copy = serve(directory=tmp_path / "copy")
    assert (server.stop(), copy.stop(), format_of(newest(server))) == (0, 0, 7)
    whole, restored = (load_file(newest(each) / "model-0.safetensors") for each in (server, copy))
    assert_identical(restored, whole)
    assert_identical(whole["weights/0.weight"], table)


def test_damage_to_a_shared_file_leaves_a_checkpoint_and_is_not_built_upon(serve):
    server, model = serve("--keep", 2), recommender()
    with hogwild.SGD(model, address=server.address) as optimizer:
        for ids in (ROWS, ROWS, 1, 1, 1):
            step(model, optimizer, torch.arange(ids))
            optimizer.checkpoint()
        (newest(server) / "model-0.base.safetensors").write_bytes(b"")
        assert checkpoint.latest(server.directory).manifest.models[0].version == 1
        optimizer.checkpoint()
        assert checkpoint.latest(server.directory).manifest.models[0].version == 5


def test_changes_made_during_saves_are_in_the_next(serve):
    server, model = serve("--checkpoint-every", 0.01), recommender()
    with hogwild.SGD(model, address=server.address) as optimizer:
        while not (checkpoint.existing(server.directory) and int(newest(server).name) > 20):
            step(model, optimizer, torch.randint(300, (20,)))
        optimizer.checkpoint("last")
        with torch.no_grad():
            assert_identical(exported(server.directory, "--checkpoint=last")["0.weight"], model[0](torch.arange(ROWS)))


@pytest.mark.long
@pytest.mark.parametrize("size", [1, 2_000_000])
def test_an_overflow_is_named_and_takes_neither_a_tag_nor_the_last_sound_checkpoint(serve, size):
    server, model = serve("--keep", 1), Flat(size)
    with hogwild.SGD(model, lr=1, address=server.address) as optimizer:
        push(optimizer)
        optimizer.checkpoint()
        model.w.grad.zero_()[0] = 1e10
        optimizer.step(lr=1e30)
        for _ in range(3):
            optimizer.checkpoint()
        assert "'w' holds a NaN or an infinity" in errors(server)
        with pytest.raises(hogwild.CheckpointError, match="stays where it was"):
            optimizer.checkpoint("best")
    server.stop()
    assert "--checkpoint 1" in error_line(cli("export", server.directory, server.directory / "model.pt"))
    assert "has overflowed" in cli("checkpoints", server.directory).stdout
    assert cli("rollback", server.directory, 1).returncode == 0
    assert exported(server.directory)["w"].eq(-1).all()


def test_counts_with_no_room_to_grow_are_refused(at):
    with RawClient(at["address"], at["name"]) as client:
        client.register(1)
        assert "seq" in client.join().push([1], seq=1 << 56)["message"]
        assert "steps" in client.ask("store", arrays=[], steps=[[0, 1 << 56]], seq=1, **client.member)["message"]


@pytest.mark.long
def test_a_periodic_save_that_ran_out_of_memory_is_shown_and_retried(serve):
    server = serve("--checkpoint-every", 0.2, prefix=[])
    unlimited = resource.getrlimit(resource.RLIMIT_DATA)
    with hogwild.SGD(Flat(1 << 22), lr=1, address=server.address) as optimizer:
        push(optimizer)
        server.kill()
        pid = server.start().process.pid  # it has no freed memory to use
        resource.prlimit(pid, resource.RLIMIT_DATA, (resident_bytes(pid, "VmData") + (2 << 20), unlimited[1]))
        wait_until(lambda: "memory" in errors(server))
        resource.prlimit(pid, resource.RLIMIT_DATA, unlimited)
        wait_until(lambda: not errors(server))
    assert exported(server.directory)["w"].eq(-1).all()


def test_tensorboard_files_that_cannot_be_written_are_shown_and_retried(serve):
    server = serve()
    (blocker := server.directory / "tensorboard").touch()
    with hogwild.SGD(Flat(1), address=server.address) as optimizer:
        wait_until(lambda: optimizer.report(loss=1) or "TensorBoard" in errors(server))
        blocker.unlink()
        wait_until(lambda: optimizer.report(loss=1) or not errors(server))
    assert list(blocker.iterdir())


def test_a_stored_checkpoint_of_format_2_opens():
    expected = torch.arange(200.0)
    expected[70], expected[199] = -2, -3
    assert_identical(exported(ROOT / "tests/data/format-2")["w"], expected)


@pytest.mark.parametrize("transport", ["wire", "journaled"])
def test_after_any_change_a_save_of_the_changes_equals_the_servers_arrays(serve, transport):
    def train(ids):
        optimizer.zero_grad()
        (model["keyed"](ids << 20).sum() + model["fixed"](ids).square().sum() + model["sparse"](ids).sum()).backward()
        optimizer.step()

    def arrays(path):
        return {key: each.tobytes() for key, each in checkpoint.Checkpoint(path).arrays["default"].items()}

    server, keyed = serve(), hogwild.KeyedEmbedding(WIDTH, max_rows=3000, min_count=2, steps_to_live=9)
    tables = {"keyed": keyed, "fixed": hogwild.Embedding(ROWS, WIDTH), "sparse": nn.Embedding(ROWS, 3, sparse=True)}
    model = nn.ModuleDict(tables)
    changes = [
        *[lambda: train(torch.randint(4000, (3000,)))] * 4,
        lambda: keyed(keyed.ids()[:50]),  # which only counts their uses
        lambda: keyed.delete(keyed.ids()[::5]),
        lambda: keyed.assign([1, 2], torch.ones(2, WIDTH)),
        lambda: model["fixed"].assign([0, ROWS - 1], torch.ones(2, WIDTH)),
        lambda: (model["sparse"].weight.data[ROWS - 1].add_(1), train(torch.arange(3))),
    ]
    with hogwild.Adagrad(model, address=server.address, transport=transport) as optimizer:
        for change in (*changes[:2], *changes):
            change()
            keyed.ids()  # which removes the rows that have expired
            optimizer.checkpoint()
        optimizer.checkpoint("layers")
    layered = checkpoint.existing(server.directory)[0]
    assert server.stop() == 0 and len(list(layered.glob("*.changes-*"))) >= 7
    assert arrays(layered) == arrays(checkpoint.existing(server.directory)[0])


def test_by_default_a_lost_machine_costs_only_what_came_after_a_recent_save(serve):
    def saved_versions():
        return [each.version for each in Catalog(server.directory).refresh().newest_models()]

    server = serve(automatic=True)
    with hogwild.SGD(model := Flat(4), address=server.address) as optimizer:
        for _ in range(2):
            push(optimizer)
            wait_until(lambda: saved_versions() == [optimizer.version], 50)
    server.lose_memory()
    assert server.start().model()["version"] == 2 and model.w.any()


def test_frequent_saves_push_out_neither_older_ones_nor_those_that_were_asked_for(tmp_path):
    catalog, asked = Catalog(tmp_path), 7110
    for number, seconds in enumerate([*range(0, 7000, 500), *range(7000, 7200, 10)], 1):
        (folder := tmp_path / "checkpoints" / f"{number:06d}").mkdir(parents=True)
        write_manifest(folder, Manifest("server", seconds, False, [], is_automatic=seconds != asked))
        catalog.refresh().prune(3)
        assert len(catalog.refresh().records) <= 6
    assert [each.label.created for each in catalog.records] == [7190, 7140, asked, 7080, 4000, 0]


def test_a_checkpoint_that_is_being_read_is_not_pruned(serve):
    server = serve("--keep", 1)
    with hogwild.SGD(Flat(4), address=server.address) as optimizer:
        optimizer.checkpoint()
        with unpruned(first := checkpoint.existing(server.directory)[0]):
            optimizer.checkpoint()
            assert first.exists()
        optimizer.checkpoint()
        assert not first.exists()
