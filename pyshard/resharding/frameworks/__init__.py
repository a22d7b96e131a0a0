"""One small adapter for each array library. None is imported until the caller has done so."""

import sys
from typing import Any

import numpy as np

from pyshard.errors import ArgumentTypeError
from pyshard.resharding.frameworks.base import CPU, HOST, UNREACHABLE, Device, Framework
from pyshard.resharding.frameworks.cupy_arrays import CUPY
from pyshard.resharding.frameworks.jax_arrays import JAX
from pyshard.resharding.frameworks.numpy_arrays import NUMPY
from pyshard.resharding.frameworks.paddle_tensors import PADDLE
from pyshard.resharding.frameworks.torch_tensors import TORCH

__all__ = [
    "CPU",
    "HOST",
    "JAX",
    "NUMPY",
    "PADDLE",
    "TORCH",
    "UNREACHABLE",
    "Device",
    "Framework",
    "framework_of",
]

_ARRAY_CLASSES = ((TORCH, "Tensor"), (PADDLE, "Tensor"), (JAX, "Array"), (CUPY, "ndarray"))


def framework_of(array: Any, label: str) -> Framework:
    if isinstance(array, np.ndarray):
        return NUMPY
    for framework, class_name in _ARRAY_CLASSES:
        module = sys.modules.get(framework.module_name)
        if isinstance(array, getattr(module, class_name, ())):
            return framework
    raise ArgumentTypeError(
        f"Expected a NumPy, torch, Paddle, JAX or CuPy array as {label}, "
        f"got {type(array).__name__}."
    )
