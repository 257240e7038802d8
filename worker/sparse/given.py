"""Tables that users pickled name `GivenRows` in this module."""

from hogwild.worker.tables.given import GivenRows

__all__ = ["GivenRows"]
