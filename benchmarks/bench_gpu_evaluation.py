"""Embedding a set, and the audit's search for duplicates, on a GPU."""

import pytest

from benchmarks.bench_evaluation import compare_embedding, compare_search

pytestmark = pytest.mark.gpu


def test_embedding_over_the_bare_network(compare, tmp_path):
    compare_embedding(compare, tmp_path, "cuda", people=512)


def test_the_search_for_duplicates(compare, tmp_path):
    compare_search(compare, tmp_path, "cuda", classes=500_000)
