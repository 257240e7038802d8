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


NEW_HEAD = """
import hogwild, os, sys, time, torch
model = torch.nn.Linear(40, 1, bias=False)
model.weight.data.copy_(torch.arange(40))
optimizer = hogwild.SGD(model.parameters(), lr=1, staleness="plain")
def wait_for(file):
    deadline = time.monotonic() + 60
    while not os.path.exists(file):
        assert time.monotonic() < deadline
        time.sleep(0.01)
def train():
    for sample in optimizer.share(range(40)):
        open(f"begun-{hogwild.rank()}", "w").close()
        wait_for(f"begun-{1 - hogwild.rank()}")
        optimizer.zero_grad()
        (-model.weight[0, sample]).backward()
        optimizer.step()
train()
if hogwild.rank() == 0:
    wait_for("trained")
if hogwild.rank() == 0 or sys.argv[1] == "everyone":
    head = torch.tensor([[1.0, -1.0] * 20]) / 8
    model.load_state_dict({"weight": head}) if sys.argv[2] == "load" else model.weight.data.copy_(head)
train()
train()
open("trained", "w").close()
optimizer.close()
"""


@pytest.mark.long
@pytest.mark.parametrize("way", ["copy", "load"])
def test_a_slow_worker_does_not_replace_weights_again(script, tmp_path, way):
    result = cli("run", "-n", 2, "--dir", "run", script(NEW_HEAD), "everyone", way)
    assert result.returncode == 0, result.stderr
    assert exported(tmp_path / "run")["weight"].tolist() == [[2.125, 1.875] * 20]


@pytest.mark.long
@pytest.mark.parametrize("way", ["copy", "load"])
def test_nor_does_it_undo_the_others_training_if_it_alone_replaces_them(script, way):
    result = cli("run", "-n", 2, "--dir", "run", script(NEW_HEAD), "rank 0", way)
    assert result.returncode and "Make the change in every worker" in result.stderr


LAST_EDITS = """
import hogwild, sys, torch
model = torch.nn.ParameterList([torch.ones(32), torch.ones(32), torch.ones(1)])
model.register_buffer("scale", torch.arange(1.0, 9))
optimizer = hogwild.SGD(model.parameters(), lr=1)
for epoch in range(int(sys.argv[1])):
    model.scale.mul_(0.5)
    for _ in optimizer.share(range(4)):
        optimizer.zero_grad()
        model[2].sum().backward()
        optimizer.step()
    if epoch == 1:
        model[0].data.mul_(0.5)
    model[1].data.copy_(torch.randn(32))
optimizer.close()
"""


@pytest.mark.long
def test_a_finished_run_repeats_neither_its_buffers_edits_nor_its_last_ones(script, tmp_path):
    for epochs in (2, 2, 4):
        assert (result := cli("run", "-n", 1, "--dir", "run", script(LAST_EDITS), epochs)).returncode == 0, (
            result.stderr
        )
        found = exported(tmp_path / "run")
        assert (found["0"][0].item(), found["scale"][0].item()) == (0.5, 0.5**epochs)


HALVES = """
import hogwild, os, sys, time, torch
who, killed_in = sys.argv[1], int(sys.argv[2])
model = torch.nn.ParameterList([torch.zeros(3, 12)])
optimizer = hogwild.SGD(model.parameters(), lr=1, staleness="plain")
while len(optimizer.report_progress(notes={str(hogwild.rank()): ""}).notes) < 2:
    time.sleep(0.02)
for epoch in range(3):
    for sample in optimizer.share(range(12)):
        if (hogwild.rank(), epoch, os.environ["HOGWILD_RESTARTS"]) == (0, killed_in, "0"):
            os.kill(os.getpid(), 9)
        time.sleep(0.02)
        (-model[0][epoch, sample]).backward()
        optimizer.step()
        optimizer.zero_grad()
    time.sleep(killed_in < 0 == hogwild.rank())
    if who == "all" or hogwild.rank() == 0:
        model[0].data.mul_(0.5)
optimizer.close()
assert hogwild.rank() or model[0].median(1).values.tolist() == [0.125, 0.25, 0.5]
"""


@pytest.mark.long
@pytest.mark.parametrize("killed_in", [-1, 1, 2], ids=["only slow", "1", "2"])
@pytest.mark.parametrize("who", ["all", "rank 0"])
def test_an_edit_changes_its_own_epochs_training_though_the_others_could_finish_first(script, tmp_path, who, killed_in):
    result = cli("run", "-n", 2, "--dir", "run", script(HALVES), who, killed_in)
    assert result.returncode == 0, result.stderr
    assert exported(tmp_path / "run")["0"].median(1).values.tolist() == [0.125, 0.25, 0.5]


ENDINGS = """
import hogwild, time, torch
def train(name, steps, after_step=tuple, lr=1, **options):
    model = torch.nn.ParameterList([torch.zeros(steps)])
    with hogwild.SGD(model.parameters(), lr=lr, staleness="plain", name=name, **options) as optimizer:
        while len(optimizer.report_progress(notes={str(hogwild.rank()): ""}).notes) < 3:
            time.sleep(0.02)
        for sample in optimizer.share(range(steps)):
            time.sleep(0.005)
            (-model[0][sample]).backward()
            optimizer.step()
            optimizer.zero_grad()
            after_step(model[0].data)
        return model[0].detach().clone()
def clip(weights):
    time.sleep(0.02)
    weights.clamp_(max=0.5)
for trial in range(5):
    assert train(f"clip {trial}", 30, clip).max() == 0.5
    rounded = train(f"rounded {trial}", 30, transport="wire", compress="bfloat16", lr=0.3)
    assert rounded.max() == 0.3  # which is no bfloat16
    assert train(f"accumulated {trial}", 29, accumulate=8).max() == 1 / 8
"""


@pytest.mark.long
def test_below_a_loop_every_worker_has_the_exact_clipped_and_evenly_weighted_result(script):
    assert (result := cli("run", "-n", 3, "--dir", "run", script(ENDINGS))).returncode == 0, result.stderr
