"""`staleness="auto"`, the default. Optimizers that take turns are each a whole round stale."""

import contextlib
import copy
import gc
import itertools
import math
import warnings

import pytest
import torch
from commands import cli
from faults import kills, step_through
from support import Flat, RawClient, assert_identical, assert_same, give_gradients, mlp, model_status, push, shared_copy
from torch import nn
from variants import long

import hogwild

RULES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("AdamW", {"weight_decay": 0.3, "amsgrad": True}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5}),
    ("Adagrad", {}),
]
every_rule = pytest.mark.parametrize(("rule", "options"), RULES, ids=str)


def in_turn(workers, pushes):
    return itertools.islice(itertools.cycle(workers), pushes)


def pace(at):
    found = model_status(at)["staleness"]
    return found["workers"], found["rate"]


@every_rule
def test_one_worker_gets_what_plain_gives_which_is_torchs_result(team, via, rule, options):
    twin = mlp()
    ((model, ours),) = team(1, twin, rule, via, lr=0.01, **options)
    ((plain, plains),) = team(1, twin, rule, via | {"name": f"{via['name']}p"}, lr=0.01, staleness="plain", **options)
    theirs = getattr(torch.optim, rule)(twin.parameters(), lr=0.01, **options)
    for _ in range(20):
        give_gradients(model, plain, twin)
        for optimizer in (ours, plains, theirs):
            optimizer.step()
    assert_identical(model.state_dict(), plain.state_dict())
    assert_same(model, twin)
    assert pace(via) == (1, 1)


class Documented:
    """The equations of docs/staleness.md, for gradients that are all alike."""

    def __init__(self, rule, options, lr):
        self.rule, self.options, self.lr = rule, options, lr
        self.w = self.m = self.v = self.t = 0
        self.n = 1

    def push(self, g, staleness, looks_ahead):
        """Returns the look-ahead's offsets. If its worker takes none, this is a Nesterov step."""
        get, adam = self.options.get, "Adam" in self.rule
        n = self.n = self.n + (min(1 + staleness, 4 * self.n) - self.n) / (2 * self.n)
        share, self.t = 1 / (n if self.rule in ("SGD", "RMSprop") else math.sqrt(n)), self.t + 1
        lr, beta = self.lr * share, 0.9 if adam else get("momentum", 0)
        many = min(max((n - 4) / 4, 0), 1)
        lr *= min(1, (2 - many + self.t / (8 * n)) / math.sqrt(n)) if adam else 1
        repeats_first_step = adam and 0 < staleness == self.t - 1 < 16
        lr *= not repeats_first_step
        g = g * min(1, 2 * n / (1 + staleness)) * (-1 if get("maximize") else 1)
        if self.rule == "AdamW":
            self.w = self.w * (1 - lr * get("weight_decay"))
        else:
            g = g + get("weight_decay", 0) * self.w
        decay = beta ** (1 / n)
        intake, own, scale = (1 - decay) / (1 - beta), (1 - beta) * g if adam else g, 1
        if repeats_first_step:
            intake *= 1 - beta
            decay = 1 - intake * (1 - beta)
        if adam:
            self.v = 0.999 * self.v + 0.001 * g * g
            scale = (1 - beta**self.t) * (self.v / (1 - 0.999**self.t)).sqrt()
        elif self.rule != "SGD":
            self.v = 0.99 * self.v + 0.01 * g * g if self.rule == "RMSprop" else self.v + g * g
            own = g / self.v.sqrt()
        m_before, self.m = self.m, decay * self.m + intake * own
        move = lr * (intake * own + decay * self.m if get("nesterov") else self.m) / scale
        limited = min(2 * (n - 1), (1.4 if adam else 1.6) * n if looks_ahead else math.inf)
        self.w, moves_ahead = self.w - move, beta * (many * limited + (1 - many) * 2 * (n - 1))
        if not looks_ahead:  # the weights take the change in the momentum's part of the look-ahead
            self.w = self.w - moves_ahead * lr * (decay if get("nesterov") else 1) * (self.m - m_before) / scale
            return torch.zeros_like(g)
        most = (0.5 if self.rule in ("SGD", "RMSprop") else 1) / share / (1 - beta)
        lean = min((0.25 + 0.4 * beta * many) * (n - 1), most)
        return -moves_ahead * move - lean * lr * own / scale


