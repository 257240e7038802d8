"""With three workers or more, gradients are taken at a look-ahead. Everything else sees the true weights."""

import concurrent.futures
import copy
import io

import pytest
import torch
from support import assert_identical, assert_same, batch, mlp, shared_copy, values
from torch import nn
from torch.optim import swa_utils
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from workers import Worker

import hogwild


def loss_of(output):
    """Far from its least, so that the weights keep moving in one direction."""
    output = output[0] if isinstance(output, tuple) else output
    return (output - 50).abs().mean() + output.square().mean() / 100


def train_once(worker, step=0, call=None):
    worker.model.zero_grad()
    loss_of((call or worker.model)(batch(step))).backward()
    worker.optimizer.step()


@pytest.fixture
def moving(team):
    """Gives the last of some workers that have taken turns. Nobody has pushed since its last step."""

    def moving(make=mlp, count=3, **options):
        workers = team(count, make, begun=False, staleness=None, lr=0.02, momentum=0.8, **options)
        for step, worker in enumerate(workers * 5):
            train_once(worker, step)
        return workers[-1]

    return moving


def plain_copy(worker, make=mlp):
    """With the shared weights, and made without reading the worker's model."""
    hogwild.pull(model := make(), worker.at["address"], worker.at["name"])
    return model


def parameters(model):
    return {name: each.detach().clone() for name, each in model.named_parameters()}


def gradients(model):
    return {name: each.grad.to_dense().clone() for name, each in model.named_parameters()}


def seen_by_a_training_pass(model):
    seen = {}
    with model.register_forward_pre_hook(lambda *_: seen.update(parameters(model))):
        model(batch(0))
    return seen


def at_the_look_ahead(worker, make=mlp):
    """A plain model with the values that a training pass sees, which must be far from the true ones."""
    twin, ahead = plain_copy(worker, make), seen_by_a_training_pass(worker.model)
    for name, parameter in twin.named_parameters():
        assert (parameter - ahead[name]).abs().max() > 1e-5, name
        parameter.data = ahead[name]
    return twin


def assert_true(worker, make=mlp):
    assert_identical(parameters(worker.model), parameters(plain_copy(worker, make)))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def averaged(model):
    average = swa_utils.AveragedModel(mlp(), multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    average.update_parameters(model)
    average.update_parameters(model)
    return values(average)


READS = {
    "parameters": parameters,
    "numpy": lambda model: model[0].weight.detach().numpy().copy(),
    "eval": lambda model: model.eval()(batch(9)),
    "no_grad": torch.no_grad()(lambda model: model(batch(9))),
    "inference": torch.inference_mode()(lambda model: model(batch(9))),
    "state_dict": values,
    "deepcopy": lambda model: parameters(copy.deepcopy(model)),
    "pickle": lambda model: parameters(saved_and_loaded(model)),
    "moving average": averaged,
}


@pytest.mark.parametrize("moment", ["step", "forward", "backward"])
def test_outside_a_pass_a_script_reads_the_true_weights(moving, moment):
    worker = moving(count=4)
    at_the_look_ahead(worker)
    train_once(worker)
    for name, read in READS.items():
        if moment != "step":
            loss = loss_of(worker.model.train()(batch(0)))
        if moment == "backward":
            loss.backward()
        assert_close(read(worker.model), read(plain_copy(worker)), rtol=0, atol=0, msg=name)


def test_views_that_were_taken_earlier_hold_the_true_weights(moving):
    worker = moving()
    views = worker.model.state_dict()
    train_once(worker)
    assert_identical(dict(views), values(plain_copy(worker)))


@pytest.mark.parametrize("acts_with", [lambda model: model, lambda model: model[0]], ids=["the whole", "a part"])
def test_a_policy_is_differentiated_at_the_weights_that_acted(moving, acts_with):
    worker = moving()
    twin = plain_copy(worker)
    with torch.no_grad():
        acts_with(worker.model)(batch(0))
    assert_identical(seen_by_a_training_pass(worker.model), parameters(twin))
    for step in range(3):
        train_once(worker, step)
    at_the_look_ahead(worker)


def test_a_tied_weight_that_has_acted_in_one_module_is_differentiated_there_in_another(moving):
    worker = moving(tied)
    twin = plain_copy(worker, tied)
    for each in (worker.model, twin):
        each.zero_grad()
        with torch.no_grad():
            each[0](batch(0))
        loss_of(each(batch(1))).backward()
    assert_identical(gradients(worker.model), gradients(twin))


def test_the_look_ahead_lies_in_the_direction_that_the_weights_are_going(moving):
    worker = moving()
    now, ahead = parameters(plain_copy(worker)), parameters(at_the_look_ahead(worker))
    train_once(worker)
    later = parameters(plain_copy(worker))
    offset, move = (torch.cat([(each[name] - now[name]).flatten() for name in now]) for each in (ahead, later))
    assert torch.cosine_similarity(offset, move, 0) > 0.8


@pytest.mark.parametrize(("count", "staleness"), [(1, None), (2, None), (4, "plain")])
def test_there_is_none_with_fewer_workers_or_another_policy(at, count, staleness):
    workers = [Worker("optimizer", mlp(), at, staleness, lr=0.02, momentum=0.8) for _ in range(count)]
    for step, worker in enumerate(workers * 5):
        train_once(worker, step)
    assert_identical(seen_by_a_training_pass(worker.model), parameters(plain_copy(worker)))


class Checkpointed(nn.Sequential):
    def __init__(self, reentrant):
        super().__init__(nn.Linear(5, 7), nn.Sequential(nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7)), nn.Linear(7, 3))
        self.reentrant = reentrant

    def forward(self, x):
        return self[2](checkpoint(self[1], self[0](x), use_reentrant=self.reentrant))


