"""`hogwild.transformers.Trainer` beside transformers' own, which is the oracle."""

import json
import sys
import time
import warnings

import datasets
import mishaps
import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import assert_same, cli, model_status, shared_copy, torchrun, wait_until
from transformers import EarlyStoppingCallback, TrainerCallback, TrainingArguments

import hogwild
from hogwild.transformers import Trainer
from hogwild.worker.optim import lifetime

pytestmark = [pytest.mark.integration, pytest.mark.timeout(600)]
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def tiny(lora=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, tie_word_embeddings=True, **sizes))
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=4)) if lora else model


def counting(count, seed):
    """Each sequence goes up by its own stride. `number` tells them apart."""
    starts, strides = torch.randint(32, (2, count, 1), generator=torch.Generator().manual_seed(seed))
    rows = (starts + (strides % 3 + 1) * torch.arange(12)) % 32
    return [{"input_ids": row, "labels": row, "number": number} for number, row in enumerate(rows)]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(counting(40, 1))


class SetsNumbersAside:
    def compute_loss(self, model, inputs, *args, **keywords):
        numbers = inputs.pop("number").tolist()
        if model.training and self.folder:
            mishaps.record(self.folder, [int(self.state.epoch or 0), numbers])
        return super().compute_loss(model, inputs, *args, **keywords)


def make(kind, output, lora=False, callbacks=(), data=None, options=None, folder=None, tests=16, **settings):
    quiet = {"disable_tqdm": True, "report_to": "none", "dataloader_pin_memory": False, "remove_unused_columns": False}
    defaults = {"num_train_epochs": 3, "learning_rate": 3e-3, "eval_strategy": "epoch", "save_strategy": "epoch"}
    arguments = TrainingArguments(output, label_names=["labels"], **quiet | defaults | settings)
    subclass = type("Own", (SetsNumbersAside, kind), {"folder": folder})
    sets = {"train_dataset": data or counting(40, 1), "eval_dataset": counting(tests, 2)}
    return subclass(tiny(lora), arguments, callbacks=list(callbacks), **sets, **options or {})


def train(trainer, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train(**keywords)
    trainer.warnings = {str(each.message) for each in caught}
    return trainer


BEST = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}  # so not the last
RECIPES = {
    "defaults": dict,
    "accumulation": lambda: {"gradient_accumulation_steps": 2, "max_grad_norm": 0.1, "weight_decay": 0.1},
    "lora": lambda: {"lora": True, "lr_scheduler_type": "cosine", "warmup_steps": 3, **BEST},
    "max_steps": lambda: {"max_steps": 13, "optim": "sgd", "eval_strategy": "steps", "eval_steps": 4},
    "stream": lambda: {"max_steps": 13, "data": Stream(), "optim": "rmsprop"},
    "plateau": lambda: {
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9},
    },
    "early stopping": lambda: {"num_train_epochs": 9, "callbacks": [EarlyStoppingCallback(3)], **BEST},
}


def assert_same_training(ours, theirs):
    for field in ("global_step", "epoch", "best_global_step"):
        assert getattr(ours.state, field) == getattr(theirs.state, field)
    assert_same(ours.model, theirs.model, **CLOSE)
    torch.testing.assert_close(ours.optimizer.state_dict()["state"], theirs.optimizer.state_dict()["state"], **CLOSE)
    assert ours.optimizer.state_dict()["param_groups"] == theirs.optimizer.state_dict()["param_groups"]


@pytest.mark.parametrize("name", RECIPES)
def test_one_worker_ends_where_transformers_ends(name, at, tmp_path):
    theirs = train(make(transformers.Trainer, tmp_path / "theirs", **RECIPES[name]()))
    ours = train(make(Trainer, tmp_path / "ours", options=at, **RECIPES[name]()))
    assert_same_training(ours, theirs)
    assert ours.warnings <= theirs.warnings
    assert model_status(at)["version"] == ours.state.global_step
    files = [
        sorted(path.relative_to(top) for path in top.rglob("*")) for top in (tmp_path / "ours", tmp_path / "theirs")
    ]
    assert files[0] == files[1]
    for file in (file for file in files[0] if file.suffix == ".safetensors"):
        got, expected = (safetensors.torch.load_file(tmp_path / top / file) for top in ("ours", "theirs"))
        torch.testing.assert_close(got, expected, **CLOSE)
    if not ours.args.load_best_model_at_end:
        assert_same(shared_copy(tiny(), at), theirs.model, **CLOSE)


