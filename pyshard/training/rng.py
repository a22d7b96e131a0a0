"""The random streams of Python, NumPy, torch and CUDA, as one."""

import os
import random
from typing import Any

import numpy as np
import torch

from pyshard.errors import integer


def seed_all(seed: int, cuda_deterministic: bool = False) -> None:
    """Seed this process. Add the rank to `seed` for streams that differ between ranks.

    `cuda_deterministic` makes cuDNN, cuBLAS and torch choose repeatable, slower algorithms.
    """
    seed = integer(seed, "seed", 0)
    random.seed(seed)
    # Given the same words as Python's generator, NumPy's would repeat its numbers.
    np.random.seed(seed if seed < 2**32 else np.random.SeedSequence(seed).generate_state(4))
    torch.manual_seed(seed % 2**64)
    if cuda_deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
        torch.use_deterministic_algorithms(True, warn_only=True)


def get_rng_state() -> dict[str, Any]:
    """Tensors and plain values, which `torch.load` accepts. For CUDA, the current device's."""
    return capture_streams(torch.device("cuda"))


def set_rng_state(state: dict[str, Any]) -> None:
    restore_streams(state, torch.device("cuda"))


def _gpu(device: torch.device) -> torch.device:
    """Whose generator goes with work on `device`. Without an index, that is the current GPU."""
    return device if device.type == "cuda" else torch.device("cuda")


def capture_streams(device: torch.device) -> dict[str, Any]:
    """`get_rng_state` for work on `device`, which need not be the current one."""
    version, words, gauss = random.getstate()
    numpy: Any = np.random.get_state()
    return {
        "python": (version, torch.tensor(words, device="cpu"), gauss),
        "numpy": (numpy[0], torch.from_numpy(numpy[1].astype(np.int64)), *numpy[2:]),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(_gpu(device)) if torch.cuda.is_initialized() else None,
    }


def restore_streams(state: dict[str, Any], device: torch.device) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    name, words, position, has_gauss, gauss = state["numpy"]
    np.random.set_state((name, np.array(words.tolist(), np.uint32), position, has_gauss, gauss))
    torch.set_rng_state(state["torch"].cpu())
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"].cpu(), _gpu(device))
