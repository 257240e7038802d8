"""The update rules: one record each, from which servers, workers and kernels all take what they need."""

import math
import operator
from typing import Literal, NamedTuple

import msgspec

WEIGHTS = "weights"  # the array that every tensor has, beside its state arrays
OUTER_RULE = "LocalSteps"  # its gradients are changes in the weights
_SIZES = ("lr", "weight_decay", "eps", "momentum", "lr_decay")
_sizes_of = operator.attrgetter(*_SIZES)


class Options(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One parameter group's hyperparameters. They travel with every push."""

    lr: float
    weight_decay: float = 0.0
    eps: float = 0.0
    momentum: float = 0.0
    dampening: float = 0.0
    alpha: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0
    lr_decay: float = 0.0
    maximize: bool = False
    decoupled_weight_decay: bool = False
    eps_inside_sqrt: bool = False
    nesterov: bool = False
    centered: bool = False
    amsgrad: bool = False
    delay: int = 0
    row_wise: bool = False

    def __post_init__(self) -> None:
        for value in _sizes_of(self):
            if not 0 <= value < math.inf:
                name = next(name for name in _SIZES if getattr(self, name) is value)
                raise ValueError(f"{name} must be finite and not negative, got {value}")
        if not (0 <= self.beta1 < 1 and 0 <= self.beta2 < 1):
            raise ValueError(f"beta1 and beta2 must be in [0, 1), got {self.beta1} and {self.beta2}")
        if not 0 <= self.alpha <= 1:
            raise ValueError(f"alpha must be in [0, 1], got {self.alpha}")
        if not 0 <= self.delay < 1 << 31:
            raise ValueError(f"delay must be a count of pushes, got {self.delay}")
        if not math.isfinite(self.dampening):
            raise ValueError(f"dampening must be finite, got {self.dampening}")


class State(NamedTuple):
    """An array of optimizer state, under torch's name for it."""

    name: str
    only_with: str | None = None  # the hyperparameter that turns it on
    never_negative: bool = False
    accumulator: bool = False  # starts at the model's `initial_accumulator` instead of zero
    unless: str | None = None  # the hyperparameter that turns it off
    mean_of: str = ""  # if set, it has one value a row: the mean of that array's row. State dicts use that name

    @property
    def by_row(self) -> bool:
        return bool(self.mean_of)

    def is_needed(self, options: Options) -> bool:
        return bool(not self.only_with or getattr(options, self.only_with)) and not (
            self.unless and getattr(options, self.unless)
        )


class Rule(NamedTuple):
    kernel: str  # the module of `engine.rules` that holds its equation
    hyperparameters: tuple[str, ...]  # the fields of `Options` that it takes, beside `lr`
    states: tuple[State, ...]  # at most three, in the order that its kernel takes them
    # How the torch optimizer of the same name writes a state dict.
    saved_step: Literal["tensor", "int", "none"] = "tensor"
    saved_before_first_step: bool = False

    @property
    def state_names(self) -> tuple[str, ...]:
        return tuple(state.name for state in self.states)

    @property
    def is_adaptive(self) -> bool:
        """Whether it divides each gradient by that element's usual size."""
        return any(state.never_negative for state in self.states)

    def state(self, name: str) -> State | None:
        return next((state for state in self.states if state.name == name), None)

    def states_needed(self, options: Options) -> tuple[str, ...]:
        return tuple(state.name for state in self.states if state.is_needed(options))

    def row_length(self, array: str, of_weights: int) -> int:
        """How many values an array has in each row."""
        return 1 if (state := self.state(array)) and state.by_row else of_weights


_ADAM = Rule(
    kernel="adam",
    hyperparameters=("beta1", "beta2", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize"),
    states=(
        State("exp_avg"),
        State("exp_avg_sq", never_negative=True),
        State("max_exp_avg_sq", only_with="amsgrad", never_negative=True),
    ),
)
RULES = {
    "SGD": Rule(
        kernel="sgd",
        hyperparameters=("momentum", "dampening", "nesterov", "weight_decay", "maximize"),
        states=(State("momentum_buffer", only_with="momentum"),),
        saved_step="none",
    ),
    "RMSprop": Rule(
        kernel="rmsprop",
        hyperparameters=("alpha", "eps", "eps_inside_sqrt", "momentum", "centered", "weight_decay", "maximize"),
        states=(
            State("square_avg", never_negative=True),
            State("grad_avg", only_with="centered"),
            State("momentum_buffer", only_with="momentum"),
        ),
    ),
    "Adagrad": Rule(
        kernel="adagrad",
        hyperparameters=("lr_decay", "eps", "eps_inside_sqrt", "weight_decay", "maximize", "row_wise"),
        states=(
            State("sum", unless="row_wise", never_negative=True, accumulator=True),
            State("row_sum", only_with="row_wise", never_negative=True, accumulator=True, mean_of="sum"),
        ),
        saved_before_first_step=True,
    ),
    "Adam": _ADAM,
    "AdamW": _ADAM,  # its workers set `decoupled_weight_decay`
    "SparseAdam": Rule(
        kernel="sparse_adam",
        hyperparameters=("beta1", "beta2", "eps", "weight_decay", "maximize"),
        states=_ADAM.states,
        saved_step="int",
    ),
    OUTER_RULE: Rule(
        kernel="delayed_nesterov",
        hyperparameters=("momentum", "delay"),
        states=(State("momentum_buffer", only_with="momentum"), State("round_sum", only_with="momentum")),
    ),
}
TORCH_RULES = [name for name in RULES if name != OUTER_RULE]  # those that `torch.optim` has too
