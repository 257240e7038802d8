"""A warning points at the script's own line, and an ordinary script gets none."""

import copy
import inspect
import warnings

import pytest
import torch
from support import Flat, batch, cli, mlp, push
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import hogwild


def assert_warned_here(call):
    """`call` is a lambda of one line."""
    with warnings.catch_warnings(record=True, action="always") as said:
        call()
    (warning,) = said
    assert warning.category is hogwild.HogwildWarning and issubclass(warning.category, UserWarning)
    assert (warning.filename, warning.lineno) == (__file__, inspect.getsourcelines(call)[1])


@pytest.mark.usefixtures("saving_server")
def test_warnings_of_loads_point_at_the_script(team):
    running, late = team(2, lambda: Flat(1), begun=False)
    running.step(1.0)
    late.model.load_state_dict({"w": torch.tensor([5.0])})
    late.model.w.grad = torch.ones(1)
    assert_warned_here(lambda: late.optimizer.step())  # under LocalSteps, from a hook that torch calls
    late.model.load_state_dict({"w": torch.tensor([6.0])})
    assert_warned_here(lambda: late.session.pull())
    late.model.load_state_dict({"w": torch.tensor([7.0])})
    assert_warned_here(lambda: late.session.checkpoint())
    assert_warned_here(lambda: late.session.report(loss=torch.nan))
    assert_warned_here(lambda: late.session.close())


def test_a_warning_from_the_constructor_points_at_the_script(at):
    with hogwild.Adam(model := Flat(1), **at) as optimizer:
        push(optimizer)
    assert_warned_here(lambda: hogwild.Adam(model, **at).close())


def test_a_warning_from_a_step_that_torch_has_wrapped_points_at_the_script(at):
    with hogwild.SGD(model := Flat(1), **at) as optimizer:
        lr_scheduler.StepLR(optimizer, 1)
        optimizer.register_step_pre_hook(lambda *_: None)
        model.w = nn.Parameter(torch.ones(1))
        assert_warned_here(lambda: optimizer.step())


def test_an_ordinary_loop_on_four_workers_draws_none(team):
    """It decays and clips by hand, keeps an average and the best weights, evaluates, pulls and saves."""
    workers = team(
        4, lambda: nn.Sequential(nn.BatchNorm1d(5), mlp()), begun=False, staleness=None, lr=0.01, momentum=0.9
    )
    averages = [swa_utils.AveragedModel(worker.model) for worker in workers]
    with warnings.catch_warnings(record=True, action="always") as said:
        for step in range(25):
            for worker, average in zip(workers, averages, strict=True):
                model = worker.model.train()
                model.zero_grad()
                (model(batch(step)) - 1).square().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                worker.optimizer.step()
                for parameter in model.parameters():
                    parameter.data.mul_(0.999).clamp_(-0.4, 0.4)
                average.update_parameters(model)
                if step % 10 == 9:
                    worker.session.pull()
                    kept = copy.deepcopy(model.state_dict())
                    model.load_state_dict(average.module.state_dict())
                    worker.session.report(loss=model.eval()(batch(99)).mean())
                    model.load_state_dict(kept)
        for worker in workers:
            worker.session.close()
    assert [str(each.message) for each in said] == []
    assert (model(batch(0)) - 1).square().mean() < 0.3


@pytest.mark.long
@pytest.mark.parametrize(
    "optimizer",
    [
        "hogwild.Adam(model.parameters(), lr=0.01)",
        "torch.optim.Adam(model.parameters(), lr=0.01); hogwild.LocalSteps(model, optimizer, every=5)",
    ],
    ids=["optimizer", "local steps"],
)
def test_a_ported_script_on_four_processes_prints_none(script, optimizer):
    path = script(
        f"""
        import torch, hogwild
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
        optimizer = {optimizer}
        for step in range(303):
            optimizer.zero_grad()
            x = torch.randn(32, 8)
            (model(x)[:, 0] - x[:, 0]).square().mean().backward()
            optimizer.step()
            model[1].weight.data.clamp_(-0.9, 0.9)
        torch.save(model.eval(), f"model-{{hogwild.rank()}}.pt")
        print("loss", (model(x)[:, 0] - x[:, 0]).square().mean().item())
        """
    )
    result = cli("run", "-n", 4, "--dir", "run", path)
    assert result.returncode == 0, result.stderr
    assert "warning" not in (result.stdout + result.stderr).lower()
    assert [float(line.split()[-1]) < 0.1 for line in result.stdout.splitlines() if "loss" in line] == [True] * 4