@pytest.mark.parametrize("name", [*RECIPES, "adafactor"])
def test_with_local_steps_one_worker_is_transformers_exactly(name, at, tmp_path):
    recipe, options = RECIPES.get(name, lambda: {"optim": name}), {"local_steps": 3, "overlap": True, **at}
    theirs = train(make(transformers.Trainer, tmp_path / "theirs", **recipe()))
    ours = train(make(Trainer, tmp_path / "ours", options=options, **recipe()))
    assert_same(ours.model, theirs.model, rtol=0, atol=0)
    assert ours.warnings <= theirs.warnings
    assert 0 < model_status(at)["version"] < ours.state.global_step
    if not ours.args.load_best_model_at_end:
        assert_same(shared_copy(tiny(), at), theirs.model)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", [{}, {"fp16": True}, {"bf16": True}], ids=str)
@pytest.mark.parametrize("name", ["accumulation", "lora"])
def test_on_a_gpu(name, precision, at, tmp_path):
    theirs = train(make(transformers.Trainer, tmp_path / "theirs", **RECIPES[name](), **precision))
    ours = train(make(Trainer, tmp_path / "ours", options=at, **RECIPES[name](), **precision))
    assert ours.model.device.type == "cuda"
    assert ours.state.global_step == theirs.state.global_step
    assert ours.warnings <= theirs.warnings
    assert_same(ours.model, theirs.model, **{"rtol": 0, "atol": 2e-3} if precision else CLOSE)


class AtStep(TrainerCallback):
    def __init__(self, act):
        self.act = act

    def on_step_begin(self, args, state, control, **_):
        self.act(state.global_step)


def crash_at(step):
    def act(now):
        if now == step:
            raise mishaps.Crash

    return AtStep(act)


@pytest.mark.parametrize("step", [0, 3, 5, 8])
@pytest.mark.parametrize("name", RECIPES)
def test_a_restarted_worker_goes_on_from_its_place(name, step, at, tmp_path, monkeypatch):
    theirs = train(make(transformers.Trainer, tmp_path / "theirs", **RECIPES[name]()))
    doomed = make(Trainer, tmp_path / "ours", options=at, **RECIPES[name]())
    doomed.add_callback(crash_at(step))
    with pytest.raises(mishaps.Crash):
        doomed.train()
    monkeypatch.setenv("HOGWILD_RESTARTS", "1")
    monkeypatch.setenv("HOGWILD_WORKERS", "1")
    for _ in range(1 if name == "early stopping" else 2):  # the second time it has nothing left to do
        lifetime._trained_before.clear()  # as in a new process
        ours = train(make(Trainer, tmp_path / "ours", options=at, **RECIPES[name]()))
        assert_same_training(ours, theirs)
        assert ours.warnings <= theirs.warnings


