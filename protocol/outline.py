"""How a worker's module differs from its model's spec, which only ever grows. Readers and exports follow this."""

import re
from collections.abc import Collection

import msgspec

from hogwild.protocol.limits import EXTRAS_BYTES
from hogwild.protocol.model import Count, ModelSpec, Name, Record, TensorSpec

LEFT_OUT = (
    f"beyond its shared tensors, a model keeps only {EXTRAS_BYTES >> 20} MiB of tensors and plain Python values."
    " Save the rest from a worker's own state_dict()"
)
_SUCCESSOR = re.compile(r".* \(\d+\)")


def first_name(name: str) -> str:
    """Undoes `successor_name`."""
    return name.rpartition(" (")[0] if _SUCCESSOR.fullmatch(name) else name


def successor_name(name: str, number: int) -> str:
    """Returns the spec's name for the `number`-th tensor that a module has held under one name."""
    return f"{name} ({number})"


class Trainer(Record, frozen=True):
    """Another model, whose optimizer trains a tensor that this one only has an old copy of."""

    model: str = ""  # empty if it is on other servers
    tensor: Count = 0


class Place(Record, frozen=True):
    paths: tuple[Name, ...] = ()  # where the module holds the tensor; none if it no longer does
    keys: tuple[Name, ...] = ()  # its names in the module's `state_dict()`
    trainer: Trainer | None = None


class Extras(Record, frozen=True):
    """The entries of a `state_dict()` that are not shared tensors, as one worker last sent them."""

    content: bytes = b""  # a dict, written by `torch.save`. Servers never open it
    left_out: tuple[Name, ...] = ()  # the keys of those that could not be sent
    version: Count = 0


class Outline(Record, frozen=True):
    places: dict[Count, Place] = msgspec.field(default_factory=dict)  # by tensor, if not the usual one
    extras: Extras | None = None

    def __bool__(self) -> bool:
        return bool(self.places or self.extras)

    def after(self, newer: "Outline") -> "Outline":
        return Outline(self.places | newer.places, newer.extras or self.extras)

    def place(self, index: int, tensor: TensorSpec) -> Place:
        return self.places.get(index) or usual_place(tensor)

    def every_place(self, spec: ModelSpec) -> dict[int, Place]:
        """The usual places come first, so that any other overrides them if both have the same name."""
        usual = {index: usual_place(tensor) for index, tensor in enumerate(spec.tensors) if index not in self.places}
        return usual | {index: place for index, place in sorted(self.places.items()) if index < len(spec.tensors)}


def is_also_trained(spec: ModelSpec, outline: Outline, other: ModelSpec, trained: Collection[int]) -> bool:
    """Whether another model may have newer values, as one for a second phase has. `trained` indexes its tensors.

    It must be of the same module, or of one around or inside it. Where the outline names a trainer there is no doubt.
    """
    ours, theirs = ({(each.name, each.shape): at for at, each in enumerate(one.tensors)} for one in (spec, other))
    inner, outer = sorted((ours, theirs), key=len)
    first = next(iter(inner))[0]
    for prefix in {name.removesuffix(first) for name, _ in outer if name.endswith(first)}:
        if all((prefix + name, shape) in outer for name, shape in inner):
            pairs = ((at, outer[prefix + name, shape]) for (name, shape), at in inner.items())
            for our, their in pairs if inner is ours else (pair[::-1] for pair in pairs):
                tensor = spec.tensors[our]
                if their in trained and not (tensor.buffer or outline.place(our, tensor).trainer):
                    return True
    return False


def usual_place(tensor: TensorSpec) -> Place:
    names = () if _SUCCESSOR.fullmatch(tensor.name) else (tensor.name, *tensor.aliases)
    return Place(names, names)