class Direct(nn.Module):
    """Uses its parts' weights without calling them, and returns a tuple."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(5, 6, bias=False), nn.Linear(6, 2, bias=False)

    def forward(self, x):
        return (x @ self.first.weight.T).tanh() @ self.second.weight.T, x


def tied():
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))
    model[2].weight = model[0].weight
    return model


def channels_last():
    layers = nn.Unflatten(1, (5, 1, 1)), nn.Conv2d(5, 4, 3, padding=2), nn.Tanh(), nn.Conv2d(4, 2, 3)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


MODELS = {
    "mlp": mlp,
    "tied": tied,
    "lstm": lambda: nn.LSTM(5, 7, 2),
    "direct": Direct,
    "channels last": channels_last,
    "weight norm": lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(5, 4))),
    "checkpointed": lambda: Checkpointed(False),
    "reentrant": lambda: Checkpointed(True),
}


@pytest.mark.parametrize("model", MODELS)
def test_the_gradient_is_taken_at_the_look_ahead(moving, model):
    worker = moving(make := MODELS[model])
    twin = at_the_look_ahead(worker, make)
    for each in (worker.model, twin):
        each.zero_grad()
        loss_of(each(batch(1))).backward()
    assert_close(gradients(worker.model), gradients(twin), rtol=1e-6, atol=1e-7)
    assert_true(worker, make)


def two_passes(model):
    (loss_of(model(batch(1))) + loss_of(model(batch(2)))).backward()


def evaluation_between(model):
    loss = loss_of(model(batch(1)))
    with torch.no_grad():
        model(batch(2))
    model.state_dict()
    loss.backward()


def evaluation_between_two_passes(model):
    loss = loss_of(model(batch(1)))
    with torch.no_grad():
        model(batch(2))
    (loss + loss_of(model(batch(3)))).backward()


def twice_backward(model):
    (loss := loss_of(model(batch(1)))).backward(retain_graph=True)
    loss.backward()


def gradient_penalty(model):
    x = batch(1).requires_grad_()
    (slope,) = torch.autograd.grad((output := model(x)).square().sum(), x, create_graph=True)
    (slope.square().sum() + output.sum()).backward()


PASSES = {
    "two passes": two_passes,
    "evaluation between": evaluation_between,
    "evaluation between two passes": evaluation_between_two_passes,
    "twice backward": twice_backward,
    "gradient penalty": gradient_penalty,
    "by parts": lambda model: loss_of(model[2](model[1](model[0](batch(1))))).backward(),
    "checkpointed whole": lambda model: loss_of(checkpoint(model, batch(1), use_reentrant=False)).backward(),
    "reentrant whole": lambda model: loss_of(
        checkpoint(model, batch(1).requires_grad_(), use_reentrant=True)
    ).backward(),
}


@pytest.mark.parametrize("passes", PASSES)
def test_however_the_passes_are_arranged(moving, passes):
    worker = moving()
    twin = at_the_look_ahead(worker)
    for each in (worker.model, twin):
        each.zero_grad()
        PASSES[passes](each)
    assert_close(gradients(worker.model), gradients(twin), rtol=1e-6, atol=1e-7)
    assert_true(worker)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wrapped", "in place"])
def test_a_compiled_module_looks_ahead_in_one_graph_that_is_compiled_once(team, way):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("eager")(graph, _)

    def make():
        model = Direct()
        if way == "wrapped":
            return torch.compile(model, backend=backend, fullgraph=True)
        model.compile(backend=backend, fullgraph=True)
        return model

    torch.compiler.reset()
    workers = team(3, make, begun=False, staleness=None, lr=0.02, momentum=0.8)
    for step, worker in enumerate(workers * 5):
        train_once(worker, step)
    compiled = len(graphs)
    for step, worker in enumerate(workers * 2):
        train_once(worker, step)
    true, seen = plain_copy(worker, Direct), []
    assert 1 <= len(graphs) == compiled <= 2
    assert_identical(list(worker.model.parameters()), list(true.parameters()))

    worker.model.zero_grad()
    first, second = worker.model.parameters()
    with first.register_hook(lambda _: seen.extend([first.detach().clone(), second.detach().clone()])):
        loss_of(worker.model(batch(1))).backward()
    for parameter, ahead in zip(true.parameters(), seen, strict=True):
        assert (parameter - ahead).abs().max() > 1e-5
        parameter.data = ahead
    loss_of(true(batch(1))).backward()
    assert_close([first.grad, second.grad], [each.grad for each in true.parameters()], rtol=1e-6, atol=1e-7)


@pytest.mark.slow
def test_a_compiled_function_that_calls_the_module_trains_at_the_true_weights(moving):
    worker = moving()
    torch.compiler.reset()
    compiled = torch.compile(lambda x: worker.model(x), backend="eager", fullgraph=True)
    for step in range(3):
        assert_close(compiled(batch(step)), plain_copy(worker)(batch(step)))
        train_once(worker, step, compiled)
        assert_true(worker)


def fail(*_):
    raise KeyError


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("then", ["parameters", "state_dict", "eval", "step", "close"])
def test_an_exception_in_a_pass_leaves_the_true_weights(moving, where, then):
    worker = moving()
    model, true = worker.model, plain_copy(worker)
    with model[1].register_forward_hook(fail) if where == "forward" else model[0].weight.register_hook(fail):
        with pytest.raises(KeyError):
            loss_of(model(batch(0))).backward()
    if then in READS:
        assert_identical(READS[then](model), READS[then](true))
    elif then == "close":
        worker.session.close()
        assert_identical(parameters(model), parameters(true))
    else:
        model.zero_grad()
        worker.optimizer.step()
    assert_identical(parameters(plain_copy(worker)), parameters(true))  # the look-ahead was not taken for an edit


def test_an_edit_between_steps_is_of_the_true_weights_and_the_next_pass_sees_it(moving):
    worker = moving()
    expected = parameters(plain_copy(worker))
    expected["0.bias"][3] = 40
    worker.model[0].bias.data[3] = 40
    assert seen_by_a_training_pass(worker.model)["0.bias"][3].item() == pytest.approx(40, abs=1)
    worker.model.zero_grad()
    worker.optimizer.step()
    assert_identical(parameters(plain_copy(worker)), expected)


def test_an_edit_that_a_pass_makes_goes_to_the_true_weights(moving):
    worker = moving()
    expected = parameters(plain_copy(worker))
    expected["0.bias"][3] += 2

    def edit(layer, _):
        layer.bias.data[3] += 2

    with worker.model[0].register_forward_pre_hook(edit):
        worker.model(batch(0))
    assert_close(parameters(worker.model), expected, rtol=0, atol=1e-6)


class Binarized(nn.Linear):
    """As in BinaryConnect: a pass uses the signs, and the loop puts the real weights back before the step."""

    def __init__(self, keep=torch.clone):
        torch.manual_seed(0)
        super().__init__(5, 3)
        self.keep, self.is_on = keep, False

    def forward(self, x):
        self.real = self.keep(self.weight.data)
        if self.is_on:
            self.weight.data = self.weight.data.sign()
        return super().forward(x)


@pytest.mark.parametrize(("keep", "start"), [(torch.clone, 0), (torch.detach, 0), (torch.detach, 12)])
def test_weights_that_a_pass_swaps_out_and_the_loop_puts_back_are_the_true_ones(team, keep, start):
    workers = team(3, lambda: Binarized(keep), begun=False, staleness=None, lr=0.02, momentum=0.8)
    for step, worker in enumerate(workers * 8):
        model, before = worker.model, parameters(worker.model)
        model.is_on = step >= start
        model.zero_grad()
        loss_of(model(batch(step))).backward()
        if model.is_on:
            model.weight.data = model.real
        assert_identical(parameters(model), before)
        worker.optimizer.step()
    assert (seen_by_a_training_pass(model)["bias"] != model.bias).all()  # which still looks ahead


def test_a_copy_of_the_look_ahead_that_the_loop_puts_back_is_not_shared(moving):
    worker = moving(Binarized)
    true, worker.model.is_on = parameters(plain_copy(worker, Binarized)), True
    loss_of(worker.model(batch(0))).backward()
    worker.model.weight.data.copy_(worker.model.real)
    assert_identical(values(worker.model), true)


def test_autocast_keeps_no_copy_of_the_look_ahead_for_an_evaluation(moving):
    worker = moving()
    with torch.autocast("cpu"):
        worker.model(batch(0))
        assert_identical(worker.model.eval()(batch(1)), plain_copy(worker)(batch(1)))


def test_another_thread_evaluates_the_true_weights_during_a_pass(moving):
    worker, outputs = moving(), []

    def evaluate_in_another_thread(*_):
        hook.remove()
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            outputs.append(thread.submit(READS["no_grad"], worker.model).result(60))

    hook = worker.model[2].register_forward_pre_hook(evaluate_in_another_thread)
    loss_of(worker.model(batch(0))).backward()
    assert_identical(outputs, [READS["no_grad"](plain_copy(worker))])
    train_once(worker)
    assert_identical(seen_by_a_training_pass(worker.model), parameters(plain_copy(worker)))


@pytest.mark.parametrize("how", ["pull", "publish", "close"])
def test_no_call_shares_or_keeps_the_look_ahead(moving, how):
    worker = moving()
    true = plain_copy(worker)
    worker.model(batch(0))
    getattr(worker.session, how)()
    assert_identical((values(worker.model), values(plain_copy(worker))), (values(true), values(true)))


def test_after_closing_a_training_pass_sees_the_true_weights(moving):
    worker = moving()
    worker.session.close()
    assert_identical(seen_by_a_training_pass(worker.model), parameters(plain_copy(worker)))


@pytest.mark.parametrize("overlap", [False, True], ids=["split", "sharing a layer"])
def test_two_optimizers_over_one_module(at, overlap):
    def make():
        model = mlp()
        groups = ([{"params": part.parameters()}] for part in (model[0], model if overlap else model[2]))
        names = at["name"], at["name"] + "-head"
        return model, [
            hogwild.SGD(model, groups=each, lr=0.02, momentum=0.8, **at | {"name": name})
            for each, name in zip(groups, names, strict=True)
        ]

    workers = [make() for _ in range(3)]
    for step, (model, optimizers) in enumerate(workers * 6):
        model.zero_grad()
        loss_of(model(batch(step))).backward()
        for optimizer in optimizers:
            optimizer.step()
    true, ahead = parameters(model), seen_by_a_training_pass(model)
    assert_same(model, shared_copy(mlp(), at | {"name": at["name"] + "-head"}), rtol=0, atol=0)
    assert all(1e-5 < (ahead[name] - true[name]).abs().max() < 1 for name in true)
    (twin := mlp()).load_state_dict(ahead)
    for each in (model, twin):
        each.zero_grad()
        loss_of(each(batch(1))).backward()
    assert_close(gradients(model), gradients(twin), rtol=1e-6, atol=1e-7)
    assert_identical(parameters(model), true)
    for _, optimizers in workers:
        for optimizer in optimizers:
            optimizer.close()


def test_a_sparse_table_that_is_assigned_to_in_every_step_beside_layers_that_look_ahead(at):
    def make():
        return nn.Sequential(nn.Embedding(9, 5, sparse=True), mlp())

    workers = [Worker("optimizer", make(), at, "auto", lr=0.02) for _ in range(3)]
    for step, worker in enumerate(workers * 6):
        table = worker.model[0]
        table.weight.data = table.weight.data.clamp(-0.5, 0.5)
        train_once(worker, call=lambda _, step=step, model=worker.model: model(torch.tensor([step % 8])))
        assert_true(worker, make)
    assert plain_copy(worker, make)[0].weight[8].abs().max() == 0.5
    for worker in workers:
        worker.session.close()
