"""`make demo`: build an 8-rank checkpoint with momentum, reshard it to 6, and verify the result."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.runs import write_arcface_torch

CLASSES, WIDTH = 360_232, 512  # Glint360K.


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print(
            f"Writing an arcface_torch checkpoint of {CLASSES:,} classes on 8 ranks...", flush=True
        )
        write_arcface_torch(Path(folder, "run"), CLASSES, WIDTH, 8, blocks=49)
        for command in ("reshard run run6 --world-size 6", "inspect run6", "verify run run6"):
            print(f"\n$ pyshard {command}", flush=True)
            subprocess.run(
                [sys.executable, "-m", "pyshard", *command.split()], cwd=folder, check=True
            )


if __name__ == "__main__":
    main()
