"""Trains every case with the released client: `python -m released.client ITS_SOURCE ADDRESS RESULTS_FILE`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from released import recipes
from torch import nn

import hogwild

STEPS = range(6)
CLIP_NORM = 0.05


class Case(NamedTuple):
    model: Callable
    backward: Callable
    rule: str
    hyperparameters: dict
    options: dict
    in_torch: Callable = lambda model: None  # what the options do to the gradients


def float32_model():
    return recipes.dense_model(torch.float32)


def large_model():
    """Larger than one frame of the wire, even when compressed."""
    return recipes.filled(nn.Linear(800, 800))


def given_gradients(model, step):
    for parameter in model.parameters():
        parameter.grad = recipes.wave(parameter.shape, step)


def clip(model):
    assert nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM) > CLIP_NORM


def round_gradients(model):
    for parameter in model.parameters():
        parameter.grad = parameter.grad.bfloat16().float()


CASES = {
    "dense": Case(float32_model, recipes.dense_backward, "Adam", recipes.ADAM, {}),
    "large": Case(large_model, given_gradients, "RMSprop", {"lr": 0.01, "momentum": 0.5}, {}),
    "sparse": Case(recipes.sparse_model, recipes.sparse_backward, "Adagrad", recipes.ADAGRAD, {}),
    "clipped": Case(float32_model, recipes.dense_backward, "SGD", {"lr": 0.5}, {"clip_norm": CLIP_NORM}, clip),
    "compressed": Case(large_model, given_gradients, "SGD", {"lr": 0.5}, {"compress": "bfloat16"}, round_gradients),
}
RUNS = [(name, way) for name in CASES for way in ("wire", "shm", "direct") if name != "compressed" or way == "wire"]


def main(source, address, file):
    results = {}
    for name, transport in RUNS:
        case, place = CASES[name], {"address": address, "name": f"{name}-{transport}", "transport": transport}
        model = case.model()
        with getattr(hogwild, case.rule)(model, **case.hyperparameters, **case.options, **place) as optimizer:
            recipes.train(model, optimizer, case.backward, STEPS)
            results[name, transport] = {
                "transport": optimizer.transport,
                "version": optimizer.version,
                "weights": model.state_dict(),
                "state": optimizer.state_dict()["state"],
            }
    files = [module.__file__ for name, module in sys.modules.items() if name.partition(".")[0] == "hogwild"]
    strangers = [file for file in files if not Path(file).resolve().is_relative_to(Path(source).resolve())]
    assert files and not strangers, f"not the released code: {strangers}"
    torch.save(results, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
