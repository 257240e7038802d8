"""Fine-tunes distilgpt2 with LoRA on four workers, one of them five times slower: hogwild's Trainer beside DDP's.

Each batch is padded out with a sleep, so that two cores can act as four machines.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from common import print_table

import hogwild

MODEL, WORKERS, RATES = "distilbert/distilgpt2", 4, (2e-3, 4e-3, 8e-3, 16e-3)
LENGTH, BATCH, BATCHES, HELD_OUT = 32, 2, 240, 256  # tokens in a passage; passages; batches; passages
BATCH_SECONDS, SLOWER = 0.6, 5


class Pace(transformers.TrainerCallback):
    """Sleeps first, so that DDP's exchange, which is inside the backward pass, is not hidden in the sleep."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.began, self.ended = seconds, 0.0, 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.monotonic()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        time.sleep(self.seconds)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.ended = time.monotonic()


def train(text: Path, way: str, rate: float, folder: Path) -> None:
    """Two ways run in one process, with no sleeps, to choose the rates: "one worker", and "DDP's steps"."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer(text.read_text("utf-8-sig")[:200_000], verbose=False).input_ids)
    passages = [{"input_ids": each, "labels": each} for each in tokens.split(LENGTH)[: BATCH * BATCHES + HELD_OUT]]
    transformers.set_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(MODEL), lora)
    settings = transformers.TrainingArguments(
        folder, num_train_epochs=1, per_device_train_batch_size=BATCH * (WORKERS if way == "DDP's steps" else 1),
        learning_rate=rate, save_strategy="no", use_cpu=True, disable_tqdm=True, ddp_find_unused_parameters=False,
    )  # fmt: skip
    pace = Pace(0 if hogwild.workers() == 1 else BATCH_SECONDS * (SLOWER if hogwild.rank() == 0 else 1))
    kind = hogwild.transformers.Trainer if way == "hogwild" else transformers.Trainer
    kind(model, settings, train_dataset=passages[:-HELD_OUT], callbacks=[pace]).train()
    if hogwild.rank() == 0:
        with torch.no_grad():
            batches = torch.stack([each["input_ids"] for each in passages[-HELD_OUT:]]).split(16)
            loss = sum(model.eval()(input_ids=each, labels=each).loss.item() for each in batches) / len(batches)
        (folder / "result").write_text(json.dumps([math.exp(loss), pace.ended - pace.began]))


def measure(text: Path, way: str, rate: float) -> list[float]:
    """Returns the held-out perplexity, and the seconds of training."""
    with tempfile.TemporaryDirectory() as folder:
        launcher = {
            "DDP": ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={WORKERS}"],
            "hogwild": ["-m", "hogwild", "run", "-n", str(WORKERS), "--dir", f"{folder}/run"],
        }.get(way, [])
        command = [sys.executable, *launcher, __file__, str(text), "--train", way, str(rate), folder]
        subprocess.run(command, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, stdout=subprocess.DEVNULL)
        result: list[float] = json.loads(Path(folder, "result").read_text())
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="Tiny Shakespeare's input.txt")
    parser.add_argument("--train", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        return train(args.text, args.train[0], float(args.train[1]), Path(args.train[2]))
    results = {}
    for way, tuned_as in (("hogwild", "one worker"), ("DDP", "DDP's steps")):
        rate = min(RATES, key=lambda rate: measure(args.text, tuned_as, rate)[0])
        results[way] = rate, *measure(args.text, way, rate)
    rows = (
        [way, rate, f"{perplexity:.1f}", f"{seconds:.0f}", f"{seconds / results['hogwild'][2]:.1f}"]
        for way, (rate, perplexity, seconds) in results.items()
    )
    return print_table(["", "rate", "perplexity", "seconds", "over hogwild"], rows)


if __name__ == "__main__":
    main()
