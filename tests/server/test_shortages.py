"""Running short of address space, descriptors or shared memory."""

import concurrent.futures
import contextlib
import os
import resource
import shutil
import subprocess
import warnings
from pathlib import Path

import pytest
import torch
from commands import cli, exported
from support import HOGWILD, Flat, error_line, push, shared_copy, wait_until
from variants import long

import hogwild
from hogwild.server.storage import checkpoint
from hogwild.server.storage.manifest import DamagedError

IDS = torch.arange(4).view(-1, 1)


def table_of(columns=256):
    return hogwild.KeyedEmbeddingBag(columns, mode="sum", std=0.0)


def add_one(table, optimizer, ids=IDS):
    optimizer.zero_grad()
    (-table(ids).sum()).backward()
    optimizer.step()


def limit_address_space(pid, more):
    used = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * resource.getpagesize()
    resource.prlimit(pid, resource.RLIMIT_AS, (used + more, resource.RLIM_INFINITY))


@pytest.mark.parametrize("transport", ["journaled", *long("wire")])
def test_a_growth_with_no_address_space_changes_nothing(serve, transport):
    server = serve()
    with hogwild.SGD(table := table_of(), lr=1, address=server.address, transport=transport) as optimizer:
        add_one(table, optimizer)
        files = {path.name: path.stat().st_size for path in server.arena.glob("*/keyed-*")}
        limit_address_space(server.process.pid, 300 << 20)
        assert not table(torch.arange(1000, 401_000).view(1, -1)).any()
        assert "turned away" in server.log and "ulimit -v" in server.log
        assert {path.name: path.stat().st_size for path in server.arena.glob("*/keyed-*")} == files
        for _ in range(3):
            add_one(table, optimizer, IDS + 2)
    assert server.stop() == 0
    saved = exported(server.directory)
    assert (saved["ids"].tolist(), saved["weight"][:, 0].tolist()) == (list(range(6)), [1, 1, 4, 4, 3, 3])


@pytest.mark.parametrize("transport", ["journaled", "wire"])
def test_a_lookup_past_the_limit_is_refused_before_any_memory_is_taken(at, transport):
    with hogwild.SGD(table := hogwild.Embedding(2, 1 << 20), transport=transport, **at), torch.no_grad():
        with pytest.raises(hogwild.LimitError, match="read in parts"):
            table(torch.zeros(1 << 20, dtype=torch.long))
        assert table(torch.tensor([1])).shape == (1, 1 << 20)


@pytest.mark.parametrize("kilobytes", [60_000, 200_000])
def test_a_server_that_cannot_start_under_a_limit_names_it(tmp_path, shm, kilobytes):
    command = ["sh", "-c", f'ulimit -v {kilobytes}; exec "$@"', "sh", *HOGWILD, "serve", "--bind", "127.0.0.1:0"]
    result = subprocess.run([*command, "--dir", tmp_path], capture_output=True, text=True, timeout=60)
    assert f"`ulimit -v` of {kilobytes}" in error_line(result)


@pytest.mark.long
def test_a_worker_that_cannot_map_a_table_reaches_it_another_way(at):
    with hogwild.SGD(table := hogwild.Embedding(1 << 20, 128, std=0), lr=1, **at):
        pass
    try:
        limit_address_space(os.getpid(), 300 << 20)
        with warnings.catch_warnings(action="ignore"), hogwild.SGD(table, lr=1, **at) as optimizer:
            add_one(table, optimizer)
            assert (optimizer.transport, table(IDS).unique().tolist()) == ("shm", [1])
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)


def test_too_many_shards_and_too_wide_a_row_are_named(at):
    with pytest.raises(hogwild.LimitError, match=r"256 shards.*257"):
        hogwild.SGD(Flat(1), address=",".join([at["address"]] * 257))
    for make in (hogwild.KeyedEmbedding, lambda columns: hogwild.Embedding(1, columns)):
        with pytest.raises(hogwild.LimitError, match="embedding_dim"):
            make(1 << 39)


def test_a_checkpoint_is_read_with_few_descriptors_and_a_shortage_is_no_damage(serve):
    server = serve()
    for number in range(20):
        hogwild.SGD(Flat(2), address=server.address, name=str(number)).close()
    assert server.stop() == 0
    (path,), limits = checkpoint.existing(server.directory), resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as held:
        held.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 20, limits[1]))
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(held.enter_context(open(os.devnull)))
        with pytest.raises(hogwild.CheckpointError, match="ulimit -n") as caught:
            checkpoint.latest(server.directory, set_aside=True)
        assert not isinstance(caught.value, DamagedError)
        for file in taken[:3]:
            file.close()
        assert len(checkpoint.latest(server.directory, set_aside=True).models) == 20
    assert checkpoint.existing(server.directory) == [path]


