"""Decides whether a device runs our kernels, or their references in the framework's operators."""

import ctypes
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pyshard import _C
from pyshard.errors import warn


@dataclass(frozen=True)
class Obstacle:
    """Why our kernels cannot run on a device, and what the user can do about it."""

    reason: str
    remedy: str


def cuda_build() -> str:
    """Describe the build's CUDA kernels, such as "nvcc 13.0 for sm_80, sm_90"."""
    if _C.uses_nvrtc():
        return f"NVRTC on first use, because {_C.why_no_cuda()}"
    if not _C.cuda_version():
        return f"none: {_C.why_no_cuda()}"
    architectures = ", ".join(f"sm_{number}" for number in _C.cuda_architectures())
    return f"{cuda_compiler()} for {architectures}"


def cuda_compiler() -> str:
    """Name the compiler of kernels that work, such as "nvcc 13.0" or "NVRTC 12.6"."""
    name, version = ("NVRTC", _load_nvrtc()) if _C.uses_nvrtc() else ("nvcc", _C.cuda_version())
    return f"{name} {_dotted(version)}"


def probe(index: int) -> None:
    """Load a kernel onto a CUDA device, or raise the error that prevents it."""
    if _C.uses_nvrtc():
        _load_nvrtc()
    _C.probe(index)


def _load_nvrtc() -> int:
    """Give the extension its compiler, and return NVRTC's version.

    A copy that the framework has loaded comes first, and then NVIDIA's wheels, which the
    framework installs. Either fits the driver and the card, or the framework would not run.
    """
    from cuda.pathfinder import load_nvidia_dynamic_lib

    path = Path(str(load_nvidia_dynamic_lib("nvrtc").abs_path))
    version = _C.load_nvrtc(str(path))
    # NVRTC opens this by name, and 13.0's wheel does not look in its own folder. If it is not
    # there, NVRTC may find it elsewhere, or says so when it compiles.
    with suppress(OSError):
        ctypes.CDLL(str(path.with_name(f"libnvrtc-builtins.so.{_dotted(version)}")))
    return version


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


@cache
def obstacle(kind: str, index: int | None) -> Obstacle | None:
    """Return what keeps our kernels from a device such as ("cuda", 0), or None. Probes once."""
    if kind == "cpu":
        return None
    if kind != "cuda":
        return Obstacle(
            reason=f"pyshard has no kernels for {kind} devices",
            remedy="The fast path needs a CPU or an NVIDIA GPU.",
        )
    if _C.uses_nvrtc():
        return _nvrtc_obstacle(index or 0)
    if not _C.cuda_version():
        return Obstacle(
            reason=f"pyshard was built without CUDA, because {_C.why_no_cuda()}",
            remedy=f"For the fast path on an NVIDIA GPU, {_reinstall('AUTO')}.",
        )
    try:
        probe(index or 0)
    except RuntimeError as error:
        return Obstacle(
            reason=f"pyshard's kernels, built with {cuda_build()}, do not load: {error}",
            remedy=f"For the fast path, {_reinstall('NVRTC')}. Or build it again with CUDA_HOME at "
            "a toolkit that knows this card and is no newer than the CUDA version that nvidia-smi "
            "shows.",
        )
    return None


def _nvrtc_obstacle(index: int) -> Obstacle | None:
    try:
        _C.cuda_devices()
    except RuntimeError as error:
        return Obstacle(
            reason=f"NVIDIA's driver cannot be used: {error}",
            remedy="The fast path needs an NVIDIA GPU, and its driver 525 or later.",
        )
    try:
        compiler = cuda_compiler()
    except ImportError as error:
        return Obstacle(
            reason=f"pyshard cannot look for NVRTC, which compiles its kernels: {error}",
            remedy="For the fast path, run `pip install cuda-pathfinder`.",
        )
    except RuntimeError as error:
        return Obstacle(
            reason=f"NVRTC, which compiles pyshard's kernels, does not load: {_summary(error)}",
            remedy="For the fast path, run `pip install nvidia-cuda-nvrtc-cu12`.",
        )
    try:
        probe(index)
    except RuntimeError as error:
        return Obstacle(
            reason=f"pyshard's kernels do not work with {compiler}: {_summary(error)}",
            remedy="The fast path needs a V100 or a later card, and an NVRTC that knows the card "
            "and whose major version is no newer than the CUDA version that nvidia-smi shows. "
            "Install the one of nvidia-cuda-nvrtc-cu12 and nvidia-cuda-nvrtc (CUDA 13) that fits, "
            f"and remove the other. Or point CUDA_HOME at a toolkit, and {_reinstall('ON')}.",
        )
    return None


def _summary(error: Exception) -> str:
    """Keep an error's first two lines. A compiler's log or a list of folders may follow them."""
    return " ".join(str(error).strip().splitlines()[:2])


def _reinstall(mode: str) -> str:
    return (
        "reinstall pyshard from its source with `pip install --force-reinstall --no-deps "
        f"--no-cache-dir -C cmake.define.PYSHARD_CUDA={mode} .`"
    )


_reported: set[Obstacle] = set()


def has_kernels(kind: str, index: int | None) -> bool:
    """Whether our kernels run on the device. If not, the first caller gets a warning."""
    found = obstacle(kind, index)
    if found is None:
        return True
    if found not in _reported:
        _reported.add(found)
        warn(
            f"On {kind}, plain operators do pyshard's work. The results are the same, but slower. "
            f"The reason: {found.reason}. {found.remedy}"
        )
    return False
