"""Scoring at IJB-C's size, embedding a set, and the audit's search for duplicates."""

import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from benchmarks.bench_data import pack_command, write_photographs
from benchmarks.memory import peak_bytes
from pyshard import PartialFC, open_checkpoint, save_training_state
from pyshard.audit.centres import Centres, tile_side
from pyshard.audit.duplicates import find_duplicates
from pyshard.communicator import LoneCommunicator
from pyshard.data import compare_templates, pool_templates, score_verification
from pyshard.data.ijb import FARS
from pyshard.data.pictures import Pictures
from pyshard.models import ImageInput, create_module
from pyshard.models.evaluation import modules
from pyshard.models.evaluation.embedding import EmbeddingsFile, write_embeddings

IMAGES, ENROLLED, PROBES, PAIRS, SIZE = 469_375, 3531, 19_593, 15_658_489, 512


def ijb_lists(is_bipartite=True):
    """IJB-C pairs enrolled templates with probes. Pairs of any two templates are harder."""
    random, count = np.random.default_rng(0), ENROLLED + PROBES
    names = random.permutation(8 * count)[:count]
    owners = np.sort(np.append(np.arange(count), random.integers(count, size=IMAGES - count)))
    first = np.sort(random.integers(ENROLLED if is_bipartite else count, size=PAIRS))
    second = random.integers(ENROLLED if is_bipartite else 0, count, size=PAIRS)
    second[first == second] = count - 1  # Rounding would order the cosines of 1 by chance.
    first[first == second] = 0
    pairs = names[first], names[second], random.random(PAIRS) < PROBES / PAIRS
    return names[owners], random.integers(6, size=IMAGES), random.uniform(0.1, 1, IMAGES), pairs


def as_insightface_does(embeddings, templates, media, weights, pairs):
    """The method of eval_ijbc.py: a scan for each template, and two vectors fetched for a pair."""
    from sklearn.metrics import roc_curve  # The GPU's benchmarks do without it.

    weighted, names = embeddings * weights[:, None].astype(np.float32), np.unique(templates)
    vectors = np.empty((len(names), SIZE))
    for row, name in enumerate(names):
        own = np.flatnonzero(templates == name)
        vectors[row] = sum(weighted[own[media[own] == m]].mean(0) for m in np.unique(media[own]))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    rows = np.zeros(names[-1] + 1, int)
    rows[names] = np.arange(len(names))
    cosines = np.empty(PAIRS)
    for start in range(0, PAIRS, 100_000):
        first, second = (vectors[rows[each[start : start + 100_000]]] for each in pairs[:2])
        cosines[start : start + 100_000] = (first * second).sum(1)
    fars, tars = (rates[::-1] for rates in roc_curve(pairs[2], cosines)[:2])
    return [tars[np.abs(fars - far).argmin()] for far in FARS]


def as_pyshard_does(embeddings, templates, media, weights, pairs):
    cosines = compare_templates(*pool_templates(embeddings, templates, media, weights), *pairs[:2])
    return list(map(score_verification(cosines, pairs[2]).tar_nearest, FARS))


@pytest.mark.parametrize("is_bipartite", [True, False], ids=["as in IJB-C", "any two"])
def test_pooling_and_scoring(report, is_bipartite):
    embeddings = np.random.default_rng(0).standard_normal((IMAGES, SIZE), np.float32)
    lists, tables = ijb_lists(is_bipartite), []
    group = f"IJB-C's size, with pairs {'as in IJB-C' if is_bipartite else 'of any two templates'}"
    for who, score in (("insightface's method", as_insightface_does), ("pyshard", as_pyshard_does)):
        start = time.perf_counter()
        tables.append(score(embeddings, *lists))
        report(f"{group}: seconds", who, PAIRS, time.perf_counter() - start)
    assert tables[0] == pytest.approx(tables[1], abs=1e-4)


