"""Models and batches that the released code, the present code and torch.optim all train on.

The files in tests/data/released were made from these, so a recipe that they use must not change.
Nothing here is random, since torch's generators may differ between its versions.
"""

import torch
from torch import nn

import hogwild

ROWS = 12
SAVED_STEPS, LATER_STEPS = range(5), range(5, 9)
ADAM = {"lr": 0.05, "betas": (0.8, 0.9), "weight_decay": 0.1}
ADAGRAD = {"lr": 0.1, "lr_decay": 0.05}  # the decay makes the step count matter


def wave(shape, phase):
    return torch.arange(torch.Size(shape).numel()).mul(1.7).add(phase).sin().view(shape)


def filled(model):
    for number, parameter in enumerate(model.parameters()):
        if not parameter.isnan().any():  # a table on the servers has only a placeholder
            parameter.data.copy_(wave(parameter.shape, number))
    return model


def train(model, optimizer, backward, steps, before_step=lambda model: None):
    for step in steps:
        optimizer.zero_grad()
        backward(model, step)
        before_step(model)
        optimizer.step()


def dense_model(low=torch.bfloat16):
    """With `low=torch.float32` it is torch's twin: the server updates a bfloat16 tensor in float32."""
    layers = [nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 2, bias=False).bfloat16()]
    model = filled(nn.Sequential(*layers))
    model[2].weight = model[0].weight
    model[3].to(low)
    return model


def dense_backward(model, step):
    (model[:3](wave((6, 3), step)) - wave((6, 3), 2 * step + 1)).square().mean().backward()
    if step != 1:  # so that the tensors' step counts differ
        model[3].weight.grad = wave((2, 3), step).bfloat16().to(model[3].weight)


def sparse_model():
    return filled(nn.Sequential(nn.Embedding(ROWS, 4, sparse=True), nn.Linear(4, 2)))


def ids(step):
    """Some rows are named twice, and some not at all."""
    return torch.tensor([[0, step, step], [3, 2 * step + 1, 5 * step]]) % ROWS


def sparse_backward(model, step):
    (model(ids(step)) - 1).square().mean().backward()


def tables_model(rows=None):
    """With each table's `rows` it is torch's twin."""
    if rows is None:
        words, bags = hogwild.Embedding(ROWS, 4, padding_idx=0), hogwild.EmbeddingBag(ROWS, 4, mode="sum", std=0.5)
    else:
        words = nn.Embedding.from_pretrained(rows["words"].clone(), freeze=False, padding_idx=0, sparse=True)
        bags = nn.EmbeddingBag.from_pretrained(rows["bags"].clone(), freeze=False, mode="sum", sparse=True)
    return nn.ModuleDict({"words": words, "bags": bags, "head": filled(nn.Linear(4, 2))})


def tables_output(model, step):
    return model["head"](model["words"](ids(step)).mean(1) * model["bags"](ids(step + 1)))


def tables_backward(model, step):
    (tables_output(model, step) - 1).square().mean().backward()


def tables_weights(model):
    """Read through forward passes, which is all that a table on the servers allows."""
    every = torch.arange(ROWS)
    with torch.no_grad():
        head = {name: value.clone() for name, value in model["head"].state_dict().items()}
        return {"words": model["words"](every), "bags": model["bags"](every[:, None]), **head}
