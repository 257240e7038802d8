"""`hogwild forget` and `hogwild untag`."""

import itertools
import json
import os
import shutil
import sys

import pytest
import torch
from commands import cli, exported
from support import ROOT, assert_identical, error_line
from tables import any_ids, see
from torch import nn

import hogwild
from hogwild._cli.id_file import read_ids
from hogwild.server.storage import checkpoint

NAMES = any_ids(9000, seed=1)


def trained(servers, width=64):
    """Leaves a tag, layers, a waiting id, and a row that only an earlier layer has."""
    model = nn.ModuleDict({"users": hogwild.KeyedEmbedding(width, min_count=2), "other": hogwild.KeyedEmbedding(1)})
    with hogwild.Adagrad(model, address=",".join(each.address for each in servers)) as optimizer:
        see(model["users"], NAMES[:1])
        see(model["other"], torch.tensor([7]))
        for ids, tag in ((NAMES[1:], "first"), (NAMES[1:9], None), (NAMES[1:9], None), (NAMES[3:9], "best")):
            optimizer.zero_grad()
            model["users"](ids.repeat(2)).sum().backward()
            optimizer.step()
            if tag == "best":
                model["users"].delete(NAMES[1:2])
            optimizer.checkpoint(tag)
    return ",".join(str(each.directory) for each in servers)


def id_file(folder, ids):
    (path := folder / "ids.txt").write_text("".join(f"{each}\n" for each in ids))
    return path


