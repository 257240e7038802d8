"""Rank 0 adds ten to a weight after each epoch. Every edit counts once, wherever the worker is killed."""

import pytest
from support import cli, exported

pytestmark = pytest.mark.slow

SCRIPT = """
import hogwild, os, pathlib, sys, time, torch
kind, kill, epochs = sys.argv[1:]
def die(point):
    if hogwild.rank() == 0 and point == kill and not os.path.exists("killed"):
        pathlib.Path("killed").touch()
        os.kill(os.getpid(), 9)
model = torch.nn.ParameterList([torch.zeros(8), torch.zeros(1)])
if kind == "local":
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    loader = hogwild.LocalSteps(model, optimizer, every=2).share(range(8))
else:
    optimizer = hogwild.SGD(model.parameters(), lr=1, staleness="plain")
    loader = optimizer.share(range(8))
for epoch in range(int(epochs)):
    for sample in loader:
        time.sleep(0.02)
        (-model[0][sample]).backward()
        die(f"before a step in {epoch}")
        optimizer.step()
        optimizer.zero_grad()
        die(f"after a step in {epoch}")
    if hogwild.rank() == 0:
        model[1].data.add_(10)
"""


@pytest.mark.parametrize(
    ("kind", "kill"),
    [
        ("optimizer", "before a step in 2"),
        pytest.param("optimizer", "after a step in 2", marks=pytest.mark.long),
        pytest.param("optimizer", "before a step in 1", marks=pytest.mark.long),
        pytest.param("local", "before a step in 2", marks=pytest.mark.long),
        pytest.param("local", "after a step in 2", marks=pytest.mark.long),
    ],
)
def test_after_a_restart(script, tmp_path, kind, kill):
    result = cli("run", "-n", 2, "--dir", "run", script(SCRIPT), kind, kill, 4)
    assert result.returncode == 0 and (tmp_path / "killed").exists(), result.stderr
    assert exported(tmp_path / "run")["1"].item() == 40


@pytest.mark.long
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("kind", ["optimizer", "local"])
def test_in_a_job_that_is_resumed_and_then_trained_for_longer(script, tmp_path, workers, kind):
    job = "run", "-n", workers, "--dir", "run", "--restarts", 0, script(SCRIPT), kind, "before a step in 2"
    assert cli(*job, 4).returncode and (tmp_path / "killed").exists()
    for epochs in (4, 4, 6):
        assert (result := cli(*job, epochs)).returncode == 0, result.stderr
        assert exported(tmp_path / "run")["1"].item() == 10 * epochs
