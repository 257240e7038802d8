"""The example, on a real pretrained model, which it downloads."""

import os
import pydoc_data.topics
import re
import subprocess
import sys

import pytest
from support import HOGWILD, ROOT

pytestmark = [pytest.mark.integration, pytest.mark.timeout(1800)]
EXAMPLE = (ROOT / "examples/finetune.py").read_text()
KILLS = """
    import mishaps

    class Kills(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            mishaps.kill_at(state.global_step, ".", 1, worker_step=20, server_step=10)

    trainer.add_callback(Kills())
    trainer.train()
"""


def test_two_workers_match_one_process_though_a_worker_and_the_server_are_killed(shm, tmp_path):
    def perplexities(source, *launcher):
        (tmp_path / "train.py").write_text(source)
        command = [*launcher, "train.py", "text", "--passages=400"]
        environment = os.environ | {"PYTHONPATH": f"{ROOT}/tests:{ROOT}/tests/integration"}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=800)
        assert result.returncode == 0, result.stderr
        return map(float, re.search(r"perplexity: (\S+) before, (\S+) after", result.stdout).groups())

    (tmp_path / "text").write_text(" ".join(" ".join(pydoc_data.topics.topics.values()).split()), "utf-8")
    _, ours = perplexities(EXAMPLE.replace("    trainer.train()\n", KILLS), *HOGWILD, "run", "-n", "2")
    assert len(list(tmp_path.glob("killed-*"))) == 2
    before, theirs = perplexities(EXAMPLE.replace("from hogwild.transformers", "from transformers"), sys.executable)
    print(f"perplexity: {before} before, {ours} with two workers, {theirs} with one process")
    assert ours < 1.03 * theirs < 0.9 * before
