"""Saves and restores a live run, in any framework.

A framework supplies a `TrainingState`, a `TreeCodec` and a `LoadPlan`. Saving captures a `Snapshot`
of the state, which every rank writes and rank 0 commits. `BaseCheckpointer` does the same from a
copy, on a thread.
"""
