"""Each epoch adds one to the weights, and the second has the best score. A restart must not lose that model."""

import pickle

import pytest
import torch
from safetensors.torch import load_file
from support import cli, exported

pytestmark = pytest.mark.slow
long = pytest.mark.long

START = """
import copy, hogwild, os, pathlib, shutil, sys, time, torch
from safetensors.torch import save_file
CASE, EPOCHS = sys.argv[1], int(sys.argv[2])
if "large" in CASE:
    from hogwild.worker.share import saved_weights
    saved_weights._MOST_BYTES = 0
def die(point):
    if hogwild.rank() == 0 and CASE.endswith(f"dies {point}") and not os.path.exists("killed"):
        pathlib.Path("killed").touch()
        os.truncate("best.pt", 10) if "saving" in CASE else None
        os.kill(os.getpid(), 9)
model = torch.nn.Embedding.from_pretrained(torch.zeros(8, 1), freeze=False, sparse="sparse" in CASE)
if "local" in CASE:
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    run = hogwild.LocalSteps(model, optimizer, every=2)
else:
    run = optimizer = hogwild.SGD(model.parameters(), lr=1, staleness="plain")
loader = run.share(range(8))
def train(epoch):
    for sample in loader:
        time.sleep(0.1 if "slow" in CASE else 0.01)
        (-model(torch.tensor([sample])).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        die(f"in {epoch}") if sample > 3 else None
def evaluate():
    return [9, 3, 1, 5, 8, 7, 2, 4, 4, 4][round(model(torch.arange(8)).mean().item() + 0.01)]
best = float("inf")
"""

EVERY_WAY = """
for epoch in range(1, EPOCHS + 1):
    train(epoch)
    run.pull() if "pull" in CASE else None
    state = {"epoch": epoch, "model": model.state_dict()}
    torch.save(state, "last.pt")
    torch.save(state, f"epoch-{epoch}.pt")
    if (score := evaluate()) < best:
        best, in_memory = score, copy.deepcopy(model)
        torch.save(model, "best.pt")
        die(f"saving {epoch}")
        save_file(model.state_dict(), "best.safetensors")
        shutil.copy("last.pt", "copy.pt")
        run.checkpoint(tag="best")
torch.save(in_memory.state_dict(), "in-memory.pt")
torch.save(model.state_dict(), "final.pt")
"""


@pytest.fixture
def job(script, tmp_path):
    def run(text, case, epochs=6, workers=1):
        result = cli("run", "-n", workers, "--dir", "run", script(START + text), case, epochs)
        assert (tmp_path / "killed").exists() == ("dies" in case)
        return result

    return run


def value(weights):
    [one] = weights["weight"].unique().tolist()
    return one


def check_every_way(folder, epochs):
    assert value(torch.load(folder / "best.pt", weights_only=False).state_dict()) == 2
    assert value(load_file(folder / "best.safetensors")) == value(torch.load(folder / "copy.pt")["model"]) == 2
    assert value(torch.load(folder / "in-memory.pt")) == 2
    assert cli("export", "run", "tagged.pt", "--checkpoint", "best").returncode == 0
    assert value(torch.load(folder / "tagged.pt")) == 2
    for epoch in range(1, epochs + 1):
        assert value(torch.load(folder / f"epoch-{epoch}.pt")["model"]) == epoch
    assert value(torch.load(folder / "last.pt")["model"]) == value(torch.load(folder / "final.pt")) == epochs
    assert value(exported(folder / "run")) == epochs


@pytest.mark.parametrize(
    "case",
    [
        "dies in 5",
        pytest.param("local, dies in 5", marks=long),
        pytest.param("large, dies in 5", marks=long),
        pytest.param("dies saving 2", marks=long),
        pytest.param("pull, dies in 5", marks=long),
        pytest.param("local, pull, large, dies in 5", marks=long),
    ],
)
def test_a_restart_spoils_no_save(job, tmp_path, case):
    assert (result := job(EVERY_WAY, case)).returncode == 0, result.stderr
    check_every_way(tmp_path, 6)


