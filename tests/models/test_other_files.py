"""Whole files in old or foreign layouts are read, or named. Only damaged ones are called so."""

import bz2
import gzip
import lzma
import shutil
import struct
import tarfile
import warnings

import numpy as np
import paddle
import pytest
import torch
from torch import nn

from pyshard import PyshardError
from pyshard.checkpoint.io import containers
from pyshard.checkpoint.io.source import SourceFile
from pyshard.models import export, load_checkpoint
from pyshard.resharding.dtypes import numpy_dtype
from pyshard.storage.paths import locate
from tests.models.nets import assert_same_state

V1, V2, V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA


def read(path):
    return containers.load(SourceFile(locate(path, "path")))


def refusal(path):
    with pytest.raises(PyshardError) as caught:
        load_checkpoint(nn.Linear(4, 3), path)
    return str(caught.value).removeprefix(str(path))


def mxnet_array(array, marker=None, type_code=0):
    markers = {None: b"", V1: struct.pack("<I", V1)}
    start = markers[marker] if marker in markers else struct.pack("<Ii", marker, 0)
    sizes = struct.pack(f"<I{array.ndim}{'q' if marker else 'I'}", array.ndim, *array.shape)
    return start + sizes + struct.pack("<3i", 2, 0, type_code) + array.tobytes()


def mxnet_file(path, arrays):
    count = struct.pack("<Q", len(arrays))
    names = b"".join(struct.pack("<Q", len(name)) + name.encode() for name in arrays)
    start = struct.pack("<2Q", 0x112, 0)
    path.write_bytes(start + count + b"".join(arrays.values()) + count + names)
    return path


@pytest.mark.parametrize("marker", [None, V1, V2, V3])
def test_every_generation_of_mxnet_loads(tmp_path, marker):
    source, model = nn.Linear(4, 3), nn.Linear(4, 3)
    arrays = {f"arg:{k}": mxnet_array(v.numpy(), marker) for k, v in source.state_dict().items()}
    arrays["aux:unset"] = {
        None: struct.pack("<I", 0),
        V1: struct.pack("<II", V1, 0),
        V2: struct.pack("<Iii", V2, -1, 0),
        V3: struct.pack("<Iii", V3, 0, -1),
    }[marker]
    load_checkpoint(model, path := mxnet_file(tmp_path / "a.params", arrays), strict=True)
    assert_same_state(model, source)
    whole = path.read_bytes()
    for damaged in (whole[:60], whole[:24] + bytes(len(whole) - 24), whole[:24] + b"\xff" * 200):
        path.write_bytes(damaged)
        assert "damaged" in refusal(path)


@pytest.mark.parametrize(("code", "dtype"), [(8, "i2"), (10, "u4"), (12, "bfloat16")])
@pytest.mark.parametrize("values", [3, [1, 2]])
def test_mxnets_later_types_and_scalars_are_read(tmp_path, code, dtype, values):
    array = np.array(values).astype(numpy_dtype(dtype))
    found = read(mxnet_file(tmp_path / "a.params", {"a": mxnet_array(array, V3, code)}))["a"].load()
    assert (found.dtype, found.tolist()) == (array.dtype, values)


def test_a_sparse_mxnet_array_is_named(tmp_path):
    path = mxnet_file(tmp_path / "a.params", {"a": struct.pack("<Ii", V2, 1) + bytes(64)})
    assert refusal(path).startswith(" holds a sparse MXNet array (row_sparse)")


def test_paddles_inference_file_is_named(tmp_path):
    layer, prefix = paddle.nn.Linear(4, 3), str(tmp_path / "net")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        paddle.jit.save(layer, prefix, [paddle.static.InputSpec([None, 4])])
    message = refusal(path := tmp_path / "net.pdiparams")
    assert message.startswith(" is in Paddle's combined layout")
    assert "Use the .pdparams file" in message
    path.write_bytes(path.read_bytes()[:-1])
    assert "truncated" in refusal(path)


@pytest.mark.parametrize(("dtype", "lod"), [("float32", [[0, 1, 3]]), ("complex64", [])])
def test_paddles_variables_are_read_with_any_lod_and_type(tmp_path, dtype, lod):
    array = np.arange(6).reshape(3, 2).astype(dtype)
    owner = paddle.to_tensor(array)  # Paddle crashes if this is freed before its tensor.
    tensor = owner.get_tensor()
    tensor.set_lod(lod)
    paddle.save(tensor, str(tmp_path / "w"), use_binary_format=True)
    np.testing.assert_equal(read(tmp_path / "w").load(), array)


def test_an_npz_under_another_name_loads(tmp_path):
    source, model = nn.Linear(4, 3), nn.Linear(4, 3)
    with open(tmp_path / "weights.ckpt", "wb") as file:
        np.savez(file, **{key: value.numpy() for key, value in source.state_dict().items()})
    load_checkpoint(model, tmp_path / "weights.ckpt", strict=True)
    assert_same_state(model, source)


def test_archives_and_other_formats_are_named(tmp_path):
    (run := tmp_path / "run").mkdir()
    model, batch = nn.Linear(4, 3), torch.ones(2, 4)
    torch.save(model.state_dict(), run / "a.pt")
    for name, module in {"a.gz": gzip, "a.bz2": bz2, "a.xz": lzma}.items():
        (tmp_path / name).write_bytes(module.compress((run / "a.pt").read_bytes()))
    with tarfile.open(tmp_path / "a.pth.tar", "w") as archive:
        archive.add(run, "run")
    shutil.make_archive(str(tmp_path / "a"), "zip", run)
    (tmp_path / "a.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(100))
    (tmp_path / "model-symbol.json").write_text('{"nodes": []}')
    export(model, tmp_path / "a.xml", batch)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (batch,), tmp_path / "a.onnx", dynamo=False)
        torch.export.save(torch.export.export(model, (batch,)), tmp_path / "a.pt2")
    expected = {
        "a.gz": "compressed with gzip",
        "a.bz2": "compressed with bzip2",
        "a.xz": "compressed with xz",
        "a.pth.tar": "a tar archive",
        "a.zip": "a zip archive of other files",
        "a.h5": "an HDF5 file",
        "model-symbol.json": "an MXNet graph",
        "a.xml": "an OpenVINO model",
        "a.onnx": "an ONNX model",
        "a.pt2": "a program from torch.export",
        "a.bin": "part of an OpenVINO model",
    }
    found = {name: refusal(tmp_path / name).partition(",")[0] for name in expected}
    assert found == {name: f" is {kind}" for name, kind in expected.items()}
