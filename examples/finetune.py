"""Fine-tunes distilgpt2 on a text file, with LoRA. It needs `pip install ".[transformers]" peft`.

hogwild run -n 2 examples/finetune.py plays.txt
"""

import argparse
import math
from pathlib import Path

import peft
import torch
import transformers

from hogwild.transformers import Trainer  # was: from transformers import Trainer

LENGTH, HELD_OUT = 64, 64  # tokens in a passage; passages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--passages", type=int, default=800, help="how many to train on")
    parser.add_argument("--output", default="adapter", help="where to save the adapter")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text("utf-8-sig"), verbose=False).input_ids)
    passages = [{"input_ids": each, "labels": each} for each in tokens.split(LENGTH)[:-1]]
    if len(passages) <= HELD_OUT:
        parser.error(f"{args.text} has {len(tokens)} tokens, and needs over {(HELD_OUT + 1) * LENGTH}")

    transformers.set_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(args.model), lora)
    settings = transformers.TrainingArguments(
        args.output,
        num_train_epochs=1,
        per_device_train_batch_size=4,
        learning_rate=2e-3,
        save_strategy="no",
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    training, test = passages[:-HELD_OUT][: args.passages], passages[-HELD_OUT:]
    trainer = Trainer(model, settings, train_dataset=training, eval_dataset=test)
    trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        with model.disable_adapter():
            before = trainer.evaluate()["eval_loss"]
        print(f"perplexity: {math.exp(before):.1f} before, {math.exp(trainer.evaluate()['eval_loss']):.1f} after")


if __name__ == "__main__":
    main()
