"""Resharding on one GPU, beside torch and a device-to-device copy."""

import pytest
import torch

from benchmarks.bench_memory_reshard import concatenated
from pyshard import Partition, reshard

pytestmark = pytest.mark.gpu

# Queued back to back, so that the time is the device's and not Python's.
CALLS = 10
F32, BF16 = torch.float32, torch.bfloat16
LAYOUTS = {
    "rows": (0, 0, F32, F32),
    "columns": (1, 1, F32, F32),
    "columns, bfloat16": (1, 1, BF16, BF16),
    "transpose to rows": (1, 0, F32, F32),
    "transpose to columns": (0, 1, F32, F32),
    "transpose to rows, bfloat16": (1, 0, BF16, BF16),
    "transpose to columns, bfloat16": (0, 1, BF16, BF16),
    "cast": (0, 0, F32, BF16),
    "transpose and cast": (1, 0, F32, BF16),
}


@pytest.mark.parametrize("who", ["pyshard", "torch.cat(out=)", "device-to-device copy"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_reshard(measure, sizes, layout, who):
    axis, out_axis, source, target = LAYOUTS[layout]
    old, new = (Partition.balanced(sizes.classes, n) for n in (sizes.old_ranks, sizes.new_ranks))

    def allocate(partition, axis, dtype):
        shapes = [(sizes.width, n) if axis else (n, sizes.width) for n in partition.sizes]
        return [torch.rand(shape, dtype=dtype, device="cuda") for shape in shapes]

    shards, out = allocate(old, axis, source), allocate(new, out_axis, target)
    views = [shard.movedim(axis, out_axis) for shard in shards]
    # The copy reads and writes as many bytes in all as the reshard does.
    flat = torch.rand(2, sum(x.nbytes for x in shards + out) // 8, device="cuda")
    work = {
        "pyshard": lambda: reshard(
            shards, new, class_axis=axis, out_class_axis=out_axis, dtype=target, out=out
        ),
        "torch.cat(out=)": lambda: concatenated(torch.cat, views, old, new, out_axis, out),
        "device-to-device copy": lambda: flat[0].copy_(flat[1]),
    }[who]

    def repeat():
        for _ in range(CALLS):
            work()
        torch.cuda.synchronize()

    measure(f"GPU, {layout} ({CALLS} calls)", who, repeat)
