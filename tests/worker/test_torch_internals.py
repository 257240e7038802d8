"""Each private part of torch that we use still does what we need of it."""

import copy
import ctypes
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler
from torch.optim import optimizer as optimizer_module

from hogwild.worker import torch_internals as internals
from hogwild.worker.hooks import HiddenHook


def sgd():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)


def test_the_library_links_openmp():
    assert ctypes.CDLL(internals.LIBRARY).GOMP_parallel


@pytest.mark.slow
def test_the_compiled_wrapper_has_that_name():
    compiled = torch.compile(nn.Linear(1, 1, bias=False), backend="eager")
    assert [name for name, _ in compiled.named_parameters()] == [f"{internals.COMPILED_WRAPPER}.weight"]


@pytest.mark.slow
def test_an_uncompiled_call_is_left_out_of_the_graphs():
    seen = []

    def outer(x):
        return internals.call_uncompiled(lambda y: seen.append(torch.compiler.is_compiling()) or y * 2, x + 1)

    assert torch.compile(outer, backend="eager")(torch.ones(1)).item() == 4
    assert seen == [False]


@pytest.mark.slow
def test_the_compilers_callback_shows_in_a_frame_that_it_skips():
    skipped = torch.compiler.disable(lambda: internals.compiler_callback(), recursive=False)
    assert torch.compile(lambda: skipped(), backend="eager")()
    assert not skipped()


def test_a_version_rises_with_an_edit_and_marking_one_stops_a_backward_pass():
    weight = torch.ones(1, requires_grad=True)
    before = internals.version_of(weight)
    weight.detach().add_(1)
    assert internals.version_of(weight) > before
    loss = weight * weight
    internals.mark_edited([weight])
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_freed_memory_is_told_from_autograds_zeros():
    weight, freed = torch.ones(2, requires_grad=True), torch.ones(2)
    weight.sgn().sum().backward()
    freed.untyped_storage().resize_(0)
    assert not weight.grad.data_ptr()
    assert [internals.has_lost_its_memory(each) for each in (weight.grad, torch.ones(0), freed)] == [False, False, True]


def test_sparse_parts_keep_repeated_rows():
    indices, values = internals.sparse_parts(torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], check_invariants=True))
    assert (indices.tolist(), values.tolist()) == ([[1, 1]], [2, 3])


def test_a_modules_dicts_show_assignments_and_which_buffers_persist():
    module = nn.BatchNorm1d(1)
    parameters, buffers = internals.own_parameters(module), internals.own_buffers(module)
    module.weight, module.running_mean = nn.Parameter(torch.ones(1)), torch.ones(1)
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    assert parameters["weight"] is module.weight
    assert buffers["running_mean"] is module.running_mean
    assert [internals.is_persistent(module, name) for name in ("running_mean", "scratch")] == [True, False]


def test_each_round_of_pruning_has_a_method_of_its_own():
    module, methods = nn.Linear(4, 4), []
    assert not internals.pruning_methods(module)
    for _ in range(3):
        prune.l1_unstructured(module, "weight", 1)
        methods.append(internals.pruning_methods(module)["weight_mask"])
    assert len(set(methods)) == 3 and internals.pruning_methods(module) == {"weight_mask": methods[-1]}


def test_a_placeholder_is_not_converted_saved_loaded_or_copied():
    module = internals.PlaceholderModule()
    module.weight = nn.Parameter(torch.zeros(2))
    model = nn.Sequential(module).double()
    assert (module.weight.dtype, module._like.dtype) == (torch.float32, torch.float64)
    assert not model.state_dict()
    assert not list(copy.deepcopy(model).parameters())
    module.scale = nn.Parameter(torch.ones(1))  # as a subclass may have
    model.half().load_state_dict({"0.scale": torch.tensor([3.0])})
    assert copy.deepcopy(model).state_dict() == {"0.scale": 3} and module.scale.dtype is torch.float16


def test_export_does_not_list_a_placeholder():
    module = internals.PlaceholderModule()
    module.weight, module.forward = nn.Parameter(torch.zeros(2)), torch.sin
    assert not torch.export.export(model := nn.Sequential(module), (torch.ones(1),)).state_dict
    assert list(model.parameters()) == [module.weight]


