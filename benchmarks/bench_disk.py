"""Whole commands, start-up included, with a warm page cache, until the output is on the disk."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.memory import peak_bytes
from benchmarks.runs import write_arcface_torch

PYSHARD = [sys.executable, "-m", "pyshard"]
SCRIPT = [sys.executable, Path(__file__).with_name("torch_script.py")]


@pytest.fixture(scope="module")
def folder(sizes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk")
    write_arcface_torch(folder / "run", sizes.classes, sizes.width, sizes.old_ranks, blocks=49)
    os.sync()
    yield folder
    shutil.rmtree(folder)


def call(command, folder):
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def clear(folder):
    shutil.rmtree(folder / "new", ignore_errors=True)
    os.sync()


WAYS = {
    "cp -r and sync": lambda n: ["cp", "-r", "--reflink=never", "run", "new"],
    "pyshard": lambda n: [*PYSHARD, "reshard", "run", "new", "--world-size", n],
    **{
        f"pyshard, to {to}": lambda n, to=to: [
            *PYSHARD,
            "convert",
            "run",
            "new",
            "--to",
            to,
            "--world-size",
            n,
        ]
        for to in ("pyshard", "dcp", "arcface-paddle")
    },
    "pyshard, from arcface-paddle": lambda n: [
        *PYSHARD,
        "convert",
        "paddle",
        "new",
        "--to",
        "arcface-torch",
        "--world-size",
        n,
    ],
    "torch.load, cat, save": lambda n: [*SCRIPT, "run", "new", n],
}


@pytest.mark.parametrize("who", WAYS)
def test_reshard(measure, sizes, folder, who):
    if "from" in who:
        call([*PYSHARD, "convert", "run", "paddle", "--to", "arcface-paddle"], folder)

    def work():
        call(WAYS[who](str(sizes.new_ranks)), folder)
        os.sync()

    measure("on disk: reshard with momentum", who, work, setup=lambda: clear(folder))


@pytest.mark.parametrize("command", ["--help", "inspect run", "verify run"])
def test_command(measure, folder, command):
    measure(f"pyshard {command}", "pyshard", lambda: call([*PYSHARD, *command.split()], folder))


def peak(source, destination, ranks, to):
    clear(destination.parent)
    return peak_bytes(
        [*PYSHARD, "convert", source, destination, "--to", to, f"--world-size={ranks}"]
    )


def test_memory(report, sizes, folder):
    run, new, ranks = folder / "run", folder / "new", sizes.new_ranks
    figures = {f"to {to}": peak(run, new, ranks, to) for to in ("arcface-torch", "arcface-paddle")}
    clear(folder)
    figures["the torch script"] = peak_bytes([*SCRIPT, run, new, str(ranks)])
    small = write_arcface_torch(folder / "small", sizes.classes, sizes.width // 8, 8)
    figures["to 1,024 ranks"] = peak(small, folder / "many", 1024, "arcface-torch")
    figures["from 1,024 ranks"] = peak(folder / "many", new, ranks, "arcface-paddle")
    long = write_arcface_torch(folder / "long", 10 * sizes.classes, sizes.width // 16, 8)
    figures["10x the classes"] = peak(long, new, ranks, "arcface-paddle")
    for name, count in figures.items():
        report("on disk: peak resident memory (MB)", name, sizes.classes, count / 1e6)
