"""Made the files beside it, with commit b4c6283. They stand for users' files, so never remake them with later code.

With that commit unpacked in OLD, from an empty folder: PYTHONPATH=OLD:ROOT/tests python ROOT/tests/data/b4c6283/make.py
It needs the `integration` extra. stored.tar.xz holds the runs, the pickles, and in seen.pt the workers' values.
"""

import contextlib
import copy
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
import warnings
from pathlib import Path

import torch
from released import frameworks, recipes, surface
from released.recipes import ADAGRAD, ADAM, LATER_STEPS, ROW_WISE, SAVED_STEPS, SGD, dense_backward, train

import hogwild
from hogwild import a3c
from hogwild._frameworks import part
from hogwild.lightning import HogwildStrategy
from hogwild.protocol.messages import VERSION
from hogwild.transformers import Trainer

HERE = Path(__file__).parent
seen = {}


def command(*arguments):
    subprocess.run([sys.executable, "-m", "hogwild", *map(str, arguments)], check=True)


def note(name, model, optimizer):
    seen[name] = copy.deepcopy({"weights": dict(model.state_dict()), "state": optimizer.state_dict()["state"]})


def dense_models(address, pickles):
    model = recipes.dense_model()
    with hogwild.Adam(model, **ADAM, staleness="auto", address=address, name="auto") as optimizer:
        train(model, optimizer, dense_backward, SAVED_STEPS[:3])
        optimizer.checkpoint("best")
        note("auto at best", model, optimizer)
        train(model, optimizer, dense_backward, SAVED_STEPS[3:])
        progress = optimizer.report_progress(counts={"games": 3}, metrics={"score": [3, 2]}, notes={"phase": "one"})
        note("auto", model, optimizer)
        torch.save(model, pickles / "under-an-optimizer.pt")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, pickles / "state-dicts.pt")

    model = recipes.varied_model()
    with hogwild.SGD(model, **SGD, address=address, name="plain") as optimizer:
        train(model, optimizer, recipes.varied_backward, SAVED_STEPS[:2])
        train(recipes.prune_first_row(model), optimizer, recipes.varied_backward, SAVED_STEPS[2:])
        note("plain", model, optimizer)

    model = recipes.float32_model()
    with hogwild.Adam(recipes.two_groups(model), **ADAM, address=address, name="bare") as optimizer:
        train(model, optimizer, dense_backward, SAVED_STEPS)
        note("bare", model, optimizer)

    model = recipes.float32_model()
    head, body = recipes.two_groups(model)
    with (
        hogwild.Adam(model, groups=[body], **ADAM, address=address, name="body") as first,
        hogwild.SGD(model, groups=[head], **SGD, address=address, name="head") as second,
    ):
        for step in SAVED_STEPS:
            model.zero_grad()
            dense_backward(model, step)
            first.step()
            second.step()
        note("split", model, first)

    with hogwild.SGD(recipes.wide_model(), address=address, name="deleted"):
        pass
    command("delete", "deleted", "--address", address)
    return progress


def local_steps(address, pickles):
    for name, outer in {"local": {}, "outer": {"outer_lr": 0.7, "outer_momentum": 0.5}}.items():
        optimizer = torch.optim.SGD((model := recipes.float32_model()).parameters(), lr=0.05)
        with hogwild.LocalSteps(model, optimizer, every=2, **outer, address=address, name=name):
            train(model, optimizer, dense_backward, SAVED_STEPS)
            if name == "local":
                torch.save((model, optimizer), pickles / "under-local-steps.pt")
        note(name, model, optimizer)


def go_on_with_outer_momentum(folder):
    """Which torch has no match for."""
    optimizer = torch.optim.SGD((model := recipes.float32_model()).parameters(), lr=0.05)
    with hogwild.Server(folder) as server:
        with hogwild.LocalSteps(
            model, optimizer, 2, outer_lr=0.7, outer_momentum=0.5, address=server.address, name="outer"
        ):
            train(model, optimizer, dense_backward, LATER_STEPS)
    note("outer, later", model, optimizer)


