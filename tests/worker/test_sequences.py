"""Random sequences of all that a script does to its model and optimizer, given to hogwild and to torch alike."""

import copy
import itertools
import os
import warnings

import hypothesis
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from torch import nn
from torch.nn.utils import prune
from workers import ROUTES

import hogwild

EXAMPLES = int(os.environ.get("SEQUENCES", 12))
RULES = {
    "SGD": {"lr": 0.05, "momentum": 0.5},
    "Adagrad": {"lr": 0.05, "lr_decay": 0.1, "eps": 1e-2},
    "Adam": {"lr": 0.01, "eps": 1e-2},
    "AdamW": {"lr": 0.01, "eps": 1e-2, "amsgrad": True},
    "RMSprop": {"lr": 0.01, "eps": 1e-1},
}
EDITS = {
    "clamp": lambda values, seed: values.clamp_(-0.3, 0.3),
    "scale": lambda values, seed: values.mul_(0.9),
    "one row": lambda values, seed: values[seed % len(values)].fill_(0.25),
    "one element": lambda values, seed: values[tuple(seed % size for size in values.shape)].fill_(-0.5),
    "nothing": lambda values, seed: values.mul_(1),
}
_names = itertools.count()
seeds = st.integers(0, 99)


class Net(nn.Module):
    def __init__(self, sparse, max_norm, rows):
        super().__init__()
        self.table = nn.Embedding(rows, 6, sparse=sparse, max_norm=max_norm)
        self.body = nn.Sequential(nn.Linear(6, 40, bias=False), nn.BatchNorm1d(40), nn.Tanh())
        self.head = nn.Linear(40, 3)
        self.target = nn.Linear(40, 3).requires_grad_(False)
        self.register_buffer("mask", torch.zeros(2))

    def forward(self, seed):
        ids = torch.randperm(30, generator=torch.Generator().manual_seed(seed))[:8]
        features = self.body(self.table(ids))
        return (self.head(features) - self.target(features) - 1).square().mean()


def noise(like, seed):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)).to(like) / 4


