"""A whole step in Paddle on one rank: forward, backward, and Momentum."""

import dataclasses
import json
import subprocess
import sys

import pytest

from pyshard.bench.report import HeadSizes


@pytest.mark.parametrize(
    ("batch", "who", "over"),
    [(128, "textbook", "pyshard"), (512, "pyshard, frozen", "three bare products")],
    ids=["textbook", "products"],
)
def test_step(report, sizes, batch, who, over):
    case = HeadSizes(classes=sizes.classes, width=sizes.width, batch=batch, sample_rate=0.1)
    job = {"sizes": dataclasses.asdict(case), "contenders": [who, over], "rounds": sizes.rounds}
    command = [sys.executable, "-m", "benchmarks.paddle_heads", json.dumps(job)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    medians = json.loads(output.splitlines()[-1])
    group = f"a step in Paddle, in interleaved rounds: {case}"
    for name, seconds in medians.items():
        report(group, f"{name} (s)", case.classes, seconds)
    report(group, "the first over the second", case.classes, medians[who] / medians[over])
