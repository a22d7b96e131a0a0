"""Reading and packing RecordIO from a warm page cache, loading batches, and scoring pairs."""

import io
import mmap
import multiprocessing
import shutil
import struct
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch.utils.data import default_collate

from benchmarks.memory import peak_bytes
from pyshard import ElasticBatchSampler
from pyshard.data import RecordDataset, score_pairs
from pyshard.trainer.augmentation import augmented
from pyshard.trainer.batches import Batches, endless_batches
from pyshard.trainer.ranks import Ranks
from pyshard.trainer.recipe import read_recipe

GLINT360K, WEBFACE42M = 17_091_657, 42_474_557
FIELDS = [("magic", "<u4"), ("length", "<u4"), ("flag", "<u4"), ("label", "<f4"), ("ids", "<u8", 2)]


def write_records(path, count, payload_bytes):
    """With insightface's header, which is key 0 and comes last. Returns the images' offsets."""
    records = np.zeros(count + 1, [*FIELDS, ("payload", "u1", payload_bytes)])
    records["magic"], records["length"] = 0xCED7230A, 24 + payload_bytes
    records["label"] = np.arange(count + 1) // 50
    records["payload"][:-1] = 1
    records["flag"][-1] = 2
    records["payload"][-1, :8] = np.full(2, count + 1, "<f4").view("u1")
    records.tofile(path)
    offsets = np.arange(count + 1) * records.itemsize
    with path.with_suffix(".idx").open("w") as file:
        file.writelines(f"{n + 1}\t{n * records.itemsize}\n" for n in range(count))
        file.write(f"0\t{offsets[-1]}\n")
    return offsets[:-1]


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def test_reading(compare, folder):
    offsets = write_records(folder / "train.rec", 50_000, 3900).tolist()
    order = np.random.default_rng(0).permutation(len(offsets)).tolist()
    dataset = RecordDataset(folder)
    with (folder / "train.rec").open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def bare():
        for i in order:
            offset = offsets[i]
            _, length, _, _ = struct.unpack_from("<IIIf", memory, offset)
            memory[offset + 32 : offset + 8 + length]

    def ours():
        for i in order:
            dataset.encoded(i)

    contenders = {"mmap, with no checks": bare, "pyshard": ours}
    compare("50,000 records of 3.9 kB, in random order", contenders, over="mmap, with no checks")


def test_opening(report, folder):
    write_records(folder / "train.rec", GLINT360K, 8)
    start = time.perf_counter()
    assert len(RecordDataset(folder)) == GLINT360K
    report("opening a RecordIO file", "seconds", GLINT360K, time.perf_counter() - start)

    python = [sys.executable, "-c"]
    code = "from pyshard.data import RecordDataset"
    used = peak_bytes([*python, f"{code}; RecordDataset({str(folder)!r})"]) - peak_bytes(
        [*python, code]
    )
    report("opening a RecordIO file", "peak bytes for each record", GLINT360K, used / GLINT360K)


def test_shuffling(report):
    start = time.perf_counter()
    next(iter(ElasticBatchSampler(WEBFACE42M, 4096)))
    report("an epoch's first batch", "seconds", WEBFACE42M, time.perf_counter() - start)


def test_scoring_pairs(compare, report):
    pairs = 50_000
    embeddings = np.random.default_rng(0).standard_normal((2 * pairs, 512), np.float32)
    same = np.arange(pairs) % 2 == 0

    def bare():
        units = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
        np.square(units[0::2] - units[1::2]).sum(axis=1)

    contenders = {"float32 distances alone": bare, "pyshard": lambda: score_pairs(embeddings, same)}
    compare("scoring 50,000 pairs of size 512", contenders, over="float32 distances alone")
    tracemalloc.start()
    score_pairs(embeddings, same)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    report("scoring pairs", "peak memory over the input's", pairs, peak / embeddings.nbytes)


