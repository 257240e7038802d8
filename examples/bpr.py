"""A BPR recommender (Rendle et al., 2009) whose tables live on the server, keyed by the file's own ids.

    hogwild run -n 2 examples/bpr.py path/to/ratings.csv

The file is MovieLens's ratings.csv (GroupLens; Harper and Konstan, 2015). Every tenth rating is held out for the test.
To choose settings, use --validate: it drops those ratings, and holds out every tenth of the rest.
"""

import argparse
import csv

import torch
from torch import Tensor, nn

import hogwild

BATCH, NEGATIVES = 512, 512


def read_ratings(path: str) -> Tensor:
    """Each rating's userId and movieId."""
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
    return pairs


class Recommender(nn.Module):
    def __init__(self, size: int = 64) -> None:
        super().__init__()
        self.users = hogwild.KeyedEmbedding(size, std=0.01)
        self.movies = hogwild.KeyedEmbedding(size, std=0.01)

    def forward(self, user_ids: Tensor, liked_ids: Tensor, other_ids: Tensor, seen: Tensor) -> Tensor:
        """The loss for ranking each user's liked movie above the others, leaving out those that the user has `seen`."""
        users = self.users(user_ids)
        liked, others = self.movies(torch.cat([liked_ids, other_ids])).split([len(liked_ids), len(other_ids)])
        # The batch shares its negatives, so one product scores them all.
        margins = (users @ others.T - (users * liked).sum(dim=1, keepdim=True)).masked_fill(seen, -1e4)
        # Most of them already rank low and teach little, so the weight goes to those that rank high.
        weights = (3 * margins.detach()).softmax(dim=1)
        size = users.square().sum() + liked.square().sum() + others.square().sum()
        return (weights * nn.functional.softplus(margins)).sum() + 0.03 * size


def precision_at_10(ranking: Tensor, seen: Tensor, held_out: Tensor) -> float:
    """Of each user's first 10 unseen movies, averaged over the users who have a held-out rating."""
    unseen = ~seen.gather(1, ranking)
    hits = held_out.gather(1, ranking) & unseen & (unseen.cumsum(dim=1) <= 10)
    return hits[held_out.any(dim=1)].sum(dim=1).float().mean().item() / 10


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("ratings")
    parser.add_argument("--pushes", type=int, default=4000, help="by all workers together")
    parser.add_argument("--validate", action="store_true", help="score on a tenth of the training ratings")
    args = parser.parse_args()

    pairs = read_ratings(args.ratings)
    if args.validate:
        pairs = pairs[torch.arange(len(pairs)) % 10 != 9]
        if len(pairs) < 10:
            parser.error(f"{args.ratings} needs at least 11 ratings for --validate")
    # The tables take the ids as they are. Only the masks of who rated what need positions.
    (user_ids, users), (movie_ids, movies) = (ids.unique(return_inverse=True) for ids in pairs.T)
    seen, held_out = torch.zeros(2, len(user_ids), len(movie_ids), dtype=torch.bool)
    is_held_out = torch.arange(len(pairs)) % 10 == 9
    held_out[users[is_held_out], movies[is_held_out]] = True
    users, movies = users[~is_held_out], movies[~is_held_out]
    seen[users, movies] = True
    catalogue = movies.unique()
    chances = 1 / users.bincount()[users]  # the metric counts all users alike, so draw them all equally often

    model = Recommender()
    with hogwild.Adagrad(model.parameters(), lr=0.05, row_wise=True) as optimizer:
        for _ in optimizer.share(range(args.pushes)):
            batch = chances.multinomial(BATCH, replacement=True)
            user, liked, others = users[batch], movies[batch], catalogue[torch.randint(len(catalogue), (NEGATIVES,))]
            optimizer.zero_grad()
            model(user_ids[user], movie_ids[liked], movie_ids[others], seen[:, others][user]).backward()
            optimizer.step()
        with torch.no_grad():
            _, best_ids = model.movies.topk(model.users(user_ids), 10, exclude=[movie_ids[each] for each in seen])

    precision = precision_at_10(torch.searchsorted(movie_ids, best_ids), seen, held_out)
    popularity = precision_at_10(seen.sum(dim=0).argsort(descending=True).expand_as(seen), seen, held_out)
    print(f"precision@10: {precision:.3f} (by popularity: {popularity:.3f})")


if __name__ == "__main__":
    main()
