"""Saving, resuming, damage, export and leftover memory."""

import concurrent.futures
import copy
import json
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import safetensors.torch
import support
import torch
from commands import cli, refusal_to_serve
from support import (
    ROOT,
    Flat,
    RawClient,
    assert_identical,
    error_line,
    give_gradients,
    process_state,
    push,
    resident_bytes,
    shared_copy,
    wait_until,
)
from torch import nn
from variants import long

import hogwild

pytestmark = pytest.mark.slow


def varied_model():
    torch.manual_seed(1)
    model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 9), nn.Linear(9, 3).bfloat16(), Flat())
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    model.append(Flat(0, 2)).append(Flat(3, dtype=torch.float16)).append(Flat(600, 600, dtype=torch.float64))
    return model


def train(model, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        model[1](torch.randn(8, 4))
        give_gradients(model)
        optimizer.step()


def checkpoints(server):
    return sorted(path.name for path in (server.directory / "checkpoints").iterdir())


def weight(server):
    return shared_copy(Flat(3), {"address": server.address}).w[0].item()


@pytest.mark.parametrize("number", [signal.SIGINT, *long(signal.SIGTERM)])
def test_a_stop_and_resume_is_bit_identical_to_no_stop(serve, shm, at, number):
    server, model, calm = serve(prefix=[]), varied_model(), varied_model()
    with hogwild.AdamW(model, address=server.address, staleness="scale") as optimizer:
        train(model, optimizer, range(5))
        optimizer.report(loss=2)
    assert server.stop(number) == 0
    assert not list(shm.iterdir())
    server.start()
    model = varied_model()
    with hogwild.AdamW(model, address=server.address) as optimizer, hogwild.AdamW(calm, **at) as unstopped:
        train(model, optimizer, range(5, 10))
        train(calm, unstopped, range(10))
        assert optimizer.version == 10
        assert_identical(model.state_dict(), calm.state_dict())
        assert_identical(optimizer.state_dict()["state"], unstopped.state_dict()["state"])
    assert (server.model()["metrics"]["loss"]["last"], server.model()["staleness"]["policy"]) == (2, "scale")


def test_the_files_are_safetensors_and_exports_load_strictly(serve, tmp_path):
    server, model = serve(), varied_model()
    with hogwild.Adam(model, address=server.address) as optimizer:
        train(model, optimizer, range(3))
        moment = optimizer.state_dict()["state"][0]["exp_avg"]
    server.stop()
    saved = safetensors.torch.load_file(server.directory / "checkpoints/000001/model-0.safetensors")
    assert_identical([saved["weights/0.weight"], saved["exp_avg/0.weight"]], [model[0].weight.data, moment])
    for name, load in (("model.pt", torch.load), ("model.safetensors", safetensors.torch.load_file)):
        assert cli("export", server.directory, tmp_path / name).returncode == 0
        assert_identical(load(tmp_path / name), dict(model.state_dict()))
        varied_model().load_state_dict(load(tmp_path / name), strict=True)
    assert "no model 'other'" in error_line(cli("export", server.directory, tmp_path / "a.pt", "--name", "other"))
    assert ".safetensors" in error_line(cli("export", server.directory, tmp_path / "a.onnx"))
    assert "no checkpoint" in error_line(cli("export", tmp_path / "nowhere", tmp_path / "a.pt"))


def test_export_merges_optimizers_over_one_module_but_not_twins(serve, tmp_path):
    server, model = serve(), nn.Sequential(Flat(1), Flat(1))
    for name, part, value in (("a", model[0], 1), ("b", model[1], 2), ("twin", model[0], 3)):
        with hogwild.SGD(
            model, lr=1, groups=[{"params": part.parameters()}], address=server.address, name=name
        ) as optimizer:
            push(optimizer, value)
    server.stop()
    file = tmp_path / "model.safetensors"
    cli("export", server.directory, file, "--name", "b", "--name", "a")
    assert {name: w.item() for name, w in safetensors.torch.load_file(file).items()} == {"0.w": -1, "1.w": -2}
    assert "own '0.w'" in error_line(cli("export", server.directory, file, "--name", "a", "--name", "twin"))


@pytest.mark.long
def test_periodic_checkpoints_are_pruned_and_training_goes_on_during_one(serve):
    server = serve("--checkpoint-every", 0.05, "--keep", 2)
    draft = server.directory / "checkpoints/unfinished/model-0.safetensors"

    def stepped_during_a_save():
        with open(draft, "rb") as file:
            push(optimizer)
            return file.seek(0, 2) < 4 * 20_000_000

    def step():
        push(large)
        try:
            return stepped_during_a_save()
        except FileNotFoundError:
            return False

    large = hogwild.SGD(Flat(20_000_000), address=server.address, name="a large one")
    with large, hogwild.SGD(Flat(3), address=server.address) as optimizer:
        wait_until(step)
        wait_until(lambda: push(optimizer) or any(each.isdigit() and int(each) > 2 for each in checkpoints(server)))
    server.stop()
    assert len(checkpoints(server)) == 2


@pytest.fixture
def saved_twice(serve):
    """A stopped server, with checkpoints at versions 1 and 2."""
    server = serve()
    with hogwild.SGD(Flat(3), lr=1, address=server.address) as optimizer:
        push(optimizer)
        optimizer.checkpoint()
        push(optimizer)
    server.stop()
    return server


DAMAGE = {
    "truncated": ("model-0.safetensors", lambda content: content[:-4]),
    "altered": ("model-0.safetensors", lambda content: content[:-1] + b"\x01"),
    "manifest truncated": ("manifest.json", lambda content: content[:40]),
    "manifest altered": ("manifest.json", lambda content: content.replace(b'"version":2', b'"version":3')),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_last_good_one(saved_twice, damage):
    name, spoil = DAMAGE[damage]
    file = saved_twice.directory / "checkpoints/000002" / name
    file.write_bytes(spoil(file.read_bytes()))
    saved_twice.start()
    assert weight(saved_twice) == -1
    assert "000002 is damaged" in saved_twice.log
    assert checkpoints(saved_twice) == ["000001", "000002.damaged"]


def test_with_no_good_checkpoint_or_a_newer_format_the_server_refuses_to_start(saved_twice, shm):
    flags = ("--bind", "127.0.0.1:0", "--dir", saved_twice.directory)
    newest = saved_twice.directory / "checkpoints/000002/manifest.json"
    newest.write_text(json.dumps({"format": 8, "something": "new"}))
    assert "upgrade hogwild" in refusal_to_serve(*flags)
    for manifest in saved_twice.directory.rglob("manifest.json"):
        manifest.write_text("")
    assert "no good one" in refusal_to_serve(*flags)
    assert (checkpoints(saved_twice), list(shm.iterdir())) == (["000001", "000002"], [])


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*was restored")
def test_a_kill_during_a_save_leaves_the_last_good_one(serve):
    server, model = serve("--checkpoint-every", 0.05), Flat(10_000_000)

    def caught_saving():
        push(optimizer)
        server.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: process_state(server.process.pid) == "T")
        if (server.directory / "checkpoints/unfinished").exists():
            return True
        return server.process.send_signal(signal.SIGCONT)

    with hogwild.SGD(model, lr=0, address=server.address) as optimizer:
        model.load_state_dict({"w": torch.ones(10_000_000)})
        optimizer.checkpoint()
        wait_until(caught_saving)
        server.lose_memory()
        with RawClient(server.start().address, "default") as reader:  # before the worker offers its copy
            assert (reader.weights() == 1).all()
    assert "a save was cut short" in server.log


def test_a_full_disk_is_reported_and_loses_nothing(serve, shm):
    server, model = serve(), Flat(100_000)
    with hogwild.SGD(model, lr=1, address=server.address) as optimizer:
        optimizer.checkpoint()
        push(optimizer)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (200_000, 200_000))  # writes past this fail
        with pytest.raises(hogwild.CheckpointError, match="last good one stays in use"):
            optimizer.checkpoint()
        push(optimizer)
    assert "cannot write a checkpoint" in cli("status", "--address", server.address).stdout
    assert server.stop() == 1
    assert checkpoints(server) == ["000001"]
    assert shared_copy(model, {"address": server.start().address}).w.eq(-2).all()


