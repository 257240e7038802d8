"""Models and batches that the released code, the present code and torch.optim all train on.

The files in tests/data/released and tests/data/b4c6283 were made from these, so a recipe that they use must not change.
Nothing here is random, since torch's generators may differ between its versions.
"""

import torch
from torch import nn
from torch.nn.utils import prune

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


# For the files in tests/data/b4c6283.

SGD = {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}
ROW_WISE = {"lr": 0.1, "lr_decay": 0.05}
KEYS = torch.tensor([0, -1, 1, -(2**63), 2**63 - 1, 2**32, 2**32 + 1, -(2**32), 1 << 62, 1 << 40, 2 << 40, 7])
SEEN_ONCE = torch.tensor([12345])
LARGE = 1 << 17  # rows of 8, which is the least that is saved in layers


def float32_model():
    return dense_model(torch.float32)


class Stateful(nn.Linear):
    calls = 0

    def forward(self, input):
        self.calls += 1
        return super().forward(input)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def varied_model():
    model = filled(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3).double(), Stateful(3, 2)))
    model[0].requires_grad_(False)
    return model


def prune_first_row(model):
    """Which renames a tensor."""
    prune.custom_from_mask(model[2], "weight", torch.tensor([[0.0] * 3, [1.0] * 3]))
    return model


def varied_backward(model, step):
    (model[2](model[1](model[0](wave((6, 3), step)).double()).float()) - 1).square().mean().backward()


def two_groups(model):
    """Not in the module's order, so that a position tells nothing of a name."""
    return [{"params": list(model[3].parameters()), "lr": 0.2}, {"params": list(model[:3].parameters())}]


def wide_model():
    """Large enough to be split between two shards."""
    return filled(nn.Linear(3, 2000))


def wide_backward(model, step):
    (model(wave((6, 3), step)) - 1).square().mean().backward()


def bags_model():
    return filled(nn.Sequential(nn.EmbeddingBag(ROWS, 4, sparse=True), nn.Linear(4, 2)))


class Keyed(nn.Module):
    """Each kind of table. With their first `rows` it is torch's twin, in which an id is its position in `KEYS`."""

    def __init__(self, rows=None, large=LARGE):
        super().__init__()
        self.keys = KEYS if rows is None else torch.arange(ROWS)
        if rows is None:
            self.users = hogwild.KeyedEmbedding(4, std=0.5, min_count=2, max_rows=100)
            self.tags = hogwild.KeyedEmbeddingBag(4, mode="sum", std=0.5)
            self.items, self.bags = hogwild.Embedding(large, 8, std=0), hogwild.EmbeddingBag(ROWS, 4, padding_idx=3)
        else:
            options = {"freeze": False, "sparse": True}
            self.users = nn.Embedding.from_pretrained(rows["users"].clone(), **options)
            self.tags = nn.EmbeddingBag.from_pretrained(rows["tags"].clone(), mode="sum", **options)
            self.items = nn.Embedding.from_pretrained(rows["items"].clone(), **options)
            self.bags = nn.EmbeddingBag.from_pretrained(rows["bags"].clone(), padding_idx=3, **options)
        self.head = filled(nn.Linear(8, 2))

    def forward(self, ids):
        users = self.users(self.keys[ids].repeat(1, 2)).mean(1)  # twice, for `min_count`
        joined = torch.cat([users * self.tags(self.keys[ids]), self.bags(ids)], 1)
        return self.head(joined + self.items(ids).sum(1))

    @torch.no_grad()
    def rows(self):
        """In training mode, this gives every key its row."""
        every = torch.arange(ROWS)
        found = {"users": self.users(self.keys.repeat(2))[:ROWS], "tags": self.tags(self.keys[:, None])}
        return found | {"items": self.items(every), "bags": self.bags(every[:, None]), "head": self.head.weight.clone()}


def keyed_backward(model, step):
    (model(ids(step)) - 1).square().mean().backward()


def given_model():
    """Tables that hold their first rows. Two are tied."""
    users = hogwild.KeyedEmbedding.from_pretrained(KEYS, wave((ROWS, 4), 0), freeze=False)
    words = hogwild.Embedding.from_pretrained(wave((ROWS, 4), 1), freeze=False)
    frozen, bags = hogwild.EmbeddingBag.from_pretrained(wave((ROWS, 4), 2)), hogwild.EmbeddingBag(ROWS, 4)
    bags.weight = words.weight
    return nn.ModuleDict({"users": users, "words": words, "frozen": frozen, "bags": bags})
