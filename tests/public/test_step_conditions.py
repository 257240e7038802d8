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
]
OTHERS = [
    "if self.global_step >= 5: self.scale = 2",
    "if self.global_step % 50 == 0: self.log('loss', loss)",
    "if self.global_step == 5: self.layer.weight.requires_grad = True",
    "if self.global_step == 5: self.trainer.should_stop = True",
    "if self.current_epoch == 5: self.scale = 2",
    "loss = self.loss(batch_idx)\nif loss == 0: self.zeros += 1",
]
SCRIPT = """
class Base:
    def switch(self):
        self.loss.weight = 1
    def checks(self):
        if self.global_step == 1: self.switch()
    def hook(self):
        {}
class Module(Base):
    pass
class Other:
    def boost(self):
        self.scale = 2
"""


@pytest.mark.parametrize("body", NEEDING + OTHERS)
def test_a_change_at_certain_steps_is_found_with_its_line(body, tmp_path):
    (file := tmp_path / "script.py").write_text(SCRIPT.format(body.replace("\n", "\n        ")))
    exec(compile(file.read_text(), file, "exec"), script := {"__name__": "script"})
    found = Hooks([script["Module"](), script["Other"]()]).first_change_at_a_step(["hook"])
    assert bool(found) == (body in NEEDING)
    assert not found or linecache.getline(str(file), int(found.removeprefix(f"{file}:"))).strip().startswith("if ")
