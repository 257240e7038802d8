"""A server's status, for a terminal."""

from typing import Any

from rich import box, filesize
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

_WORKER_COLUMNS = ("worker", "via", "pushes", "per s", "stale", "max", "refused", "dropped", "contact")


def _text(value: str, style: str = "") -> Text:
    """Names come from clients: never markup, and never control codes."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in value), style)


def _age(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 120
        else f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )


def render(status: dict[str, Any], silence: float = 0.0) -> RenderableType:
    parts: list[RenderableType] = []
    if silence:
        parts.append(_text(f"no answer for {_age(silence)}; this is the last that was heard", "bold red"))
    for server in status["servers"]:
        age = server["checkpoint_age"]
        saved = (
            "not saving" if not server["dir"] else "no checkpoint yet" if age is None else f"checkpoint {_age(age)} ago"
        )
        parts.append(_text(f"{server['address']}  up {_age(server['uptime'])}  {saved}"))
        errors = dict.fromkeys([server["checkpoint_error"], *server.get("errors", ())])
        parts += [_text(error, "bold red") for error in errors if error]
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
    parts: list[RenderableType] = [Text.assemble(_text(name, "bold"), "  ", ", ".join(facts))]
    if missing := model["missing_shards"]:
        parts.append(_text(f"shards {missing} are not among these addresses", "bold red"))
    parts += [_table(*item) for item in model.get("tables", {}).items()]
    if model["counters"]:
        parts.append(_text("  ".join(f"{key} {count:,}" for key, count in model["counters"].items())))
    for key, metric in model["metrics"].items():
        window = min(metric["count"], 100)
        parts.append(_text(f"{key} {metric['last']:.5g}  (mean of the last {window}: {metric['mean']:.5g})"))
    return [*parts, _workers(model["workers"]) if model["workers"] else "no workers"]


def _table(name: str, table: dict[str, Any]) -> Text:
    most = f" of {table['max_rows']:,}" if table["max_rows"] else ""
    facts = [f"{table['rows']:,}{most} rows", filesize.decimal(table["bytes"])]
    facts += [f"{table['evictions']:,} evictions"] if table["max_rows"] else []
    facts += [f"{table['waiting']:,} ids waiting"] if table["waiting"] else []
    facts += [f"{table['drawn']:.0%} drawn"] if table["drawn"] < 1 else []
    return _text(f"table {name}  {', '.join(facts)}")


def _workers(workers: list[dict[str, Any]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for number, column in enumerate(_WORKER_COLUMNS):
        table.add_column(column, justify="left" if number < 2 else "right", no_wrap=number > 0)
    for worker in sorted(workers, key=lambda worker: worker["number"]):
        stale, contact = worker["staleness"], "waiting" if worker["waiting"] else f"{_age(worker['last_contact'])} ago"
        counts = (f"{worker[key]:,}" for key in ("rejected", "dropped"))
        table.add_row(
            _text(worker["label"]), worker["transport"], f"{worker['pushes']:,}", f"{worker['rate']:,.1f}",
            f"{stale['mean']:.1f}", f"{stale['max']:,}", *counts, contact,
            style="yellow" if worker["last_contact"] > 5 else None,
        )  # fmt: skip
    return table