def is_on_disk(folder, id_):
    return any(id_.numpy().tobytes() in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def without(saved, ids):
    kept = ~torch.isin(saved["users.ids"], ids)
    return saved | {name: saved[name][kept] for name in ("users.ids", "users.weight")}


@pytest.mark.parametrize(("count", "ending"), [(1, "kill"), (2, "stop")])
def test_the_ids_leave_every_checkpoint_and_nothing_else_does(serve, tmp_path, count, ending):
    folders = trained(servers := [serve() for _ in range(count)], 64 * count)
    assert list(servers[0].directory.rglob("*.changes-*"))
    before = {tag: exported(folders, "--checkpoint", tag) for tag in ("first", "best")}
    file = id_file(tmp_path, [*NAMES[:3].tolist(), 7])
    assert "stop it" in error_line(cli("forget", folders, "users", file))
    for each in servers:
        getattr(each, ending)()
    assert "['other', 'users']" in cli("forget", folders, "user", file).stderr
    if count > 1:
        assert "shard(s) [1]" in error_line(cli("forget", servers[0].directory, "users", file))
    assert "erased 3 of 4" in cli("forget", folders, "users", file).stdout
    assert [any(is_on_disk(each.directory, id_) for each in servers) for id_ in NAMES[:4]] == [False] * 3 + [True]
    for tag, saved in before.items():
        assert_identical(exported(folders, "--checkpoint", tag), without(saved, NAMES[:3]))
    model = nn.ModuleDict({"users": hogwild.KeyedEmbedding(64 * count), "other": hogwild.KeyedEmbedding(1)})
    hogwild.pull(model, ",".join(each.start().address for each in servers))
    assert_identical(dict(model.state_dict()), without(before["best"], NAMES[:3]))


@pytest.mark.long
def test_a_kill_at_any_point_loses_nothing_else(serve, tmp_path):
    trained([server := serve("--keep", 1)], width=1)
    server.stop()
    choices = [[], ["--checkpoint", "first"]]
    expected = [without(exported(server.directory, *flags), NAMES[2:3]) for flags in choices]
    file, run = id_file(tmp_path, NAMES[2:3].tolist()), tmp_path / "copy"
    for number in itertools.count():
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(server.directory, run)
        if not (child := os.fork()):
            left = itertools.count(number, -1)
            changes = "os.rename", "os.remove", "os.rmdir", "os.mkdir"
            sys.addaudithook(lambda event, _: event in changes and not next(left) and os._exit(9))  # noqa: B023
            os._exit(cli("forget", run, "users", file).returncode)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert_identical([without(exported(run, *flags), NAMES[2:3]) for flags in choices], expected)
        assert len(checkpoint.existing(run)) == len(checkpoint.existing(server.directory))
        assert cli("forget", run, "users", file).returncode == 0 and not is_on_disk(run, NAMES[2])
        if code != 9:
            break
    assert code == 0 and number > 15


def test_what_may_be_left_is_an_error(serve, tmp_path):
    trained([server := serve()], width=1)
    server.stop()
    rounded = int(NAMES[5]) // 10_000 * 10_000
    assert f"which is {NAMES[5]} as a spreadsheet" in error_line(
        cli("forget", server.directory, "users", id_file(tmp_path, [rounded]))
    )
    next(checkpoint.existing(server.directory)[-1].glob("*.safetensors")).write_bytes(b"")
    result = cli("forget", server.directory, "users.ids", id_file(tmp_path, [int(NAMES[5])]))
    assert "may still hold the ids: remove that folder" in error_line(result)
    assert NAMES[5] not in exported(server.directory)["users.ids"]


def test_the_same_table_under_another_name_in_another_model_is_pointed_out(serve, tmp_path):
    server, model = serve(), nn.ModuleDict({"users": hogwild.KeyedEmbedding(1)})
    for name, part in (("warm-up", model["users"]), ("main", model)):
        with hogwild.SGD(part, address=server.address, name=name):
            see(model["users"], NAMES[:2])
    server.stop()
    command, file = ("forget", server.directory), id_file(tmp_path, NAMES[:1].tolist())
    assert "model 'warm-up' has some of them in its table ''" in error_line(cli(*command, "users", file))
    assert cli(*command, "", file, "--name", "warm-up").returncode == cli(*command, "users", file).returncode == 0
    assert not is_on_disk(server.directory, NAMES[0])


def test_a_released_checkpoint_is_rewritten_too(tmp_path):
    run = shutil.copytree(ROOT / "tests/data/format-3", tmp_path / "stored")
    assert "erased 2 of 2" in cli("forget", run, "", id_file(tmp_path, [-5, 7])).stdout
    assert {name: each.tolist() for name, each in exported(run).items()} == {"ids": [1 << 62], "weight": [[-1, -1]]}


@pytest.mark.parametrize(
    "text",
    [
        "-1\n1200\n",
        "\ufeffuser id\r\n18446744073709551615\r\n\r\n 1200 \r\n1200",
        'id,,\r"-1",,\r"1,200",,\r,,\r',
        '# asked for in May\n\u22121;\n="1200"\n\'1200.0\n',
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, text):
    (path := tmp_path / "ids.csv").write_bytes(text.encode())
    assert read_ids(path).tolist() == [-1, 1200]


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b"1\n1.23457E+18\n", "line 2.*lost digits"),
        (b"1\nada\n", "line 2.*'ada'"),
        (b"100,200\n", "one whole number"),
        (b"1.200\n", "one whole number"),
        (b"18446744073709551616\n", "64 bits"),
        (b"ada\nbo\n", "hash_ids"),
        ("1\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_doubtful_file_is_refused(tmp_path, content, text):
    (path := tmp_path / "ids.csv").write_bytes(content)
    with pytest.raises(ValueError, match=text):
        read_ids(path)


def test_a_dropped_tag_names_no_checkpoint_and_that_one_is_pruned(serve):
    trained([server := serve("--keep", 1)], width=1)
    assert "stop it" in error_line(cli("untag", server.directory, "first"))
    server.stop()
    assert "['best', 'first']" in error_line(cli("untag", server.directory, "worst"))
    before = exported(server.directory, "--checkpoint", "first")
    assert cli("untag", server.directory, "first").returncode == 0
    assert_identical(exported(server.directory, "--checkpoint", "1"), before)
    server.start().stop()
    listed = json.loads(cli("checkpoints", server.directory, "--json").stdout)
    assert [each["tag"] for each in listed] == ["best", None]
