"""Random sequences of what several workers do to one shared model, against the rules in docs/from-torch.md."""

import dataclasses
import itertools
import os

import hypothesis
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from support import Flat
from torch import nn
from workers import ROUTES, Worker

import hogwild

EXAMPLES = int(os.environ.get("SEQUENCES", 8))
TRAINED, FROZEN, BUFFER, TABLE = ["small.w", "large.w", "table.weight"], "frozen.w", "seen", "table.weight"
EDITS = {
    "clip": lambda values, seed: values.clamp_(-1 - seed % 3, 1 + seed % 3),
    "halve": lambda values, seed: values.mul_(0.5),
    "decay": lambda values, seed: values.mul_(0.996),
    "one row": lambda values, seed: values[seed % 3].fill_(seed % 9 - 4),
    "one element": lambda values, seed: values.view(-1)[seed * 7919 % values.numel()].add_(seed % 9 - 4),
}
_names = itertools.count()
seeds, positions = st.integers(0, 99), st.integers(0, 11)


def noise(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Net(nn.Module):
    """A step compares `large` by its checksum. If `huge`, it does not compare the table and `rarely` whole."""

    def __init__(self, huge):
        super().__init__()
        self.small, self.large, self.frozen = Flat(3, 4), Flat(140, 140), Flat(3, 5).requires_grad_(False)
        self.table = nn.Embedding.from_pretrained(torch.zeros(33_000 if huge else 30, 64), freeze=False, sparse=True)
        self.rarely = Flat(2_200_000 if huge else 100).requires_grad_(False)
        self.register_buffer(BUFFER, torch.zeros(3, 2))

    def tensors(self):
        return {name: each for name, each in self.state_dict(keep_vars=True).items() if name != "rarely.w"}


# The oracle, which has none of hogwild's code.


def is_decay(old, new):
    sizes = old.abs()
    factor = (new.flatten()[sizes.argmax()] / old.flatten()[sizes.argmax()]).item()
    is_varied = ((sizes > 0) & (sizes < 0.99 * sizes.max())).any()
    return bool(0.99 <= factor < 1 and is_varied and torch.allclose(new, factor * old, rtol=4e-7, atol=0))


def merged(shared, old, new, assigns):
    if assigns:
        return torch.where(new != old, new, shared)
    others, edit = shared.double() - old, new.double() - old
    larger = torch.where(edit.abs() >= others.abs(), new, shared)
    return torch.where((others * edit > 0) & (not is_decay(old, new)), larger, shared + edit).float()


def copied(tensors):
    return {name: each.detach().clone() for name, each in tensors.items()}


@dataclasses.dataclass(eq=False)
class Copy:
    """What a worker should hold."""

    base: dict
    now: dict
    version: int  # of the shared weights that it last took
    begun: bool = False
    loaded: dict = dataclasses.field(default_factory=dict)  # with their values from before
    by_the_loop: set = dataclasses.field(default_factory=set)

    def edited(self):
        return [name for name in self.now if not torch.equal(self.now[name], self.base[name])]

    def replaces_weights(self):
        """By a load, or by an edit of most of a tensor that its loop has not made before."""
        changed = {
            name: (self.now[name] != self.base[name]).float().mean() for name in self.edited() if name in TRAINED
        }
        return any(
            name in self.loaded or (part > 0.5 and name not in self.by_the_loop) for name, part in changed.items()
        )

    def merged_into(self, shared, names):
        assigned = {*self.loaded, BUFFER}
        return {name: merged(shared[name], self.base[name], self.now[name], name in assigned) for name in names}

    def accept(self):
        self.base, self.loaded = copied(self.now), {}


class Oracle:
    def __init__(self, first):
        self.shared, self.version, self.copies = copied(first), 0, []
        self.loads = {}  # by their values: the version that each was applied at, and its worker
        self.last_change = None

    def join(self):
        self.copies.append(Copy(copied(self.shared), copied(self.shared), self.version))
        return self.copies[-1]

    def offer(self, copy, must_settle=True):
        if not self.version:
            self.shared |= copied({name: copy.now[name] for name in copy.edited()})
            copy.accept()
        elif must_settle:
            copy.now, copy.loaded = copied(copy.base), {}

    def share(self, copy):
        names = copy.edited()
        if names and copy.loaded.keys() & TRAINED:
            load = frozenset((name, hash(copy.now[name].numpy().tobytes())) for name in copy.loaded)
            version, loader = self.loads.get(load, (-1, None))
            if loader is not copy and version >= copy.version:
                names = [name for name in names if name not in copy.loaded]
            else:
                self.loads[load], self.last_change = (self.version, copy), None
        self.shared |= copy.merged_into(self.shared, names)
        copy.accept()

    def refresh_table(self, copy):
        if TABLE not in copy.loaded:
            rows = (copy.now[TABLE] == copy.base[TABLE]).all(1)
            copy.now[TABLE][rows] = copy.base[TABLE][rows] = self.shared[TABLE][rows]

    def load(self, copy, saved):
        for name, values in saved.items():
            if torch.equal(copy.loaded.setdefault(name, copy.now[name]), values):  # it is back as it was
                del copy.loaded[name]
            copy.now[name] = values.clone()
        if not copy.begun:
            self.offer(copy, must_settle=False)

    def step(self, copy, gradients):
        copy.by_the_loop |= set(copy.edited()) - copy.loaded.keys() if copy.begun else set()
        self.share(copy) if copy.begun else self.offer(copy)
        self.shared |= {name: self.shared[name] - gradient for name, gradient in gradients.items()}
        self.version += 1
        copy.base, copy.now, copy.version, copy.begun = copied(self.shared), copied(self.shared), self.version, True

    def pull(self, copy):
        if not copy.begun:
            self.offer(copy)
        elif copy.loaded.keys() & TRAINED:
            copy.now, copy.loaded = copy.now | copied({name: copy.base[name] for name in copy.loaded}), {}
        copy.now = copied(self.shared) | copy.merged_into(self.shared, copy.edited())
        copy.base, copy.version = copied(self.shared), self.version

    def checkpoint(self, copy):
        if not copy.begun:
            self.offer(copy, must_settle=False)
        elif len(self.copies) == 1 and (copy.version == self.version or not copy.replaces_weights()):
            self.share(copy)

    def close(self, copy):
        self.checkpoint(copy)
        self.copies.remove(copy)
        if copy.begun and copy.edited() and copy.version == self.version:
            self.last_change = copy
        if not self.copies:
            if (last := self.last_change) and last.version == self.version:
                self.shared |= last.merged_into(self.shared, last.edited())
            self.last_change = None


class Job(RuleBasedStateMachine):
    """Under `LocalSteps` a step's share depends on the workers' speeds, so there the gradients are zero."""

    at: dict
    kind: str
    huge: bool

    @initialize(count=st.integers(1, 4), begun=st.booleans())
    def start(self, count, begun):
        self.place, self.workers = self.at | {"name": f"job-{next(_names)}"}, []
        self.oracle = Oracle(self.make(0).tensors())
        self.reader, self.rare = Net(self.huge), {}
        for seed in range(count):
            self.join(seed)
        self.take_turns(0, count * begun)

    def take_turns(self, first, steps):
        for position in range(first, first + steps):
            self.step(position, position)

    def make(self, seed):
        model = Net(self.huge)
        for each in model.tensors().values():
            each.data.copy_(noise(each.shape, seed))
        return model

    def pick(self, position):
        if not self.workers:
            self.join(position)
        return self.workers[position % len(self.workers)]

    def check(self, worker=None, copy=None):
        hogwild.pull(self.reader, self.place["address"], self.place["name"])
        pairs = [(self.reader, self.oracle.shared)] + ([(worker.model, copy.now)] if worker else [])
        for model, expected in pairs:
            for name, tensor in model.tensors().items():
                if not torch.equal(tensor.data, expected[name]):
                    torch.testing.assert_close({name: tensor.data}, {name: expected[name]}, rtol=1e-5, atol=1e-5)

    @precondition(lambda self: len(self.workers) < 4)
    @rule(seed=seeds)
    def join(self, seed):
        self.workers.append((Worker(self.kind, self.make(seed), self.place), self.oracle.join()))
        self.check(*self.workers[-1])

    @rule(position=positions, seed=seeds)
    def step(self, position, seed):
        worker, copy = self.pick(position)
        scale, ids = self.kind == "optimizer", torch.tensor([seed % 30, seed % 3])
        gradients = {name: scale * noise(copy.now[name].shape, seed) for name in TRAINED if name != TABLE}
        gradients[TABLE] = torch.zeros_like(copy.now[TABLE]).index_add(0, ids, scale * torch.ones(2, 64))
        worker.model.zero_grad()
        (scale * worker.model.table(ids).sum()).backward()
        worker.model.small.w.grad, worker.model.large.w.grad = gradients["small.w"], gradients["large.w"]
        worker.optimizer.step()
        self.oracle.step(copy, gradients)
        self.check(worker, copy)

    @rule(
        position=positions,
        everybody=st.booleans(),
        name=st.sampled_from([*TRAINED, FROZEN, BUFFER]),
        edit=st.sampled_from(sorted(EDITS)),
        route=st.sampled_from(sorted(ROUTES)),
        seed=seeds,
        steps=st.integers(0, 3),
    )
    def edit(self, position, everybody, name, edit, route, seed, steps):
        for worker, copy in self.workers if everybody else [self.pick(position)]:
            if (name == BUFFER and not copy.begun) or (edit == "decay" and self.kind != "optimizer"):
                continue  # the first step writes such a buffer, and LocalSteps averages weight decay
            ROUTES[route](worker.model.tensors()[name], lambda values: EDITS[edit](values, seed))
            EDITS[edit](copy.now[name], seed)
        self.take_turns(position, steps)

    @rule(position=positions, route=st.sampled_from(sorted(ROUTES)))
    def edit_an_element_that_a_step_may_miss(self, position, route):
        """It has to be shared by the time that its worker has left."""
        worker, copy = self.pick(position)
        if copy.begun:
            index = len(self.rare)
            ROUTES[route](worker.model.rarely.w, lambda values: values[index].fill_(1))
            self.rare[index] = worker
            self.step(position, index)

    @rule(
        position=positions,
        everybody=st.booleans(),
        names=st.sampled_from([["small.w"], ["large.w", FROZEN], [FROZEN], [*TRAINED, FROZEN]]),
        seed=st.integers(100, 102),
        steps=st.integers(0, 3),
    )
    def load(self, position, everybody, names, seed, steps):
        for worker, copy in self.workers if everybody else [self.pick(position)]:
            saved = {name: noise(copy.now[name].shape, seed) for name in names}
            worker.model.load_state_dict(saved, strict=False)
            if TABLE in saved and self.kind == "optimizer":
                self.oracle.refresh_table(copy)
            self.oracle.load(copy, saved)
            self.check(worker, copy)
        self.take_turns(position, steps)

    @rule(position=positions, call=st.sampled_from(["pull", "checkpoint"]))
    def call(self, position, call):
        worker, copy = self.pick(position)
        getattr(worker.session, call)()
        getattr(self.oracle, call)(copy)
        self.check(*((worker, copy) if call == "pull" else ()))

    @precondition(lambda self: self.workers)
    @rule(position=positions)
    def close(self, position):
        worker, copy = self.workers.pop(position % len(self.workers))
        worker.session.close()
        self.oracle.close(copy)
        self.check()
        assert all(self.reader.rarely.w[index] == 1 for index, editor in self.rare.items() if editor is worker)

    def teardown(self):
        if not hasattr(self, "workers"):
            return
        while self.workers:
            self.close(0)
        assert self.reader.rarely.w.count_nonzero() == len(self.rare)


@pytest.mark.filterwarnings("ignore::hogwild.HogwildWarning")  # of loads that give way
@pytest.mark.parametrize(
    ("kind", "transport", "shards", "huge", "examples"),
    [
        ("optimizer", "shm", 1, False, 3),
        *(
            pytest.param(*case, EXAMPLES // (4 if case[-1] else 1), marks=pytest.mark.long)
            for case in [
                ("optimizer", "journaled", 1, False),
                ("optimizer", "wire", 2, False),
                ("optimizer", "direct", 1, False),
                ("optimizer", "shm", 1, True),
                ("local steps", "wire", 1, False),
                ("local steps", "journaled", 2, False),
                ("local steps", "shm", 1, True),
            ]
        ),
    ],
)
def test_any_sequence_follows_the_documented_rules(serve, kind, transport, shards, huge, examples):
    at = {"address": ",".join(serve().address for _ in range(shards)), "transport": transport}
    job = type("Job", (Job,), {"at": at, "kind": kind, "huge": huge})
    run_state_machine_as_test(
        hypothesis.seed(f"{kind} {transport}")(job),
        settings=settings(
            max_examples=examples,
            stateful_step_count=20,
            phases=[hypothesis.Phase.generate],
            report_multiple_bugs=False,
        ),
    )