def tables(address, pickles):
    torch.manual_seed(0)
    model = recipes.Keyed()
    torch.save(model, pickles / "untrained-tables.pt")
    with hogwild.SGD(unused := copy.deepcopy(model), address=address, name="unused"):
        seen["first rows"] = unused.rows()
    command("delete", "unused", "--address", address)
    with hogwild.Adagrad(model, **ROW_WISE, row_wise=True, address=address, name="keyed") as optimizer:
        for step in SAVED_STEPS:
            train(model, optimizer, recipes.keyed_backward, [step])
            if step == 1:
                model.users(recipes.SEEN_ONCE)
            optimizer.checkpoint("best" if step == 2 else None)
            if step == 2:
                seen["keyed at best"] = model.eval().rows()
                model.train()
        seen["keyed"] = model.eval().rows()
        torch.save(model.train(), pickles / "trained-tables.pt")
        torch.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, pickles / "tables-state-dicts.pt"
        )


def framework_runs(address, scratch):
    part._TRAINING_PER_BOOKMARK = 0
    with contextlib.suppress(frameworks.Crash):
        frameworks.with_lightning(scratch, HogwildStrategy(address=address, name="lightning"), frameworks.CRASH_STEP)
    with contextlib.suppress(frameworks.Crash):
        frameworks.with_transformers(scratch, Trainer, frameworks.CRASH_STEP, address=address, name="transformers")


def sharded_run(first, second):
    with hogwild.Server(first) as one, hogwild.Server(second) as two:
        with hogwild.Adam(model := recipes.wide_model(), **ADAM, address=f"{one.address},{two.address}") as optimizer:
            train(model, optimizer, recipes.wide_backward, SAVED_STEPS)
            note("sharded", model, optimizer)


def other_pickles(pickles):
    for name, model in {"embedding": recipes.sparse_model(), "bag": recipes.bags_model()}.items():
        with hogwild.Adagrad(model, **ADAGRAD, name=name) as optimizer:
            train(model, optimizer, recipes.sparse_backward, SAVED_STEPS)
            torch.save(model, pickles / f"sparse-{name}.pt")
            torch.save(optimizer.state_dict(), pickles / f"sparse-{name}-state.pt")
    with hogwild.Adam(model := recipes.float32_model(), **ADAM, accumulate=3, name="window") as optimizer:
        train(model, optimizer, dense_backward, SAVED_STEPS)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, pickles / "open-window.pt")
    torch.save(recipes.given_model(), pickles / "given-tables.pt")
    torch.manual_seed(0)
    with hogwild.SGD(model := recipes.Keyed(large=recipes.ROWS), lr=0.1, name="kept") as optimizer:
        train(model, optimizer, recipes.keyed_backward, SAVED_STEPS)
        seen["kept rows"] = model.eval().rows()
    torch.save(model.train(), pickles / "tables-after-close.pt")


def anonymous(member):
    """Leaves out what names the machine that made it."""
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if Path(member.name).name in ("server.json", "server.lock", "logs", "tensorboard") else member


def main(top, scratch):
    (pickles := top / "pickles").mkdir()
    with hogwild.Server(top / "run") as server:
        progress = dense_models(server.address, pickles)
        local_steps(server.address, pickles)
        framework_runs(server.address, scratch)
        tables(server.address, pickles)
    go_on_with_outer_momentum(shutil.copytree(top / "run", scratch / "run"))
    sharded_run(top / "shard-0", top / "shard-1")
    other_pickles(pickles)
    result = a3c.train("CartPole-v1", dir=top / "a3c", workers=1, steps=2000, hidden=8, quiet=True)
    evaluation = a3c.evaluate(top / "a3c", episodes=3, greedy=True)
    errors = [getattr(hogwild, name)("why") for name in hogwild.__all__ if name.endswith("Error")]
    torch.save([progress, result, evaluation, errors], pickles / "results.pt")
    torch.save(seen, top / "seen.pt")
    with tarfile.open(HERE / "stored.tar.xz", "w:xz") as archive:
        for path in sorted(top.iterdir()):
            archive.add(path, path.name, filter=anonymous)
    lines = [f"{json.dumps(path)}: {json.dumps(facts)}" for path, facts in surface.describe(inherited=False).items()]
    (HERE / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    assert VERSION == 1, "this is not the released code"
    warnings.simplefilter("always")
    with tempfile.TemporaryDirectory() as top, tempfile.TemporaryDirectory() as scratch:
        main(Path(top), Path(scratch))
