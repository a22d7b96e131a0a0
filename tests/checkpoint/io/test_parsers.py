"""Any bytes give a tree or one of our errors. Set HYPOTHESIS_PROFILE=long to fuzz at length."""

import io
import json
import pickle
import shutil
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from pyshard import PyshardError, convert, open_checkpoint, verify
from pyshard.checkpoint.io import json_tree
from pyshard.checkpoint.io.pickles import Pickler, Unpickler
from pyshard.checkpoint.opening import open_reader
from pyshard.checkpoint.operations.summary import summarise
from tests.notices import ANY, allow

TARGETS = {
    "torch_v2_adamw": "checkpoint_gpu_0.pt",
    "torch_2021_colon_nonzip": "rank:0_softmax_weight.pt",
    "tface_two_heads": "META_Epoch_2_checkpoint.pth",
    "cvlface": "optimizer.pt",
    "cvlface+": "config.yaml",
    "paddle2_static": "dist@fc@rank@00000.w.w_0.pdparam",
    "paddle2_static+": "meta.json",
    "plsc1_arcface": "dist@arcface@rank@00000.w_0",
    "plsc_paddle3_adamw": "latest_rank0.pdopt",
    "plsc_paddle3_adamw+": "latest.pdopt",
    "mxnet_partial_fc": "0_centers.param",
    "dcp_bf16_empty_shard": ".metadata",
    "pyshard": "manifest.json",
    "plain": "w.npy",
    "plain+": "w.safetensors",
}
INSERTS = st.binary(max_size=3) | st.sampled_from(
    [b"\xff" * 4, b"N", b"}", b"]", b")", b"K\0", b"-1", b"[]"]
)
EDITS = st.lists(
    st.tuples(st.integers(0, 1 << 16), st.integers(0, 3), INSERTS), min_size=1, max_size=3
)


def edited(data, edits):
    data = bytearray(data)
    for position, removed, inserted in edits:
        position %= len(data) + 1
        data[position : position + (removed if removed < 3 else len(inserted))] = inserted
    return bytes(data)


def with_edited_pickle(data, edits):
    """With a fresh CRC, so that the edits reach the unpickler."""
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, edited(old.read(name), edits if name.endswith(".pkl") else []))
    return out.getvalue()


@pytest.fixture(scope="module", params=TARGETS)
def target(request, cases, tmp_path_factory):
    name, folder = request.param.rstrip("+"), tmp_path_factory.mktemp("fuzz")
    if name == "pyshard":
        convert(cases["torch_v2_sgd"].path, folder, format="pyshard", world_size=1)
    elif name == "plain":
        np.save(folder / "w.npy", np.ones((3, 2)))
        safetensors.numpy.save_file({"weight": np.ones((3, 2))}, folder / "w.safetensors")
    else:
        shutil.copytree(cases[name].path, folder, dirs_exist_ok=True)
    file = folder / TARGETS[request.param]
    options = cases[name].options if name in cases else {"class_axis": 0}
    return file, file.read_bytes(), options


@allow(ANY)
@given(
    edits=EDITS,
    inside=st.booleans(),
    format=st.sampled_from([None, "pyshard", "arcface-torch", "dcp"]),
)
def test_edited_files_are_converted_or_refused(target, edits, inside, format):
    file, data, options = target
    edit = with_edited_pickle if inside and data.startswith(b"PK") else edited
    file.write_bytes(edit(data, edits))
    with tempfile.TemporaryDirectory() as folder:
        with suppress(PyshardError):
            checkpoint = open_checkpoint(file, **options)
            json.dumps(summarise(open_reader(checkpoint)))
            verify(checkpoint)
            convert(checkpoint, Path(folder, "new"), format=format, world_size=1 + len(edits))
        assert [path.name for path in Path(folder).iterdir()] in ([], ["new"])


ATOMS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
TREES = st.recursive(
    ATOMS, lambda x: st.lists(x) | st.lists(x).map(tuple) | st.dictionaries(ATOMS, x)
)


@given(TREES, st.integers(2, 5))
def test_plain_data_survives_each_codec(tree, protocol):
    data = pickle.dumps(tree, protocol)
    assert repr(Unpickler(io.BytesIO(data), len(data)).load()) == repr(tree)
    Pickler((written := io.BytesIO()).write, protocol).dump(tree)
    assert repr(pickle.loads(written.getvalue())) == repr(tree)
    document = json.dumps(json_tree.encode(tree)[0], allow_nan=False)
    assert repr(json_tree.decode(json.loads(document), {})) == repr(tree)
