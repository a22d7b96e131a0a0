"""Whether our kernels run on a device. Where they cannot, the framework's own operators do."""

from dataclasses import dataclass
from functools import cache

from pyshard import _C
from pyshard.errors import warn

_REINSTALL = (
    "reinstall pyshard from its source with `pip install --force-reinstall --no-deps "
    "--no-cache-dir -C cmake.define.PYSHARD_CUDA=ON .`"
)


@dataclass(frozen=True)
class Obstacle:
    """What keeps our kernels from a device."""

    reason: str
    remedy: str


def cuda_build() -> str:
    """Such as "13.0 for sm_80, sm_90"."""
    version = _C.cuda_version()
    if not version:
        return f"none: {_C.why_no_cuda()}"
    architectures = ", ".join(f"sm_{number}" for number in _C.cuda_architectures())
    return f"{version // 1000}.{version % 1000 // 10} for {architectures}"


@cache
def obstacle(kind: str, index: int | None) -> Obstacle | None:
    """For a device as torch names it, such as ("cuda", 0). Each is probed once."""
    if kind == "cpu":
        return None
    if kind != "cuda":
        return Obstacle(
            reason=f"pyshard has no kernels for {kind} devices",
            remedy="The fast path needs a CPU or an NVIDIA GPU.",
        )
    if not _C.cuda_version():
        return Obstacle(
            reason=f"pyshard was built without CUDA, because {_C.why_no_cuda()}",
            remedy="For the fast path on an NVIDIA GPU, install a CUDA toolkit, 12.0 or later, "
            f"point CUDA_HOME at it, and {_REINSTALL}.",
        )
    try:
        _C.probe(index or 0)
    except RuntimeError as error:
        return Obstacle(
            reason=f"pyshard's kernels, built with CUDA {cuda_build()}, do not load: {error}",
            remedy="For the fast path, point CUDA_HOME at a toolkit that knows this card and is "
            f"no newer than the CUDA version that nvidia-smi shows, and {_REINSTALL}.",
        )
    return None


_reported: set[Obstacle] = set()


def has_kernels(kind: str, index: int | None) -> bool:
    """Whether work on the device can be native. If not, the first caller gets a warning."""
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
