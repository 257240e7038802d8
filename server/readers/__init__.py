"""Serving readers, which keep a whole copy of a model up to date."""
