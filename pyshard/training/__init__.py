"""The sharded head, its optimizers, and state that resumes on any world size. Needs torch."""

from importlib.util import find_spec

from pyshard.errors import UnavailableError

if find_spec("torch") is None:
    raise UnavailableError("Training needs torch. Install it, or pyshard's `torch` extra.")
