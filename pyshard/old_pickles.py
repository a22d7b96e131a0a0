"""Opens the heads and samplers that release 0.1 pickled whole.

Those pickles name private classes that are gone. Newer ones name only public classes: each sets
`__module__` to its public path, and pickles its private parts as plain values.
"""

import sys
from types import ModuleType
from typing import Any

_REMOVED_CLASSES = {
    "pyshard.head.recycler": "Recycler",
    "pyshard.paddle.batch": "Gatherer",
    "pyshard.paddle.collectives": "Ranks",
    "pyshard.training.batch": "Gatherer",
    "pyshard.training.collectives": "Ranks",
    "pyshard.training.recycler": "Recycler",
    "pyshard.training.shard": "Shard",
}


class _Attributes:
    """Takes the attributes of an instance of any removed class."""


# A pickle names the head or sampler before its parts, and importing either imports this module.
for _module, _name in _REMOVED_CLASSES.items():
    setattr(sys.modules.setdefault(_module, ModuleType(_module)), _name, _Attributes)


def upgrade_head(state: dict[str, Any]) -> dict[str, Any]:
    """Return a head's pickled state in today's form."""
    if "_gather" not in state:
        return state
    shard = state["_shard"]
    kept = {name: value for name, value in state.items() if name not in ("_gather", "_memory")}
    comm = shard.ranks.rank, shard.ranks.size
    return kept | {"_shard": (shard.partition.sizes, comm, shard.seed)}


def upgrade_sampler(state: dict[str, Any]) -> dict[str, Any]:
    """Return a sampler's pickled state in today's form."""
    if "_epoch" not in state:
        return state
    state = dict(state)
    ranks, batches = state.pop("_ranks"), state["_advanced" if state["_is_told"] else "_yielded"]
    position = state.pop("_epoch"), state["_start"] + batches * state["global_batch_size"]
    return state | {
        "_comm": (ranks.rank, ranks.size),
        "_start": position,
        "_advanced": position,
        "_yielded": 0,
        "_carries_over": None,
    }
