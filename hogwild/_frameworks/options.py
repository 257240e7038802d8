"""The keywords that the Lightning strategy and the transformers trainer take."""

from collections.abc import Mapping
from typing import Any

from hogwild.worker.local.settings import Settings, checked_options
from hogwild.worker.optim.keywords import Keywords, SharingOptions

_WITH_LOCAL_STEPS = "overlap", "outer_lr", "outer_momentum"
OPTION_NAMES = {"wait", "local_steps", *_WITH_LOCAL_STEPS, *SharingOptions.__annotations__}


class Options:
    """Checked when they are given, since training may start much later."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        sharing, self.chose_reseed = dict(given), "reseed" in given
        every = sharing.pop("local_steps", None)
        outer = {name: sharing.pop(name) for name in _WITH_LOCAL_STEPS if name in given}
        if outer and every is None:
            raise ValueError(f"{next(iter(outer))}= goes with local_steps=, as in local_steps=25")
        self.local = None if every is None else Settings(every, **outer)
        self.wait = sharing.pop("wait", True)
        if not isinstance(self.wait, bool):
            raise ValueError(f"wait must be True or False, got {self.wait!r}")
        if "groups" in given:
            raise ValueError("groups= is not an option here: the torch optimizer's own groups are used")
        self.keywords = checked_options(sharing) if self.local else Keywords.from_keywords(sharing)
