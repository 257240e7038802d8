"""Every private part of torch that we rely on. Each has a test that fails if torch changes it."""

import contextlib
import copy
import functools
import inspect
import operator
import sys
import traceback
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import profiler
from torch.nn.utils.prune import BasePruningMethod, PruningContainer
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree
from torch.utils.data._utils.fetch import _MapDatasetFetcher

LIBRARY = torch._C.__file__  # links the OpenMP that torch uses
COMPILED_WRAPPER = "_orig_mod"  # what torch.compile adds to the names inside a module

# Under torch.compile this is set even in a frame that runs eagerly, where `is_compiling()` is false. Whatever that
# frame calls would still be compiled.
compiler_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


@torch._disable_dynamo
def call_uncompiled(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Keeps torch.compile out of the whole call. The public decorator would load the compiler, which takes seconds."""
    return function(*args, **keywords)


_Function = TypeVar("_Function", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame


def runs_eagerly(function: _Function) -> _Function:
    """Keeps torch.compile out of this function, but not out of those that it calls. It breaks no graph."""
    strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


@runs_eagerly
def call_eagerly(function: Callable[..., Any], *args: Any) -> Any:
    """For such a function: as `call_uncompiled`, but it does not load the compiler."""
    return call_uncompiled(function, *args) if compiler_callback() else function(*args)


# Tensors.

version_of: Callable[[Tensor], int] = operator.attrgetter("_version")  # rises with each edit in place
mark_edited: Callable[[Iterable[Tensor]], None] = torch._C._increment_version


def has_lost_its_memory(tensor: Tensor) -> bool:
    """Whether its storage has been freed. Autograd's own tensors of zeros have none, yet can be read."""
    if type(tensor) is not Tensor or tensor._is_zerotensor():
        return False
    return bool(tensor.numel()) and (tensor.is_meta or not tensor.untyped_storage().nbytes())


leaves = _pytree.tree_leaves  # of nested lists, tuples and dicts


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A COO tensor's indices and values, whether or not it is coalesced."""
    return tensor._indices(), tensor._values()


# Contexts in which torch does not call tensors' `__torch_function__`, or their `__torch_dispatch__`.
without_subclasses, without_dispatch = torch._C.DisableTorchFunctionSubclass, torch._C._DisableTorchDispatch


def swap_tensors(first: Tensor, second: Tensor) -> None:
    """Each object becomes the other. The public function refuses tensors that autograd holds."""
    first.__class__, second.__class__ = type(second), type(first)
    torch._C._swap_tensor_impl(first, second)


_GRAD: Any = vars(torch._C.TensorBase)["grad"]


def own_gradient(tensor: Tensor) -> Tensor | None:
    """What autograd holds, whatever a subclass calls `grad`."""
    with without_subclasses():
        gradient: Tensor | None = _GRAD.__get__(tensor)
    return gradient


def set_own_gradient(tensor: Tensor, gradient: Tensor | None) -> None:
    with without_subclasses():
        _GRAD.__set__(tensor, gradient)


def requires_grad(tensor: Tensor) -> bool:
    """Several times quicker for a subclass."""
    with without_subclasses():
        return tensor.requires_grad


def gradient_state(tensor: Tensor) -> tuple[bool, bool, bool]:
    """Whether it requires a gradient, has hooks on that, and has its `own_gradient`. One call is quicker than three."""
    with without_subclasses():
        is_hooked = bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
        return tensor.requires_grad, is_hooked, _GRAD.__get__(tensor) is not None


# Autograd.

fills_every_grad = torch.autograd._is_checkpoint_valid  # in a backward pass: that it has no `inputs`
will_run = torch._C._will_engine_execute_node  # raises for a leaf whose gradient `torch.autograd.grad` is to return


def applier(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """Its `apply`, without the part in Python, which takes longer than the rest and serves only `torch.func`."""
    apply: Callable[..., Tensor] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


after_backward: Callable[[Callable[[], None]], None] = torch.autograd.Variable._execution_engine.queue_callback


def is_capturing() -> bool:
    return torch.cuda._initialized and torch.cuda.is_current_stream_capturing()


def is_recording() -> bool:
    """Whether this call is being traced or captured, to be replayed on the same memory."""
    return is_tracing() or is_capturing()


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    state, set_state = torch._C._get_tracing_state(), vars(torch._C)["_set_tracing_state"]
    set_state(None)
    try:
        yield
    finally:
        set_state(state)


is_tracing = torch._C._is_tracing  # without the two calls that the public one adds
in_transform = torch._C._are_functorch_transforms_active  # such as `torch.vmap` or `torch.func.grad`
outside_transforms = torch._C._DisableFuncTorch  # a context in which tensors are plain again


def may_be_recomputed() -> bool:
    """Whether this forward pass could be inside `torch.utils.checkpoint`, of either kind."""
    if torch.is_grad_enabled():
        return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())  # as in a `Function.forward`


def will_have_gradients() -> bool:
    """Also true in the first pass of a reentrant checkpoint, which has none itself, if a backward pass may follow."""
    if torch.is_grad_enabled() or not may_be_recomputed():
        return torch.is_grad_enabled()
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        context = frame.f_locals.get(code.co_varnames[0]) if code.co_name == "forward" and code.co_argcount else None
        if isinstance(context, torch._C._FunctionBase) and context.next_functions:
            return True
    return False


# Modules.

# The dicts themselves, in which a later assignment shows.
_Dict = Callable[[nn.Module], dict[Any, Any]]
own_parameters: _Dict = operator.attrgetter("_parameters")
own_buffers: _Dict = operator.attrgetter("_buffers")
own_children: _Dict = operator.attrgetter("_modules")
save_hooks: _Dict = operator.attrgetter("_state_dict_pre_hooks")
call_wrapper: Callable[[nn.Module], Callable[..., Any] | None] = operator.attrgetter("_compiled_call_impl")


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def pruning_methods(module: nn.Module) -> dict[str, object]:
    """By the name of each of its masks: the method of the last round that pruned it."""
    hooks = (each for each in module._forward_pre_hooks.values() if isinstance(each, BasePruningMethod))
    return {f"{each._tensor_name}_mask": each[-1] if isinstance(each, PruningContainer) else each for each in hooks}


def load_hooks(module: nn.Module) -> tuple[Any, Any]:
    """The dicts of those that run before and after `load_state_dict` reaches it."""
    return module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks


def around_calls(module: nn.Module, hook: Any, before: Callable[..., Any], after: Callable[..., Any]) -> list[Any]:
    """Adds forward hooks of the type `hook`, and returns them. `after` runs even if the call raises."""
    first, last = hook(module._forward_pre_hooks, before), hook(module._forward_hooks, after)
    return [first, last, hook(module._forward_hooks_always_called, None, key=last.key)]


def wrap_calls(module: nn.Module, wrapper: Callable[..., Any] | None) -> None:
    """Has `module(...)` call `wrapper(...)`. Unlike a hook, this is left out of TorchScript."""
    _set_hidden(module, "_compiled_call_impl", wrapper)


def before_scripting(module: nn.Module, prepare: Callable[[], nn.Module] | None) -> None:
    """Has `torch.jit.script` call it, and compile what it returns. Not for a class that has its own."""
    if not hasattr(type(module), _HIDDEN[1]):
        _set_hidden(module, _HIDDEN[1], prepare)


_HIDDEN = "_compiled_call_impl", "__prepare_scriptable__"


def _set_hidden(module: nn.Module, name: str, value: object) -> None:
    """Sets an attribute that copies and pickles leave out. None removes it."""
    own, kind = vars(module), type(module)
    own.pop(name, None)
    own.pop("__getstate__", None)
    own.update({} if value is None else {name: value})
    is_dropped = kind.__getstate__ is nn.Module.__getstate__ and _HIDDEN[1] not in own  # by torch. An RNN keeps it
    if not (own.keys().isdisjoint(_HIDDEN) or is_dropped or hasattr(kind, "__deepcopy__")):
        own["__getstate__"] = functools.partial(_state_without_hidden, weakref.ref(module))


def _state_without_hidden(reference: Callable[[], Any]) -> Any:
    own = vars(module := reference())
    hidden = {name: own.pop(name) for name in (*_HIDDEN, "__getstate__") if name in own}
    try:
        return copy.copy(module.__getstate__())
    finally:
        own.update(hidden)


@runs_eagerly
def unwrapped_call(module: nn.Module) -> Callable[..., Any]:
    return module._call_impl


@runs_eagerly
def called_module() -> Any:
    """For the wrapper that calls this: the module whose call it is in."""
    return sys._getframe(2).f_locals.get("self")


def _is_inside_export() -> bool:
    """`is_exporting()` is false while it lists a module's parameters."""
    frame: Any = sys._getframe() if (tracer := sys.modules.get("torch.export._trace")) else None
    while frame and frame.f_globals is not tracer.__dict__:
        frame = frame.f_back
    return frame is not None


class _ParametersOfPlaceholder(dict[str, Any]):
    """An exported program must not have the placeholder among its weights, where it could not be saved."""

    def items(self) -> Any:
        return [each for each in super().items() if each[0] != "weight"] if _is_inside_export() else super().items()


class PlaceholderModule(nn.Module):
    """A module whose parameter `weight` stands for values kept elsewhere, so torch must not convert or copy it."""

    _like: Tensor  # an empty buffer, which has whatever type and device `.to()` asked for

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("_like", torch.empty(0), persistent=False)
        vars(self)["_parameters"] = _ParametersOfPlaceholder()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_parameters": _ParametersOfPlaceholder(state["_parameters"])})

    def _other_parameters(self) -> dict[str, Any]:
        return {name: each for name, each in self._parameters.items() if name != "weight"}

    @contextlib.contextmanager
    def _without_weight(self, **attributes: Any) -> Iterator[nn.Module]:
        """Yields the rest of the module, for torch's own methods, since a subclass may have more tensors."""
        rest = object.__new__(type(self))
        vars(rest).update(vars(self), _parameters=self._other_parameters(), **attributes)
        yield rest
        self._parameters.update(rest._parameters)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_parameters": self._other_parameters()}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self._without_weight() as rest:
            nn.Module._apply(rest, fn, recurse)
        self._follow_device()
        return self

    def _follow_device(self) -> None:
        """After `.to()` or the like."""

    def _save_weight(self, saved: dict[str, Any], prefix: str, note: dict[str, Any]) -> None:
        """`note` is this module's part of the metadata."""

    def _load_weight(
        self, saved: dict[str, Any], prefix: str, note: dict[str, Any], missing: list[str], errors: list[str]
    ) -> None:
        """Removes the entries that it uses."""

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._save_weight(destination, prefix, getattr(destination, "_metadata", {}).get(prefix[:-1], {}))
        with self._without_weight() as rest:
            nn.Module._save_to_state_dict(rest, destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, *args)
        note, _, missing, _, errors = args
        self._load_weight(others := dict(state_dict), prefix, note, missing, errors)
        with self._without_weight(_load_state_dict_pre_hooks={}) as rest:
            nn.Module._load_from_state_dict(rest, others, prefix, *args)


# Optimizers. Their methods have a decorator that loads torch's compiler, which would double a worker's start-up.

add_param_group = inspect.unwrap(Optimizer.add_param_group)
zero_grad = inspect.unwrap(Optimizer.zero_grad)
state_dict = inspect.unwrap(Optimizer.state_dict)
load_state_dict = inspect.unwrap(Optimizer.load_state_dict)
with_step_hooks = Optimizer.profile_hook_step
_ZERO_GRADS = zero_grad.__code__, nn.Module.zero_grad.__code__


def is_being_dropped() -> bool:
    """For a `grad` property: whether `zero_grad` is reading it, only to set it to None."""
    frame = sys._getframe(2)
    return (frame.f_code is _ZERO_GRADS[0] or frame.f_code is _ZERO_GRADS[1]) and bool(frame.f_locals["set_to_none"])


def leave_unwrapped(step: Callable[..., Any]) -> None:
    """Stops torch from putting `with_step_hooks` around an optimizer class's `step`."""
    step.hooked = True  # type: ignore[attr-defined]


def step_is_watched(optimizer: Optimizer) -> bool:
    """Whether `with_step_hooks` has anything to do."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or profiler._is_profiler_enabled
    )


_STEP_WRAPPER = with_step_hooks(len).__code__


def is_inside_a_step() -> bool:
    """Of any optimizer that has hooks, as a signal handler or the collector may be."""
    return any(frame.f_code is _STEP_WRAPPER for frame, _ in traceback.walk_stack(inspect.currentframe()))


def mark_stepped(optimizer: Optimizer) -> None:
    """Stops a scheduler from warning that it was stepped before its optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def replace_step(optimizer: Optimizer, step: Callable[..., Any]) -> Callable[[], None]:
    """For this one optimizer, whose hooks, schedulers and `GradScaler` go on working. Returns what undoes it."""

    def marked(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        mark_stepped(optimizer)
        return call_uncompiled(step, closure)

    hooked = with_step_hooks(marked)
    hooked._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    # A fused optimizer would have `GradScaler` leave the unscaling to it.
    replaced = {"step": types.MethodType(hooked, optimizer), "_step_supports_amp_scaling": False}
    own = vars(optimizer)
    before = {name: own[name] for name in replaced if name in own}
    own.update(replaced)

    def undo() -> None:
        for name in replaced:
            own.pop(name, None)
        own.update(before)

    return undo


# Files.


def redirect_saves(choose: Callable[[Any], Any]) -> None:
    """`torch.save` then writes to `choose(file)`, even where a script has imported it by name."""
    open_writer = torch.serialization._open_zipfile_writer
    vars(torch.serialization)["_open_zipfile_writer"] = lambda file: open_writer(choose(file))


# DataLoaders.

index_sampler: Callable[[Any], Any] = operator.attrgetter("_index_sampler")  # gives the keys of each batch


def forget_iterator(loader: Any) -> None:
    """Has a copy of a loader start persistent processes of its own."""
    loader._iterator = None


def batch_fetcher(loader: Any) -> Any:
    """Its `fetch(key)` gives the batch that a DataLoader would for that key of its sampler."""
    return _MapDatasetFetcher(loader.dataset, loader._auto_collation, loader.collate_fn, loader.drop_last)


def draw_base_seed(loader: Any) -> None:
    """As a DataLoader does for its processes whenever it is iterated."""
    torch.empty((), dtype=torch.int64).random_(generator=loader.generator)


# Schedulers.

inner_schedulers: Callable[[Any], list[Any]] = operator.attrgetter("_schedulers")  # of a sequence or a chain
milestones: Callable[[Any], list[int]] = operator.attrgetter("_milestones")  # of a sequence
