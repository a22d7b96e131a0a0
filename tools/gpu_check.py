"""Build, test, sanitize and benchmark on a GPU, with the machine's own torch and no network.

Writes results/gpu-check.txt. Name stages to run only those.
"""

import argparse
import datetime
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SITE = ROOT / "build" / "gpu" / "site"
RESULTS = ROOT / "results" / "gpu-check.txt"
NEEDS = (
    "torch scikit_build_core pybind11 ml_dtypes pytest pytest_benchmark pytest_timeout hypothesis"
)

PYTEST = [sys.executable, "-P", "-m", "pytest", "-q", "-o", "pythonpath=", "-o", "timeout=900"]
KERNEL_TESTS = ["tests/resharding/test_kernels.py", "tests/resharding/test_gpu.py"]
KERNEL_TESTS += [f"tests/training/test_{name}.py" for name in ("optimizers", "head")]
SANITIZER = ["compute-sanitizer", "--error-exitcode=1", "--kernel-name=kns=pyshard"]
SMALL = [
    "-m",
    "gpu and not profiler",
    "-k",
    "not 2_to_the_32 and not large and not graph and not whole_loop and not wait",
]
STAGES = {
    "tests": [*PYTEST, *KERNEL_TESTS, "tests/training/test_gpu.py", "-m", "gpu"],
    "memcheck": [*SANITIZER, "--tool=memcheck", *PYTEST, *KERNEL_TESTS, *SMALL],
    "racecheck": [*SANITIZER, "--tool=racecheck", *PYTEST, *KERNEL_TESTS, *SMALL],
    "benchmarks": [*PYTEST, *map(str, ROOT.glob("benchmarks/bench_gpu_*.py")), "--benchmark-quiet"],
}


def describe_machine() -> tuple[str, str]:
    """A heading for the results, and the CUDA architecture to build for."""
    if missing := [name for name in NEEDS.split() if not importlib.util.find_spec(name)]:
        reason = "" if shutil.which("nvidia-smi") else "No GPU was found. "
        sys.exit(f"{reason}gpu-check needs these in {sys.executable}: {', '.join(missing)}.")
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"No GPU was found by torch {torch.__version__}, so nothing was checked.")
    if missing := [tool for tool in ("nvcc", "compute-sanitizer") if not shutil.which(tool)]:
        sys.exit(f"gpu-check needs these on PATH: {', '.join(missing)}.")
    heading = (
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}, "
        f"Python {sys.version.split()[0]}, {datetime.date.today()}"
    )
    return heading, "{}{}".format(*torch.cuda.get_device_capability())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(STAGES))
    stages = parser.parse_args().stages or list(STAGES)
    if unknown := set(stages) - set(STAGES):
        parser.error(f"no such stage: {', '.join(unknown)}")
    heading, architecture = describe_machine()

    build = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "."]
    build += ["--no-build-isolation", "--upgrade", f"--target={SITE}"]
    build += ["--config-settings=build-dir=build/gpu/cmake"]
    build += ["--config-settings=cmake.define.PYSHARD_CUDA=ON"]
    # The built package must come before the checkout's, which has no extension.
    path = filter(None, [str(SITE), str(ROOT), os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        "CUDAARCHS": architecture,
        "PYTHONPATH": os.pathsep.join(path),
        "PYTHONSAFEPATH": "1",
    }
    failed = []
    RESULTS.parent.mkdir(exist_ok=True)
    with RESULTS.open("w") as results:
        print(heading, file=results, flush=True)
        for name, command in [("build", build), *((stage, STAGES[stage]) for stage in stages)]:
            # With torch's caching allocator, an overrun would land in memory that looks valid.
            uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if name == "memcheck" else {}
            print(f"\n== {name}", file=results, flush=True)
            status = subprocess.run(
                command, cwd=ROOT, env=environment | uncached, stdout=results, stderr=results
            ).returncode
            for stream in (results, sys.stdout):
                print(f"{name}: {'FAILED' if status else 'passed'}", file=stream, flush=True)
            if status:
                failed.append(name)
                if name == "build":
                    break
    print(f"{heading}: see {RESULTS}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
