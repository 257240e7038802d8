"""Reads, exports and reshards the checkpoints in a run's folder."""
