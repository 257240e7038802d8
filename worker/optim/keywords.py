"""The keyword options that every hogwild optimizer takes beside torch's."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

from hogwild.protocol import limits
from hogwild.protocol.staleness import Policy
from hogwild.worker.transports import choice


class ServerOptions(TypedDict, total=False):
    address: str | None
    name: str | None
    fresh: bool
    transport: str
    timeout: float
    reseed: bool


class SharingOptions(ServerOptions, total=False):
    groups: Iterable[dict[str, Any]] | None
    accumulate: int
    overlap: bool
    clamp: tuple[float | None, float | None] | None
    clip_norm: float | None
    staleness: str | None
    compress: Literal["bfloat16", "int8"] | None


@dataclasses.dataclass(frozen=True)
class Keywords:
    address: str | None = None
    name: str | None = None
    fresh: bool = False
    transport: str = "auto"
    timeout: float = 60.0
    reseed: bool = True
    groups: Iterable[dict[str, Any]] | None = None
    accumulate: int = 1
    overlap: bool = False
    clamp: tuple[float | None, float | None] | None = None
    clip_norm: float | None = None
    staleness: str | None = None
    compress: str | None = None
    # For the frameworks' adapters, which choose names and start them again by themselves.
    started_by: str = ""
    quiet: bool = False  # about resuming

    @classmethod
    def from_keywords(cls, options: "Mapping[str, Any] | Keywords") -> "Keywords":
        if isinstance(options, Keywords):
            return options
        if "eps_inside_sqrt" in options:
            raise ValueError("eps_inside_sqrt is an option of RMSprop and Adagrad only")
        for name in options.keys() - {"foreach", "fused", *SharingOptions.__annotations__}:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        return cls(**{name: value for name, value in options.items() if name not in ("foreach", "fused")})

    def __post_init__(self) -> None:
        if self.name is not None and not (isinstance(self.name, str) and 0 < len(self.name) <= limits.NAME_LENGTH):
            raise ValueError(f"name must be a string of 1 to {limits.NAME_LENGTH} characters")
        for name, value in {"fresh": self.fresh, "reseed": self.reseed, "overlap": self.overlap}.items():
            if not isinstance(value, bool):
                raise ValueError(f"{name} must be True or False, got {value!r}")
        if self.transport not in choice.NAMES:
            raise ValueError(f"transport must be one of {', '.join(choice.NAMES)}; got {self.transport!r}")
        if not (isinstance(self.timeout, int | float) and self.timeout > 0):
            raise ValueError(f"timeout must be a number of seconds above 0, got {self.timeout!r}")
        if isinstance(self.accumulate, bool) or not isinstance(self.accumulate, int) or self.accumulate < 1:
            raise ValueError(f"accumulate must be a whole number of at least 1, got {self.accumulate!r}")
        if (bounds := self.clamp_bounds) and not bounds[0] <= bounds[1]:
            raise ValueError(f"clamp must be (low, high) with low <= high, got {self.clamp!r}")
        if self.clip_norm is not None and not self.clip_norm > 0:
            raise ValueError(f"clip_norm must be above 0, got {self.clip_norm!r}")
        if self.compress not in (None, *choice.COMPRESSED):
            raise ValueError(f"compress must be 'int8', 'bfloat16' or None, got {self.compress!r}")
        if self.compress and self.transport not in ("auto", "wire"):
            raise ValueError(f"compress is for the wire transport; {self.transport!r} sends no tensors")
        if conflict := self._policy.conflict(transport=self.transport):
            raise ValueError(conflict)

    @property
    def clamp_bounds(self) -> tuple[float, float] | None:
        """As in `torch.clamp`, a bound of None is no bound."""
        if self.clamp is None:
            return None
        try:
            low, high = self.clamp
            return -math.inf if low is None else float(low), math.inf if high is None else float(high)
        except (TypeError, ValueError):
            raise ValueError(f"clamp must be two numbers, (low, high); got {self.clamp!r}") from None

    @property
    def _policy(self) -> Policy:
        return Policy() if self.staleness is None else Policy.parse(self.staleness)

    def check_shards(self, count: int) -> None:
        if conflict := self._policy.conflict(sharded=count > 1):
            raise ValueError(conflict)