class Watched(Flat):
    """A call notes the weights that it has, and its backward pass gives `gradient`."""

    def forward(self, gradient=1.0):
        self.seen = self.w.detach().clone()
        return (self.w * gradient).sum()


def step(model, optimizer, gradient=1.0):
    model.zero_grad()
    model(gradient).backward()
    optimizer.step()


@every_rule
@pytest.mark.parametrize("dtype", [torch.float32, *long(torch.float64)])
@pytest.mark.parametrize("job", ["six workers", "six that call no module", "two workers"])
def test_weights_and_look_ahead_follow_the_equations(team, via, rule, options, dtype, job):
    count, turns = (2, [0, 1] * 20) if job == "two workers" else (6, [0, 1, 2, 3, 4] * 8 + [5, 0])  # one is very late
    workers = team(count, Watched(37, dtype=dtype), rule, via, lr=0.01, **options)
    oracle, gradient = Documented(rule, options, 0.01), torch.rand(37, dtype=dtype) + 0.5
    took, asks, offsets = [0] * count, [False] * count, [torch.zeros_like(gradient)] * count
    rounding = 2**-8 if dtype == torch.float32 else 1e-4  # float32's offsets travel as bfloat16
    for version, number in enumerate(turns):
        model, optimizer = workers[number]
        held, model.w.grad = model.w.detach().clone(), None
        (model.forward if job == "six that call no module" else model)(gradient).backward()
        packing = (
            offsets[number].abs().max().item() / 13 if (optimizer.transport, dtype) == ("wire", torch.float32) else 0
        )
        torch.testing.assert_close(model.seen - held, offsets[number], rtol=rounding, atol=1e-6 + packing)
        assert_identical(model.w.data, held)
        optimizer.step()
        offsets[number] = oracle.push(gradient, version - took[number], asks[number])
        took[number], asks[number] = version + 1, job == "six workers" and oracle.n > 1
        torch.testing.assert_close(model.w.data, oracle.w, rtol=1e-4, atol=1e-6)
    assert_identical(shared_copy(model, via).w, model.w)
    assert offsets[0].any() == (job == "six workers")


def test_a_reply_has_the_offsets_after_the_weights_only_if_the_push_asks(at):
    oracle, gradient, took = Documented("SGD", {"momentum": 0.9}, 0.1), torch.rand(6) + 0.5, [0] * 3
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(RawClient(at["address"], at["name"])) for _ in took]
        clients[0].register(6, states=["momentum_buffer"])
        for version, (number, client) in enumerate(in_turn(enumerate([each.join() for each in clients]), 12)):
            asks, groups = version % 4 > 0, [{"lr": 0.1, "momentum": 0.9}]
            reply = client.push(gradient.numpy(), groups=groups, based_on=took[number], look_ahead=asks)
            offsets, took[number] = oracle.push(gradient, version - took[number], asks), version + 1
            payload = torch.frombuffer(bytearray(reply["payload"]), dtype=torch.uint8)
            assert (len(payload), reply.get("look_ahead", False)) == (24 + 72 * asks, version > 0)
            torch.testing.assert_close(payload[:24].view(torch.float32), oracle.w)
            if asks:
                scale, codes = payload[24:26].view(torch.bfloat16).item(), (payload[26:32] & 15).float()
                torch.testing.assert_close((codes - 8) * scale / 7, offsets, rtol=2**-8, atol=scale / 14)
                assert scale == pytest.approx(offsets.abs().max().item(), rel=2**-8, abs=1e-30)


def test_a_new_model_gets_it_and_a_model_that_has_had_workers_keeps_its_own(team, at):
    for asked, expected in [(None, "auto"), ("plain", "plain"), (None, "plain"), ("auto", "auto"), (None, "auto")]:
        with hogwild.SGD(Flat(1), staleness=asked, **at), RawClient(at["address"]) as client:
            assert model_status(at)["staleness"]["policy"] == expected
            joined = client.ask("join", model=at["name"], token=5)
            assert joined.get("staleness", "plain") == expected
            client.ask("leave", model=at["name"], worker=joined["worker"], epoch=joined["epoch"], seq=1)


