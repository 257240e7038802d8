"""What training does to optimizers' groups: it changes their rates, adds to them, and unfreezes parameters."""

import zlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from hogwild.worker.warn import warn

GROUPS = "the optimizers' groups"  # their name in Lightning's bookmarks
# Some optimizers keep their own state in their groups too, and under local steps that is each worker's.
_COMMON = {"lr", "initial_lr", "momentum", "betas", "alpha", "eps", "weight_decay"}
_MEMBERS = ("params", "param_names")


class Groups:
    def __init__(self, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._module, self._optimizers = module, optimizers
        self._first_layout = self._layout()

    def _layout(self) -> dict[str, Any]:
        named = dict(self._module.named_parameters())
        numbers = {id(parameter): number for number, parameter in enumerate(named.values())}
        return {
            "names": zlib.crc32(" ".join(named).encode()),
            "trained": [parameter.requires_grad for parameter in named.values()],
            "members": [
                [[numbers.get(id(parameter), -1) for parameter in group["params"]] for group in optimizer.param_groups]
                for optimizer in self._optimizers
            ],
        }

    def state_dict(self) -> dict[str, Any]:
        layout = self._layout()
        settings = [
            [{key: value for key, value in group.items() if key not in _MEMBERS} for group in optimizer.param_groups]
            for optimizer in self._optimizers
        ]
        return {"settings": settings, "layout": None if layout == self._first_layout else layout, "made": self._made()}

    def common_state(self) -> dict[str, Any]:
        """The part that all workers must have alike. It has the layout even if that is the first."""
        state = self.state_dict()
        return _common(state | {"layout": state["layout"] or self._first_layout})

    def load_common_state(self, saved: dict[str, Any]) -> None:
        self.load_state_dict(_common(saved))

    def _made(self) -> list[dict[str, Any]]:
        """The numbers that the script made each optimizer with."""
        return [{k: v for k, v in each.defaults.items() if type(v) in (int, float)} for each in self._optimizers]

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for then, now in zip(saved.get("made", ()), self._made(), strict=False):
            if changed := [f"{key}={now[key]}" for key in then if now.get(key, then[key]) != then[key]]:
                warn(
                    f"this run resumes with the settings that it had, so {', '.join(changed)} has no effect. To train"
                    " its weights with other settings, load them, and use a new folder or fresh=True"
                )
        if (layout := saved["layout"]) and layout["names"] == self._layout()["names"]:
            parameters = list(self._module.parameters())
            for parameter, trained in zip(parameters, layout["trained"], strict=True):
                parameter.requires_grad_(trained)
            for optimizer, members in zip(self._optimizers, layout["members"], strict=False):
                _add_missing_groups(optimizer, members, parameters)
        for optimizer, settings in zip(self._optimizers, saved["settings"], strict=False):
            for group, values in zip(optimizer.param_groups, settings, strict=False):
                group.update(values)


def _common(state: dict[str, Any]) -> dict[str, Any]:
    settings = [[{key: each[key] for key in _COMMON & each.keys()} for each in groups] for groups in state["settings"]]
    return {"settings": settings, "layout": state["layout"]}


def _add_missing_groups(optimizer: Optimizer, members: list[list[int]], parameters: Sequence[Tensor]) -> None:
    """A group that this process has added already may belong after those that its predecessor had."""
    present = {tuple(map(id, group["params"])): group for group in optimizer.param_groups}
    if any(-1 in numbers for numbers in members):  # some are outside the module, and cannot be found
        return
    wanted = [[parameters[number] for number in numbers] for numbers in members]
    optimizer.param_groups[:] = [
        present.get(tuple(map(id, group))) or {**optimizer.defaults, "params": group} for group in wanted
    ]
