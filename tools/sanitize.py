"""Run the tests of the native code under GCC's sanitizers. Name `address` or `thread` for one."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TESTS = [f"tests/resharding/test_{name}.py" for name in ("kernels", "refusals", "threads")]
TESTS += ["tests/training/test_optimizers.py", "tests/checkpoint/test_remap.py"]
# The flags, the library that must load before Python does, and its settings.
SANITIZERS = {
    "address": ("address,undefined", "libasan.so", {"ASAN_OPTIONS": "detect_leaks=0"}),
    "thread": (
        "thread",
        "libtsan.so",
        # torch's OpenMP is not instrumented, so its own threads would seem to race.
        {"TSAN_OPTIONS": "halt_on_error=1 ignore_interceptors_accesses=1 die_after_fork=0"},
    ),
}


def library(name: str) -> str:
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def passes(name: str) -> bool:
    flags, runtime, settings = SANITIZERS[name]
    site = ROOT / "build" / name / "site"
    options = {"build-dir": f"build/{name}/cmake", "cmake.define.PYSHARD_CUDA": "OFF"}
    options |= {"cmake.define.PYSHARD_SANITIZE": flags, "install.strip": "false"}
    build = [sys.executable, "-m", "pip", "install", "--quiet", "--no-build-isolation", "--no-deps"]
    build += [
        "--upgrade",
        f"--target={site}",
        ".",
        *(f"--config-settings={k}={v}" for k, v in options.items()),
    ]
    subprocess.run(build, cwd=ROOT, check=True)
    environment = os.environ | settings
    environment["LD_PRELOAD"] = f"{library(runtime)} {library('libstdc++.so')}"
    environment["PYTHONPATH"] = os.pathsep.join(
        [str(site), str(ROOT), sysconfig.get_path("purelib")]
    )
    # -S and -P keep the editable install and the checkout from coming before this build.
    command = [
        sys.executable,
        "-S",
        "-P",
        "-m",
        "pytest",
        "-q",
        "-o",
        "pythonpath=",
        "--capture=sys",
    ]
    command += [*TESTS, "-m", "not gpu", "-k", "not 2_to_the_32"]
    return subprocess.run(command, cwd=ROOT, env=environment).returncode == 0


if __name__ == "__main__":
    results = {name: passes(name) for name in sys.argv[1:] or SANITIZERS}
    for name, passed in results.items():
        print(f"{SANITIZERS[name][0]}: {'passed' if passed else 'FAILED'}")
    sys.exit(not all(results.values()))