def test_the_memory_of_scoring_an_ijb_folder(report, tmp_path):
    """All that `evaluate` does but run the network: the lists, the embeddings, 1:1 and 1:N."""
    templates, media, weights, pairs = ijb_lists()
    (tmp_path / "meta").mkdir()
    (tmp_path / "loose_crop").mkdir()
    (tmp_path / "loose_crop/1.jpg").touch()

    def write(name, pattern, *columns):
        with (tmp_path / f"meta/ijbc_{name}").open("w") as file:
            file.writelines(map(f"{pattern}\n".format, *(each.tolist() for each in columns)))

    write("face_tid_mid.txt", "1.jpg {} {}", templates, media)
    write("name_5pts_score.txt", "1.jpg 38 51 73 51 56 71 41 92 70 92 {:.3f}", weights)
    write("template_pair_label.txt", "{} {} {:d}", *pairs)
    enrolled, probes = np.unique(pairs[0]), np.unique(pairs[1])
    for name, start in (("gallery_G1", 0), ("gallery_G2", 1)):
        write(f"1N_{name}.csv", "{},{}", enrolled[start::2], np.arange(ENROLLED)[start::2])
    write("1N_probe_mixed.csv", "{},{}", probes, np.arange(len(probes)) % ENROLLED)
    code = f"""if True:
        import numpy, pathlib, pyshard.data.ijb
        ijb = pyshard.data.ijb.Ijb(pathlib.Path({str(tmp_path)!r}))
        scores = ijb.score(numpy.random.default_rng(0).random(({IMAGES}, {SIZE}), "float32"))
        scores.verification.tar_nearest(0.1)
    """
    start = time.perf_counter()
    peak = peak_bytes([sys.executable, "-c", code])
    report("an IJB-C folder, without the network", "peak GB", PAIRS, peak / 1e9)
    report("an IJB-C folder, without the network", "seconds", PAIRS, time.perf_counter() - start)


def compare_embedding(compare, tmp_path, device, people):
    photographs = write_photographs(tmp_path / "people", people, 32)
    subprocess.run(pack_command(photographs, tmp_path / "set"), check=True)
    model, input = create_module({"name": "mbf"}), ImageInput([3, 112, 112])
    embedder = modules.embedder(model, input, 64, torch.device(device))
    images = 2 * torch.rand(64, *input.size, device=device) - 1
    batches = [images, images.flip(3)] * (len(Pictures([tmp_path / "set"])) // 64)

    @torch.no_grad()
    def bare():
        for batch in batches:
            model(batch)

    def ours():
        file = EmbeddingsFile(tmp_path / "out.npy", overwrite=True)
        file.open()
        write_embeddings(file, embedder, Pictures([tmp_path / "set"]), LoneCommunicator(), None)
        file.close()

    contenders = {"the bare network": bare, "pyshard": ours}
    compare(f"embedding with mbf on {device}", contenders, over="the bare network", device=device)


def test_embedding_over_the_bare_network(compare, tmp_path):
    compare_embedding(compare, tmp_path, "cpu", people=8)


def save_head(path, classes):
    head = PartialFC(SIZE, classes)
    head.weight.data[1::100] = head.weight.data[::100]  # One class in a hundred is a duplicate.
    save_training_state(path, {"head": head})
    return torch.nn.functional.normalize(head.weight.detach())


def compare_search(compare, tmp_path, device, classes):
    place = torch.device(device)
    blocks = save_head(tmp_path / "head", classes).to(place).split(tile_side(place))
    buffer = torch.empty(tile_side(place) ** 2, device=place)

    def bare():
        for number, rows in enumerate(blocks):
            for columns in blocks[number:]:
                out = buffer[: len(rows) * len(columns)].view(len(rows), -1)
                torch.mm(rows, columns.T, out=out)

    def ours():
        centres = Centres(open_checkpoint(tmp_path / "head"), place)
        found = find_duplicates(centres, 0.5, LoneCommunicator(), lambda *_: None)
        assert len(found.first) == classes // 100

    contenders = {"half the matrix product": bare, "pyshard": ours}
    group = f"duplicates among {classes:,} classes on {device}"
    compare(group, contenders, over="half the matrix product", device=device)


def test_the_search_for_duplicates(compare, tmp_path):
    compare_search(compare, tmp_path, "cpu", classes=50_000)


def test_the_memory_of_the_search(report, tmp_path):
    code = """if True:
        import sys, torch, pyshard
        from pyshard.audit.duplicates import Centres, find_duplicates
        from pyshard.communicator import LoneCommunicator
        centres = Centres(pyshard.open_checkpoint(sys.argv[1]), torch.device("cpu"))
        find_duplicates(centres, 0.5, LoneCommunicator(), lambda *_: None)
    """
    for classes in (100, 50_000, 150_000):
        save_head(tmp_path / f"{classes}", classes)
        peak = peak_bytes([sys.executable, "-c", code, tmp_path / f"{classes}"])
        report("the search for duplicates: peak MB", "pyshard", classes, peak / 1e6)
