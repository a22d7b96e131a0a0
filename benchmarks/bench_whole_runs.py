"""A whole iresnet100 run between PLSC and arcface_torch, timed as in `bench_disk`."""

import os
import shutil

import pytest

from benchmarks.bench_disk import PYSHARD, call, clear
from benchmarks.memory import peak_bytes
from benchmarks.runs import write_arcface_torch
from pyshard.models import create_module


@pytest.fixture(scope="module")
def folder(sizes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole_runs")
    model = create_module({"name": "iresnet100"}, embedding_size=sizes.width)
    write_arcface_torch(folder / "torch", sizes.classes, sizes.width, sizes.old_ranks, model=model)
    call([*PYSHARD, "convert", "torch", "plsc", "--to", "plsc"], folder)
    os.sync()
    yield folder
    shutil.rmtree(folder)


# arcface_torch's run is the larger, since each rank's file has the backbone and its momentum.
WAYS = {
    "cp -r and sync, PLSC's run": ["cp", "-r", "--reflink=never", "plsc", "new"],
    "cp -r and sync, torch's run": ["cp", "-r", "--reflink=never", "torch", "new"],
    "pyshard": [*PYSHARD, "convert", "plsc", "new", "--to", "arcface-torch"],
    "pyshard, back to PLSC": [*PYSHARD, "convert", "torch", "new", "--to", "plsc"],
}


@pytest.mark.parametrize("who", WAYS)
def test_convert(measure, folder, who):
    def work():
        call(WAYS[who], folder)
        os.sync()

    measure("on disk: a whole iresnet100 run", who, work, setup=lambda: clear(folder))


@pytest.mark.parametrize(("source", "to"), [("plsc", "arcface-torch"), ("torch", "plsc")])
def test_memory(report, sizes, folder, source, to):
    clear(folder)
    count = peak_bytes([*PYSHARD, "convert", folder / source, folder / "new", "--to", to])
    report("a whole iresnet100 run: peak resident memory (MB)", to, sizes.classes, count / 1e6)
