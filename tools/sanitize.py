"""Run the tests of the native code under GCC's sanitizers. Name `address` or `thread` for one.

That covers the CPU kernels, and the CUDA kernels on the tests' stand-in for a GPU.
"""

import os
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TESTS = [
    "tests/resharding/test_kernels.py",
    "tests/resharding/test_refusals.py",
    "tests/resharding/test_threads.py",
    "tests/head/test_ops.py",
    "tests/training/test_optimizers.py",
    "tests/checkpoint/operations/test_remap.py",
    "tests/standin/test_standin.py",
]
# -S and -P keep the editable install and the checkout from coming before the sanitized build.
PYTHON = [sys.executable, "-S", "-P"]


@dataclass(frozen=True)
class Sanitizer:
    flags: str
    runtime: str  # The library that must load before Python does.
    settings: dict[str, str]
    # A faulty launch of a CUDA kernel, and the report that shows that the sanitizer is watching.
    fault: str
    report: str


SANITIZERS = {
    "address": Sanitizer(
        flags="address,undefined",
        runtime="libasan.so",
        settings={"ASAN_OPTIONS": "detect_leaks=0"},
        fault="reverse(numbers(63))",
        report="AddressSanitizer: use-after-poison",
    ),
    "thread": Sanitizer(
        flags="thread",
        runtime="libtsan.so",
        # torch's OpenMP is not instrumented, so its own threads would seem to race.
        settings={
            "TSAN_OPTIONS": "halt_on_error=1 ignore_interceptors_accesses=1 die_after_fork=0"
        },
        fault="reverse(numbers(64), has_barrier=False)",
        report="ThreadSanitizer: data race",
    ),
}


def library(name: str) -> str:
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def build(sanitizer: Sanitizer, folder: Path) -> None:
    options = {
        "build-dir": folder / "cmake",
        "cmake.define.PYSHARD_CUDA": "OFF",
        "cmake.define.PYSHARD_STANDIN": "ON",
        "cmake.define.PYSHARD_SANITIZE": sanitizer.flags,
        "install.strip": "false",
    }
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--no-deps"]
    command += ["--no-build-isolation", f"--target={folder / 'site'}", "."]
    command += [f"--config-settings={key}={value}" for key, value in options.items()]
    subprocess.run(command, cwd=ROOT, check=True)


def finds_the_fault(sanitizer: Sanitizer, environment: dict[str, str]) -> bool:
    script = f"from tests.standin.test_standin import numbers, reverse; {sanitizer.fault}"
    child = subprocess.run([*PYTHON, "-c", script], env=environment, capture_output=True, text=True)
    if sanitizer.report in child.stderr:
        return True
    print(f"{child.stderr}\n{sanitizer.fault} did not give `{sanitizer.report}`.")
    return False


def tests_pass(markers: str, environment: dict[str, str]) -> bool:
    command = [*PYTHON, "-m", "pytest", "-q", "-o", "pythonpath=", "--capture=sys", *TESTS]
    command += ["-m", markers, "-k", "not 2_to_the_32"]
    return subprocess.run(command, cwd=ROOT, env=environment).returncode == 0


def check(name: str) -> dict[str, bool]:
    sanitizer = SANITIZERS[name]
    folder = ROOT / "build" / name
    build(sanitizer, folder)

    on_host = os.environ | sanitizer.settings
    on_host["LD_PRELOAD"] = f"{library(sanitizer.runtime)} {library('libstdc++.so')}"
    paths = [str(folder / "site"), str(ROOT), sysconfig.get_path("purelib")]
    on_host["PYTHONPATH"] = os.pathsep.join(paths)
    on_standin = on_host | {"PYSHARD_STANDIN": str(folder / "cmake" / "standin")}
    return {
        f"{name}, a planted fault is found": finds_the_fault(sanitizer, on_standin),
        f"{name}, CPU kernels": tests_pass("not gpu", on_host),
        f"{name}, CUDA kernels": tests_pass("gpu and not hardware and not unsanitized", on_standin),
    }


def main() -> int:
    results: dict[str, bool] = {}
    for name in sys.argv[1:] or SANITIZERS:
        results |= check(name)
    for title, passed in results.items():
        print(f"{title}: {'passed' if passed else 'FAILED'}")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
