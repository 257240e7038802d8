"""`hogwild run --shards`, and a shard on each node. Every entry of the model counts its batch's steps."""

import os
import subprocess
import sys

import pytest
from support import Flat, cli, error_line, exported, free_port

import hogwild
from hogwild.worker import job

pytestmark = pytest.mark.slow

LEDGER = """
import hogwild, os, pathlib, sys, time, torch
model = torch.nn.ParameterList([torch.zeros(8, 4096)])
optimizer = hogwild.SGD(model.parameters(), lr=1, staleness="plain")
pathlib.Path(f"shards-{hogwild.rank()}").write_text(" ".join(optimizer._session.client.endpoints))
for epoch in range(int(sys.argv[1])):
    if epoch == 1 and "fails" in sys.argv and hogwild.rank() == 0 and not os.path.exists("failed"):
        pathlib.Path("failed").touch()
        os.kill(os.getpid(), 9)
    for row in optimizer.share(range(8)):
        time.sleep(0.05 * (hogwild.rank() + 1))
        model[0].grad = -torch.eye(8)[row, :, None].expand(8, 4096).contiguous()
        optimizer.step()
"""


def count(folder):
    """Two pushes at the same moment can lose an update."""
    return exported(folder / "run")["0"].median(1).values.tolist()


def shards_of_workers(folder):
    (shards,) = {file.read_text() for file in folder.glob("shards-*")}
    return shards.split()


def test_a_run_on_shards_resumes_on_as_many_and_no_other_number(script, tmp_path):
    def run(epochs, *flags):
        return cli("run", "-n", 1, "--dir", "run", *flags, script(LEDGER), epochs)

    result = run(1, "--shards", 2)
    assert "hogwild export run" in result.stderr and len(shards_of_workers(tmp_path)) == 2
    for flags in ([], ["--shards", 3]):
        assert "hogwild reshard" in error_line(run(2, *flags))
    assert (run(2, "--shards", 2).returncode, count(tmp_path)) == (0, [2] * 8)


@pytest.mark.long
def test_nor_does_a_run_of_one_server_or_of_more_shards_start_again_on_two(script, tmp_path):
    for shards in (1, 3):
        assert cli("run", "-n", 1, "--dir", shards, "--shards", shards, script(LEDGER), 1).returncode == 0
        assert "hogwild reshard" in error_line(cli("run", "--dir", shards, "--shards", 2, script(LEDGER), 1))


@pytest.mark.long
def test_shards_take_the_ports_after_the_first_and_outlive_a_worker(script, tmp_path):
    flags = "--shards", 2, "--bind", f"127.0.0.1:{(port := free_port())}", "--metrics", free_port()
    result = cli("run", "--dir", "run", *flags, script(LEDGER), 3, "fails")
    assert (result.returncode, count(tmp_path)) == (0, [3] * 8), result.stderr
    assert shards_of_workers(tmp_path) == [f"tcp://127.0.0.1:{each}" for each in (port, port + 1)]


def on_nodes(file, sizes, *arguments, **variables):
    """As a launcher would start them. Returns the exit codes, and all that they printed as errors."""
    common = {"WORLD_SIZE": sum(sizes), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **variables}
    places = [{"LOCAL_RANK": local, "LOCAL_WORLD_SIZE": size} for size in sizes for local in range(size)]
    environments = [{"RANK": rank, **place, **common} for rank, place in enumerate(places)]
    command = [sys.executable, file, *map(str, arguments)]
    workers = [
        subprocess.Popen(command, env=os.environ | {k: str(v) for k, v in each.items()}, stderr=-1, text=True)
        for each in environments
    ]
    try:
        printed = "".join(each.communicate(timeout=120)[1] for each in workers)
    finally:
        for each in workers:
            each.kill()
    return [each.returncode for each in workers], printed


@pytest.mark.long
def test_each_node_has_a_shard_and_the_run_resumes_on_them(script, tmp_path):
    for epochs, sizes in ((1, [2, 1]), (2, [1, 2])):
        codes, printed = on_nodes(script(LEDGER), sizes, epochs, HOGWILD_SHARDS="nodes", HOGWILD_DIR="run")
        assert (codes, len(shards_of_workers(tmp_path)), count(tmp_path)) == ([0] * 3, 2, [epochs] * 8), printed
    codes, printed = on_nodes(script(LEDGER), [1], 3, HOGWILD_SHARDS="nodes", HOGWILD_DIR="run", TORCHELASTIC_RUN_ID=1)
    assert codes == [1] and "hogwild reshard" in printed


@pytest.mark.long
def test_without_a_folder_they_take_rank_0s(script, tmp_path):
    assert on_nodes(script(LEDGER), [1, 1], 1, HOGWILD_SHARDS="nodes")[0] == [0, 0]
    (folder,) = (tmp_path / "runs").iterdir()
    assert exported(folder)["0"].median().item() == 1


@pytest.mark.parametrize(
    ("variables", "words"),
    [({"HOGWILD_SHARDS": "4"}, "can only be `nodes`"), ({"HOGWILD_SHARDS": "nodes"}, "set LOCAL_WORLD_SIZE")],
)
def test_a_setting_that_cannot_work_is_an_error(variables, words, monkeypatch):
    for name, value in {
        "RANK": "1",
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "1",
        **variables,
    }.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(hogwild.HogwildError, match=words):
        hogwild.SGD(Flat(1))


@pytest.mark.parametrize(("node", "tasks"), [(0, 8), (2, 8), (3, 4), (5, 12), (6, 0)])
def test_slurms_list_gives_each_nodes_workers(node, tasks, monkeypatch):
    for name, value in {"PROCID": 0, "NODEID": node, "STEP_TASKS_PER_NODE": "8(x3),4,12(x2)"}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert job.current().local_workers == tasks
