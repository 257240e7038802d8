"""examples/recommend.py, in gunicorn's forked workers, beside examples/bpr.py."""

import contextlib
import json
import random
import subprocess
import sys
import urllib.error
import urllib.request

import pytest
from support import HOGWILD, ROOT, free_port, wait_until

pytestmark = [pytest.mark.integration, pytest.mark.timeout(600)]


@contextlib.contextmanager
def running(*command):
    with subprocess.Popen(list(map(str, command)), cwd=ROOT / "examples") as process:
        try:
            yield
        finally:
            process.terminate()
            process.wait(120)


def test_it_recommends_unseen_films_of_a_users_kind_as_training_goes_on(serve, tmp_path):
    def get(path):
        try:
            with urllib.request.urlopen(f"http://{bind}/{path}", timeout=60) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            return {"status": error.code}
        except OSError:
            return {}

    draw, server, bind = random.Random(0), serve(), f"127.0.0.1:{free_port()}"
    seen = {user: draw.sample(range(100 * (user % 2), 100 * (user % 2) + 40), 20) for user in range(60)}
    lines = (f"{user},{film}" for user, films in seen.items() for film in films)
    (ratings := tmp_path / "ratings.csv").write_text("\n".join(["userId,movieId", *lines]))
    app = f"recommend:make_app({str(ratings)!r}, {server.address!r})"
    with running(sys.executable, "-m", "gunicorn", "--preload", "--workers=2", "--bind", bind, app):
        with running(*HOGWILD, "run", "-n", 1, "--address", server.address, "bpr.py", ratings, "--pushes", 10**7):
            first = wait_until(lambda: get("recommend/3").get("version"), 180)
            wait_until(lambda: get("health")["version"] > first + 500, 180)
        server.stop()
        films = get("recommend/3?count=5")["movies"]
        assert len(films) == 5 and min(films) >= 100 and set(films).isdisjoint(seen[3])
        assert (get("recommend/999"), get("recommend/3?count=0")) == ({"status": 404}, {"status": 400})
