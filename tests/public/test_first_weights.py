"""A job's new model starts from rank 0's weights, however they got there and whichever worker comes first."""

import pytest
from support import cli, exported

pytestmark = pytest.mark.slow

# Rank 0 always comes last, and nobody seeds.
START = """
import hogwild, os, sys, time, torch
from hogwild.worker.client.queries import status
RANK, CASE = hogwild.rank(), sys.argv[-1]
def until(name, key):
    deadline = time.monotonic() + 100
    while not status(os.environ["HOGWILD_ADDRESS"])["models"].get(name, {}).get(key):
        assert time.monotonic() < deadline
        time.sleep(0.02)
def step(model, optimizer):
    model.bias.grad = torch.ones_like(model.bias)
    optimizer.step()
PLAIN = {"lr": 1.0, "staleness": "plain"}
model = torch.nn.Linear(2, 1)
"""


@pytest.fixture
def job(script):
    return lambda text, case="", *flags: cli("run", "-n", 2, "--dir", "run", *flags, script(START + text), case)


def assert_quiet(result):
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
    assert "without it" not in result.stderr  # so nobody waited in vain


LOADS = """
model.frozen = torch.nn.Parameter(torch.randn(2), requires_grad=False)
model.register_buffer("mean", torch.zeros(2))
if RANK == 0:
    until("default", "joins")
    time.sleep(0.5)  # in which the other could step
    for tensor in (*model.parameters(), *model.buffers()):
        exec(CASE)
if "Local" in CASE:
    session = hogwild.LocalSteps(model, optimizer := torch.optim.SGD([model.weight, model.bias], lr=1.0), every=1)
else:
    session = optimizer = hogwild.SGD(model, **PLAIN)
with session:
    assert all((each == 7).all() for each in (model.weight, model.frozen, model.mean))
    step(model, optimizer)
"""


@pytest.mark.parametrize(
    "load",
    [
        "tensor.data.fill_(7)",
        "tensor.data = torch.full_like(tensor, 7)",
        "tensor.detach().numpy()[:] = 7",
        "model.load_state_dict({key: torch.full_like(each, 7) for key, each in model.state_dict().items()})",
        "tensor.data.fill_(7)  # LocalSteps",
    ],
)
def test_weights_that_only_rank_0_loads_are_every_workers(job, tmp_path, load):
    assert_quiet(job(LOADS, load))
    weights = exported(tmp_path / "run")
    assert [weights[key].flatten().tolist() for key in ("weight", "frozen", "mean")] == [[7, 7]] * 3
    assert weights["bias"].item() == 5 or "Local" in load


TABLE = """
rows = torch.full((5, 2), 7.0) if RANK == 0 else torch.randn(5, 2)
model.table = hogwild.Embedding.from_pretrained(rows) if RANK == 0 or CASE == "given" else hogwild.Embedding(5, 2)
model.table.requires_grad_(False)
if RANK == 0:
    until("default", "joins")
with hogwild.SGD(model, **PLAIN) as optimizer:
    assert (model.table(torch.arange(5)) == 7).all()
    step(model, optimizer)
"""


@pytest.mark.parametrize("others", ["given", "drawn"])
def test_so_are_its_tables_rows(job, tmp_path, others):
    assert_quiet(job(TABLE, others))
    assert (exported(tmp_path / "run")["table.weight"] == 7).all()


TOO_LATE = """
if RANK == 0:
    until("default", "version")
    if CASE == "killed" and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), 9)
if RANK == 0 or CASE == "all load":
    model.weight.data.fill_(7), model.bias.data.fill_(7)
with hogwild.SGD(model, timeout=3, **PLAIN) as optimizer:
    step(model, optimizer)
"""


@pytest.mark.long
@pytest.mark.parametrize("case", ["only rank 0 loads", "killed", "all load"])
def test_a_rank_0_that_comes_too_late_fails_the_job_unless_it_agrees(job, tmp_path, case):
    result = job(TOO_LATE, case, "--restarts", 2)
    assert result.returncode == (case != "all load"), result.stderr
    if result.returncode:
        assert "'weight', 'bias' differ" in result.stderr and "raise timeout=" in result.stderr
        assert "cannot be resumed" in job(TOO_LATE, case).stderr
    else:
        assert exported(tmp_path / "run")["bias"].item() == 5


FAILS_ONCE = """
if RANK == 0:
    until("default", "version" if CASE == "too late" else "joins")
    assert CASE != "fails"
    model.weight.data.fill_(7)
with hogwild.SGD(model, timeout=3 if CASE == "too late" else 60, **PLAIN) as optimizer:
    step(model, optimizer)
"""


@pytest.mark.long
@pytest.mark.parametrize("then", ["in time", "too late"])
def test_a_job_whose_rank_0_failed_to_load_leaves_no_random_weights_to_the_next(job, tmp_path, then):
    assert job(FAILS_ONCE, "fails").returncode == 1
    result = job(FAILS_ONCE, then)
    assert result.returncode == (then == "too late"), result.stderr
    assert "raise timeout=" in result.stderr if result.returncode else (exported(tmp_path / "run")["weight"] == 7).all()


RESTARTED = """
if RANK == 0:
    until("default", "joins")
with hogwild.SGD(model, **PLAIN) as optimizer:
    if RANK == 0 and not os.path.exists("killed"):
        until("default", "version")
        open("killed", "w").write(repr(model.bias.item()))
        os.kill(os.getpid(), 9)
    step(model, optimizer)
"""


@pytest.mark.long
def test_a_restarted_rank_0_joins_the_run_where_it_is(job, tmp_path):
    assert_quiet(job(RESTARTED))
    first = float((tmp_path / "killed").read_text())
    assert exported(tmp_path / "run")["bias"].item() == pytest.approx(first - 2, abs=1e-5)


