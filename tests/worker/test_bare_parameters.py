"""Parameters and groups, given as they are to torch.optim, share their module."""

import pytest
import torch
from support import Flat, assert_identical, mlp, push, shared_copy, train, values
from torch import nn

import hogwild


def make():
    model = nn.Sequential(nn.BatchNorm1d(5), mlp())
    model[0].bias.requires_grad_(False)
    return model


GIVEN = {
    "parameters": lambda model: model.parameters(),
    "named": lambda model: model.named_parameters(),
    "a list": lambda model: list(model.parameters()),
    "reversed": lambda model: list(model.parameters())[::-1],
    "filtered": lambda model: filter(lambda each: each.requires_grad, model.parameters()),
    "groups by part": lambda model: [{"params": part.parameters()} for part in model],
    "groups by shape": lambda model: [
        {"params": [each for each in model.parameters() if each.dim() == dims], "weight_decay": 0.1 * (dims - 1)}
        for dims in (2, 1)
    ],
}


@pytest.mark.parametrize("given", GIVEN)
def test_the_export_has_the_modules_names_and_buffers(at, exported, given):
    model, twin = make(), make()
    twin.load_state_dict(model.state_dict())
    train(twin, torch.optim.Adam(GIVEN[given](twin)))
    with hogwild.Adam(GIVEN[given](model), **at) as optimizer:
        train(model, optimizer)
    torch.testing.assert_close(exported(), values(twin))


@pytest.mark.parametrize("given", GIVEN)
def test_it_joins_a_worker_that_was_given_the_module(at, given):
    with hogwild.SGD(first := make(), lr=0.1, staleness="plain", **at) as theirs:
        train(first, theirs)
        with hogwild.SGD(GIVEN[given](second := make()), lr=0.1, **at) as ours:
            assert_identical(values(second), values(first))
            train(second, ours)
        theirs.pull()
    assert first[0].num_batches_tracked == 6
    assert_identical(values(first), values(second))


def test_a_load_into_the_module_is_noticed_as_a_load(at):
    with (
        hogwild.SGD(Flat(1), lr=1, staleness="plain", **at) as theirs,
        hogwild.SGD([(model := Flat(1)).w], **at) as ours,
    ):
        push(ours, 0)
        push(theirs, 3)
        model.load_state_dict({"w": torch.tensor([10.0])})
        push(ours, 0)
    assert model.w.item() == 10  # where an edit would be merged, and give 7


def test_of_nested_modules_it_is_the_outermost_with_nothing_else_to_train(at, exported):
    agent = nn.ModuleDict({"actor": nn.ModuleDict({"net": Flat(1), "fixed": Flat(1)}), "critic": Flat(1)})
    agent.actor.fixed.requires_grad_(False)
    with hogwild.SGD([agent.actor.net.w], **at) as optimizer:
        push(optimizer)
    assert exported().keys() == {"net.w", "fixed.w"}


def test_the_parameters_of_one_part_share_only_that_part(at, exported):
    with hogwild.SGD((model := make())[1].parameters(), **at) as optimizer:
        train(model, optimizer)
    assert_identical(exported(), values(model[1]))


def test_unrelated_modules_are_numbered_and_a_parameter_outside_any_has_its_position(at, exported):
    first, second, outside = nn.BatchNorm1d(2), Flat(3), nn.Parameter(torch.zeros(1))
    with hogwild.SGD([*first.parameters(), outside, second.w], lr=1, **at) as optimizer:
        push(optimizer)
    assert_identical(exported(), values(nn.ModuleList([first, second])) | {"param2": -torch.ones(1)})


def test_a_run_that_was_stored_by_position_resumes_and_keeps_those_names(at, exported):
    model = mlp()
    loose = [nn.Parameter(each.detach().clone()) for each in model.parameters()]  # in no module
    with hogwild.SGD(loose, lr=1, **at) as optimizer:
        push(optimizer)
    with pytest.warns(hogwild.HogwildWarning, match="go on from"), hogwild.SGD(model.parameters(), lr=1, **at) as ours:
        push(ours)
    expected = [each.detach() - 1 for each in loose]
    assert_identical(exported(), {f"param{number}": each for number, each in enumerate(expected)})
    assert_identical([each.data for each in shared_copy(mlp(), at).parameters()], expected)
