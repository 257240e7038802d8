"""A server's status, for a terminal."""

from collections.abc import Iterable, Iterator
from typing import Any

from rich import box, filesize
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from hogwild._cli.progress import with_bar
from hogwild._cli.text import duration, literal

_WORKER_COLUMNS = ("via", "pushes", "per s", "stale", "max", "refused", "dropped", "contact")
_FIGURES_ACROSS = 3  # so that a table fits a terminal


def render(status: dict[str, Any], silence: float = 0.0) -> RenderableType:
    parts: list[RenderableType] = []
    if silence:
        parts.append(literal(f"no answer for {duration(silence)}; this is the last that was heard", "bold red"))
    for server in status["servers"]:
        age = server["checkpoint_age"]
        saved = (
            "not saving"
            if not server["dir"]
            else "no checkpoint yet"
            if age is None
            else f"checkpoint {duration(age)} ago"
        )
        parts.append(literal(f"{server['address']}  up {duration(server['uptime'])}  {saved}"))
        errors = dict.fromkeys([server["checkpoint_error"], *server.get("errors", ())])
        parts += [literal(error, "bold red") for error in errors if error]
    for name, model in status["models"].items():
        parts += ["", *_model(name, model)]
    if not status["models"]:
        parts.append("no models yet")
    return Group(*parts)


def _model(name: str, model: dict[str, Any]) -> list[RenderableType]:
    facts = [model["rule"], f"{model['parameters']:,} parameters", f"version {model['version']:,}"]
    staleness = model["staleness"]
    pace = f" ({staleness['workers']:.1f} pushing, lr × {staleness['rate']:.2g})" if "rate" in staleness else ""
    facts.append(f"staleness {staleness['policy']}{pace}")
    facts += [f"{len(model['shards'])} shards"] if model["shards"] else []
    facts += [
        f"{model[key]:,} {word}"
        for key, word in (("rejected", "refused"), ("dropped", "dropped"), ("partial", "partial"))
        if model[key]
    ]
    facts += ["stopped"] if model["stopped"] else []
    parts: list[RenderableType] = [Text.assemble(literal(name, "bold"), "  ", ", ".join(facts))]
    if missing := model["missing_shards"]:
        parts.append(literal(f"shards {missing} are not among these addresses", "bold red"))
    if progress := model["progress"]:
        parts.append(with_bar(progress))
    if staleness["level"]:
        parts.append(literal("the workers have unlike data, so the fast ones are kept level with the slow"))
    parts += [_table(*item) for item in model.get("tables", {}).items()]
    if behind := model["tables_behind"]:
        parts.append(literal(f"the version counts {behind:,} pushes that the tables lost with a machine"))
    if model["counters"]:
        parts.append(literal("  ".join(f"{key} {count:,}" for key, count in model["counters"].items())))
    for key, metric in model["metrics"].items():
        window = min(metric["count"], 100)
        parts.append(literal(f"{key} {metric['last']:.5g}  (mean of the last {window}: {metric['mean']:.5g})"))
    parts += map(_reader, sorted(model["readers"], key=lambda reader: reader["label"]))
    workers = sorted(model["workers"], key=lambda worker: worker["number"])
    return [*parts, _workers(workers), *_workers_figures(workers)] if workers else [*parts, "no workers"]


def _table(name: str, table: dict[str, Any]) -> Text:
    most = f" of {table['max_rows']:,}" if table["max_rows"] else ""
    facts = [f"{table['rows']:,}{most} rows", filesize.decimal(table["bytes"])]
    facts += [f"{table['evictions']:,} evictions"] if table["max_rows"] else []
    facts += [f"{table['waiting']:,} ids waiting"] if table["waiting"] else []
    facts += [] if table["unknown"] is None else [f"{table['unknown']:.1%} of recent ids unknown"]
    facts += [f"{table['turned_away']:,} ids turned away"] if table["turned_away"] else []
    facts += [f"{table['drawn']:.0%} drawn"] if table["drawn"] < 1 else []
    return literal(f"table {name}  {', '.join(facts)}")


def _reader(reader: dict[str, Any]) -> Text:
    pin = "" if reader["checkpoint"] is None else f"pinned to {reader['checkpoint']}, "
    lag = f"{reader['lag']:,} pushes behind, refreshed {duration(reader['age'])} ago"
    return literal(f"reader {reader['label']}  {pin}version {reader['version']:,}, {lag}")


def _worker_table(columns: Iterable[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("worker")
    for column in columns:
        table.add_column(literal(column), justify="left" if column == "via" else "right", no_wrap=True)
    return table


def _name(worker: dict[str, Any]) -> Text:
    return literal(f"{worker['number']} {worker['label']}")


def _workers(workers: list[dict[str, Any]]) -> Table:
    table = _worker_table(_WORKER_COLUMNS)
    for worker in workers:
        stale = worker["staleness"]
        contact = "waiting" if worker["waiting"] else f"{duration(worker['last_contact'])} ago"
        counts = (f"{worker[key]:,}" for key in ("rejected", "dropped"))
        table.add_row(
            _name(worker), worker["transport"], f"{worker['pushes']:,}", f"{worker['rate']:,.1f}",
            f"{stale['mean']:.1f}", f"{stale['max']:,}", *counts, contact,
            style="yellow" if worker["last_contact"] > 5 else None,
        )  # fmt: skip
    return table


def _workers_figures(workers: list[dict[str, Any]]) -> Iterator[RenderableType]:
    """Each figure is a column, in which a bad worker stands out."""
    norms = ["" if (norm := worker["gradient_norm"]) is None else f"{norm:.4g}" for worker in workers]
    columns = [("gradient norm", norms)] if any(norms) else []
    for name in dict.fromkeys(name for worker in workers for name in worker["metrics"]):
        metrics = (worker["metrics"].get(name) for worker in workers)
        columns.append((name, [f"{each['last']:.4g} ({each['mean']:.4g})" if each else "" for each in metrics]))
    for first in range(0, len(columns), _FIGURES_ACROSS):
        names, cells = zip(*columns[first : first + _FIGURES_ACROSS], strict=True)
        table = _worker_table(names)
        for worker, *row in zip(workers, *cells, strict=True):
            table.add_row(_name(worker), *row)
        yield from ("", table)
