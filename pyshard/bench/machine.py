"""The hardware and the versions, without which a time means little."""

import platform
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import pyshard
from pyshard import _C
from pyshard.bench.devices import Device


@dataclass(frozen=True, kw_only=True)
class Machine:
    device: str
    processor: str
    threads: int
    gpu: str | None
    versions: dict[str, str]


def describe(device: Device) -> Machine:
    versions = {
        "pyshard": pyshard.__version__,
        "Python": platform.python_version(),
        "numpy": np.__version__,
    }
    gpu = None
    if device.has_torch:
        import torch

        versions["torch"] = str(torch.__version__)
        if device.is_gpu:
            gpu = torch.cuda.get_device_name(device.name)
    return Machine(
        device=device.name,
        processor=_processor(),
        threads=_C.thread_limit(),
        gpu=gpu,
        versions=versions,
    )


def _processor() -> str:
    """On Linux, `platform` knows only the architecture."""
    path = Path("/proc/cpuinfo")
    text = path.read_text() if path.exists() else ""
    match = re.search(r"^model name\s*: (.+)$", text, re.MULTILINE)
    return match[1] if match else platform.machine()
