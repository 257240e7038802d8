"""A3C's steps a second with two workers against one, over each transport."""

import argparse
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from a3c_common import HOGWILD, OURS, new_figure, print_header, print_row, read_curve, save

TRANSPORTS = ("auto", "wire")
WARM_UP_SECONDS = 2.0


def steps_per_second(env: str, transport: str, workers: int, seconds: float) -> float:
    """The rate over a stretch that begins once every worker has had time to join."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = ["--env", env, "--transport", transport, "--workers", str(workers), "--steps", "1e12", "--dir", name]
        with subprocess.Popen([HOGWILD, "a3c", *flags], stdout=subprocess.DEVNULL) as run:
            try:
                while not (folder / "progress.csv").exists():
                    if run.poll() is not None:
                        raise SystemExit(f"hogwild a3c failed over {transport}")
                    time.sleep(0.1)
                time.sleep(WARM_UP_SECONDS + seconds)
                rows = read_curve(folder)
            finally:
                run.send_signal(signal.SIGTERM)
    first = next(row for row in rows if row["seconds"] >= rows[0]["seconds"] + WARM_UP_SECONDS)
    return (rows[-1]["steps"] - first["steps"]) / (rows[-1]["seconds"] - first["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=20, help="length of each measurement")
    args = parser.parse_args()

    rates: dict[tuple[str, int], list[float]] = {(way, workers): [] for way in TRANSPORTS for workers in (1, 2)}
    for _ in range(args.repeats):  # the outer loop, so that a slow spell does not fall on one case
        for (transport, workers), measured in rates.items():
            measured.append(steps_per_second(args.env, transport, workers, args.seconds))

    print(f"Steps a second on {args.env}: the median and range of {args.repeats} runs of {args.seconds:g} s.\n")
    print_header("transport", "one worker", "two workers", "ratio")
    for transport in TRANSPORTS:
        one, two = rates[transport, 1], rates[transport, 2]
        cells = [f"{median(runs):,.0f} ({min(runs):,.0f} to {max(runs):,.0f})" for runs in (one, two)]
        print_row(f"`{transport}`", *cells, f"{median(two) / median(one):.2f}×")

    figure, (panel,) = new_figure()
    for workers, label, alpha in ((1, "one worker", 0.45), (2, "two workers", 1.0)):
        places = [index + 0.4 * (workers - 1.5) for index in range(len(TRANSPORTS))]
        heights = [median(rates[transport, workers]) for transport in TRANSPORTS]
        panel.bar(places, heights, 0.38, color=OURS, alpha=alpha, label=label)
    panel.set_xticks(range(len(TRANSPORTS)), TRANSPORTS)
    panel.set(title=args.env, ylabel="steps a second")
    figure.legend(loc="outside right upper")
    save(figure, "scaling")


if __name__ == "__main__":
    main()
