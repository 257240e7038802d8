"""What accelerate's scripts do around their loops. Each weight counts the steps on its sample."""

import pytest
from support import cli, exported

pytestmark = [pytest.mark.integration, pytest.mark.timeout(600)]

START = """
from accelerate.utils import broadcast, broadcast_object_list, gather, gather_object, reduce
import os, pathlib, sys, time, accelerate, hogwild, torch
CASE = sys.argv[1]
class Ledger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(24))
    def forward(self, ids):
        return -self.w[ids].sum()
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(24))
def data():
    return torch.utils.data.DataLoader(Stream() if "stream" in CASE else range(24), 2)
def prepare(accelerator, model, name="default"):
    return accelerator.prepare(model, hogwild.SGD(model.parameters(), lr=1, staleness="plain", name=name), data())
def die(point):
    if CASE.endswith(f"{hogwild.rank()} dies {point}") and not os.path.exists("killed"):
        pathlib.Path("killed").touch()
        os.kill(os.getpid(), 9)
def step(ids, epoch=None):
    time.sleep(0.02)
    accelerator.backward(model(ids))
    die(f"before a step in {epoch}")
    optimizer.step()
    optimizer.zero_grad()
    die(f"after a step in {epoch}")
def expect(value):
    assert model.w.tolist() == [value] * 24, model.w
accelerator = accelerate.Accelerator(cpu=True)
model, optimizer, train = prepare(accelerator, Ledger())
accelerator.wait_for_everyone()
"""


@pytest.fixture
def job(script, tmp_path):
    def run(text, case="", *flags, fails=False):
        result = cli("run", "-n", 2, "--dir", "run", *flags, script(START + text), case)
        assert bool(result.returncode) == fails, result.stderr
        assert (tmp_path / "killed").exists() == ("dies" in case)
        return result

    return run


EDITS = """
for epoch in range(3):
    for ids in train:
        step(ids, epoch)
    if "stream" in CASE:
        accelerator.wait_for_everyone()  # for the other's part
    if accelerator.is_main_process or "all" in CASE:
        model.w.data.add_(10)
    die(f"before the barrier in {epoch}")
    accelerator.wait_for_everyone()
expect(33)
"""


@pytest.mark.parametrize(
    "case",
    [
        "0 dies before a step in 2",
        "0 dies before the barrier in 1",
        "stream, 0 dies before the barrier in 1",
        "all edit, 0 dies before a step in 1",
        "all edit, 1 dies after a step in 1",
    ],
)
def test_an_edit_before_a_barrier_reaches_every_worker_once(job, tmp_path, case):
    job(EDITS, case)
    assert exported(tmp_path / "run")["w"].tolist() == [33] * 24


RESUMES = """
done, start = pathlib.Path("done"), 0
if done.exists():
    start = int(done.read_text()) + 1
    accelerator.load_state(f"state-{start - 1}")
for epoch in range(start, 4):
    for ids in train:
        step(ids, epoch)
    accelerator.save_state(f"state-{epoch}")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        pathlib.Path("next").write_text(str(epoch))
        os.replace("next", done)
accelerator.wait_for_everyone()
expect(4)
"""


@pytest.mark.parametrize("rank", [0, 1])
def test_a_restarted_worker_may_start_from_its_own_file(job, rank):
    job(RESUMES, f"{rank} dies after a step in 2")


def test_so_may_a_job(job):
    job(RESUMES, case := "0 dies after a step in 2", "--restarts", 0, fails=True)
    job(RESUMES, case)


BEST = """
best = float("inf")
for epoch in range(5):
    for ids in train:
        step(ids, epoch)
    if "stream" in CASE:
        accelerator.wait_for_everyone()  # for the other's part
    assert train.was_done or epoch > 1 or os.environ["HOGWILD_RESTARTS"] == "0"
    if (score := [5, 3, 1, 9, 9, 2][round(model.w.mean().item())]) < best:
        best = score
        accelerator.save_model(model, "best") if "model" in CASE else accelerator.save_state("best")
    accelerator.save_state("last")
    accelerator.wait_for_everyone()
expect(5)
if "model" in CASE:
    accelerate.load_checkpoint_in_model(model, "best")
else:
    accelerator.load_state("best")
expect(2)
"""


@pytest.mark.parametrize(
    "case", ["0 dies after a step in 3", "model, 0 dies after a step in 3", "stream, 0 dies before a step in 3"]
)
def test_a_restart_keeps_the_best_state_though_a_later_epoch_beats_the_one_that_it_died_in(job, case):
    job(BEST, case)


PRETRAINED = """
from safetensors.torch import load_file
import transformers
class Pretrained(transformers.PreTrainedModel):
    def __init__(self):
        super().__init__(transformers.PretrainedConfig())
        self.post_init()
        self.ledger = model
wrapper = Pretrained()
for epoch in range(4):
    for ids in train:
        step(ids, epoch)
    accelerator.wait_for_everyone()
    wrapper.save_pretrained(f"epoch-{epoch}", is_main_process=accelerator.is_main_process)
accelerator.wait_for_everyone()
assert [load_file(f"epoch-{n}/model.safetensors")["ledger.w"].mean() for n in range(4)] == [1, 2, 3, 4]
"""


def test_a_restart_keeps_what_save_pretrained_wrote(job):
    job(PRETRAINED, "0 dies after a step in 3")


