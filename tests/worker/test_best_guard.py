"""Which saves a script makes because a score is its best yet."""

import runpy

import pytest

START = """
import copy, torch
from hogwild.worker.share.best_guard import score_of_this_save
found, loss, best, metrics = [], 2.0, 5.0, {"accuracy": 7.0}
def save(*_):
    found.append((score := score_of_this_save()) and score[:3])
"""
LOWER, HIGHER = (2, -1, False), (7, 1, False)

STOPPER = """
class Stopper:
    best, delta = 5.0, 0.1
    def __call__(self, score):
        if score > self.best - self.delta:
            return
        self.best = score
        save()
Stopper()(loss)
"""
FLAG = """
def checkpoint(is_best):
    if is_best:
        save()
is_best = metrics["accuracy"] > best
best = max(metrics["accuracy"], best)
checkpoint(is_best)
"""
SCRIPTS = {
    "if loss < best:\n best = loss\n save()": LOWER,
    "if best >= loss:\n save()\n best = loss": LOWER,
    "if (score := loss * 1) < best:\n best, waited = score, 0\n save()": LOWER,
    "loss = torch.tensor(2.0)\nif loss.item() < best * 0.99:\n best = loss.item()\n save()": LOWER,
    "if loss >= best:\n pass\nelse:\n best = loss\n save()": LOWER,
    "always = False\nif loss < best or always:\n best = loss\n save()": LOWER,
    "if loss < best:\n best = loss\n kept = copy.deepcopy(save())": (2, -1, True),
    "best = None\nif best is None:\n best = loss\n save()\nelif loss > best:\n pass\nelse:\n best = loss": LOWER,
    "best = None\nif best is None:\n best = loss\n save()\nelif loss < best:\n best = loss": LOWER,
    "losses = [3, loss]\nif loss == min(losses):\n save()": LOWER,
    "if metrics['accuracy'] > max([1], default=0):\n save()": HIGHER,
    STOPPER: LOWER,
    FLAG: HIGHER,
    "always = True\nif loss < best or always:\n best = loss\n save()": None,
    "now, last = 900, 0\nif now - last > 600:\n last = now\n save()": None,
    "step, last, every = 900, 0, 100\nif step >= last + every:\n last = step\n save()": None,
    "if loss < best:\n save()": None,
    "if loss < best:\n best = loss\nsave()": None,
}


@pytest.mark.parametrize("text", SCRIPTS)
def test_the_score_that_a_save_depends_on(tmp_path, text):
    (path := tmp_path / "script.py").write_text(START + text)
    assert runpy.run_path(str(path))["found"] == [SCRIPTS[text]]
