import pytest


def long(*values):
    """Parameters that only `make test-long` runs, of a slow test whose other parameters `make test` runs."""
    return [pytest.param(*each if isinstance(each, tuple) else [each], marks=pytest.mark.long) for each in values]
