"""CuPy and Paddle on a GPU: mocks of the libraries, and our real kernels on the stand-in."""

import itertools
import sys

import numpy as np
import pytest

from pyshard import PyshardError, rearrange_weight, reshard, sliced_concat
from pyshard.errors import PyshardWarning
from tests import standin
from tests.notices import PLAIN_OPERATORS, allow
from tests.resharding.support import FLOAT_NAMES, assert_same_bits, hard_to_round, unfit_gpu
from tests.standin import device_arrays, mock_cupy, mock_paddle

pytestmark = pytest.mark.standin

WHOLE = np.random.default_rng(0).standard_normal((23, 5)).astype(np.float32)
each_library = pytest.mark.parametrize("library", [mock_cupy, mock_paddle], ids=["cupy", "paddle"])
each_device = pytest.mark.parametrize("device", [0, 1], ids=["current", "not current"])


@pytest.fixture(autouse=True)
def mocks(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", mock_cupy)
    monkeypatch.setitem(sys.modules, "paddle", mock_paddle)


def joined(library, arrays, axis=0):
    return np.concatenate([library.to_numpy(array) for array in arrays], axis)


@each_library
@each_device
def test_each_call_is_one_launch_on_the_callers_stream(library, device):
    shards = [library.from_numpy(x, device) for x in np.split(WHOLE, [9, 9])]
    named = {
        f"w@{r:05}": library.from_numpy(x.T, device) for r, x in enumerate(np.split(WHOLE, [9]))
    }
    context = library.context
    with (
        context.on_new_stream(1 - device),
        context.on_new_stream(device) as stream,
        standin.launches() as launches,
    ):
        resharded = reshard(shards, 25, out_class_axis=1, dtype="bfloat16")
        picked = sliced_concat([(shards[2], 1, 4), (shards[0], 0, 2)])
        rearranged = list(rearrange_weight(named, 2, 3).values())

    assert [(each.stream, each.waits) for each in launches] == [(stream, False)] * 3
    assert all(each.name.startswith("pyshard::") for each in launches)
    for result in [*resharded, picked, *rearranged]:
        assert type(result) is type(shards[0])
        assert library.device_of(result) == device
    assert context.device == 0
    assert_same_bits(joined(library, resharded, 1), WHOLE.T.astype("bfloat16"))
    np.testing.assert_array_equal(library.to_numpy(picked), WHOLE[[10, 11, 12, 0, 1]])
    np.testing.assert_array_equal(joined(library, rearranged, 1), WHOLE.T)


@each_library
def test_shards_on_two_gpus_fill_outs_beside_them_on_each_ones_stream(library):
    shards = [library.from_numpy(x, gpu) for gpu, x in enumerate(np.array_split(WHOLE, 2))]
    out = [library.from_numpy(0 * x, gpu) for gpu, x in enumerate(np.array_split(WHOLE, 2))]
    with (
        library.context.on_new_stream(0) as first,
        library.context.on_new_stream(1) as second,
        standin.launches() as launches,
    ):
        assert reshard(shards, 2, out=out) == out
    assert [each.stream for each in launches] == [first, second]
    np.testing.assert_array_equal(joined(library, out), WHOLE)


@each_library
@each_device
def test_the_librarys_operators_take_over_on_an_unfit_gpu(library, device):
    shards = [library.from_numpy(x, device) for x in np.split(WHOLE, [9, 9])]
    with (
        unfit_gpu(),
        mock_paddle.amp.auto_cast(),
        pytest.warns(PyshardWarning, match="no kernel image") as caught,
    ):
        results = [reshard(shards, 3, out_class_axis=1, dtype="float16") for _ in range(2)]
    assert len(caught) == 1
    assert {library.device_of(array) for array in results[1]} == {device}
    assert_same_bits(joined(library, results[1], 1), WHOLE.T.astype("float16"))


@allow(PLAIN_OPERATORS)
@each_library
@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FLOAT_NAMES, 2)))
def test_both_paths_round_alike(library, source, target):
    shards = [library.from_numpy(hard_to_round(source)[::7], 1)]
    native = reshard(shards, 2, dtype=target)
    with unfit_gpu():
        plain = reshard(shards, 2, dtype=target)
    assert_same_bits(joined(library, plain), joined(library, native))


