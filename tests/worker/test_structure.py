"""Scripts that change their optimizer from outside, or the make-up of their module, and what is then exported."""

import copy
import gc
import itertools
import weakref

import pytest
import torch
from support import Flat, agrees_with_torch, assert_same, mlp, push, shared_copy, train, values
from torch import nn
from torch.nn.utils import parametrize, prune

import hogwild
from hogwild._saved.export import state_dict
from hogwild._saved.reading import read_model
from hogwild._saved.reshard import reshard


def swap_groups(optimizer):
    first, second = optimizer.param_groups
    first["params"], second["params"] = second["params"], first["params"]


@pytest.mark.parametrize(
    "change",
    [
        lambda optimizer: setattr(optimizer, "param_groups", optimizer.param_groups[::-1]),
        lambda optimizer: setattr(optimizer, "param_groups", [optimizer.param_groups[1] | {"lr": 3}]),
        lambda optimizer: optimizer.param_groups[0].update(params=tuple(optimizer.param_groups[0]["params"])),
        lambda optimizer: optimizer.param_groups.pop(0),
        lambda optimizer: optimizer.param_groups[0]["weight_decay"].fill_(0.5),
        swap_groups,
    ],
)
@pytest.mark.parametrize("size", [1, 2])
def test_groups_changed_from_outside(at, change, size):
    runs = []
    for make in (torch.optim.SGD, lambda groups, **options: hogwild.SGD(groups, **options, **at)):
        model = nn.ParameterList([torch.ones(size), torch.ones(size)])  # equal, so that only identity tells them apart
        optimizer = make([{"params": [model[0]]}, {"params": [model[1]], "lr": 0.5}], weight_decay=torch.tensor(0.0))
        push(optimizer, 0)
        change(optimizer)
        push(optimizer), push(optimizer)
        runs.append(model)
    assert_same(*runs)


def test_a_parameter_listed_twice_is_refused(at):
    model = Flat(1)
    with hogwild.SGD(model, lr=1, **at) as optimizer:
        optimizer.param_groups[0]["params"].append(model.w)
        with pytest.raises(ValueError, match="'w' more than once"):
            push(optimizer)
        optimizer.param_groups[0]["params"].pop()
        push(optimizer)
    assert model.w.item() == -1


STATE_CHANGES = {
    "cleared": lambda optimizer, p: optimizer.state.clear(),
    "assigned": lambda optimizer, p: setattr(optimizer, "state", type(torch.optim.SGD([p]).state)(dict)),
    "one deleted": lambda optimizer, p: optimizer.state.pop(p),
    "one zeroed": lambda optimizer, p: optimizer.state[p]["exp_avg"].data.zero_(),
    "beyond any run": lambda optimizer, p: optimizer.state[p]["exp_avg_sq"].mul_(1e-3),
    "count set": lambda optimizer, p: optimizer.state[p].update(step=torch.tensor(50.0)),
    "count zeroed": lambda optimizer, p: optimizer.state[p]["step"].zero_(),
    "through state_dict": lambda optimizer, p: optimizer.state_dict()["state"][0]["exp_avg"].zero_(),
    "read": lambda optimizer, p: [entry.get("exp_avg_sq") for entry in optimizer.state.values()],
}


@pytest.mark.parametrize("change", STATE_CHANGES)
def test_state_changed_from_outside(at, change):
    def script(make):
        train(model := mlp(), optimizer := make(model))
        optimizer.state["mine"]["count"] = 1
        STATE_CHANGES[change](optimizer, model[0].weight)
        train(model, optimizer)
        return values(model), dict(optimizer.state[model[0].weight]), len(optimizer.state)

    agrees_with_torch(script, at, "Adam")


def test_an_edit_of_state_that_was_read_before_the_last_step_is_an_error(at):
    with hogwild.Adam(model := Flat(1), **at) as optimizer:
        push(optimizer)
        old = optimizer.state[model.w]["exp_avg"]
        push(optimizer)
        old.zero_()
        with pytest.raises(hogwild.HogwildError, match="state of 'w' was changed through an old copy"):
            push(optimizer)
        push(optimizer)


