"""Reads and writes checkpoint files: lazy arrays, checked streaming, and trees that run no code."""