def test_a_server_with_no_folder_says_that_it_cannot_save(at):
    with hogwild.SGD(Flat(1), **at) as optimizer, pytest.raises(hogwild.CheckpointError, match="dir="):
        optimizer.checkpoint()


def test_saves_asked_for_at_once_all_succeed(serve):
    server = serve("--keep", 9)
    optimizers = [hogwild.SGD(Flat(100_000), address=server.address) for _ in range(4)]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(hogwild.SGD.checkpoint, optimizers, timeout=60))
    assert checkpoints(server) == ["000001", "000002", "000003", "000004"]


def test_leftover_memory_is_listed_then_saved_and_removed(serve, shm, tmp_path):
    servers = [serve(), serve(directory=None), live := serve()]
    for server in servers:
        with hogwild.SGD(Flat(3), lr=1, address=server.address) as optimizer:
            push(optimizer)
    for server in servers[:2]:
        server.kill()
    listed = support.cli("clean", "--list").stdout
    assert str(servers[0].directory) in listed
    assert (len(listed.splitlines()), len(list(shm.iterdir()))) == (2, 3)
    assert support.cli("clean", cwd=tmp_path).returncode == 0
    assert len(list(shm.iterdir())) == 1
    (recovered,) = (tmp_path / "runs").iterdir()
    assert [weight(server) for server in (servers[0].start(), serve(directory=recovered), live)] == [-1] * 3


