"""Records in a state dict which classes it holds, so that no rank loads another rank's."""

from collections.abc import Callable
from typing import Any

import numpy as np
from paddle import Tensor

from pyshard.checkpoint.optimizer_state import OWN_CLASSES
from pyshard.head.shard import ClassRange, Shard, require_same_classes
from pyshard.paddle.backend import from_numpy

PACKAGE = "pyshard.paddle"
CLASS_RANGE_KEY = OWN_CLASSES


def is_class_range_key(key: Any) -> bool:
    return isinstance(key, str) and key.rpartition(".")[2] == CLASS_RANGE_KEY


def class_range_tensor(shard: Shard[Any]) -> Tensor:
    return from_numpy(np.array(ClassRange.of(shard), np.int64))


def require_own_class_range(record: Any, shard: Shard[Any], name: str) -> None:
    """Raise unless `record`, a tensor or an array, is this shard's range of classes."""
    require_same_classes(ClassRange(*record.tolist()), shard, name, PACKAGE)


def entry(tensor: Tensor, name: str, load: Callable[[Any], None]) -> Tensor:
    """Make a tensor an entry of a state dict, which `set_state_dict` restores by calling `load`."""
    tensor.name = name
    tensor.set_value = load
    return tensor