@pytest.mark.parametrize("min_count", [1, *long(2)])
def test_tables_that_filled_the_memory_fit_again_after_a_stop(serve, min_count):
    server = serve("--max-memory", "12M")
    tables = torch.nn.ModuleList(hogwild.KeyedEmbeddingBag(64, mode="sum", min_count=min_count) for _ in range(2))
    with hogwild.SGD(tables, address=server.address, transport="wire"):
        for batch in (2000, 20):
            rows = None
            while rows != (rows := list(map(len, tables))):
                for table in tables:
                    table(torch.arange(len(table), len(table) + batch).repeat(min_count).view(1, -1))
    assert "turned away" in server.log
    assert server.stop() == 0
    assert [each["rows"] for each in server.start().model()["tables"].values()] == rows


@pytest.mark.long
@pytest.mark.parametrize("ending", ["stop", "lose_memory"])
def test_a_table_that_filled_the_address_space_fits_again(serve, ending):
    server = serve(prefix=["sh", "-c", 'ulimit -v 1000000; exec "$@"', "sh"])
    with hogwild.SGD(table := table_of(), lr=1, address=server.address, transport="wire") as optimizer:
        while "turned away" not in server.log:
            table(torch.arange(len(table), len(table) + 20_000).view(1, -1))
        for _ in range(3):
            add_one(table, optimizer)
            optimizer.checkpoint()
        rows = len(table)
    getattr(server, ending)()
    hogwild.pull(table := table_of(), server.start().address)
    assert (len(table), table(IDS)[:, 0].tolist()) == (rows, [3] * 4)


@pytest.fixture
def small_shm(shm):
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", shm]).returncode:
        pytest.skip("mounting a tmpfs needs root")
    yield shm
    subprocess.run(["umount", "-l", shm], check=True)


@pytest.mark.parametrize(
    ("ending", "is_waiting"), [("stop", False), ("wipe", False), *long(("stop", True), ("lose_memory", True))]
)
@pytest.mark.filterwarnings("ignore:.*was restored")
def test_a_worker_does_not_keep_the_memory_that_the_next_server_needs(small_shm, serve, ending, is_waiting):
    server = serve()
    with hogwild.SGD(table := table_of(), lr=1, address=server.address) as optimizer:
        table(torch.arange(25_000).view(1, -1))
        add_one(table, optimizer)
        optimizer.checkpoint()
        if ending == "wipe":
            shutil.rmtree(server.arena)
            wait_until(lambda: server.log.count("ready at") == 2)
        else:
            getattr(server, ending)()
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            step = thread.submit(add_one, table, optimizer) if is_waiting else None
            wait_until(lambda: ending == "wipe" or shutil.disk_usage(small_shm).used < 4 << 20)
            if ending != "wipe":
                server.start()
            step.result(60) if step else add_one(table, optimizer)
        assert (table(IDS)[:, 0].tolist(), len(table)) == ([2] * 4, 25_000)


def test_a_restored_model_makes_room_for_the_one_that_replaces_it(small_shm, serve):
    server, size = serve(), shutil.disk_usage(small_shm).total // 7
    at = {"address": server.address, "name": "default", "transport": "wire"}
    with hogwild.SGD(Flat(size), lr=1, **at) as optimizer:
        push(optimizer)
    server.stop()
    server.start()
    with hogwild.SGD(Flat(size), fresh=True, **at) as optimizer:
        assert optimizer.version == 0
    with pytest.raises(hogwild.LimitError) as refusal:
        hogwild.SGD(Flat(2 * size), fresh=True, **at)
    assert "rollback FOLDER replaced" in refusal.value.__notes__[0]
    server.stop()
    assert exported(server.directory, "--checkpoint", "replaced")["w"].eq(-1).all()


def test_fresh_does_not_replace_a_model_that_it_cannot_save(serve):
    server = serve()
    with hogwild.SGD(Flat(1), lr=1, **(at := {"address": server.address, "name": "default"})) as optimizer:
        push(optimizer)
    (server.directory / "checkpoints").write_text("in the way")
    with pytest.raises(hogwild.CheckpointError):
        hogwild.SGD(Flat(2), fresh=True, **at)
    assert shared_copy(Flat(1), at).w.item() == -1
    assert cli("delete", "default", "--address", server.address).returncode == 0
