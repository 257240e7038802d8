"""Which scripts need each worker to see every step."""

import linecache

import pytest

from hogwild._frameworks.step_conditions import Hooks

NEEDING = [
    "if self.global_step == 5: self.scale = 2",
    "if not (trainer.global_step + 1) % 100: self.temperature *= 0.9",
    "if self.global_step in (3, 4): self.encoder.eval()",
    "step = state.global_step\nif self.is_on and step == self.start: self.switch()",
    "if batch_idx != 0: pass\nelse: setattr(self, 'p', 0)",
    "self.checks()",
    "if trainer.global_step == 2: other.boost()",
    "if trainer.global_step != 2: return\nother.scale = 2",
    "if self.global_step == 5: double(self)",
    "double_at(self, self.global_step + 1)",
    "double_at(model=self, step=int(batch_idx))",
    "self.helper.update(self.global_step)",
    "self.helper(self.global_step)",
    "self.at(self.global_step)",
    "global SCALE\nif self.global_step == 5: SCALE = 2",
    "self.scale = 2 if self.global_step == 5 else self.scale",
    "self.scale *= 1 + (self.global_step % 9 == 0)",
]
WITH_SOURCE = [
    "match self.global_step:\n    case 5: self.scale = 2",
    "if self.global_step == 5: self.scales['a'] = 2\nreturn self.scales['a']",
    "if self.global_step == 5: self.losses.append('a')\nreturn [each for each in self.losses]",
    "self.scale = SCALES.get(self.global_step, self.scale)",
]
OTHERS = [
    "if self.global_step >= 5: self.scale = 2",
    "if self.global_step % 50 == 0: self.log('loss', loss)",
    "if self.global_step == 5: self.layer.weight.requires_grad = True",
    "if self.global_step == 5: self.trainer.should_stop = True",
    "if self.current_epoch == 5: self.scale = 2",
    "loss = self.loss(batch_idx)\nif loss == 0: self.zeros += 1",
    "if self.global_step % 50 == 0: self.history.append(loss)",
    "if self.global_step == 5: optimizer.param_groups[0]['lr'] = 1",
    "if self.global_step == 5:\n    for group in groups: group['lr'] = group['lr'] / 2",
    "self.is_even = self.global_step % 2 == 0",
    "double_at(self, self.size)",
]
SCRIPT = """
import functools
class Base:
    def switch(self):
        self.loss.weight = 1
    def checks(self):
        if self.global_step == 1: self.switch()
    def hook(self):
        {}
class Helper:
    def update(self, count):
        if count == 5: self.scale = 2
    __call__ = update
class Module(Base):
    def __init__(self):
        self.helper, self.at = Helper(), functools.partial(double_at, self)
class Other:
    def boost(self):
        self.scale = 2
def double(model):
    model.scale = 2
def double_at(model, step):
    if step == 5: double(model)
"""


def hooks_of(body, file):
    source = SCRIPT.format(body.replace("\n", "\n        "))
    if file.parent.exists():
        file.write_text(source)
    exec(compile(source, file, "exec"), script := {"__name__": "script"})
    return Hooks([script["Module"](), script["Other"]()], ["hook"], [])


@pytest.mark.parametrize("body", NEEDING + WITH_SOURCE + OTHERS)
def test_a_change_at_certain_steps_is_found_with_its_line(body, tmp_path):
    found = hooks_of(body, file := tmp_path / "script.py").first_change_at_a_step()
    assert bool(found) == (body not in OTHERS)
    line = found and linecache.getline(str(file), int(found.removeprefix(f"{file}:")))
    assert not found or any(name in line for name in ("step", "batch_idx", "count"))


@pytest.mark.parametrize("body", NEEDING + OTHERS[:5])
def test_and_with_no_source(body, tmp_path):
    assert bool(hooks_of(body, tmp_path / "gone" / "script.py").first_change_at_a_step()) == (body in NEEDING)


COUNTING = ["self.n += 1\nreturn self.n / 30", "self.tau = max(0.1, self.tau * DECAY)\nloss = logits / self.tau"]
LOGGING = [
    "self.n += 1\nif self.n % 9 == 0: print(self.n)",
    "self.total += loss\nreturn self.total",
    "n = 0\nn += 1\nreturn n",
]


@pytest.mark.parametrize("body", COUNTING + LOGGING)
def test_so_is_a_count_of_the_scripts_own_that_a_step_computes_with(body, tmp_path):
    assert bool(hooks_of(body, tmp_path / "script.py").first_counter()) == (body in COUNTING)


@pytest.mark.parametrize("body", COUNTING + LOGGING[1:])
def test_and_such_a_count_with_no_source(body, tmp_path):
    body = f"loss = self.loss()\n{body}"
    assert bool(hooks_of(body, tmp_path / "gone" / "script.py").first_counter()) == body.endswith(tuple(COUNTING))
