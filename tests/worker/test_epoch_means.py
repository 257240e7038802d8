"""A worker that has had only some of an epoch's batches still works out a mean."""

import collections
import itertools
import math
import runpy
import textwrap
import types

import numpy as np
import pytest
import torch
from sharing import Clerk
from torch.utils.data import DataLoader

import hogwild

pytestmark = pytest.mark.filterwarnings("ignore:.*go on from")

SAMPLES, SIZE, TAKEN = 37, 4, 6  # so this worker has samples 24 to 36, and the last batch is short
OF_BATCHES, OF_SAMPLES = np.mean([25.5, 29.5, 33.5, 36]), 30


@pytest.fixture
def run(at, tmp_path):
    def run(before, body, after, data=None, taken=TAKEN, in_function=True, head="for x in loader", **more):
        dataset = torch.arange(SAMPLES)
        data = data or DataLoader(dataset, SIZE)
        with (first := Clerk(at)).optimizer:
            for _ in zip(range(taken), batches := iter(first.optimizer.share(data)), strict=False):
                first.enter(0)
            batches.close()
        lines = [f"{head}:", "    clerk.enter(0)", "    loss = torch.as_tensor(x).float().mean()"]
        text = "\n".join([*lines, textwrap.indent(body, "    "), after])
        text = f"{before}\n{textwrap.indent(text, more.get('indent', ''))}"
        if in_function:
            caller = more.get("caller", "mean = train()")
            text = f"def train():\n{textwrap.indent(text, '    ')}\n    return mean\n{caller}"
        (tmp_path / "script.py").write_text(text)
        with (clerk := Clerk(at)).optimizer:
            known = {"clerk": clerk, "loader": clerk.optimizer.share(data), "dataset": dataset}
            known |= {"torch": torch, "np": np, "math": math, "collections": collections, "passed_on": passed_on}
            known |= {"itertools": itertools, "endless": endless}
            return runpy.run_path(str(tmp_path / "script.py"), known | {"self": types.SimpleNamespace()})["mean"]

    return run


def passed_on(batches):
    yield from batches


def endless(batches):
    while True:
        yield from batches


BY_BATCH = [
    ("total = 0", "total += loss.item()", "mean = total / len(loader)"),
    ("total = 0", "total += loss.detach()", "mean = total.item() / len(loader)"),
    ("total = torch.zeros(())", "total += loss", "total /= len(loader)\nmean = total.item()"),
    ("total = 0", "total = total + loss.item()", "steps = len(loader)\nmean = math.log(math.exp(total / steps))"),
    ("total, n = 0, len(loader)", "total += loss.item()", "copy = float(total)\nmean = copy / max(n, 1)"),
    ("mean = 0", "mean += loss.item() / len(loader)", ""),
    ("self.total = 0", "self.total += loss.item()", "mean = self.total / len(loader)"),
    ("total = 1000", "total += loss.item()", "mean = total / len(loader) - 100"),
    ("total = np.zeros(2)", "total[1] += loss.item()", "mean = total[1] / 10"),
    ("sums = {}", "sums['a'] = sums.get('a', 0) + loss.item()", "mean = sums['a'] / len(loader)"),
    (
        "sums = collections.defaultdict(float)",
        "for key in 'ab':\n    sums[key] += loss.item()",
        "mean = {key: each / len(loader) for key, each in sums.items()}['b']",
    ),
    (
        "total = 0",
        "total += loss.item()",
        "mean = total / len(loader)\ntotal = n = 0\nfor _ in 'ab':\n    total += 1\n    n += 1\ntotal / n",
    ),
    ("total = torch.zeros(())", "total.add_(loss)", "mean = total.item() / len(loader)"),
    ("by_epoch = [5.0, 0.0]", "by_epoch[1] += loss.item()", "mean = by_epoch[1] / len(loader) + by_epoch[0] - 5"),
    ("total = n = 0", "total += loss.item()\nn += 1", "total / len(loader)\nmean = total / n"),
    ("total = n = 0", "total += loss.item()\nn += 1", "n / len(loader)\nmean = total / n"),
    (
        "total = n = seen = 0",
        "total += loss.item()\nn += 1\nseen += len(x)",
        "seen / len(dataset)\nmean = total / n",
    ),
    # These need no help.
    ("total = n = 0", "total += loss.item()\nn += 1", "mean = total / n"),
    ("total = n = 0", "total += loss.item()\nn += 1", "n / 1e6, total / 60\nmean = total / n"),
    ("losses = []", "losses.append(loss.item())", "mean = sum(losses) / len(losses)"),
    ("total = n = 0", "total += loss.item()\nn += 1", "mean = total / n\nmean / len(dataset)"),
]
BY_SAMPLE = [
    ("total = 0", "total += loss.item() * len(x)", "mean = total / len(loader.dataset)"),
    ("total = 0", "total += x.sum()", "mean = 1.0 * total.double() / len(dataset)\nassert total.dtype == torch.long"),
    ("total, sizes = 0, {'a': 37}", "total += int(x.sum())", "mean = total / sizes['a']\nassert type(total) is int"),
    ("total = 0", "total += int(x.sum())", "mean = total / 37"),
    ("total, ids = 0, []", "total += int(x.sum())\nids.extend(x)", "mean = total / len(ids)"),
    (
        "total, ids, seen = 0, [], 0",
        "total += int(x.sum())\nids.extend(x)\nseen += len(x)",
        "seen / len(dataset)\nmean = total / len(ids)",
    ),
    ("total = n = 0", "total += int(x.sum())\nn += len(x)", "total / len(dataset)\nmean = divmod(total, n)[0]"),
]


