"""Seeds, saves and restores the random streams of Python, NumPy, torch and CUDA together."""

import os
from typing import Any

import torch

from pyshard.errors import integer
from pyshard.resume import random_streams


def seed_all(seed: int, cuda_deterministic: bool = False) -> None:
    """Seed Python, NumPy and torch. Add the rank to `seed` for streams that differ between ranks.

    `cuda_deterministic` makes cuDNN, cuBLAS and torch choose repeatable, slower algorithms.
    """
    seed = integer(seed, "seed", 0)
    random_streams.seed(seed)
    torch.manual_seed(seed % 2**64)
    if cuda_deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
        torch.use_deterministic_algorithms(True, warn_only=True)


def get_rng_state() -> dict[str, Any]:
    """Return the state of Python's, NumPy's and torch's generators, and the current GPU's.

    The state holds only tensors and plain values, so `torch.load` accepts it.
    """
    return capture_streams(torch.device("cuda"))


def set_rng_state(state: dict[str, Any]) -> None:
    """Restore the generators from a result of `get_rng_state`."""
    restore_streams(state, torch.device("cuda"))


def _gpu(device: torch.device) -> torch.device:
    """Return the GPU whose generator goes with `device`, which is by default the current one."""
    return device if device.type == "cuda" else torch.device("cuda")


def capture_streams(device: torch.device) -> dict[str, Any]:
    """Do what `get_rng_state` does, for work on `device`, which need not be the current one."""
    return random_streams.capture(torch.from_numpy) | {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(_gpu(device)) if torch.cuda.is_initialized() else None,
    }


def restore_streams(state: dict[str, Any], device: torch.device) -> None:
    random_streams.restore(state)
    torch.set_rng_state(state["torch"].cpu())
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"].cpu(), _gpu(device))
