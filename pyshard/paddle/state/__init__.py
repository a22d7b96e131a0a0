"""Saving and restoring Paddle's objects. `head.state` has what every framework shares."""
