"""Scores a model on verification pairs, for `pyshard evaluate` and `pyshard export`."""
