"""An HTTP service that recommends films from examples/bpr.py's run, while that is still training.

    hogwild run -n 2 --bind 127.0.0.1:5555 examples/bpr.py path/to/ratings.csv --pushes 100000
    python examples/recommend.py path/to/ratings.csv --address 127.0.0.1:5555
    curl 'localhost:8000/recommend/42?count=5'

It needs Flask. For several processes, run gunicorn with --preload 'recommend:make_app("ratings.csv", "HOST:PORT")'.
"""

import argparse

import flask
import torch
from bpr import Recommender, read_ratings

import hogwild

MOST_FILMS, STALE_SECONDS = 100, 60


def make_app(ratings: str, address: str | None = None) -> flask.Flask:
    users, movies = read_ratings(ratings).T.numpy()
    app, reader = flask.Flask(__name__), hogwild.Reader(Recommender(), address)

    @app.get("/recommend/<int(max=9223372036854775807):user>")
    def recommend(user: int) -> tuple[dict[str, object], int]:
        count, ids = flask.request.args.get("count", 10, type=int), torch.tensor([user])
        if not 1 <= count <= MOST_FILMS:
            return {"error": f"count must be from 1 to {MOST_FILMS}"}, 400
        with reader.model() as model:
            if not model.users.contains(ids).item():
                return {"error": f"user {user} has not been trained on"}, 404
            scores, films = model.movies.topk(model.users(ids), count, exclude=[movies[users == user]])
            return {"movies": films[scores.isfinite()].tolist(), "version": reader.version}, 200

    @app.get("/health")
    def health() -> dict[str, object]:
        """Old weights are still worth serving, so this only reports them."""
        return {"version": reader.version, "age": reader.age, "is_stale": reader.age > STALE_SECONDS}

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("ratings")
    parser.add_argument("--address", help="the run's server (default: HOGWILD_ADDRESS)")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    make_app(args.ratings, args.address).run("127.0.0.1", args.port)