@long
def test_nor_does_running_it_again_or_for_longer_from_an_edited_script(job, tmp_path):
    for lines, epochs in enumerate([4, 4, 6]):
        assert (result := job("\n" * lines + EVERY_WAY, "large", epochs)).returncode == 0, result.stderr
        check_every_way(tmp_path, epochs)
    assert len(list((tmp_path / "run" / "saved-weights").glob("*/*"))) == 2  # the best and the last


STOPS_EARLY = """
waited = 0
for epoch in range(1, EPOCHS + 1):
    train(epoch)
    waited += 1
    if (score := evaluate()) < best:
        best, waited, in_memory = score, 0, copy.deepcopy(model.state_dict())
        torch.save(model.state_dict(), "best.pt")
    if waited == 3:
        run.stop()
    if run.stopped:
        break
torch.save(model.state_dict(), "final.pt")
die("at the end")
torch.save(in_memory, "in-memory.pt")
"""


@long
@pytest.mark.parametrize("case", ["dies in 5", "dies at the end", "local, dies at the end"])
def test_early_stopping_ends_at_the_same_epoch_and_a_stopped_run_keeps_its_best(job, tmp_path, case):
    for _ in range(2):
        (tmp_path / "final.pt").write_text("another run's")
        assert (result := job(STOPS_EARLY, case, 9)).returncode == 0, result.stderr
        assert [value(torch.load(tmp_path / name)) for name in ("best.pt", "in-memory.pt", "final.pt")] == [2, 2, 5]


SLOW_TO_EVALUATE = """
for epoch in range(1, EPOCHS + 1):
    train(epoch)
    if hogwild.rank() == 0:
        time.sleep(2)
        evaluate()
        assert not loader.was_done
        torch.save(model.state_dict(), f"epoch-{epoch}.pt")
"""
TOGETHER = """
pathlib.Path(f"ready-{hogwild.rank()}").touch()
deadline = time.monotonic() + 60
while not os.path.exists(f"ready-{1 - hogwild.rank()}"):
    assert time.monotonic() < deadline
    time.sleep(0.01)
"""


def epochs_in(file):
    """Two pushes at the same moment can lose an update, and the other worker goes on at once."""
    return round(torch.load(file)["weight"].mean().item())


@long
def test_the_job_stays_within_an_epoch_of_a_slow_evaluation(job, tmp_path):
    assert (result := job(TOGETHER + SLOW_TO_EVALUATE, "slow", 5, workers=2)).returncode == 0, result.stderr
    assert [epochs_in(tmp_path / f"epoch-{epoch}.pt") for epoch in range(1, 6)] == [1, 2, 3, 4, 5]


BUDGET = """
while run.version < 23 and not run.stopped:
    for sample in loader:
        time.sleep(0.02)
        (-model(torch.tensor([sample])).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if run.version >= 23:
            run.stop() if "stop" in CASE else None
            break
    if hogwild.rank() == 0:
        time.sleep(1)
        run.report(score=evaluate())
        torch.save(model.state_dict(), "last.pt")
if hogwild.rank() == 0:
    torch.save(model.state_dict(), "final.pt")
"""


@long
@pytest.mark.parametrize("case", ["budget", "stop"])
def test_a_slow_rank_0_does_not_end_with_the_weights_of_an_earlier_epoch(job, tmp_path, case):
    assert (result := job(TOGETHER + BUDGET, case, workers=2)).returncode == 0, result.stderr
    assert torch.load(tmp_path / "final.pt")["weight"].sum() > 20  # two pushes at the same moment can lose an update


TARGET = """
for epoch in range(1, 20):
    train(epoch)
    if hogwild.rank() == 0:
        time.sleep(0.3)
        run.stop() if epoch == EPOCHS else None
        torch.save(epoch, "epoch.pt")
    if run.stopped:
        break
"""