def test_a_copied_folder_leaves_the_originals_memory_alone(serve, tmp_path):
    server = serve()
    with hogwild.SGD(Flat(3), lr=1, address=server.address) as optimizer:
        optimizer.checkpoint()
        push(optimizer)
    server.kill()
    duplicate = serve(directory=shutil.copytree(server.directory, tmp_path / "copy"))
    assert (weight(duplicate), weight(server.start())) == (0, -1)


def format_1_run(optimizer_class, model, steps, **at):
    """tests/data/format-1 is a server's folder after `range(5)` of this. Never regenerate it."""
    optimizer = optimizer_class(model if at else model.parameters(), lr=0.1, amsgrad=True, **at)
    for step in steps:
        model[1](torch.arange(8.0).view(4, 2) * step)
        for number, parameter in enumerate(model.parameters()):
            parameter.grad = torch.arange(parameter.numel()).view(parameter.shape).add(step + number).sin()
        optimizer.step()
    return optimizer


def format_1_model():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    for parameter in model.parameters():
        parameter.data.fill_(0.5)
    return model


def test_a_checkpoint_of_format_1_still_opens(serve, tmp_path):
    server = serve(directory=shutil.copytree(ROOT / "tests/data/format-1", tmp_path / "old"))
    model, twin = format_1_model(), copy.deepcopy(format_1_model())
    assert server.model()["metrics"]["loss"]["last"] == 0.25
    assert format_1_run(hogwild.Adam, model, range(5, 10), address=server.address).version == 10
    format_1_run(torch.optim.Adam, twin, range(10))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.long
def test_saving_and_exporting_a_large_table_need_no_second_copy(serve, tmp_path):
    """Each process may allocate far less than the table's 512 MiB; shared and file mappings do not count."""
    server, table = serve(), hogwild.Embedding(1 << 21, 64)
    with hogwild.SGD(table, address=server.address) as optimizer:
        last_row = table(torch.tensor([(1 << 21) - 1]))[0]
        allowed = resident_bytes(server.process.pid, "VmData") + (128 << 20)
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (allowed, allowed))
        optimizer.checkpoint()
    script = """if True:
        import resource, sys, torch, hogwild._cli, hogwild._saved.export
        allowed = 1024 * int(open("/proc/self/status").read().split("VmData:")[1].split()[0]) + (128 << 20)
        resource.setrlimit(resource.RLIMIT_DATA, (allowed, allowed))
        sys.exit(sum(hogwild._cli.main(["export", sys.argv[1], file]) for file in sys.argv[2:]))
    """
    files = [tmp_path / "table.pt", tmp_path / "table.safetensors"]
    subprocess.run([sys.executable, "-c", script, server.directory, *files], check=True, timeout=180)
    for loaded in (torch.load(files[0], mmap=True), safetensors.torch.load_file(files[1])):
        assert torch.equal(loaded["weight"][-1], last_row)
    shutil.rmtree(tmp_path)
