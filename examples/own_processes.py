"""Hand-written Hogwild, ported: a script that starts its own processes. Run it with python."""

import torch
import torch.multiprocessing as mp
from torch import nn

import hogwild

TRUE_WEIGHTS = torch.tensor([[1.0, -2.0, 3.0]])


def train(rank: int, address: str) -> None:  # was: train(rank, model, optimizer)
    torch.set_num_threads(1)
    model = nn.Linear(3, 1, bias=False)
    with hogwild.SGD(model.parameters(), lr=0.05, address=address) as optimizer:
        for _ in optimizer.share(range(600)):
            inputs = torch.randn(32, 3)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), inputs @ TRUE_WEIGHTS.T).backward()
            optimizer.step()


if __name__ == "__main__":
    model = nn.Linear(3, 1, bias=False)
    with hogwild.Server() as server:  # was: model.share_memory(), and an optimizer with shared state
        mp.spawn(train, args=(server.address,), nprocs=2)
        version = hogwild.pull(model, address=server.address)
    print(f"after {version} pushes:", [round(weight, 2) for weight in model.weight[0].tolist()])
