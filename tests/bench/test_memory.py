import re
import resource
import sys

import psutil
import pytest
import torch

from benchmarks.memory import peak_bytes
from pyshard.bench import memory, run
from pyshard.bench.devices import NumpyHost, TorchDevice
from pyshard.bench.memory import FreeMemory, free_in_cgroups
from pyshard.bench.report import HeadSizes, ReshardSizes
from pyshard.errors import UnavailableError


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def test_a_jobs_limit_is_found_above_its_task(tmp_path):
    write(tmp_path, {"proc/self/cgroup": "0::/job_7/task_0"})
    group = {"memory.current": 700, "memory.stat": "anon 400\nactive_file 100\ninactive_file 200"}
    write(tmp_path / "sys/fs/cgroup/job_7", group | {"memory.max": 1000})
    write(tmp_path / "sys/fs/cgroup/job_7/task_0", group | {"memory.max": "max"})
    assert list(free_in_cgroups(tmp_path)) == [600]


def test_a_container_on_cgroups_v1_sees_only_the_top(tmp_path):
    write(tmp_path, {"proc/self/cgroup": "5:cpu:/docker/a\n4:memory:/docker/a\n0::/"})
    group = {
        "memory.limit_in_bytes": 1000,
        "memory.usage_in_bytes": 700,
        "memory.stat": "inactive_file 1\ntotal_inactive_file 50",
    }
    write(tmp_path / "sys/fs/cgroup/memory", group)
    assert list(free_in_cgroups(tmp_path)) == [350]


def test_without_cgroups_there_is_no_limit(tmp_path):
    assert list(free_in_cgroups(tmp_path)) == []


def test_a_limit_refuses_the_run_before_it_allocates(bench, monkeypatch):
    monkeypatch.setattr(memory, "free_in_cgroups", lambda _: [10**12, 10**7])
    monkeypatch.setattr(run, "ShardBuffers", lambda *_: pytest.fail("It allocated."))
    status, out, errors = bench()
    assert (status, out) == (1, "")
    assert re.search(r"need about [\d.]+ GB, but 0.01 GB is free under the limit of this", errors)


def test_a_limit_on_the_address_space_counts(monkeypatch):
    limit = psutil.Process().memory_info().vms + 10**8
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    assert "ulimit -v" in memory.free_memory(NumpyHost()).where


def test_a_gpu_is_asked_for_its_own_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", {"cuda:1": (5, 80)}.get)
    assert memory.free_memory(TorchDevice("cuda:1")) == FreeMemory(5, "on cuda:1")


def sizes(classes, width=512, batch=128, sample_rate=0.1):
    return (
        ReshardSizes(classes=classes, width=width, old_ranks=8, new_ranks=6),
        HeadSizes(classes=classes, width=width, batch=batch, sample_rate=sample_rate),
    )


def test_the_remedies_that_a_refusal_names_work():
    free = FreeMemory(8 * 10**9, "here")
    resharding, head = sizes(1_000_000)
    with pytest.raises(UnavailableError, match="pass --no-head") as refusal:
        memory.require_room(free, resharding, head)
    memory.require_room(free, resharding, None)

    most = int(re.search(r"--classes to (\d+)", str(refusal.value))[1])
    memory.require_room(free, *sizes(most))
    with pytest.raises(UnavailableError):
        memory.require_room(free, *sizes(most * 5 // 4))


@pytest.mark.parametrize("has_head", [False, True])
def test_the_estimate_covers_the_real_peak_without_doubling_it(has_head):
    resharding, head = sizes(50_000)
    command = [sys.executable, "-m", "pyshard", "bench", "--classes=50000", "--rounds=1"]
    if has_head:
        estimate = memory.needed_for_head(head)
    else:
        estimate = memory.needed_for_resharding(resharding)
        command.append("--no-head")
    imports = peak_bytes([sys.executable, "-c", "import torch, pyshard.cli, pyshard.bench.run"])
    assert estimate / 2 < peak_bytes(command) - imports < estimate