def test_a_restarted_worker_that_clears_its_state_rewinds_nobody(at):
    with hogwild.Adam(model := Flat(1), **at) as first, hogwild.Adam(Flat(1), **at) as restarted:
        push(first)
        restarted.state.clear()
        push(restarted)
        assert first.state[model.w]["step"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "options"), [("Adam", {"weight_decay": 0.1}), ("SGD", {}), ("SGD", {"momentum": 0.9})]
)
def test_distributed_checkpoint_saves_and_resumes(at, rule, options):
    from torch.distributed.checkpoint import state_dict as dcp

    def script(make):
        optimizer = make(model := mlp())
        fresh = copy.deepcopy(dcp.get_optimizer_state_dict(model, optimizer)["state"])
        train(model, optimizer)
        optimizer.zero_grad()
        weights, state = copy.deepcopy(dcp.get_state_dict(model, optimizer))
        train(model, optimizer)
        second = make(resumed := mlp())
        dcp.set_state_dict(resumed, second, model_state_dict=weights, optim_state_dict=copy.deepcopy(state))
        train(resumed, second)
        return fresh, state["state"], values(model), values(resumed)

    agrees_with_torch(script, at, rule, **options)


def replace_head(model, optimizer, outputs=3):
    model[2] = nn.Linear(37, outputs)
    optimizer.add_param_group({"params": model[2].parameters()})


def tie(model, _):
    model[2].extra = model[0].bias


SURGERY = {
    "pruned": lambda model, _: prune.l1_unstructured(model[0], "weight", 0.5),
    "parametrized": lambda model, _: parametrize.register_parametrization(model[0], "weight", nn.Tanh()),
    "wrapped": lambda model, _: model.__setitem__(0, nn.Sequential(model[0], nn.PReLU())),
    "replaced": replace_head,
    "replaced by a larger": lambda model, optimizer: replace_head(model, optimizer, 7),
    "replaced and not trained": lambda model, _: model.__setitem__(2, nn.Linear(37, 3)),
    "removed": lambda model, _: model.pop(2),
    "tied": tie,
    "given a buffer": lambda model, _: model.register_buffer("seen", torch.ones(2)),
}


@pytest.mark.parametrize("change", SURGERY)
@pytest.mark.parametrize("later_steps", [0, 2])
def test_a_changed_module_trains_and_exports_as_in_torch(at, exported, change, later_steps):
    def script(make):
        train(model := mlp(), optimizer := make(model))
        SURGERY[change](model, optimizer)
        train(model, optimizer, steps=range(later_steps))
        if not isinstance(optimizer, hogwild.Adam):
            return [values(model)] * 3
        optimizer.close()
        own, name = values(model), at["name"] + "-0"
        for tensor in model.state_dict().values():
            tensor.zero_()
        hogwild.pull(model, at["address"], name)
        return [own, values(model), exported(name)]

    agrees_with_torch(script, at, "Adam")


def test_a_restarted_worker_that_replays_a_replacement_takes_the_trained_layer(at, exported):
    with hogwild.SGD(model := mlp(), lr=0.1, **at) as first:
        train(model, first)
        replace_head(model, first)
        train(model, first)
        with pytest.warns(hogwild.HogwildWarning, match=r"replaced or renamed '2\.weight'"):
            second = hogwild.SGD(restarted := mlp(), **at)
        with second:
            push(second, 0)
            torch.testing.assert_close(exported(), values(model))
            replace_head(restarted, second)
            assert_same(restarted, model)
            push(second, 0)


def test_a_reader_is_not_given_unpruned_weights(at):
    with hogwild.SGD(model := mlp(), **at) as optimizer:
        prune.l1_unstructured(model[0], "weight", 0.5)
        train(model, optimizer)
    with pytest.raises(hogwild.MismatchError, match=r"'0\.weight'"):
        shared_copy(mlp(), at)


def test_an_assigned_parameter_is_trained_and_named(at):
    with hogwild.SGD(model := Flat(2), lr=1, **at) as optimizer:
        push(optimizer)
        model.w = nn.Parameter(torch.full((2,), 5.0))
        model.w.sum().backward()
        with pytest.warns(hogwild.HogwildWarning, match="assigned to 'w'"):
            optimizer.step()
    assert shared_copy(model, at).w.tolist() == [4, 4]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_trains(at):
    def script(make):
        model = torch.jit.script(nn.Sequential(nn.Linear(5, 3, bias=False), nn.BatchNorm1d(3)))
        train(model, make(model))
        return values(model)

    agrees_with_torch(script, at)


