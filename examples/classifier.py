"""Tells three spirals apart. Run it with `hogwild run -n 2 examples/classifier.py`, or alone with python."""

import torch
from torch import nn

import hogwild


def spirals(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels, radius = torch.randint(3, (count,)), 0.2 + torch.rand(count)
    angle = 5 * radius + labels * 2 * torch.pi / 3 + 0.2 * torch.randn(count)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels


def main() -> None:
    torch.manual_seed(0)
    (inputs, labels), (test_inputs, test_labels) = spirals(20_000), spirals(2_000)
    mine = slice(hogwild.rank(), None, hogwild.workers())  # each worker takes its own part of the data
    inputs, labels = inputs[mine], labels[mine]

    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
    optimizer = hogwild.Adam(model.parameters(), lr=3e-3)  # was: torch.optim.Adam

    for epoch in range(1, 6):
        for batch in torch.randperm(len(inputs)).split(64):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs[batch]), labels[batch])
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            accuracy = (model(test_inputs).argmax(dim=1) == test_labels).float().mean()
        optimizer.report(loss=loss, accuracy=accuracy)
        print(f"epoch {epoch}: accuracy {accuracy:.3f} after {optimizer.version} pushes by all workers")


if __name__ == "__main__":
    main()