class Script(RuleBasedStateMachine):
    at: dict
    rows: int

    @initialize(name=st.sampled_from(sorted(RULES)), sparse=st.booleans(), max_norm=st.sampled_from([None, 2.0]))
    def start(self, name, sparse, max_norm):
        torch.manual_seed(0)
        self.sparse = sparse and name in ("SGD", "Adagrad")  # torch's others refuse sparse gradients
        self.name, self.options = name, RULES[name]
        self.model = Net(self.sparse, max_norm, self.rows)
        self.twin, self.place = copy.deepcopy(self.model), self.at | {"name": f"sequence-{next(_names)}"}
        self.ours = getattr(hogwild, name)(self.model, groups=self.groups(self.model), **self.options, **self.place)
        self.theirs = getattr(torch.optim, name)(self.groups(self.twin), **self.options)

    @staticmethod
    def groups(model):
        return [{"params": [model.table.weight, *model.body.parameters()]}, {"params": list(model.head.parameters())}]

    def both(self):
        return (self.model, self.ours), (self.twin, self.theirs)

    def parameters(self, seed):
        names = sorted(name for name, _ in self.twin.named_parameters())
        return [model.get_parameter(names[seed % len(names)]) for model, _ in self.both()]

    @rule(seed=seeds, count=st.sampled_from([1, 1, 3]), keep_gradients=st.booleans())
    def step(self, seed, count, keep_gradients):
        for number, (model, optimizer) in itertools.product(range(count), self.both()):
            optimizer.zero_grad(set_to_none=self.sparse or not keep_gradients)
            model(seed + number).backward()
            optimizer.step()

    @rule(seed=seeds, edit=st.sampled_from(sorted(EDITS)), route=st.sampled_from(sorted(ROUTES)))
    def edit(self, seed, edit, route):
        for parameter in self.parameters(seed):
            ROUTES[route](parameter, lambda values: EDITS[edit](values, seed))

    @rule(seed=seeds, edit=st.sampled_from(sorted(EDITS)))
    def edit_between_backward_and_step(self, seed, edit):
        for (model, optimizer), parameter in zip(self.both(), self.parameters(seed), strict=True):
            optimizer.zero_grad()
            model(seed).backward()
            with torch.no_grad():
                EDITS[edit](parameter, seed)
            optimizer.step()

    @rule(seed=seeds, training=st.booleans())
    def evaluate(self, seed, training):
        with torch.no_grad():
            torch.testing.assert_close(*(model.train(training)(seed) for model, _ in self.both()), rtol=1e-3, atol=1e-4)
        self.model.train(), self.twin.train()

    @rule(seed=seeds, whole=st.booleans())
    def load(self, seed, whole):
        for model, _ in self.both():
            part = model if whole else model.head
            part.load_state_dict({name: noise(value, seed) for name, value in part.named_parameters()}, strict=False)

    @rule(seed=seeds)
    def swap_weights_out_and_back(self, seed):
        self.step(seed, 1, False)
        for model, _ in self.both():
            saved = copy.deepcopy(model.state_dict())
            model.load_state_dict({name: noise(value, seed) for name, value in model.named_parameters()}, strict=False)
            model.load_state_dict(saved)

    @rule(seed=seeds, way=st.sampled_from(["load", "average", "copy"]))
    def update_the_target(self, seed, way):
        for model, _ in self.both():
            values = {name: noise(value, seed) for name, value in model.target.state_dict().items()}
            if way == "average":
                model.target.weight.data.lerp_(values["weight"], 0.1)
                continue
            if way == "copy":
                model.target = copy.deepcopy(model.target)
            model.target.load_state_dict(values)

    @rule(size=st.sampled_from([2, 2, 2, 5]), value=st.sampled_from([1.0, -torch.inf, torch.inf]), resize=st.booleans())
    def change_the_buffer(self, size, value, resize):
        for model, _ in self.both():
            model.mask = model.mask.resize_(size).fill_(value) if resize else torch.full((size,), value)

    @rule(seed=seeds, change=st.sampled_from(["reverse", "rate", "tensor rate", "move", "freeze", "thaw"]))
    def change_the_groups(self, seed, change):
        for (_, optimizer), parameter in zip(self.both(), self.parameters(seed), strict=True):
            groups = optimizer.param_groups
            if change == "reverse":
                optimizer.param_groups = groups[::-1]
            elif change.endswith("rate"):
                rate = self.options["lr"] * (1 + seed % 4) / 4
                groups[seed % len(groups)]["lr"] = torch.tensor(rate) if change == "tensor rate" else rate
            elif change == "move" and len(groups[0]["params"]) > 1:
                groups[-1]["params"] = [*groups[-1]["params"], groups[0]["params"].pop()]
            elif change != "move" and parameter.shape[-1] != 6:  # so that there is always a gradient
                parameter.requires_grad_(change == "thaw")

    @rule(seed=seeds)
    def replace_the_head(self, seed):
        for model, optimizer in self.both():
            torch.manual_seed(seed)
            model.head = nn.Linear(40, 3).to(model.target.weight.dtype)
            optimizer.add_param_group({"params": list(model.head.parameters())})
            if self.name == "Adagrad" and optimizer is self.theirs:  # which makes its state only when it is built
                optimizer.state.update(torch.optim.Adagrad(model.head.parameters()).state)

    @rule()
    def prune_or_finish_pruning(self):
        for model, _ in self.both():
            if prune.is_pruned(model.body[0]):
                prune.remove(model.body[0], "weight")
            else:
                prune.custom_from_mask(model.body[0], "weight", noise(model.body[0].weight, 0) > 0)

    @rule(move=st.sampled_from(["double and back", "half and back", "transposed", "contiguous"]), seed=seeds)
    def move(self, move, seed):
        for (model, _), parameter in zip(self.both(), self.parameters(seed), strict=True):
            if move == "double and back":
                model.double().float()
            elif move == "half and back":  # from values that round alike on both sides
                parameter.data = noise(parameter, seed).half().float()
            else:
                parameter.data = (
                    parameter.data.t().contiguous().t() if move == "transposed" else parameter.data.contiguous()
                )

    @rule(seed=seeds)
    def step_in_double(self, seed):
        """torch's state keeps its type, so the twin takes the gradients and steps in float32."""
        for model, optimizer in self.both():
            optimizer.zero_grad()
            model.double()(seed).backward()
            if model is self.twin:
                model.float()
            optimizer.step()
            model.float()

    @rule(seed=seeds, way=st.sampled_from(["clear", "assign", "scale"]))
    def change_the_state(self, seed, way):
        for (_, optimizer), parameter in zip(self.both(), self.parameters(seed), strict=True):
            if way == "scale":
                for name, value in optimizer.state.get(parameter, {}).items():
                    value.mul_(1 if name == "step" else 0.5 if "sq" not in name else 1)
            elif self.name != "Adagrad" and way == "clear":
                optimizer.state.clear()
            elif self.name != "Adagrad":
                optimizer.state = type(self.theirs.state)(dict)

    @rule(load_it=st.booleans())
    def state_dict(self, load_it):
        saved = [copy.deepcopy(optimizer.state_dict()) for _, optimizer in self.both()]
        states = (  # torch keeps the momentum of a sparse gradient sparse
            {(n, name): value.to_dense() for n, each in one["state"].items() for name, value in each.items()}
            for one in saved
        )
        torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)
        if load_it:
            self.step(0, 1, False)
            for (_, optimizer), own in zip(self.both(), saved, strict=True):
                optimizer.load_state_dict(own)

    @rule(seed=seeds)
    def pull(self, seed):
        self.step(seed, 1, False)  # or it would give up a load
        self.ours.pull()

    def same(self, model=None):
        ours, theirs = (
            {**dict(each.named_parameters()), **dict(each.named_buffers())} for each in (model or self.model, self.twin)
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)

    @invariant()
    def the_models_agree(self):
        self.same()

    def teardown(self):
        if not hasattr(self, "theirs"):
            return
        self.ours.close()
        self.same()
        reader = Net(self.sparse, None, self.rows)
        if prune.is_pruned(self.twin):
            prune.identity(reader.body[0], "weight")
        hogwild.pull(reader, self.place["address"], self.place["name"])
        self.same(reader)


@pytest.mark.long
@pytest.mark.parametrize(
    ("transport", "rows", "sharded"),
    [
        ("journaled", 30, False), ("journaled", 3000, False), ("direct", 30, False), ("direct", 3000, False),
        ("shm", 3000, False), ("wire", 30, False), ("wire", 3000, True),
    ],
)  # fmt: skip
def test_any_sequence_ends_where_torch_ends(at, transport, rows, sharded, request):
    """With 3,000 rows the table is over the 64 KiB from which a step compares checksums."""
    via = at | {"transport": transport}
    if sharded:
        via = via | {"address": ",".join(request.getfixturevalue("shards"))}
    script = type("Script", (Script,), {"at": via, "rows": rows})
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "Sparse invariant|grad and param do not obey")
        run_state_machine_as_test(
            hypothesis.seed(f"{transport} {rows}")(script),
            settings=settings(
                max_examples=EXAMPLES,
                stateful_step_count=30,
                phases=[hypothesis.Phase.generate],
                report_multiple_bugs=False,
            ),
        )
