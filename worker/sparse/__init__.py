"""Only what pickled tables name."""
