"""A state dict's record of which classes it holds, so that no rank loads another's."""

from collections.abc import Callable
from typing import Any

import numpy as np
from paddle import Tensor

from pyshard.checkpoint.optimizer_state import OWN_CLASSES
from pyshard.head.shard import Holding, Shard, require_own
from pyshard.paddle.tensors import from_numpy

PACKAGE = "pyshard.paddle"
RECORD = OWN_CLASSES


def is_record(key: Any) -> bool:
    return isinstance(key, str) and key.rpartition(".")[2] == RECORD


def record_of(shard: Shard[Any]) -> Tensor:
    return from_numpy(np.array(Holding.of(shard), np.int64))


def require_own_record(record: Any, shard: Shard[Any], name: str) -> None:
    """`record` is a tensor or an array."""
    require_own(Holding(*record.tolist()), shard, name, PACKAGE)


def entry(tensor: Tensor, name: str, load: Callable[[Any], None]) -> Tensor:
    """For a layer's state dict. `set_state_dict` then calls `load` with the stored value."""
    tensor.name = name
    tensor.set_value = load
    return tensor
