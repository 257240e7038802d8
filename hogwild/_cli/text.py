"""Names and times, as the commands show them."""

from rich.text import Text


def literal(value: str, style: str = "") -> Text:
    """Names come from clients: never markup, and never control codes."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in value), style)


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
