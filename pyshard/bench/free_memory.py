"""How much more memory this process may take."""

import resource
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from pyshard.bench.devices import Device


@dataclass(frozen=True)
class Free:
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


def free_memory(device: Device) -> Free:
    """Under the tightest of the limits that apply."""
    if device.is_gpu:
        import torch

        size, _ = torch.cuda.mem_get_info(device.name)
        return Free(size, f"on {device.name}")

    limits = [Free(psutil.virtual_memory().available, "on this machine")]
    for size in free_in_cgroups(Path("/")):
        limits.append(Free(size, "under the limit of this container or job"))
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        size = address_space - psutil.Process().memory_info().vms
        limits.append(Free(max(0, size), "under `ulimit -v`"))
    return min(limits, key=lambda limit: limit.size)


def free_in_cgroups(root: Path) -> Iterator[int]:
    """For each limited control group that holds this process. psutil sees only the machine."""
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