@pytest.mark.long
@pytest.mark.slow
def test_the_unwrapped_methods_work_and_load_no_compiler():
    code = """if True:
        import sys, torch
        from hogwild.worker import torch_internals as internals
        class Bare(torch.optim.Optimizer):
            add_param_group = internals.add_param_group
        weight = torch.zeros(1, requires_grad=True)
        optimizer, weight.grad = Bare([weight], {"lr": 1}), torch.ones(1)
        internals.zero_grad(optimizer)
        saved = internals.state_dict(optimizer)
        saved["param_groups"][0]["lr"] = 2
        internals.load_state_dict(optimizer, saved)
        assert weight.grad is None and optimizer.param_groups[0]["lr"] == 2
        assert "torch._dynamo" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_a_step_can_be_left_unwrapped_and_wrapped_by_hand():
    class Bare(torch.optim.Optimizer):
        def step(self):
            pass

        hooked_step = internals.with_step_hooks(step)
        internals.leave_unwrapped(step)

    optimizer, calls = Bare([torch.zeros(1)], {}), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("hook"))
    optimizer.step()
    assert not calls
    optimizer.hooked_step()
    assert calls == ["hook"]


@pytest.mark.parametrize(
    "watch",
    [
        lambda optimizer: optimizer.register_step_pre_hook(print),
        lambda optimizer: optimizer.register_step_post_hook(print),
        lambda _: optimizer_module.register_optimizer_step_pre_hook(print),
        lambda _: optimizer_module.register_optimizer_step_post_hook(print),
        lambda _: torch.autograd.profiler.profile(),
    ],
)
def test_every_way_of_watching_a_step_is_seen(watch):
    optimizer = sgd()
    with watch(optimizer):
        assert internals.step_is_watched(optimizer)
    assert not internals.step_is_watched(optimizer)


def test_a_scheduler_warns_of_being_ahead_unless_the_optimizer_is_marked():
    with pytest.warns(UserWarning, match="before"):
        lr_scheduler.StepLR(sgd(), 1).step()
    scheduler = lr_scheduler.StepLR(sgd(), 1)
    internals.mark_stepped(scheduler.optimizer)
    with warnings.catch_warnings(action="error"):
        scheduler.step()


def test_composite_schedulers_show_their_parts():
    optimizer = sgd()
    parts = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.StepLR(optimizer, 1)]
    sequential = lr_scheduler.SequentialLR(optimizer, parts, [3])
    assert (internals.inner_schedulers(sequential), internals.milestones(sequential)) == (parts, [3])
    assert internals.inner_schedulers(lr_scheduler.ChainedScheduler(parts)) == parts


def test_a_gradient_property_can_reach_autograds_own_and_tell_when_it_is_being_dropped():
    class Watched(nn.Parameter):
        @property
        def grad(self):
            reads.append(internals.is_being_dropped())
            return internals.own_gradient(self)

        grad = grad.setter(internals.set_own_gradient)

    module, reads = nn.ParameterList([Watched(torch.ones(1))]), []
    module[0].sum().backward()
    assert module[0].grad == 1 and reads == [False]
    module.zero_grad(set_to_none=False)
    assert not any(reads)
    torch.optim.SGD(module.parameters()).zero_grad()
    module.zero_grad()
    assert reads[-2:] == [True, True] and module[0].grad is None


def test_a_function_applied_directly_can_tell_what_its_backward_pass_is_for():
    class Asking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, first, second):
            return first + second

        @staticmethod
        def backward(ctx, gradient):
            found.append((internals.fills_every_grad(), internals.will_run(ctx.next_functions[0][0])))
            return gradient, gradient

    first, second, found = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(())), []
    for inputs in (None, [first], [second]):
        internals.applier(Asking)(first, second).backward(inputs=inputs)
    assert found == [(True, True), (False, True), (False, False)]
    first.register_hook(print)
    states = [internals.gradient_state(each) for each in (first, second, torch.ones(()))]
    assert states == [(True, True, True), (True, False, True), (False, False, False)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracing_is_noticed_and_can_be_left():
    def function(x):
        with internals.outside_tracing():
            seen.append(internals.is_recording())
        seen.append(internals.is_recording())
        return x * int(internals.is_tracing())

    seen = []
    traced = torch.jit.trace(function, torch.ones(()), check_trace=False)
    assert (traced(torch.ones(())), seen, internals.is_tracing()) == (1, [False, True], False)


def test_tensors_can_be_swapped_and_a_subclass_can_pass_a_call_on():
    class Passing(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), keywords=None):
            seen.extend(internals.leaves((args, keywords)))
            with internals.without_dispatch():
                return function(*args, **keywords)

    result, seen = 2 * nn.Parameter(torch.ones(1)), []
    passing, node = result.as_subclass(Passing), result.grad_fn
    assert torch.cat([passing]).tolist() == [2] and seen[0] is passing
    internals.swap_tensors(passing, result)
    assert type(passing) is torch.Tensor and passing.grad_fn is node


def test_a_subclass_can_be_kept_out():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            raise KeyError

    loud = torch.ones(1).as_subclass(Loud)
    with internals.without_subclasses():
        assert loud.item() == 1


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_pass_and_its_recomputation_are_told_from_others(reentrant):
    seen = []

    def block(x):
        seen.append((internals.in_backward(), internals.in_backward() or internals.may_be_recomputed()))
        return x * x

    x = torch.ones(1, requires_grad=True)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        mode()(block)(x)
    torch.utils.checkpoint.checkpoint(block, x, use_reentrant=reentrant).backward()
    assert seen == [(False, False)] * 3 + [(False, True), (True, True)]


@pytest.mark.parametrize("make", [nn.Linear, nn.GRU])  # the second copies its own attributes
def test_a_call_can_be_wrapped_and_copies_are_not(make):
    def wrapper(x):
        seen.append(internals.called_module())
        return internals.unwrapped_call(module)(2 * x)

    module, seen, x = make(1, 1), [], torch.ones(1, 1)
    attributes, expected = set(vars(module)), module(2 * x)
    internals.wrap_calls(module, wrapper)
    torch.testing.assert_close(module(x), expected)
    assert (seen, internals.call_wrapper(module)) == ([module], wrapper)
    for duplicate in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert set(vars(duplicate)) == attributes
    internals.wrap_calls(module, None)
    assert (set(vars(module)), internals.call_wrapper(module)) == (attributes, None)


def test_hooks_around_a_call_run_even_if_it_raises():
    module, seen = nn.Sequential(nn.Linear(1, 1)), []
    assert internals.own_children(module) == {"0": module[0]}

    class Watcher:
        def before(self, *_):
            seen.append("before")

        def after(self, *_):
            seen.append("after")

    watcher = Watcher()
    hooks = internals.around_calls(module, HiddenHook, watcher.before, watcher.after)
    with pytest.raises(RuntimeError):
        module(torch.ones(2))
    for hook in hooks:
        hook.remove()
    module(torch.ones(1))
    assert seen == ["before", "after"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripting_calls_its_hook_and_copies_lack_that():
    module, seen = nn.Linear(1, 1), []
    attributes = set(vars(module))
    internals.before_scripting(module, lambda: seen.append("prepared") or module)
    assert set(vars(copy.deepcopy(module))) == attributes
    torch.jit.script(module)
    assert "prepared" in seen


@pytest.mark.slow
def test_a_function_that_runs_eagerly_is_skipped_but_not_what_it_calls():
    seen = []

    def inner(x):
        return x + 1, torch.compiler.is_compiling()

    @internals.runs_eagerly
    def outer(x):
        seen.extend([torch.compiler.is_compiling(), inner(x)[1], internals.call_eagerly(inner, x)[1]])

    torch.compile(torch.compiler.disable(lambda x: outer(x), recursive=False), backend="eager")(torch.ones(1))
    assert seen == [False, True, False]


def test_a_callback_runs_after_the_backward_pass():
    weight, seen = torch.ones((), requires_grad=True), []
    loss = 2 * weight
    loss.register_hook(lambda _: internals.after_backward(lambda: seen.append(weight.grad.item())))
    loss.backward()
    assert seen == [2]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("convert", [lambda module: module, torch.jit.script], ids=["plain", "scripted"])
def test_saves_and_loads_can_be_hooked(convert):
    module, seen = convert(nn.Linear(1, 1)), []
    before, after = internals.load_hooks(module)
    internals.save_hooks(module)[-1] = lambda *_: seen.append("saving")
    before[-1], after[-1] = lambda saved, *_: seen.append(list(saved)), lambda loaded, _: seen.append(loaded)
    module.load_state_dict(module.state_dict())
    assert seen == ["saving", ["weight", "bias"], module]


@pytest.mark.slow
def test_a_transform_is_noticed_and_can_be_left():
    seen = []

    def function(x):
        with internals.outside_transforms():
            seen.append(torch.ones(1).add(1).numpy(force=True).tolist())
        return x * internals.in_transform()

    assert (torch.func.grad(function)(torch.ones(())).item(), seen, internals.in_transform()) == (1, [[2]], False)


def test_a_replaced_step_keeps_hooks_schedulers_and_the_scalers_unscaling():
    weight = torch.zeros(1, requires_grad=True)
    optimizer, seen = torch.optim.Adam([weight], lr=1, fused=True), []
    scheduler, scaler = lr_scheduler.StepLR(optimizer, 1), torch.amp.GradScaler("cpu")
    optimizer.register_step_post_hook(lambda *_: seen.append("hook"))
    undo = internals.replace_step(optimizer, lambda closure: seen.append(weight.grad.item()))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scaler.scale(3 * weight).backward()
        scaler.step(optimizer)
        scheduler.step()
    assert (seen, weight.item()) == ([3, "hook"], 0)
    undo()
    optimizer.step()
    assert weight.item() == pytest.approx(-0.1)


def test_a_save_can_be_sent_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "_open_zipfile_writer", torch.serialization._open_zipfile_writer)
    internals.redirect_saves(lambda _: str(tmp_path / "other"))
    torch.save(7, tmp_path / "named")
    assert {each.name: torch.load(each) for each in tmp_path.iterdir()} == {"other": 7}


def test_a_hook_is_told_to_be_inside_a_step():
    optimizer, seen = torch.optim.SGD([nn.Parameter(torch.zeros(1))]), []
    optimizer.register_step_pre_hook(lambda *_: seen.append(internals.is_inside_a_step()))
    optimizer.step()
    assert (seen, internals.is_inside_a_step()) == ([True], False)


@pytest.mark.parametrize("batch", [None, 2])
def test_a_loaders_batches_and_draws_can_be_made_without_it(batch):
    loader = torch.utils.data.DataLoader(torch.arange(7), batch, shuffle=True)
    torch.manual_seed(0)
    expected = [each.tolist() for each in loader]
    torch.manual_seed(0)
    internals.draw_base_seed(loader)
    assert [internals.batch_fetcher(loader).fetch(key).tolist() for key in internals.index_sampler(loader)] == expected
