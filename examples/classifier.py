"""Tells three spirals apart. Run it with `hogwild run -n 2 examples/classifier.py`, or alone with python."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hogwild


def spirals(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels, radius = torch.randint(3, (count,)), 0.2 + torch.rand(count)
    angle = 5 * radius + labels * 2 * torch.pi / 3 + 0.2 * torch.randn(count)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels


def main() -> None:
    torch.manual_seed(0)
    (inputs, labels), (test_inputs, test_labels) = spirals(20_000), spirals(2_000)
    loader = DataLoader(TensorDataset(inputs, labels), batch_size=64, shuffle=True)

    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
    optimizer = hogwild.Adam(model.parameters(), lr=3e-3)  # was: torch.optim.Adam
    loader = optimizer.share(loader)  # new: the workers divide each epoch among themselves

    for epoch in range(1, 6):
        for batch, answers in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(batch), answers)
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            accuracy = (model(test_inputs).argmax(dim=1) == test_labels).float().mean()
        optimizer.report(loss=loss, accuracy=accuracy)
        print(f"epoch {epoch}: accuracy {accuracy:.3f} after {optimizer.version} pushes by all workers")


if __name__ == "__main__":
    main()