def test_it_follows_the_workers_that_are_really_pushing(team, via):
    workers = team(8, Flat(3), "SGD", via, lr=1)
    for active in (8, 3, 6, 1):
        for _, optimizer in in_turn(workers[:active], 100):
            push(optimizer)
        assert pace(via) == pytest.approx((active, 1 / active), rel=0.02)
    model, optimizer = workers[0]
    before = model.w.data.clone()
    push(optimizer)
    assert_identical(model.w.data, before - 1)


@pytest.mark.long
def test_a_tensor_makes_its_first_step_though_the_model_has_made_one(team, via):
    workers = team(3, nn.ParameterList([torch.zeros(1) for _ in range(3)]), "Adam", via, lr=1)
    for number, (model, optimizer) in enumerate(workers):
        model[number].grad = -torch.ones(1)
        optimizer.step()
    assert min(each.item() for each in workers[-1][0]) > 0.5


def test_adams_rate_warms_up_to_a_limit_that_noise_does_not_raise(team, at):
    workers, rates = team(36, Flat(2000), "Adam", at, transport="direct"), []
    for rounds in (16, 16, 16):
        for model, optimizer in in_turn(workers, 36 * rounds):
            give_gradients(model)
            optimizer.step()
        rates.append(pace(at)[1])
    assert rates == pytest.approx([3 / 6 * 0.5, 5 / 6 * 0.5, 0.5], rel=0.01)


def test_a_worker_that_comes_after_all_have_left_owes_them_nothing(team, via):
    workers = team(8, Flat(3), "SGD", via, lr=1)
    for _, optimizer in in_turn(workers, 40):
        push(optimizer)
    for _, optimizer in workers:
        optimizer.close()
    ((model, optimizer),) = team(1, Flat(3), "SGD", via, lr=1)
    before = model.w.data.clone()
    push(optimizer)
    assert_identical(model.w.data, before - 1)
    assert model_status(via)["staleness"]["policy"] == "auto"


@pytest.mark.parametrize("dtype", [torch.float32, *long(torch.float64, torch.bfloat16, torch.float16)])
@pytest.mark.parametrize("signal", [0, 0.25, 1])
def test_the_rate_follows_the_gradients_noise_through_a_spike(team, at, dtype, signal):
    workers, mean = team(4, Flat(300, 300, dtype=dtype), "Adam", at, transport="direct"), torch.randn(300, 300)
    for number, (model, optimizer) in enumerate(in_turn(workers, 100)):
        gradient = math.sqrt(signal) * mean + math.sqrt(1 - signal) * torch.randn(300, 300)
        model.w.grad = (gradient * (1000 if number == 30 else 1)).to(dtype)
        optimizer.step()
    assert pace(at)[1] == pytest.approx((1 + 3 * signal) ** -0.5, abs=0.06)


def test_noise_that_keeps_growing_earns_sgd_no_larger_rate(team, at):
    workers, mean, rates = team(8, Flat(500), "SGD", at), torch.randn(500), []
    for growth in (1, 1.05):
        for number, (model, optimizer) in enumerate(in_turn(workers, 120)):
            model.w.grad = (0.3 * mean + torch.randn(500)) * growth**number
            optimizer.step()
        rates.append(pace(at)[1])
    assert rates[0] > 0.5
    assert 1 / 40 < rates[1] < 1 / 8


def test_equal_tensors_do_not_crowd_each_other_out_of_the_sample(team, at):
    workers = team(4, nn.ModuleList(Flat(64) for _ in range(64)), "SGD", at, transport="direct")
    for model, optimizer in in_turn(workers, 100):
        give_gradients(model)
        optimizer.step()
    assert pace(at)[1] > 0.85


@pytest.mark.long
@pytest.mark.parametrize(("lr", "momentum"), [(0.8, 0.9), (0.3, 0.9), (0.5, 0)])
@pytest.mark.parametrize("count", [2, 8])
def test_a_rate_that_one_worker_can_just_bear_does_not_diverge(team, at, count, lr, momentum):
    torch.manual_seed(0)
    teacher, scales = torch.randn(20), 1 / torch.arange(1, 21)
    workers = team(count, Flat(20), "SGD", at, lr=lr, momentum=momentum, transport="direct")

    def error(model):
        x = torch.randn(32, 20) * scales
        return (x @ (model.w - teacher) + 0.1 * torch.randn(32)).square().mean()

    for model, optimizer in in_turn(workers, 400 * count):
        model.zero_grad()
        error(model).backward()
        optimizer.step()
    optimizer.pull()
    assert sum(error(model) for _ in range(20)) / 20 < 0.03  # the noise alone gives 0.01


