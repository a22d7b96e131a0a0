"""Any tree gives a result or one of our errors. Set HYPOTHESIS_PROFILE=long to fuzz at length."""

import tempfile
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyshard import PyshardError, convert, open_checkpoint
from tests.checkpoint import edits
from tests.checkpoint.cases import DATA
from tests.notices import ANY, allow

# A trainer's files, or its checkpoint in our format: the state's tree, or the manifest.
TARGETS = [
    ("torch_v2_adamw", "checkpoint_gpu_*"),
    ("cvlface", "optimizer.pt"),
    ("cvlface", "classifier_*.pt"),
    ("tface_two_heads", "META_*"),
    ("tface_two_heads", "HEAD_*"),
    ("plsc_paddle3_adamw", "latest_rank*.pdopt"),
    ("plsc_paddle3_adamw", "latest.pdopt"),
    ("plsc_paddle3_adamw", "latest.pdparams"),
    ("torch_v2_adamw", "state"),
    ("torch_2021", "state"),
    ("cvlface", "state"),
    ("dcp_adamw", "state"),
    ("paddle2_static", "state"),
    ("plsc_paddle3_adamw", "state"),
    ("tface_two_heads", "state"),
    ("training", "state"),
    ("torch_v2_adamw", "manifest"),
]


def prepare(cases, name, part, folder):
    """How to make an edited copy, the options to open it with, and what to do with it."""
    if name == "training":
        source, format, options = DATA / "pyshard-v1" / name, "pyshard", {}
    else:
        source, format, options = cases[name].path, cases[name].format, cases[name].options
    operations = edits.operations(format, cases["torch_v2_sgd"].path)
    if part not in ("state", "manifest"):
        return lambda to, change: edits.edit_files(source, to, part, change), options, operations
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        convert(source, folder, format="pyshard", world_size=2)
    edit = edits.edit_our_state if part == "state" else edits.edit_our_manifest
    return partial(edit, folder), options, operations


@pytest.fixture(scope="module", params=TARGETS, ids="-".join)
def target(request, cases, tmp_path_factory):
    return prepare(cases, *request.param, tmp_path_factory.mktemp("ours"))


@allow(ANY)
@settings(max_examples=settings.default.max_examples // 12)
@given(st.randoms(use_true_random=True))
def test_edited_trees_are_converted_or_refused(target, random):
    make, options, operations = target
    change = partial(
        edits.edit, place=random.randrange(999), change=random.randrange(edits.CHANGES)
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make(folder / "edited", change)
        for number, operation in enumerate(random.sample(operations, 3)):
            with suppress(PyshardError):
                operation(open_checkpoint(folder / "edited", **options), folder / str(number))
        assert not list(folder.glob(".*"))
