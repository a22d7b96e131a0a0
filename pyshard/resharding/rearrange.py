"""A drop-in for arcface_paddle's `rearrange_weight`."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

from pyshard.errors import ArgumentError, ArgumentTypeError, integer
from pyshard.partition import Partition, require_no_empty_rank
from pyshard.resharding import operands
from pyshard.resharding.arrays import reshard_operands

Weights = TypeVar("Weights", bound=Mapping[str, Any])

_NAME = re.compile(r"((?:[^.]*@)?)([0-9]{5})((?:\..*)?)", re.DOTALL)


def rearrange_weight(
    weight_dict: Weights, init_num_rank: int, new_num_rank: int
) -> Weights | dict[str, Any]:
    """Re-split variables named like `dist@fc@rank@00003.w_0` by Paddle's ceil rule.

    Values are `[D, n]` or `[n]` arrays of any sizes, in any order, of one variable or several.
    With equal rank counts or no entries, the result is `weight_dict` itself.
    """
    if not isinstance(weight_dict, Mapping):
        raise ArgumentTypeError(f"weight_dict must be a dict, got {type(weight_dict).__name__}.")
    old = integer(init_num_rank, "init_num_rank", 1)
    new = integer(new_num_rank, "new_num_rank", 1)
    if old == new or not weight_dict:
        return weight_dict

    variables: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
    for name in weight_dict:
        match = _NAME.fullmatch(name) if isinstance(name, str) else None
        if not match:
            raise ArgumentError(f"{name!r} has no five-digit rank, as dist@fc@rank@00003.w_0 has.")
        if int(match[2]) >= old:
            raise ArgumentError(f"{name!r} is beyond the {old} ranks of init_num_rank.")
        variables[match[1], match[3]].add(int(match[2]))

    jobs = []
    for (prefix, suffix), ranks in sorted(variables.items()):
        if len(ranks) != old:
            missing = next(rank for rank in range(old) if rank not in ranks)
            raise ArgumentError(f"{prefix}{missing:05d}{suffix} is missing from weight_dict.")
        names = [f"{prefix}{rank:05d}{suffix}" for rank in range(old)]
        sources = operands.inputs([weight_dict[name] for name in names], names, -1, "axis")
        target = Partition.ceil(sum(sources.sizes), new)
        jobs.append((prefix, suffix, sources, require_no_empty_rank(target, "arcface_paddle")))
    return {
        f"{prefix}{rank:05d}{suffix}": shard
        for prefix, suffix, sources, target in jobs
        for rank, shard in enumerate(reshard_operands(sources, target))
    }