def test_a_tensor_that_one_worker_alone_pushes_gets_its_whole_rate(team, via):
    workers = team(4, nn.ModuleList(Flat(3) for _ in range(5)), "SGD", via, lr=1)
    for rounds in (60, 1):
        before = shared_copy(workers[0][0], via)
        for number, (model, optimizer) in in_turn(enumerate(workers), 4 * rounds):
            model[number].w.grad, model[4].w.grad = torch.ones(3), torch.ones(3)
            optimizer.step()
    moved = [(old.w - new.w).mean().item() for old, new in zip(before, shared_copy(before, via), strict=True)]
    assert moved == pytest.approx([1] * 5, rel=0.01)  # the last by four quarters


@pytest.mark.parametrize("remote", [False, True])
def test_only_the_rows_that_workers_contend_for_are_slowed(team, via, remote):
    def make():
        return hogwild.Embedding(50_000, 4) if remote else nn.Embedding(50_000, 4, sparse=True)

    with contextlib.ExitStack() as stack:
        tables = [nn.Sequential(make(), nn.Linear(4, 1)) for _ in range(4)]
        workers = [(each, stack.enter_context(hogwild.SGD(each, lr=1, **via))) for each in tables]
        read = torch.no_grad()(lambda: tables[0][0](torch.arange(5)))
        for rounds in (12, 1):
            before = read()
            for number, (model, optimizer) in in_turn(enumerate(workers), 4 * rounds):
                model.zero_grad()
                cold = torch.randint(5, 50_000, (3000,))  # enough to fill the table of hot rows many times
                model[0](torch.cat([torch.tensor([number, 4]), cold])).sum().backward()
                model[1].bias.grad = torch.ones(1)
                optimizer.step()
        moved = (before - read()).mean(1).tolist()
    assert moved[:4] == pytest.approx([1] * 4, rel=1e-5)
    assert moved[4] == pytest.approx(1, rel=0.25)  # and not 4


@pytest.mark.long
@pytest.mark.parametrize(("rule", "options"), [("SGD", {"lr": 0.05, "momentum": 0.9}), ("Adam", {"lr": 0.05})], ids=str)
@pytest.mark.filterwarnings("ignore:.*sparse")
def test_rows_that_every_worker_pushes_settle_under_momentum(team, at, rule, options):
    torch.manual_seed(0)
    start, wanted = nn.Embedding(4, 8, sparse=True), torch.randn(4, 8)
    workers = team(12, start, rule, at, transport="direct", **options)
    rows = {}
    for model, optimizer in in_turn(workers, 2400):
        if model in rows:  # from the rows that it read a round ago
            (rows[model] - wanted).square().sum().backward()
            optimizer.step()
        model.zero_grad()
        rows[model] = model(torch.arange(4))
    torch.testing.assert_close(shared_copy(start, at).weight.data, wanted, rtol=0, atol=0.02)


def teach(workers, pushes, at, inputs=lambda: torch.randn(32, 5), after=lambda optimizer: None):
    """Returns the share of a random network's variance that is still unexplained."""
    teacher = copy.deepcopy(workers[0][0]).requires_grad_(False)
    for parameter in teacher.parameters():
        parameter.normal_(std=0.4 if parameter.shape[0] != 20 else 1)
    for model, optimizer in in_turn(workers, pushes):
        model.zero_grad()
        (model(x := inputs()) - teacher(x)).square().mean().backward()
        optimizer.step()
        after(optimizer)
    x = torch.cat([inputs() for _ in range(30)])
    return ((shared_copy(teacher, at)(x) - teacher(x)).square().mean() / teacher(x).var()).item()


