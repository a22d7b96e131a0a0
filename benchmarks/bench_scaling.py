"""How time and memory grow with the classes and the ranks. One run each, with narrow centres."""

import resource
import shutil
import sys
import time

import numpy as np
import pytest

from benchmarks.memory import peak_bytes
from benchmarks.runs import write_arcface_torch
from pyshard import Partition, convert, reshard
from pyshard.data.names import match_names
from pyshard.storage.paths import locate

NARROWING = 16


def run(report, by, x, who, command):
    start = time.perf_counter()
    peak = peak_bytes(command)
    report(f"reshard on disk: seconds by {by}", who, x, time.perf_counter() - start)
    report(f"reshard on disk: peak memory (GB) by {by}", who, x, peak / 1e9)


def compare(report, by, x, source, ranks):
    new = source.with_name("new")
    for who, command in {
        "pyshard": [
            sys.executable,
            "-m",
            "pyshard",
            "reshard",
            source,
            new,
            f"--world-size={ranks}",
        ],
        "torch.load, cat, save": [
            sys.executable,
            "-m",
            "benchmarks.torch_script",
            source,
            new,
            str(ranks),
        ],
    }.items():
        run(report, by, x, who, command)
        shutil.rmtree(new)


@pytest.mark.parametrize("share", [1, 3, 10])
def test_classes(report, sizes, tmp_path, share):
    classes = share * sizes.classes
    source = write_arcface_torch(
        tmp_path / "run", classes, sizes.width // NARROWING, sizes.old_ranks
    )
    compare(report, "classes", classes, source, sizes.new_ranks)
    shutil.rmtree(source)


def test_ranks(report, sizes, tmp_path):
    source = write_arcface_torch(
        tmp_path / "run", sizes.classes, sizes.width // NARROWING, sizes.old_ranks
    )
    whole = np.ones((sizes.classes, sizes.width // 4), np.float32)
    for ranks in (2, 16, 128, 1024):
        compare(report, "ranks", ranks, source, ranks)
        shards, target = np.array_split(whole, ranks), Partition.balanced(sizes.classes, ranks - 1)
        out, times = reshard(shards, target), []
        for _ in range(sizes.rounds):
            start = time.perf_counter()
            reshard(shards, target, out=out)
            times.append(time.perf_counter() - start)
        report("reshard in memory: seconds by ranks", "pyshard", ranks, float(np.median(times)))
    shutil.rmtree(source)


def children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def test_remap_by_names(compare, tmp_path):
    """A tenth of the identities are dropped, as many are added, and all are shuffled."""
    count = 2_000_000
    ids = np.random.default_rng(0).choice(1 << 40, count + count // 10, replace=False)
    names = [f"m.0{number:x}" for number in ids.tolist()]
    old, new = tmp_path / "old.txt", tmp_path / "new.txt"
    old.write_text("\n".join(names[:count]))
    new.write_text("\n".join(sorted(names[count // 10 :])))

    def with_a_dict():
        classes = {name: number for number, name in enumerate(new.read_text().split())}
        return [classes.get(name, -1) for name in old.read_text().split()]

    def ours():
        lists = locate(old, "old"), locate(new, "new")
        return match_names(*lists, None, count, skip_lines=[0], different_people=True)

    contenders = {"a dict, with no checks": with_a_dict, "pyshard": ours}
    compare("remap: matching 2M names", contenders, over="a dict, with no checks", rounds=3)


def test_permuting_remap(report, sizes, tmp_path):
    """Every new shard takes rows from every old one."""
    trained = write_arcface_torch(
        tmp_path / "run", sizes.classes, sizes.width // NARROWING, sizes.old_ranks
    )
    source, new, mapping = tmp_path / "old", tmp_path / "new", tmp_path / "mapping.txt"
    np.savetxt(mapping, np.random.default_rng(0).permutation(sizes.classes), "%d")
    command = [sys.executable, "-m", "pyshard", "remap", source, new, "--mapping", mapping]
    for ranks in (16, 256, 1024, 4096):
        convert(trained, source, format="pyshard", world_size=ranks)
        start, cpu_start = time.perf_counter(), children_cpu_seconds()
        peak = peak_bytes(command)
        figures = {
            "seconds": time.perf_counter() - start,
            "CPU seconds": children_cpu_seconds() - cpu_start,
            "peak memory (GB)": peak / 1e9,
        }
        for name, value in figures.items():
            report(f"permuting remap: {name} by ranks", "pyshard", ranks, value)
        shutil.rmtree(source)
        shutil.rmtree(new)
    shutil.rmtree(trained)
