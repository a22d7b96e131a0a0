"""Finds duplicate classes and mislabelled images with a trained head. Begin with `run`."""
