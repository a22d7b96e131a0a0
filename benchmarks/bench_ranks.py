"""Several processes with one thread each, over gloo on loopback."""

import re
import shutil
import time
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import pyshard
from benchmarks import heads
from pyshard import PartialFC, Partition
from pyshard.bench.head import Training
from pyshard.bench.report import HeadSizes
from tests.ranks import run_ranks


def timed(work, rounds):
    """The median time until the slowest rank is done, after one round of warming up."""
    times = []
    for _ in range(rounds + 1):
        dist.barrier()
        start = time.perf_counter()
        work()
        dist.barrier()
        times.append(time.perf_counter() - start)
    return median(times[1:])


def extra_memory(work):
    """How far the resident size rises."""

    def status(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def save(folder, classes, width):
    head = PartialFC(width, classes)
    pyshard.save_training_state(folder / "ours", {"head": head})
    dcp.save(pyshard.dcp_state_dict(head), checkpoint_id=folder / "dcp")


def load(folder, classes, width, rounds):
    head = PartialFC(width, classes)
    ways = {
        "pyshard": lambda: pyshard.load_training_state(folder / "ours", {"head": head}),
        "dcp.load": lambda: dcp.load(pyshard.dcp_state_dict(head), checkpoint_id=folder / "dcp"),
    }
    return {who: timed(work, rounds) for who, work in ways.items()}


def test_load(report, sizes, tmp_path):
    run_ranks(3, save, tmp_path, sizes.classes, sizes.width)
    for who, seconds in run_ranks(2, load, tmp_path, sizes.classes, sizes.width, sizes.rounds)[
        0
    ].items():
        report("loading 3 ranks' centres on 2 (s)", who, sizes.classes, seconds)
    shutil.rmtree(tmp_path)


def move(classes, width, rounds):
    source = Partition.balanced(classes // 2 * 2, 2)
    target = Partition([classes // 4, source.num_classes - classes // 4])
    local, own = torch.ones(source.sizes[0], width), target.range(dist.get_rank())

    def gather_and_slice():
        whole = local.new_empty(source.num_classes, width)
        dist.all_gather(list(whole.chunk(2)), local)
        return whole[own.start : own.stop].clone()

    ways = {
        "pyshard": lambda: pyshard.redistribute(local, source, target),
        "all-gather and slice": gather_and_slice,
    }
    return {
        who: (timed(work, rounds), extra_memory(work) - len(own) * width * 4)
        for who, work in ways.items()
    }


def test_redistribute(report, sizes):
    first, second = run_ranks(2, move, sizes.classes, sizes.width, sizes.rounds)
    for who in first:
        report("redistribute, halves to 1:3 (s)", who, sizes.classes, first[who][0])
        extra = max(first[who][1], second[who][1]) / 1e6
        report("redistribute: memory beyond the old and new shards (MB)", who, sizes.classes, extra)


def train(classes, width, rounds):
    sizes = HeadSizes(classes=classes, width=width, batch=64, sample_rate=0.1)
    step = heads.frozen(Training.usual(sizes, "cpu"))
    seconds = timed(step, rounds)
    with torch.profiler.profile() as profile:
        step()
    return seconds, sum(event.name.startswith("c10d::") for event in profile.events())


def test_step(report, sizes):
    (seconds, collectives), _ = run_ranks(2, train, sizes.classes, sizes.width, sizes.rounds)
    group = "head step on 2 ranks, rate 0.1, batch 128, frozen"
    report(group, "seconds", sizes.classes, seconds)
    report(group, "collectives", sizes.classes, collectives)
