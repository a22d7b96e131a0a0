"""Lazy arrays over files, and their checked, bounded, threaded reading and writing."""
