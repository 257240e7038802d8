"""Code that we did not write. `make test-integration` runs these; the second downloads distilgpt2."""

import re
import textwrap

import pytest
import torch
from support import cli

import hogwild
from hogwild.worker.client.queries import status

pytestmark = [pytest.mark.integration, pytest.mark.timeout(1200)]


def test_stable_baselines_a2c_learns_cartpole_and_saves_and_loads(serve, monkeypatch, tmp_path):
    from stable_baselines3 import A2C
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    monkeypatch.setenv("HOGWILD_ADDRESS", (server := serve()).address)
    torch.set_num_threads(1)
    policy = {"optimizer_class": hogwild.RMSprop, "optimizer_kwargs": {"eps": 1e-5}}
    agent = A2C("MlpPolicy", make_vec_env("CartPole-v1", 8, seed=0), policy_kwargs=policy, seed=0)
    # A2C's score swings with any optimizer, so stop once it is good, as its users do.
    while (mean := evaluate_policy(agent, make_vec_env("CartPole-v1", 8, seed=1), 24)[0]) < 475:
        assert agent.num_timesteps < 200_000
        agent.learn(10_000, reset_num_timesteps=False)
    print(f"mean return {mean:.0f} after {agent.num_timesteps} steps")
    assert status(server.address)["models"]["default"]["version"] == agent.num_timesteps // 40 > 0

    agent.save(tmp_path / "agent")
    loaded = A2C.load(tmp_path / "agent", env=make_vec_env("CartPole-v1", 8))
    assert isinstance(loaded.policy.optimizer, hogwild.RMSprop)
    for saved in (lambda each: each.policy.state_dict(), lambda each: each.policy.optimizer.state_dict()["state"]):
        torch.testing.assert_close(saved(loaded), saved(agent), rtol=0, atol=0)
    assert loaded.learn(400).policy.optimizer.version == 10


def test_distilgpt2_fine_tunes_on_two_workers(shm, tmp_path):
    import transformers

    name, text = "distilbert/distilgpt2", "The otter keeps its ledger under the seventh lantern, beside a purple anvil."
    (tmp_path / "tune.py").write_text(
        textwrap.dedent(f"""
        import hogwild, transformers

        model = transformers.AutoModelForCausalLM.from_pretrained({name!r}).train()
        ids = transformers.AutoTokenizer.from_pretrained({name!r})({text!r}, return_tensors="pt").input_ids
        optimizer = hogwild.AdamW(model, lr=1e-4)
        for _ in range(8):
            optimizer.zero_grad()
            model(ids, labels=ids).loss.backward()
            optimizer.step()
        assert model.lm_head.weight is model.transformer.wte.weight
        """)
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    before = model(ids, labels=ids).loss.item()
    result = cli("run", "-n", 2, "--dir", tmp_path / "run", tmp_path / "tune.py")
    assert result.returncode == 0, result.stderr
    assert re.search("at version 16$", cli("export", tmp_path / "run", tmp_path / "tuned.pt").stdout)
    model.load_state_dict(torch.load(tmp_path / "tuned.pt"), strict=True)
    after = model(ids, labels=ids).loss.item()
    print(f"loss {before:.2f} -> {after:.2f}")
    assert after < before / 4
