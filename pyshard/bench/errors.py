"""The one error that only a benchmark raises."""

from pyshard.errors import PyshardError


class WrongResultError(PyshardError, RuntimeError):
    """Work that was about to be timed computed something else than it should."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"{problem} No times are given for wrong results. Please report this, with the "
            "command and the output of `pyshard info`."
        )