def write_photographs(folder, people, images=50):
    """Smooth 112 x 112 JPEGs of about 4 kB, which is the size of MS1MV3's."""
    random, encoded = np.random.default_rng(0), []
    for _ in range(images):
        pixels = random.integers(60, 200, size=(7, 7, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((112, 112)).save(file := io.BytesIO(), "JPEG", quality=95)
        encoded.append(file.getvalue())
    for person in range(people):
        (folder / f"{person}").mkdir(parents=True)
        for number, data in enumerate(encoded):
            (folder / f"{person}/{number}.jpg").write_bytes(data)
    return folder


def pack_command(source, out):
    return [sys.executable, "-m", "pyshard", "pack", str(source), str(out), "--quiet"]


def test_packing_over_tar(compare, report, folder):
    people, out = write_photographs(folder / "people", 4000), folder / "out"

    def run(*commands):
        shutil.rmtree(out, ignore_errors=True)
        for command in commands:
            subprocess.run(command, check=True)

    tar = ["mkdir", out], ["tar", "cf", out / "all.tar", "-C", folder, "people"]
    contenders = {
        "tar": lambda: run(*tar),
        "tar and sync": lambda: run(*tar, ["sync", out / "all.tar"]),
        "pyshard pack": lambda: run(pack_command(people, out)),
    }
    compare("packing 200,000 JPEGs", contenders, over="tar")
    for count, source in ((20_000, write_photographs(folder / "few", 400)), (200_000, people)):
        run()
        report(
            "pack: peak memory (MB)", "pyshard", count, peak_bytes(pack_command(source, out)) / 1e6
        )


def test_the_loader_over_pillow_and_torchvision(compare, folder):
    """Ours flips and normalises on the device, so it is timed with and without that."""
    transforms = pytest.importorskip("torchvision.transforms")
    subprocess.run(
        pack_command(write_photographs(folder / "people", 100), folder / "set"), check=True
    )
    steps = [transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize([0.5] * 3, [0.5] * 3)])
    records, recipe = RecordDataset(folder / "set"), read_recipe("ms1mv3_r50", ["batch_size=125"])
    order = np.random.default_rng(0).permutation(len(records)).reshape(-1, 125).tolist()
    batches, labels = Batches(records, recipe), records.labels.tolist()

    def usual():
        for indices in order:
            images = (Image.open(io.BytesIO(records.encoded(i))) for i in indices)
            default_collate(
                [(transform(x), labels[i]) for x, i in zip(images, indices, strict=True)]
            )

    def ours(on_host):
        for indices in order:
            batch = batches[indices]
            if on_host:
                augmented(batch.pixels, recipe, 0, slice(None))

    contenders = {
        "Pillow and torchvision": usual,
        "pyshard": lambda: ours(False),
        "pyshard, with the device's part": lambda: ours(True),
    }
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        compare("loading 5,000 images on one core", contenders, over="pyshard")
    finally:
        torch.set_num_threads(threads)


def test_the_start_of_training_on_42_million_records(report, folder):
    write_records(folder / "train.rec", WEBFACE42M, 8)
    (folder / "property").write_text(f"{WEBFACE42M // 50 + 1}\n")
    start = time.perf_counter()
    records = RecordDataset(folder)
    recipe = read_recipe("ms1mv3_r50", ["batch_size=128", "workers=2"])
    sampler = ElasticBatchSampler(len(records), recipe.step_size)
    batches = endless_batches(records, sampler, recipe, Ranks(torch.device("cpu")))
    next(batches)
    report("from opening to the first batch", "seconds", WEBFACE42M, time.perf_counter() - start)
    for _ in range(300):  # These records hold no images, but each is looked up and read.
        next(batches)
    workers = [psutil.Process(each.pid) for each in multiprocessing.active_children()]
    private = max(each.memory_full_info().uss for each in workers)
    report("a loader worker's own memory", "MB", WEBFACE42M, private / 1e6)