@long
def test_a_second_run_saves_after_its_own_stop(job, tmp_path):
    for epochs in (3, 7):
        assert (result := job(TARGET, "", epochs, workers=2)).returncode == 0, result.stderr
        assert torch.load(tmp_path / "epoch.pt") == epochs


IN_EVERY_WORKER = """
for epoch in range(1, EPOCHS + 1):
    train(epoch)
    if (score := evaluate()) < best:
        best, in_memory = score, copy.deepcopy(model.state_dict())
    torch.save(model.state_dict(), f"epoch-{epoch}-{hogwild.rank()}.pt")
    if epoch == 5:
        time.sleep(0.1 * (hogwild.rank() == 0))
        model.load_state_dict(in_memory)
"""


@long
def test_other_workers_pass_through_with_rank_0s_weights_too(job, tmp_path):
    for epochs in (4, 7):
        assert (result := job(TOGETHER + IN_EVERY_WORKER, "slow", epochs, workers=2)).returncode == 0, result.stderr
        for each in tmp_path.glob("ready-*"):
            each.unlink()
    assert [epochs_in(tmp_path / f"epoch-{epoch}-1.pt") for epoch in range(1, 8)] == [1, 2, 3, 4, 5, 3, 4]


SAVES = """
for epoch in range(1, EPOCHS + 1):
    train(epoch)
    score = 4 if loader.was_done and "training loss" in CASE else evaluate()
    if score < best if "best" in CASE else epoch % 2 == 0:
        best = score
        torch.save(model.state_dict(), "saved.pt")
"""


@long
@pytest.mark.parametrize("cause", ["sparse", "training loss"])
def test_a_best_score_that_cannot_be_found_again_is_an_error(job, tmp_path, cause):
    result = job(SAVES, f"{cause}, best, dies in 5")
    assert result.returncode and "Keep the best score in a file" in result.stderr
    assert value(torch.load(tmp_path / "saved.pt")) == 2


@long
def test_but_not_a_save_by_epoch(job, tmp_path):
    assert (result := job(SAVES, "sparse, dies in 5")).returncode == 0, result.stderr
    assert value(torch.load(tmp_path / "saved.pt")) == 6


@long
def test_a_script_that_saves_only_at_its_end_has_no_weights_kept(job, tmp_path):
    assert job('train(1)\ntrain(2)\ntorch.save(model.state_dict(), "final.pt")', "").returncode == 0
    assert not (tmp_path / "run" / "saved-weights").exists()


LOADS = """
for epoch in range(1, EPOCHS + 1):
    train(epoch)
    if epoch == 2:
        model.load_state_dict({"weight": torch.full((8, 1), 100.0)})
        die("after the load")
"""


@long
@pytest.mark.parametrize("kind", ["optimizer", "local"])
@pytest.mark.parametrize("point", ["after the load", "in 3", "in 4"])
def test_a_load_between_loops_counts_once(job, tmp_path, kind, point):
    assert (result := job(LOADS, f"{kind}, dies {point}", 4)).returncode == 0, result.stderr
    assert value(exported(tmp_path / "run")) == 102


EACH_EPOCH = """
SAVER = int("rank 1" in CASE)
def die(point):
    if hogwild.rank() == SAVER and CASE.endswith(f"dies {point}") and not os.path.exists("killed"):
        pathlib.Path("killed").touch()
        os.kill(os.getpid(), 9)
if "late" in CASE and hogwild.rank() == SAVER:
    time.sleep(2)
for epoch in range(1, EPOCHS + 1):
    train(epoch)
    if hogwild.rank() == SAVER:
        time.sleep(0.7)
        die(f"after {epoch}")
        torch.save(model.state_dict(), "new.pt" if "renames" in CASE else f"epoch-{epoch}.pt")
        os.replace("new.pt", f"epoch-{epoch}.pt") if "renames" in CASE else None
"""


