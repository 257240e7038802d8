"""Workers that take turns in one process, for what must hold under the optimizers and under `LocalSteps` alike."""

import torch
from support import shared_copy

import hogwild

KINDS = ["optimizer", "local steps"]


class Worker:
    """SGD, each step of which reaches the server. `session` is the hogwild optimizer, or the `LocalSteps`.

    Beside others, `LocalSteps` gives a step only a share of its size. So tests of both kinds read what the others
    have done from the server, and do not add it up.
    """

    def __init__(self, kind, model, at, staleness="plain", lr=1, momentum=0):
        self.model, self.at = model, at
        if kind == "optimizer":
            self.optimizer = self.session = hogwild.SGD(model, lr=lr, momentum=momentum, staleness=staleness, **at)
        else:
            self.optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=momentum)
            self.session = hogwild.LocalSteps(model, self.optimizer, every=1, **at)

    def step(self, gradient=0.0, times=1):
        """With the same gradient in every element that is not frozen."""
        for _ in range(times):
            for parameter in self.model.parameters():
                parameter.grad = torch.full_like(parameter, gradient) if parameter.requires_grad else None
            self.optimizer.step()

    def shared(self):
        return shared_copy(self.model, self.at)


def _assigned(parameter, change):
    change(values := parameter.detach().clone())
    parameter.data = values


def _through_numpy(parameter, change):
    change(values := parameter.detach().clone())
    parameter.detach().numpy()[...] = values.numpy()


# Each has `change` edit a parameter's values in place.
ROUTES = {
    "data": lambda parameter, change: change(parameter.data),
    "no_grad": torch.no_grad()(lambda parameter, change: change(parameter)),
    "detach": lambda parameter, change: change(parameter.detach()),
    "numpy": _through_numpy,
    "assigned": _assigned,
}
