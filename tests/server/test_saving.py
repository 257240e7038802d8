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
    assert format_of(newest(server)) == 6
    assert_identical(exported(server.directory, "--checkpoint=early")["0.weight"], early)
    shutil.copytree(newest(server), tmp_path / "copy/checkpoints/1")
    copy = serve(directory=tmp_path / "copy")
    assert (server.stop(), copy.stop(), format_of(newest(server))) == (0, 0, 6)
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
