"""For gpu_check.py: fails, with CUDA's error, unless the build in a folder runs on every GPU."""

import sys
import time
from pathlib import Path

from pyshard import _C, devices


def load_all_kernels(index: int) -> None:
    began = time.monotonic()
    count = len(_C.load_all_kernels(index))
    print(f"{count} kernels were compiled and loaded in {time.monotonic() - began:.0f} s.")


def main(site: Path) -> None:
    if not Path(_C.__file__).resolve().is_relative_to(site.resolve()):
        sys.exit(
            f"Python imports {_C.__file__}, not the build in {site}. Use a Python in which pyshard "
            "has no editable install."
        )
    try:
        names = _C.cuda_devices()
    except RuntimeError as error:
        sys.exit(f"pyshard cannot list the GPUs: {error}")
    if not names:
        sys.exit("pyshard finds no GPU.")
    for index, name in enumerate(names):
        try:
            devices.probe(index)
            if _C.uses_nvrtc():
                load_all_kernels(index)
        except RuntimeError as error:
            sys.exit(f"pyshard's kernels do not load on cuda:{index}, {name}: {error}")
        print(f"pyshard's kernels, from {devices.cuda_compiler()}, load on cuda:{index}, {name}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