@long
@pytest.mark.parametrize(
    "case", ["dies in 3", "dies after 3", "dies after 1", "renames, dies in 4", "late", "rank 1", "rank 1, dies in 4"]
)
def test_each_epochs_file_has_that_epochs_weights(job, tmp_path, case):
    assert (result := job(TOGETHER + EACH_EPOCH, f"slow, {case}", workers=2)).returncode == 0, result.stderr
    assert [epochs_in(tmp_path / f"epoch-{epoch}.pt") for epoch in range(1, 7)] == [1, 2, 3, 4, 5, 6]


KEEPS_ONE = """
for epoch in range(1, EPOCHS + 1):
    train(epoch)
    if hogwild.rank() == 0:
        time.sleep(0.7 * ("slow" in CASE))
        die(f"evaluating {epoch}")
        if (score := evaluate()) < best or (score == best and "ties" in CASE):
            best = score
            name = f"best-{epoch}.pt" if "named" in CASE else "best.pt"
            for old in pathlib.Path().glob("best*.pt") if "removes" in CASE else ():
                old.unlink()
            torch.save(model.state_dict(), "new.pt")
            die(f"renaming {epoch}")
            os.replace("new.pt", name)
"""


@long
def test_a_kill_during_an_evaluation_loses_no_candidate(job, tmp_path):
    assert (result := job(TOGETHER + KEEPS_ONE, "slow, dies evaluating 2", workers=2)).returncode == 0, result.stderr
    assert epochs_in(tmp_path / "best.pt") == 2


@long
@pytest.mark.parametrize(
    "case", ["dies renaming 2", "ties, dies in 5", "removes, large, dies in 5", "named, removes, dies in 5"]
)
def test_other_ways_to_keep_the_best(job, tmp_path, case):
    assert (result := job(KEEPS_ONE, case)).returncode == 0, result.stderr
    [file] = tmp_path.glob("best*.pt")
    assert (file.name, value(torch.load(file))) == ("best-2.pt" if "named" in case else "best.pt", 2)


@long
def test_a_tie_or_a_missing_file_does_not_stop_a_longer_run(job, tmp_path):
    text = KEEPS_ONE.replace("evaluate()", "[9, 3, 5, 1, 8, 7][round(model.weight.mean().item())]")
    for epochs in (3, 4, 5):
        assert (result := job(text, "ties", epochs)).returncode == 0, result.stderr
        assert value(torch.load(tmp_path / "best.pt")) == 3
        if epochs == 4:
            (tmp_path / "best.pt").unlink()


@long
@pytest.mark.parametrize("case", ["named, ties, dies in 5", "named, removes, large, dies in 5"])
def test_a_best_model_under_another_epochs_name_is_an_error(job, case):
    result = job(KEEPS_ONE, case)
    assert result.returncode and "are another epoch's" in result.stderr


ADDS_A_SAVE = """
for epoch in range(1, EPOCHS + 1):
    train(epoch)
    if "saves" in CASE:
        torch.save(model.state_dict(), f"epoch-{epoch}.pt")
"""


@long
def test_a_file_that_cannot_have_its_epochs_weights_is_an_error(job, tmp_path):
    assert job(ADDS_A_SAVE, "", 3).returncode == 0
    result = job(ADDS_A_SAVE, "saves", 4)
    assert result.returncode and "epoch-1.pt" in result.stderr and "are another epoch's" in result.stderr
    assert "epoch-4.pt" not in result.stderr and value(torch.load(tmp_path / "epoch-4.pt")) == 4


IN_THE_LOOP = """
def steps():
    while "no share" in CASE and run.version < 8 * EPOCHS:
        yield run.version
    yield from () if "no share" in CASE else run.share(range(8 * EPOCHS))
for step in steps():
    (-model(torch.tensor([step % 8])).sum()).backward()
    optimizer.step()
    optimizer.zero_grad()
    die(f"at {step}")
    if step % 8 == 7 and (score := evaluate()) < best:
        best = score
        torch.save(model.state_dict(), "best.pt")
"""


