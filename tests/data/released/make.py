"""Made the files beside it, with commit 3b6385b. They stand for users' files, so never remake them with later code.

With that commit unpacked in OLD, from the repository's root: PYTHONPATH=OLD:tests python tests/data/released/make.py
"""

import importlib.util
import json
import shutil
import tempfile
from pathlib import Path

import torch
from released import recipes, surface

import hogwild

HERE = Path(__file__).parent


def make_run_and_pickles(folder):
    torch.manual_seed(0)
    dense, tables, sparse = recipes.dense_model(), recipes.tables_model(), recipes.sparse_model()
    with hogwild.Server(folder) as server:
        with hogwild.Adam(dense, **recipes.ADAM, address=server.address, name="dense", staleness="drop:7") as optimizer:
            recipes.train(dense, optimizer, recipes.dense_backward, recipes.SAVED_STEPS)
            for loss in (3, 2, 0.25):
                optimizer.report(loss=loss)
            optimizer._report(counts={"steps": 640}, notes={"purpose": "a fixture"})  # as A3C does
            seen = {"dense": dense.state_dict(), "dense state": optimizer.state_dict()["state"]}
        with hogwild.Adagrad(tables, **recipes.ADAGRAD, address=server.address, name="tables") as optimizer:
            seen["first rows"] = recipes.tables_weights(tables)
            recipes.train(tables, optimizer, recipes.tables_backward, recipes.SAVED_STEPS)
            seen["tables"] = recipes.tables_weights(tables)
            torch.save(tables, HERE / "tables.pt")
    with hogwild.Server() as server, hogwild.Adagrad(sparse, **recipes.ADAGRAD, address=server.address) as optimizer:
        recipes.train(sparse, optimizer, recipes.sparse_backward, recipes.SAVED_STEPS)
        optimizer.pull()
        torch.save(sparse, HERE / "sparse.pt")
    torch.save(seen, HERE / "seen.pt")
    shutil.copytree(folder / "checkpoints", HERE / "run/checkpoints")


if __name__ == "__main__":
    assert importlib.util.find_spec("hogwild.worker.optimizers"), "this is not the released code"
    with tempfile.TemporaryDirectory() as scratch:
        make_run_and_pickles(Path(scratch))
    lines = [f"{json.dumps(path)}: {json.dumps(facts)}" for path, facts in surface.describe(inherited=False).items()]
    (HERE / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