NUMBERED = """
from safetensors.torch import load_file
accelerator.project_configuration.set_directories("project")
vars(accelerator.project_configuration).update(automatic_checkpoint_naming=True, total_limit=3)
for epoch in range(5):
    for ids in train:
        step(ids, epoch)
    accelerator.save_state()
    die(f"after saving {epoch}")
accelerator.wait_for_everyone()
folders = pathlib.Path("project/checkpoints").iterdir()
found = {each.name: load_file(each / "model.safetensors")["w"].mean() for each in folders}
assert found == {"checkpoint_2": 3, "checkpoint_3": 4, "checkpoint_4": 5}, found
"""


@pytest.mark.parametrize("case", ["0 dies after a step in 4", "1 dies after a step in 4", "0 dies after saving 3"])
def test_a_restart_keeps_the_numbers_of_states_that_accelerate_names(job, case):
    job(NUMBERED, case)


PHASES = """
kept = []
for phase in range(2):
    if phase:
        kept.append((accelerator, optimizer))
        accelerator = accelerate.Accelerator(cpu=True) if "new accelerator" in CASE else accelerator
        model, optimizer, train = prepare(accelerator, model if "same model" in CASE else Ledger(), "second")
    for epoch in range(2):
        for ids in accelerator.prepare(data()) if "new loaders" in CASE and epoch else train:
            step(ids, (phase, epoch))
expect(4 if "same model" in CASE else 2)
"""


@pytest.mark.parametrize("case", ["new accelerator, 0 dies after a step in (1, 0)", "same model", "new loaders"])
def test_a_later_phase_shares_its_own_loader(job, case):
    job(PHASES, case)


BUDGET = """
while optimizer.version < 18:
    for ids in train:
        step(ids)
        if optimizer.version >= 18:
            break
accelerator.wait_for_everyone()
assert model.w.sum() == 2 * optimizer.version
pathlib.Path(f"weights-{hogwild.rank()}").write_text(str(model.w.tolist()))
"""


def test_after_a_budget_and_a_barrier_the_workers_have_the_same_weights(job, tmp_path):
    job(BUDGET)
    assert (tmp_path / "weights-0").read_text() == (tmp_path / "weights-1").read_text()


GATHERS = """
def is_refused(call, value, cause="only this worker's part"):
    try:
        call(value)
    except hogwild.HogwildError as error:
        return cause in str(error)
test = accelerator.prepare(torch.utils.data.DataLoader(range(10), 2))
trained_on = torch.tensor(0)
for ids in train:
    trained_on += len(ids)
    loss = model(ids)
    assert accelerator.gather(loss.repeat(2)).mean() == loss
    accelerator.backward(loss)
    assert accelerator.reduce(loss.detach(), "mean") == loss
    optimizer.step()
    optimizer.zero_grad()
    assert is_refused(accelerator.gather, ids) and is_refused(accelerator.gather_for_metrics, loss)
assert all(is_refused(call, loss) for call in (accelerator.reduce, reduce, gather, gather_object))
assert is_refused(broadcast, loss, "its own value") and is_refused(broadcast_object_list, [1], "its own value")
model.eval()
assert [each for ids in test for each in gather_object(object=reduce(ids, "sum").tolist())] == list(range(10))
assert torch.cat([accelerator.gather_for_metrics(ids) for ids in test]).tolist() == list(range(10))
assert is_refused(accelerator.reduce, loss)
def collect(value):
    return accelerator.gather(value)
for ids in test:
    doubled = {"ids": ids * 2}
    assert collect(doubled["ids"]).equal(ids * 2) and accelerator.reduce(torch.tensor(len(ids))) == 2
    for value in range(2):
        try:
            accelerator.reduce(trained_on) if value else collect(trained_on + len(ids))
        except hogwild.HogwildError:
            continue
        raise AssertionError("a count of this worker's training was taken for the job's")
def evaluate(loader):
    total, found = torch.tensor(0), []
    for ids in loader:
        total += ids.sum()
        found += map(accelerator.gather_for_metrics, ids)
    return accelerator.reduce(total), gather_object(found)
assert evaluate(test) == (45, list(range(10)))
assert evaluate(accelerator.prepare(torch.utils.data.DataLoader(Stream(), 2)))[0] == sum(range(24))
def train_an_epoch():
    return sum(step(ids) or 1 for ids in train)
model.train()
steps = train_an_epoch()
scaled = torch.tensor(steps * 2)
score = evaluate(test)[0]
assert accelerator.reduce(score) == 45
try:
    accelerator.reduce(torch.stack([scaled, score]))
except hogwild.HogwildError:
    pass
else:
    raise AssertionError("a training total passed beside a score")
"""


def test_gathering_one_workers_part_is_an_error_but_for_a_steps_loss(job):
    job(GATHERS)


TRIGGERS = """
for epoch in range(4):
    for ids in train:
        step(ids, epoch)
    if epoch == 1 and accelerator.is_main_process:
        accelerator.set_trigger()
    if accelerator.check_trigger():
        break
expect(2)
assert not accelerator.check_trigger()
steps, is_triggered = accelerator.prepare(data()), False
for ids in steps:
    if 0 in ids:
        accelerator.set_trigger()
    if is_triggered := accelerator.check_trigger():
        pathlib.Path("triggered").touch()
        break
    deadline = time.monotonic() + 100
    while not os.path.exists("triggered"):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    step(ids)
assert is_triggered
"""


def test_a_trigger_stops_every_worker(job):
    job(TRIGGERS)