@long
@pytest.mark.parametrize("case", ["dies at 27", "no share, dies at 27"])
def test_a_best_model_that_is_saved_between_steps_lasts_through_a_restart(job, tmp_path, case):
    assert (result := job(IN_THE_LOOP, case)).returncode == 0, result.stderr
    assert value(torch.load(tmp_path / "best.pt")) == 2
    assert "has a better score, 1, from before a restart" in result.stderr


OPENED = """with open("best.pt", "wb") as file:
            torch.save(model.state_dict(), file)
            os.fsync(file.fileno())
        pathlib.Path("score.txt").write_text(str(score))
        with open("draft", "wb") as file:
            pickle.dump(model.state_dict(), file)
        os.replace("draft", "best.pickle")"""


@long
def test_so_do_files_that_the_script_opens_itself(job, tmp_path):
    text = "import pickle" + IN_THE_LOOP.replace('torch.save(model.state_dict(), "best.pt")', OPENED)
    assert (result := job(text, "dies at 27")).returncode == 0, result.stderr
    assert value(torch.load(tmp_path / "best.pt")) == value(pickle.loads((tmp_path / "best.pickle").read_bytes())) == 2
    assert (tmp_path / "score.txt").read_text() == "1" and not (tmp_path / "draft").exists()


SAVE = 'torch.save(model.state_dict(), "best.pt")'
STOPPER = f"""
    if step % 8 == 7:
        score = evaluate()
        if best is None:
            best = score
            {SAVE}
        elif score < best:
            best = score
            {SAVE}
"""
REMOVES = """for old in pathlib.Path().glob("best*.pt"):
            old.unlink()
        """


@long
@pytest.mark.parametrize(
    "text",
    ["best = None" + IN_THE_LOOP.partition("    if step % 8")[0] + STOPPER, IN_THE_LOOP.replace(SAVE, REMOVES + SAVE)],
    ids=["none at first", "removes it first"],
)
def test_and_other_ways_to_write_that(job, tmp_path, text):
    assert (result := job(text, "dies at 27")).returncode == 0, result.stderr
    assert value(torch.load(tmp_path / "best.pt")) == 2


@long
def test_a_worse_one_under_a_new_name_is_an_error(job, tmp_path):
    result = job(IN_THE_LOOP.replace(SAVE, REMOVES + SAVE.replace('"best', 'f"best{step}')), "dies at 27")
    assert result.returncode and "best47.pt' as its best" in result.stderr
    assert value(torch.load(tmp_path / "best15.pt")) == 2


@long
def test_a_file_that_is_written_with_no_model_is_no_best_model(job, tmp_path):
    text = IN_THE_LOOP.replace(SAVE, 'pathlib.Path("progress").write_text("1")')
    assert (result := job(text, "", workers=2)).returncode == 0, result.stderr


WITH_ITS_LOSS = """
for epoch in range(1, EPOCHS + 1):
    train(epoch)
    if (score := evaluate()) < best:
        best = score
        torch.save(model.state_dict(), "best.pt")
        pathlib.Path("best.txt").write_text(f"{epoch} {loader.was_done}")
"""


@long
def test_a_restart_leaves_what_was_written_beside_an_epochs_best_model(job, tmp_path):
    assert (result := job(WITH_ITS_LOSS, "dies in 5")).returncode == 0, result.stderr
    assert (tmp_path / "best.txt").read_text() == "2 False"


@long
def test_one_that_was_only_in_memory_is_an_error(job):
    result = job(IN_THE_LOOP.replace(SAVE, "copy.deepcopy(model)"), "dies at 27")
    assert result.returncode and "Keep the best model in a file" in result.stderr


@long
def test_several_workers_cannot_keep_a_best_model_inside_a_shared_loop(job):
    result = job(IN_THE_LOOP, "", workers=2)
    assert result.returncode and "Evaluate between loops" in result.stderr
