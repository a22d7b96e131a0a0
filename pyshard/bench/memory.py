"""Refuses a benchmark that would not fit, before it allocates any memory."""

import math
import resource
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from pyshard.bench.devices import BenchDevice
from pyshard.bench.report import HeadSizes, ReshardSizes
from pyshard.errors import UnavailableError

_FLOAT = 4
# The check's chunks, and what the allocator keeps of them.
_RESHARD_OVERHEAD = 160 << 20
# A rank's views in each library, and its part of the plan.
_RANK_OVERHEAD = 4 << 10
# What torch loads on first use, BLAS's workspaces, and what the allocator keeps.
_HEAD_OVERHEAD = 400 << 20


@dataclass(frozen=True)
class FreeMemory:
    size: int
    # Completes "3 GB is free ...".
    where: str


@dataclass(frozen=True, kw_only=True)
class _Hierarchy:
    """The names that one version of control groups uses."""

    mount: str
    limit: str
    usage: str
    cache_keys: tuple[str, ...]


_V1 = _Hierarchy(
    mount="sys/fs/cgroup/memory",
    limit="memory.limit_in_bytes",
    usage="memory.usage_in_bytes",
    cache_keys=("total_active_file", "total_inactive_file"),
)
_V2 = _Hierarchy(
    mount="sys/fs/cgroup",
    limit="memory.max",
    usage="memory.current",
    cache_keys=("active_file", "inactive_file"),
)


def free_memory(device: BenchDevice) -> FreeMemory:
    """Return the memory that is free under the tightest of the limits that apply."""
    if device.is_gpu:
        import torch

        size, _ = torch.cuda.mem_get_info(device.name)
        return FreeMemory(size, f"on {device.name}")

    limits = [FreeMemory(psutil.virtual_memory().available, "on this machine")]
    for size in free_in_cgroups(Path("/")):
        limits.append(FreeMemory(size, "under the limit of this container or job"))
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        size = address_space - psutil.Process().memory_info().vms
        limits.append(FreeMemory(max(0, size), "under `ulimit -v`"))
    return min(limits, key=lambda limit: limit.size)


def free_in_cgroups(root: Path) -> Iterator[int]:
    """Yield the free memory of each limited control group. psutil sees only the machine."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            hierarchy = _V2
        elif "memory" in controllers.split(","):
            hierarchy = _V1
        else:
            continue
        # Slurm limits the job, some levels above the task. A container may see only the top.
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            size = _free_in_group(root / hierarchy.mount / level, hierarchy)
            if size is not None:
                yield size


def _free_in_group(folder: Path, hierarchy: _Hierarchy) -> int | None:
    try:
        limit = (folder / hierarchy.limit).read_text().strip()
        usage = int((folder / hierarchy.usage).read_text())
        lines = (folder / "memory.stat").read_text().splitlines()
    except OSError:
        return None
    if limit == "max":
        return None
    # Cached files count as usage, but the kernel drops them to make room.
    statistics = dict(line.split() for line in lines)
    cache = sum(int(statistics.get(key, 0)) for key in hierarchy.cache_keys)
    return max(0, int(limit) - usage + cache)


def needed_for_resharding(sizes: ReshardSizes) -> int:
    shards = 2 * sizes.classes * sizes.width * _FLOAT
    # To cast, torch.cat makes temporary copies of a new shard's pieces.
    pieces = math.ceil(sizes.classes / sizes.new_ranks) * sizes.width * _FLOAT
    formula = 2 * (sizes.classes + sizes.width) * _FLOAT
    ranks = (sizes.old_ranks + sizes.new_ranks) * _RANK_OVERHEAD
    return shards + pieces + formula + ranks + _RESHARD_OVERHEAD


def needed_for_head(sizes: HeadSizes) -> int:
    """Estimate the peak. Rounds are interleaved, so all contenders are in memory at once."""
    # The textbook's sample is never smaller than the batch.
    sampled = max(sizes.sampled, min(sizes.batch, sizes.classes))
    centres = sizes.classes * sizes.width * _FLOAT
    sample = sampled * sizes.width * _FLOAT
    logits = sampled * sizes.batch * _FLOAT
    embeddings = sizes.batch * sizes.width * _FLOAT

    # The centres, and the momentum of each of two optimizers.
    ours = 3 * centres + 2 * sample + logits
    # The centres, their momentum, their gradient, and that again with weight decay.
    textbook = 4 * centres + 4 * sample + 5 * logits
    products = 2 * sample + logits
    # Sampling sorts a score for each class, with its index.
    scores = 32 * sizes.classes
    return ours + textbook + products + scores + 20 * embeddings + _HEAD_OVERHEAD


def require_room(free: FreeMemory, resharding: ReshardSizes, head: HeadSizes | None) -> None:
    """Raise unless each job fits. The resharding's memory is freed before the head's is taken."""

    def needed(classes: int) -> int:
        size = needed_for_resharding(replace(resharding, classes=classes))
        if head is not None:
            size = max(size, needed_for_head(replace(head, classes=classes)))
        return size

    size = needed(resharding.classes)
    if size <= free.size:
        return

    most = _most_classes(needed, free)
    remedies = [f"lower --classes to {most}" if most else "free some memory"]
    remedies.append("lower --width" if head is None else "lower --width, --batch or --sample-rate")
    if head is not None and needed_for_resharding(resharding) <= free.size:
        remedies.append("pass --no-head")
    raise UnavailableError(
        f"These sizes need about {size / 1e9:,.2f} GB, but {free.size / 1e9:,.2f} GB is free "
        f"{free.where}. To fit, {'; or '.join(remedies)}."
    )


def _most_classes(needed: Callable[[int], int], free: FreeMemory) -> int:
    """Return the most classes that fit with a tenth to spare, since free memory changes."""
    candidates = range(1, free.size // _FLOAT)
    most = bisect_right(candidates, 0.9 * free.size, key=needed)
    unit: int = 10 ** max(0, len(str(most)) - 2)
    return most // unit * unit
