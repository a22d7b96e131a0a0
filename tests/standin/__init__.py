"""A stand-in for a GPU: torch on `cuda` devices in host memory, and our real kernels on threads.

It is in use where PYSHARD_STANDIN names the folder that it was built in, and child processes that
import `tests` get it too. It proves logic and counts work. It has no real streams, cuBLAS or
NCCL, takes no `__CUDA_ARCH__` branch, and says nothing about speed.
"""

import ctypes
import importlib.util
import json
import os
import sys
import types
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

IS_ACTIVE = bool(os.environ.get("PYSHARD_STANDIN"))
FOLDER = Path(os.environ.get("PYSHARD_STANDIN", "")).resolve()


@cache
def library(name="standin"):
    return ctypes.CDLL(str(FOLDER / f"lib{name}.so"))


def install():
    """Must come before torch and pyshard's extension are imported."""
    if early := {"torch", "pyshard._C"} & sys.modules.keys():
        raise RuntimeError(f"{early} was imported before the stand-in.")
    os.environ["PYSHARD_STANDIN"] = str(FOLDER)  # Children may start in another folder.
    library("torch_devices")

    import pyshard

    (path,) = FOLDER.glob("_C.*.so")
    spec = importlib.util.spec_from_file_location("pyshard._C", path)
    pyshard._C = sys.modules["pyshard._C"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(pyshard._C)

    from tests.standin import collectives, torch_cuda

    torch_cuda.patch()
    collectives.patch()


@dataclass(frozen=True)
class Launch:
    """As in device.h. Our kernels are named for their argument, such as `pyshard::Update`."""

    name: str
    bytes: int
    waits: bool
    is_aligned: bool
    stream: int


@contextmanager
def launches():
    """A list that, after the block, holds every launch of a kernel in it: torch's and ours."""
    found = []
    library().standin_finish_log.restype = ctypes.c_char_p
    library().standin_start_log()
    try:
        yield found
    finally:
        lines = library().standin_finish_log().splitlines()
        found += [Launch(**json.loads(line)) for line in lines]


@contextmanager
def unfit_driver(status):
    """Our kernels fail with this CUDA error, while torch's work."""
    library().standin_set_driver_status(status)
    try:
        yield
    finally:
        library().standin_set_driver_status(0)


def add_other_device():
    """Adds the device "other". That cannot be undone, so call it in a child process."""
    import torch

    library("torch_devices").standin_add_other_device()
    module = types.ModuleType("torch.other")
    module.is_available = lambda: True
    module.device_count = lambda: 1
    module.current_device = lambda: 0
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    module._is_in_bad_fork = lambda: False
    module.manual_seed_all = lambda seed: None
    torch.utils.rename_privateuse1_backend("other")
    torch._register_device_module("other", module)
