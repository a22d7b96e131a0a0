"""Peak memory of a command, measured from outside it (Linux)."""

import os
import subprocess
import sys
from collections.abc import Sequence

# A child starts with its parent's high-water mark, so a small process stands between them.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def peak_bytes(command: Sequence[str | os.PathLike[str]]) -> int:
    """The peak resident size, which is an upper bound on anonymous memory."""
    return int(subprocess.check_output([sys.executable, "-S", "-c", _LAUNCHER, *command])) * 1024
