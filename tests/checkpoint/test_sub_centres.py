"""Checkpoints of a head that has several centres for each class."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from numpy.testing import assert_allclose, assert_equal

import pyshard
from pyshard import PartialFC, PyshardError, convert, merge, open_checkpoint, remap, verify
from pyshard.checkpoint import formats
from pyshard.checkpoint.formats.common.format import WritableFormat
from tests.notices import ANY, allow
from tests.training.reference import batch

pytestmark = [allow(ANY), pytest.mark.filterwarnings("ignore:torch.distributed is:UserWarning")]

WIDTH, CLASSES, K = 8, 22, 3
WRITABLE = [name for name, each in formats.everything().items() if isinstance(each, WritableFormat)]


def new_state(width=WIDTH, classes=CLASSES, sub_centres=K, seed=1):
    head = PartialFC(width, classes, sub_centres=sub_centres, seed=seed)
    return {"head": head, "optimizer": pyshard.optim.SGD(head.parameters(), 0.1, momentum=0.9)}


@pytest.fixture
def weight(tmp_path):
    """Saves a run in `run`, and returns its centres."""
    state = new_state(seed=0)
    state["head"](*batch(6, WIDTH, CLASSES)).backward()
    state["optimizer"].step()
    pyshard.save_training_state(tmp_path / "run", state)
    return state["head"].weight.detach().numpy()


def loaded(source):
    head = new_state()["head"]
    pyshard.load_training_state(source, {"head": head})
    return head.weight.detach().numpy()


@pytest.mark.parametrize("world_size", [1, 4])
@pytest.mark.parametrize("format", WRITABLE)
def test_every_format_records_the_count(tmp_path, weight, format, world_size):
    convert(tmp_path / "run", tmp_path / "a", format=format, world_size=world_size, strict=False)
    convert(tmp_path / "a", tmp_path / "b", world_size=3)
    for path in (tmp_path / "a", tmp_path / "b"):
        for source in (open_checkpoint(path), open_checkpoint(path, sub_centres=K)):
            assert (source.num_classes, source.sub_centres) == (CLASSES, K)
            assert source.embedding_size == WIDTH
        assert verify(tmp_path / "run", path).ok
        assert_equal(loaded(path), weight)
    with pytest.raises(PyshardError, match="sub_centres=3, not sub_centres=2"):
        open_checkpoint(tmp_path / "b", sub_centres=2)


@pytest.mark.parametrize("suffix", ["npz", "pt", "safetensors"])
def test_a_merged_file_records_the_count(tmp_path, weight, suffix):
    merge(tmp_path / "run", tmp_path / f"head.{suffix}")
    assert open_checkpoint(tmp_path / f"head.{suffix}").sub_centres == K
    assert_equal(loaded(tmp_path / f"head.{suffix}"), weight)


def test_our_own_state_dict_keeps_a_row_for_each_class(tmp_path):
    head = new_state(seed=5)["head"]
    dcp.save(pyshard.dcp_state_dict(head), checkpoint_id=tmp_path / "dcp")
    convert(tmp_path / "dcp", tmp_path / "dcp4", world_size=4)
    assert open_checkpoint(tmp_path / "dcp4").sub_centres == K
    other = new_state()["head"]
    dcp.load(pyshard.dcp_state_dict(other), checkpoint_id=tmp_path / "dcp4")
    assert torch.equal(other.weight, head.weight)

    write_trainers_files(tmp_path / "torch", [head.state_dict()])
    convert(tmp_path / "torch", tmp_path / "torch2", world_size=2)
    convert(tmp_path / "torch2", tmp_path / "torch1", world_size=1)
    other = new_state()["head"]
    other.load_state_dict(read_layers(tmp_path / "torch1")[0])
    assert torch.equal(other.weight, head.weight)


@pytest.mark.parametrize(
    ("width", "classes", "count"), [(8, 22, 1), (24, 22, 1), (12, 22, 2), (8, 66, 1)]
)
def test_a_head_with_another_count_is_refused_by_name(tmp_path, weight, width, classes, count):
    other = new_state(width, classes, count)
    with pytest.raises(PyshardError, match=f"sub_centres=3.*sub_centres={count}"):
        pyshard.load_training_state(tmp_path / "run", other)
    pyshard.save_training_state(tmp_path / "other", other)
    with pytest.raises(PyshardError, match=f"sub_centres={count}.*sub_centres=3"):
        loaded(tmp_path / "other")
    assert not verify(tmp_path / "run", tmp_path / "other").ok


def write_trainers_files(folder, layers):
    folder.mkdir()
    for rank, layer in enumerate(layers):
        saved = {"epoch": 1, "state_dict_backbone": {}, "state_dict_softmax_fc": layer}
        torch.save(saved, folder / f"checkpoint_gpu_{rank}.pt")


def read_layers(folder):
    return [torch.load(path)["state_dict_softmax_fc"] for path in sorted(folder.glob("*gpu_*.pt"))]


def test_a_trainers_rows_are_grouped_when_declared_and_written_back_as_they_were(tmp_path, run):
    rows = torch.randn(CLASSES * K, WIDTH)
    write_trainers_files(tmp_path / "fork", [{"weight": x} for x in rows.split([18, 18, 15, 15])])
    assert "--sub-centres" in run("inspect fork")[2]
    assert "not a multiple of sub_centres=4" in run("inspect fork --sub-centres 4")[2]
    assert "22 classes of size 8, with 3 sub-centres" in run("inspect fork --sub-centres 3")[1]
    assert_equal(loaded(tmp_path / "fork"), rows.view(CLASSES, -1).numpy())

    assert run("reshard fork three --world-size 3 --sub-centres 3 --num-classes 22")[0] == 0
    shards = [layer["weight"] for layer in read_layers(tmp_path / "three")]
    assert [len(shard) for shard in shards] == [24, 21, 21]
    assert torch.equal(torch.cat(shards), rows)
    assert run("verify fork three --sub-centres 3")[0] == 0
    (tmp_path / "three" / "sub_centres.json").rename(tmp_path / "count")
    convert(open_checkpoint(tmp_path / "three", num_classes=66), tmp_path / "one", world_size=1)
    with pytest.raises(PyshardError, match="pass sub_centres=3"):
        pyshard.load_training_state(tmp_path / "one", new_state(sub_centres=1))


def write_mxnet(path, matrix):
    """One dense float32 array on the CPU, with no name."""
    header = struct.pack("<3QIii2q3i", 0x112, 0, 1, 0xF993FAC9, 0, 2, *matrix.shape, 1, 0, 0)
    path.write_bytes(header + matrix.tobytes() + bytes(8))


def test_padded_plain_and_transposed_shards_are_grouped(tmp_path):
    rows = np.random.default_rng(0).standard_normal((24 * K, WIDTH), np.float32)
    expected = rows.reshape(24, -1)
    (tmp_path / "mxnet").mkdir()
    for rank, shard in enumerate(np.split(rows, 4)):
        write_mxnet(tmp_path / "mxnet" / f"{rank}_centers.param", shard)
        np.save(tmp_path / f"fc_{rank}.npy", shard.T.copy())
    assert_equal(loaded(tmp_path / "mxnet"), expected[:CLASSES])
    plain = open_checkpoint(tmp_path / "fc_*.npy", class_axis=1, sub_centres=K)
    assert_equal(plain.read("weight", 5, 20), expected[5:20])


def test_the_count_of_a_replaced_checkpoint_does_not_outlive_it(tmp_path, weight):
    out, count = tmp_path / "out", tmp_path / "out" / "sub_centres.json"
    convert(tmp_path / "run", out, format="arcface-torch")
    text = count.read_text()
    assert json.loads(text) == {"sub_centres": K, "num_classes": [CLASSES]}
    pyshard.save_training_state(tmp_path / "single", new_state(classes=21, sub_centres=1))
    convert(tmp_path / "single", out, format="arcface-torch", overwrite=True)
    assert open_checkpoint(out).sub_centres == 1

    count.write_text(text)  # As if a trainer had written over the other files.
    with pytest.raises(PyshardError, match="left over from another run, delete it"):
        open_checkpoint(out)
    with pytest.raises(PyshardError, match="template has sub_centres=1"):
        convert(tmp_path / "run", tmp_path / "new", template=tmp_path / "single")


def test_remap_joins_each_sub_centre_with_its_nearest_and_adds_whole_classes(tmp_path):
    state = new_state()
    centres = state["head"].weight.detach().view(CLASSES, K, WIDTH)
    centres[7] = 5 * centres[2, [2, 0, 1]]
    pyshard.save_training_state(tmp_path / "run", state)
    mapping = np.full(CLASSES, -1)
    mapping[[2, 7, 9]] = 0, 0, 1
    remap(tmp_path / "run", tmp_path / "drawn", mapping, num_classes=4, world_size=2)
    new = open_checkpoint(tmp_path / "drawn").read("weight").reshape(4, K, WIDTH)
    assert_allclose(new[0], torch.nn.functional.normalize(centres[2]), atol=1e-6)
    assert_equal(new[1], centres[9].numpy())
    assert_allclose(np.linalg.norm(new[2:], axis=2), np.median(centres.norm(dim=2)), rtol=1e-5)

    given = np.ones((1, WIDTH), np.float32)
    remap(tmp_path / "run", tmp_path / "given", mapping, num_classes=3, new_centres=given)
    assert_equal(open_checkpoint(tmp_path / "given").read("weight", 2), np.ones((1, K * WIDTH)))


def test_the_frozen_files_of_release_0_2_open():
    folder = Path(__file__).parents[1] / "data" / "sub-centres"
    expected = np.load(folder / "expected.npz")
    assert_equal(open_checkpoint(folder / "arcface-torch").read("weight"), expected["weight"])
    head = PartialFC(4, 5, sub_centres=3, margin=pyshard.CurricularFace())
    pyshard.load_training_state(folder / "pyshard", {"head": head})
    assert_equal(head.weight.detach().numpy(), expected["weight"])
    assert head.margin.t.item() == expected["t"] != 0
