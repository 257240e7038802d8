"""A script for plain accelerate, with only its optimizer changed. Each weight counts the steps on its sample."""

import pytest
from support import cli, exported, torchrun

pytestmark = [pytest.mark.integration, pytest.mark.timeout(600)]

SCRIPT = """
import os, pathlib, sys, time, torch
{imports}
CASE = sys.argv[1]
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(48).tolist())
accelerator = accelerate.Accelerator(gradient_accumulation_steps=5 if CASE == "accumulation" else 1, cpu=True)
model = torch.nn.ParameterList([torch.zeros(48)])
ours = hogwild.SGD(model.parameters(), lr=accelerator.gradient_accumulation_steps, staleness="plain")
train = torch.utils.data.DataLoader(Stream() if CASE == "stream" else range(48), 2, CASE != "stream")
test = torch.utils.data.DataLoader(range(10), 2)
schedule = torch.optim.lr_scheduler.LambdaLR(ours, lambda step: 1)
model, optimizer, train, test, schedule = accelerator.prepare(model, ours, train, test, schedule)
train = ours.share(train) if CASE == "share" else test if CASE == "second loader" else train
pathlib.Path(f"ready-{{hogwild.rank()}}").touch()
while len(list(pathlib.Path().glob("ready-*"))) < 2:
    time.sleep(0.01)
for epoch in range(2):
    model.train()
    total = 0
    for ids in train:
        total += torch.tensor(3.0)
        with accelerator.accumulate(model):
            time.sleep(0.02)
            if CASE == "stream" and epoch == hogwild.rank() == 1 and schedule.scheduler.last_epoch > 30:
                os.environ["HOGWILD_RESTARTS"] != "0" or os.kill(os.getpid(), 9)
            accelerator.backward(-model[0][ids].sum())
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    assert accelerator.sync_gradients
    assert CASE == "stream" or abs(total.item() / len(train) - 3) < 1e-5
    model.eval()
    assert torch.cat(list(test)).tolist() == list(range(10))
assert CASE != "accumulation" or schedule.scheduler.last_epoch == 10  # 24 batches make five steps
assert CASE != "stream" or schedule.scheduler.last_epoch == 48
accelerator.print("finished")
"""
IMPORTS = "import accelerate, hogwild", "import hogwild, accelerate"


@pytest.mark.parametrize(
    ("case", "imports"), [("plain", 0), ("plain", 1), ("accumulation", 1), ("stream", 1), ("share", 1)]
)
def test_each_sample_is_trained_on_once_an_epoch(script, tmp_path, case, imports):
    result = cli("run", "-n", 2, "--dir", "run", script(SCRIPT.format(imports=IMPORTS[imports])), case)
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
    assert exported(tmp_path / "run")["0"].tolist() == pytest.approx([2] * 48)
    assert result.stdout.count("finished") == 1


def test_a_run_on_a_stream_resumes_only_with_its_number_of_workers(script, tmp_path):
    file = script(SCRIPT.format(imports=IMPORTS[0]))
    for _ in range(2):
        assert cli("run", "-n", 2, "--dir", "run", file, "stream").returncode == 0
    assert "trained by 2 workers" in cli("run", "-n", 3, "--dir", "run", file, "stream").stderr
    assert exported(tmp_path / "run")["0"].tolist() == [2] * 48


def test_stepping_on_a_loader_that_is_not_shared_is_an_error(script):
    result = cli("run", "-n", 2, "--dir", "run", script(SCRIPT.format(imports=IMPORTS[0])), "second loader")
    assert result.returncode and "the training loader before any other" in result.stderr


def test_so_is_ddp(script, tmp_path):
    result = torchrun(script(SCRIPT.format(imports=IMPORTS[0])), "plain", cwd=tmp_path)
    assert result.returncode and "hogwild run -n N" in result.stderr


ACCUMULATES = """
import random, time, accelerate, hogwild, torch
draw = random.Random(hogwild.rank())
for batches, per_step in [(36, 6), (16, 2), (16, 4), (30, 6), (59, 4), (9, 4)]:
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=per_step, cpu=True)
    model = torch.nn.ParameterList([torch.zeros(batches)])
    ours = hogwild.SGD(model.parameters(), lr=per_step, staleness="plain", name=f"{batches}-{per_step}")
    schedule = torch.optim.lr_scheduler.LambdaLR(ours, lambda step: 1)
    model, optimizer, train, prepared = accelerator.prepare(
        model, ours, torch.utils.data.DataLoader(range(batches)), schedule
    )
    accelerator.wait_for_everyone()
    steps = -(-batches // per_step)
    for epoch in range(6):
        time.sleep(draw.choice([0, 0, 0.1]))  # so that a worker may miss an epoch
        for ids in train:
            with accelerator.accumulate(model):
                time.sleep(0.002 * draw.random() * (1 + hogwild.rank()))
                accelerator.backward(-model[0][ids].sum())
                optimizer.step()
                prepared.step()
                optimizer.zero_grad()
        assert schedule.last_epoch == (epoch + 1) * steps, (batches, epoch, schedule.last_epoch)
    assert model[0].tolist() == [6] * batches
    ours.close()
"""


def test_with_accumulation_a_schedule_has_one_processs_steps_in_every_epoch(script):
    result = cli("run", "-n", 3, "--restarts", 0, script(ACCUMULATES))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("case", ["plain", "stream"])
def test_a_lone_worker_does_not_train_a_finished_run_again(script, tmp_path, case):
    file = script(SCRIPT.format(imports=IMPORTS[0]).replace("< 2:", "< 1:"))
    for _ in range(2):
        assert (result := cli("run", "-n", 1, "--dir", "run", file, case)).returncode == 0, result.stderr
    assert exported(tmp_path / "run")["0"].tolist() == [2] * 48
