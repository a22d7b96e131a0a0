"""Resharding on one GPU, beside torch and a device-to-device copy."""

import pytest

from pyshard.bench.devices import find_device
from pyshard.bench.resharding import BARE_COPY, LAYOUTS, Resharding, ShardBuffers, ShardLayout

pytestmark = pytest.mark.gpu

NARROW = {"dtype": "bfloat16", "out_dtype": "bfloat16"}
EVERY_LAYOUT = LAYOUTS | {
    "columns, in bfloat16": ShardLayout(axis=1, out_axis=1, **NARROW),
    "columns to rows, in bfloat16": ShardLayout(axis=1, out_axis=0, **NARROW),
    "rows to columns, in bfloat16": ShardLayout(axis=0, out_axis=1, **NARROW),
    "columns to rows, with a cast": ShardLayout(axis=1, out_axis=0, out_dtype="bfloat16"),
}


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
def test_reshard(compare, reshard_sizes, layout):
    job = Resharding(ShardBuffers(reshard_sizes, find_device("cuda")), EVERY_LAYOUT[layout])
    compare(f"GPU, {layout}", job.checked_contenders(), over=BARE_COPY, device="cuda")
