"""Saving and restoring a live run, as far as that is the same in every framework."""
