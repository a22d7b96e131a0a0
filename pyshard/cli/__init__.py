"""The `pyshard` command: argument parsing and display only.

Commands import what they need when they run, which keeps `--help` quick.
"""

import os
import sys
import traceback
import warnings

from pyshard.cli import display
from pyshard.cli.commands import app
from pyshard.errors import PyshardError, PyshardWarning

_REFUSED, _BUG = 1, 70


def main(arguments: list[str] | None = None) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("always", PyshardWarning)
        warnings.showwarning = lambda message, *_, **__: display.say("warning", message)
        try:
            app(arguments, prog_name="pyshard")
        except BrokenPipeError:  # As in `pyshard inspect run | head -1`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(_REFUSED)
        except (PyshardError, MemoryError) as error:
            display.say("error", str(error) or "There is not enough memory.")
            sys.exit(_REFUSED)
        except Exception:
            traceback.print_exc()
            display.say(
                "error", "This is a bug in pyshard. Please report it, with the lines above."
            )
            sys.exit(_BUG)
