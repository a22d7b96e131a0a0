"""Build, test, sanitize and benchmark on a GPU, with the machine's own torch and no network.

Name stages to run only those; a first word such as `memcheck` names all that begin with it. They
reuse the last build while it is current. Each run is added to results/gpu-check.txt.
With --nvrtc they check the build that a machine with no nvcc gets.
"""

import argparse
import codecs
import datetime
import hashlib
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

TOOLS = Path(__file__).resolve().parent
ROOT = TOOLS.parent
BUILD = ROOT / "build" / "gpu"
SITE = BUILD / "site"
STAMP = BUILD / "built-from"
RESULTS = ROOT / "results" / "gpu-check.txt"
USUAL_TOOLKIT = Path("/usr/local/cuda")
STAGE_SECONDS = 500
# For one rank of one test. Starting torch, CUDA and NCCL is part of that.
RANK_SECONDS = 100

# By the name that imports each.
PACKAGES = {
    "hypothesis": "hypothesis",
    "lazy_loader": "lazy-loader",
    "ml_dtypes": "ml_dtypes",
    "numpy": "numpy",
    "PIL": "pillow",
    "pip": "pip",
    "psutil": "psutil",
    "pybind11": "pybind11",
    "pytest": "pytest",
    "pytest_benchmark": "pytest-benchmark",
    "pytest_timeout": "pytest-timeout",
    "rich": "rich",
    "scikit_build_core": "scikit-build-core",
    "torch": "torch",
    "typer": "typer",
    "yaml": "pyyaml",
    "zlib_ng": "zlib-ng",
}
KERNEL_FOLDERS = ["resharding", "training", "head"]
TEST_FOLDERS = [*KERNEL_FOLDERS, "resume"]
COMMAND_TESTS = ["tests/bench", "tests/trainer", "tests/audit", "tests/data_sets/test_embed.py"]

ON_A_CARD = "gpu and not standin"
# What needs real hardware is huge, or is about timing. The rest covers every kernel.
SANITIZABLE = f"{ON_A_CARD} and not (hardware or profiler or nccl)"
SMALL = "not large and not whole_loop"

# The plugin's last word. An exit status of 0 alone could be that of a process that quit early.
ALL_PASSED = re.compile(r"gpu-check: all \d+ passed\s*")


@dataclass(frozen=True)
class Stage:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    runs_tests: bool = False
    # The tool of compute-sanitizer that the command runs under.
    sanitizer: str | None = None


@dataclass(frozen=True)
class Machine:
    heading: str
    # As CMake takes them, such as "80;90".
    architectures: str


def record(text: str, end: str = "\n") -> None:
    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    with RESULTS.open("a") as results:
        print(text, end=end, file=results)
    print(text, end=end, flush=True)


def find_tool(name: str) -> str:
    folders = [os.environ.get("PATH", ""), str(USUAL_TOOLKIT / "bin")]
    if home := os.environ.get("CUDA_HOME"):
        folders.insert(0, os.path.join(home, "bin"))
    found = shutil.which(name, path=os.pathsep.join(folders))
    if found is None:
        sys.exit(
            f"gpu-check needs {name}, which is not in $CUDA_HOME/bin, on PATH or in "
            f"{USUAL_TOOLKIT / 'bin'}. Point CUDA_HOME at a CUDA toolkit."
        )
    return found


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # Of its parent.
        return False


def require_packages(*, uses_nvrtc: bool = False) -> None:
    packages = PACKAGES | ({"cuda.pathfinder": "cuda-pathfinder"} if uses_nvrtc else {})
    missing = [name for module, name in packages.items() if not is_installed(module)]
    if missing:
        sys.exit(f"gpu-check needs these packages in {sys.executable}: {' '.join(missing)}")


def describe_machine() -> Machine:
    import torch

    try:
        torch.cuda.init()  # Unlike is_available, this says what is wrong.
    except (AssertionError, RuntimeError) as error:
        sys.exit(f"torch {torch.__version__} can use no GPU, so nothing was checked: {error}")
    devices = range(torch.cuda.device_count())
    heading = (
        f"{len(devices)} x {torch.cuda.get_device_name()}, torch {torch.__version__}, "
        f"Python {sys.version.split()[0]}, {datetime.datetime.now():%Y-%m-%d %H:%M}"
    )
    if len(devices) == 1:
        heading += "\nThe tests that need two GPUs are deselected."
    capabilities = sorted({torch.cuda.get_device_capability(index) for index in devices})
    return Machine(heading, ";".join(f"{major}{minor}" for major, minor in capabilities))


