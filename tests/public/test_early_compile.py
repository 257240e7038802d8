"""`hogwild run` compiles a first step's kernels while the script is still starting."""

import os
import subprocess
import sys

import pytest

from hogwild._launch.early_compile import likely_push

SCRIPT = """
import os, pathlib, time
deadline = time.monotonic() + {patience}
while time.monotonic() < deadline and not list(pathlib.Path(os.environ["NUMBA_CACHE_DIR"]).rglob("push-*.kernels")):
    time.sleep(0.05)
assert time.monotonic() < deadline or not {patience}, "nothing was compiled before the script asked"
import hogwild, torch
model = torch.nn.Linear(2, 1)
optimizer = {optimizer}
model(torch.ones(2)).sum().backward()
optimizer.step()
"""


def run(folder, **blanks):
    """Returns how many lines spoke of compiling, and the units of pushes that were compiled."""
    (script := folder / "train.py").write_text(SCRIPT.format(**blanks))
    result = subprocess.run(
        [sys.executable, "-m", "hogwild", "run", "-n", "2", "--dir", folder / "run", script],
        env=os.environ | {"NUMBA_CACHE_DIR": str(folder / "cache")}, capture_output=True, text=True, timeout=300,
    )  # fmt: skip
    assert result.returncode == 0, result.stderr
    units = {file.name.split(".")[0] for file in folder.rglob("push-*.kernels")}
    return (result.stdout + result.stderr).count("compiling hogwild's"), units


@pytest.mark.slow
def test_the_kernels_are_compiled_once_before_the_script_imports_anything(tmp_path, shm):
    assert run(tmp_path, patience=200, optimizer="hogwild.Adam(model)") == (1, {"push-adam-paced"})


@pytest.mark.slow
@pytest.mark.long
def test_workers_compile_once_if_the_script_names_no_optimizer(tmp_path, shm):
    assert run(tmp_path, patience=0, optimizer="getattr(hogwild, 'SGD')(model, lr=1)") == (1, {"push-sgd-paced"})


@pytest.mark.slow
@pytest.mark.long
def test_a_wrong_guess_does_no_harm(tmp_path, shm):
    assert "push-sgd-paced" in run(tmp_path, patience=0, optimizer="Adam = getattr(hogwild, 'SGD')(model, lr=1)")[1]


def test_the_rule_is_guessed_only_where_the_script_leaves_little_doubt(tmp_path):
    guesses = {
        b"hogwild.AdamW(model)  # was SGD": ("adam", True),
        b"hogwild.Adam(model) if old else hogwild.AdamW(model)": ("adam", True),
        b"hogwild.LocalSteps(model, torch.optim.SGD(weights))": ("delayed_nesterov", False),
        b"hogwild.SGD(model) if old else hogwild.Adam(model)": None,
        b"hogwild.Adam(model, staleness='plain')": None,
        b"hogwild.Adam(model.double())": None,
        b"hogwild.Adam(model": None,
        b"hogwild.Adam(model)\n\n\n'\xff'": None,
        b"": None,
    }
    for source, expected in guesses.items():
        (script := tmp_path / "train.py").write_bytes(source)
        assert likely_push([sys.executable, str(script), "--out", "other.py"]) == expected, source
    assert likely_push([sys.executable, "-m", "train"]) is None
