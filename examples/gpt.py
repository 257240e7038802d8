"""Trains a small GPT on a text file, exchanging weights only every 25 steps. Run it alone with python, or as

hogwild run -n 4 examples/gpt.py plays.txt
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import hogwild

CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 32, 64, 4, 2, 8
HELD_OUT = 512  # passages, at most


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH, bias=False),
            nn.ReLU(),
            nn.Linear(4 * WIDTH, WIDTH, bias=False),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(hidden)).unflatten(2, (3 * HEADS, -1)).transpose(1, 2).chunk(3, dim=1)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class GPT(nn.Module):
    def __init__(self, characters: int) -> None:
        super().__init__()
        self.characters, self.positions = nn.Embedding(characters, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, characters, bias=False)
        for embedding in (self.characters, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)  # torch's 1.0 would drown what the blocks add

    def forward(self, passages: Tensor) -> Tensor:
        """The loss in predicting each character from those before it."""
        hidden = self.blocks(self.characters(passages[:, :-1]) + self.positions.weight)
        return functional.cross_entropy(self.head(self.norm(hidden)).flatten(0, 1), passages[:, 1:].flatten())


class Text:
    """A file's bytes, numbered. The last tenth is held out."""

    def __init__(self, path: Path) -> None:
        alphabet, text = torch.tensor(list(path.read_bytes())).unique(return_inverse=True)
        if len(text) < (least := 10 * (CONTEXT + 1)):
            raise SystemExit(f"{path} has {len(text)} bytes, and needs at least {least}")
        self.characters, split = len(alphabet), len(text) * 9 // 10
        self._training = text[:split].unfold(0, CONTEXT + 1, 1)
        self.held_out = text[split:].unfold(0, CONTEXT + 1, max(CONTEXT, (len(text) - split) // HELD_OUT))[:HELD_OUT]

    def batch(self, generator: torch.Generator | None = None) -> Tensor:
        return self._training[torch.randint(len(self._training), (BATCH,), generator=generator)]


def adamw(model: GPT, lr: float = 4e-3) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr, fused=True)


def muon_with_adamw(model: GPT) -> list[torch.optim.Optimizer]:
    """Muon is for the hidden layers' matrices only."""
    matrices = [parameter for parameter in model.blocks.parameters() if parameter.ndim == 2]
    others = [parameter for parameter in model.parameters() if all(parameter is not each for each in matrices)]
    return [torch.optim.Muon(matrices, lr=0.01), torch.optim.AdamW(others, lr=4e-3)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("--steps", type=int, default=4000, help="by all workers together")
    parser.add_argument("--optimizer", choices=["muon", "adamw"], default="muon", help="Muon with AdamW, or AdamW")
    parser.add_argument("--compress", choices=["int8"], help="for slow links: a quarter of the bytes")
    parser.add_argument("--overlap", action="store_true", help="go on training during each exchange")
    args = parser.parse_args()

    torch.set_num_threads(1)  # the model is too small to gain from more
    torch.manual_seed(0)
    text = Text(args.text)
    model = GPT(text.characters)
    optimizers = muon_with_adamw(model) if args.optimizer == "muon" else [adamw(model)]

    with hogwild.LocalSteps(model, optimizers, every=25, overlap=args.overlap, compress=args.compress) as local:
        for step in local.share(range(1, args.steps + 1)):
            model.zero_grad()
            loss = model(text.batch())
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
            if step % 200 == 0:
                local.report(loss=loss)
                print(f"step {step}: loss {loss.item():.3f}")
    with torch.no_grad():
        print(f"held-out loss {model(text.held_out):.3f} after {local.version} exchanges by all workers")


if __name__ == "__main__":
    main()
