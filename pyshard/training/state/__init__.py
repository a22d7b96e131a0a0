"""Saving torch's training state, and loading it on any world size."""