OTHER_WORK = """
if RANK:
    with hogwild.SGD(model, **PLAIN) as optimizer, hogwild.SGD(torch.nn.Linear(1, 1), **PLAIN):
        step(model, optimizer)
elif CASE == "reads":
    until("default", "joins")
    hogwild.pull(model)
    until("default", "version")
elif CASE == "trains its own":
    with hogwild.SGD(model, name="own", **PLAIN) as optimizer:
        step(model, optimizer)
        until("default", "version")
"""


@pytest.mark.long
@pytest.mark.parametrize("case", ["reads", "trains its own", "ends"])
def test_nobody_waits_for_a_rank_0_that_has_other_work(job, case):
    assert_quiet(job(OTHER_WORK, case))


OWN_AND_SHARED = """
with hogwild.SGD(torch.nn.Linear(1, 1), name=f"head {RANK}", **PLAIN):
    if RANK == 0:
        model.weight.data.fill_(7)
        time.sleep(1)
    with hogwild.SGD(model, name="body", **PLAIN) as optimizer:
        assert (model.weight == 7).all()
        step(model, optimizer)
"""


@pytest.mark.long
def test_each_worker_may_have_a_model_of_its_own_beside_the_shared_one(job):
    assert_quiet(job(OWN_AND_SHARED))


PHASES = """
with hogwild.SGD(model, name="first", timeout=60, **PLAIN) as optimizer:
    step(model, optimizer)
if RANK == 0:
    until("second", "joins")
    time.sleep(4)  # evaluating, for longer than the timeout
    model.weight.data.fill_(7)
with hogwild.SGD(model, name="second", timeout=3, **PLAIN) as optimizer:
    assert (model.weight == 7).all()
    step(model, optimizer)
"""


@pytest.mark.long
def test_a_later_phase_starts_from_rank_0s_weights_too(job):
    assert_quiet(job(PHASES))


AFTER_THE_OPTIMIZER = """
with hogwild.SGD(model, **PLAIN) as optimizer:
    if RANK == 0:
        until("default", "version")
    if RANK == 0 or CASE == "all":
        model.weight.data.normal_()
    step(model, optimizer)
"""

OVERTAKEN = """
from hogwild.worker.replica import first_weights
if RANK == 0:  # it registers the model, and the other steps before it has finished joining
    first_weights.wait_for_rank_0 = lambda _: until("default", "version")
else:
    until("default", "joins")
with hogwild.SGD(model, **PLAIN) as optimizer:
    if RANK == 0 or CASE == "all":
        model.weight.data.normal_()
    step(model, optimizer)
"""

BESIDE_OTHER_CHANGES = """
with hogwild.SGD(model, **PLAIN) as optimizer:
    if RANK == 0:
        until("default", "version")
    model.bias.data.zero_()
    if RANK == 0 or CASE == "all":
        model.weight.data.normal_()
    step(model, optimizer)
"""


@pytest.mark.long
@pytest.mark.parametrize("who", ["rank 0", "all"])
@pytest.mark.parametrize(
    "text", [AFTER_THE_OPTIMIZER, OVERTAKEN, BESIDE_OTHER_CHANGES], ids=["alone", "overtaken", "beside others"]
)
def test_a_late_change_that_only_rank_0_makes_before_its_first_step_fails_the_job(job, text, who):
    result = job(text, who)
    assert result.returncode == (who != "all"), result.stderr
    assert ("only rank 0 has loaded or set 'weight' since" in result.stderr) == (who != "all")


A_BUFFER = """
model.register_buffer("mean", torch.zeros(2))
model.norm = torch.nn.BatchNorm1d(2)
with hogwild.SGD(model, **PLAIN) as optimizer:
    if RANK == 0:
        until("default", "version")
        model.norm(torch.randn(3, 2))
    if RANK == 0 or CASE == "all":
        model.mean.fill_(7)
    step(model, optimizer)
"""


@pytest.mark.long
@pytest.mark.parametrize("who", ["rank 0", "all"])
def test_so_does_one_of_a_buffer(job, who):
    result = job(A_BUFFER, who)
    assert result.returncode == (who != "all"), result.stderr
    assert ("only rank 0 has loaded or set 'mean' since" in result.stderr) == (who != "all")


KILLED_BETWEEN_FOLDS = """
for name in ("first", "second"):
    model = torch.nn.Linear(2, 1)
    if RANK == 0:
        until(name, "joins")
        if name == "second" and CASE == "killed":
            os.kill(os.getpid(), 9)
        model.weight.data.fill_(7)
    with hogwild.SGD(model, name=name, **PLAIN) as optimizer:
        step(model, optimizer)
"""


@pytest.mark.long
def test_nobody_begins_a_fold_without_a_rank_0_that_was_killed_before_it(job, tmp_path):
    assert job(KILLED_BETWEEN_FOLDS, "killed").returncode
    assert job(KILLED_BETWEEN_FOLDS).returncode == 0
    assert (exported(tmp_path / "run", "--name", "second")["weight"] == 7).all()


PROBE = """
model = torch.nn.Sequential(torch.nn.Linear(2, 2).requires_grad_(False), model)
if RANK == 0:
    model[0].weight.data.fill_(7)
with hogwild.SGD(model[1].parameters(), **PLAIN) as optimizer:
    assert (model[0].weight == 7).all()
    step(model[1], optimizer)
"""


@pytest.mark.long
def test_the_frozen_backbone_below_a_trained_head_is_rank_0s(job, tmp_path):
    assert_quiet(job(PROBE))
    assert (exported(tmp_path / "run")["0.weight"] == 7).all()
