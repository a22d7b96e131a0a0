"""`pyshard info`."""

import platform
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec

import pyshard
from pyshard.cli import display

_LIBRARIES = ("numpy", "torch", "nncf", "openvino", "onnx")


def info() -> None:
    """Show versions, and which devices can run the native kernels."""
    from pyshard import _C
    from pyshard.checkpoint import formats
    from pyshard.devices import cuda_build

    display.table(
        [
            ("pyshard", pyshard.__version__),
            ("Python", platform.python_version()),
            *((name, _version(name)) for name in _LIBRARIES),
            ("SIMD", _C.backend()),
            ("Threads", _C.thread_limit()),
            ("CUDA build", cuda_build()),
            ("Formats", ", ".join(formats.everything())),
        ]
    )
    display.show("", "cpu: native kernels")
    display.show(*_accelerators())


def _version(package: str) -> str:
    from importlib import metadata

    return next((each.version for each in metadata.distributions(name=package)), "not installed")


def _accelerators() -> Iterator[str]:
    from pyshard.devices import obstacle

    cards = _cards()
    for index, name in enumerate(cards):
        yield from _path(f"cuda:{index} ({name})", "cuda", index)
    if not cards:
        found = obstacle("cuda", 0)
        yield "cuda: no device was found." + (f" Also, {found.reason}." if found else "")
    for kind in _other_kinds():
        yield from _path(kind, kind, None)


def _path(label: str, kind: str, index: int | None) -> list[str]:
    from pyshard.devices import cuda_compiler, obstacle

    found = obstacle(kind, index)
    if found is None:
        return [f"{label}: native kernels, compiled by {cuda_compiler()}"]
    return [f"{label}: plain operators", f"  The reason: {found.reason}.", f"  {found.remedy}"]


def _cards() -> list[str]:
    """Name the GPUs. torch may see cards that this build cannot, which are the ones to explain."""
    from pyshard import _C

    with suppress(RuntimeError):
        return _C.cuda_devices()
    if find_spec("torch") is None:
        return []
    import torch

    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def _other_kinds() -> list[str]:
    if find_spec("torch") is None:
        return []
    import torch

    return [kind for kind in ("mps", "xpu") if getattr(torch, kind).device_count()]
