"""Trainers that are built on transformers' one, through the subclass that docs/frameworks.md shows."""

import datasets
import mishaps
import pytest
import sentence_transformers as st
import tokenizers
import torch
import transformers
import trl
from sentence_transformers.sentence_transformer import losses, modules
from support import assert_same, cli

import hogwild
from hogwild.transformers import Trainer

pytestmark = [pytest.mark.integration, pytest.mark.timeout(600)]
WORDS = [f"w{number}" for number in range(16)]
QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no", "bf16": False}
SETTINGS = {"num_train_epochs": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-2, **QUIET}


def tokenizer():
    vocabulary = {word: number for number, word in enumerate(["pad", "end", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "pad"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=18, pad_token_id=0, eos_token_id=1, **sizes)
    )


def rows(**columns):
    """Each column has a word for each row, so many words on."""
    return datasets.Dataset.from_dict(
        {name: [f"{word} " for word in WORDS[on:] + WORDS[:on]] for name, on in columns.items()}
    )


def sft(of, folder, **options):
    arguments = trl.SFTConfig(folder, **SETTINGS)
    data = rows(prompt=0, completion=1)
    return of(trl.SFTTrainer)(
        language_model(), args=arguments, train_dataset=data, processing_class=tokenizer(), **options
    )


def dpo(of, folder, **options):
    data, arguments = rows(prompt=0, chosen=1, rejected=2), trl.DPOConfig(folder, **SETTINGS)
    return of(trl.DPOTrainer)(
        language_model(), language_model(), args=arguments, train_dataset=data, processing_class=tokenizer(), **options
    )


def sentences(of, folder, **options):
    torch.manual_seed(0)
    model = st.SentenceTransformer(modules=[modules.StaticEmbedding(tokenizer(), embedding_dim=4)], device="cpu")
    arguments = st.SentenceTransformerTrainingArguments(str(folder), **SETTINGS)
    loss = losses.MultipleNegativesRankingLoss(model)
    return of(st.SentenceTransformerTrainer)(model, arguments, rows(anchor=0, positive=1), loss=loss, **options)


def grpo(of, folder, settings=(), **options):
    def reward(prompts, completions, **_):
        mishaps.line_up(folder)
        mishaps.record(folder, sorted(set(prompts)))
        return [float(len(each)) for each in completions]

    own = {"num_generations": 2, "max_completion_length": 3, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    arguments = trl.GRPOConfig(folder, **SETTINGS | own | dict(settings))
    return of(trl.GRPOTrainer)(
        language_model(), reward, arguments, rows(prompt=0), processing_class=tokenizer(), **options
    )


def ours(theirs):
    return type("Ours", (Trainer, theirs), {})


@pytest.mark.parametrize("make", [sft, dpo, sentences, grpo])
def test_one_worker_ends_where_the_trainer_does(make, at, tmp_path):
    (alone := make(lambda theirs: theirs, tmp_path)).train()
    (shared := make(ours, tmp_path, **at)).train()
    assert_same(shared.model, alone.model, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("make", "steps"), [(sft, 16), (dpo, 16), (sentences, 16), (grpo, 8)])
def test_two_workers_make_its_steps_between_them(make, steps, shm, tmp_path):
    def work():
        (trainer := make(ours, tmp_path)).train()
        return trainer.model.state_dict()

    torch.testing.assert_close(*hogwild.launch(work, dir=tmp_path / "run", restarts=0), rtol=0, atol=0)
    assert f"version {steps}" in cli("export", tmp_path / "run", tmp_path / "model.pt").stdout
    if make is grpo:
        prompts = [word.strip() for rank in (0, 1) for each in mishaps.recorded(tmp_path, rank) for word in each]
        assert sorted(prompts) == sorted(WORDS)


def test_completions_that_serve_several_steps_are_an_error(at, tmp_path, monkeypatch):
    monkeypatch.setenv("HOGWILD_WORKERS", "2")
    with pytest.raises(ValueError, match="num_iterations=1"):
        grpo(ours, tmp_path, {"num_iterations": 2}, **at).train()
