"""Checkpoints on disk: one neutral model, and one pipeline between every pair of formats."""