@pytest.mark.parametrize("lora", [False, True])
def test_a_checkpoint_resumes_as_in_transformers_whatever_the_server_has(lora, at, tmp_path):
    settings = {"lora": lora, "save_strategy": "steps", "save_steps": 7}
    whole = train(make(Trainer, tmp_path, options=at, **settings))
    for kind, options in ((Trainer, at), (transformers.Trainer, {})):
        resumed = make(kind, tmp_path / "later", options=options, **settings)
        assert_same_training(train(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-7")), whole)
    assert model_status(at)["version"] == 8


def test_a_checkpoint_of_another_number_of_workers_is_said_to_be(at, tmp_path, monkeypatch):
    train(make(transformers.Trainer, tmp_path))
    monkeypatch.setenv("HOGWILD_WORKERS", "2")
    ours = train(make(Trainer, tmp_path, options=at), resume_from_checkpoint=str(tmp_path / "checkpoint-5"))
    assert any("saved in epoch 1.00, but with 2 worker(s)" in each for each in ours.warnings)


def test_an_optimizer_that_we_lack_is_an_error(at, tmp_path):
    with pytest.raises(ValueError, match=r"no update rule for .*Adafactor. Use one of .*AdamW.*LocalSteps"):
        make(Trainer, tmp_path, options=at, optim="adafactor").train()


@pytest.mark.parametrize("files", [0, 3])
def test_a_stream_is_split_with_nothing_left_out(files, at, tmp_path, monkeypatch):
    monkeypatch.setenv("HOGWILD_WORKERS", "2")
    for rank in (0, 1):
        monkeypatch.setenv("HOGWILD_RANK", str(rank))
        data = datasets.Dataset.from_list(counting(40, 1)).to_iterable_dataset(files) if files else Stream()
        settings = {"data": data, "max_steps": 10, "per_device_train_batch_size": 4}
        train(make(Trainer, tmp_path, options=at | {"wait": False}, folder=tmp_path, **settings))
    for batches in (slice(5), slice(5, None)):
        seen = [n for rank in (0, 1) for _, numbers in mishaps.recorded(tmp_path, rank)[batches] for n in numbers]
        assert sorted(seen) == list(range(40))


# With two workers.


@pytest.mark.parametrize("seed", [None, 1])
def test_streams_that_are_shuffled_differently_are_an_error(seed, shm, tmp_path):
    def work():
        data = datasets.Dataset.from_list(counting(32, 1)).to_iterable_dataset(4).shuffle(seed)
        return train(make(Trainer, tmp_path, data=data, folder=tmp_path, max_steps=2)).state.global_step

    if seed is None:
        with pytest.raises(hogwild.HogwildError, match="the same seed= in every worker"):
            hogwild.launch(work)
    else:
        hogwild.launch(work)
        assert sorted(n for rank in (0, 1) for _, ns in mishaps.recorded(tmp_path, rank) for n in ns) == list(range(32))


@pytest.mark.parametrize("order", ["group_by_length", "batch_rebalance"])
def test_every_order_is_shared_with_nothing_left_out(order, shm, tmp_path):
    def work():
        draw = AtStep(lambda step: (mishaps.line_up(tmp_path), torch.rand(hogwild.rank() + 1)))
        settings = {"num_train_epochs": 2, "per_device_train_batch_size": 4, "train_sampling_strategy": order}
        train(make(Trainer, tmp_path / "out", callbacks=[draw], folder=tmp_path, **settings))

    hogwild.launch(work, dir=tmp_path / "run", restarts=0)
    for epoch in (0, 1):
        seen = [n for rank in (0, 1) for when, ns in mishaps.recorded(tmp_path, rank) if when == epoch for n in ns]
        assert sorted(seen) == list(range(40))


@pytest.mark.parametrize("data", [counting(80, 1), Stream()], ids=["shared", "stream"])
def test_one_of_two_workers_logs_and_saves_and_both_end_with_the_best_model(data, shm, tmp_path, capfd):
    def work():
        slow = AtStep(lambda step: time.sleep(0.1 * hogwild.rank()))
        settings = {
            "max_steps": 15,
            "eval_strategy": "steps",
            "eval_steps": 5,
            "save_strategy": "steps",
            "save_steps": 5,
        }
        trainer = make(Trainer, tmp_path / "out", True, [slow], data, **settings, **BEST)
        train(trainer).save_model(tmp_path / "final")
        return trainer.model.state_dict(), trainer.warnings

    (first, told), (other, also_told) = hogwild.launch(work, dir=tmp_path / "run", restarts=0)
    printed = capfd.readouterr()
    assert told == also_told == set()
    assert printed.out.count("eval_loss") == 3
    assert printed.out.count("train_runtime") == 1
    best = json.loads((tmp_path / "out/checkpoint-15/trainer_state.json").read_text())["best_model_checkpoint"]
    for folder in (best, tmp_path / "final"):
        loaded = peft.PeftModel.from_pretrained(tiny(), folder)
        torch.testing.assert_close((first, other), (loaded.state_dict(),) * 2, rtol=0, atol=0)
    assert "version 30" in cli("export", tmp_path / "run", tmp_path / "lora.pt", "--trained-only").stdout
    last = peft.PeftModel.from_pretrained(tiny(), tmp_path / "out/checkpoint-15").state_dict()
    adapters = {name: values for name, values in last.items() if "lora_" in name}
    torch.testing.assert_close(torch.load(tmp_path / "lora.pt"), adapters, rtol=0, atol=0)


@pytest.mark.parametrize("start", [0, 5])
def test_a_late_worker_ends_where_the_job_did_whatever_checkpoint_it_finds(start, shm, tmp_path):
    def work(epochs):
        wait_until(lambda: hogwild.rank() == 0 or (tmp_path / f"finished-{epochs}").exists(), 120)
        steps, last = [], transformers.trainer_utils.get_last_checkpoint(tmp_path)
        trainer = make(
            Trainer, tmp_path, callbacks=[AtStep(steps.append)], data=counting(80, 1), num_train_epochs=epochs
        )
        train(trainer, resume_from_checkpoint=last)
        (tmp_path / f"finished-{epochs}").touch()
        return steps, trainer.state.global_step, trainer.model.state_dict()

    if start:
        hogwild.launch(work, 1, restarts=0)
    first, late = hogwild.launch(work, 3, restarts=0)
    assert (first[0], late[0]) == (sorted(2 * list(range(start, 15))), [])
    torch.testing.assert_close(late[1:], first[1:], rtol=0, atol=0)


def test_only_the_main_process_does_what_is_guarded_for_it(shm, tmp_path):
    def work():
        import accelerate

        import hogwild.transformers  # noqa: F401 (as at the top of a script)

        arguments, state, cache = TrainingArguments(tmp_path, use_cpu=True), accelerate.PartialState(), []
        mishaps.line_up(tmp_path)
        for name, first in {"a": arguments.main_process_first, "b": state.main_process_first}.items():
            with first():
                if not (tmp_path / name).exists():
                    time.sleep(0.5)
                    (tmp_path / name).touch()
                    cache.append(name)
        state.on_main_process(cache.append)("c")
        return cache, arguments.process_index, arguments.should_save, accelerate.Accelerator().is_main_process

    assert hogwild.launch(work, restarts=0) == [(["a", "b", "c"], 0, True, True), ([], 1, False, False)]


def test_an_early_stop_ends_every_worker(shm, tmp_path):
    def work():
        trainer = make(Trainer, tmp_path, callbacks=[EarlyStoppingCallback(2, 99)], num_train_epochs=100_000, **BEST)
        return train(trainer).state.epoch

    first, second = hogwild.launch(work, restarts=0)
    assert first == 3 >= second


@pytest.mark.parametrize("use_cpu", [False, True])  # with True, transformers starts DDP's process group
def test_under_torchrun_it_is_not_ddp(use_cpu, shm, tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(
        "from test_transformers import *\n"
        f"trainer = train(make(Trainer, 'out', data=counting(48, 1), folder='.', use_cpu={use_cpu}))\n"
        "assert trainer.model_wrapped is trainer.model and not torch.distributed.is_initialized()\n"
    )
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    monkeypatch.setenv("HOGWILD_DIR", str(tmp_path / "run"))
    result = torchrun("train.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    seen = [n for rank in (0, 1) for _, numbers in mishaps.recorded(tmp_path, rank) for n in numbers]
    assert sorted(seen) == sorted(3 * list(range(48)))
    assert "version 18" in cli("export", tmp_path / "run", tmp_path / "model.pt").stdout


@pytest.mark.parametrize("victim", [0, 1])
def test_two_workers_match_one_process_though_a_worker_and_the_server_are_killed(victim, shm, tmp_path):
    def work(kind, output, act):
        settings = {"num_train_epochs": 12, "per_device_train_batch_size": 32, "learning_rate": 1e-2}
        trainer = train(make(kind, output, False, [AtStep(act)], counting(2048, 1), {}, tmp_path, **settings))
        rows = torch.stack([each["input_ids"] for each in counting(512, 2)])
        guesses = trainer.model(rows).logits.argmax(-1)
        return (guesses[:, 1:-1] == rows[:, 2:]).float().mean().item()  # two tokens give the stride

    def kill(step):
        mishaps.line_up(tmp_path)
        mishaps.kill_at(step, tmp_path, victim, worker_step=150, server_step=100)

    ours, _ = hogwild.launch(work, Trainer, tmp_path / "ours", kill, dir=tmp_path / "run")
    assert len(list(tmp_path.glob("killed-*"))) == 2
    steps = [len(mishaps.recorded(tmp_path, rank)) for rank in (0, 1)]
    assert sum(steps) == 768
    theirs = work(transformers.Trainer, tmp_path / "theirs", lambda step: None)
    print(f"accuracy: {ours:.4f} with two workers, {theirs:.4f} with one process; steps {steps}")
    assert ours > theirs - 0.03 > 0.9
