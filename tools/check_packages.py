"""Install pyshard as users do, each time into a clean environment, and reshard a checkpoint.

A build without nvcc must then compile a kernel with NVIDIA's NVRTC wheel, and launch it on the
tests' fake driver.

Name ways to check only those, such as `wheel` or `git+nvcc`. The git ones take the last commit.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WAYS = [way + nvcc for nvcc in ("", "+nvcc") for way in ("wheel", "sdist", "git")]
CHECK = """
import importlib.resources, importlib.util, sys
from pyshard import _C
assert _C.__file__.startswith(sys.prefix), _C.__file__
assert bool(_C.cuda_version()) == {has_nvcc}, _C.cuda_version()
assert _C.uses_nvrtc() != {has_nvcc}
assert (importlib.resources.files("pyshard") / "py.typed").is_file()
assert not importlib.util.find_spec("torch")
"""
LAUNCH = """
import sys, warnings
import pyshard
assert pyshard.__file__.startswith(sys.prefix), pyshard.__file__
sys.path.append(sys.argv[1])
from tests.nvrtc import fake_gpu
warnings.simplefilter("error", pyshard.PyshardWarning)
fake_gpu.install_cupy()
fake_gpu.check_first_reshard(fake_gpu.FakeDriver("./libcuda.so.1", [90]), device=0)
"""


def without_nvcc(folder: Path) -> dict[str, str]:
    """An environment in which the build searches for nvcc, and finds none."""
    hints = ("CUDA", "CONDA_PREFIX", "VIRTUAL_ENV")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(hints)}
    path = []
    for entry in map(Path, os.get_exec_path()):
        if not (entry / "nvcc").exists():
            path.append(str(entry))
            continue
        # The C++ compiler and git may be in the same folder.
        others = tempfile.mkdtemp(dir=folder)
        for program in entry.absolute().iterdir():
            if program.name != "nvcc":
                Path(others, program.name).symlink_to(program)
        path.append(others)
    environment["PATH"] = os.pathsep.join(path)
    environment["CMAKE_ARGS"] = os.environ.get("CMAKE_ARGS", "") + " -DPYSHARD_CUDA_FOLDERS="
    return environment


def check(way: str, folder: Path) -> None:
    kind, _, nvcc = way.partition("+")
    environment = os.environ if nvcc else without_nvcc(folder)

    def run(*command: str | Path) -> None:
        subprocess.run(command, cwd=folder, env=environment, check=True)

    source = f"git+file://{ROOT}"
    if kind != "git":
        run(sys.executable, "-m", "build", "--quiet", f"--{kind}", "--outdir=dist", ROOT)
        (source,) = map(str, (folder / "dist").iterdir())
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--quiet", source)
    run("venv/bin/python", "-c", CHECK.format(has_nvcc=bool(nvcc)))
    run("tar", "-xf", ROOT / "tests/data/checkpoints.tar.xz", "torch_v2_sgd")
    run("venv/bin/pyshard", "reshard", "torch_v2_sgd/checkpoint", "new", "--world-size=6")
    run("venv/bin/pyshard", "verify", "torch_v2_sgd/checkpoint", "new")
    if not nvcc:
        run("venv/bin/pip", "install", "--quiet", "nvidia-cuda-nvrtc-cu12")  # As torch would.
        compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC"]
        driver = ROOT / "tests/nvrtc/fake_driver.cpp"
        run(*compiler, "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", driver)
        run("venv/bin/python", "-c", LAUNCH, ROOT)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(WAYS):
        sys.exit(f"No such way: {', '.join(unknown)}. There are: {', '.join(WAYS)}.")
    for way in sys.argv[1:] or WAYS:
        with tempfile.TemporaryDirectory() as folder:
            check(way, Path(folder))
        print(f"{way}: passed", flush=True)
