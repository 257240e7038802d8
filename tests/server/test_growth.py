"""What a server writes, reads and maps grows in step with its trials, tags and tables."""

from pathlib import Path

import pytest
import torch
from commands import exported
from support import Flat, push

import hogwild
from hogwild.server.storage import checkpoint
from hogwild.worker.client import queries


def disk_bytes(folder):
    return sum({found.st_ino: found.st_size for found in map(Path.stat, folder.glob("checkpoints/*/*"))}.values())


@pytest.mark.parametrize(("trials", "restarts"), [(30, False), (10, True)])
def test_a_sweep_keeps_two_copies_of_each_trial_and_no_file_in_two_checkpoints_running(serve, trials, restarts):
    server, size = serve(), 25_000
    for trial in range(trials):
        with hogwild.SGD(Flat(size), lr=1, address=server.address, name=str(trial)) as optimizer:
            push(optimizer, -trial)
            optimizer.checkpoint("best")
        if restarts:
            assert server.stop() == 0
            server.start()
    assert disk_bytes(server.directory) < 2.2 * 4 * size * trials
    newest, before = (
        {path.stat().st_ino for path in each.iterdir()} for each in checkpoint.existing(server.directory)[:2]
    )
    assert newest.isdisjoint(before)
    for which in ("best", checkpoint.existing(server.directory)[0].name):
        assert exported(server.directory, "--name=3", f"--checkpoint={which}")["w"].unique().tolist() == [3]


@pytest.mark.parametrize("change", ["push", "edit", "publish", "damage"])
def test_a_finished_model_is_saved_anew_once_it_or_its_file_changes(serve, change):
    server = serve()
    for is_first in (True, False):
        with hogwild.SGD(model := Flat(3), lr=1, address=server.address) as optimizer:
            if is_first or change == "push":
                push(optimizer, -1)
            elif change != "damage":
                push(optimizer, 0) if change == "edit" else None
                model.w.data.fill_(2)
                optimizer.publish() if change == "publish" else None
        for _ in range(3):
            queries.checkpoint(server.address, 30)
        for path in server.directory.glob("checkpoints/*/*.safetensors") if is_first and change == "damage" else ():
            path.write_bytes(bytes(path.stat().st_size))
    assert exported(server.directory)["w"].tolist() == [1 if change == "damage" else 2] * 3


def test_a_save_reads_no_more_after_many_tags(serve):
    server, reads = serve(), []
    with hogwild.SGD(Flat(3), address=server.address) as optimizer:
        for epoch in range(60):
            optimizer.checkpoint(f"epoch-{epoch}")
            reads.append(int(Path(f"/proc/{server.process.pid}/io").read_text().split()[1]))
    assert reads[59] - reads[49] < 1.5 * (reads[15] - reads[5])


def test_a_worker_follows_one_tables_growth_without_reading_the_catalog(serve, monkeypatch):
    tables = torch.nn.ModuleList(hogwild.KeyedEmbedding(2, std=0) for _ in range(3))
    with hogwild.SGD(tables, lr=1, address=serve().address, transport="direct") as optimizer:
        for rows in (1, 1, 700, 1400):
            optimizer.zero_grad()
            (-tables[1](torch.arange(rows)).sum()).backward()
            optimizer.step()
            monkeypatch.setattr("hogwild.engine.model.SharedModel.reload", None) if optimizer.version == 2 else None
        assert tables[1](torch.tensor([0, 699, 1399]))[:, 0].tolist() == [4, 2, 1]