@pytest.mark.parametrize("script", BY_BATCH + BY_SAMPLE, ids=" ".join)
def test_a_sum_that_is_divided_by_the_size_of_the_data_gives_this_workers_mean(run, script):
    assert run(*script) == pytest.approx(OF_BATCHES if script in BY_BATCH else OF_SAMPLES)


@pytest.mark.parametrize("head", ["for i, x in enumerate(loader)", "for x in passed_on(loader)"])
@pytest.mark.parametrize("in_function", [True, False])
def test_wherever_the_loop_is(run, head, in_function):
    assert run(*BY_BATCH[0], head=head, in_function=in_function) == pytest.approx(OF_BATCHES)


@pytest.mark.parametrize(
    ("data", "term"), [(range(0, SAMPLES, SIZE), "dataset[x : x + 4]"), (torch.arange(SAMPLES).split(SIZE), "x")]
)
def test_with_batches_that_the_script_cuts_itself(run, data, term):
    assert run("total = 0", f"total += {term}.sum().item()", "mean = total / len(dataset)", data) == OF_SAMPLES


@pytest.mark.parametrize("batches", ["endless(loader)", "itertools.chain.from_iterable(itertools.repeat(loader))"])
def test_a_loop_that_counts_its_own_steps_through_several_epochs_is_left_alone(run, batches):
    head = f"for x in itertools.islice({batches}, steps)"
    assert run("total, steps = 0, 20", "total += 1", "mean = total / steps", head=head) == 1


def test_a_worker_that_has_every_batch_keeps_its_sum(run):
    assert run("total = 0", "total += x.sum().item()", "total / len(loader)\nmean = total", taken=0) == 666


@pytest.mark.parametrize(
    ("body", "after", "value"),
    [
        ("total += 1", "", 4),
        ("total += 0.5 * (1 - total)", "total / len(dataset)", 15 / 16),
        ("total += 1", "(total > 0) / len(dataset)", 4),
        ("total += 1\nif total == 3:\n    total = 0", "total / len(dataset)", 1),
    ],
)
def test_other_variables_are_left_alone(run, body, after, value):
    assert run("total = 0", body, f"{after}\nmean = total") == value


@pytest.mark.parametrize(
    "script",
    [
        ("total = []", "total.append(loss.item())", "mean = sum(total) / len(loader)"),
        ("total = []", "total.append(loss[None])", "mean = torch.cat(total).sum().item() / len(loader)"),
        ("total = 0", "total += loss.item()", "mean = total / (i + 1), total / len(loader)"),
        ("total = 0", "total += loss.item()", "total / len(loader)\nreturn total, i + 1"),
    ],
    ids=" ".join,
)
def test_a_sum_that_cannot_be_scaled_is_an_error(run, script):
    with pytest.raises(hogwild.HogwildError, match="divides `total` by the size of the data, 10"):
        run(*script, head="for i, x in enumerate(loader)")


def test_so_is_a_meters(run):
    with pytest.raises(hogwild.HogwildError, match=r"divides `self\.sum`"):
        run("self.update, self.sum = print, 1", "self.update(loss, 4)", "mean = self.sum / len(dataset)")


@pytest.mark.parametrize("losses", ["[clerk.enter(0) or 1 for x in loader]", "(clerk.enter(0) or 1 for x in loader)"])
def test_so_is_a_comprehensions(run, losses):
    with pytest.raises(hogwild.HogwildError, match="Divide it by its own length"):
        run(f"mean = sum({losses}) / len(loader)", "", "", head="for x in ()")


@pytest.mark.parametrize(
    ("returned", "caller"),
    [
        ("total", "mean = train() / len(dataset)"),
        ("n, total", "n, summed = train()\nmean = summed / len(loader.sampler)"),
        ("n, total", "n, summed = train()\nmean = summed / n"),
        ("n, total", "n = 99\nn, summed = train()\nsummed / 37\nmean = summed / n"),
    ],
)
def test_the_caller_may_divide(run, returned, caller):
    assert run("total = n = 0", "total += int(x.sum())\nn += len(x)", f"return {returned}", caller=caller) == OF_SAMPLES


def test_a_count_that_spans_the_epochs_or_is_an_index_stays_the_workers_own(run):
    before, body = "steps = 0\nfor epoch in 'a':\n    total = rows = 0", "total += 1\nrows += 1\nsteps += 1"
    after = "total / len(loader), dataset[:rows]\nmean = total, rows, steps"
    assert run(before, body, after, indent="    ") == (10, 4, 4)