def pytest_stage(name: str, arguments: list[str], sanitizer: str | None = None) -> Stage:
    command = [sys.executable, "-m", "pytest", "-p", "gpu_check_plugin", "-o", "pythonpath="]
    # Verbose, so that the last line names the test that hangs or that the sanitizer faults.
    command += ["--verbose", "--no-header", "--tb=short", "--timeout=0"]
    command += ["-o", "console_output_style=classic", *arguments]
    # With torch's caching allocator, an overrun would land in memory that looks valid.
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if sanitizer == "memcheck" else {}
    if name == "nccl":
        environment["PYSHARD_RANK_SECONDS"] = str(RANK_SECONDS)
    return Stage(name, command, environment, runs_tests=True, sanitizer=sanitizer)


def pytest_stages(part: str = "1/1") -> list[Stage]:
    def stage(name: str, arguments: list[str], sanitizer: str | None = None) -> Stage:
        return pytest_stage(name, [*arguments, f"--part={part}"], sanitizer)

    folders = [folder for folder in TEST_FOLDERS if (ROOT / "tests" / folder).is_dir()]
    stages = [
        stage(f"tests-{folder}", [f"tests/{folder}", "-m", f"{ON_A_CARD} and not nccl"])
        for folder in folders
    ]
    if commands := [path for path in COMMAND_TESTS if (ROOT / path).exists()]:
        stages.append(stage("tests-commands", [*commands, "-m", ON_A_CARD]))
    paths = [f"tests/{folder}" for folder in folders]
    stages.append(stage("nccl", [*paths, "-m", f"{ON_A_CARD} and nccl"]))
    for tool in ("memcheck", "racecheck"):
        stages += [
            stage(f"{tool}-{folder}", [f"tests/{folder}", "-m", SANITIZABLE, "-k", SMALL], tool)
            for folder in folders
            if folder in KERNEL_FOLDERS
        ]
    for path in sorted(ROOT.glob("benchmarks/bench_gpu_*.py")):
        subject = path.stem.removeprefix("bench_gpu_")
        stages.append(stage(f"benchmarks-{subject}", [str(path), "--benchmark-quiet"]))
    return stages


def is_named(stage: Stage, name: str) -> bool:
    return stage.name == name or stage.name.startswith(f"{name}-")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def sources_digest() -> str:
    """By content, since copying a tree to another machine changes its times."""
    paths = [ROOT / "CMakeLists.txt", ROOT / "pyproject.toml"]
    for pattern in ("cmake/**/*", "csrc/**/*", "pyshard/**/*.py"):
        paths += sorted(path for path in ROOT.glob(pattern) if path.is_file())
    return digest([(str(path.relative_to(ROOT)), path.read_bytes()) for path in paths])


def build(machine: Machine, *, is_forced: bool, uses_nvrtc: bool) -> bool:
    environment = {}
    if not uses_nvrtc:
        environment = {"CUDACXX": find_tool("nvcc"), "CUDAARCHS": machine.architectures}
    toolchain = digest(environment, sys.executable, sys.version)
    stamp = f"{toolchain} {sources_digest()}"
    if not is_forced and SITE.is_dir() and STAMP.exists() and STAMP.read_text() == stamp:
        record("\nThe last build is current.")
        return True
    STAMP.unlink(missing_ok=True)
    # CMake reads the environment only in a new folder.
    command = build_command(BUILD / f"cmake-{toolchain}", "NVRTC" if uses_nvrtc else "ON")
    if not run(Stage("build", command, environment)):
        return False
    STAMP.write_text(stamp)
    return True


def build_command(folder: Path, cuda_mode: str) -> list[str]:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "."]
    command += ["--no-build-isolation", "--upgrade", f"--target={SITE}"]
    command += [f"--config-settings=build-dir={folder}"]
    command += [f"--config-settings=cmake.define.PYSHARD_CUDA={cuda_mode}"]
    return command


def probe_stage() -> Stage:
    return Stage("probe", [sys.executable, str(TOOLS / "gpu_probe.py"), str(SITE)])


