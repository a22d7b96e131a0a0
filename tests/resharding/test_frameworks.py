import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import paddle
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from pyshard import PyshardError, reshard, sliced_concat
from pyshard.resharding.frameworks import TORCH

WHOLE = np.random.default_rng(0).standard_normal((23, 5)).astype(np.float32)
MAKERS = {"numpy": np.array, "torch": torch.tensor, "paddle": paddle.to_tensor, "jax": jnp.array}
each_framework = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


@each_framework
def test_results_have_the_callers_type(make):
    shards = [make(x) for x in np.split(WHOLE, [9, 9])]
    joined = sliced_concat([(shards[2], 1, 4), (shards[1], 0, 0), (shards[0], 0, 2)])
    assert type(joined) is type(shards[0])
    np.testing.assert_array_equal(np.asarray(joined), WHOLE[[10, 11, 12, 0, 1]])
    result = reshard(shards, 25, out_class_axis=-1)
    assert all(type(x) is type(shards[0]) for x in result)
    np.testing.assert_array_equal(np.hstack([np.asarray(x) for x in result]), WHOLE.T)


@each_framework
@pytest.mark.parametrize(
    "dtype", ["bfloat16", torch.bfloat16, paddle.bfloat16, jnp.bfloat16, ml_dtypes.bfloat16]
)
def test_bfloat16_goes_by_any_frameworks_name(make, dtype):
    narrow = reshard([make(WHOLE)], 2, dtype=dtype)
    assert "bfloat16" in str(narrow[0].dtype)
    wide = reshard(narrow, 1, dtype=np.float32)[0]
    np.testing.assert_array_equal(np.asarray(wide), torch.tensor(WHOLE).bfloat16().float())


@each_framework
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "int32", "complex64"])
def test_other_dtypes_keep_their_type_and_bits(make, dtype):
    values = np.abs(WHOLE * 20).astype(dtype)
    source = make(values)
    result = reshard([source], 1)[0]
    assert result.dtype == source.dtype
    assert np.asarray(result).tobytes() == values.tobytes()


def test_nan_payloads_and_8_bit_floats_are_copied_exactly():
    bits = torch.tensor([0x7F800001, 0x7FC12345, -1, 0x1234], dtype=torch.int32)
    for dtype in (torch.float32, torch.float8_e4m3fn, torch.uint16):
        assert torch.equal(reshard([bits.view(dtype)], 1)[0].view(torch.int32), bits)


@pytest.mark.parametrize("name", ["numpy", "torch", "paddle"])
def test_out_is_filled_and_returned_and_results_never_alias(name):
    source, out = MAKERS[name](WHOLE), MAKERS[name](np.zeros_like(WHOLE))
    fresh = reshard([source], 1)[0]
    assert sliced_concat([(source, 0, 23)], out=out) is out
    source[:] = 0
    np.testing.assert_array_equal(np.asarray(out), WHOLE)
    np.testing.assert_array_equal(np.asarray(fresh), WHOLE)


def test_read_only_memory_maps_are_read(tmp_path):
    np.save(tmp_path / "x.npy", WHOLE)
    result = reshard([np.load(tmp_path / "x.npy", mmap_mode="r")], 1)[0]
    np.testing.assert_array_equal(result, WHOLE)
    assert result.flags.writeable


def test_parameters_give_results_without_history():
    assert not reshard([torch.nn.Parameter(torch.tensor(WHOLE))], 2)[0].requires_grad
    assert reshard([paddle.to_tensor(WHOLE, stop_gradient=False)], 2)[0].stop_gradient


def test_lazy_conjugation_and_negation_are_applied():
    z = torch.randn(6, 3, dtype=torch.complex64).conj()
    assert z.imag.is_neg()
    assert torch.equal(reshard([z], 1)[0], z)
    assert torch.equal(reshard([z.imag], 1)[0], z.imag)


def test_autograd_notices_a_write_to_out():
    x, out = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (x * out).sum()
    sliced_concat([(torch.zeros(3), 0, 3)], out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_work():
    with torch.inference_mode():
        assert sliced_concat([(torch.ones(3), 0, 3)], out=torch.zeros(3)).sum() == 3


def test_jax_never_narrows_silently():
    with pytest.raises(PyshardError, match="narrow the float64"):
        reshard([jnp.array(WHOLE)], 2, dtype="float64")
    with jax.enable_x64():
        wide = reshard([jnp.array(WHOLE)], 1, dtype="float64")[0]
    assert wide.dtype == np.float64
    with pytest.raises(PyshardError, match="narrow the float64"):
        reshard([wide], 2)


def test_jax_is_refused_as_out():
    with pytest.raises(PyshardError, match="immutable"):
        sliced_concat([(jnp.ones(3), 0, 3)], out=jnp.zeros(3))


def test_sparse_paddle_tensors_are_refused():
    with pytest.raises(PyshardError, match="not a plain dense"):
        reshard([paddle.ones([2, 2]).to_sparse_coo(2)], 2)


def test_a_view_keeps_the_memory_that_a_parameter_lets_go_of():
    parameter = torch.nn.Parameter(torch.ones(4, 3))
    storage = StorageWeakRef(parameter.untyped_storage())
    view = TORCH.view(parameter, 0, "it")
    parameter.data = torch.zeros(4, 3)
    assert not storage.expired()
    del view
    assert storage.expired()