@pytest.mark.long
@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("SGD", {"lr": 0.05, "momentum": 0.9}),
        ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True, "accumulate": 2}),
        ("SGD", {"lr": 0.3}),
        ("Adam", {"lr": 0.02}),
        ("RMSprop", {"lr": 0.003, "momentum": 0.9}),
    ],
    ids=str,
)
def test_sixteen_workers_learn_where_plain_does_not(team, at, rule, options):
    errors = {}
    for policy in ("auto", "plain"):
        torch.manual_seed(0)
        where = at | {"name": at["name"] + policy, "transport": "direct"}
        errors[policy] = math.inf
        with contextlib.suppress(hogwild.RejectedError), warnings.catch_warnings():
            warnings.simplefilter("error" if policy == "auto" else "ignore")
            workers = team(16, mlp(), rule, where, staleness=policy, **options)
            errors[policy] = teach(workers, 800 * options.get("accumulate", 1), where)
    assert errors["auto"] < 0.15
    assert errors["plain"] > 2 * errors["auto"]


@pytest.mark.long
def test_it_learns_over_shards_with_a_table_and_a_schedule_that_moves_the_momentum(team, at, shards):
    at |= {"address": ",".join(shards)}
    workers = team(8, nn.Sequential(nn.Embedding(20, 5, sparse=True), mlp()), "Adam", at)
    for _, optimizer in workers:
        optimizer.follow(torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=601))
    assert teach(workers, 600, at, lambda: torch.randint(20, (32,))) < 0.02


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused, self.table, self.norm = Flat(3), nn.Embedding(9, 2, sparse=True), nn.BatchNorm1d(3, affine=False)
        self.large, self.small = Watched(700_001), Watched(5)

    def forward(self, gradient=1.0):
        self.norm(torch.eye(3))
        return self.table(torch.tensor([1, 4])).sum() + self.large(gradient) + self.small(gradient)


@pytest.mark.parametrize("compress", [None, "bfloat16", "int8"])
def test_a_wire_reply_has_offsets_beside_rows_and_reads(team, at, compress):
    results, start = [], Mixed()
    for transport, squeeze in (("wire", compress), ("direct", None)):
        where = at | {"name": at["name"] + transport, "transport": transport}
        for model, optimizer in in_turn(team(3, start, "SGD", where, lr=0.125, compress=squeeze), 9):
            step(model, optimizer)
        model()
        results.append([model.state_dict(), *(part.seen - part.w.data for part in (model.large, model.small))])
        assert (model.large.seen < model.large.w - 0.01).all()
    torch.testing.assert_close(*results, **({"rtol": 0.05, "atol": 0} if compress else {}))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Watched(5), Watched(5)

    def forward(self, gradient=1.0):
        return self.first(gradient) + self.second(gradient)


def warmed_up(team, at, model=None):
    """Nobody has pushed since the last worker, which has a look-ahead."""
    workers = team(3, model or Watched(5), "SGD", at, lr=0.1, momentum=0.9)
    for model, optimizer in in_turn(workers, 12):
        step(model, optimizer)
    model()
    assert all((part.seen < part.w - 0.01).all() for part in model.modules() if isinstance(part, Watched))
    return workers


def test_only_a_call_for_training_has_the_look_ahead(team, via):
    model, optimizer = warmed_up(team, via)[-1]
    true = shared_copy(model, via).w.data
    assert_identical([model.w.data, model.state_dict()["w"], copy.deepcopy(model).w.data], [true] * 3)
    with torch.no_grad():
        model()
    assert_identical(model.seen, true)
    model.eval()()
    assert_identical(model.seen, true)
    for leave_it in (optimizer.pull, optimizer.close):
        leave_it()
        assert_identical(model.w.data, true)
    model.train()()
    assert_identical(model.seen, true)


@pytest.mark.parametrize("how", ["exception", "dropped"])
def test_an_optimizer_that_ends_unasked_leaves_the_true_weights(team, at, how):
    warmed_up(team, at)
    optimizer = hogwild.SGD(model := Watched(5), lr=0.1, momentum=0.9, **at)
    for _ in range(2):
        step(model, optimizer)
    loss, true = model(), shared_copy(model, at).w.data
    assert (model.seen < true - 0.01).all()
    if how == "exception":
        with pytest.raises(ZeroDivisionError), optimizer:
            model.w.register_hook(lambda _: 1 / 0)
            loss.backward()
    else:
        del optimizer
        gc.collect()
    model()
    assert_identical([model.w.data, model.seen, shared_copy(model, at).w.data], [true] * 3)


