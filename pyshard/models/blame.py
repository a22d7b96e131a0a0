"""Reports a failure of the user's code, or of a runtime, as refused input and not as our bug."""

from collections.abc import Iterator
from contextlib import contextmanager

from pyshard.errors import ModelError, PyshardError


@contextmanager
def blaming(problem: str) -> Iterator[None]:
    """Turn any error in the block into a ModelError that gives `problem`, then the cause."""
    try:
        yield
    except PyshardError:
        raise
    except (Exception, SystemExit) as error:  # A script may exit when it is imported.
        cause = " ".join(str(error).split())[-300:]
        raise ModelError(f"{problem}: {type(error).__name__}: {cause}") from error
