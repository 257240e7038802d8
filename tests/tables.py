"""Plain oracles for the tables that live on the servers."""

import torch
from support import model_status
from torch import nn

EXTREMES = [0, -1, 1, -(2**63), 2**63 - 1, 2**32, 2**32 + 1, -(2**32), 1 << 62, 1 << 40, 2 << 40]


def any_ids(count, seed=0):
    """Distinct, with the extremes among them."""
    drawn = torch.randint(-(2**63), 2**63 - 1, (count,), generator=torch.Generator().manual_seed(seed))
    return torch.cat([torch.tensor(EXTREMES), drawn])[:count] if seed == 0 else drawn


def rows_of(table, ids):
    """Without seeing them."""
    training = table.training
    with torch.no_grad():
        rows = table.eval()(ids[:, None] if hasattr(table, "mode") else ids)
    table.train(training)
    return rows


def see(table, ids):
    with torch.enable_grad():
        return table(ids[:, None] if hasattr(table, "mode") else ids).detach()


def torch_twin(table, rows, sparse=True):
    if hasattr(table, "mode"):
        options = {"mode": table.mode, "include_last_offset": table.include_last_offset}
        options["sparse"] = sparse and table.mode != "max"
        return nn.EmbeddingBag.from_pretrained(rows.clone(), freeze=False, padding_idx=table.padding_idx, **options)
    return nn.Embedding.from_pretrained(rows.clone(), freeze=False, padding_idx=table.padding_idx, sparse=sparse)


def table_status(at, name="weight"):
    return model_status(at)["tables"][name]


class RowWiseAdagrad(torch.optim.Optimizer):
    def __init__(self, params, lr, lr_decay=0, weight_decay=0, initial_accumulator_value=0, eps=1e-10, maximize=False):
        super().__init__(params, {})
        self.options = lr, lr_decay, weight_decay, initial_accumulator_value, eps, -1 if maximize else 1

    @torch.no_grad()
    def step(self):
        lr, lr_decay, weight_decay, first, eps, sign = self.options
        for parameter in (each for each in self.param_groups[0]["params"] if each.grad is not None):
            weights, state = parameter.view(len(parameter) if parameter.dim() else 1, -1), self.state[parameter]
            sums = state.setdefault("sum", torch.full((len(weights),), first, dtype=weights.dtype))
            rate, state["step"] = lr / (1 + state.get("step", 0) * lr_decay), state.get("step", 0) + 1
            named = parameter.grad.coalesce().indices()[0] if parameter.grad.is_sparse else slice(None)
            g = sign * parameter.grad.to_dense().view_as(weights)[named] + weight_decay * weights[named]
            sums[named] += g.square().mean(1)
            weights[named] -= rate * g / (sums[named].sqrt() + eps)[:, None]
