"""Chooses one rank to show a warning that several ranks have.

No collective call is needed, so a warning that only some ranks have is still shown. The ranks agree
through the key-value store that their process group already uses.
"""

import hashlib
import sys
import time
from typing import Any

# How long the others leave a warning to rank 0, whose output is the one that people read.
_PATIENCE_SECONDS = 2
_POLL_SECONDS = 0.01


def default_store() -> Any:
    """Return the key-value store that torch's default process group was set up through."""
    return sys.modules["torch.distributed.distributed_c10d"]._get_default_store()  # noqa: SLF001


def should_show(message: str) -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return True
    # A forked worker shares its parent's connection to the store, and must leave that alone.
    if distributed.get_world_size() == 1 or sys.modules["torch"].utils.data.get_worker_info():
        return True
    key = f"pyshard/warning/{hashlib.sha256(ascii(message).encode()).hexdigest()}"
    try:
        return _claim(default_store(), key, distributed.get_rank())
    except RuntimeError:  # The store has gone with the rank that ran it.
        return True


def _claim(store: Any, key: str, rank: int) -> bool:
    if rank == 0:
        store.set(key, "0")
        return True
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not store.check([key]) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return int(store.compare_set(key, "", str(rank))) == rank
