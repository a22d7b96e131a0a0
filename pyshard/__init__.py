"""Train, reshard and convert class-sharded (Partial FC) heads.

Names load on first use, so importing pyshard imports no framework, and not even NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyshard.checkpoint.convert import convert, merge
    from pyshard.checkpoint.opened import Checkpoint, open_checkpoint
    from pyshard.checkpoint.remap import remap
    from pyshard.checkpoint.verify import verify
    from pyshard.errors import PyshardError, PyshardWarning
    from pyshard.partition import Partition
    from pyshard.resharding.arrays import reshard, sliced_concat
    from pyshard.resharding.rearrange import rearrange_weight

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "Partition",
    "PyshardError",
    "PyshardWarning",
    "convert",
    "merge",
    "open_checkpoint",
    "rearrange_weight",
    "remap",
    "reshard",
    "sliced_concat",
    "verify",
]

_HOMES = {
    "Checkpoint": "checkpoint.opened",
    "convert": "checkpoint.convert",
    "merge": "checkpoint.convert",
    "open_checkpoint": "checkpoint.opened",
    "remap": "checkpoint.remap",
    "verify": "checkpoint.verify",
    "Partition": "partition",
    "PyshardError": "errors",
    "PyshardWarning": "errors",
    "rearrange_weight": "resharding.rearrange",
    "reshard": "resharding.arrays",
    "sliced_concat": "resharding.arrays",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pyshard' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"pyshard.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