class Counted(nn.Linear):
    calls = 0

    def forward(self, input):
        self.calls += 1
        return super().forward(input)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_extra_state_reaches_exports_and_readers(at, exported, caplog):
    with hogwild.SGD(model := nn.Sequential(Counted(5, 2)), **at) as optimizer:
        train(model, optimizer)
        assert exported()["0._extra_state"] == {"calls": 0}
        assert "'0._extra_state': as a worker had them at version 0" in caplog.text
    caplog.clear()
    torch.testing.assert_close(exported(), values(model))
    assert shared_copy(nn.Sequential(Counted(5, 2)), at)[0].calls == 3
    assert "_extra_state" not in caplog.text
    assert exported(suffix=".safetensors").keys() == {"0.weight", "0.bias"}
    assert "lacks '0._extra_state'" in caplog.text


def test_extra_state_that_only_its_own_code_can_read_is_named(at, exported, caplog):
    model = Counted(5, 2)
    model.calls = range(3)
    hogwild.SGD(model, **at).close()
    assert exported().keys() == {"weight", "bias"}
    assert "lacks '_extra_state'" in caplog.text


HOOKS = {
    "renames": lambda _, saved, *__: saved.update({f"net.{key}": saved.pop(key) for key in list(saved)}),
    "drops": lambda _, saved, *__: saved.__delitem__("0.bias"),
    "copies": lambda _, saved, *__: saved.update({key: value.clone() for key, value in saved.items()}),
    "computes": lambda _, saved, *__: saved.update({"0.weight": saved["0.weight"].T.contiguous().half()}),
}


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_an_export_follows_a_state_dict_hook(at, exported, hook, suffix):
    model = mlp()
    model.register_state_dict_post_hook(lambda *args: HOOKS[hook](*args))
    with hogwild.SGD(model, **at) as optimizer:
        train(model, optimizer)
    torch.testing.assert_close(exported(suffix=suffix), values(model))
    assert_same(shared_copy(model, at), model)


