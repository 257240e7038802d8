"""Counts the steps of a round, where several optimizers may each take part in one step of the loop."""

import collections


class Rounds:
    def __init__(self, every: int, optimizers: int) -> None:
        self._every = every
        self._expected = set(range(optimizers))
        self._steps = collections.Counter[int]()  # by optimizer
        self._this_step: set[int] = set()

    @property
    def steps(self) -> int:
        return max(self._steps.values(), default=0)

    def note(self, optimizer: int) -> bool:
        """Returns whether the round is over. One that has fallen silent holds that up once, by one step."""
        if optimizer in self._this_step:
            self._this_step.clear()
        self._this_step.add(optimizer)
        self._steps[optimizer] += 1
        all_have_stepped = self._this_step >= self._expected | self._steps.keys()
        return self.steps + all_have_stepped > self._every

    def start_next(self) -> None:
        self._expected = set(self._steps) or self._expected
        self._steps.clear()
        self._this_step.clear()
