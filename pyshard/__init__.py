"""Train, reshard and convert class-sharded (Partial FC) heads.

Names load on first use, so importing pyshard imports no framework, and not even NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyshard.checkpoint.opened import Checkpoint, open_checkpoint
    from pyshard.checkpoint.operations.convert import convert, merge
    from pyshard.checkpoint.operations.remap import remap
    from pyshard.checkpoint.operations.verify import verify
    from pyshard.errors import PyshardError, PyshardWarning
    from pyshard.partition import Partition
    from pyshard.resharding.arrays import reshard, sliced_concat
    from pyshard.resharding.rearrange import rearrange_weight
    from pyshard.training.dcp import dcp_state_dict
    from pyshard.training.ddp import exclude_from_ddp
    from pyshard.training.head import PartialFC
    from pyshard.training.margins import AdaFace, ArcFace, CombinedMargin, CosFace, Margin
    from pyshard.training.redistribute import redistribute
    from pyshard.training.rng import get_rng_state, seed_all, set_rng_state
    from pyshard.training.sampler import ElasticBatchSampler
    from pyshard.training.state.loading import load_training_state
    from pyshard.training.state.saving import save_training_state

__version__ = "0.1.0"

__all__ = [
    "AdaFace",
    "ArcFace",
    "Checkpoint",
    "CombinedMargin",
    "CosFace",
    "ElasticBatchSampler",
    "Margin",
    "PartialFC",
    "Partition",
    "PyshardError",
    "PyshardWarning",
    "convert",
    "dcp_state_dict",
    "exclude_from_ddp",
    "get_rng_state",
    "load_training_state",
    "merge",
    "open_checkpoint",
    "rearrange_weight",
    "redistribute",
    "remap",
    "reshard",
    "save_training_state",
    "seed_all",
    "set_rng_state",
    "sliced_concat",
    "verify",
]

_HOMES = {
    "convert": "checkpoint.operations.convert",
    "merge": "checkpoint.operations.convert",
    "Checkpoint": "checkpoint.opened",
    "open_checkpoint": "checkpoint.opened",
    "remap": "checkpoint.operations.remap",
    "verify": "checkpoint.operations.verify",
    "PyshardError": "errors",
    "PyshardWarning": "errors",
    "Partition": "partition",
    "reshard": "resharding.arrays",
    "sliced_concat": "resharding.arrays",
    "rearrange_weight": "resharding.rearrange",
    "dcp_state_dict": "training.dcp",
    "exclude_from_ddp": "training.ddp",
    "PartialFC": "training.head",
    "load_training_state": "training.state.loading",
    "AdaFace": "training.margins",
    "ArcFace": "training.margins",
    "CombinedMargin": "training.margins",
    "CosFace": "training.margins",
    "Margin": "training.margins",
    "redistribute": "training.redistribute",
    "get_rng_state": "training.rng",
    "seed_all": "training.rng",
    "set_rng_state": "training.rng",
    "ElasticBatchSampler": "training.sampler",
    "save_training_state": "training.state.saving",
}
_SUBMODULES = ("compat", "models", "optim")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"pyshard.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'pyshard' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"pyshard.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBMODULES})
