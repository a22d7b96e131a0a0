"""The move in the frameworks' own operators. test_kernels.py compares the kernels with it."""

import itertools
import warnings
from unittest import mock

import numpy as np
import paddle
import pytest
import torch

from pyshard import _C, PyshardError, reshard, sliced_concat
from pyshard.errors import PyshardWarning
from pyshard.resharding import mover
from pyshard.resharding.operands import require_disjoint
from tests import standin
from tests.resharding.support import (
    FLOAT_NAMES,
    assert_same_bits,
    hard_to_round,
    plain_operators,
    probing_afresh,
    unfit_gpu,
)

WHOLE = np.random.default_rng(0).standard_normal((23, 5, 3)).astype(np.float32)
MAKERS = {"numpy": np.array, "torch": torch.tensor, "paddle": paddle.to_tensor}
each_framework = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


@each_framework
@pytest.mark.parametrize(("axis", "out_axis"), list(itertools.product(range(3), repeat=2)))
def test_every_layout_is_right_in_short_parts(make, axis, out_axis, monkeypatch):
    monkeypatch.setattr(mover, "_STAGING_BYTES", 130)
    shards = [make(np.moveaxis(x, 0, axis).copy()) for x in np.split(WHOLE, [9, 9])]
    with plain_operators():
        result = reshard(shards, 3, class_axis=axis, out_class_axis=out_axis, dtype="float64")
    for actual, expected in zip(result, np.array_split(WHOLE, 3), strict=True):
        assert type(actual) is type(shards[0])
        np.testing.assert_array_equal(np.asarray(actual), np.moveaxis(expected, 0, out_axis))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FLOAT_NAMES, 2)))
def test_numpy_rounds_as_the_kernels_do(source, target):
    values = hard_to_round(source)
    with plain_operators():
        (actual,) = reshard([values], 1, dtype=target)
    assert_same_bits(actual, reshard([values], 1, dtype=target)[0])


@each_framework
def test_a_strided_out_is_written_in_place(make):
    memory = make(np.zeros((3, 10, 23), np.float32))
    axes = [2, 1, 0]
    gapped = memory[:, ::2]
    out = gapped.permute(axes) if make is torch.tensor else gapped.transpose(axes)
    with plain_operators():
        assert reshard([make(WHOLE[:4]), make(WHOLE[4:])], 1, out=[out])[0] is out
    np.testing.assert_array_equal(np.asarray(memory)[:, ::2].T, WHOLE)
    assert not np.asarray(memory)[:, 1::2].any()


def test_paddle_parameters_are_read_and_written():
    source = paddle.to_tensor(WHOLE, stop_gradient=False)
    out = paddle.create_parameter(WHOLE.shape, "float32")
    with plain_operators():
        reshard([source[::-1]], 1, out=[out])
        assert reshard([source], 2)[0].stop_gradient
    np.testing.assert_array_equal(out.numpy(), WHOLE[::-1])


def test_torch_parameters_and_inference_tensors_are_read_and_written():
    source = torch.nn.Parameter(torch.tensor(WHOLE))
    with torch.inference_mode():
        inference = torch.zeros(WHOLE.shape)
    with plain_operators():
        for out in (torch.nn.Parameter(torch.zeros(WHOLE.shape)), inference):
            assert torch.equal(reshard([source], 1, out=[out])[0], source)
            assert out.grad_fn is None
        (fresh,) = reshard([source], 1)
    assert not fresh.requires_grad
    assert not fresh.is_inference()


def test_autograd_notices_a_write_to_out():
    x, out = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (x * out).sum()
    with plain_operators():
        sliced_concat([(torch.zeros(3), 0, 3)], out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_equal_addresses_overlap_only_in_one_address_space():
    view = _C.View.unreachable(address=64, shape=[4, 3], strides=[12, 4], itemsize=4, axis=0)
    require_disjoint([view], [view], ["in", "out"], spaces=["one buffer", "another"])
    with pytest.raises(PyshardError, match="out: it overlaps in"):
        require_disjoint([view], [view], ["in", "out"], spaces=["one buffer", "one buffer"])


def check_a_device_without_kernels(device, reason):
    whole = torch.tensor(WHOLE, dtype=torch.float64)
    shards = [x.to(device) for x in whole.tensor_split(3)]
    with warnings.catch_warnings(record=True) as caught, standin.launches() as launches:
        warnings.simplefilter("always", PyshardWarning)
        result = reshard(shards, 2, out_class_axis=2, dtype="float16")
        joined = sliced_concat([(shards[1], 1, 4), (shards[0], 0, 2)])
    assert [reason in str(warning.message) for warning in caught] == [True]
    assert {launch.name.partition("::")[0] for launch in launches} == {"aten"}
    assert not any(launch.waits for launch in launches)
    assert {x.device for x in [*result, joined]} == {shards[0].device}
    assert torch.equal(torch.cat([x.cpu() for x in result], 2), whole.movedim(0, 2).half())
    assert torch.equal(joined.cpu(), whole[[9, 10, 11, 0, 1]])

    crossed = reshard([shards[0], whole[8:]], 3, dtype="float32", device=["cpu", device, device])
    assert [x.is_cpu for x in crossed] == [True, False, False]
    assert torch.equal(torch.cat([x.cpu() for x in crossed]), whole.float())

    memory = torch.arange(32.0).reshape(4, 8).to(device)
    reshard([memory[:, :4]], 1, out=[memory[:, 4:]])
    assert torch.equal(memory.cpu()[:, 4:], torch.arange(32.0).reshape(4, 8)[:, :4])
    check_refusals(device)


def check_refusals(device):
    memory = torch.ones(8, 3).to(device)
    shard, out, host = memory[:4], torch.zeros(4, 3).to(device), torch.ones(4, 3)
    name = str(shard.device)
    refusals = {
        r"out\[0\]: it overlaps shard 0": lambda: reshard([shard], 1, out=[memory[3:7]]),
        r"out\[1\]: it overlaps out\[0\]": lambda: reshard([shard], 2, out=[out[:2], out[1:3]]),
        "elements overlap": lambda: reshard([shard], 1, out=[out[:1].expand(4, 3)]),
        r"of shape \(4, 3\)": lambda: reshard([shard], 1, out=[out[:, :1]]),
        "of dtype float16": lambda: reshard([shard], 1, dtype="float16", out=[out]),
        "Mixed widths": lambda: reshard([shard, shard[:, :1]], 1),
        "Mixed dtypes": lambda: reshard([shard, shard.half()], 1),
        "float32 to int32": lambda: reshard([shard], 1, dtype="int32"),
        f"shard 1 is on cpu, but shard 0 is on {name}": lambda: reshard([shard, host], 1),
        f"out is on {name}": lambda: sliced_concat([(host, 0, 4)], out=out),
        "either out or device": lambda: reshard([shard], 1, out=[out], device=device),
        "on the meta device": lambda: reshard([shard], 1, device="meta"),
    }
    for message, call in refusals.items():
        with pytest.raises(PyshardError, match=message):
            call()
    assert not out.cpu().any()


@pytest.mark.standin
def test_a_gpu_that_the_build_does_not_fit_works_with_one_warning():
    with unfit_gpu():
        check_a_device_without_kernels("cuda:1", "no kernel image")


@pytest.mark.standin
def test_a_build_without_cuda_works_with_one_warning():
    with probing_afresh(), mock.patch.object(_C, "cuda_version", return_value=0):
        check_a_device_without_kernels("cuda:0", "built without CUDA")