@pytest.mark.slow
def test_a_wrapped_run_is_read_by_the_plain_model_and_survives_a_kill_and_a_reshard(serve, tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    server, model = serve(), nn.Sequential(checkpoint_wrapper(mlp()))
    with hogwild.SGD(model, address=server.address) as optimizer:
        for _ in range(2):
            train(model, optimizer, after=lambda model: model[0][0].weight.data.clamp_(-0.1, 0.1))
            server.kill()
            server.start()
    server.stop()
    server.start()
    assert_same(shared_copy(nn.Sequential(mlp()), {"address": server.address}), model)
    server.stop()
    reshard(server.directory, shards := [tmp_path / "a", tmp_path / "b"])
    torch.testing.assert_close(state_dict(read_model(",".join(map(str, shards)))), values(model))


@pytest.mark.parametrize("name", ["body", "head"])
def test_either_of_two_optimizers_gives_the_whole_module(at, exported, name):
    model, names = mlp(), {part: f"{at['name']}-{part}" for part in ("body", "head")}
    with (
        hogwild.SGD(model, groups=[{"params": model[0].parameters()}], **at | {"name": names["body"]}) as body,
        hogwild.Adam(model[2].parameters(), **at | {"name": names["head"]})
        if name == "body"
        else hogwild.Adam(model, groups=[{"params": model[2].parameters()}], **at | {"name": names["head"]}) as head,
    ):
        train(model, body, head)
    assert_same(shared_copy(mlp(), at | {"name": names[name]}), model)
    torch.testing.assert_close(exported(names[name]), values(model))


def test_a_part_trained_on_another_server_is_named(at, exported, shards, caplog):
    model = mlp()
    with (
        hogwild.SGD(model, groups=[{"params": model[0].parameters()}], **at) as body,
        hogwild.SGD(model[2], address=shards[0], name=f"head-of-{at['name']}") as head,
    ):
        train(model, body, head)
    with pytest.raises(hogwild.MismatchError, match=r"'2\.weight' .* another optimizer"):
        shared_copy(mlp(), at)
    assert exported().keys() == {"0.weight", "0.bias"}
    assert "lacks '2.weight', '2.bias', which another optimizer trains" in caplog.text


@pytest.mark.parametrize("ours_first", [True, False])
def test_a_part_trained_by_torch_is_exported(at, exported, ours_first):
    model = mlp()
    twin = copy.deepcopy(model)
    with hogwild.SGD(model, groups=[{"params": model[0].parameters()}], lr=0.1, **at) as ours:
        train(model, *[ours, torch.optim.Adam(model[2].parameters())][:: 1 if ours_first else -1])
    train(twin, torch.optim.SGD(twin[0].parameters(), lr=0.1), torch.optim.Adam(twin[2].parameters()))
    torch.testing.assert_close(exported(), values(twin))


def test_two_optimizers_may_hold_one_encoder(via):
    def script(make):
        encoder = nn.Linear(5, 4)
        actor, critic = (nn.Sequential(encoder, nn.Linear(4, outputs)) for outputs in (2, 1))
        pairs = [(model, make(model)) for model in (actor, critic)]
        for step, pair in itertools.product(range(4), pairs):
            train(*pair, steps=[step])
        return values(actor), values(critic)

    agrees_with_torch(script, via, "Adam")


def test_a_new_optimizer_that_goes_on_from_an_old_one_says_so(at):
    with hogwild.Adam(model := mlp(), **at) as optimizer:
        train(model, optimizer)
    with pytest.warns(hogwild.HogwildWarning, match=r"'0\.weight'.* another name="):
        hogwild.Adam(model, **at).close()


def test_a_module_that_owns_its_optimizer_is_freed_and_leaves_its_last_edit(at):
    model = Flat(2)
    model.optimizer = hogwild.SGD(model, lr=1, **at)
    for _ in range(2):
        push(model.optimizer)
        model.w.data[0] = 5
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    assert shared_copy(Flat(2), at).w.tolist() == [5, -2]


@pytest.mark.parametrize("clips", [False, True])
def test_an_old_optimizer_keeps_its_result_when_the_module_is_reset_for_a_new_one(at, clips):
    model = Flat(1)
    for fold in (1, 2):
        model.w.data.fill_(0)
        optimizer = hogwild.SGD(model, lr=fold, **at | {"name": f"{at['name']}-{fold}"})
        for _ in range(2):
            model.w.data.clamp_(-0.5 if clips else -9)
            push(optimizer)
    assert shared_copy(Flat(1), at | {"name": f"{at['name']}-1"}).w.item() == (-1.5 if clips else -2)


@pytest.mark.usefixtures("saving_server")
@pytest.mark.parametrize("then", ["step", "checkpoint", "publish"])
def test_a_part_that_changes_after_its_own_optimizer_has_closed_is_shared_by_the_other(at, then):
    with hogwild.SGD(model := mlp(), groups=[{"params": model[0].parameters()}], **at) as body:
        with hogwild.SGD(model[2], **at | {"name": at["name"] + "-head"}) as head:
            train(model, body, head)
        train(model, body, torch.optim.SGD(model[2].parameters(), lr=0.1), steps=[0])
        for _ in range(2):
            getattr(body, then)()
        assert_same(shared_copy(mlp(), at), model)


@pytest.mark.parametrize("momenta", [(0, 0, 0.9, 0.9), (0.9, 0, 0.9, 0.9), (0, 0.9, 0, 0.9)])
def test_damped_momentum_switched_on_and_off(via, momenta):
    def script(make):
        optimizer = make(model := mlp())
        for momentum in momenta:
            optimizer.param_groups[0]["momentum"] = momentum
            train(model, optimizer, steps=[0])
        return values(model)

    agrees_with_torch(script, via, dampening=0.5)


def test_a_new_module_that_would_take_over_an_earlier_trials_weights_is_warned(shards):
    with hogwild.SGD(mlp(), address=shards[2]) as optimizer:
        push(optimizer)
    with pytest.warns(hogwild.HogwildWarning, match="fresh=True"):
        hogwild.SGD(mlp(), address=shards[2]).close()


def test_a_float16_buffer_that_has_outgrown_its_type_is_exported_whole(at, exported):
    model = Flat(1, dtype=torch.float16)
    model.register_buffer("total", torch.zeros(1, dtype=torch.float16))
    with hogwild.SGD(model, **at) as optimizer:
        model.total = model.total + torch.tensor([1e6])
        push(optimizer)
    torch.testing.assert_close(exported(), values(model))