@each_library
def test_crossing_devices_is_refused_before_anything_is_written(library):
    here, there = library.from_numpy(WHOLE[:4], 0), library.from_numpy(WHOLE[:4], 1)
    out = [library.from_numpy(0 * WHOLE[:2], device) for device in (0, 1)]
    with pytest.raises(PyshardError, match=r"shard 1 is on cuda:1.*Move them to one device"):
        reshard([here, there], 2)
    with pytest.raises(PyshardError, match=r"out\[1\] is on cuda:1.*Move them to one device"):
        reshard([here], 2, out=out)
    with pytest.raises(PyshardError, match="out is on cuda:1"):
        sliced_concat([(here, 0, 4)], out=there)
    with pytest.raises(PyshardError, match=r"device applies to torch.*Leave it out"):
        reshard([here], 2, device="cuda:1")
    with pytest.raises(PyshardError, match="overlaps shard 0"):
        reshard([here], 1, out=[here])
    assert not joined(library, out).any()


def test_cupy_managed_memory_is_moved_on_its_own_gpu():
    managed = mock_cupy.from_numpy(WHOLE, 1, device_arrays.CUDA_MANAGED)
    with mock_cupy.context.on_new_stream(1) as stream, standin.launches() as launches:
        result = reshard([managed[::-1], mock_cupy.from_numpy(WHOLE, 1)], 2)
    assert [each.stream for each in launches] == [stream]
    assert [array.device.id for array in result] == [1, 1]
    np.testing.assert_array_equal(joined(mock_cupy, result), np.vstack([WHOLE[::-1], WHOLE]))


def test_no_kernel_touches_the_memory_of_an_amd_gpu():
    source = mock_cupy.from_numpy(WHOLE, 0, device_arrays.ROCM)
    out = mock_cupy.from_numpy(0 * WHOLE, 0, device_arrays.ROCM)
    with standin.launches() as launches:
        reshard([source], 1, out=[out])
    assert launches == []
    np.testing.assert_array_equal(mock_cupy.to_numpy(out), WHOLE)


def test_cupy_layouts_that_dlpack_or_a_gpu_cannot_take_are_refused():
    floats = device_arrays.upload(WHOLE, 0)
    fractional = mock_cupy.ndarray(floats[:, :4].view(np.complex64), 0)
    with pytest.raises(PyshardError, match=r"not whole elements; call \.copy"):
        reshard([fractional], 2)
    misaligned = mock_cupy.ndarray(floats[0, 1:].view(np.complex64), 0)
    with pytest.raises(PyshardError, match="must be aligned"):
        reshard([misaligned], 2)


@allow(PLAIN_OPERATORS)
def test_paddle_parameters_are_read_and_written_on_both_paths():
    source = mock_paddle.from_numpy(WHOLE, 0, stop_gradient=False)
    outs = [mock_paddle.from_numpy(0 * WHOLE, 0, stop_gradient=False) for _ in range(2)]
    reshard([source], 1, out=outs[:1])
    with unfit_gpu():
        reshard([source], 1, out=outs[1:])
    for out in outs:
        np.testing.assert_array_equal(mock_paddle.to_numpy(out), WHOLE)
        assert out.inplace_version == 1


def test_paddles_pinned_memory_is_the_hosts():
    places = mock_paddle.PINNED, mock_paddle.CPU
    shards = [mock_paddle.from_numpy(WHOLE, place) for place in places]
    with standin.launches() as launches:
        result = reshard(shards, 3)
    assert launches == []
    assert all(tensor.place.is_cpu_place() for tensor in result)
    np.testing.assert_array_equal(joined(mock_paddle, result), np.vstack([WHOLE, WHOLE]))
    with pytest.raises(PyshardError, match="shard 1 is on cuda:0, but shard 0 is on cpu"):
        reshard([shards[0], mock_paddle.from_numpy(WHOLE, 0)], 2)


def test_paddles_other_places_are_refused():
    with pytest.raises(PyshardError, match=r"Place\(xpu:0\).*call \.cpu"):
        reshard([mock_paddle.from_numpy(WHOLE, mock_paddle.XPU)], 2)