def start(stage: Stage) -> subprocess.Popen[bytes]:
    # The built package must come before the checkout's, which may have another extension.
    path = [str(SITE), str(ROOT), str(TOOLS), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | stage.environment
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    environment["PYTHONSAFEPATH"] = environment["PYTHONUNBUFFERED"] = "1"
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Or JAX leaves torch little memory.
    environment.pop("PYSHARD_STANDIN", None)
    command = stage.command
    if stage.sanitizer:
        command = [
            find_tool("compute-sanitizer"),
            f"--tool={stage.sanitizer}",
            "--error-exitcode=1",
            "--kernel-name=kns=pyshard",
            "--launch-timeout=0",  # Importing torch can outlast its wait for a first CUDA call.
            "--report-api-errors=no",  # Ours raise, and libraries make some on purpose.
            *command,
        ]
    return subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # So that the ranks of a test can be stopped with it.
    )


def stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def relay(process: subprocess.Popen[bytes], all_passed: threading.Event) -> None:
    """Pass output on without waiting for a line's end, so that a test is named while it runs."""
    assert process.stdout is not None
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    unfinished = ""
    with process.stdout:
        while chunk := os.read(process.stdout.fileno(), 1 << 16):
            record(text := decoder.decode(chunk), end="")
            *lines, unfinished = (unfinished + text).split("\n")
            if any(map(ALL_PASSED.fullmatch, lines)):
                all_passed.set()
    if unfinished:
        record("")


def run(stage: Stage, seconds: float = STAGE_SECONDS) -> bool:
    record(f"\n== {stage.name}")
    began = time.monotonic()
    process = start(stage)
    all_passed = threading.Event()
    reader = threading.Thread(target=relay, args=(process, all_passed), daemon=True)
    reader.start()
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        status = None
    finally:
        stop(process)
    # With a limit, since a process that is stuck in the driver can outlive a kill.
    reader.join(10)

    problem = None
    if status is None:
        problem = f"timed out after {seconds:g} s"
        if stage.runs_tests:
            problem += ", in the last test above. If it is only slow, split it with --part"
    elif status:
        problem = f"exit status {status}"
    elif stage.runs_tests and not all_passed.is_set():
        problem = "it ended before its tests did"
    if problem:
        record(f"{stage.name}: FAILED: {problem}.")
    else:
        record(f"{stage.name}: passed in {time.monotonic() - began:.0f} s.")
    return problem is None


def part_of_tests(text: str) -> str:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"expected a part and a count, such as 1/2, got {text}")
    return text


def main(arguments: list[str]) -> int:
    known = ["build", "probe", *(stage.name for stage in pytest_stages())]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(known))
    parser.add_argument(
        "--part", type=part_of_tests, default="1/1", metavar="K/N", help="of each stage's tests"
    )
    parser.add_argument(
        "--nvrtc",
        action="store_true",
        help="build without nvcc, so that NVRTC compiles the kernels",
    )
    options = parser.parse_args(arguments)
    names, stages = options.stages, pytest_stages(options.part)
    for name in names:
        if name not in known and not any(is_named(stage, name) for stage in stages):
            parser.error(f"no such stage: {name}. There are: {', '.join(known)}")
    if names:
        stages = [stage for stage in stages if any(is_named(stage, name) for name in names)]

    require_packages(uses_nvrtc=options.nvrtc)
    machine = describe_machine()
    if any(stage.sanitizer for stage in stages):
        find_tool("compute-sanitizer")
    record(f"\n==== {machine.heading}")
    is_built = build(machine, is_forced="build" in names, uses_nvrtc=options.nvrtc)
    if not is_built or not run(probe_stage()):
        record("\ngpu-check FAILED, and ran no tests.")
        return 1
    failed = [stage.name for stage in stages if not run(stage)]
    if failed:
        record(f"\ngpu-check FAILED: {', '.join(failed)}. See {RESULTS}")
        return 1
    ran = ", ".join(["probe", *(stage.name for stage in stages)])
    share = "" if options.part == "1/1" else f" part {options.part} of"
    compiler = " with NVRTC" if options.nvrtc else ""
    record(f"\ngpu-check passed{compiler}{share}: {ran}. See {RESULTS}")
    return 0


if __name__ == "__main__":
    # A stage has its own process group, so only an orderly exit stops it with us.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("gpu-check was terminated."))
    sys.exit(main(sys.argv[1:]))
