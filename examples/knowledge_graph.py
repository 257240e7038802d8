"""ComplEx (Trouillon et al., 2016) predicts the missing links of a knowledge graph, with tables keyed by name.

    hogwild run -n 2 examples/knowledge_graph.py path/to/codex-s

The folder is CoDEx-S (Safavi and Koutra, 2020): train.txt, valid.txt and test.txt, with a head, a relation and a tail
on each line. The reciprocal relations and the N3 penalty are from Lacroix et al. (2018).

To choose settings, use --validate: it scores valid.txt and never opens test.txt. Its figure is lower, since the test's
true answers then count as wrong ones.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import hogwild

BATCH = 512


def read_triples(path: Path) -> Tensor:
    """The ids of each head, relation and tail. Each fact also comes reversed, so that a head is predicted as a tail."""
    try:
        facts = [line.split() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        names = [name for head, link, tail in facts for name in (head, link, tail, tail, f"{link} reversed", head)]
        if not names:
            raise ValueError("it is empty")
    except (OSError, ValueError) as error:
        print(f"{path} must be a UTF-8 file with a head, a relation and a tail on each line: {error}")
        raise SystemExit(2) from None
    return hogwild.hash_ids(names).view(-1, 3)


def n3(rows: Tensor) -> Tensor:
    """The sum of the cubed moduli of a row's complex numbers, averaged over the rows."""
    real, imaginary = rows.chunk(2, dim=1)
    return (real.square() + imaginary.square()).pow(1.5).sum(dim=1).mean()


class ComplEx(nn.Module):
    def __init__(self, size: int = 256) -> None:
        super().__init__()
        # A row holds the real parts, then the imaginary ones.
        self.entities = hogwild.KeyedEmbedding(size, std=0.01)
        self.relations = hogwild.KeyedEmbedding(size, std=0.01)

    def forward(self, triples: Tensor, entity_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each triple's score for every entity as its tail, the true tail's position among them, and the penalty."""
        heads, tails = (torch.searchsorted(entity_ids, triples[:, column].contiguous()) for column in (0, 2))
        entities, relation = self.entities(entity_ids), self.relations(triples[:, 1])
        head, tail = entities.index_select(0, heads), entities.index_select(0, tails)
        (a, b), (c, d) = head.chunk(2, dim=1), relation.chunk(2, dim=1)
        query = torch.cat([a * c - b * d, a * d + b * c], dim=1)  # (a + bi)(c + di)
        return query @ entities.T, tails, n3(head) + n3(relation) + n3(tail)


def filtered_mrr(scores: Tensor, tails: Tensor, triples: Tensor, known: Tensor, entity_ids: Tensor) -> float:
    """The mean of 1 / rank. Other true answers are left out of the ranking, and a tie counts against us."""
    ahead = scores >= scores.gather(1, tails[:, None])
    for row, (head, relation, _) in zip(ahead, triples, strict=True):
        answers = known[(known[:, 0] == head) & (known[:, 1] == relation), 2]
        row[torch.searchsorted(entity_ids, answers)] = False
    return (1 / (1 + ahead.sum(dim=1))).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pushes", type=int, default=3000, help="by all workers together")
    parser.add_argument("--validate", action="store_true", help="score on valid.txt instead of test.txt")
    args = parser.parse_args()

    files = ["train.txt", "valid.txt"] if args.validate else ["train.txt", "valid.txt", "test.txt"]
    splits = [read_triples(args.folder / file) for file in files]
    train, held_out, known = splits[0], splits[-1], torch.cat(splits)
    entity_ids = known[:, [0, 2]].unique()  # sorted; the graph is small enough to score them all at every step

    model = ComplEx()
    # Not row_wise: an accumulator for each element ranks clearly better here.
    with hogwild.Adagrad(model.parameters(), lr=0.1) as optimizer:
        for _ in optimizer.share(range(args.pushes)):
            scores, tails, penalty = model(train[torch.randint(len(train), (BATCH,))], entity_ids)
            optimizer.zero_grad()
            (nn.functional.cross_entropy(scores, tails) + 0.01 * penalty).backward()
            optimizer.step()
        with torch.no_grad():
            scores, tails, _ = model(held_out, entity_ids)
    print(f"filtered MRR: {filtered_mrr(scores, tails, held_out, known, entity_ids):.3f}")


if __name__ == "__main__":
    main()
