"""A BPR recommender (Rendle et al., 2009) whose tables live on the server.

    hogwild run -n 2 examples/bpr.py path/to/ratings.csv

The file is MovieLens's ratings.csv (GroupLens; Harper and Konstan, 2015). Every tenth rating is held out.
"""

import argparse
import csv

import torch
from torch import Tensor, nn

import hogwild


def read_ratings(path: str) -> tuple[Tensor, Tensor]:
    """Each rating's user and movie, numbered from 0."""
    try:
        with open(path, newline="", encoding="utf-8-sig") as file:
            rows = [row for row in csv.DictReader(file) if any(row.values())]
        pairs = torch.tensor([(int(row["userId"]), int(row["movieId"])) for row in rows]).view(len(rows), 2)
    except (OSError, KeyError, TypeError, ValueError) as error:
        print(f"{path} must be a UTF-8, comma-separated file with the columns userId and movieId: {error!r}")
        raise SystemExit(2) from None
    if len(pairs[:, 1].unique()) < 10:
        print(f"{path} needs ratings of at least 10 movies, to hold one rating out and to rank the best 10")
        raise SystemExit(2)
    return pairs[:, 0].unique(return_inverse=True)[1], pairs[:, 1].unique(return_inverse=True)[1]


class Recommender(nn.Module):
    def __init__(self, users: int, movies: int, size: int = 64) -> None:
        super().__init__()
        self.users = hogwild.Embedding(users, size, std=0.01)
        self.movies = hogwild.Embedding(movies, size, std=0.01)


def precision_at_10(scores: Tensor, seen: Tensor, held_out: Tensor) -> float:
    """Averaged over the users who have a held-out rating."""
    best = scores.masked_fill(seen, -torch.inf).topk(10).indices
    return held_out.gather(1, best)[held_out.any(dim=1)].float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("ratings")
    parser.add_argument("--pushes", type=int, default=2000, help="by all workers together")
    args = parser.parse_args()

    users, movies = read_ratings(args.ratings)
    shape, is_test = (int(users.max()) + 1, int(movies.max()) + 1), torch.arange(len(users)) % 10 == 9
    seen, held_out = torch.zeros(2, *shape, dtype=torch.bool)
    held_out[users[is_test], movies[is_test]] = True
    users, movies = users[~is_test], movies[~is_test]
    seen[users, movies] = True

    model = Recommender(*shape)
    with hogwild.Adagrad(model, lr=0.1, staleness="auto") as optimizer:
        while optimizer.version < args.pushes:
            batch, others = torch.randint(len(users), (2048,)), torch.randint(shape[1], (2048,))
            user, (liked, other) = model.users(users[batch]), model.movies(torch.stack([movies[batch], others]))
            ranking = nn.functional.softplus((user * (other - liked)).sum(dim=1)) * ~seen[users[batch], others]
            size = user.square().sum() + liked.square().sum() + other.square().sum()
            optimizer.zero_grad()
            (ranking.sum() + 0.01 * size).backward()
            optimizer.step()
        with torch.no_grad():
            scores = model.users(torch.arange(shape[0])) @ model.movies(torch.arange(shape[1])).T
    popularity = precision_at_10(seen.sum(dim=0).float().expand(shape), seen, held_out)
    print(f"precision@10: {precision_at_10(scores, seen, held_out):.3f} (by popularity: {popularity:.3f})")


if __name__ == "__main__":
    main()