@pytest.mark.parametrize("how", ["publish", "close"])
def test_sharing_a_load_and_an_edit_shares_none_of_the_look_ahead(team, via, how):
    workers = warmed_up(team, via, Pair())
    model, optimizer = workers[-1]
    expected = {"first.w": torch.full((5,), 7.0), "second.w": shared_copy(model, via).second.w.data}
    model.first.load_state_dict({"w": expected["first.w"]})
    model.second.w.data[0] = expected["second.w"][0] = 0
    for _, other in workers[:-1] if how == "close" else ():
        other.close()
    getattr(optimizer, how)()
    for each in (model, shared_copy(model, via)):
        assert_identical(dict(each.state_dict()), expected)


def test_clipping_after_every_step_holds(team, at):
    workers = team(4, Watched(5), "SGD", at, lr=0.1, momentum=0.9)
    for model, optimizer in in_turn(workers, 80):
        step(model, optimizer)
        with torch.no_grad():
            model.w[0].clamp_(-0.5, 0.5)
    for _, optimizer in workers:
        optimizer.close()
    assert model.w[0].item() == shared_copy(model, at).w[0] == -0.5
    assert shared_copy(model, at).w[1] < -10


def test_a_checkpoint_holds_the_true_weights_and_the_policy(serve, team, tmp_path):
    server = serve()
    at = {"address": server.address, "name": "default"}
    workers = warmed_up(team, at)
    model, optimizer = workers[-1]
    true = shared_copy(model, at)
    optimizer.checkpoint()
    assert "staleness auto (2.9 pushing, lr × 0.35)" in " ".join(
        cli("status", "--address", server.address).stdout.split()
    )
    assert cli("export", server.directory, tmp_path / "model.pt").returncode == 0
    assert_identical(torch.load(tmp_path / "model.pt"), dict(true.state_dict()))
    assert server.stop() == 0
    server.start()
    for model, optimizer in in_turn(workers, 30):
        step(model, optimizer)
    assert pace(at) == pytest.approx((3, 1 / 3), rel=0.02)


@pytest.mark.long
@pytest.mark.parametrize("transport", ["wire", "shm"])
def test_a_kill_changes_nothing_about_a_paced_push(serve, team, at, transport):
    server, results = serve(), []

    def start(where):
        workers = team(2, Flat(1_000_000), "Adam", where | {"transport": transport})
        for _, optimizer in in_turn(workers, 50):  # a push that is measured twice then changes no estimate
            push(optimizer)
        return lambda number: push(workers[number % 2][1])

    steps = step_through(kills(server, 0, blocks=4), start({"address": server.address, "name": "default"}))
    calm_step = start(at)
    for number in range(steps):
        calm_step(number)
    for where in ({"address": server.address}, at):
        results.append(shared_copy(Flat(1_000_000), where).w.unique())
    assert len(results[0]) == 1
    torch.testing.assert_close(*results, rtol=1e-5, atol=0)
    assert server.model()["version"] == 50 + steps


@pytest.mark.parametrize("policy", ["plain", "scale", "auto"])
@pytest.mark.parametrize("pulls", [False, True])
def test_stale_workers_with_momentum_draw_no_warning(team, at, policy, pulls, recwarn):
    for model, optimizer in in_turn(team(8, Watched(1), "Adam", at, staleness=policy), 200):
        step(model, optimizer)
        if pulls:
            optimizer.pull()
    assert not recwarn


@pytest.mark.parametrize(("count", "policy", "named"), [(4, "plain", True), (1, "plain", False), (4, "auto", False)])
def test_a_gradient_that_blows_up_among_plain_workers_names_auto(team, at, count, policy, named):
    workers = team(count, Flat(1), "SGD", at, staleness=policy)
    for _, optimizer in in_turn(workers, 20):
        push(optimizer)
    model, optimizer = workers[0]
    model.w.grad = torch.tensor([math.inf])
    with pytest.raises(hogwild.RejectedError) as caught:
        optimizer.step()
    assert ('staleness="auto"' in "".join(getattr(caught.value, "__notes__", []))) == named
