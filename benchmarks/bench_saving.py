"""Saving in the background. With half the classes, centres and momentum are 2 GB by default."""

import json
import os
import shutil
import subprocess
import time
from collections import defaultdict
from itertools import count
from statistics import median

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import pyshard
from benchmarks.bench_ranks import extra_memory
from pyshard.checkpoint.formats.pyshard_format import MANIFEST
from pyshard.resume import steps
from pyshard.storage.paths import locate
from tests.ranks import run_ranks


def training_state(classes, width):
    head = pyshard.PartialFC(width, classes, sample_rate=0.01)
    optimizer = pyshard.optim.SGD(head.parameters(), lr=0.1, momentum=0.9)
    head(torch.randn(8, width), torch.arange(8)).backward()
    optimizer.step()
    optimizer.zero_grad()
    return {"head": head, "optimizer": optimizer}


# Each way returns when training could go on, with a function that waits for the rest.


def with_pyshard(state, folder):
    checkpointer, numbers = pyshard.Checkpointer(folder / "new"), count()

    def save():
        checkpointer.save(next(numbers), state)
        return checkpointer.wait

    return save


def tensors_of(state):
    weight = state["head"].weight
    return {"weight": weight.detach(), **state["optimizer"].state[weight]}


def with_dcp(state, folder, **options):
    return lambda: dcp.async_save(tensors_of(state), checkpoint_id=folder / "new", **options).result


def with_dcp_reusing_memory(state, folder):
    options = StagingOptions(
        use_pinned_memory=False,
        use_shared_memory=False,
        use_async_staging=False,
        use_non_blocking_copy=False,
    )
    return with_dcp(state, folder, async_stager=DefaultStager(options))


def with_a_memory_copy(state, _):
    sources = tensors_of(state).values()
    targets = [torch.empty(source.shape) for source in sources]

    def copy():
        for source, target in zip(sources, targets, strict=True):
            target.copy_(source)

    return copy


def with_cp(state, folder):
    pyshard.save_training_state(folder / "old", state)

    def copy():
        subprocess.run(["cp", "-r", "--reflink=never", "old", "new"], cwd=folder, check=True)
        os.sync()

    return lambda: copy


WAYS = {
    "pyshard": with_pyshard,
    "dcp.async_save": with_dcp,
    "dcp.async_save, reusing memory": with_dcp_reusing_memory,
    "a memory copy": with_a_memory_copy,
    "cp -r and sync": with_cp,
}


def times(folder, classes, width, rounds, threads):
    """The ways take turns, and their first round does not count."""
    torch.set_num_threads(threads)
    state = training_state(classes, width)
    ways = {who: prepare(state, folder) for who, prepare in WAYS.items()}
    stalled, durable = defaultdict(list), defaultdict(list)
    for _ in range(rounds + 1):
        for who, save in ways.items():
            shutil.rmtree(folder / "new", ignore_errors=True)
            os.sync()
            start = time.perf_counter()
            wait = save()
            stalled[who].append(time.perf_counter() - start)
            if wait:
                wait()
                durable[who].append(time.perf_counter() - start)
    del stalled["cp -r and sync"]
    return [{who: median(each[1:]) for who, each in found.items()} for found in (stalled, durable)]


def test_times(report, sizes, tmp_path):
    classes, threads = sizes.classes // 2, torch.get_num_threads()
    ((stalled, durable),) = run_ranks(
        1, times, tmp_path, classes, sizes.width, sizes.rounds, threads
    )
    for who, seconds in stalled.items():
        report("background save: training stalls (s)", who, classes, seconds)
    for who, seconds in durable.items():
        report("background save: until it is durable (s)", who, classes, seconds)
    shutil.rmtree(tmp_path)


def test_pruning(compare, tmp_path):
    """A run that keeps every step, so that nothing is removed."""
    kept, root = 5000, locate(tmp_path, "path")
    manifests = [steps.folder_of(root, step).path / MANIFEST for step in range(kept)]
    for manifest in manifests:
        manifest.parent.mkdir()
        manifest.write_text(json.dumps({"format": "pyshard", "run": {"id": "0", "parent": None}}))
    writer = steps.RunWriter(root, kept - 1, damaged=(), rewind=False)
    contenders = {
        "a stat of each manifest": lambda: [os.stat(manifest) for manifest in manifests],
        "pyshard": lambda: (writer.begin(kept - 1), writer.finish(kept - 1, keep=kept)),
    }
    compare("pruning after a save, with 5,000 steps", contenders, over="a stat of each manifest")


def memory(who, folder, classes, width):
    state = training_state(classes, width)

    def save_three_times():
        save = WAYS[who](state, folder)
        for _ in range(3):
            save()()

    return extra_memory(save_three_times) - 2 * state["head"].weight.nbytes


def test_memory(report, sizes, tmp_path):
    for who in ("pyshard", "dcp.async_save"):
        (extra,) = run_ranks(1, memory, who, tmp_path, sizes.classes // 2, sizes.width)
        report("background save: memory beyond one copy (MB)", who, sizes.classes // 2, extra / 1e6)
        shutil.rmtree(tmp_path / "new")
